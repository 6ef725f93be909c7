// Package mutexbucket is the reference token bucket: a mutex and exact 128-bit arithmetic.
//
// It shares no arithmetic with package atomicbucket, and reads the same clock, so it is both
// the oracle for that package's results and the baseline for its speed.
package mutexbucket

import (
	"context"
	"sync"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

// A Bucket is a token bucket that is safe for concurrent use. It starts with Burst
// tokens, and refills continuously at the limit's rate, up to Burst.
//
// To reject work that exceeds the limit, call Allow, or Take to also learn when to
// retry. To delay the work, call Wait, or Reserve if the caller does the sleeping.
//
// In any period T a Bucket admits at most Burst + rate × T tokens, counting waiters and
// reservations when they are due; only Refund and a larger Burst add to that. It denies
// a call only if the tokens are missing or reserved. Its arithmetic is exact, except that
// SetLimit rounds up by less than a nanosecond of refill (2^-32 of a token, if there is no
// refill). Waiters are served in arrival order, and Allow cannot starve them.
//
// Every method takes a mutex. Create a Bucket with [New]: the zero value is not usable.
type Bucket struct {
	mu    sync.Mutex
	state state // guarded by mu
	clock *clock.Clock
	queue waitqueue.Queue // its lock precedes mu
}

// New returns a full bucket. It returns an error if limit or an option is invalid.
func New(limit tokenbucket.Limit, opts ...tokenbucket.Option) (*Bucket, error) {
	if err := limit.Validate(); err != nil {
		return nil, err
	}
	cfg, err := config.Apply(config.Waiters, opts)
	if err != nil {
		return nil, err
	}
	source, now := clock.Start(cfg.Now)
	b := &Bucket{state: newState(limit, now), clock: source}
	b.queue.Init(account{b}, source, cfg.MaxWaiters)
	return b, nil
}

// lockAndTake locks b.mu, which the caller must unlock, and takes n tokens if they are available.
//
// It reads the cheap clock, before locking to keep the critical section short. A reading that
// lags can only deny, so a denial that the lag could explain is retried at the exact time.
func (b *Bucket) lockAndTake(n int) bool {
	now := b.clock.Now()
	b.mu.Lock()
	s := &b.state
	if s.refill(now); s.take(n) {
		return true
	}
	if !s.isDueWithin(n, b.clock.Lag()) {
		return false
	}
	s.refill(b.clock.Exact())
	return s.take(n)
}

// lockExact locks b.mu, which the caller must unlock, and returns the state at the exact time.
func (b *Bucket) lockExact() *state {
	now := b.clock.Exact()
	b.mu.Lock()
	b.state.refill(now)
	return &b.state
}

// Allow takes one token if it is available, and reports whether it did.
func (b *Bucket) Allow() bool { return b.AllowN(1) }

// AllowN takes n tokens if at least n are available, and reports whether it did.
// It denies a negative n.
func (b *Bucket) AllowN(n int) bool {
	allowed := b.lockAndTake(n)
	b.mu.Unlock()
	return allowed
}

// Take is AllowN with a full Decision. If n is negative or above Burst, RetryAfter is
// [tokenbucket.Never]. With n == 0 it returns the current state and changes nothing.
func (b *Bucket) Take(n int) tokenbucket.Decision {
	allowed := b.lockAndTake(n)
	defer b.mu.Unlock()
	return b.state.makeDecision(n, allowed)
}

// Tokens returns the balance, from zero to Burst.
func (b *Bucket) Tokens() float64 {
	s := b.lockExact()
	defer b.mu.Unlock()
	tokens, units := s.getBalance()
	return float64(tokens) + float64(units)/float64(s.unitsPerToken)
}

// Refund returns n unused tokens, up to Burst. It ignores a negative n.
func (b *Bucket) Refund(n int) { b.queue.Add(int64(max(n, 0))) }

// Charge takes n tokens even if the balance becomes negative, which delays later calls
// and waiters. The debt stops at about 18 years of refill. It ignores a negative n.
func (b *Bucket) Charge(n int) { b.queue.Add(-int64(max(n, 0))) }

// Wait is WaitN for one token.
func (b *Bucket) Wait(ctx context.Context) error { return b.WaitN(ctx, 1) }

// WaitN blocks until it has taken n tokens, in arrival order. If ctx ends first, it
// refunds them as [tokenbucket.Reservation.Cancel] does, and returns the context's error.
// A wait that cannot succeed fails immediately, with [tokenbucket.ErrExceedsBurst],
// [tokenbucket.ErrWouldExceedDeadline], [tokenbucket.ErrExhausted] or
// [tokenbucket.ErrTooManyWaiters].
func (b *Bucket) WaitN(ctx context.Context, n int) error {
	if ctx.Err() == nil && b.AllowN(n) {
		return nil
	}
	return b.queue.Wait(ctx, n)
}

// Reserve takes n tokens if they will be available within maxWait, which may be
// [tokenbucket.Never]. The caller proceeds after the reservation's Delay, or cancels it.
// If ok is false, no tokens were taken and Delay is Never.
func (b *Bucket) Reserve(n int, maxWait time.Duration) (r tokenbucket.Reservation, ok bool) {
	ok = b.AllowN(n) || b.queue.Reserve((*waitqueue.Reservation)(&r), n, maxWait)
	return r, ok
}

// Limit returns the current limit.
func (b *Bucket) Limit() tokenbucket.Limit {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.state.limit
}

// SetLimit changes the limit, and reschedules waiters. Time already elapsed counts at the
// old rate, and the balance is kept, up to the new Burst. A full bucket stays full.
// A limit with Burst 0 denies every call, while the balance goes on refilling under the
// previous limit. An invalid limit returns an error and changes nothing.
func (b *Bucket) SetLimit(limit tokenbucket.Limit) error {
	if err := limit.Validate(); err != nil {
		return err
	}
	b.lockExact().setLimit(limit)
	b.mu.Unlock()
	b.queue.NotifyLimitChange()
	return nil
}
