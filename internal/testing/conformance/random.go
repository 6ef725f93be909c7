package conformance

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

const maxBurst = min(1<<48, math.MaxInt)

// edgeLimits are the boundaries of the supported range, and rates that no short fraction represents.
var edgeLimits = []tokenbucket.Limit{
	tokenbucket.Every(exact.Year, 1),
	tokenbucket.Every(exact.Year+1, 7),
	tokenbucket.Every(exact.Year, maxBurst),
	tokenbucket.PerSecond(1e12, 1),
	tokenbucket.PerSecond(1e12, maxBurst),
	tokenbucket.PerSecond(1e9, 1),
	tokenbucket.PerSecond(1e9, maxBurst),
	tokenbucket.PerSecond(300e6, 1000),
	tokenbucket.PerSecond(1_000_000_001, maxBurst),
	tokenbucket.PerSecond(math.Pi, 10),
	tokenbucket.PerMinute(700, 700),
	{Refill: math.MaxInt, Per: math.MaxInt64 - 1, Burst: 1 << 30},
	{Refill: math.MaxInt - 24, Per: math.MaxInt/1000 + 7, Burst: maxBurst},
	{Refill: 293, Per: math.MaxInt64, Burst: 3},
	{Refill: 0, Per: time.Second, Burst: maxBurst},
	{Refill: 5, Per: time.Second, Burst: 0},
}

var randomCases = []testCase{
	{"MatchesExactFractions", decisions, func(t *testing.T, s subject) {
		seedCount := 80
		if s.hasFeatures(keyed) {
			seedCount = 45 // each call may be a round trip
		}
		for seed := range seedCount {
			draw := exact.NewSeededDraw(uint64(seed))
			limit := s.pickLimit(draw)
			if seed < len(edgeLimits) && s.supportsLimit(edgeLimits[seed]) {
				limit = edgeLimits[seed]
			}
			t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
				runRandomCalls(s.newFixture(t, limit, new(exact.Clock)), draw)
			})
		}
	}},
}

// CheckExactness makes random calls on a new bucket over up to 100 years, and checks every
// result against the exact model.
func CheckExactness(t TestingT, newBucket Constructor, draw exact.Draw) {
	s := newBucketSubject(bucketFeatures, newBucket)
	clock, withClock := NewManualClock()
	limit := s.pickLimit(draw)
	bucket, err := newBucket(limit, withClock)
	require.NoError(t, err)
	runRandomCalls(s.attachModel(t, wrapBucket(bucket), limit, clock), draw)
}

func (s subject) supportsLimit(limit tokenbucket.Limit) bool {
	return s.hasFeatures(highRates) || limit == tokenbucket.Unlimited() || int64(limit.Refill) <= int64(limit.Per)
}

func (s subject) pickLimit(draw exact.Draw) tokenbucket.Limit {
	for {
		if limit := pickAnyLimit(draw); s.supportsLimit(limit) {
			return limit
		}
	}
}

func pickAnyLimit(draw exact.Draw) tokenbucket.Limit {
	switch draw(0, 11) {
	case 11:
		return tokenbucket.Unlimited()
	case 9, 10:
		return edgeLimits[draw(0, int64(len(edgeLimits)-1))]
	}
	return draw.PickLimit()
}

// A randomCaller makes random calls on a fixture, over at most 100 years.
type randomCaller struct {
	*fixture
	draw exact.Draw
}

func runRandomCalls(f *fixture, draw exact.Draw) {
	const callCount = 120
	c := randomCaller{f, draw}
	for i := range callCount {
		// The first half keeps one limit, under which the model's bounds are equal.
		if i > callCount/2 && f.subject.hasFeatures(mutableLimit) && draw(0, 7) == 7 {
			f.setLimit(f.subject.pickLimit(draw))
		}
		if f.subject.hasFeatures(keyed) && draw(0, 1) == 1 {
			c.makeCall("other")
		} else {
			c.makeCall(key)
		}
	}
}

func (c randomCaller) makeCall(key string) {
	// While a key is blocked, a store with a limit per key has a previous limit only if it holds the key.
	canDebit := c.limit.Burst > 0 || !c.subject.hasFeatures(limitPerKey)
	switch c.draw(0, 18) {
	case 0, 1:
		c.allow(key, c.pickAmount())
	case 2, 3:
		c.take(key, c.pickAmount())
	case 4, 5, 6:
		c.checkRetryAfter(key, c.pickAmount())
	case 7, 8:
		c.refund(key, c.pickAmount())
	case 9, 10:
		if canDebit {
			c.charge(key, c.pickAmount())
		}
	case 11:
		c.getTokens(key)
	case 12, 13:
		c.advanceTicks(time.Duration(c.pickUpTo(int64(min(c.getModel(key).GetTimeUntilFull(), c.getTimeLeft()/8)))))
	case 14, 15:
		c.advanceTicks(time.Duration(c.pickUpTo(int64(c.getTimeLeft() / 2))))
	case 16:
		c.advanceTicks(time.Duration(c.draw(0, int64(c.getTimeLeft())) * (c.draw(0, 3) / 3)))
	case 17:
		if c.subject.hasFeatures(keyed) {
			c.reset(key)
		}
	case 18:
		if canDebit && c.subject.hasFeatures(keyed) {
			c.pause(key, time.Duration(c.draw.PickLogUniform(math.MaxInt64)))
		}
	}
}

// checkRetryAfter checks that RetryAfter is the shortest delay after which the call succeeds.
func (c randomCaller) checkRetryAfter(key string, n int) {
	if decision := c.take(key, n); !decision.Allowed && decision.RetryAfter < c.getTimeLeft()/2 {
		tick := c.subject.tolerance.Tick
		c.advanceTicks(decision.RetryAfter - tick)
		require.False(c, c.allow(key, n), "one tick before RetryAfter of %+v", decision)
		c.advanceTicks(tick)
		require.True(c, c.allow(key, n), "at RetryAfter of %+v", decision)
	}
}

func (c randomCaller) getTimeLeft() time.Duration { return 100*exact.Year - c.clock.Elapsed() }

func (c randomCaller) advanceTicks(duration time.Duration) {
	c.advance(duration.Truncate(c.subject.tolerance.Tick))
}

// pickUpTo returns a number in [0, limit], uniform in magnitude.
func (c randomCaller) pickUpTo(limit int64) int64 {
	return min(c.draw.PickLogUniform(max(limit, 1)), limit)
}

func (c randomCaller) pickAmount() int {
	switch c.draw(0, 11) {
	case 0, 1:
		return 1
	case 2, 3:
		return c.limit.Burst
	case 4:
		return []int{math.MinInt, -1, 0, math.MaxInt}[c.draw(0, 3)]
	case 5:
		return int(c.pickUpTo(math.MaxInt))
	}
	return int(c.pickUpTo(int64(min(c.limit.Burst, math.MaxInt-1)) + 1))
}
