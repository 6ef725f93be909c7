package tokenbucket_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"runtime"
	"strings"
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

type tierLimits = map[string]tokenbucket.Limit

var (
	freeTier    = tokenbucket.PerSecond(1, 10)
	proTier     = tokenbucket.PerSecond(10, 100)
	blockedTier = tokenbucket.PerSecond(0, 0)
)

// A tierFixture is a Tiers on a manual clock, with every key in one tier.
type tierFixture struct {
	*tokenbucket.Tiers
	tier    atomic.Value
	elapsed atomic.Int64
	stores  map[string]*sharded.Store
}

func newTierFixture(t *testing.T, limits tierLimits) *tierFixture {
	t.Helper()
	fixture := &tierFixture{stores: map[string]*sharded.Store{}}
	fixture.tier.Store("free")
	clock := tokenbucket.WithClock(func() time.Time { return time.Unix(1e9, fixture.elapsed.Load()) })
	var err error
	fixture.Tiers, err = tokenbucket.NewTiers(limits,
		func(context.Context, string) (string, error) { return fixture.tier.Load().(string), nil },
		func(tier string, limit tokenbucket.Limit) (*sharded.Store, error) {
			if tier == "failing" {
				return nil, errors.New("out of memory")
			}
			assert.NotContains(t, fixture.stores, tier, "a tier's store is made once")
			fixture.stores[tier] = tokenbucket.Must(sharded.NewStore(limit, clock))
			return fixture.stores[tier], nil
		})
	require.NoError(t, err)
	return fixture
}

func takeFrom(t *testing.T, store tokenbucket.Store, n int) tokenbucket.Decision {
	t.Helper()
	d, err := store.Take(t.Context(), "alice", n)
	require.NoError(t, err)
	return d
}

func tierIsKey(_ context.Context, key string) (string, error) { return key, nil }

func newMemoryTier(_ string, limit tokenbucket.Limit) (*sharded.Store, error) {
	return sharded.NewStore(limit)
}

func TestTiersFromJSONGiveEachItsLimit(t *testing.T) {
	var limits tierLimits
	require.NoError(t, json.Unmarshal([]byte(
		`{"free": "1/s burst 10", "pro": "10/s burst 100", "enterprise": "100/s burst 1000"}`), &limits))
	fixture := newTierFixture(t, limits)
	for tier, burst := range map[string]int{"free": 10, "pro": 100, "enterprise": 1000} {
		fixture.tier.Store(tier)
		assert.True(t, takeFrom(t, fixture, burst).Allowed, tier)
		assert.Equal(t, 10*time.Second/time.Duration(burst), takeFrom(t, fixture, 1).RetryAfter, tier)

		require.NoError(t, fixture.Refund(t.Context(), "alice", 5))
		require.NoError(t, fixture.Charge(t.Context(), "alice", 2))
		assert.Equal(t, 3, takeFrom(t, fixture, 0).Remaining, tier)
	}
}

func TestUnlimitedAndBlockedTiersAnswerAsAStoreWould(t *testing.T) {
	for _, limit := range []tokenbucket.Limit{tokenbucket.Unlimited(), blockedTier, tokenbucket.PerSecond(5, 0)} {
		fixture, store := newTierFixture(t, tierLimits{"free": limit}), tokenbucket.Must(sharded.NewStore(limit))
		for _, n := range []int{math.MinInt, -1, 0, 1, math.MaxInt, 1} {
			assert.Equal(t, takeFrom(t, store, n), takeFrom(t, fixture, n), "%d of %v", n, limit)
		}
		assert.Equal(t, limit == tokenbucket.Unlimited(), len(fixture.stores) == 0)
	}
}

func TestUnknownTierIsAnError(t *testing.T) {
	fixture := newTierFixture(t, tierLimits{"free": freeTier, "pro": proTier})
	require.NoError(t, fixture.Update(tierLimits{"free": freeTier}))
	for _, tier := range []string{"", "gold", "FREE", "pro", strings.Repeat("x", 1<<20)} {
		fixture.tier.Store(tier)
		d, err := fixture.Take(t.Context(), "alice", 1)
		require.ErrorIs(t, err, tokenbucket.ErrUnknownTier)
		assert.False(t, d.Allowed)
		assert.Less(t, len(err.Error()), 200)
		require.ErrorIs(t, fixture.Refund(t.Context(), "alice", 1), tokenbucket.ErrUnknownTier)
		require.ErrorIs(t, fixture.Charge(t.Context(), "alice", 1), tokenbucket.ErrUnknownTier)
	}
}

func TestFailedTierLookupIsAnError(t *testing.T) {
	failure := errors.New("the accounts database is down")
	tiers := tokenbucket.Must(tokenbucket.NewTiers(tierLimits{"free": freeTier},
		func(context.Context, string) (string, error) { return "free", failure }, newMemoryTier))
	d, err := tiers.Take(t.Context(), "alice", 1)
	require.ErrorIs(t, err, failure)
	assert.False(t, d.Allowed)
}

func TestTierChangedAndRestoredRefillsNobody(t *testing.T) {
	for name, interim := range map[string]tierLimits{
		"the same again": {"free": freeTier},
		"another added":  {"free": freeTier, "pro": proTier},
		"larger burst":   {"free": tokenbucket.PerSecond(1, 1000)},
		"smaller burst":  {"free": tokenbucket.PerSecond(1, 5)},
		"removed":        {"pro": proTier},
		"unlimited":      {"free": tokenbucket.Unlimited()},
		"blocked":        {"free": blockedTier},
	} {
		t.Run(name, func(t *testing.T) {
			fixture := newTierFixture(t, tierLimits{"free": freeTier})
			takeFrom(t, fixture, 9)
			require.NoError(t, fixture.Update(interim))
			fixture.elapsed.Add(int64(2 * time.Second))
			require.NoError(t, fixture.Update(tierLimits{"free": freeTier}))
			assert.Equal(t, 3, takeFrom(t, fixture, 0).Remaining)
		})
	}
}

func TestTierRestoredWithAnotherLimitKeepsBalances(t *testing.T) {
	fixture := newTierFixture(t, tierLimits{"free": freeTier})
	takeFrom(t, fixture, 9)
	require.NoError(t, fixture.Update(tierLimits{"free": blockedTier}))
	assert.Equal(t, tokenbucket.Never, takeFrom(t, fixture, 1).RetryAfter)
	require.NoError(t, fixture.Update(tierLimits{"free": proTier}))
	d := takeFrom(t, fixture, 0)
	assert.Equal(t, 1, d.Remaining)
	assert.Equal(t, proTier, d.Limit)
}

func TestBlockedTierStillTakesRefundsAndCharges(t *testing.T) {
	fixture := newTierFixture(t, tierLimits{"free": freeTier})
	takeFrom(t, fixture, 5)
	require.NoError(t, fixture.Update(tierLimits{"free": blockedTier}))
	require.NoError(t, fixture.Refund(t.Context(), "alice", 3))
	require.NoError(t, fixture.Charge(t.Context(), "alice", 1))
	require.NoError(t, fixture.Update(tierLimits{"free": freeTier}))
	assert.Equal(t, 7, takeFrom(t, fixture, 0).Remaining)
}

func TestSwitchingTierAndBackAddsNoTokens(t *testing.T) {
	fixture := newTierFixture(t, tierLimits{"free": freeTier, "pro": proTier, "staff": tokenbucket.Unlimited()})
	allowed := map[string]int{}
	for range 200 {
		for _, tier := range []string{"free", "pro", "staff"} {
			fixture.tier.Store(tier)
			if takeFrom(t, fixture, 1).Allowed {
				allowed[tier]++
			}
		}
	}
	assert.Equal(t, map[string]int{"free": 10, "pro": 100, "staff": 200}, allowed)
}

func TestBadTierUpdateChangesNothing(t *testing.T) {
	tighter := tokenbucket.PerSecond(1, 2)
	for cause, bad := range map[string]tierLimits{
		"there are no tiers":             nil,
		`tier "pro": tokenbucket: inval`: {"free": tighter, "pro": {}},
		"the name is empty":              {"free": tighter, "": proTier},
		`tier "failing": out of memory`:  {"free": tighter, "pro": proTier, "failing": proTier},
	} {
		fixture := newTierFixture(t, tierLimits{"free": freeTier})
		before := takeFrom(t, fixture, 3)
		require.ErrorContains(t, fixture.Update(bad), cause)
		assert.Equal(t, before, takeFrom(t, fixture, 0), cause)

		fixture.tier.Store("pro")
		_, err := fixture.Take(t.Context(), "alice", 1)
		require.ErrorIs(t, err, tokenbucket.ErrUnknownTier, cause)

		require.NoError(t, fixture.Update(tierLimits{"pro": tighter}))
		assert.Equal(t, 2, takeFrom(t, fixture, 0).Remaining, cause)
	}
}

// smallBurstStore refuses some valid limits, as a third party's store might.
type smallBurstStore struct{ *sharded.Store }

func (s smallBurstStore) SetLimit(limit tokenbucket.Limit) error {
	if limit.Burst > 100 {
		return errors.New("too large")
	}
	return s.Store.SetLimit(limit)
}

func TestTierUpdateRefusedByAStoreIsUndone(t *testing.T) {
	before, after := tierLimits{}, tierLimits{}
	for i := range 100 {
		before[fmt.Sprint(i)], after[fmt.Sprint(i)] = freeTier, proTier
	}
	after["50"] = tokenbucket.PerSecond(1, 101)
	tiers := tokenbucket.Must(tokenbucket.NewTiers(before, tierIsKey, func(_ string, limit tokenbucket.Limit) (smallBurstStore, error) {
		return smallBurstStore{tokenbucket.Must(sharded.NewStore(limit))}, nil
	}))
	require.ErrorContains(t, tiers.Update(after), `tier "50": too large`)
	for tier := range before {
		assert.Equal(t, freeTier, tokenbucket.Must(tiers.Take(t.Context(), tier, 0)).Limit)
	}
}

func TestTierUpdatesUnderTrafficRefillNobody(t *testing.T) {
	const burst = 5000
	limit := tokenbucket.PerSecond(1, burst)
	fixture := newTierFixture(t, tierLimits{"free": limit})
	takeFrom(t, fixture, 1) // a full bucket would stay full under a larger Burst

	var allowed atomic.Int64
	var group errgroup.Group
	for range 4 {
		group.Go(func() error {
			for i := range burst {
				d, err := fixture.Take(t.Context(), "alice", 1)
				if err != nil && !errors.Is(err, tokenbucket.ErrUnknownTier) {
					return err
				}
				if d.Allowed && d.Limit != tokenbucket.Unlimited() {
					allowed.Add(1)
				}
				if i%100 == 0 {
					runtime.Gosched()
				}
			}
			return nil
		})
	}
	for range 100 {
		for _, limits := range []tierLimits{
			{"free": blockedTier}, {"free": tokenbucket.PerSecond(7, 2*burst)},
			{"free": tokenbucket.Unlimited()}, {"pro": proTier}, {"free": limit},
		} {
			require.NoError(t, fixture.Update(limits))
			runtime.Gosched()
		}
	}
	require.NoError(t, group.Wait())
	assert.Equal(t, burst-1, int(allowed.Load())+takeFrom(t, fixture, 0).Remaining)
}

func TestCallInFlightSurvivesTheRemovalOfItsOldTier(t *testing.T) {
	var tiers *tokenbucket.Tiers
	tiers = tokenbucket.Must(tokenbucket.NewTiers(tierLimits{"free": freeTier},
		func(context.Context, string) (string, error) { return "free", tiers.Update(tierLimits{"pro": proTier}) },
		newMemoryTier))
	assert.Equal(t, 9, takeFrom(t, tiers, 1).Remaining)
}

func TestRemovedTierReleasesItsFullBuckets(t *testing.T) {
	fixture := newTierFixture(t, tierLimits{"free": freeTier})
	takeFrom(t, fixture, 1)
	require.NoError(t, fixture.Update(tierLimits{"pro": proTier}))
	assert.Equal(t, 1, fixture.stores["free"].Stats().Clients)
	fixture.elapsed.Add(int64(time.Minute))
	require.NoError(t, fixture.Update(tierLimits{"pro": proTier}))
	assert.Zero(t, fixture.stores["free"].Stats().Clients)
}

func TestRemovedTierBehindAFallbackReleasesItsFullBuckets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backup, server := newMemoryStore(freeTier), new(fakeServer)
		server.killNode("")
		tiers := tokenbucket.Must(tokenbucket.NewTiers(tierLimits{"alice": freeTier}, tierIsKey,
			func(_ string, limit tokenbucket.Limit) (*tokenbucket.Fallback, error) {
				return tokenbucket.NewFallback(server.newStore(limit), backup, nil), nil
			}))
		takeFrom(t, tiers, 1)
		assert.Equal(t, 1, backup.Stats().Clients)
		time.Sleep(time.Minute)
		require.NoError(t, tiers.Update(tierLimits{"staff": tokenbucket.Unlimited()}))
		assert.Zero(t, backup.Stats().Clients)
	})
}

func TestTenThousandOverridesUseLittleMemory(t *testing.T) {
	const overrides = 10_000
	limits := tierLimits{}
	for i := range overrides {
		limits[fmt.Sprint("customer-", i)] = tokenbucket.PerHour(1, i+1)
	}
	getHeapBytes := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before := getHeapBytes()
	tiers := tokenbucket.Must(tokenbucket.NewTiers(maps.Clone(limits), tierIsKey, newMemoryTier))
	for customer, limit := range limits {
		require.Equal(t, limit.Burst-1, tokenbucket.Must(tiers.Take(t.Context(), customer, 1)).Remaining)
	}
	assert.Less(t, (getHeapBytes()-before)/overrides, int64(4096), "bytes for each override in use")
	runtime.KeepAlive(tiers)
}
