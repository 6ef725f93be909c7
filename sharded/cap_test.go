package sharded_test

import (
	"context"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/mutexbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func TestFloodDoesNotEvictADrainedClient(t *testing.T) {
	for _, maxClients := range []int{2, 10, 1000, 4000} {
		l := newLimiter[int](t, "1/h burst 5", sharded.WithMaxClients(maxClients))
		require.True(t, l.AllowN(-1, 5))
		allowed := conformance.RunConcurrently(t, 4, func(id int) (int, error) { return allowKeyRange(l, id*2500, (id+1)*2500), nil })
		stats := l.Stats()
		assert.Equal(t, 10000, allowed)
		assert.False(t, l.Allow(-1), "cap %d", maxClients)
		assert.LessOrEqual(t, stats.Clients, maxClients)
		assert.GreaterOrEqual(t, stats.Clients, maxClients*9/10)
		assert.EqualValues(t, 10001-stats.Clients, stats.Displaced)
	}
}

func TestFullestBucketsAreEvictedAtTheCap(t *testing.T) {
	l := newLimiter[int](t, "0/s burst 1000", sharded.WithMaxClients(160))
	for key := 1; key <= 161; key++ {
		l.AllowN(key, key)
	}
	for key := 1; key <= 161; key++ {
		assert.Equal(t, key <= 10, l.Tokens(key) == 1000, key)
	}
}

func TestFullBucketsAreEvictedFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "1/s burst 5", sharded.WithMaxClients(100))
		for key := range 100 {
			l.AllowN(key, min(1+key, 5))
		}
		time.Sleep(time.Second)
		assert.True(t, l.Allow(100))
		assert.Equal(t, sharded.Stats{Clients: 100}, l.Stats())
	})
}

func TestClientWithWaitersIsNeverEvicted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, maxClients := range []int{1, 10} {
			l := newLimiter[string](t, "1/s burst 1", sharded.WithMaxClients(maxClients))
			client := l.Bucket("waiting")
			client.Allow()
			w := conformance.StartWaiter(t, client, 1)
			for key := range 100 {
				require.True(t, l.Allow(strconv.Itoa(key)))
				l.Charge(strconv.Itoa(key), 50) // so the waiter's client is the fullest
			}
			assert.Equal(t, 2*time.Second, client.Take(1).RetryAfter)
			assert.LessOrEqual(t, l.Len(), max(maxClients, 2))
			w.Cancel()
		}
	})
}

func TestCancelAfterEvictionRefundsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "1/s burst 1", sharded.WithMaxClients(1))
		l.Allow(1)
		r, _ := l.Reserve(1, 1, time.Hour)
		require.True(t, l.Allow(2))
		require.True(t, l.Allow(1))
		r.Cancel()
		assert.False(t, l.Allow(1))
	})
}

func TestDenyWhenFullKeepsEveryClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "1/min burst 2", sharded.WithMaxClients(100), sharded.WithDenyWhenFull())
		assert.Equal(t, 100, allowKeyRange(l, 0, 1000))
		assert.Equal(t, sharded.Stats{Clients: 100, Refused: 900}, l.Stats())
		assert.Equal(t, 100, allowKeyRange(l, 0, 100), "known clients are still served")

		time.Sleep(time.Second)
		l.Reset(0)
		assert.Equal(t, 1, allowKeyRange(l, 1000, 1010), "Reset frees a slot immediately")

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute-1)
		defer cancel()
		require.ErrorIs(t, l.Wait(ctx, -1), tokenbucket.ErrWouldExceedDeadline)
		d := l.Take(-1, 1)
		assert.Equal(t, tokenbucket.Decision{RetryAfter: time.Minute, ResetAfter: time.Minute, Limit: l.Limit()}, d)
		time.Sleep(d.RetryAfter - 1)
		assert.False(t, l.Allow(-1))
		time.Sleep(time.Nanosecond)
		assert.True(t, l.Allow(-1))
		assert.Zero(t, l.Stats().Displaced)
	})
}

func TestFullMapWithoutRefillReturnsNever(t *testing.T) {
	l := newLimiter[int](t, "0/s burst 2", sharded.WithMaxClients(1), sharded.WithDenyWhenFull())
	l.Allow(1)
	assert.Equal(t, tokenbucket.Never, l.Take(2, 1).RetryAfter)
}

func TestInvalidOrUnsupportedOptionIsAnError(t *testing.T) {
	limit := tokenbucket.PerSecond(1, 1)
	_, err := sharded.New[int](limit, sharded.WithMaxClients(0))
	require.ErrorContains(t, err, "WithMaxClients(0)")
	_, err = atomicbucket.New(limit, sharded.WithMaxClients(10))
	require.ErrorContains(t, err, "WithMaxClients")
	_, err = mutexbucket.New(limit, sharded.WithDenyWhenFull())
	require.ErrorContains(t, err, "WithDenyWhenFull")
}
