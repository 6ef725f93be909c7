package conformance

import (
	"context"
	"errors"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

// timeout bounds a wait for something that must happen, on a loaded machine too.
const timeout = time.Minute

// storeWaitCases use real timers, since a remote store cannot run in a synctest bubble.
var storeWaitCases = []testCase{
	{"StoreWaitTakesAvailableTokens", keyed, runOnFixture(func(f *fixture) {
		require.NoError(f, f.wait(context.Background(), 3))
		require.NoError(f, f.wait(context.Background(), 2))
		require.NoError(f, f.wait(context.Background(), 0))
	}, "1/h burst 5", "0/s burst 5", "unlimited")},
	{"UnsatisfiableStoreWaitTakesNothing", keyed, runOnFixture(func(f *fixture) {
		f.take(key, 3)
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		require.ErrorIs(f, f.wait(ctx, 6), tokenbucket.ErrExceedsBurst)
		require.ErrorIs(f, f.wait(ctx, math.MaxInt), tokenbucket.ErrExceedsBurst)
		require.Error(f, f.wait(ctx, -1))
		err := f.wait(ctx, 3)
		require.ErrorIs(f, err, tokenbucket.ErrWouldExceedDeadline)
		require.ErrorIs(f, err, context.DeadlineExceeded)
		cancel()
		require.ErrorIs(f, f.wait(ctx, 1), context.Canceled)
	}, "1/h burst 5", "0/s burst 5")},
	{"StoreWaitWithoutRefillIsExhausted", keyed, runOnFixture(func(f *fixture) {
		f.drain()
		require.ErrorIs(f, f.wait(context.Background(), 1), tokenbucket.ErrExhausted)
	}, "0/s burst 5")},
	{"BlockedStoreWaitExceedsBurst", keyed, runOnFixture(func(f *fixture) {
		require.ErrorIs(f, f.wait(context.Background(), 1), tokenbucket.ErrExceedsBurst)
	}, "0/s")},
	{"StoreWaitIsNeverEarly", keyed, func(t *testing.T, s subject) {
		start := time.Now()
		store := s.newRealTimeStore(t, "200/s burst 2")
		for range 6 {
			require.NoError(t, tokenbucket.Wait(t.Context(), store, key, 2))
		}
		require.GreaterOrEqual(t, time.Since(start), 50*time.Millisecond-s.tolerance.Early-s.tolerance.Tick)
	}},
	{"SmallStoreWaitsCannotStarveALargeOne", keyed, func(t *testing.T, s subject) {
		store := s.newRealTimeStore(t, "500/s burst 5")
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		RunConcurrently(t, 4, func(id int) (_ int, err error) {
			if id == 0 {
				defer cancel()
				for i := 0; i < 4 && err == nil; i++ {
					err = tokenbucket.Wait(ctx, store, key, 5)
				}
				return 0, err
			}
			for err == nil {
				err = tokenbucket.Wait(ctx, store, key, 1)
			}
			if errors.Is(err, context.Canceled) {
				return 0, nil
			}
			return 0, err
		})
	}},
	{"StoreWaiterReservesUntilCanceled", keyed | storeQueue, runOnFixture(func(f *fixture) {
		f.take(key, 3)
		waitUntilDebt := func(minDelay, maxDelay time.Duration) {
			require.Eventually(f, func() bool {
				decision, err := f.store.Take(context.Background(), key, 0)
				return err == nil && minDelay < decision.ResetAfter && decision.ResetAfter <= maxDelay
			}, timeout, time.Millisecond)
		}
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		result := make(chan error, 1)
		go func() { result <- tokenbucket.Wait(ctx, f.store, key, 5) }()
		waitUntilDebt(7*time.Hour, 8*time.Hour)
		f.getModel(key).AddTokens(-5)
		require.False(f, f.allow(key, 1), "Take overtook a waiter")

		cancel()
		require.ErrorIs(f, <-result, context.Canceled)
		waitUntilDebt(2*time.Hour, 3*time.Hour)
		f.getModel(key).AddTokens(5)
		require.Equal(f, 2, f.countAllowed(key, 3, 0))
	}, "1/h burst 5")},

	{"PauseDelaysTheNextToken", keyed, runOnFixture(func(f *fixture) {
		f.pause(key, 30*time.Second)
		require.True(f, f.allow("other", 1))
		f.advance(30*time.Second - f.subject.tolerance.Early - f.subject.tolerance.Tick)
		require.False(f, f.allow(key, 1))
		f.advance(2 * (f.subject.tolerance.Early + f.subject.tolerance.Tick))
		require.Equal(f, 1, f.countAllowed(key, 5, 0), "the bucket resumes from empty")
	}, "10/s burst 100", "1/h burst 3", "3/7s burst 1")},
	{"PausesOverlap", keyed, runOnFixture(func(f *fixture) {
		for _, duration := range []time.Duration{10 * time.Second, 30 * time.Second, 30 * time.Second, time.Second} {
			f.pause(key, duration)
		}
		require.InDelta(f, 30*time.Second, f.take(key, 1).RetryAfter, float64(f.subject.tolerance.Early+f.subject.tolerance.Tick))
	}, "10/s burst 100")},
	{"PauseNeverRaisesABalance", keyed, runOnFixture(func(f *fixture) {
		f.charge(key, 70)
		f.pause(key, 30*time.Second)
		f.requireDelay(61*time.Second, f.take(key, 1).RetryAfter)
	}, "1/s burst 10")},
	{"NonPositivePauseChangesNothing", keyed, runOnFixture(func(f *fixture) {
		for _, duration := range []time.Duration{0, -time.Second, math.MinInt64} {
			require.NoError(f, tokenbucket.Pause(context.Background(), f.store, key, duration))
		}
		f.drain()
	}, "1/s burst 10")},
	{"PauseStopsAtTheDebtHorizon", keyed, runOnFixture(func(f *fixture) {
		f.pause(key, tokenbucket.Never)
		f.requireDelay(18*exact.Year+time.Hour, f.take(key, 1).RetryAfter)
	}, "1/h burst 10")},
	{"PauseWithoutRefillIsUnsupported", keyed, runOnFixture(func(f *fixture) {
		require.ErrorIs(f, tokenbucket.Pause(context.Background(), f.store, key, time.Second), errors.ErrUnsupported)
		f.drain()
	}, "unlimited", "0/s burst 5", "0/s", "10/s burst 0")},
	{"PauseAppliesToABlockedBucket", keyed | mutableLimit, runOnFixture(func(f *fixture) {
		limit := f.limit
		f.take(key, 1)
		f.setLimit(MustParseLimit("0/s"))
		f.pause(key, time.Minute)
		f.setLimit(limit)
		require.Greater(f, f.take(key, 1).RetryAfter, 59*time.Second)
	}, "1/s burst 10")},
}

// wait calls tokenbucket.Wait, which must not block, and checks the balance afterwards.
func (f *fixture) wait(ctx context.Context, n int) error {
	f.Helper()
	err := tokenbucket.Wait(ctx, f.store, key, n)
	if err == nil {
		require.NoError(f, f.getModel(key).CheckAllow(n, true))
	}
	f.take(key, 0)
	return err
}

func (f *fixture) pause(key string, duration time.Duration) {
	f.Helper()
	err := tokenbucket.Pause(context.Background(), f.store, key, duration)
	require.Equal(f, f.getModel(key).Pause(duration), err == nil, "Pause(%v) under %v returned %v", duration, f.limit, err)
}

func (s subject) newRealTimeStore(t *testing.T, limit string) tokenbucket.Store {
	clock := new(exact.Clock)
	clock.FollowRealTime()
	return s.newFixture(t, MustParseLimit(limit), clock).store
}
