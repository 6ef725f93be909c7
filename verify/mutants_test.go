package verify

// A mutant is a change to one file that the tests must notice.
type mutant struct{ name, file, original, mutated string }

var mutants = []mutant{
	{"rate rounded down", "internal/bucketstate/scale.go", "rate + min(rest, 1)", "rate + min(rest, 0)"},
	{"units too coarse", "internal/bucketstate/scale.go", "bits.Len64((per-1)/refill))", "bits.Len64((per-1)/refill/16))"},
	{"origin move drops a fraction", "internal/bucketstate/scale.go", "_, s.headStart = previous.earnedBy(now)", "_ = now"},
	{"epoch never expires", "internal/bucketstate/scale.go", "now-s.origin < int64(s.span) ||", "true ||"},
	{"no cap at Burst", "internal/bucketstate/word.go", "earned-stamp, s.burst)", "earned-stamp, 2*s.burst)"},
	{"timestamp ignores debt", "internal/bucketstate/word.go", "uint64(max(earned, emptyAt))", "uint64(earned)"},
	{"fast path ignores the seal", "internal/bucketstate/routine.go", "int64(w) >= 0 && ", ""},
	{"debit borrows from the timestamp", "internal/bucketstate/routine.go", " && w&m.scale.heldMask >= cost", ""},
	{"debit ignores the cap", "internal/bucketstate/routine.go", "before.balance < m.scale.burst && ", ""},
	{"close denial not confirmed", "internal/bucketstate/routine.go", "s.balance < -int64(s.scale.lag)", "s.balance < 0"},
	{"new limit rounds down", "internal/bucketstate/word.go", "\t\tpart++\n", ""},
	{"full bucket not kept full", "internal/bucketstate/word.go", "case balance == s.burst || ", "case "},
	{"RetryAfter a nanosecond short", "internal/bucketstate/state.go", "rateShift&63)+1,", "rateShift&63),"},
	{"debt has no horizon", "internal/bucketstate/op.go", "max(s.balance, -scale.units(scale.horizon))", "s.balance"},

	{"bucket does not seal", "atomicbucket/word.go", "e.word.Or(bucketstate.Seal)", "e.word.Load()"},
	{"bucket stores without a CAS", "atomicbucket/word.go", "e.word.CompareAndSwap(old, moment.Debit(old, before, n))", "e.word.Swap(moment.Debit(old, before, n)) != 1<<64-1"},
	{"bucket trusts a stale word", "atomicbucket/word.go", "change == 0 && e.word.Load() == old", "change == 0"},
	{"late helper replaces the epoch", "atomicbucket/word.go", "b.epoch.CompareAndSwap(e, next)", "b.epoch.Store(next)"},

	{"anchor never expires", "internal/clock/extrapolate.go", "cycles < window && ", ""},
	{"interrupted sample kept", "internal/clock/extrapolate.go", "s.cycles-before <= longest", "s.cycles-before <= longest<<20"},
	{"estimate does not lag", "internal/clock/extrapolate.go", "e.estimate - e.estimate>>toleranceBits", "e.estimate"},
	{"one estimate is trusted", "internal/clock/extrapolate.go", "<= e.estimate>>toleranceBits", "<= e.estimate"},
	{"backward step overlooked", "internal/clock/extrapolate.go", "s.cycles < e.latest.cycles || ", ""},
	{"given clock runs backwards", "internal/clock/clock.go", "if now <= latest {", "if now == latest {"},

	{"half a fingerprint compared", "internal/bucketmap/table.go", "known = hi == key.Hi && s.lo == key.Lo", "known = hi == key.Hi"},
	{"half a fingerprint guessed", "internal/bucketmap/table.go", "(&s.hi) == key.Hi && s.lo == key.Lo", "(&s.hi) == key.Hi"},
	{"client added to a retired table", "internal/bucketmap/table.go", "known || t.retired", "known"},
	{"evicted client earns time twice", "internal/bucketmap/table.go", " || now < t.floor.Load()", ""},
	{"bucket evicted as it is spent", "internal/bucketmap/cap.go", "!atomic.CompareAndSwapUint64(&s.word, c.word, bucketstate.Seal)", "atomic.SwapUint64(&s.word, bucketstate.Seal) == 1<<64-1"},
	{"Sweep trips over a split", "internal/bucketmap/sweep.go", ".depth <= depth", ".depth == depth"},
	{"rebuild does not seal", "internal/bucketmap/rebuild.go", "atomic.AddUint64(&s.word, bucketstate.Seal)", "atomic.LoadUint64(&s.word)"},
	{"nearly full buckets dropped", "internal/bucketmap/rebuild.go", "asOf := now\n", "asOf := now + 1\n"},
	{"rebuild loses queues", "internal/bucketmap/rebuild.go", "\t\tt.inheritQueues(old)\n", ""},
	{"fast path uses an ended epoch", "internal/bucketmap/map.go", "n) || e.ended()", "n)"},
	{"loop uses an ended epoch", "internal/bucketmap/map.go", "t.epoch.ended() || !scale", "!scale"},
	{"map trusts a stale word", "internal/bucketmap/map.go", "change == 0 && atomic.LoadUint64(&s.word) == old", "change == 0"},
	{"client with waiters displaced", "internal/bucketmap/queues.go", "q != nil && q.users > 0", "q != nil && q.users > 1"},
	{"emptiest displaced", "internal/bucketmap/cap.go", "units := moment.Read(w).Units()", "units := -moment.Read(w).Units()"},

	{"cancelled waiter keeps its tokens", "internal/waitqueue/queue.go", "\tq.account.Add(tokens)\n\treturn", "\treturn"},
	{"promised tokens given back", "internal/waitqueue/queue.go", "\t\ttokens -= min(promised, tokens)\n", ""},
	{"next waiter not roused", "internal/waitqueue/queue.go", "if first != was {", "if first != was && false {"},
	{"horizon releases waiters", "internal/waitqueue/queue.go", "for terms.Horizon < q.terms.Horizon &&", "for false &&"},
	{"second cancel refunds", "internal/waitqueue/reserve.go", "\tr.batch.cancelled |= r.bit\n", ""},
	{"late cancel refunds", "internal/waitqueue/reserve.go", "q.clock.Reached(r.due)", "q.clock.Reached(r.due+1)"},
}
