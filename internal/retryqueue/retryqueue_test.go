package retryqueue

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

// An emptyBucket starts with no tokens, and gains one each second.
type emptyBucket struct {
	queue    Queue
	mu       sync.Mutex
	emptyAt  time.Time
	tryCount int
}

func newEmptyBucket() *emptyBucket { return &emptyBucket{emptyAt: time.Now()} }

func (b *emptyBucket) waitForTokens(ctx context.Context, request Request) error {
	return b.queue.Wait(ctx, request, func() (Result, error) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.tryCount++
		dueAt := b.emptyAt.Add(time.Duration(request.Cost) * time.Second)
		if delay := time.Until(dueAt); delay > 0 {
			return Result{Delay: delay, Rate: 1}, nil
		}
		b.emptyAt = dueAt
		return Result{}, nil
	})
}

// startWaiter returns once the waiter is blocked. The test fails unless it ends after
// expectedDelay with expectedErr.
func (b *emptyBucket) startWaiter(ctx context.Context, t *testing.T, request Request, expectedDelay time.Duration, expectedErr error) {
	go func() {
		start := time.Now()
		assert.ErrorIs(t, b.waitForTokens(ctx, request), expectedErr)
		assert.Equal(t, expectedDelay, time.Since(start))
	}()
	synctest.Wait()
}

func TestWaitersAreServedInArrivalOrderAndOnlyTheHeadPolls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, totalCost := newEmptyBucket(), 0
		for _, cost := range []int{5, 1, 3, 1, 1} {
			totalCost += cost
			b.startWaiter(t.Context(), t, Request{Cost: cost}, time.Duration(totalCost)*time.Second, nil)
		}
		synctest.Sleep(time.Minute)
		assert.Equal(t, totalCost+5, b.tryCount, "one a second, and one for each new head")
		assert.Nil(t, b.queue.byKey)
		assert.Zero(t, b.queue.keyCount.Load())
	})
}

func TestWaitThatExceedsMaxDelayIsRefusedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, request := newEmptyBucket(), Request{Cost: 1, MaxDelay: 3 * time.Second}
		b.startWaiter(t.Context(), t, Request{Cost: 4, MaxDelay: request.MaxDelay}, 0, waitqueue.ErrWouldExceedDeadline)
		for i := range 3 {
			b.startWaiter(t.Context(), t, request, time.Duration(i+1)*time.Second, nil)
		}
		delayErr, ok := errors.AsType[*DelayError](b.waitForTokens(t.Context(), request))
		require.True(t, ok)
		require.EqualError(t, delayErr, "tokenbucket: wait of 4s exceeds the deadline in 3s")
		assert.True(t, delayErr.Timeout())

		synctest.Sleep(time.Second)
		b.startWaiter(t.Context(), t, request, 3*time.Second, nil)
		b.startWaiter(t.Context(), t, request, 0, context.DeadlineExceeded)
		synctest.Sleep(time.Minute)
	})
}

func TestEstimateCountsTokensTakenSinceTheLastDenial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newEmptyBucket()
		b.startWaiter(t.Context(), t, Request{Cost: 1}, time.Second, nil)
		go func() { // the next head, on a store that is slow to answer
			_ = b.queue.Wait(t.Context(), Request{Cost: 1}, func() (Result, error) { time.Sleep(time.Second); return Result{}, nil })
		}()
		synctest.Sleep(time.Second)
		b.startWaiter(t.Context(), t, Request{Cost: 1, MaxDelay: 1500 * time.Millisecond}, 0, waitqueue.ErrWouldExceedDeadline)
		synctest.Sleep(time.Minute)
	})
}

func TestMaxDelayEndsAWaitThatWasUnderestimated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newEmptyBucket()
		b.startWaiter(t.Context(), t, Request{Cost: 1}, 11*time.Second, nil)
		b.startWaiter(t.Context(), t, Request{Cost: 1, MaxDelay: 2500 * time.Millisecond}, 2500*time.Millisecond, waitqueue.ErrWouldExceedDeadline)
		b.mu.Lock()
		b.emptyAt = b.emptyAt.Add(10 * time.Second) // another process takes tokens
		b.mu.Unlock()
		synctest.Sleep(time.Minute)
	})
}

func TestLaterWaitersMoveUpWhenOthersCancel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newEmptyBucket()
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Millisecond, cancel)
		b.startWaiter(ctx, t, Request{Cost: 5}, time.Millisecond, context.Canceled)
		b.startWaiter(t.Context(), t, Request{Cost: 1}, time.Second, nil)
		b.startWaiter(ctx, t, Request{Cost: 5}, time.Millisecond, context.Canceled)
		synctest.Sleep(500 * time.Millisecond)
		b.startWaiter(t.Context(), t, Request{Cost: 1, MaxDelay: 1500 * time.Millisecond}, 1500*time.Millisecond, nil)
		synctest.Sleep(time.Minute)
	})
}

func TestScopesAndKeysHaveSeparateQueues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newEmptyBucket()
		b.startWaiter(t.Context(), t, Request{Scope: 1, Key: "a", Cost: 1}, time.Second, nil)
		assert.True(t, b.queue.HasWaiters(Request{Scope: 1, Key: "a"}))
		assert.False(t, b.queue.HasWaiters(Request{Scope: 2, Key: "a"}))
		assert.False(t, b.queue.HasWaiters(Request{Scope: 1, Key: "b"}))
		synctest.Sleep(time.Minute)
	})
}

func TestPanicInTryLeavesTheQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var queue Queue
		results := []Result{{Delay: time.Second}}
		assert.Panics(t, func() {
			_ = queue.Wait(t.Context(), Request{}, func() (result Result, _ error) {
				result, results = results[0], results[1:]
				return result, nil
			})
		})
		assert.False(t, queue.HasWaiters(Request{}))
	})
}

func TestImmediateSuccessAllocatesNothing(t *testing.T) {
	b := newEmptyBucket()
	assert.Zero(t, testing.AllocsPerRun(100, func() { _ = b.waitForTokens(t.Context(), Request{MaxDelay: time.Second}) }))
}
