package sharded_test

import (
	"context"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func TestFloodIsReleasedWhileOnlyKnownClientsCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		before := conformance.MeasureLiveHeap()
		l := newLimiter[int](t, "1/min burst 5")
		for key := range 100_000 {
			l.Allow(key)
		}
		require.True(t, l.AllowN(-1, 5))
		peak := conformance.MeasureLiveHeap() - before
		for range 15 {
			synctest.Sleep(10 * time.Second)
			l.Allow(0)
			require.NoError(t, l.SetLimit(l.Limit()))
		}
		synctest.Wait()
		assert.Less(t, conformance.MeasureLiveHeap()-before, peak/20)
		assert.Equal(t, 2.5, l.Tokens(-1), "a bucket that is not full is kept")
		runtime.KeepAlive(l)
	})
}

func TestWaitOnAFullMapAgreesWithTake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "100/s burst 1", sharded.WithMaxClients(1), sharded.WithDenyWhenFull())
		require.True(t, l.Allow(1))
		start, retryAfter := time.Now(), l.Take(2, 1).RetryAfter
		require.NoError(t, l.Wait(t.Context(), 2))
		assert.Equal(t, retryAfter, time.Since(start))

		require.NoError(t, l.SetLimit(conformance.MustParseLimit("0/s burst 1")))
		assert.Equal(t, tokenbucket.Never, l.Take(3, 1).RetryAfter)
		require.ErrorIs(t, l.Wait(t.Context(), 3), tokenbucket.ErrExhausted)
	})
}

func TestFullMapDeniesACombinedTakeBeforeAnyDebit(t *testing.T) {
	limit := conformance.MustParseLimit("1/h burst 5")
	full := tokenbucket.Must(sharded.NewStore(limit, sharded.WithMaxClients(1), sharded.WithDenyWhenFull()))
	other := tokenbucket.Must(sharded.NewStore(limit))
	require.NoError(t, full.Charge(context.Background(), "known", 1))
	assert.False(t, tokenbucket.Must(tokenbucket.All(full, other).Take(t.Context(), "new", 1)).Allowed)
	assert.Zero(t, other.Stats().Clients)
}
