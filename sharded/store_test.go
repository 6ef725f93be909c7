package sharded_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func TestPauseDelaysSleepingWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, start := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(1, 1))), time.Now()
		require.NoError(t, store.Charge(t.Context(), "key", 1))
		waits := make(chan time.Duration)
		for range 3 {
			go func() {
				assert.NoError(t, store.WaitN(t.Context(), "key", 1))
				waits <- time.Since(start)
			}()
		}
		synctest.Wait()
		for range 10 {
			require.NoError(t, store.Pause(t.Context(), "key", 30*time.Second))
		}
		for i := range time.Duration(3) {
			assert.InDelta(t, (30+i)*time.Second, <-waits, 4)
		}
	})
}

func TestStoreCannotTakeWithATypeThatEmbedsIt(t *testing.T) {
	store := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(1, 1)))
	assert.True(t, store.CanTakeWith(store))
	assert.False(t, store.CanTakeWith(struct{ *sharded.Store }{store}))
}
