package tokenbucket_test

import (
	"context"
	"math"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// An uncomparableStore panics when compared with ==.
type uncomparableStore struct {
	tokenbucket.Store
	_ []string
}

// An embeddingStore gets every optional method of a sharded.Store, and overrides Take.
type embeddingStore struct {
	*sharded.Store
	onTake func(n int)
}

func (s *embeddingStore) Take(ctx context.Context, key string, n int) (tokenbucket.Decision, error) {
	s.onTake(n)
	return s.Store.Take(ctx, key, n)
}

// getStoreKinds returns a constructor for each way that TakeAll treats a store.
func getStoreKinds(server *fakeServer) map[string]func(tokenbucket.Limit) tokenbucket.Store {
	return map[string]func(tokenbucket.Limit) tokenbucket.Store{
		"memory":       func(l tokenbucket.Limit) tokenbucket.Store { return newMemoryStore(l) },
		"remote":       func(l tokenbucket.Limit) tokenbucket.Store { return server.newStore(l) },
		"other remote": func(l tokenbucket.Limit) tokenbucket.Store { return new(fakeServer).newStore(l) },
		"plain":        func(l tokenbucket.Limit) tokenbucket.Store { return newClaimStore(l) },
		"uncomparable": func(l tokenbucket.Limit) tokenbucket.Store { return uncomparableStore{Store: newMemoryStore(l)} },
		"embedding":    func(l tokenbucket.Limit) tokenbucket.Store { return &embeddingStore{newMemoryStore(l), func(int) {}} },
		"wrapper":      func(l tokenbucket.Limit) tokenbucket.Store { return prefixedStore{server.newStore(l), "p"} },
		"fallback": func(l tokenbucket.Limit) tokenbucket.Store {
			return tokenbucket.NewFallback(server.newStore(l), newMemoryStore(l), nil)
		},
	}
}

func TestDeniedCallCausesNoOtherCallersDenial(t *testing.T) {
	for kind, newStore := range getStoreKinds(new(fakeServer)) {
		for _, sharedIndex := range []int{0, 1} {
			shared, balances := newStore(newQuota(1)), []int{}
			drained := &embeddingStore{newMemoryStore(newQuota(1)), func(int) { // another caller, in mid-call
				balances = append(balances, takeFrom(t, shared, 0).Remaining)
			}}
			takeFrom(t, drained.Store, 1)
			claims := slices.Insert([]tokenbucket.Claim{claimOn(drained, 1)}, sharedIndex, claimOn(shared, 1))
			d, _, err := tokenbucket.TakeAll(t.Context(), claims...)
			require.NoError(t, err)
			assert.False(t, d.Allowed, kind)
			assert.Equal(t, []int{1}, slices.Compact(balances), kind)
		}
	}
}

func TestDeniedCallTakesNothingInAnyOrder(t *testing.T) {
	for kind, newStore := range getStoreKinds(new(fakeServer)) {
		drained := newStore(newQuota(1))
		takeFrom(t, drained, 1)
		shared := &embeddingStore{newMemoryStore(newQuota(5)), func(n int) { assert.Zero(t, n, kind) }}
		assert.False(t, takeFrom(t, tokenbucket.All(shared, drained), 1).Allowed, kind)
		assert.False(t, takeFrom(t, tokenbucket.All(drained, shared), 1).Allowed, kind)
	}
}

func TestEveryPairOfStoresIsAllOrNothing(t *testing.T) {
	kinds := getStoreKinds(new(fakeServer))
	for firstKind, newFirst := range kinds {
		for secondKind, newSecond := range kinds {
			for _, bursts := range [][]int{{3, 9}, {9, 3}} {
				first, second := newFirst(newQuota(bursts[0])), newSecond(newQuota(bursts[1]))
				both, name := tokenbucket.All(first, second), firstKind+" and "+secondKind
				assert.Equal(t, 1, takeFrom(t, both, 2).Remaining, name)
				d := takeFrom(t, both, 2)
				assert.False(t, d.Allowed, name)
				assert.Equal(t, newQuota(3), d.Limit, name)
				assert.Equal(t, bursts[0]-2, takeFrom(t, first, 0).Remaining, name)
				assert.Equal(t, bursts[1]-2, takeFrom(t, second, 0).Remaining, name)
			}
		}
	}
}

func TestClaimsOnOneBucketAddUp(t *testing.T) {
	for kind, newStore := range getStoreKinds(new(fakeServer)) {
		store := newStore(tokenbucket.PerDay(1, 10))
		for _, c := range []struct {
			costs     [2]int
			isAllowed bool
			remaining int
		}{
			{[2]int{6, 6}, false, 10},
			{[2]int{5, -1}, false, 10},
			{[2]int{math.MaxInt, math.MaxInt}, false, 10},
			{[2]int{3, 4}, true, 3},
			{[2]int{2, 2}, false, 3},
		} {
			d, _, err := tokenbucket.TakeAll(t.Context(), claimOn(store, c.costs[0]), claimOn(store, c.costs[1]))
			require.NoError(t, err)
			assert.Equal(t, c.isAllowed, d.Allowed, "%s %v", kind, c.costs)
			assert.Equal(t, c.remaining, takeFrom(t, store, 0).Remaining, "%s %v", kind, c.costs)
		}
		assert.True(t, takeFrom(t, tokenbucket.All(store, store), 1).Allowed, kind)
		assert.Equal(t, 1, takeFrom(t, store, 0).Remaining, kind)
	}
}

func TestClaimsOnOneBucketAddUpInACallOfAnySize(t *testing.T) {
	for _, keyCount := range []int{3, 16, 17, 33, 5000} {
		store := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(0, 5)))
		var claims []tokenbucket.Claim
		for i := range 2 * keyCount {
			claims = append(claims, tokenbucket.Claim{Store: store, Key: strconv.Itoa(i % keyCount), N: 1 + i/keyCount})
		}
		for _, expected := range []bool{true, false} {
			d, _, err := tokenbucket.TakeAll(t.Context(), claims...)
			require.NoError(t, err)
			assert.Equal(t, expected, d.Allowed, keyCount)
			assert.Equal(t, 2, d.Remaining, keyCount)
		}
	}
}

func TestClaimsThatAddUpPastBurstAreNeverAllowed(t *testing.T) {
	store := newMemoryStore(freeTier)
	assert.Equal(t, tokenbucket.Never, takeFrom(t, tokenbucket.All(store, tokenbucket.All(store)), 6).RetryAfter)
}

func TestLocalDenialCostsNoRoundTrip(t *testing.T) {
	server := new(fakeServer)
	remote, local := server.newStore(newQuota(5)), newMemoryStore(newQuota(1))
	claims := []tokenbucket.Claim{claimOn(remote, 1), claimOn(local, 1), claimOn(newMemoryStore(newQuota(5)), 1)}
	decisions := make([]tokenbucket.Decision, len(claims))
	takeEach := func() {
		tightest, err := tokenbucket.TakeEach(t.Context(), claims, decisions)
		require.NoError(t, err)
		assert.Equal(t, 1, tightest)
	}
	assert.Equal(t, 1, server.countRoundTrips(takeEach))
	assert.Equal(t, []int{4, 0, 4}, []int{decisions[0].Remaining, decisions[1].Remaining, decisions[2].Remaining})

	assert.Zero(t, server.countRoundTrips(takeEach))
	assert.Zero(t, decisions[0])
	assert.False(t, decisions[1].Allowed)
	assert.True(t, decisions[2].Allowed)
	assert.Equal(t, 4, decisions[2].Remaining)
}

func TestLostRaceRefundsTheOtherClaims(t *testing.T) {
	remote := new(fakeServer).newStore(freeTier)
	assert.False(t, takeFrom(t, tokenbucket.All(remote, newRacedStore(t)), 4).Allowed)
	assert.Equal(t, 10, takeFrom(t, remote, 0).Remaining)
}

func TestTakeEachRejectsBadArguments(t *testing.T) {
	store, decisions := newMemoryStore(newQuota(5)), []tokenbucket.Decision{{Allowed: true}, {Allowed: true}}
	_, err := tokenbucket.TakeEach(t.Context(), []tokenbucket.Claim{claimOn(store, 1), claimOn(store, 1)}, decisions[:1])
	require.ErrorContains(t, err, "len(decisions) = 1 is less than len(claims) = 2")
	failedIndex, err := tokenbucket.TakeEach(t.Context(), []tokenbucket.Claim{claimOn(store, 1), {}}, decisions)
	require.ErrorContains(t, err, "claims[1].Store is nil")
	assert.Equal(t, 1, failedIndex)
	assert.Equal(t, make([]tokenbucket.Decision, 2), decisions)
	assert.Equal(t, 5, takeFrom(t, store, 0).Remaining)
	assert.PanicsWithValue(t, "tokenbucket: All: the store at index 1 is nil", func() { tokenbucket.All(store, nil) })
}

func newTenClaims(newStore func(tokenbucket.Limit) tokenbucket.Store) (claims []tokenbucket.Claim) {
	for range 10 {
		claims = append(claims, claimOn(newStore(newQuota(100)), 1))
	}
	return claims
}

func TestLimitsOnOneServerCostOneRoundTripAndOneTimeout(t *testing.T) {
	for kind, expectedErr := range map[string]error{"remote": os.ErrDeadlineExceeded, "wrapper": os.ErrDeadlineExceeded, "fallback": nil} {
		runWithServer(t, func(t *testing.T, server *fakeServer) {
			claims := newTenClaims(getStoreKinds(server)[kind])
			var err error
			takeAll := func() { _, _, err = tokenbucket.TakeAll(t.Context(), claims...) }
			assert.Equal(t, 1, server.countRoundTrips(takeAll), kind)
			require.NoError(t, err)

			server.setLatency(time.Hour)
			for range 5 {
				start := time.Now()
				takeAll()
				require.ErrorIs(t, err, expectedErr)
				assert.Less(t, time.Since(start), 2*fakeTimeout, kind)
				time.Sleep(time.Second)
			}
		})
	}
}

func TestFallbacksOfOneCallShareOneWaitForTheirProbes(t *testing.T) {
	runWithServer(t, func(t *testing.T, server *fakeServer) {
		claims := newTenClaims(getStoreKinds(server)["fallback"])
		server.killNode("")
		assert.Equal(t, 1, server.countRoundTrips(func() { _, _, _ = tokenbucket.TakeAll(t.Context(), claims...) }))
		server.setLatency(time.Hour)
		time.Sleep(time.Second)
		start := time.Now()
		d, _, err := tokenbucket.TakeAll(t.Context(), claims...)
		require.NoError(t, err)
		assert.Equal(t, 98, d.Remaining)
		assert.Equal(t, 20*time.Millisecond, time.Since(start))
	})
}

func TestCombinedCallMovesOnlyTheClaimsOfADeadNode(t *testing.T) {
	runWithServer(t, func(t *testing.T, server *fakeServer) {
		server.nodeByKey = map[string]string{"alice": "node1", "acme": "node2"}
		server.killNode("node1")
		primary, backup := server.newStore(primaryLimit), newMemoryStore(backupLimit)
		fallback := tokenbucket.NewFallback(primary, backup, nil)
		decisions := make([]tokenbucket.Decision, 2)
		_, err := tokenbucket.TakeEach(t.Context(), []tokenbucket.Claim{{Store: fallback, Key: "acme", N: 1}, claimOn(fallback, 3)}, decisions)
		require.NoError(t, err)
		assert.Equal(t, []int{primaryLimit.Burst - 1, backupLimit.Burst - 3}, []int{decisions[0].Remaining, decisions[1].Remaining})

		server.killNode("none")
		time.Sleep(time.Second)
		require.NoError(t, fallback.Refund(t.Context(), "alice", 2))
		assert.Equal(t, backupLimit.Burst-1, takeFrom(t, backup, 0).Remaining)
	})
}

func TestClaimWithoutABackupFailsTheCall(t *testing.T) {
	runWithServer(t, func(t *testing.T, server *fakeServer) {
		server.killNode("")
		backup := newMemoryStore(backupLimit)
		both := tokenbucket.All(tokenbucket.NewFallback(server.newStore(primaryLimit), backup, nil), server.newStore(primaryLimit))
		for range 2 {
			assert.Equal(t, 1, server.countRoundTrips(func() {
				_, err := both.Take(t.Context(), "alice", 1)
				require.ErrorIs(t, err, errPrimaryDown)
			}))
		}
		assert.Equal(t, backupLimit.Burst, takeFrom(t, backup, 0).Remaining)
	})
}
