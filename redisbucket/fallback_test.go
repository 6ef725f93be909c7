package redisbucket

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// backupLimit differs from every primary's limit, so Decision.Limit shows which store answered.
var backupLimit = tokenbucket.PerHour(1, 1_000_000)

func newFallback(primary tokenbucket.Store, onChange func(error)) *tokenbucket.Fallback {
	return tokenbucket.NewFallback(primary, tokenbucket.Must(sharded.NewStore(backupLimit)), onChange)
}

func TestDeadClusterNodeMovesOnlyItsOwnKeys(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	cluster := redistest.StartCluster(t, 3)
	s := newStore(t, cluster.Client(), "api", newQuota(100))
	assert.Empty(t, s.Partition("k"), "the slots are not yet known")
	fallback, dead := newFallback(s, nil), cluster.Nodes[0]
	require.Equal(t, 60, takeFromEachKey(t, fallback, 60))
	dead.Kill()
	movedCount := 0
	for i := range 60 {
		key := strconv.Itoa(i)
		isMoved := mustTake(t, fallback, key, 1).Limit == backupLimit
		if assert.Equal(t, s.Partition(key) == dead.Addr, isMoved, key); isMoved {
			movedCount++
		}
	}
	assert.InDelta(t, 20, movedCount, 10)
}

func TestServerSlowerThanEveryDeadlineMovesCallsToTheBackup(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	var network redistest.Network
	fallback := newFallback(newStore(t, redistest.Start(t).NewClient(&redis.Options{Dialer: network.Dial}), "api", newQuota(1000)), nil)
	takeWithDeadline := func(timeout time.Duration) (tokenbucket.Decision, error) {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		return fallback.Take(ctx, "k", 1)
	}
	network.DelayScripts(200 * time.Millisecond)
	_, err := takeWithDeadline(100 * time.Millisecond)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.NotEqual(t, backupLimit, mustTake(t, fallback, "k", 1).Limit, "one short deadline moves nothing")
	redistest.WaitUntil(t, "the backup answers", func() bool {
		d, _ := takeWithDeadline(100 * time.Millisecond)
		return d.Limit == backupLimit
	})
}

func TestWaitAndPauseThroughCombinedStores(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	fast, slow := newStore(t, client, "fast", tokenbucket.PerSecond(100, 1)), newStore(t, client, "slow", newQuota(4))
	for _, store := range []tokenbucket.Store{tokenbucket.All(fast, slow), newFallback(fast, nil), newFallback(tokenbucket.All(fast, slow), nil)} {
		key, startedAt := newUniqueName(), time.Now()
		runConcurrently(t, 3, func(int) error { return tokenbucket.Wait(t.Context(), store, key, 1) })
		assert.GreaterOrEqual(t, time.Since(startedAt), 20*time.Millisecond)
		require.NoError(t, tokenbucket.Pause(t.Context(), store, key, time.Hour))
		assert.InDelta(t, time.Hour, mustTake(t, fast, key, 1).RetryAfter, float64(redistest.Timeout))

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		require.ErrorIs(t, tokenbucket.Wait(ctx, store, key, 1), tokenbucket.ErrWouldExceedDeadline)
		cancel()
	}
}

func TestFallbackCoversAnOutage(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	server := redistest.Start(t, "appendonly yes", "appendfsync always")
	shared := newStore(t, server.Client(), "api", newQuota(2), WithTimeout(time.Second))
	takeWithRetry(t, shared, "k", 2)
	changes := make(chan error, 100)
	store := tokenbucket.NewFallback(shared, tokenbucket.Must(sharded.NewStore(newQuota(2))), func(err error) { changes <- err })

	server.Kill()
	assert.True(t, mustTake(t, store, "k", 2).Allowed)
	assert.False(t, mustTake(t, store, "k", 1).Allowed)
	require.Error(t, <-changes)
	require.NoError(t, store.Refund(t.Context(), "k", 2))

	server.Restart()
	redistest.WaitUntil(t, "calls return to the server", func() bool {
		mustTake(t, store, time.Now().String(), 1) // a new client, so that the server must write
		return len(changes) > 0
	})
	require.NoError(t, <-changes)
	assert.Zero(t, takeWithRetry(t, shared, "k", 0).Remaining, "the refund was the backup's")
}
