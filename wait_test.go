package tokenbucket_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
)

// runWithDrainedStores runs test on each kind of store that Wait retries, drained at 1/s with Burst 10.
func runWithDrainedStores(t *testing.T, test func(t *testing.T, store tokenbucket.Store)) {
	for kind, newStore := range map[string]func() tokenbucket.Store{
		"All":          func() tokenbucket.Store { return tokenbucket.All(newMemoryStore(proTier), newMemoryStore(freeTier)) },
		"plain":        func() tokenbucket.Store { return struct{ tokenbucket.Store }{newMemoryStore(freeTier)} },
		"uncomparable": func() tokenbucket.Store { return uncomparableStore{Store: newMemoryStore(freeTier)} },
		"embedding":    func() tokenbucket.Store { return &embeddingStore{newMemoryStore(freeTier), func(int) {}} },
	} {
		t.Run(kind, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store := newStore()
				takeFrom(t, store, 10)
				test(t, store)
			})
		})
	}
}

func TestWaitServesLargeAndSmallCostsInArrivalOrder(t *testing.T) {
	runWithDrainedStores(t, func(t *testing.T, store tokenbucket.Store) {
		var waiters sync.WaitGroup
		start, totalCost := time.Now(), 0
		for _, cost := range []int{5, 1, 1, 10, 1} {
			totalCost += cost
			expected := time.Duration(totalCost) * time.Second
			waiters.Go(func() {
				err := tokenbucket.Wait(t.Context(), store, "alice", cost)
				assert.InDelta(t, expected, time.Since(start), 20)
				assert.NoError(t, err)
			})
			synctest.Wait()
		}
		waiters.Wait()
	})
}

func TestWaitThatCannotSucceedFailsAtOnce(t *testing.T) {
	runWithDrainedStores(t, func(t *testing.T, store tokenbucket.Store) {
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		for range 2 { // without and then with a waiter ahead
			require.ErrorIs(t, tokenbucket.Wait(t.Context(), store, "alice", 11), tokenbucket.ErrExceedsBurst)
			require.ErrorContains(t, tokenbucket.Wait(t.Context(), store, "alice", -1), "n = -1")
			require.ErrorIs(t, tokenbucket.Wait(ctx, store, "alice", 4), tokenbucket.ErrWouldExceedDeadline)
			require.NoError(t, tokenbucket.Wait(ctx, store, "alice", 0))
			require.NoError(t, tokenbucket.Wait(ctx, store, "bob", 1))
			go func() { _ = tokenbucket.Wait(ctx, store, "alice", 2) }()
			synctest.Wait()
		}
		require.ErrorIs(t, tokenbucket.Wait(ctx, store, "alice", 2), tokenbucket.ErrWouldExceedDeadline)
		cancel()
		require.ErrorIs(t, tokenbucket.Wait(ctx, store, "bob", 1), context.Canceled)
		assert.Zero(t, time.Since(start))
	})
}

func TestWaitSeesARefundWithinASecond(t *testing.T) {
	runWithDrainedStores(t, func(t *testing.T, store tokenbucket.Store) {
		start := time.Now()
		time.AfterFunc(time.Millisecond, func() { assert.NoError(t, store.Refund(t.Context(), "alice", 10)) })
		require.NoError(t, tokenbucket.Wait(t.Context(), store, "alice", 10))
		assert.Equal(t, time.Second, time.Since(start))
	})
}

func TestWaitersOnDifferentUncomparableStoresAreIndependent(t *testing.T) {
	runWithDrainedStores(t, func(t *testing.T, drained tokenbucket.Store) {
		go func() { _ = tokenbucket.Wait(t.Context(), drained, "alice", 10) }()
		synctest.Wait()
		start := time.Now()
		require.NoError(t, tokenbucket.Wait(t.Context(), uncomparableStore{Store: newMemoryStore(freeTier)}, "alice", 1))
		assert.Zero(t, time.Since(start))
	})
}

func TestWaitWithTokensAvailableAllocatesNothing(t *testing.T) {
	store := tokenbucket.All(newMemoryStore(newQuota(1e6)), newMemoryStore(newQuota(1e6)))
	assert.Zero(t, countAllocations(func() { _ = tokenbucket.Wait(t.Context(), store, "alice", 1) }))
}
