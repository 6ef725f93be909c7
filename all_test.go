package tokenbucket_test

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// A claimStore is a plain Store that checks its context, as a remote one does, and has hooks for tests.
type claimStore struct {
	tokenbucket.Store
	afterTake          func(n int)
	takeErr, refundErr error
}

// newClaimStore returns a store whose clock is stopped.
func newClaimStore(limit tokenbucket.Limit) *claimStore {
	stopped := tokenbucket.WithClock(func() time.Time { return time.Unix(1e9, 0) })
	return &claimStore{Store: tokenbucket.Must(sharded.NewStore(limit, stopped)), afterTake: func(int) {}}
}

func (s *claimStore) Take(ctx context.Context, key string, n int) (tokenbucket.Decision, error) {
	if err := errors.Join(ctx.Err(), s.takeErr); err != nil {
		return tokenbucket.Decision{}, err
	}
	defer s.afterTake(n)
	return s.Store.Take(ctx, key, n)
}

func (s *claimStore) Refund(ctx context.Context, key string, n int) error {
	if err := errors.Join(ctx.Err(), s.refundErr); err != nil {
		return err
	}
	return s.Store.Refund(ctx, key, n)
}

func claimOn(store tokenbucket.Store, n int) tokenbucket.Claim {
	return tokenbucket.Claim{Store: store, Key: "alice", N: n}
}

func TestDenialByOneLimitChargesNeither(t *testing.T) {
	for _, reversed := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			first := tokenbucket.Must(sharded.NewStore(tokenbucket.PerMinute(2, 2)))
			second := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(1, 1)))
			if reversed {
				first, second = second, first
			}
			both := tokenbucket.All(first, second)
			assert.True(t, takeFrom(t, both, 1).Allowed)
			assert.False(t, takeFrom(t, both, 1).Allowed)
			time.Sleep(time.Second)
			assert.True(t, takeFrom(t, both, 1).Allowed)
		})
	}
}

func TestAllowedDecisionIsTheOneWithFewestRepeats(t *testing.T) {
	requests, words := newClaimStore(tokenbucket.PerSecond(1, 6)), newClaimStore(tokenbucket.PerSecond(100, 1500))
	d, tightest, err := tokenbucket.TakeAll(t.Context(),
		claimOn(newClaimStore(tokenbucket.Unlimited()), 1<<30),
		claimOn(newClaimStore(blockedTier), 0),
		claimOn(requests, 1),
		tokenbucket.Claim{Store: words, Key: "acme", N: 500},
		claimOn(newClaimStore(tokenbucket.PerSecond(1, 3)), 1)) // as few repeats, and full sooner
	require.NoError(t, err)
	assert.Equal(t, 3, tightest)
	assert.True(t, d.Allowed)
	assert.Equal(t, 1000, d.Remaining)
	assert.Equal(t, 5, takeFrom(t, requests, 0).Remaining)
	assert.Equal(t, 1500, takeFrom(t, words, 0).Remaining, "another key's bucket")
}

func TestDenialIsTheOneWithTheLongestWait(t *testing.T) {
	second, minute := newClaimStore(tokenbucket.PerSecond(1, 1)), newClaimStore(tokenbucket.PerMinute(1, 1))
	large := newClaimStore(proTier)
	takeFrom(t, tokenbucket.All(second, minute), 1)
	for _, c := range []struct {
		claims   []tokenbucket.Claim
		tightest int
		wait     time.Duration
	}{
		{[]tokenbucket.Claim{claimOn(second, 1), claimOn(large, 1), claimOn(minute, 1)}, 2, time.Minute},
		{[]tokenbucket.Claim{claimOn(large, 1), claimOn(minute, 1), claimOn(second, 1)}, 1, time.Minute},
		{[]tokenbucket.Claim{claimOn(second, 1), claimOn(large, 101)}, 1, tokenbucket.Never},
		{[]tokenbucket.Claim{claimOn(second, 1), claimOn(large, -1)}, 1, tokenbucket.Never},
		{[]tokenbucket.Claim{claimOn(second, 1), claimOn(&claimStore{takeErr: errors.New("down")}, 1)}, 0, time.Second},
	} {
		d, tightest, err := tokenbucket.TakeAll(t.Context(), c.claims...)
		require.NoError(t, err)
		assert.False(t, d.Allowed)
		assert.Equal(t, c.tightest, tightest)
		assert.Equal(t, c.wait, d.RetryAfter)
		assert.Equal(t, 100, takeFrom(t, large, 0).Remaining)
	}
}

func TestLaterClaimThatRefillsDuringADenialIsNotCharged(t *testing.T) {
	empty, refilling := newClaimStore(freeTier), newClaimStore(freeTier)
	takeFrom(t, tokenbucket.All(empty, refilling), 10)
	refilling.afterTake = func(n int) {
		if n == 0 {
			assert.NoError(t, refilling.Refund(t.Context(), "alice", 4))
		}
	}
	assert.False(t, takeFrom(t, tokenbucket.All(empty, refilling), 1).Allowed)
	assert.Equal(t, 4, takeFrom(t, refilling.Store, 0).Remaining)
}

func TestCancelledContextLeavesNoClaimCharged(t *testing.T) {
	for cancelAfter := range 2 {
		stores := []*claimStore{newClaimStore(freeTier), newClaimStore(blockedTier)}
		ctx, cancel := context.WithCancel(t.Context())
		stores[cancelAfter].afterTake = func(int) { cancel() }
		d, by, err := tokenbucket.TakeAll(ctx, claimOn(stores[0], 4), claimOn(stores[1], 1))
		cancel()
		assert.Equal(t, cancelAfter == 0, errors.Is(err, context.Canceled))
		assert.False(t, d.Allowed)
		assert.Equal(t, 1, by)
		assert.Equal(t, 10, takeFrom(t, stores[0], 0).Remaining)
	}
}

// newRacedStore returns a store that another caller drains just after it is checked.
func newRacedStore(t *testing.T) *claimStore {
	store := newClaimStore(freeTier)
	store.afterTake = func(n int) {
		if n == 0 {
			assert.NoError(t, store.Charge(t.Context(), "alice", 10))
		}
	}
	return store
}

func TestFailedRefundIsReportedAndTheOthersProceed(t *testing.T) {
	broken, healthy := newClaimStore(freeTier), newClaimStore(freeTier)
	broken.refundErr = errors.New("down")
	d, failedIndex, err := tokenbucket.TakeAll(t.Context(), claimOn(newRacedStore(t), 1), claimOn(broken, 1), claimOn(healthy, 1))
	require.ErrorIs(t, err, broken.refundErr)
	assert.False(t, d.Allowed)
	assert.Equal(t, 1, failedIndex)
	assert.Equal(t, 10, takeFrom(t, healthy, 0).Remaining)
}

func TestClaimIsRefundedToTheTierItCameFrom(t *testing.T) {
	fixture := newTierFixture(t, tierLimits{"free": freeTier, "pro": proTier})
	fixture.tier.Store("pro")
	takeFrom(t, fixture, 100)
	fixture.tier.Store("free")
	denier := newRacedStore(t)
	drain := denier.afterTake
	denier.afterTake = func(n int) { drain(n); fixture.tier.Store("pro") }

	assert.False(t, takeFrom(t, tokenbucket.All(denier, fixture.Tiers), 5).Allowed)
	assert.Equal(t, 10, takeFrom(t, fixture.stores["free"], 0).Remaining)
	assert.Zero(t, takeFrom(t, fixture.stores["pro"], 0).Remaining)
}

func TestNoClaimsIsAnError(t *testing.T) {
	d, _, err := tokenbucket.TakeAll(t.Context())
	require.Error(t, err)
	assert.False(t, d.Allowed)
}

func TestAllChargesAndRefundsEveryStore(t *testing.T) {
	free, pro := newClaimStore(freeTier), newClaimStore(proTier)
	both := tokenbucket.All(free, pro)
	require.NoError(t, both.Charge(t.Context(), "alice", 7))
	require.NoError(t, both.Refund(t.Context(), "alice", 2))
	free.refundErr = errors.New("down")
	require.ErrorIs(t, both.Refund(t.Context(), "alice", 1), free.refundErr)
	assert.Equal(t, 5, takeFrom(t, free, 0).Remaining)
	assert.Equal(t, 96, takeFrom(t, pro, 0).Remaining)
}

func TestConcurrentClaimsAreChargedToAllOrNone(t *testing.T) {
	wide, narrow := newClaimStore(tokenbucket.PerSecond(1, 5000)), newClaimStore(tokenbucket.PerSecond(1, 900))
	var allowed atomic.Int64
	var group errgroup.Group
	for range 8 {
		group.Go(func() error {
			for range 500 {
				d, _, err := tokenbucket.TakeAll(t.Context(), claimOn(wide, 2), claimOn(narrow, 3))
				if err != nil {
					return err
				}
				if d.Allowed {
					allowed.Add(1)
				}
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
	assert.EqualValues(t, 300, allowed.Load())
	assert.Equal(t, 4400, takeFrom(t, wide, 0).Remaining)
}

// countAllocations returns the fewest allocations of 50 runs, since under the race
// detector a sync.Pool drops items at random. It makes 100 calls.
func countAllocations(call func()) float64 {
	count := math.Inf(1)
	for range 50 {
		count = min(count, testing.AllocsPerRun(1, call))
	}
	return count
}

func TestTiersAndCombinedLimitsAllocateNothing(t *testing.T) {
	fixture := newTierFixture(t, tierLimits{"free": tokenbucket.PerSecond(1, 1e6)})
	both := tokenbucket.All(fixture.Tiers, tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(1, 1e6))))
	assert.Zero(t, countAllocations(func() { _, _ = both.Take(t.Context(), "alice", 1) }))
	assert.Equal(t, int(1e6-100), takeFrom(t, fixture, 0).Remaining)
}
