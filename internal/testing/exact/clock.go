package exact

import (
	"sync/atomic"
	"time"
)

// Year is 365 days.
const Year = 365 * 24 * time.Hour

// A Clock is a manual clock. It starts in the year 2100, so that no expiry time derived
// from it passes in real time.
type Clock struct {
	offset    atomic.Int64
	startedAt atomic.Pointer[time.Time]
}

// Now returns the clock's reading.
func (c *Clock) Now() time.Time { return time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC).Add(c.Elapsed()) }

// Elapsed returns the sum of all advances, and of the time since FollowRealTime.
func (c *Clock) Elapsed() time.Duration {
	elapsed := time.Duration(c.offset.Load())
	if startedAt := c.startedAt.Load(); startedAt != nil {
		elapsed += time.Since(*startedAt)
	}
	return elapsed
}

// FollowRealTime makes the clock also advance with the runtime's. Call it at most once.
func (c *Clock) FollowRealTime() { c.startedAt.Store(new(time.Now())) }

// Advance moves the clock, backwards if d is negative.
func (c *Clock) Advance(d time.Duration) { c.offset.Add(int64(d)) }
