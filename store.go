package tokenbucket

import (
	"context"
	"time"
)

// A Store holds a bucket per key, in this process or elsewhere. It is safe for
// concurrent use. An error is never an admission.
//
// A Store may also implement the optional interfaces [Resolver], [Resetter],
// [LimitGetter], [LimitSetter], [Sweeper], [Waiter], [Pauser], [ClaimTaker] and
// [Partitioner]. To wrap a store and keep them, hold it in a field and forward each
// one. A type that embeds a store of this module is treated by [TakeAll], [Resolve]
// and [Wait] as a plain Store, so its own Take is always called.
type Store interface {
	// Take removes n tokens from key's bucket if at least n are available.
	// With n == 0 it returns the current state and changes nothing.
	Take(ctx context.Context, key string, n int) (Decision, error)
	// Refund returns n unused tokens to key's bucket, up to Burst.
	Refund(ctx context.Context, key string, n int) error
	// Charge removes n tokens even if the balance becomes negative, which delays later calls.
	Charge(ctx context.Context, key string, n int) error
}

// A Resolver is a [Store] that delegates each key to another store.
type Resolver interface {
	// Resolve returns key's tier, or "" if it has none, and the store that serves
	// key now. Calls on that store reach the same buckets even if key changes tier.
	// The store needs no further resolving.
	Resolve(ctx context.Context, key string) (tier string, store Store, err error)
}

// A Resetter is a [Store] that can fill a bucket.
type Resetter interface {
	// Reset sets key's balance to Burst, which clears any debt.
	Reset(ctx context.Context, key string) error
}

// A LimitGetter is a [Store] with one limit for all keys.
type LimitGetter interface {
	// Limit returns the current limit.
	Limit() Limit
}

// A LimitSetter is a [Store] whose limit can change.
type LimitSetter interface {
	// SetLimit changes the limit of every key, and keeps each balance up to the new Burst.
	// A limit with Burst 0 denies calls and leaves balances alone.
	SetLimit(limit Limit) error
}

// A Sweeper is a [Store] that can release memory on demand.
type Sweeper interface {
	// Sweep evicts every full bucket, which changes no decision.
	Sweep()
}

// A Waiter is a [Store] that queues callers itself.
type Waiter interface {
	// WaitN blocks until it has taken n tokens from key's bucket, in arrival order.
	WaitN(ctx context.Context, key string, n int) error
}

// A Pauser is a [Store] that can suspend a key for a time.
type Pauser interface {
	// Pause lowers key's balance so that its next token is due no sooner than
	// duration from now. It never raises a balance, so pauses overlap. An unlimited or
	// non-refilling limit returns an error that matches [errors.ErrUnsupported].
	Pause(ctx context.Context, key string, duration time.Duration) error
}

// A ClaimTaker is a [Store] that decides several claims in one step, on itself and
// on stores with the same backend.
type ClaimTaker interface {
	// CanTakeWith reports whether TakeClaims accepts claims on other. It is false for
	// a type that embeds the store, so that such a wrapper's own Take is called.
	CanTakeWith(other Store) bool

	// IsRemote reports whether a call costs a network round trip.
	IsRemote() bool

	// TakeClaims takes every claim if each bucket has the tokens, and otherwise, or
	// if checkOnly is set, takes none. No two claims have the same Store and Key.
	//
	// It sets decisions[i] for claims[i]: Allowed reports whether that bucket had the
	// tokens, and the other fields describe the bucket after the call. With an error,
	// failedIndex is the claim that caused it. It retains neither slice.
	TakeClaims(ctx context.Context, claims []Claim, decisions []Decision, checkOnly bool) (failedIndex int, err error)
}

// A Partitioner is a [Store] whose keys are spread over servers that fail independently.
type Partitioner interface {
	// Partition returns the name of the server that holds key, or "" if that is
	// unknown or there is only one. It does not block.
	Partition(key string) string
}

// A LimitFunc returns the limit of key. It must be safe for concurrent use.
type LimitFunc func(ctx context.Context, key string) (Limit, error)

// Must returns v, or panics if err is not nil. It suits limits fixed in the source:
//
//	var logins = tokenbucket.Must(sharded.New[string](tokenbucket.PerMinute(5, 5)))
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
