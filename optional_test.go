package tokenbucket_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// newSingleTier returns Tiers whose only tier, "outer", is served by store.
func newSingleTier(store tokenbucket.Store) tokenbucket.Store {
	tierStore, ok := store.(tokenbucket.TierStore)
	if !ok {
		tierStore = prefixedStore{inner: store}
	}
	return tokenbucket.Must(tokenbucket.NewTiers(tierLimits{"outer": freeTier},
		func(context.Context, string) (string, error) { return "outer", nil },
		func(string, tokenbucket.Limit) (tokenbucket.TierStore, error) { return tierStore, nil }))
}

// layers put a store inside another that adds no tighter limit.
var layers = map[string]func(tokenbucket.Store) tokenbucket.Store{
	"All": func(store tokenbucket.Store) tokenbucket.Store {
		return tokenbucket.All(newMemoryStore(tokenbucket.Unlimited()), store)
	},
	"Fallback": func(store tokenbucket.Store) tokenbucket.Store {
		return tokenbucket.NewFallback(store, newMemoryStore(tokenbucket.Unlimited()), nil)
	},
	"Tiers":   newSingleTier,
	"wrapper": func(store tokenbucket.Store) tokenbucket.Store { return prefixedStore{inner: store} },
}

type nesting struct {
	outer, inner string
	server       *fakeServer
}

func (n nesting) wrapStore(store tokenbucket.Store) tokenbucket.Store {
	return layers[n.outer](layers[n.inner](store))
}

func (n nesting) hasLayer(name string) bool { return n.outer == name || n.inner == name }

// runNestings runs test for every nesting of two layers.
func runNestings(t *testing.T, test func(t *testing.T, n nesting)) {
	for outer := range layers {
		for inner := range layers {
			t.Run(outer+" of "+inner, func(t *testing.T) {
				runWithServer(t, func(t *testing.T, server *fakeServer) { test(t, nesting{outer, inner, server}) })
			})
		}
	}
}

// A compositeSubject is a composite of two stores that always have the same limit.
type compositeSubject struct {
	tokenbucket.Store
	tokenbucket.Resetter
	tokenbucket.Pauser
	first, second *sharded.Store
}

func (s compositeSubject) SetLimit(limit tokenbucket.Limit) error {
	return errors.Join(s.first.SetLimit(limit), s.second.SetLimit(limit))
}

func (s compositeSubject) WaitN(ctx context.Context, key string, n int) error {
	return tokenbucket.Wait(ctx, s.Store, key, n)
}

func TestCompositesConform(t *testing.T) {
	for name, combineStores := range map[string]func(a, b tokenbucket.Store) tokenbucket.Store{
		"All":   func(a, b tokenbucket.Store) tokenbucket.Store { return tokenbucket.All(a, b) },
		"Tiers": func(a, _ tokenbucket.Store) tokenbucket.Store { return newSingleTier(a) },
		"All of Tiers, wrapper": func(a, b tokenbucket.Store) tokenbucket.Store {
			return tokenbucket.All(newSingleTier(a), prefixedStore{inner: b})
		},
	} {
		t.Run(name, func(t *testing.T) {
			conformance.RunStore(t, conformance.StoreSubject{
				New: func(_ *testing.T, limit tokenbucket.Limit, clock *exact.Clock) (conformance.Store, error) {
					first, err := sharded.NewStore(limit, tokenbucket.WithClock(clock.Now))
					if err != nil {
						return nil, err
					}
					second := tokenbucket.Must(sharded.NewStore(limit, tokenbucket.WithClock(clock.Now)))
					store := combineStores(first, second)
					return compositeSubject{store, store.(tokenbucket.Resetter), store.(tokenbucket.Pauser), first, second}, nil
				},
				Tolerance:   exact.InMemory,
				RetriesWait: name != "Tiers",
			})
		})
	}
}

func TestNestedResolveNamesTheTierAndPinsItsBucket(t *testing.T) {
	runNestings(t, func(t *testing.T, n nesting) {
		fixture := newTierFixture(t, tierLimits{"free": freeTier, "pro": proTier})
		store := n.wrapStore(fixture.Tiers)
		for _, tiers := range [][2]string{{"free", "pro"}, {"pro", "free"}} {
			fixture.tier.Store(tiers[0])
			tier, resolved, err := tokenbucket.Resolve(t.Context(), store, "alice")
			require.NoError(t, err)
			if n.hasLayer("Tiers") {
				assert.Equal(t, "outer", tier)
			} else {
				assert.Equal(t, tiers[0], tier)
			}
			d := takeFrom(t, resolved, 5)
			fixture.tier.Store(tiers[1])
			require.NoError(t, resolved.Refund(t.Context(), "alice", 2))
			assert.Equal(t, d.Limit.Burst-3, takeFrom(t, fixture.stores[tiers[0]], 0).Remaining)
		}

		fixture.tier.Store("gold")
		_, _, err := tokenbucket.Resolve(t.Context(), store, "alice")
		require.ErrorIs(t, err, tokenbucket.ErrUnknownTier)
		_, err = store.Take(t.Context(), "alice", 1)
		require.ErrorIs(t, err, tokenbucket.ErrUnknownTier)
	})
}

func TestNestedResetAndSweepAreForwarded(t *testing.T) {
	runNestings(t, func(t *testing.T, n nesting) {
		store := n.wrapStore(n.server.newStore(freeTier))
		takeFrom(t, store, 10)
		require.NoError(t, store.(tokenbucket.Resetter).Reset(t.Context(), "alice"))
		assert.Equal(t, 10, takeFrom(t, store, 0).Remaining)
		store.(tokenbucket.Sweeper).Sweep()
		assert.Equal(t, 1, n.server.sweepCount)

		err := n.wrapStore(newClaimStore(freeTier)).(tokenbucket.Resetter).Reset(t.Context(), "alice")
		require.ErrorIs(t, err, errors.ErrUnsupported)
	})
}

func TestNestedPauseAndWaitAreForwarded(t *testing.T) {
	runNestings(t, func(t *testing.T, n nesting) {
		store, start := n.wrapStore(n.server.newStore(freeTier)), time.Now()
		for range 10 {
			require.NoError(t, tokenbucket.Pause(t.Context(), store, "alice", 30*time.Second))
		}
		require.NoError(t, tokenbucket.Wait(t.Context(), store, "alice", 3))
		assert.InDelta(t, 32*time.Second, time.Since(start), 10)
		assert.Equal(t, n.hasLayer("All"), n.server.waitCount == 0, "only All retries")

		require.ErrorIs(t, tokenbucket.Wait(t.Context(), store, "alice", 11), tokenbucket.ErrExceedsBurst)
		require.ErrorIs(t, tokenbucket.Pause(t.Context(), n.wrapStore(newClaimStore(freeTier)), "alice", time.Second), errors.ErrUnsupported)
	})
}

func TestNestedClaimsShareOneRoundTrip(t *testing.T) {
	runNestings(t, func(t *testing.T, n nesting) {
		large := n.server.newStore(proTier)
		both := tokenbucket.All(n.wrapStore(large), n.wrapStore(n.server.newStore(freeTier)))
		for _, isAllowed := range []bool{true, false} {
			assert.Equal(t, 1, n.server.countRoundTrips(func() { assert.Equal(t, isAllowed, takeFrom(t, both, 6).Allowed) }))
			assert.Equal(t, 94, takeFrom(t, large, 0).Remaining)
		}
	})
}

func TestNestedDeadNodeMovesOnlyItsKeys(t *testing.T) {
	runNestings(t, func(t *testing.T, n nesting) {
		n.server.nodeByKey = map[string]string{"alice": "node1", "bob": "node2"}
		n.server.killNode("node2")
		store := tokenbucket.NewFallback(n.wrapStore(n.server.newStore(freeTier)), newMemoryStore(proTier), nil)
		assert.NotEqual(t, freeTier, tokenbucket.Must(store.Take(t.Context(), "bob", 1)).Limit)
		assert.Equal(t, freeTier, takeFrom(t, store, 1).Limit)
	})
}

func TestNestedCallsAllocateNothing(t *testing.T) {
	for _, outer := range []string{"All", "Fallback"} {
		for _, inner := range []string{"All", "Fallback"} {
			fixture := newTierFixture(t, tierLimits{"free": newQuota(100)})
			store, other := nesting{outer: outer, inner: inner}.wrapStore(fixture.Tiers), newMemoryStore(newQuota(1000))
			assert.Zero(t, countAllocations(func() {
				_, resolved, _ := tokenbucket.Resolve(t.Context(), store, "alice")
				_, _ = resolved.Take(t.Context(), "alice", 1)
				_, _ = store.Take(t.Context(), "alice", 1)
				var decisions [2]tokenbucket.Decision
				_, _ = tokenbucket.TakeEach(t.Context(), []tokenbucket.Claim{claimOn(store, 1), claimOn(other, 1)}, decisions[:])
			}), "%s of %s", outer, inner)
		}
	}
}

// An embeddingTiers gets Resolve and WaitN from Tiers, and denies every Take.
type embeddingTiers struct{ *tokenbucket.Tiers }

func (embeddingTiers) Take(context.Context, string, int) (tokenbucket.Decision, error) {
	return tokenbucket.Decision{RetryAfter: tokenbucket.Never}, nil
}

func TestTakeOfAnEmbeddingStoreIsNeverBypassed(t *testing.T) {
	store := embeddingTiers{newTierFixture(t, tierLimits{"free": freeTier}).Tiers}
	tier, resolved, err := tokenbucket.Resolve(t.Context(), store, "alice")
	require.NoError(t, err)
	assert.Equal(t, "free", tier)
	assert.False(t, takeFrom(t, resolved, 1).Allowed)
	for name, wrapStore := range layers {
		assert.False(t, takeFrom(t, wrapStore(store), 1).Allowed, name)
		require.Error(t, tokenbucket.Wait(t.Context(), wrapStore(store), "alice", 1), name)
	}
}

func TestResolveWorksWithMoreTiersThanItCaches(t *testing.T) {
	limits := tierLimits{}
	for i := range 100 {
		limits[string(rune('A'+i))] = newQuota(i + 1)
	}
	tiers := tokenbucket.Must(tokenbucket.NewTiers(limits, tierIsKey, newMemoryTier))
	unlimited := uncomparableStore{Store: newMemoryStore(tokenbucket.Unlimited())}
	store := tokenbucket.NewFallback(tokenbucket.All(unlimited, tiers), unlimited, nil)
	for range 2 {
		for name, limit := range limits {
			tier, resolved, err := store.Resolve(t.Context(), name)
			require.NoError(t, err)
			assert.Equal(t, name, tier)
			assert.Equal(t, limit, takeFrom(t, resolved, 1).Limit)
		}
	}
}

func TestFallbackPauseOutlastsTheStartOfAnOutage(t *testing.T) {
	runWithServer(t, func(t *testing.T, server *fakeServer) {
		primary := server.newStore(freeTier)
		store := tokenbucket.NewFallback(primary, newMemoryStore(freeTier), nil)
		require.NoError(t, store.Pause(t.Context(), "alice", time.Minute))
		server.killNode("")
		assert.InDelta(t, time.Minute, takeFrom(t, store, 1).RetryAfter, 10)

		start := time.Now()
		require.NoError(t, store.Pause(t.Context(), "alice", 2*time.Minute))
		require.NoError(t, store.WaitN(t.Context(), "alice", 1))
		assert.InDelta(t, 2*time.Minute, time.Since(start), 10)

		failOpen := tokenbucket.NewFallback(primary, newMemoryStore(tokenbucket.Unlimited()), nil)
		require.ErrorIs(t, failOpen.Pause(t.Context(), "alice", time.Minute), errPrimaryDown)
	})
}
