// Package sharded gives each client its own token bucket, in a sharded map.
//
// Use a [Limiter] directly, with keys of almost any type. [Store] and [PerKeyStore] are
// for package httplimit and the other consumers of a [tokenbucket.Store].
package sharded

import (
	"context"
	"fmt"
	"reflect"
	"time"
	"unsafe"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// A Limiter holds a token bucket for each key, all under one limit. It is safe for
// concurrent use. A new key has a full bucket.
//
// To reject work that exceeds the limit, call Allow or AllowBatch, or Take to also learn
// when to retry. To delay the work, call Wait, or Reserve if the caller does the sleeping.
// Refund and Charge correct a balance once the true cost is known.
//
// In any period T a key is admitted at most Burst + rate × T tokens; only Refund, Reset,
// a larger Burst and displacement (see [WithMaxClients]) add to that. A call is denied only
// if the tokens are missing or reserved, never because of contention. A token is never late
// and at most 2 ns early. A call for a known key takes no lock and does not allocate, unless
// its shard, of about a thousand keys, is being rebuilt.
//
// A key is stored only as a randomly seeded 128-bit fingerprint, so its length does not
// affect memory, and the caller may reuse its bytes after a call. Strings, numbers,
// booleans, [net/netip.Addr], and arrays and structs of them can be keys; all NaNs are equal.
//
// Full buckets are evicted, which changes no decision: as new keys arrive, and in a short
// background sweep that a call starts at most every 30 seconds. An idle Limiter has no
// goroutine or timer, and there is no Close. Create one with [New]: the zero value is not usable.
type Limiter[K comparable] struct {
	clients *bucketmap.Map
	layout  fingerprint.Layout
}

// New returns an empty limiter. It returns an error if limit or an option is invalid, or
// if K contains a pointer, channel or interface, which a fingerprint cannot identify.
func New[K comparable](limit tokenbucket.Limit, opts ...tokenbucket.Option) (*Limiter[K], error) {
	if err := limit.Validate(); err != nil {
		return nil, err
	}
	cfg, err := config.Apply(config.Waiters|config.Clients, opts)
	if err != nil {
		return nil, err
	}
	layout, err := fingerprint.LayoutOf(reflect.TypeFor[K]())
	if err != nil {
		return nil, fmt.Errorf("sharded: K = %v cannot be a key: %w", reflect.TypeFor[K](), err)
	}
	return &Limiter[K]{bucketmap.New(bucketstate.Limit(limit), cfg, bucketmap.ShardSize), layout}, nil
}

// Bucket returns a handle to key's bucket. It does not add a client.
func (l *Limiter[K]) Bucket(key K) Bucket {
	return Bucket{l.clients, l.layout.Sum(unsafe.Pointer(&key))}
}

// Allow takes one of key's tokens if it is available, and reports whether it did.
func (l *Limiter[K]) Allow(key K) bool { return l.AllowN(key, 1) }

// AllowN takes n of key's tokens if at least n are available, and reports whether it did.
// It denies a negative n.
func (l *Limiter[K]) AllowN(key K, n int) bool {
	var id bucketmap.Key
	if s, ok := l.layout.AsString(unsafe.Pointer(&key)); ok { // saves a call for the most common keys
		id = fingerprint.String(s)
	} else {
		id = l.layout.Sum(unsafe.Pointer(&key))
	}
	_, outcome := l.clients.Take(id, nil, n, bucketmap.ReadClock)
	return outcome == bucketstate.Granted
}

// Take is AllowN with a full Decision. If n is negative or above Burst, RetryAfter is
// [tokenbucket.Never]. With n == 0 it returns the current state and changes nothing.
func (l *Limiter[K]) Take(key K, n int) (d tokenbucket.Decision) {
	state, outcome := l.clients.Take(l.layout.Sum(unsafe.Pointer(&key)), nil, n, bucketmap.ReadClock)
	setDecision(&d, state, outcome, n, l.clients.Clock())
	return d
}

// Tokens returns key's balance, from zero to Burst.
func (l *Limiter[K]) Tokens(key K) float64 { return l.Bucket(key).Tokens() }

// Refund returns n unused tokens to key, up to Burst. It ignores a negative n.
func (l *Limiter[K]) Refund(key K, n int) { l.Bucket(key).Refund(n) }

// Charge takes n of key's tokens even if the balance becomes negative, which delays later
// calls and waiters. The debt stops at about 18 years of refill. It ignores a negative n.
func (l *Limiter[K]) Charge(key K, n int) { l.Bucket(key).Charge(n) }

// Wait is WaitN for one token.
func (l *Limiter[K]) Wait(ctx context.Context, key K) error { return l.Bucket(key).Wait(ctx) }

// WaitN blocks until it has taken n of key's tokens, in arrival order. If ctx ends first, it
// refunds them as [tokenbucket.Reservation.Cancel] does, and returns the context's error.
// A wait that cannot succeed fails immediately, with [tokenbucket.ErrExceedsBurst],
// [tokenbucket.ErrWouldExceedDeadline], [tokenbucket.ErrExhausted] or
// [tokenbucket.ErrTooManyWaiters]. After the process stalls, at most Burst plus 20 ms of
// refill goes to overdue waiters at once, and the others stay paced.
func (l *Limiter[K]) WaitN(ctx context.Context, key K, n int) error {
	return l.Bucket(key).WaitN(ctx, n)
}

// Reserve takes n of key's tokens if they will be available within maxWait, which may be
// [tokenbucket.Never]. The caller proceeds after the reservation's Delay, or cancels it.
// If ok is false, no tokens were taken and Delay is Never.
func (l *Limiter[K]) Reserve(key K, n int, maxWait time.Duration) (r tokenbucket.Reservation, ok bool) {
	ok = l.Bucket(key).reserve(&r, n, maxWait)
	return r, ok
}

// Reset fills key's bucket and clears its debt. Waiters draw on the full bucket in order.
func (l *Limiter[K]) Reset(key K) { l.clients.Reset(l.Bucket(key).key, nil) }

// Limit returns the current limit.
func (l *Limiter[K]) Limit() tokenbucket.Limit { return tokenbucket.Limit(l.clients.Limit()) }

// SetLimit changes every key's limit at one instant, and reschedules waiters. Time already
// elapsed counts at the old rate, and each balance is kept, up to the new Burst. A full
// bucket stays full. A limit with Burst 0 denies every call, while balances go on refilling
// under the previous limit. An invalid limit returns an error and changes nothing.
//
// SetLimit takes time in proportion to Len, while other calls continue.
func (l *Limiter[K]) SetLimit(limit tokenbucket.Limit) error {
	if err := limit.Validate(); err != nil {
		return err
	}
	l.clients.SetLimit(bucketstate.Limit(limit))
	return nil
}

// Sweep evicts all full buckets and releases their memory now. A limiter that is in use
// does this by itself, so call Sweep only on one that receives no more calls.
func (l *Limiter[K]) Sweep() { l.clients.Sweep() }

// Len returns the number of clients held, including full buckets that are not yet evicted.
func (l *Limiter[K]) Len() int { return l.Stats().Clients }

// Stats are a limiter's counters. They add no cost to a call for a known client.
type Stats struct {
	Clients   int    // held now
	Displaced uint64 // evicted at the cap before they were full
	Refused   uint64 // requests of new clients denied under WithDenyWhenFull
}

// Stats returns the counters.
func (l *Limiter[K]) Stats() Stats { return getStats(l.clients) }

func getStats(clients *bucketmap.Map) (s Stats) {
	s.Clients, s.Displaced, s.Refused = clients.Stats()
	return s
}
