package redisbucket

import (
	"context"
	"math"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func newClaims(t *testing.T, client redis.UniversalClient, bursts []int, opts ...Option) (claims []tokenbucket.Claim) {
	for _, burst := range bursts {
		claims = append(claims, tokenbucket.Claim{Store: newStore(t, client, newUniqueName(), newQuota(burst), opts...), Key: "k", N: 1})
	}
	return claims
}

func mustTakeAll(t *testing.T, claims ...tokenbucket.Claim) (tokenbucket.Decision, int) {
	t.Helper()
	d, tightest, err := tokenbucket.TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	return d, tightest
}

func getBalances(t *testing.T, claims []tokenbucket.Claim) (balances []int) {
	t.Helper()
	for _, claim := range claims {
		balances = append(balances, mustTake(t, claim.Store, claim.Key, 0).Remaining)
	}
	return balances
}

// checkAllOrNothing checks that a denied call takes nothing, and denies no other caller.
func checkAllOrNothing(t *testing.T, client redis.UniversalClient) {
	claims := newClaims(t, client, []int{5, 2, 9})
	for i := range 4 {
		d, tightest := mustTakeAll(t, claims...)
		assert.Equal(t, i < 2, d.Allowed)
		assert.Equal(t, 1, tightest)
	}
	assert.Equal(t, []int{3, 0, 7}, getBalances(t, claims))

	shared, perUser := newStore(t, client, newUniqueName(), newQuota(20)), newStore(t, client, newUniqueName(), newQuota(1))
	takeAs := func(user string) (bool, error) {
		d, _, err := tokenbucket.TakeAll(t.Context(), tokenbucket.Claim{Store: shared, N: 1}, tokenbucket.Claim{Store: perUser, Key: user, N: 1})
		return d.Allowed, err
	}
	tokenbucket.Must(takeAs("flooder"))
	var isDone atomic.Bool
	runConcurrently(t, 9, func(caller int) (err error) {
		for caller > 0 && err == nil && !isDone.Load() {
			perUser.denials.invalidateEntry(fingerprint.String("flooder")) // so that the flood reaches the server
			_, err = takeAs("flooder")
		}
		defer isDone.Store(true)
		for user := 0; caller == 0 && err == nil && user < 19; user++ {
			var allowed bool
			allowed, err = takeAs(strconv.Itoa(user))
			assert.True(t, allowed)
		}
		return err
	})
}

func TestCombinedLimitsAreAllOrNothing(t *testing.T) {
	t.Parallel()
	checkAllOrNothing(t, redistest.Start(t).Client())
}

func TestCombinedLimitsCostOneScriptRun(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	claims := newClaims(t, client, []int{9, 9, 9, 9, 1, 9, 9, 9, 9, 9})
	for i := range 2 {
		d, _ := mustTakeAll(t, claims...)
		assert.Equal(t, i == 0, d.Allowed)
		assert.Equal(t, i+1, countScriptRuns(t, client))
		assert.Equal(t, len(claims), countCommands(t, client, "set"), "a denial writes nothing")
	}
}

func TestOneTimeoutCoversAllClaims(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	for _, client := range []redis.UniversalClient{server.Client(), struct{ redis.UniversalClient }{server.Client()}} {
		claims := append(newClaims(t, client, []int{9, 9, 9}, WithTimeout(time.Hour)), newClaims(t, client, []int{9}, WithTimeout(shortTimeout))...)
		resume := server.Freeze()
		_, _, err := tokenbucket.TakeAll(t.Context(), claims...)
		resume()
		require.ErrorIs(t, err, ErrTimeout)
	}
}

func TestClaimsOnOneRedisKeyAddUp(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	first, second := newStore(t, client, "api", tokenbucket.PerHour(1, 10)), newStore(t, client, "api", tokenbucket.PerDay(24, 10))
	for _, c := range []struct {
		costs     [2]int
		remaining int
	}{{[2]int{6, 6}, 10}, {[2]int{5, -1}, 10}, {[2]int{math.MaxInt, math.MaxInt}, 10}, {[2]int{3, 4}, 3}, {[2]int{2, 2}, 3}} {
		d, _ := mustTakeAll(t, tokenbucket.Claim{Store: first, Key: "k", N: c.costs[0]}, tokenbucket.Claim{Store: second, Key: "k", N: c.costs[1]})
		assert.Equal(t, c.costs == [2]int{3, 4}, d.Allowed, c)
		assert.Equal(t, c.remaining, mustTake(t, first, "k", 0).Remaining, c)
	}
}

func TestOneNameWithTwoLimitsIsAnError(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	perSecond, perDay := tokenbucket.PerSecond(10, 20), tokenbucket.PerDay(1000, 1000)
	both := tokenbucket.All(newStore(t, client, "api", perSecond), newStore(t, client, "api", perDay))
	fallback := tokenbucket.NewFallback(both, tokenbucket.Must(sharded.NewStore(perDay)), func(cause error) { t.Error(cause) })
	for _, store := range []tokenbucket.Store{both, fallback} {
		_, err := store.Take(t.Context(), "k", 1)
		for _, text := range []string{`"api"`, perSecond.String(), perDay.String()} {
			require.ErrorContains(t, err, text)
		}
	}
	assert.Zero(t, countScriptRuns(t, client))
}

func TestClaimsWithSpecialLimits(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	claims := newClaims(t, client, []int{5, 5})
	special := claims[0].Store.(*Store)
	for _, limit := range []tokenbucket.Limit{newQuota(0), tokenbucket.Unlimited()} {
		require.NoError(t, special.SetLimit(limit))
		d, _ := mustTakeAll(t, claims...)
		assert.Equal(t, limit.Burst > 0, d.Allowed)
	}
	decisions := make([]tokenbucket.Decision, 2)
	_, err := special.TakeClaims(t.Context(), claims, decisions, true)
	require.NoError(t, err)
	assert.True(t, decisions[0].Allowed && decisions[1].Allowed)
	assert.Equal(t, []int{math.MaxInt, 4}, getBalances(t, claims))
}

func TestUnreadableBucketFailsItsWholeGroupOnly(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	claims := newClaims(t, client, []int{5, 5, 5})
	require.NoError(t, client.Set(t.Context(), claims[1].Store.(*Store).keys.getRedisKey("k"), "text", 0).Err())
	_, failedIndex, err := tokenbucket.TakeAll(t.Context(), claims...)
	require.ErrorIs(t, err, tokenbucket.ErrUnreadableBucket)
	assert.Equal(t, 1, failedIndex)
	assert.Equal(t, []int{5, 5}, getBalances(t, []tokenbucket.Claim{claims[0], claims[2]}))
}

func TestCanTakeWithOnlyStoresOnTheSameClient(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	client := server.Client()
	s := newStore(t, client, "a", newQuota(1))
	getLimit := func(context.Context, string) (tokenbucket.Limit, error) { return newQuota(1), nil }
	assert.True(t, s.CanTakeWith(tokenbucket.Must(NewPerKey(client, "b", getLimit))))
	assert.False(t, s.CanTakeWith(newStore(t, server.Client(), "b", newQuota(1))))
	assert.False(t, s.CanTakeWith(struct{ *Store }{s}))
}

func TestLostRaceAcrossShardsIsRefunded(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	client := struct{ redis.UniversalClient }{server.Client()}
	claims := newClaims(t, client, []int{5, 1})
	rival := newStore(t, server.Client(), claims[1].Store.(*Store).name, newQuota(1))
	// The rival takes the last token between the check and the take.
	client.AddHook(commandHook(func(cmd redis.Cmder) {
		if c, ok := cmd.(*command); ok && c.requests[0].operations[0].code == opTake {
			_, err := rival.Take(t.Context(), "k", 1)
			assert.NoError(t, err)
		}
	}))
	d, tightest := mustTakeAll(t, claims...)
	assert.False(t, d.Allowed)
	assert.Equal(t, 1, tightest)
	redistest.WaitUntil(t, "the first claim is refunded", func() bool { return getBalances(t, claims)[0] == 5 })
}
