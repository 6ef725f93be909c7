//go:build !purego

package clock

import "github.com/tokenbucket-go/tokenbucket/internal/cpu"

var (
	hasCounter          = cpu.HasInvariantCounter()
	defaultExtrapolator = extrapolator{readCounter: ReadCounter, readMonotonic: readMonotonic}
)

// ReadCounter returns the processor's cycle count.
func ReadCounter() uint64

// ReadAnchoredCounter is ReadCounter, unless there is no anchor and so Estimate will fail
// for any count. With Estimate and Resync it is Now in three steps, which the compiler can
// inline into a fast path.
func ReadAnchoredCounter() uint64 {
	if int64(defaultExtrapolator.anchorCycles.Load()) > 0 {
		return ReadCounter()
	}
	return noAnchor / 2 // far from every anchor
}

// Estimate returns the time at the count cycles, unless that needs a call to Resync.
func (c *Clock) Estimate(cycles uint64) (now int64, ok bool) {
	if c == nil {
		now, ok = defaultExtrapolator.extrapolate(cycles)
	}
	return
}

// Resync returns the exact time to a caller whose Estimate failed.
func (c *Clock) Resync() int64 {
	if c.Lag() == 0 {
		return c.Exact()
	}
	return defaultExtrapolator.resync()
}
