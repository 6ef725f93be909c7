// Package clock gives limiters the time, in nanoseconds since an arbitrary start.
package clock

import (
	"math"
	"sync/atomic"
	"time"
)

// MaxLag is the most by which the default clock's Now normally trails Exact.
const MaxLag = 500 * time.Nanosecond

const (
	// A forward step of a time function above maxStep, such as one from the zero
	// time.Time to the present, counts as at most clampedStep, so that readings stay in range.
	maxStep     = int64(200 * 365 * 24 * time.Hour)
	clampedStep = maxStep / 2
)

// A Clock follows a time function, and never runs backwards.
// The nil *Clock is the default clock: the machine's monotonic time.
type Clock struct {
	latest atomic.Int64 // the highest reading so far
	base   atomic.Pointer[base]
	read   func() time.Time
}

// A base is a result of the time function, and the reading that it stands for.
type base struct {
	time    time.Time
	reading int64
}

// Start returns the clock for a limiter created now, and its first reading. If read is
// nil, that is the default clock or, inside a testing/synctest bubble, the bubble's.
func Start(read func() time.Time) (c *Clock, now int64) {
	if read == nil {
		// A bubble's time has no monotonic reading for Round to strip. Equal would not detect that.
		if t := time.Now(); t != t.Round(0) {
			return nil, int64(t.Sub(processStart))
		}
		read = time.Now
	}
	c = &Clock{read: read}
	c.base.Store(&base{time: read()})
	return c, 0
}

// Exact returns the time without lag.
func (c *Clock) Exact() int64 {
	if c == nil {
		return readMonotonic()
	}
	for t := c.read(); ; {
		b, latest := c.base.Load(), c.latest.Load()
		elapsed := int64(t.Sub(b.time))
		if elapsed > maxStep && elapsed-max(latest-b.reading, 0) > maxStep {
			c.base.CompareAndSwap(b, &base{t, latest + min(clampedStep, (math.MaxInt64-latest)/2)})
			continue
		}
		now := b.reading + min(elapsed, math.MaxInt64-b.reading)
		if now <= latest || c.latest.CompareAndSwap(latest, now) {
			return max(now, latest)
		}
	}
}

// Now returns the time at the lowest cost. It may trail Exact by Lag, and the processor
// may take the reading before the caller's earlier loads complete.
func (c *Clock) Now() int64 {
	if now, ok := c.Estimate(ReadAnchoredCounter()); ok {
		return now
	}
	return c.Resync()
}

// Poll calls the time function, if there is one, so that Reread is current.
func (c *Clock) Poll() {
	if c != nil {
		c.Exact()
	}
}

// Reread returns Now if mayLag is set. Otherwise it returns Exact, which is read after the
// caller's earlier loads completed, so no value that they loaded comes from a later time.
// It does not call the time function: the operation must have called Now, Exact or Poll.
func (c *Clock) Reread(mayLag bool) int64 {
	switch {
	case c != nil:
		return c.latest.Load()
	case mayLag:
		if now, ok := c.Estimate(ReadAnchoredCounter()); ok { // Now, without a second call
			return now
		}
		return c.Resync()
	}
	return readMonotonic()
}

// HasReached reports whether the time is t or later. It reads the exact time only if t is close.
func (c *Clock) HasReached(t int64) bool {
	now := c.Now()
	return now >= t || now >= t-int64(c.Lag()) && c.Exact() >= t
}

// Lag returns the most by which Now normally trails Exact.
func (c *Clock) Lag() time.Duration {
	if c == nil && hasCounter {
		return MaxLag
	}
	return 0
}

// IsDefault reports whether c is the machine's monotonic time.
func (c *Clock) IsDefault() bool { return c == nil }

var processStart = time.Now()

func readMonotonic() int64 { return int64(time.Since(processStart)) }
