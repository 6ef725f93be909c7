package sharded

import (
	"context"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
	"github.com/tokenbucket-go/tokenbucket/internal/decision"
	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

// A Bucket is a handle to one key's bucket in a [Limiter], from [Limiter.Bucket]. Each method
// is the Limiter's method for that key, without the hashing. A Bucket may be copied and used
// concurrently, stays valid after its key is evicted, and can be passed to package iolimit.
// The zero value is not usable.
type Bucket struct {
	clients *bucketmap.Map
	key     bucketmap.Key
}

// Allow is [Limiter.Allow].
func (b Bucket) Allow() bool { return b.AllowN(1) }

// AllowN is [Limiter.AllowN].
func (b Bucket) AllowN(n int) bool {
	_, outcome := b.clients.Take(b.key, nil, n, bucketmap.ReadClock)
	return outcome == bucketstate.Granted
}

// Take is [Limiter.Take].
func (b Bucket) Take(n int) (d tokenbucket.Decision) {
	state, outcome := b.clients.Take(b.key, nil, n, bucketmap.ReadClock)
	setDecision(&d, state, outcome, n, b.clients.Clock())
	return d
}

// setDecision sets d from the results of a map's Take.
func setDecision(d *tokenbucket.Decision, state bucketstate.State, outcome bucketstate.Outcome, n int, c *clock.Clock) {
	d.Allowed, d.Limit = outcome == bucketstate.Granted, tokenbucket.Limit(*state.Limit())
	d.Remaining, d.RetryAfter, d.ResetAfter = decision.Describe(state, outcome, n, c)
}

// Tokens is [Limiter.Tokens].
func (b Bucket) Tokens() float64 { return b.clients.Tokens(b.key) }

// Refund is [Limiter.Refund].
func (b Bucket) Refund(n int) { b.clients.Add(b.key, nil, int64(max(n, 0))) }

// Charge is [Limiter.Charge].
func (b Bucket) Charge(n int) { b.clients.Add(b.key, nil, -int64(max(n, 0))) }

// Wait is [Limiter.Wait].
func (b Bucket) Wait(ctx context.Context) error { return b.WaitN(ctx, 1) }

// WaitN is [Limiter.WaitN].
func (b Bucket) WaitN(ctx context.Context, n int) error { return b.clients.Wait(ctx, b.key, nil, n) }

// Reserve is [Limiter.Reserve].
func (b Bucket) Reserve(n int, maxWait time.Duration) (r tokenbucket.Reservation, ok bool) {
	ok = b.reserve(&r, n, maxWait)
	return r, ok
}

func (b Bucket) reserve(r *tokenbucket.Reservation, n int, maxWait time.Duration) bool {
	return b.clients.Reserve((*waitqueue.Reservation)(r), b.key, n, maxWait)
}

// Limit is [Limiter.Limit].
func (b Bucket) Limit() tokenbucket.Limit { return tokenbucket.Limit(b.clients.Limit()) }
