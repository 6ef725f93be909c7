package httplimit

import (
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/clock"
)

// A wallClock derives Unix time from the limiters' clock, because the middleware is over
// 10% slower with time.Now. It follows a step of the system clock within a second.
type wallClock struct {
	monotonic *clock.Clock
	offset    atomic.Int64 // Unix nanoseconds minus monotonic nanoseconds
	syncedAt  atomic.Int64 // when offset was measured
}

func newWallClock() *wallClock {
	c := new(wallClock)
	c.monotonic, _ = clock.Start(nil)
	c.syncOffset()
	return c
}

// syncOffset reads the monotonic clock first, so that a pause between the two readings
// can only make a reset later than it is.
func (c *wallClock) syncOffset() {
	now := c.monotonic.Exact()
	c.offset.Store(time.Now().UnixNano() - now)
	c.syncedAt.Store(now)
}

// getUnixSecondAfter returns the first whole Unix second that is at least d from now.
func (c *wallClock) getUnixSecondAfter(d time.Duration) int64 {
	now := c.monotonic.Now()
	if now-c.syncedAt.Load() > int64(time.Second) {
		c.syncOffset()
	}
	// Unsigned, so that the sum of two 63-bit numbers cannot overflow.
	const second = uint64(time.Second)
	return int64((uint64(now+c.offset.Load()) + uint64(d) + second - 1) / second)
}
