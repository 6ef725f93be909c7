package redisbucket

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// newPerKeyStore returns a store whose every key has the current value of *limit.
func newPerKeyStore(t *testing.T, client redis.UniversalClient, clock *exact.Clock, limit *tokenbucket.Limit) *PerKeyStore {
	getLimit := func(context.Context, string) (tokenbucket.Limit, error) { return *limit, nil }
	s, err := NewPerKey(client, newUniqueName(), getLimit, WithTimeout(redistest.Timeout))
	require.NoError(t, err)
	s.transport = newManualTransport(client, clock)
	return s
}

func TestProcessesWithDifferentBurstsAdmitAtMostTheLargest(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	for _, smallBurst := range []int{10, 2} {
		clock, name := new(exact.Clock), newUniqueName()
		large := useClock(newStore(t, client, name, tokenbucket.PerSecond(10, 100)), clock)
		small := useClock(newStore(t, client, name, tokenbucket.PerSecond(10, smallBurst)), clock)
		allowed := 0
		for range 20 {
			for mustTake(t, large, "k", 1).Allowed {
				allowed++
			}
			clock.Advance(250 * time.Millisecond)
			mustTake(t, small, "k", 0)
			if mustTake(t, small, "k", 1).Allowed {
				allowed++
			}
		}
		assert.InDelta(t, 140, allowed, 10, "at most 100 + 10 × 5, with Burst %d", smallBurst)
	}
}

func TestPeekUnderASmallerBurstRefillsNothing(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	large, small := newStore(t, client, "api", tokenbucket.PerHour(1, 1000)), newStore(t, client, "api", tokenbucket.PerHour(1, 100))
	for i := range 10 {
		assert.Equal(t, i == 0, mustTake(t, newStore(t, client, "api", large.Limit()), "k", 900).Allowed)
		assert.Equal(t, 100, mustTake(t, small, "k", 0).Remaining)
	}
	assert.Equal(t, 100, mustTake(t, large, "k", 0).Remaining)
}

func TestStoredBurstShrinksOnceTheSpentTokensAreRefilled(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := useClock(newStore(t, client, "api", tokenbucket.PerSecond(1, 1_000_000)), clock)
	mustTake(t, s, "k", 5)
	require.NoError(t, s.SetLimit(tokenbucket.PerSecond(1, 10)))
	assert.Equal(t, 9, mustTake(t, s, "k", 1).Remaining)
	assert.WithinDuration(t, clock.Now().Add(6*time.Second), getExpiry(t, client, s.keys.getRedisKey("k")), 5*time.Millisecond)
}

func TestSwitchingLimitsGainsNothing(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	limits := []tokenbucket.Limit{tokenbucket.PerSecond(10, 50), tokenbucket.PerSecond(20, 3), tokenbucket.PerSecond(1, 20), tokenbucket.PerSecond(0, 0)}
	for seed := range uint64(5) {
		var limit tokenbucket.Limit
		clock, random := new(exact.Clock), rand.New(rand.NewPCG(seed, 0))
		s := newPerKeyStore(t, client, clock, &limit)
		upperBound, allowed := exact.NewModel(tokenbucket.PerSecond(20, 50), exact.Tolerance{}), 0
		for range 300 {
			limit = limits[random.IntN(len(limits))]
			if n := random.IntN(limit.Burst + 1); mustTake(t, s, "k", n).Allowed {
				require.NoError(t, upperBound.CheckAllow(n, true))
				allowed += n
			}
			elapsed := time.Duration(random.IntN(400)) * time.Millisecond
			clock.Advance(elapsed)
			upperBound.Advance(elapsed)
		}
		assert.Greater(t, allowed, 200)
	}
}

func TestBlockingLimitLeavesBalancesUnderThePreviousLimit(t *testing.T) {
	t.Parallel()
	client, hourly, blocking := redistest.Start(t).Client(), tokenbucket.PerHour(1, 5), tokenbucket.PerSecond(0, 0)
	for _, isPerKey := range []bool{false, true} {
		clock, limit := new(exact.Clock), hourly
		store := useClock(newStore(t, client, newUniqueName(), limit), clock)
		s := &store.baseStore
		if isPerKey {
			s = &newPerKeyStore(t, client, clock, &limit).baseStore
		}
		setLimit := func(newLimit tokenbucket.Limit) {
			limit = newLimit
			require.NoError(t, store.SetLimit(limit))
		}
		for _, key := range []string{"drained", "refunded", "charged", "reset", "paused"} {
			mustTake(t, s, key, 5)
		}

		setLimit(blocking)
		scriptRuns := countScriptRuns(t, client)
		assert.Equal(t, tokenbucket.Decision{RetryAfter: tokenbucket.Never, Limit: blocking}, mustTake(t, s, "drained", 1))
		assert.Equal(t, tokenbucket.Decision{Allowed: true, Limit: blocking}, mustTake(t, s, "drained", 0))
		require.ErrorIs(t, s.WaitN(t.Context(), "drained", 1), tokenbucket.ErrExceedsBurst)
		assert.Equal(t, scriptRuns, countScriptRuns(t, client))
		require.NoError(t, errors.Join(s.Refund(t.Context(), "refunded", 1), s.Charge(t.Context(), "charged", 1),
			s.Reset(t.Context(), "reset"), s.Pause(t.Context(), "paused", 3*time.Hour)))
		clock.Advance(2 * time.Hour)

		setLimit(hourly)
		for key, expected := range map[string]int{"drained": 2, "refunded": 3, "charged": 1, "reset": 5, "paused": 0} {
			assert.Equal(t, expected, mustTake(t, s, key, 0).Remaining, "%s, per key: %v", key, isPerKey)
		}
		assert.Equal(t, time.Hour, mustTake(t, s, "paused", 1).RetryAfter)
	}
}

func TestStoreThatWasAlwaysBlockedHasNoBalances(t *testing.T) {
	t.Parallel()
	s := newStore(t, redistest.Start(t).Client(), "api", newQuota(0))
	require.NoError(t, s.Charge(t.Context(), "k", 3))
	require.ErrorIs(t, s.Pause(t.Context(), "k", time.Hour), errors.ErrUnsupported)
	require.NoError(t, s.SetLimit(newQuota(5)))
	assert.Equal(t, 5, mustTake(t, s, "k", 0).Remaining)
}

func TestPerKeyLimitChangeKeepsTheBalance(t *testing.T) {
	t.Parallel()
	clock, limit := new(exact.Clock), tokenbucket.PerSecond(1, 10)
	s := newPerKeyStore(t, redistest.Start(t).Client(), clock, &limit)
	mustTake(t, s, "k", 10)
	require.False(t, mustTake(t, s, "k", 5).Allowed)
	clock.Advance(3 * time.Second)
	limit = tokenbucket.PerSecond(100, 1000)
	assert.Equal(t, tokenbucket.Decision{Allowed: true, Remaining: 2, ResetAfter: 9980 * time.Millisecond, Limit: limit}, mustTake(t, s, "k", 1))
	clock.Advance(time.Second)
	limit = tokenbucket.PerSecond(1, 4)
	assert.Equal(t, 3, mustTake(t, s, "k", 1).Remaining)
}

func TestEachOfManyKeysHasItsOwnLimit(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	s, err := NewPerKey(client, "api", func(_ context.Context, key string) (tokenbucket.Limit, error) {
		burst, err := strconv.Atoi(key)
		return newQuota(burst), err
	}, WithTimeout(redistest.Timeout))
	require.NoError(t, err)
	const callerCount, keyCount = 250, 5000
	runConcurrently(t, callerCount, func(caller int) error {
		for burst := caller + 1; burst <= keyCount; burst += callerCount {
			if d, err := s.Take(t.Context(), strconv.Itoa(burst), 1); err != nil || d.Remaining != burst-1 || d.Limit != newQuota(burst) {
				return errors.Join(err, fmt.Errorf("key %d: %+v", burst, d))
			}
		}
		return nil
	})
	assert.Less(t, countScriptRuns(t, client), keyCount/2, "calls under different limits share script runs")
}

func TestFailedLimitLookupIsNoOutage(t *testing.T) {
	t.Parallel()
	errDatabase := errors.New("database is down")
	s, err := NewPerKey(redistest.Start(t).Client(), "api", func(_ context.Context, key string) (tokenbucket.Limit, error) {
		if key == "failed" {
			return newQuota(1), errDatabase
		}
		return tokenbucket.Limit{}, nil
	})
	require.NoError(t, err)
	fallback := tokenbucket.NewFallback(s, tokenbucket.Must(sharded.NewStore(newQuota(1))), func(cause error) { t.Error(cause) })
	_, err = fallback.Take(t.Context(), "failed", 1)
	require.ErrorIs(t, err, errDatabase)
	_, err = fallback.Take(t.Context(), "invalid", 1)
	require.ErrorContains(t, err, "invalid limit")
}
