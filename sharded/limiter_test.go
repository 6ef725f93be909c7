package sharded_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func newLimiter[K comparable](t *testing.T, limit string, opts ...tokenbucket.Option) *sharded.Limiter[K] {
	t.Helper()
	l, err := sharded.New[K](conformance.MustParseLimit(limit), opts...)
	require.NoError(t, err)
	return l
}

func allowKeyRange(l *sharded.Limiter[int], start, end int) (allowed int) {
	for key := start; key < end; key++ {
		if l.Allow(key) {
			allowed++
		}
	}
	return allowed
}

func TestOnlySpendingAddsAClient(t *testing.T) {
	l := newLimiter[int](t, "1/h burst 2")
	l.Tokens(1)
	l.Take(2, 0)
	l.Take(3, 3)
	l.AllowN(4, -1)
	l.Refund(5, 1)
	l.Reset(6)
	l.Reserve(7, 3, time.Hour)
	assert.Zero(t, l.Len())
	l.Charge(8, 1)
	assert.Equal(t, 1, l.Len())
}

func TestConcurrentCallersShareEachNewClientsBurst(t *testing.T) {
	l := newLimiter[int](t, "1/year burst 3")
	allowed := conformance.RunConcurrently(t, 8, func(id int) (int, error) {
		if id == 0 {
			for l.Len() < 20000 {
				l.Sweep()
			}
		}
		return allowKeyRange(l, 0, 20000), nil
	})
	assert.Equal(t, 3*20000, allowed)
	assert.Equal(t, 20000, l.Len())
}

func TestNewClientSurvivesTheRebuildItCauses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "10/s burst 1")
		for key := range 3000 {
			allowed := 0
			for range 10 {
				allowed += allowKeyRange(l, key, key+1)
			}
			require.Equal(t, 1, allowed)
			time.Sleep(time.Millisecond)
		}
	})
}

func TestFullBucketsAreEvictedAsNewClientsArrive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "2/s burst 1")
		for round := range 20 {
			allowKeyRange(l, round*2000, (round+1)*2000)
			time.Sleep(time.Second)
		}
		assert.Less(t, l.Len(), 3*2000)
		assert.Zero(t, l.Stats().Displaced)
	})
}

func TestClientsThatRefillBetweenCallsAreKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "1000/s burst 1")
		for key := range 100 {
			l.Allow(key)
			time.Sleep(2 * time.Millisecond)
		}
		assert.Equal(t, 100, l.Len())
	})
}

func TestSweepEvictsExactlyTheFullBuckets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "1/s burst 2")
		for key := range 10000 {
			l.AllowN(key, 1+key%2)
		}
		for _, step := range []struct {
			sleep       time.Duration
			expectedLen int
		}{{time.Second - 1, 10000}, {1, 5000}, {time.Second - 1, 5000}, {1, 0}} {
			time.Sleep(step.sleep)
			l.Allow(-1)
			l.Reset(-1) // so that at least one table is rebuilt
			l.Sweep()
			assert.Equal(t, step.expectedLen, l.Len())
		}
	})
}

func TestSetLimitAppliesToEveryClientAtomically(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "1/s burst 10")
		for key := range 5000 {
			l.AllowN(key, 3+key%8)
		}
		time.Sleep(2 * time.Second)
		require.NoError(t, l.SetLimit(conformance.MustParseLimit("10/s burst 100")))
		time.Sleep(time.Second)
		for key := range 5000 {
			require.Equal(t, 19-key%8, l.Take(key, 0).Remaining)
		}
		assert.Equal(t, 100.0, l.Tokens(-1))
	})
}

func TestIdleShardCrossesSeveralEpochs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[int](t, "1000/ns burst 5")
		allowKeyRange(l, 0, 5000)
		for range 5 {
			time.Sleep(exact.Year)
			l.Allow(0)
		}
		for key := 1; key < 5000; key++ {
			require.Equal(t, 5.0, l.Tokens(key))
		}
	})
}

func TestResetServesWaitersFromOneFullBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[string](t, "1/s burst 2")
		client := l.Bucket("a")
		client.Charge(100)
		r, _ := client.Reserve(2, time.Hour)
		first := conformance.StartWaiter(t, client, 2)
		client.Reserve(2, time.Hour)
		second := conformance.StartWaiter(t, client, 2)
		client.Charge(100)
		l.Reset("a")
		r.Cancel()
		first.AssertServedAt(t, 0)
		second.AssertServedAt(t, 2*time.Second)
	})
}

func TestQueuesSurviveRebuilds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter[string](t, "1/s burst 1")
		client := l.Bucket("a")
		client.Allow()
		first := conformance.StartWaiter(t, client, 1)
		r, _ := client.Reserve(1, time.Hour)
		second := conformance.StartWaiter(t, client, 1)
		for key := range 5000 {
			l.Allow(string(rune(1000 + key)))
		}
		l.Sweep()
		r.Cancel()
		client.Refund(1)
		first.AssertServedAt(t, 0)
		second.AssertServedAt(t, time.Second)
	})
}
