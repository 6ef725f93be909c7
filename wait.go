package tokenbucket

import (
	"context"
	"unsafe"

	"github.com/tokenbucket-go/tokenbucket/internal/retryqueue"
)

// retryQueue orders the callers of Wait on stores that have no queue of their own.
var retryQueue retryqueue.Queue

// Wait blocks until it has taken n tokens from key's bucket in store.
//
// It returns ctx.Err() when ctx ends, and otherwise the store's error or, at once and
// with nothing taken, [ErrExceedsBurst], [ErrWouldExceedDeadline] or [ErrExhausted].
// A negative n is an error.
//
// A [Waiter] queues the caller itself: the stores of packages sharded and redisbucket,
// and a [Tiers] or [Fallback] of them. On any other store, [All] included, Wait retries
// Take. Callers in this process that pass the same store and key are then served in
// arrival order, but a plain Take or another process can overtake them, and a Refund or
// a raised limit is seen within a second.
func Wait(ctx context.Context, store Store, key string, n int) error {
	if waiter, ok := store.(Waiter); ok && !embedsStore(store) {
		return waiter.WaitN(ctx, key, n)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	convertDecision := func(d Decision, err error) (retryqueue.Result, error) {
		if err != nil || d.Allowed {
			return retryqueue.Result{}, err
		}
		return retryqueue.ConvertDenial(ctx, n, d.RetryAfter, d.Limit.Burst, d.Limit.Rate())
	}
	take := func() (retryqueue.Result, error) { return convertDecision(store.Take(ctx, key, n)) }
	if n <= 0 { // takes nothing, so it overtakes nobody
		_, err := take()
		return err
	}
	request := retryqueue.Request{Scope: getStoreID(store), Key: key, Cost: n}
	if retryQueue.HasWaiters(request) {
		// An n that can never be served must fail now, and not at the head of the queue.
		if _, err := convertDecision(checkClaim(ctx, Claim{store, key, n})); err != nil {
			return err
		}
	}
	return retryQueue.Wait(ctx, request, take)
}

// getStoreID returns a map key for store. A store that is not comparable is identified by
// the data pointer of its interface value, which every copy of that value shares.
func getStoreID(store Store) any {
	if isComparable(store) {
		return store
	}
	return (*[2]unsafe.Pointer)(unsafe.Pointer(&store))[1]
}
