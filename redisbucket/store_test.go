package redisbucket

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

func TestNewNamesTheInvalidArgument(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	_, err := New(nil, "api", newQuota(1))
	require.ErrorContains(t, err, "client is nil")
	_, err = New((*redis.Client)(nil), "api", newQuota(1))
	require.ErrorContains(t, err, "client is nil")
	_, err = New(client, "", newQuota(1))
	require.ErrorContains(t, err, "name is empty")
	_, err = New(client, "api", newQuota(1), WithTimeout(0))
	require.ErrorContains(t, err, "timeout = 0s is not positive")
	_, err = New(client, "api", newQuota(1), WithLeases(time.Millisecond))
	require.ErrorContains(t, err, "duration = 1ms is not between 2ms and 1m0s")
	_, err = New(client, "api", newQuota(1), nil)
	require.ErrorContains(t, err, "opts[0] is nil")
	_, err = NewPerKey(client, "api", nil)
	require.ErrorContains(t, err, "getLimit is nil")
	_, err = New(client, "api", newQuota(1), WithSecret(""))
	require.ErrorContains(t, err, "secret is empty")
}

func TestStoresOfOneNameShareBuckets(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	assert.Equal(t, 2, mustTake(t, newStore(t, server.Client(), "api", newQuota(5)), "k", 3).Remaining)
	assert.False(t, mustTake(t, newStore(t, server.Client(), "api", newQuota(5)), "k", 3).Allowed)
}

func TestStoresOfDifferentNamesOrSecretsAreIndependent(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	for _, pair := range [][2]string{{"a", "k"}, {"b", "k"}, {"a", "b:k"}, {"a:b", "k"}, {"a%3Ab", "k"}, {"a b", "k"}, {"a+b", "k"}} {
		assert.True(t, mustTake(t, newStore(t, client, pair[0], newQuota(1)), pair[1], 1).Allowed, pair)
	}
	assert.True(t, mustTake(t, newStore(t, client, "a", newQuota(1), WithSecret("one")), "k", 1).Allowed)
	assert.True(t, mustTake(t, newStore(t, client, "a", newQuota(1), WithSecret("two")), "k", 1).Allowed)
	assert.False(t, mustTake(t, newStore(t, client, "a", newQuota(1), WithSecret("one")), "k", 1).Allowed)
}

func TestKeysAreHashedToAFixedSize(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	s := newStore(t, client, "api", newQuota(1))
	mustTake(t, s, "sk_live_1", 1)
	mustTake(t, s, strings.Repeat("sk_live_{2}", 400), 1)
	keys := client.Keys(t.Context(), "*").Val()
	require.Len(t, keys, 2)
	for _, key := range keys {
		assert.Regexp(t, `^tb:api:[\w-]{22}$`, key)
		assert.NotContains(t, key+client.Get(t.Context(), key).Val(), "sk_live")
	}
}

func TestKeyLivesUntilItsBucketIsFull(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	s := newStore(t, client, "api", tokenbucket.Every(15*time.Second, 3))
	before := client.Time(t.Context()).Val()
	mustTake(t, s, "k", 3)
	after := client.Time(t.Context()).Val()
	expiry := getExpiry(t, client, s.keys.getRedisKey("k"))
	assert.WithinRange(t, expiry, before.Add(45*time.Second), after.Add(45*time.Second+3*time.Millisecond))
}

func TestExpiryFollowsDebtRefundsAndLimits(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := useClock(newStore(t, client, "api", tokenbucket.PerSecond(7, 10)), clock)
	redisKey := s.keys.getRedisKey("k")
	requireExpiresWhenFull := func() {
		t.Helper()
		full := clock.Now().Add(mustTake(t, s, "k", 0).ResetAfter)
		require.WithinRange(t, getExpiry(t, client, redisKey), full.Add(-time.Millisecond), full.Add(3*time.Millisecond))
		clock.Advance(12345 * time.Microsecond)
	}
	require.NoError(t, s.Charge(t.Context(), "k", 1000))
	requireExpiresWhenFull()
	require.NoError(t, s.Refund(t.Context(), "k", 900))
	requireExpiresWhenFull()
	require.NoError(t, s.SetLimit(tokenbucket.PerHour(1, 50)))
	requireExpiresWhenFull()

	require.NoError(t, s.SetLimit(tokenbucket.PerSecond(0, 50)))
	mustTake(t, s, "k", 0)
	assert.EqualValues(t, -1, client.PTTL(t.Context(), redisKey).Val(), "a bucket that never fills never expires")
}

func TestFullBucketsAreNotStored(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	s := newStore(t, client, "api", newQuota(2))
	mustTake(t, s, "peeked", 0)
	mustTake(t, s, "denied", 3)
	mustTake(t, s, "refunded", 1)
	require.NoError(t, s.Refund(t.Context(), "refunded", 1))
	mustTake(t, s, "reset", 2)
	require.NoError(t, s.Reset(t.Context(), "reset"))
	assert.Empty(t, client.Keys(t.Context(), "*").Val())
}

func TestHighRatesAreEnforced(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	for _, rate := range []int{2000, 6000, 1_000_000} {
		clock, perMillisecond := new(exact.Clock), rate/1000
		s := useClock(newStore(t, client, newUniqueName(), tokenbucket.PerSecond(float64(rate), rate)), clock)
		mustTake(t, s, "k", rate)
		for range 20 {
			clock.Advance(time.Millisecond)
			require.True(t, mustTake(t, s, "k", perMillisecond).Allowed, rate)
			require.False(t, mustTake(t, s, "k", 1).Allowed, rate)
		}
	}
}

func TestTokensArriveOnTheServersOwnClock(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	const burst = 1_000_000_000
	s := newStore(t, client, "api", tokenbucket.PerSecond(1e6, burst)) // a token each microsecond
	getMicroseconds := func() int { return int(client.Time(t.Context()).Val().UnixMicro() % burst) }
	getElapsed := func(from, to int) int { return (to - from + burst) % burst }
	beforeDrain := getMicroseconds()
	mustTake(t, s, "k", burst)
	afterDrain, beforePeek := getMicroseconds(), getMicroseconds()
	earned := mustTake(t, s, "k", 0).Remaining
	assert.GreaterOrEqual(t, earned, getElapsed(afterDrain, beforePeek))
	assert.LessOrEqual(t, earned, getElapsed(beforeDrain, getMicroseconds()))
}

func TestServerClockSteppingBackDelaysOneTokenOnly(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := useClock(newStore(t, client, "api", tokenbucket.PerSecond(10, 1)), clock)
	mustTake(t, s, "k", 1)
	clock.Advance(-8 * time.Hour)
	s = useClock(newStore(t, client, "api", s.Limit()), clock) // a host's monotonic time does not step
	assert.Equal(t, 100*time.Millisecond, mustTake(t, s, "k", 1).RetryAfter)
	clock.Advance(100*time.Millisecond - time.Microsecond)
	assert.False(t, mustTake(t, s, "k", 1).Allowed)
	clock.Advance(time.Microsecond)
	assert.True(t, mustTake(t, s, "k", 1).Allowed)
}

func TestHostClocksHaveNoEffect(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	local := useClock(newStore(t, client, "api", tokenbucket.PerSecond(1, 5)), clock)
	ahead := useClock(newStore(t, client, "api", tokenbucket.PerSecond(1, 5)), clock)
	useHostClock(ahead, func() time.Time { return clock.Now().Add(5 * time.Second) })
	mustTake(t, local, "k", 5)
	assert.Equal(t, mustTake(t, local, "k", 1), mustTake(t, ahead, "k", 1))
	clock.Advance(time.Second)
	assert.True(t, mustTake(t, ahead, "k", 1).Allowed)
	assert.False(t, mustTake(t, local, "k", 1).Allowed)
}

func TestKeyKeepsItsOldLimitUntilItsNextCall(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := useClock(newStore(t, client, "api", tokenbucket.PerSecond(1, 100)), clock)
	mustTake(t, s, "k", 100)
	require.NoError(t, s.SetLimit(tokenbucket.PerSecond(10, 100)))
	assert.Equal(t, tokenbucket.PerSecond(10, 100), s.Limit())
	clock.Advance(3 * time.Second)
	assert.Equal(t, 3, mustTake(t, s, "k", 50).Remaining)
	clock.Advance(time.Second)
	assert.Equal(t, 13, mustTake(t, s, "k", 0).Remaining)
}

func TestProcessesThatDisagreeOnTheRateEarnEachForItsOwnTime(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	stores := []*Store{
		useClock(newStore(t, client, "api", tokenbucket.PerSecond(3, 10)), clock),
		useClock(newStore(t, client, "api", tokenbucket.PerSecond(7, 20)), clock),
	}
	mustTake(t, stores[0], "k", 10)
	for i := range 100 {
		clock.Advance(10 * time.Millisecond)
		mustTake(t, stores[(i+1)%2], "k", 0)
	}
	assert.Equal(t, 5, mustTake(t, stores[0], "k", 0).Remaining, "half a second at each rate")
}

func TestUnlimitedStoreNeedsNoServer(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	server.Kill()
	s := newStore(t, server.Client(), "api", tokenbucket.Unlimited())
	assert.True(t, mustTake(t, s, "k", 1).Allowed)
	assert.NoError(t, s.Charge(t.Context(), "k", 1))
}

func TestEndedContextSpendsNothing(t *testing.T) {
	t.Parallel()
	s := newStore(t, redistest.Start(t).Client(), "api", newQuota(1))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	d, err := s.Take(ctx, "k", 1)
	require.ErrorIs(t, err, context.Canceled)
	assert.False(t, d.Allowed)
	require.ErrorIs(t, s.Charge(ctx, "k", 1), context.Canceled)
	assert.True(t, mustTake(t, s, "k", 1).Allowed)
}

// These are the rules in docs/redis.md.
const (
	serverACL  = "user limiter on >secret ~tb:* +eval +evalsha +time +get +set +del"
	clusterACL = serverACL + " +cluster|shards +cluster|slots +asking"
)

// checkEveryCommand makes calls that use each command and each kind of key.
func checkEveryCommand(t *testing.T, client redis.UniversalClient) {
	s := newStore(t, client, newUniqueName(), newQuota(1))
	assert.Equal(t, 20, takeFromEachKey(t, s, 20))
	require.NoError(t, s.Reset(t.Context(), "0"))
	assert.True(t, mustTake(t, s, "0", 1).Allowed)
	done := startWait(t.Context(), t, s)
	require.NoError(t, s.Reset(t.Context(), "k"))
	require.NoError(t, <-done)
}

func TestDocumentedACLIsSufficient(t *testing.T) {
	t.Parallel()
	checkEveryCommand(t, redistest.Start(t, serverACL).NewClient(&redis.Options{Username: "limiter", Password: "secret"}))
}
