package conformance

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
)

var concurrencyCases = []testCase{
	{"ConcurrentCallersGetExactlyTheBurst", noFeatures, runOnFixture(func(f *fixture) {
		require.Equal(f, 300, RunConcurrently(f, 600, func(int) (int, error) {
			if allowed, err := f.allowN(key, 1); !allowed {
				return 0, err
			}
			return 1, nil
		}))
	}, "1/h burst 300")},
	{"ContentionNeverExceedsTheBurst", singleBucket, func(t *testing.T, s subject) {
		b := s.newAllower(t, "1/year burst 10000")
		assert.Equal(t, 10000, RunConcurrently(t, 16, func(int) (int, error) { return countAllowed(b, 1000), nil }))
	}},
	{"ContentionNeverCausesADenial", singleBucket | decisions, func(t *testing.T, s subject) {
		b := s.newAllower(t, "0/s burst 16000")
		assert.Equal(t, 16000, RunConcurrently(t, 16, func(int) (int, error) { return countAllowed(b, 1000), nil }))
		assert.Zero(t, b.Tokens())
	}},
	{"ConcurrentSetLimitLosesNoUpdate", queueing, func(t *testing.T, s subject) {
		_, withClock := NewManualClock()
		b := s.newFullBucket(t, "1/s burst 100000", withClock)
		b.Charge(50000)
		taken := RunConcurrently(t, 8, func(id int) (taken int, err error) {
			for i := range 500 {
				switch id % 4 {
				case 0:
					err = errors.Join(err, b.SetLimit(tokenbucket.PerSecond(float64(1+i*id), 100000)))
				case 1:
					b.Refund(2)
					taken -= 2
				case 2:
					b.Charge(3)
					taken += 3
				case 3:
					if taken += 5; !b.AllowN(5) {
						return 0, errors.New("AllowN(5) was denied with a sufficient balance")
					}
				}
			}
			return taken, err
		})
		assert.Equal(t, float64(50000-taken), b.Tokens())
	}},
	{"NeverExceedsTheLimitInRealTime", singleBucket, func(t *testing.T, s subject) {
		for _, limit := range []string{"50000/s burst 10", "50000/s burst 5000"} {
			start := time.Now()
			b := s.newAllower(t, limit)
			allowed := RunConcurrently(t, 8, func(int) (allowed int, _ error) {
				for time.Since(start) < 30*time.Millisecond {
					allowed += countAllowed(b, 20)
				}
				return allowed + countAllowed(b, 1000), nil
			})
			assert.LessOrEqual(t, float64(allowed), float64(b.Limit().Burst)+50000*time.Since(start).Seconds())
			assert.GreaterOrEqual(t, allowed, b.Limit().Burst)
		}
	}},
	{"ClockLagNeverCausesADenial", singleBucket, func(t *testing.T, s subject) {
		const interval = 2 * time.Microsecond
		b := s.newAllower(t, "1/2us burst 1")
		for start := time.Now(); time.Since(start) < 30*time.Millisecond; {
			require.True(t, b.Allow())
			for takenAt := time.Now(); time.Since(takenAt) < interval; { //nolint:revive // a sleep would be far longer than interval
			}
		}
	}},
	{"ContentionAtAHighRateNeverCausesADenial", singleBucket | decisions | highRates, func(t *testing.T, s subject) {
		b, start := s.newAllower(t, "10/ns burst 1000"), time.Now()
		assert.Zero(t, RunConcurrently(t, 64, func(int) (denied int, _ error) {
			for time.Since(start) < 50*time.Millisecond {
				denied += 100 - countAllowed(b, 100)
			}
			return denied, nil
		}))
	}},
	{"SteadyStateAllocatesNothing", singleBucket, func(t *testing.T, s subject) {
		for _, limit := range []string{"1000000000/s", "1/h burst 1", "unlimited"} {
			b := s.newAllower(t, limit)
			basic, hasTake := b.(BasicBucket)
			assert.Zero(t, testing.AllocsPerRun(100, func() {
				b.Allow()
				b.AllowN(2)
				b.Tokens()
				if hasTake {
					basic.Take(1)
				}
			}), limit)
		}
	}},
	{"UndelayedWaitAllocatesNothing", queueing, func(t *testing.T, s subject) {
		b, ctx := s.newFullBucket(t, "1000000000/s"), t.Context()
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			if _, ok := b.Reserve(1, time.Second); !ok || b.Wait(ctx) != nil {
				t.Error("Reserve or Wait failed with a sufficient balance")
			}
		}))
	}},
}
