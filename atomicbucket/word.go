package atomicbucket

// A bucket's whole mutable state is one word:
//
//	 63  62                   k+1  k                      1   0
//	+---+------------------------+-------------------------+---+
//	| S |       timestamp        |         balance         | D |
//	+---+------------------------+-------------------------+---+
//
//	timestamp  a time, in ticks; it counts down to the end of the epoch
//	balance    the tokens held at that time, in fixed-point units
//	S          sealed: the word is final, and its balance moves to the next epoch
//	D          drained: a clock reading taken after this word was stored showed under one token
//
// A unit is at most a nanosecond's refill, and a tick is the time to earn 2^k units. So
// moving the timestamp one tick later adds exactly 2^k to the balance, which is what a
// borrow between the two fields does. So the code never separates them, and k appears
// nowhere in it: it reads one integer, the level, which is the balance plus the units left
// to earn in the epoch. The current balance is the level minus the units left now, capped
// at Burst, and taking tokens is one subtraction. Package bucketstate has the arithmetic.

import (
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
	"github.com/tokenbucket-go/tokenbucket/internal/cpu"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// A bucketCore is a word and its clock: a bucket without a wait queue.
type bucketCore struct {
	epoch atomic.Pointer[epoch]
	clock *clock.Clock
}

// An epoch is a period with one limit and one time origin. It has its own word, so
// a CAS prepared under one limit can never succeed under another.
type epoch struct {
	word  atomic.Uint64
	_     [24]byte // moves the scale's hot fields off the word's cache line
	scale bucketstate.Scale
}

// init makes the zero c a full bucket. read is the function given to WithClock, or nil.
func (c *bucketCore) init(limit bucketstate.Limit, read func() time.Time) {
	source, now := clock.Start(read)
	e := new(epoch)
	e.scale.Init(limit, now, source.Lag())
	e.word.Store(e.scale.FullWord())
	c.clock = source
	c.epoch.Store(e)
}

// take removes n tokens if they are available, and returns the resulting state. It is the
// fast path: one load, one clock reading and one CAS. A sealed word, an expired epoch, an n
// outside 1 to Burst, or a denial that a stale clock reading could explain goes to takeSlow.
func (c *bucketCore) take(n int) (bucketstate.State, bucketstate.Outcome) {
	e := c.epoch.Load()
	old := e.word.Load()
	hook.At(hook.Loaded)
	now, ok := c.clock.Estimate(clock.ReadAnchoredCounter())
	if !ok {
		now = c.clock.Resync()
	}
	if bucketstate.IsSealed(old) || !e.scale.CanUseFastPath(now, n) {
		return c.takeSlow(n)
	}
	instant := e.scale.At(now)
	next, outcome := instant.Decide(old, n)
	hook.At(hook.Decided)
	if outcome == bucketstate.Granted {
		if e.word.CompareAndSwap(old, next) {
			return instant.Read(next), bucketstate.Granted
		}
		return c.takeContended(e, instant, old, n)
	}
	if outcome == bucketstate.Insufficient && e.word.Load() == old {
		return instant.Read(old), bucketstate.Insufficient
	}
	return c.takeSlow(n)
}

// takeContended is the CAS loop that follows a failed CAS. It keeps the clock reading, since
// an old one can only understate the balance, and so leaves every denial to takeSlow.
func (c *bucketCore) takeContended(e *epoch, instant bucketstate.Instant, old bucketstate.Word, n int) (bucketstate.State, bucketstate.Outcome) {
	for failures := 1; ; failures++ {
		hook.At(hook.LostCAS)
		if instant.ShouldBackOff(old, e.word.Load(), n, failures) {
			cpu.Pause()
		}
		old = e.word.Load()
		next, outcome := instant.Decide(old, n)
		if bucketstate.IsSealed(old) || outcome != bucketstate.Granted {
			return c.takeSlow(n)
		}
		hook.At(hook.Decided)
		if e.word.CompareAndSwap(old, next) {
			return instant.Read(next), bucketstate.Granted
		}
	}
}

func (c *bucketCore) takeSlow(n int) (bucketstate.State, bucketstate.Outcome) {
	result := c.applySlow(bucketstate.Take(n), n == 0, nil)
	return result.State, result.Outcome
}

// pollAndApply applies op at the current time.
func (c *bucketCore) pollAndApply(op bucketstate.Operation) bucketstate.Result {
	c.clock.Poll()
	return c.applySlow(op, true, nil)
}

// applySlow is the CAS loop for every operation; the caller has polled the clock.
// With mayLag it tries a cheap clock reading first, and the exact one only for a denial.
//
// If hasQueue is not nil, and is true of a bucket in debt, op is left for the wait queue
// and the outcome is Queued. A waiter creates the queue before it borrows, so checking
// after the word is loaded cannot miss one.
func (c *bucketCore) applySlow(op bucketstate.Operation, mayLag bool, hasQueue func() bool) bucketstate.Result {
	for mayLag = mayLag && c.clock.Lag() > 0; ; {
		e := c.epoch.Load()
		old := e.word.Load()
		hook.At(hook.Loaded)
		now := max(c.clock.Reread(mayLag), e.scale.Origin())
		if bucketstate.IsSealed(old) || !e.scale.Covers(now) {
			c.advanceEpoch(e, e.scale.Limit())
			continue
		}
		next, result := e.scale.At(now).Apply(old, op, mayLag)
		if hasQueue != nil && result.State.IsInDebt() && hasQueue() {
			return bucketstate.Result{Outcome: bucketstate.Queued}
		}
		hook.At(hook.Decided)
		switch {
		case result.Outcome == bucketstate.Retry:
			mayLag = false
		case commitWord(&e.word, old, next):
			return result
		}
	}
}

// commitWord replaces old with next, and reports whether word still held old.
// It does not write if they are equal, so that readers can share the cache line.
func commitWord(word *atomic.Uint64, old, next bucketstate.Word) bool {
	if next == old && word.Load() == old || next != old && word.CompareAndSwap(old, next) {
		return true
	}
	hook.At(hook.LostCAS)
	return false
}

// setLimit starts a new epoch, unless limit is the current one.
func (c *bucketCore) setLimit(limit bucketstate.Limit) {
	c.clock.Poll()
	for {
		if e := c.epoch.Load(); e.scale.Limit() == limit || c.advanceEpoch(e, limit) {
			return
		}
	}
}

// advanceEpoch ends e, and reports whether it was this call that replaced it, with an epoch
// under limit. Any caller that loads a sealed word does so with the current limit, so none
// waits for the goroutine that sealed it.
func (c *bucketCore) advanceEpoch(e *epoch, limit bucketstate.Limit) bool {
	next := new(epoch) // before the seal, so that the goroutine that seals is usually first
	final := e.word.Or(bucketstate.Sealed) &^ bucketstate.Sealed
	hook.At(hook.Sealed)

	// The clock is read after the seal, so the new origin is no earlier than any time in the word.
	next.scale.InitAfter(&e.scale, limit, c.clock.Reread(false), c.clock.Lag())
	next.word.Store(e.scale.Rescale(final, next.scale.Origin(), 0, &next.scale))
	hook.At(hook.EpochBuilt)
	return c.epoch.CompareAndSwap(e, next) // publishes next to all callers
}
