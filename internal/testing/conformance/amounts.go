package conformance

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

var amountCases = []testCase{
	{"StartsFull", noFeatures, runOnFixture(func(f *fixture) {
		require.Equal(f, f.limit.Burst, f.countAllowed(key, f.limit.Burst+1, 0))
	}, "1/10000s burst 1", "1/h burst 100")},
	{"TokenComesExactlyOnTime", noFeatures, runOnFixture(func(f *fixture) {
		interval, tick := f.limit.Per/time.Duration(f.limit.Refill), f.subject.tolerance.Tick
		f.drain()
		for range 50 {
			f.advance(interval - tick)
			require.False(f, f.allow(key, 1), f.limit)
			f.advance(tick)
			require.True(f, f.allow(key, 1), f.limit)
		}
	}, "10/13s burst 1", "1/h burst 1", "1/year burst 1")},
	{"PollingLosesNoFraction", noFeatures, runOnFixture(func(f *fixture) {
		f.drain()
		require.Equal(f, 10, f.countAllowed(key, 1001, time.Millisecond))
	}, "10/s burst 1")},
	{"FractionsNeverDrift", noFeatures, runOnFixture(func(f *fixture) {
		f.drain()
		for range 500 {
			f.advance(7 * time.Microsecond)
			require.True(f, f.allow(key, 2))
		}
		require.Equal(f, 166, int(f.getTokens(key)))
	}, "333333/s burst 1000")},
	{"CenturyOfUseNeverDrifts", noFeatures, runOnFixture(func(f *fixture) {
		f.allow(key, 2)
		require.Equal(f, 100, f.countAllowed(key, 100, exact.Year))
	}, tokenbucket.Every(exact.Year-1, 3).String())},
	{"RateIsNotARoundedInterval", decisions, runOnFixture(checkRefillOfOnePeriod,
		"700/min burst 2000000000", "300000000/s burst 2000000000", "999999999/s burst 2000000000")},
	{"RateAboveOnePerNanosecondIsExact", decisions | highRates, runOnFixture(checkRefillOfOnePeriod,
		"1000000001/s burst 2000000000")},
	{"FullBucketAccumulatesNothing", decisions, runOnFixture(func(f *fixture) {
		f.allow(key, 1)
		f.advance(5 * time.Second)
		f.drain()
		require.Zero(f, f.getTokens(key))
	}, "20/s burst 100")},
	{"FullAfterLongIdleness", noFeatures, runOnFixture(func(f *fixture) {
		checkFullAfter(f, 0, 12*time.Hour, 99*exact.Year)
	}, "1000000/s burst 7", "1/ns burst 7")},
	{"FullAfterLongIdlenessAtAHighRate", highRates, runOnFixture(func(f *fixture) {
		checkFullAfter(f, 0, 12*time.Hour, 100*exact.Year)
	}, "1000/ns burst 7")},
	{"FullAtTheEndOfTheClockRange", highRates | singleBucket, runOnFixture(func(f *fixture) {
		checkFullAfter(f, 0, 290*exact.Year)
	}, "1000000/s burst 7", "1000/ns burst 7")},
	{"OutOfRangeAmountsAreDenied", noFeatures, runOnFixture(func(f *fixture) {
		for _, n := range []int{-1, math.MinInt, f.limit.Burst + 1, math.MaxInt} {
			require.False(f, f.allow(key, n))
		}
		f.drain()
		require.False(f, f.allow(key, -5))
		require.True(f, f.allow(key, 0))
		require.False(f, f.allow(key, 1))
	}, "1/s burst 10", "1/s burst 10000")},
	{"NegativeAmountsChangeNothing", decisions, runOnFixture(func(f *fixture) {
		f.charge(key, 5)
		for _, n := range []int{-1, -5, math.MinInt} {
			require.Equal(f, tokenbucket.Never, f.take(key, n).RetryAfter)
			f.refund(key, n)
			require.Equal(f, 5.0, f.getTokens(key))
			f.charge(key, n)
			require.Equal(f, 5.0, f.getTokens(key))
		}
	}, "1/s burst 10")},
	{"MoreThanBurstIsNeverAllowed", decisions, runOnFixture(func(f *fixture) {
		f.drain()
		require.Equal(f, tokenbucket.Never, f.take(key, 4).RetryAfter)
		require.Equal(f, tokenbucket.Never, f.take(key, math.MaxInt).RetryAfter)
		f.requireDelay(2*time.Second, f.take(key, 3).RetryAfter)
	}, "3/2s burst 3")},
	{"DenialTakesNothing", decisions, runOnFixture(func(f *fixture) {
		f.take(key, 8)
		denial := f.take(key, 5)
		require.Equal(f, 2, denial.Remaining)
		f.requireDelay(3*time.Second, denial.RetryAfter)
		f.requireDelay(8*time.Second, denial.ResetAfter)
		require.True(f, f.allow(key, 2))
	}, "1/s burst 10")},
	{"ChargeDelaysLaterCalls", decisions, runOnFixture(func(f *fixture) {
		f.charge(key, 15)
		f.requireDelay(6*time.Second, f.take(key, 1).RetryAfter)
		require.Zero(f, f.getTokens(key))
		require.True(f, f.take(key, 0).Allowed)
		require.True(f, f.allow(key, 0))
	}, "1/s burst 10")},
	{"DebtStopsAtTheHorizonAndRefundAtBurst", decisions, runOnFixture(func(f *fixture) {
		f.charge(key, math.MaxInt)
		f.charge(key, math.MaxInt)
		f.requireDelay(18*exact.Year+time.Hour, f.take(key, 1).RetryAfter)
		f.refund(key, math.MaxInt)
		require.Equal(f, 10, f.countAllowed(key, 20, 0))
	}, "1/h burst 10")},
	{"MaxDebtIsExact", decisions | highRates, runOnFixture(func(f *fixture) {
		f.charge(key, math.MaxInt)
		f.charge(key, math.MaxInt)
		for range 100 {
			f.refund(key, 100_001)
			require.False(f, f.take(key, 1).Allowed)
		}
		f.advance(f.take(key, 1).RetryAfter)
		require.True(f, f.allow(key, 1))
	}, tokenbucket.PerSecond(1e12, maxBurst).String())},
	{"RefundIsVisibleAfterADenial", decisions, runOnFixture(func(f *fixture) {
		require.Equal(f, 3, f.countAllowed(key, 4, 0))
		f.refund(key, 1)
		require.Equal(f, 1, f.countAllowed(key, 2, 0))
	}, "1/h burst 3")},
	{"EarlierReadingCountsAsTheLatest", singleBucket, func(t *testing.T, s subject) {
		clock, withClock := NewManualClock()
		b := s.newAllower(t, "1/s burst 20", withClock)
		clock.Advance(10 * time.Second)
		require.True(t, b.AllowN(10))
		clock.Advance(-5 * time.Second)
		assert.True(t, b.Allow())
		assert.Equal(t, 9.0, b.Tokens())
		clock.Advance(6 * time.Second)
		assert.Equal(t, 10.0, b.Tokens())
	}},
	{"RefillsAfterAZeroFirstReading", singleBucket, func(t *testing.T, s subject) {
		var now time.Time
		b := s.newAllower(t, "1/s burst 5", tokenbucket.WithClock(func() time.Time { return now }))
		require.True(t, b.AllowN(5))
		now = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
		countAllowed(b, 5)
		for range 3 {
			now = now.Add(2 * time.Second)
			assert.Equal(t, 2, countAllowed(b, 5))
		}
	}},
	{"FollowsASynctestBubble", singleBucket, runInBubble(func(t *testing.T, s subject) {
		b := s.newAllower(t, "5/s burst 50")
		require.True(t, b.AllowN(50))
		time.Sleep(2 * time.Second)
		assert.Equal(t, 10.0, b.Tokens())
	})},
}

func checkRefillOfOnePeriod(f *fixture) {
	f.drain()
	f.advance(f.limit.Per)
	require.Equal(f, f.limit.Refill, f.take(key, 0).Remaining, f.limit)
}

func checkFullAfter(f *fixture, idleTimes ...time.Duration) {
	for _, idleTime := range idleTimes {
		f.advance(idleTime)
		require.Equal(f, f.limit.Burst, f.countAllowed(key, f.limit.Burst, 0), "%v after %v", f.limit, idleTime)
		f.allow(key, 1) // the model decides, since the tolerance can exceed a token
	}
}
