package conformance

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// A PerKeySubject is one kind of store with a limit per key. The store must be a [tokenbucket.Resetter].
type PerKeySubject struct {
	// New returns a store that reads clock, and shares no bucket with another store.
	New func(t *testing.T, getLimit tokenbucket.LimitFunc, clock *exact.Clock) (tokenbucket.Store, error)
	exact.Tolerance
}

// RunPerKeyStore runs the suite on a kind of store with a limit per key.
func RunPerKeyStore(t *testing.T, s PerKeySubject) {
	newLimiter := func(t *testing.T, limit tokenbucket.Limit, clock *exact.Clock) (limiter, error) {
		source := new(limitSource)
		source.setConstant(limit)
		store, err := s.New(t, source.getLimit, clock)
		return limiter{store: store, LimitSetter: source}, err
	}
	subject{features: storeFeatures&^oneLimit | limitPerKey, tolerance: s.Tolerance, newLimiter: newLimiter}.runCases(t)
}

// A limitSource is a replaceable LimitFunc. Its SetLimit gives every key one limit.
type limitSource struct {
	current atomic.Pointer[tokenbucket.LimitFunc]
}

func (s *limitSource) getLimit(ctx context.Context, key string) (tokenbucket.Limit, error) {
	return (*s.current.Load())(ctx, key)
}

func (s *limitSource) SetLimit(limit tokenbucket.Limit) error {
	s.setConstant(limit)
	return nil
}

func (s *limitSource) setConstant(limit tokenbucket.Limit) {
	s.setFunc(func(context.Context, string) (tokenbucket.Limit, error) { return limit, nil })
}

func (s *limitSource) setFunc(getLimit tokenbucket.LimitFunc) { s.current.Store(&getLimit) }

func (f *fixture) getLimitSource() *limitSource { return f.LimitSetter.(*limitSource) }

var perKeyCases = []testCase{
	{"EachKeyHasItsOwnLimit", limitPerKey, runOnFixture(func(f *fixture) {
		limits := []string{"1/s burst 2", "7/min burst 5", "0/s burst 3", "0/s", "unlimited"}
		f.getLimitSource().setFunc(func(_ context.Context, key string) (tokenbucket.Limit, error) { return tokenbucket.ParseLimit(key) })
		for _, key := range limits {
			f.models[key] = exact.NewModel(MustParseLimit(key), f.subject.tolerance)
		}
		for range 20 {
			for _, key := range limits {
				require.Equal(f, MustParseLimit(key), f.take(key, 1).Limit)
			}
			f.advance(700 * time.Millisecond)
		}
	}, "0/s")},
	{"NewLimitAppliesFromTheNextCall", limitPerKey, runOnFixture(func(f *fixture) {
		f.drain()
		f.limit = tokenbucket.PerSecond(100, 1000)
		require.NoError(f, f.SetLimit(f.limit))
		f.advance(3 * time.Second)
		f.getModel(key).SetLimit(f.limit)
		require.Equal(f, 2, f.take(key, 1).Remaining)
	}, "1/s burst 10")},
	{"AlternatingLimitsGainNothing", limitPerKey, runOnFixture(func(f *fixture) {
		const roundCount, interval = 20, time.Second
		small, large, allowed := tokenbucket.PerSecond(2, 2), f.limit, 0
		takeRemaining := func(limit tokenbucket.Limit) {
			require.NoError(f, f.SetLimit(limit))
			decision, err := f.store.Take(context.Background(), key, 0)
			require.NoError(f, err)
			isAllowed, err := f.allowN(key, decision.Remaining)
			require.NoError(f, err)
			require.True(f, isAllowed)
			allowed += decision.Remaining
		}
		for range roundCount {
			takeRemaining(large)
			takeRemaining(small)
			f.clock.Advance(interval) // fills the bucket under the small limit
			if sweeper, ok := f.store.(tokenbucket.Sweeper); ok {
				sweeper.Sweep()
			}
		}
		require.GreaterOrEqual(f, allowed, large.Burst)
		require.LessOrEqual(f, allowed, large.Burst+small.Refill*roundCount)
	}, "1/s burst 100")},
	{"GetLimitFailureFailsOnlyThatCall", limitPerKey, runOnFixture(func(f *fixture) {
		f.take(key, 1)
		fallback := tokenbucket.NewFallback(f.store, tokenbucket.Must(sharded.NewStore(f.limit)), func(cause error) {
			assert.Fail(f, "the Fallback changed state", "cause = %v", cause)
		})
		requireErrors := func(cause string) {
			for _, store := range []tokenbucket.Store{f.store, fallback} {
				ctx := context.Background()
				decision, err := store.Take(ctx, key, 1)
				require.False(f, decision.Allowed)
				for _, err := range []error{
					err, store.Refund(ctx, key, 1), store.Charge(ctx, key, 1),
					tokenbucket.Wait(ctx, store, key, 1), tokenbucket.Pause(ctx, store, key, time.Second),
				} {
					require.ErrorContains(f, err, cause)
				}
			}
		}
		for cause, limit := range exact.InvalidLimits {
			require.NoError(f, f.SetLimit(limit))
			requireErrors(cause)
		}
		errLookup := errors.New("lookup failed")
		f.getLimitSource().setFunc(func(context.Context, string) (tokenbucket.Limit, error) { return f.limit, errLookup })
		requireErrors(errLookup.Error())
		_, err := f.store.Take(context.Background(), key, 1)
		require.ErrorIs(f, err, errLookup)

		require.NoError(f, f.SetLimit(f.limit))
		require.Equal(f, 4, f.take(key, 0).Remaining)
	}, "1/h burst 5")},
}
