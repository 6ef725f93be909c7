package sharded_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func ExampleNewPerKeyStore() {
	limits := map[string]tokenbucket.Limit{"acme": tokenbucket.PerMinute(600, 100)}
	store := tokenbucket.Must(sharded.NewPerKeyStore(func(_ context.Context, customer string) (tokenbucket.Limit, error) {
		if limit, ok := limits[customer]; ok {
			return limit, nil
		}
		return tokenbucket.PerMinute(60, 10), nil
	}))
	for _, customer := range []string{"acme", "guest"} {
		decision, err := store.Take(context.Background(), customer, 1)
		fmt.Println(customer, decision.Remaining, err)
	}
	// Output:
	// acme 99 <nil>
	// guest 9 <nil>
}

// A planStore is a PerKeyStore whose keys all have the limit that the test last set.
type planStore struct {
	*sharded.PerKeyStore
	t     *testing.T
	limit atomic.Pointer[tokenbucket.Limit]
}

func newPlanStore(t *testing.T, limit string, opts ...tokenbucket.Option) *planStore {
	s := &planStore{t: t}
	s.setPlan(limit)
	s.PerKeyStore = tokenbucket.Must(sharded.NewPerKeyStore(func(context.Context, string) (tokenbucket.Limit, error) {
		return *s.limit.Load(), nil
	}, opts...))
	return s
}

func (s *planStore) setPlan(limit string) { s.limit.Store(new(conformance.MustParseLimit(limit))) }

func (s *planStore) take(key string, n int) tokenbucket.Decision {
	d, err := s.Take(s.t.Context(), key, n)
	require.NoError(s.t, err)
	return d
}

func TestPerKeyLimitChangeSettlesAtTheOldRate(t *testing.T) {
	clock, withClock := conformance.NewManualClock()
	s := newPlanStore(t, "1/s burst 100", withClock)
	require.True(t, s.take("key", 100).Allowed)
	clock.Advance(30 * time.Second)
	s.setPlan("10/s burst 1000")
	assert.Equal(t, 30, s.take("key", 0).Remaining)
	clock.Advance(time.Second)
	assert.Equal(t, 40, s.take("key", 0).Remaining)
	s.setPlan("0/s")
	assert.Equal(t, tokenbucket.Never, s.take("key", 1).RetryAfter)
	clock.Advance(time.Second)
	s.setPlan("1/s burst 100")
	assert.Equal(t, 50, s.take("key", 0).Remaining)
	s.setPlan("1/s burst 7")
	assert.Equal(t, 7, s.take("key", 0).Remaining)
}

func FuzzAlternatingPlansGainNothing(f *testing.F) {
	plans := []string{"10/s burst 100", "10/s burst 10", "1/s burst 2", "3/s burst 50", "0/s", "0/s burst 5"}
	for seed := range uint64(20) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 1))
		clock, withClock := conformance.NewManualClock()
		s, bound := newPlanStore(t, plans[0], withClock), newLimiter[int](t, "10.00001/s burst 100", withClock)
		admitted := 0
		for range 500 {
			s.setPlan(plans[random.IntN(len(plans))])
			clock.Advance(time.Duration(random.Int64N(1 << random.IntN(35))))
			if random.IntN(3) == 0 {
				s.Sweep()
			}
			if n := random.IntN(1 + s.take("key", 0).Remaining); s.take("key", n).Allowed {
				require.True(t, bound.AllowN(0, n), "seed %d: n = %d exceeds the largest Burst + the highest rate × T", seed, n)
				admitted += n
			}
		}
		assert.Greater(t, admitted, 100)
	})
}

func TestPerKeySweepChangesNoDecision(t *testing.T) {
	plans, random := []string{"10/s burst 100", "10/s burst 10", "1/s burst 30"}, rand.New(rand.NewPCG(1, 1))
	clock, withClock := conformance.NewManualClock()
	swept, kept := newPlanStore(t, plans[0], withClock), newPlanStore(t, plans[0], withClock)
	for range 3000 {
		if plan := plans[random.IntN(len(plans))]; random.IntN(4) == 0 {
			swept.setPlan(plan)
			kept.setPlan(plan)
		}
		clock.Advance(time.Duration(random.IntN(1<<random.IntN(6))) * time.Second)
		swept.Sweep()
		n := random.IntN(11)
		require.Equal(t, kept.take("key", n).Remaining, swept.take("key", n).Remaining)
	}
}

func TestPerKeyErrorIsTheCallsAndNoOutage(t *testing.T) {
	errDatabase := errors.New("database")
	store := tokenbucket.Must(sharded.NewPerKeyStore(func(_ context.Context, key string) (tokenbucket.Limit, error) {
		if key == "failing" {
			return tokenbucket.PerSecond(1, 1), errDatabase
		}
		return tokenbucket.Limit{}, nil
	}))
	fallback := tokenbucket.NewFallback(store, tokenbucket.Must(sharded.NewStore(tokenbucket.Unlimited())), func(cause error) {
		t.Errorf("outage: %v", cause)
	})
	_, err := fallback.Take(t.Context(), "failing", 1)
	require.ErrorIs(t, err, errDatabase)
	_, err = fallback.Take(t.Context(), "invalid", 1)
	require.ErrorContains(t, err, "invalid limit")
	assert.Zero(t, store.Stats().Clients)

	_, err = sharded.NewPerKeyStore(nil)
	require.ErrorContains(t, err, "getLimit is nil")
}

func TestPerKeyLimitChangeReschedulesWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, start := newPlanStore(t, "1/h burst 1"), time.Now()
		s.take("key", 1)
		done := make(chan error)
		go func() { done <- s.WaitN(t.Context(), "key", 1) }()
		synctest.Wait()
		s.setPlan("1/s burst 1")
		s.take("key", 0)
		require.NoError(t, <-done)
		assert.InDelta(t, time.Second, time.Since(start), 4)
	})
}

func TestPerKeyFloodDoesNotDisplaceADrainedClient(t *testing.T) {
	s := newPlanStore(t, "1/h burst 5", sharded.WithMaxClients(500))
	s.take("drained", 5)
	s.setPlan("1000/h burst 5000")
	for key := range 5000 {
		require.True(t, s.take(strconv.Itoa(key), 100).Allowed)
	}
	s.setPlan("1/h burst 5")
	assert.False(t, s.take("drained", 1).Allowed)
	assert.LessOrEqual(t, s.Stats().Clients, 500)
}

func TestPerKeyMemoryFollowsClientsAndNotPastLimits(t *testing.T) {
	const clientCount = 250_000
	if testing.Short() {
		t.Skip("it adds 250,000 clients")
	}
	clock, withClock := conformance.NewManualClock()
	refill, before := 0, conformance.MeasureLiveHeap()
	store := tokenbucket.Must(sharded.NewPerKeyStore(func(context.Context, string) (tokenbucket.Limit, error) {
		return tokenbucket.Limit{Refill: 1 + refill, Per: time.Hour, Burst: 10}, nil
	}, withClock))
	for client := range clientCount {
		refill = client % 1000
		require.NoError(t, store.Charge(t.Context(), strconv.Itoa(client), 1))
	}
	assert.LessOrEqual(t, conformance.MeasureLiveHeap()-before, 64*clientCount)

	clock.Advance(time.Hour)
	store.Sweep()
	for refill = range 20_000 {
		require.NoError(t, store.Charge(t.Context(), "one client", 1))
	}
	assert.Eventually(t, func() bool { return conformance.MeasureLiveHeap()-before < 256<<10 }, time.Minute, 10*time.Millisecond)
	runtime.KeepAlive(store)
}

func TestAlternatingBurstsAccumulateNoRounding(t *testing.T) {
	clock, withClock := conformance.NewManualClock()
	s := newPlanStore(t, "1500000000/s burst 1000", withClock)
	s.take("key", 1000)
	clock.Advance(time.Nanosecond)
	for range 100 {
		for _, plan := range []string{"1500000000/s burst 999", "1500000000/s burst 1000"} {
			s.setPlan(plan)
			require.Equal(t, 1, s.take("key", 0).Remaining)
		}
	}
}

func TestPerKeyWaiterUsesTheLatestLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newPlanStore(t, "1/s burst 100", sharded.WithMaxClients(1), sharded.WithDenyWhenFull())
		s.take("known", 100)
		go func() { _ = s.WaitN(t.Context(), "new", 1) }() // polls for capacity
		synctest.Wait()
		require.NoError(t, s.Reset(t.Context(), "known"))
		s.setPlan("0/s")
		require.ErrorIs(t, s.WaitN(t.Context(), "new", 50), tokenbucket.ErrExceedsBurst)
	})
}
