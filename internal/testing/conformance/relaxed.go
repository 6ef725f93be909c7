package conformance

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

// relaxedCases allow a bucket to lose up to Burst/32 of its capacity while idle.
var relaxedCases = []testCase{
	{"IdlingLosesAtMostOne32ndOfBurst", singleBucket, func(t *testing.T, s subject) {
		for _, burst := range []int{1, 31, 63, 64, 65, 127, 128, 1000, 20000} {
			clock, withClock := NewManualClock()
			b := s.newAllower(t, tokenbucket.PerSecond(1, burst).String(), withClock)
			countConcurrently := func() int {
				return RunConcurrently(t, 4, func(int) (int, error) { return countAllowed(b, burst/2), nil }) + countAllowed(b, burst+1)
			}
			require.Equal(t, burst, countConcurrently())
			for range 3 {
				clock.Advance(exact.Year)
				allowed := countConcurrently()
				require.LessOrEqual(t, allowed, burst)
				require.GreaterOrEqual(t, allowed, burst-burst/32)
			}
		}
	}},
	{"LongRunRateIsExact", singleBucket, func(t *testing.T, s subject) {
		clock, withClock := NewManualClock()
		b := s.newAllower(t, "700/min burst 1000", withClock)
		require.True(t, b.AllowN(1000))
		allowed := 0
		for range 60 {
			clock.Advance(17 * time.Second)
			allowed += RunConcurrently(t, 4, func(int) (int, error) { return countAllowed(b, 60), nil })
		}
		require.Equal(t, 17*700, allowed+countAllowed(b, 1001))
	}},
	{"RandomCallsStayWithinOne32ndOfBurst", relaxed, func(t *testing.T, s subject) {
		for seed := range uint64(60) {
			checkRelaxedBounds(t, s, exact.NewSeededDraw(seed))
		}
	}},
}

// checkRelaxedBounds makes random calls, and compares them with two exact buckets that are charged
// for the same admissions. The one with the full Burst must have the tokens of each admission, and
// the one with 31/32 of it must lack those of each denial.
func checkRelaxedBounds(t *testing.T, s subject, draw exact.Draw) {
	limit := s.pickLimit(draw)
	reducedLimit := limit
	if limit != tokenbucket.Unlimited() {
		reducedLimit.Burst -= limit.Burst / 32
	}
	clock, withClock := NewManualClock()
	b, err := s.newBucket(limit, withClock)
	require.NoError(t, err)
	upper, lower := exact.NewModel(limit, s.tolerance), exact.NewModel(reducedLimit, s.tolerance)
	for range 200 {
		if draw(0, 3) == 0 {
			duration := time.Duration(draw.PickLogUniform(int64(min(upper.GetTimeUntilFull(), exact.Year/8))*2 + 1))
			clock.Advance(duration)
			upper.Advance(duration)
			lower.Advance(duration)
		}
		if n := int(draw.PickLogUniform(int64(min(limit.Burst, math.MaxInt-1)) + 1)); b.AllowN(n) {
			require.NoError(t, upper.CheckAllow(n, true), limit)
			lower.AddTokens(-n)
		} else if n <= reducedLimit.Burst {
			require.NoError(t, lower.CheckAllow(n, false), limit)
		}
	}
}
