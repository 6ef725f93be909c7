package redisbucket

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

func TestRepeatedDenialIsRefreshedEvery100ms(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := useClock(newStore(t, client, "api", tokenbucket.PerMinute(1, 1)), clock)
	mustTake(t, s, "k", 1)
	before := countScriptRuns(t, client)
	for i := range 1000 {
		require.Equal(t, time.Minute-time.Duration(i)*time.Millisecond, mustTake(t, s, "k", 1).RetryAfter)
		clock.Advance(time.Millisecond)
	}
	assert.Equal(t, 10, countScriptRuns(t, client)-before)
}

// Not parallel: the flood would starve the other tests of CPU.
func TestFloodCostsAtMostTwoReadsForEachToken(t *testing.T) {
	redistest.SkipIfShort(t)
	client := redistest.Start(t).Client()
	for _, c := range []struct {
		rate, burst int
		isCombined  bool
	}{{10, 10, false}, {1000, 1, false}, {1000, 100, false}, {20_000, 1000, false}, {10, 10, true}, {1000, 100, true}} {
		var store tokenbucket.Store = newStore(t, client, newUniqueName(), tokenbucket.PerSecond(float64(c.rate), c.burst))
		if c.isCombined {
			store = tokenbucket.All(newStore(t, client, newUniqueName(), tokenbucket.PerSecond(1e6, 1e6)), store)
		}
		startedAt := time.Now()
		mustTake(t, store, "k", c.burst)
		mustTake(t, store, "k", c.burst) // a denial, which starts the caching
		readsBefore := countCommands(t, client, "get")
		var allowed, calls atomic.Int64
		runConcurrently(t, 64, func(int) error {
			for time.Since(startedAt) < 500*time.Millisecond {
				d, err := store.Take(context.Background(), "k", 1)
				if err != nil {
					return err
				}
				if calls.Add(1); d.Allowed {
					allowed.Add(1)
				}
			}
			return nil
		})
		seconds, reads := time.Since(startedAt).Seconds(), countCommands(t, client, "get")-readsBefore
		t.Logf("%+v: %d calls, %d allowed, %d reads in %.2f s", c, calls.Load(), allowed.Load(), reads, seconds)
		assert.LessOrEqual(t, float64(allowed.Load()), float64(c.rate)*seconds, c)
		assert.LessOrEqual(t, float64(reads), float64(2*c.rate+50)*seconds, c)
	}
}

func TestCallersShareTheAnswerInFlight(t *testing.T) {
	t.Parallel()
	server, clock := redistest.Start(t), new(exact.Clock)
	client := server.Client()
	s := useClock(newStore(t, client, "api", tokenbucket.PerSecond(1, 1), WithTimeout(time.Hour)), clock)
	mustTake(t, s, "k", 1)
	mustTake(t, s, "k", 1)
	for expectedAllowed, elapsed := range []time.Duration{500 * time.Millisecond, 500 * time.Millisecond} {
		clock.Advance(elapsed)
		before := countCommands(t, client, "get")
		var allowed atomic.Int64
		runConcurrently(t, 64, func(int) error {
			d, err := s.Take(t.Context(), "k", 1)
			if d.Allowed {
				allowed.Add(1)
			}
			return err
		})
		assert.EqualValues(t, expectedAllowed, allowed.Load())
		assert.Equal(t, 1, countCommands(t, client, "get")-before)
	}
}

func TestFailedCallInFlightDeniesNoOtherCaller(t *testing.T) {
	t.Parallel()
	clock := new(exact.Clock)
	s := useClock(newStore(t, redistest.Start(t).Client(), "api", tokenbucket.PerSecond(20, 1), WithTimeout(time.Hour)), clock)
	mustTake(t, s, "k", 1)
	mustTake(t, s, "k", 1)
	clock.Advance(50 * time.Millisecond)
	entry, snapshot := s.denials.getEntry(fingerprint.String("k"), s.limit.Load())
	entry.startCall(snapshot, 1, 1)
	time.AfterFunc(20*time.Millisecond, func() { entry.finishCall(1) })
	assert.True(t, mustTake(t, s, "k", 1).Allowed)
}

func TestResetByAnotherProcessShowsWithin100ms(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	local, remote := useClock(newStore(t, client, "api", newQuota(1)), clock), useClock(newStore(t, client, "api", newQuota(1)), clock)
	mustTake(t, local, "k", 1)
	require.False(t, mustTake(t, local, "k", 1).Allowed)
	require.NoError(t, remote.Reset(t.Context(), "k"))
	clock.Advance(99 * time.Millisecond)
	require.False(t, mustTake(t, local, "k", 1).Allowed, "from the cache")
	clock.Advance(time.Millisecond)
	assert.True(t, mustTake(t, local, "k", 1).Allowed)
}

func TestCacheDoesNotHideAStepOfTheServersClock(t *testing.T) {
	t.Parallel()
	serverClock, hostClock := new(exact.Clock), new(exact.Clock)
	s := useHostClock(useClock(newStore(t, redistest.Start(t).Client(), "api", tokenbucket.PerSecond(1, 1)), serverClock), hostClock.Now)
	mustTake(t, s, "k", 1)
	mustTake(t, s, "k", 1)
	serverClock.Advance(-8 * time.Hour)
	for !mustTake(t, s, "k", 1).Allowed {
		require.Less(t, hostClock.Elapsed(), time.Second+snapshotLifetime)
		serverClock.Advance(10 * time.Millisecond)
		hostClock.Advance(10 * time.Millisecond)
	}
}

func TestSlowReplyWithholdsNoToken(t *testing.T) {
	t.Parallel()
	// The token is due 50 ms after an instant between 0 and 30 ms.
	s := snapshot{newScriptLimit(tokenbucket.PerSecond(1, 1)), balance{1, 950_000}, 0, int64(30 * time.Millisecond)}
	assert.Zero(t, s.getMaxTokens(int64(49*time.Millisecond)))
	assert.EqualValues(t, 1, s.getMaxTokens(int64(50*time.Millisecond)))
}

func TestDenialInTransitDuringARefundIsNotCached(t *testing.T) {
	t.Parallel()
	var cache denialCache
	key, limit := fingerprint.String("k"), newScriptLimit(newQuota(1))
	version := cache.getStripe(key).version.Load()
	cache.invalidateEntry(key)
	cache.putEntry(key, version, &snapshot{limit: limit, balance: balance{spent: 1}})
	entry, _ := cache.getEntry(key, limit)
	assert.Nil(t, entry)
}

func TestUnusedEntriesAreEvicted(t *testing.T) {
	t.Parallel()
	var cache denialCache
	limit := newScriptLimit(newQuota(1))
	const keysPerInterval = 1000
	for i := range 10 * keysPerInterval {
		now := int64(i) * int64(sweepInterval/keysPerInterval)
		cache.putEntry(fingerprint.String(strconv.Itoa(i)), 0, &snapshot{limit: limit, sentAt: now, receivedAt: now})
	}
	entryCount := 0
	for range cache.entries.Range {
		entryCount++
	}
	assert.InDelta(t, 1.5*keysPerInterval, entryCount, 0.5*keysPerInterval)
}

// Not parallel: AllocsPerRun counts every goroutine.
func TestRepeatedDenialAllocatesNothing(t *testing.T) {
	client := redistest.Start(t).Client()
	s, other := useClock(newStore(t, client, "a", newQuota(1)), new(exact.Clock)), newStore(t, client, "b", newQuota(5))
	other.transport = s.transport
	ctx, claims := t.Context(), []tokenbucket.Claim{{Store: other, Key: "k", N: 1}, {Store: s, Key: "k", N: 1}}
	decisions := make([]tokenbucket.Decision, len(claims))
	for range 2 {
		_, err := s.TakeClaims(ctx, claims, decisions, false)
		require.NoError(t, err)
	}
	assert.Zero(t, testing.AllocsPerRun(1000, func() { _, _ = s.Take(ctx, "k", 1) }))
	assert.Zero(t, testing.AllocsPerRun(1000, func() { _, _ = s.TakeClaims(ctx, claims, decisions, false) }))
}
