package tokenbucket_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

var errLookup = errors.New("the lookup failed")

// newLocalStores returns one of each kind of store that needs no claimBatch. Each key is its
// own tier, and the first store is also that of the tier "free".
func newLocalStores(withClock tokenbucket.Option) []tokenbucket.Store {
	free := tokenbucket.Must(sharded.NewStore(freeTier, withClock))
	stores := []tokenbucket.Store{
		free,
		tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(2, 10), withClock)),
		tokenbucket.Must(sharded.NewPerKeyStore(func(_ context.Context, key string) (tokenbucket.Limit, error) {
			if key == "unknown" {
				return tokenbucket.Limit{}, errLookup
			}
			return tokenbucket.PerSecond(float64(len(key)), 2*len(key)), nil
		}, withClock)),
		tokenbucket.Must(tokenbucket.NewTiers(tierLimits{"free": freeTier, "pro": proTier, "blocked": blockedTier, "staff": tokenbucket.Unlimited()},
			tierIsKey, func(tier string, limit tokenbucket.Limit) (*sharded.Store, error) {
				if tier == "free" {
					return free, nil
				}
				return sharded.NewStore(limit, withClock)
			})),
	}
	return append(stores, tokenbucket.All(stores[1], stores[3]), tokenbucket.All(stores[0], stores[2]))
}

func TestLocalClaimsAreDecidedAsInABatch(t *testing.T) {
	clock, withClock := conformance.NewManualClock()
	stores, references := newLocalStores(withClock), newLocalStores(withClock)
	keys := []string{"free", "free", "free", "pro", "pro", "staff", "blocked", "unknown"}
	random := rand.New(rand.NewPCG(1, 3))
	for step := range 10_000 {
		clock.Advance(time.Duration(random.IntN(4)) * 100 * time.Millisecond)
		var claims, referenceClaims []tokenbucket.Claim
		var claimed []tokenbucket.Store
		key, n, usesAll := keys[random.IntN(len(keys))], random.IntN(5)-step%50/49, step%3 == 0
		for range 1 + random.IntN(4) + step%100/99*10 {
			if !usesAll && random.IntN(2) == 0 {
				key, n = keys[random.IntN(len(keys))], random.IntN(5)
			}
			i := random.IntN(len(stores))
			claims, claimed = append(claims, tokenbucket.Claim{Store: stores[i], Key: key, N: n}), append(claimed, stores[i])
			referenceClaims = append(referenceClaims, tokenbucket.Claim{Store: references[i], Key: key, N: n})
		}

		expected, actual := make([]tokenbucket.Decision, len(claims)), make([]tokenbucket.Decision, len(claims))
		expectedIndex, expectedErr := tokenbucket.TakeInBatch(t.Context(), referenceClaims, expected, nil, false)
		var tightest tokenbucket.Decision
		index, err := expectedIndex, error(nil)
		switch step % 3 {
		case 0:
			tightest, err = tokenbucket.All(claimed[0], claimed[1:]...).Take(t.Context(), key, n)
		case 1:
			tightest, index, err = tokenbucket.TakeAll(t.Context(), claims...)
		default:
			index, err = tokenbucket.TakeEach(t.Context(), claims, actual)
			tightest = actual[index]
			require.Equal(t, expected, actual, "step %d", step)
		}
		require.Equal(t, expectedErr == nil, err == nil, "step %d", step)
		if err != nil { // of several failing claims, either may be reported
			require.Equal(t, "unknown", claims[index].Key, "step %d", step)
			require.Zero(t, tightest, "step %d", step)
			continue
		}
		require.Equal(t, expectedIndex, index, "step %d", step)
		require.Equal(t, expected[expectedIndex], tightest, "step %d", step)
	}
}

func TestCombinedCallLooksUpATierOnce(t *testing.T) {
	lookupCount := 0
	tiers := tokenbucket.Must(tokenbucket.NewTiers(tierLimits{"free": proTier},
		func(context.Context, string) (string, error) { lookupCount++; return "free", nil }, newMemoryTier))
	local := tokenbucket.Must(sharded.NewStore(proTier))
	for _, other := range []tokenbucket.Store{local, struct{ tokenbucket.Store }{local}} {
		lookupCount = 0
		assert.True(t, takeFrom(t, tokenbucket.All(tiers, other), 1).Allowed)
		_, _, err := tokenbucket.TakeAll(t.Context(), tokenbucket.Claim{Store: tiers, N: 1}, tokenbucket.Claim{Store: other, N: 1})
		require.NoError(t, err)
		assert.Equal(t, 2, lookupCount, "%T", other)
	}
}
