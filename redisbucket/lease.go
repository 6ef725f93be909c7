package redisbucket

import (
	"context"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// Tokens that are leased at time t are spent until t + term, while the bucket refills.
// So the server dates the debit at the expiry:
//
//	balance = min(balance, Burst - rate × term) - tokens
//
// The balance plus all valid leased tokens then never exceeds Burst, which keeps
// Burst + rate × T. Unused tokens are dropped, since a refund could break that invariant.

const (
	minLeaseTerm = 2 * time.Millisecond
	maxLeaseTerm = time.Minute
	// leaseClockMargin is added to the term on the server. It covers the lag of clock.Now.
	leaseClockMargin = time.Millisecond

	// busyCallCount is how many admissions in one term make a key busy.
	busyCallCount = 16
	// A block is sized to last a blocksPerTerm-th of its term, which leaves time for uneven load.
	blocksPerTerm = 4
	// A bucket that ran short is fetched from at most fetchesPerTerm times in a term.
	fetchesPerTerm = 8

	maxTermDivisor  = 16 // a term earns at most Burst/16
	maxBlockDivisor = 32 // a block is at most Burst/32

	leaseGroupCount = 256
	leaseGroupSize  = 4
)

// A leaseTable is a set-associative table of the leases of one store. Its size is fixed.
type leaseTable struct {
	duration time.Duration
	groups   [leaseGroupCount][leaseGroupSize]atomic.Pointer[lease]
	// A counter has 16 bits of a key's fingerprint, 32 of a term's index, 8 for the bit length of the
	// least cost in that term and 8 of its admissions.
	// Races and collisions only lose counts, and a busy key soon counts again.
	counters [leaseGroupCount * leaseGroupSize]atomic.Uint64
	mu       sync.Mutex // orders insertions
}

// A lease is the prepaid tokens of one key under one limit.
type lease struct {
	store    *baseStore
	sum      fingerprint.Sum
	redisKey string
	limit    *scriptLimit
	term     int64
	callCost int64 // under twice the least cost of the calls that made the key busy

	current   atomic.Pointer[leaseBlock]
	expiresAt atomic.Int64 // of the newest block

	mu         sync.Mutex
	next       *leaseBlock // prefetched, and not yet visible to the fast path
	blockSize  int64
	isFetching bool
	isShort    bool  // the last fetch got less than blockSize
	fetchAt    int64 // the earliest time of the next fetch
	denyUntil  int64 // while the bucket is short, calls are denied locally until then

	// Demand is the growth of grantedTokens less the tokens held, between two fetches.
	grantedTokens, usedAtLastFetch, lastFetchAt int64
}

// A leaseBlock is the tokens of one fetch.
type leaseBlock struct {
	tokens atomic.Int64 // negative only while a failed take is undone
	_      [56]byte     // keeps the immutable fields off the cache line that cores write

	expiresAt    int64
	lowWatermark int64 // the token count at which the next block is fetched
	receivedAt   int64
	balance      balance       // on the server, after the fetch
	remaining    int64         // its whole tokens
	resetAfter   time.Duration // its time until full
}

// tryTake removes n tokens if the block has them and is valid at now.
func (b *leaseBlock) tryTake(n, now int64) (left int64, ok bool) {
	// A failed Add hides the block's tokens until it is undone, and takeSlow would drop them.
	if now >= b.expiresAt || n > 1 && n > b.tokens.Load() {
		return 0, false
	}
	if left = b.tokens.Add(-n); left < 0 {
		b.tokens.Add(n)
	}
	return left, left >= 0
}

func (t *leaseTable) getGroup(sum fingerprint.Sum) *[leaseGroupSize]atomic.Pointer[lease] {
	return &t.groups[sum.Hi%leaseGroupCount]
}

// findLease returns the lease of a key, or nil. Unless limit is nil, it removes a lease under another limit.
func (t *leaseTable) findLease(sum fingerprint.Sum, limit *scriptLimit) *lease {
	group := t.getGroup(sum)
	for i := range group {
		if l := group[i].Load(); l != nil && l.sum == sum {
			if limit == nil || l.limit == limit || l.limit.limit == limit.limit {
				return l
			}
			group[i].CompareAndSwap(l, nil)
		}
	}
	return nil
}

func (t *leaseTable) removeAllLeases() {
	for i := range t.groups {
		for j := range t.groups[i] {
			t.groups[i][j].Store(nil)
		}
	}
}

func (t *leaseTable) removeLease(l *lease) {
	group := t.getGroup(l.sum)
	for i := range group {
		group[i].CompareAndSwap(l, nil)
	}
}

// invalidateLease makes this store's own Pause, Reset or Refund show at once.
func (t *leaseTable) invalidateLease(sum fingerprint.Sum, op *operation) {
	switch l := t.findLease(sum, nil); {
	case l == nil:
	case op.code == opPause || op.cost == resetCost:
		t.removeLease(l)
	case op.cost < 0:
		l.mu.Lock()
		defer l.mu.Unlock()
		l.denyUntil = 0
	}
}

// recordAdmission counts a call that the server admitted, and starts a lease if its key is busy.
func (t *leaseTable) recordAdmission(c *bucketClaim, startedAt int64) {
	limit, cost, now := c.limit, int64(c.n), c.store.transport.clock.Exact()
	term := int64(min(t.duration, limit.getTimeToEarn(limit.burst/maxTermDivisor, 0)))
	const firstBlockCallCount = busyCallCount / blocksPerTerm
	if limit.refill == 0 || term < int64(minLeaseTerm) || now-startedAt > term/2 || cost*firstBlockCallCount > limit.burst/maxBlockDivisor {
		return
	}
	const labelShift, costShift = 16, 8
	counter := &t.counters[c.sum.Hi%uint64(len(t.counters))]
	label := c.sum.Lo<<48 | uint64(now/term)<<32>>16
	count, costBitLength := uint64(1), uint8(bits.Len64(uint64(cost)))
	if old := counter.Load(); old>>labelShift == label>>labelShift && uint8(old) > 0 {
		count, costBitLength = count+uint64(uint8(old)), min(costBitLength, uint8(old>>costShift))
	}
	if counter.Store(label | uint64(costBitLength)<<costShift | count%busyCallCount); count < busyCallCount {
		return
	}
	cost = min(cost, 1<<costBitLength-1)

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.findLease(c.sum, limit) != nil {
		return
	}
	group := t.getGroup(c.sum)
	for i := range group {
		if old := group[i].Load(); old == nil || now >= old.expiresAt.Load() {
			l := &lease{store: c.store, sum: c.sum, redisKey: c.operation.redisKey, limit: limit, term: term, callCost: cost}
			l.current.Store(new(leaseBlock))
			l.expiresAt.Store(now + term)
			l.blockSize = cost * firstBlockCallCount
			group[i].Store(l) // before the fetch, so that a later Pause finds the lease
			l.mu.Lock()
			defer l.mu.Unlock()
			l.startFetch(now)
			return
		}
	}
}

// take decides a call for n tokens, or returns false if the server must.
func (l *lease) take(n int64, decision *tokenbucket.Decision) bool {
	block := l.current.Load()
	now := l.store.transport.clock.Now()
	left, ok := block.tryTake(n, now)
	if !ok {
		return l.takeSlow(n, decision)
	}
	if left <= block.lowWatermark && left+n > block.lowWatermark {
		go l.prefetchBlock()
	}
	l.fillAdmission(decision, block, left, now)
	return true
}

func (l *lease) fillAdmission(decision *tokenbucket.Decision, block *leaseBlock, left, now int64) {
	decision.Allowed, decision.Limit = true, l.limit.limit
	decision.Remaining = int(block.remaining + left)
	decision.ResetAfter = max(block.resetAfter-time.Duration(max(now-block.receivedAt, 0)), time.Microsecond)
}

// takeSlow handles a current block that is expired, or has fewer than n tokens.
func (l *lease) takeSlow(n int64, decision *tokenbucket.Decision) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	block, now := l.current.Load(), l.store.transport.clock.Exact()
	left, ok := block.tryTake(n, now) // another caller may have replaced the block
	if !ok && l.next != nil && n <= l.blockSize {
		needed := n
		if leftover := min(block.tokens.Load(), n); leftover > 0 {
			if _, ok := block.tryTake(leftover, now); ok {
				needed -= leftover
			}
		}
		block, l.next = l.next, nil
		left, ok = block.tryTake(needed, now)
		l.current.Store(block) // publishes the block to the fast path
	}
	switch {
	case ok:
		if left <= block.lowWatermark {
			l.startFetch(now)
		}
		l.fillAdmission(decision, block, left, now)
		return true
	case now >= l.expiresAt.Load():
		l.store.leases.removeLease(l)
		return false
	case n <= l.blockSize && l.startFetch(now), now >= l.denyUntil:
		return false
	}
	b := l.limit.advanceBalance(block.balance, time.Duration(now-block.receivedAt))
	l.limit.fillDecision(decision, b, int(n), false)
	decision.Remaining = min(decision.Remaining, int(n)-1)
	decision.RetryAfter = max(decision.RetryAfter, time.Duration(l.denyUntil-now))
	decision.ResetAfter = max(decision.ResetAfter, decision.RetryAfter)
	return true
}

func (l *lease) prefetchBlock() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if block := l.current.Load(); block.tokens.Load() <= block.lowWatermark {
		l.startFetch(l.store.transport.clock.Exact())
	}
}

// startFetch requests the next block, unless one is not due or the key is no longer
// busy. It reports whether it did. The caller holds mu.
func (l *lease) startFetch(now int64) bool {
	if l.isFetching || l.next != nil || now < l.fetchAt {
		return false
	}
	used := l.grantedTokens - max(l.current.Load().tokens.Load(), 0)
	if l.isShort {
		l.denyUntil = now + l.term/fetchesPerTerm
	} else if l.grantedTokens > 0 {
		demand := float64(used-l.usedAtLastFetch) * float64(l.term/blocksPerTerm) / float64(max(now-l.lastFetchAt, 1))
		if demand < float64(l.callCost*busyCallCount/blocksPerTerm/2) {
			return false
		}
		l.blockSize = min(int64(min(demand, float64(2*l.blockSize))), l.limit.burst/maxBlockDivisor)
	}
	l.isFetching, l.usedAtLastFetch, l.lastFetchAt = true, used, now
	go l.fetchBlock(l.blockSize, now)
	return true
}

// fetchBlock prepays up to size tokens. Their term starts at startedAt, which is before
// the server sees the request, so a slow network only shortens it.
func (l *lease) fetchBlock(size, startedAt int64) {
	// The server's term also allows for a host clock that is up to 0.1% slow.
	serverTerm := time.Duration(l.term+l.term/1000) + leaseClockMargin
	minSpent, _ := l.limit.getEarnedTokens(serverTerm.Microseconds()+1, l.limit.period-1) // rounded up
	op := operation{redisKey: l.redisKey, limit: l.limit, code: opLease, cost: size, arguments: [2]int64{minSpent}}
	answer, err := l.store.executeOperation(context.Background(), op)
	now := l.store.transport.clock.Exact()

	l.mu.Lock()
	defer l.mu.Unlock()
	l.isFetching, l.denyUntil = false, 0
	if err != nil {
		l.fetchAt = now + l.term // so the lease expires, and calls report the error themselves
		return
	}
	granted := answer.values[0]
	l.next = &leaseBlock{
		expiresAt:    startedAt + l.term,
		lowWatermark: granted / 2,
		receivedAt:   now,
		balance:      answer.balance,
		remaining:    max(l.limit.burst-answer.spent, 0),
		resetAfter:   l.limit.getTimeToEarn(answer.spent, answer.fraction),
	}
	l.next.tokens.Store(granted)
	l.expiresAt.Store(l.next.expiresAt)
	l.grantedTokens += granted
	if l.isShort = granted < size; l.isShort {
		// If few calls' tokens accumulate between two fetches, the denial cache is cheaper and exact.
		interval := l.term / fetchesPerTerm
		if l.fetchAt = now + l.term; l.limit.getTimeUntil(answer.balance, 4*l.callCost) <= time.Duration(interval) {
			l.fetchAt, l.denyUntil = now+interval, now+interval
		}
	}
}
