// Package atomicbucket has token buckets that are each held in one atomic uint64.
//
// Use a [Bucket] for one shared limit, a [Striped] if many cores take from that limit
// at once, and a [State] with a [Policy] to embed an 8-byte bucket in each of many
// structs. For a bucket per key, use package sharded.
package atomicbucket

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
	"github.com/tokenbucket-go/tokenbucket/internal/decision"
	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

// A Bucket is a token bucket that is safe for concurrent use. It starts with Burst
// tokens, and refills continuously at the limit's rate, up to Burst.
//
// To reject work that exceeds the limit, call Allow, or Take to also learn when to
// retry. To delay the work, call Wait, or Reserve if the caller does the sleeping.
// Refund and Charge correct the balance once the true cost is known.
//
// In any period T a Bucket admits at most Burst + rate × T tokens, counting waiters and
// reservations when they are due; only Refund and a larger Burst add to that. It denies
// a call only if the tokens are missing or reserved, never because of contention. A token
// is never late and at most 2 ns early, however long the Bucket is used. Waiters are
// served in arrival order, and Allow cannot starve them.
//
// Allow, AllowN, Take and Tokens are lock-free and do not allocate. A Bucket owns no
// goroutine or timer, and has no Close. Create one with [New]: the zero value is not usable.
type Bucket struct {
	core  bucketCore
	queue atomic.Pointer[waitqueue.Queue] // nil until a caller must wait, unless WithMaxWaiters is set
}

// New returns a full bucket. It returns an error if limit or an option is invalid.
func New(limit tokenbucket.Limit, opts ...tokenbucket.Option) (*Bucket, error) {
	cfg, err := applyOptions(limit, config.Waiters, opts)
	if err != nil {
		return nil, err
	}
	b := new(Bucket)
	b.core.init(bucketstate.Limit(limit), cfg.Now)
	if cfg.MaxWaiters != config.NoBound {
		b.createQueue(cfg.MaxWaiters)
	}
	return b, nil
}

// applyOptions validates the arguments of a constructor.
func applyOptions(limit tokenbucket.Limit, features config.Features, opts []tokenbucket.Option) (*config.Config, error) {
	if err := limit.Validate(); err != nil {
		return nil, err
	}
	return config.Apply(features, opts)
}

// Allow takes one token if it is available, and reports whether it did.
func (b *Bucket) Allow() bool {
	_, outcome := b.core.take(1)
	return outcome == bucketstate.Granted
}

// AllowN takes n tokens if at least n are available, and reports whether it did.
// It denies a negative n.
func (b *Bucket) AllowN(n int) bool {
	_, outcome := b.core.take(n)
	return outcome == bucketstate.Granted
}

// Take is AllowN with a full Decision. If n is negative or above Burst, RetryAfter is
// [tokenbucket.Never]. With n == 0 it returns the current state and changes nothing.
func (b *Bucket) Take(n int) (d tokenbucket.Decision) {
	state, outcome := b.core.take(n)
	d.Allowed, d.Limit = outcome == bucketstate.Granted, tokenbucket.Limit(*state.Limit())
	d.Remaining, d.RetryAfter, d.ResetAfter = decision.Describe(state, outcome, n, b.core.clock)
	return d
}

// Tokens returns the balance, from zero to Burst.
func (b *Bucket) Tokens() float64 {
	return decision.GetTokens(b.core.pollAndApply(bucketstate.Peek()).State, b.core.clock)
}

// Refund returns n unused tokens, up to Burst. It ignores a negative n.
func (b *Bucket) Refund(n int) { b.addTokens(int64(max(n, 0))) }

// Charge takes n tokens even if the balance becomes negative, which delays later calls
// and waiters. The debt stops at about 18 years of refill. It ignores a negative n.
func (b *Bucket) Charge(n int) { b.addTokens(-int64(max(n, 0))) }

func (b *Bucket) addTokens(tokens int64) {
	hasQueue := func() bool { return b.queue.Load() != nil }
	b.core.clock.Poll()
	if b.core.applySlow(bucketstate.Add(tokens), true, hasQueue).Outcome == bucketstate.Queued {
		b.queue.Load().Add(tokens)
	}
}

// Wait is WaitN for one token.
func (b *Bucket) Wait(ctx context.Context) error { return b.WaitN(ctx, 1) }

// WaitN blocks until it has taken n tokens, in arrival order. If ctx ends first, it
// refunds them as [tokenbucket.Reservation.Cancel] does, and returns the context's error.
// A wait that cannot succeed fails immediately, with [tokenbucket.ErrExceedsBurst],
// [tokenbucket.ErrWouldExceedDeadline], [tokenbucket.ErrExhausted] or
// [tokenbucket.ErrTooManyWaiters]. After the process stalls, at most Burst plus 20 ms of
// refill goes to overdue waiters at once, and the others stay paced.
func (b *Bucket) WaitN(ctx context.Context, n int) error {
	if ctx.Err() == nil && b.AllowN(n) {
		return nil
	}
	return b.ensureQueue().Wait(ctx, n)
}

// Reserve takes n tokens if they will be available within maxWait, which may be
// [tokenbucket.Never]. The caller proceeds after the reservation's Delay, or cancels it.
// If ok is false, no tokens were taken and Delay is Never.
func (b *Bucket) Reserve(n int, maxWait time.Duration) (r tokenbucket.Reservation, ok bool) {
	switch {
	case (maxWait <= 0 || !b.queue.Load().IsBacklogged()) && b.AllowN(n):
		ok = true
	case maxWait > 0:
		ok = b.ensureQueue().Reserve((*waitqueue.Reservation)(&r), n, maxWait)
	default:
		(*waitqueue.Reservation)(&r).Refuse()
	}
	return r, ok
}

func (b *Bucket) ensureQueue() *waitqueue.Queue {
	if b.queue.Load() == nil {
		b.createQueue(config.NoBound)
	}
	return b.queue.Load()
}

func (b *Bucket) createQueue(maxWaiters int) {
	b.queue.CompareAndSwap(nil, waitqueue.New(waitqueue.WordAccount(b.core.pollAndApply), b.core.clock, maxWaiters))
}

// Limit returns the current limit.
func (b *Bucket) Limit() tokenbucket.Limit {
	return tokenbucket.Limit(b.core.epoch.Load().scale.Limit())
}

// SetLimit changes the limit, and reschedules waiters. Time already elapsed counts at the
// old rate, and the balance is kept, up to the new Burst. A full bucket stays full.
// A limit with Burst 0 denies every call, while the balance goes on refilling under the
// previous limit. An invalid limit returns an error and changes nothing.
func (b *Bucket) SetLimit(limit tokenbucket.Limit) error {
	if err := limit.Validate(); err != nil {
		return err
	}
	b.core.setLimit(bucketstate.Limit(limit))
	if q := b.queue.Load(); q != nil {
		q.NotifyLimitChange()
	}
	return nil
}
