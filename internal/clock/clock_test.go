package clock

import (
	"flag"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

var observeDuration = flag.Duration("observe", 100*time.Millisecond, "how long to compare the default clock with the runtime's")

type observation struct {
	readings, overMaxLag int
	behind, ahead        time.Duration
}

// observeClock brackets each reading between two of the runtime's, so being descheduled adds no error.
func observeClock(d time.Duration) (o observation) {
	var defaultClock *Clock
	for end := readMonotonic() + int64(d); ; o.readings++ {
		before, now, after := readMonotonic(), defaultClock.Now(), readMonotonic()
		o.behind, o.ahead = max(o.behind, time.Duration(before-now)), max(o.ahead, time.Duration(now-after))
		if before-now > int64(MaxLag) {
			o.overMaxLag++
		}
		if after > end && o.readings > 0 {
			return o
		}
	}
}

func TestDefaultClockTracksTheRuntimeUnderLoad(t *testing.T) {
	var group errgroup.Group
	observations := make([]observation, 8)
	for i := range observations {
		group.Go(func() error {
			observations[i] = observeClock(*observeDuration)
			return nil
		})
	}
	require.NoError(t, group.Wait())
	var all observation
	for _, o := range observations {
		all = observation{all.readings + o.readings, all.overMaxLag + o.overMaxLag, max(all.behind, o.behind), max(all.ahead, o.ahead)}
	}
	t.Logf("%d readings: at most %v behind and %v ahead; %d over %v behind", all.readings, all.behind, all.ahead, all.overMaxLag, MaxLag)
	assert.Less(t, max(all.behind, all.ahead), time.Millisecond)
	assert.LessOrEqual(t, all.overMaxLag, all.readings/100)
}

func TestCallsFromABubbleDoNotDisturbTheDefaultClock(t *testing.T) {
	var defaultClock *Clock
	observeClock(10 * time.Millisecond)
	synctest.Test(t, func(*testing.T) {
		for range 100 {
			time.Sleep(365 * 24 * time.Hour)
			for range 1000 {
				defaultClock.Now()
				time.Sleep(time.Microsecond)
			}
		}
	})
	o := observeClock(10 * time.Millisecond)
	assert.Less(t, max(o.behind, o.ahead), time.Millisecond)
}

func TestCustomClockNeverRunsBackwardsOrOverflows(t *testing.T) {
	const year = int64(365 * 24 * time.Hour)
	var seconds atomic.Int64
	c, _ := Start(func() time.Time { return time.Unix(seconds.Load(), 0) })
	for _, step := range []struct{ seconds, expected int64 }{
		{-5, 0}, {10, 10e9}, {9, 10e9}, {11, 11e9}, {150 * year / 1e9, 150 * year}, {300 * (year / 1e9), math.MaxInt64}, {1 << 40, math.MaxInt64},
	} {
		seconds.Store(step.seconds)
		assert.Equal(t, step.expected, c.Now())
	}
}

func TestCustomClockContinuesAfterAStepBeyondItsRange(t *testing.T) {
	for _, start := range []time.Time{{}, time.Date(1750, 1, 1, 0, 0, 0, 0, time.UTC), time.Unix(-1<<50, 0)} {
		reading := start
		c, _ := Start(func() time.Time { return reading })
		reading = time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
		first := c.Now()
		assert.Equal(t, clampedStep, first)
		reading = reading.AddDate(100, 0, 0)
		assert.InEpsilon(t, clampedStep, c.Now()-first, 0.01)
		latest := c.Now()
		reading = start
		assert.Equal(t, latest, c.Now())
	}
}
