package conformance

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

var limitCases = []testCase{
	{"RejectsInvalidLimits", oneLimit, func(t *testing.T, s subject) {
		for cause, limit := range exact.InvalidLimits {
			_, err := s.newLimiter(t, limit, new(exact.Clock))
			require.ErrorContains(t, err, cause)
		}
	}},
	{"InvalidSetLimitChangesNothing", mutableLimit | oneLimit, runOnFixture(func(f *fixture) {
		f.take(key, 1)
		for cause, limit := range exact.InvalidLimits {
			require.ErrorContains(f, f.SetLimit(limit), cause)
		}
		require.Equal(f, 1, f.take(key, 0).Remaining)
	}, "1/h burst 2")},
	{"RejectsInvalidOptions", singleBucket, func(t *testing.T, s subject) {
		var zeroOption tokenbucket.Option
		for _, option := range []tokenbucket.Option{zeroOption, tokenbucket.WithClock(nil), tokenbucket.WithMaxWaiters(-1)} {
			_, err := s.newBucket(MustParseLimit("1/s"), option)
			require.Error(t, err)
		}
	}},
	{"ZeroRateNeverRefills", noFeatures, runOnFixture(func(f *fixture) {
		require.Equal(f, 1, f.countAllowed(key, 3, 16*exact.Year))
	}, "0/s burst 1")},
	{"RefillStartsWhenZeroRateIsRaised", mutableLimit, runOnFixture(func(f *fixture) {
		f.drain()
		f.advance(100 * exact.Year)
		require.Equal(f, tokenbucket.Decision{RetryAfter: tokenbucket.Never, ResetAfter: tokenbucket.Never, Limit: f.limit}, f.take(key, 1))
		f.setLimit(tokenbucket.PerSecond(10, 1))
		require.False(f, f.allow(key, 1))
		f.advance(100 * time.Millisecond)
		require.True(f, f.allow(key, 1))
	}, "0/s burst 1")},
	{"ZeroBurstAdmitsNothing", noFeatures, runOnFixture(func(f *fixture) {
		require.Zero(f, f.countAllowed(key, 3, exact.Year))
		require.Zero(f, f.getTokens(key))
	}, "10/s burst 0", "0/s burst 0")},
	{"ZeroBurstRetriesNever", decisions, runOnFixture(func(f *fixture) {
		f.refund(key, 1)
		require.Equal(f, tokenbucket.Decision{RetryAfter: tokenbucket.Never, Limit: f.limit}, f.take(key, 1))
		require.True(f, f.take(key, 0).Allowed)
	}, "10/s burst 0", "0/s burst 0")},
	{"UnlimitedAdmitsEverything", noFeatures, runOnFixture(func(f *fixture) {
		for range 3 {
			require.True(f, f.allow(key, math.MaxInt))
		}
		require.Equal(f, float64(math.MaxInt), f.getTokens(key))
		require.False(f, f.allow(key, -1))
	}, "unlimited")},
	{"UnlimitedIgnoresCharges", decisions, runOnFixture(func(f *fixture) {
		f.charge(key, math.MaxInt)
		require.Equal(f, tokenbucket.Decision{Allowed: true, Remaining: math.MaxInt, Limit: f.limit}, f.take(key, math.MaxInt))
	}, "unlimited")},
	{"UnlimitedFillsTheBucket", mutableLimit, runOnFixture(func(f *fixture) {
		for range 2 {
			f.charge(key, math.MaxInt)
			f.setLimit(tokenbucket.PerSecond(1, 5))
			require.Equal(f, 5, f.countAllowed(key, 10, 0))
			f.setLimit(tokenbucket.Unlimited())
		}
	}, "unlimited")},
	{"SetLimitKeepsTheBalance", mutableLimit, runOnFixture(func(f *fixture) {
		f.take(key, 4)
		f.advance(2 * time.Second)
		for _, limit := range []string{"1000/20s burst 16", "1/s burst 100"} {
			f.setLimit(MustParseLimit(limit))
			require.Equal(f, 13, int(f.getTokens(key)))
		}
		f.setLimit(tokenbucket.PerSecond(1, 4))
		require.Equal(f, 4.0, f.getTokens(key))
	}, "10/20s burst 16")},
	{"SetLimitSettlesThePastAtTheOldRate", mutableLimit, runOnFixture(func(f *fixture) {
		f.drain()
		f.advance(2500 * time.Millisecond)
		f.setLimit(tokenbucket.PerSecond(100, 1000))
		f.advance(105 * time.Millisecond)
		require.Equal(f, 13, f.countAllowed(key, 20, 0))
	}, "1/s burst 1000")},
	{"SameLimitAgainRefillsNothing", mutableLimit, runOnFixture(func(f *fixture) {
		f.drain()
		f.setLimit(f.limit)
		require.False(f, f.allow(key, 1))
	}, "1/min burst 5")},
	{"BlockingKeepsTheBalance", mutableLimit, runOnFixture(func(f *fixture) {
		limit := f.limit
		f.drain()
		for _, blocking := range []string{"0/s", "100/s burst 0"} {
			f.setLimit(MustParseLimit(blocking))
			require.Equal(f, tokenbucket.Decision{RetryAfter: tokenbucket.Never, Limit: f.limit}, f.take(key, 1))
			f.setLimit(limit)
			require.False(f, f.allow(key, 1))
		}
	}, "1/h burst 5")},
	{"BlockedBucketRefillsAtThePreviousRate", mutableLimit, runOnFixture(func(f *fixture) {
		f.drain()
		f.setLimit(MustParseLimit("100/s burst 0"))
		f.advance(2 * time.Hour)
		f.refund(key, 3)
		f.charge(key, 1)
		require.Zero(f, f.getTokens(key))
		f.setLimit(tokenbucket.PerMinute(1, 10))
		require.Equal(f, 4, f.countAllowed(key, 10, 0))
	}, "1/h burst 8")},
	{"InitiallyBlockedBucketIsFullOnceUnblocked", mutableLimit, runOnFixture(func(f *fixture) {
		f.charge(key, 3)
		f.setLimit(tokenbucket.PerHour(1, 5))
		require.Equal(f, 5, f.countAllowed(key, 10, 0))
	}, "0/s", "10/s burst 0")},
	{"FullBucketStaysFull", mutableLimit, runOnFixture(func(f *fixture) {
		f.drain()
		f.advance(5 * time.Second)
		f.setLimit(tokenbucket.PerSecond(1, 50))
		require.Equal(f, 50.0, f.getTokens(key))
	}, "1/s burst 5")},
}
