//go:build amd64 && !purego

package clock

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// anchorCycleLimit is how many cycles an anchor is valid for: 0.26 ms at 1 GHz, the
	// slowest counter accepted. It bounds the error of a faulty counter.
	anchorCycleLimit = 1 << 18

	// noAnchor is a count that no counter reaches in decades.
	noAnchor = 1 << 63

	// maxSampleTime is the most nanoseconds that taking a sample may last. With twice the
	// slope's tolerance over anchorCycleLimit, it adds up to MaxLag.
	maxSampleTime = 240

	// A slope is nanoseconds a cycle, in fixed point.
	slopeBits = 32
	minSlope  = 1 << slopeBits / 10 // 10 GHz
	maxSlope  = 1 << slopeBits      // 1 GHz

	// Two estimates must agree to one part in 2^toleranceBits, about the most that NTP
	// slews. The slope in use is lowered by as much, so that readings lag and never lead.
	toleranceBits = 11

	calibrationInterval  = int64(2 * time.Millisecond)  // the shortest span of a slope estimate
	maxResyncInterval    = int64(50 * time.Microsecond) // calls further apart gain nothing from an anchor
	backwardStepCooldown = int64(time.Second)           // how long a counter that ran backwards is unused
)

// An extrapolator computes monotonic time from a cycle counter, which is cheaper to read.
// It counts forward from an anchor: a sample of both. The caller that finds the anchor
// expired replaces it, so there is no goroutine.
type extrapolator struct {
	_ [64]byte // every core reads the anchor, so it has its own cache line

	// anchorCycles is also the anchor's sequence lock: its values do not repeat, and it is
	// noAnchor while the anchor is being written or has expired, or the counter is not trusted.
	anchorCycles atomic.Uint64
	anchorTime   atomic.Int64
	slope        atomic.Uint64

	_ [64]byte

	readCounter   func() uint64
	readMonotonic func() int64
	lastMissTime  atomic.Int64
	cooldownUntil atomic.Int64

	writer     sync.Mutex // only used with TryLock: a caller that fails has the time already
	latest     sample
	baseline   sample // the start of the current calibration span
	estimate   uint64 // the slope over the previous span
	calibrated bool   // whether the last two estimates agreed
}

// A sample's cycles were read after its time, so extrapolating from it lags.
type sample struct {
	time   int64
	cycles uint64
}

func (e *extrapolator) extrapolate(cycles uint64) (now int64, ok bool) {
	anchor := e.anchorCycles.Load()
	cycles -= anchor
	now = e.anchorTime.Load() + int64(cycles*e.slope.Load()>>slopeBits)
	if cycles < anchorCycleLimit && anchor == e.anchorCycles.Load() {
		ok = true
	}
	return
}

// resync returns monotonic time to a caller that found no valid anchor, and replaces the
// anchor. Times are compared in both directions, since a synctest bubble's differ by decades.
func (e *extrapolator) resync() int64 {
	now := e.readMonotonic()
	if cooldown := e.cooldownUntil.Load() - now; 0 < cooldown && cooldown <= backwardStepCooldown {
		return now
	}
	if interval := now - e.lastMissTime.Load(); interval > maxResyncInterval || interval < -maxResyncInterval {
		e.lastMissTime.Store(now)
		if e.anchorCycles.Load() != noAnchor {
			e.anchorCycles.Store(noAnchor) // so that sparse calls do not read the counter too
		}
		return now
	}
	if !e.writer.TryLock() {
		return now
	}
	defer e.writer.Unlock()
	if s, ok := e.takeSample(); ok {
		e.setAnchor(s)
	} else {
		e.cooldownUntil.Store(s.time + maxResyncInterval)
	}
	return now
}

// takeSample fails if it was interrupted, or if the monotonic clock is coarse. A clock that
// advances in ticks either repeats its reading or jumps by a tick, and extrapolating from
// it would run ahead and then step back.
func (e *extrapolator) takeSample() (s sample, ok bool) {
	// No shared field is read between the readings, or contention alone would spoil every sample.
	readCounter, readMonotonic := e.readCounter, e.readMonotonic
	s = sample{readMonotonic(), readCounter()}
	step := readMonotonic() - s.time
	return s, 0 < step && step <= maxSampleTime
}

func (e *extrapolator) setAnchor(s sample) {
	e.anchorCycles.Store(noAnchor)
	ranBackwards := s.cycles < e.latest.cycles || s.time < e.latest.time
	e.latest = s
	if ranBackwards {
		e.baseline, e.estimate, e.calibrated = s, 0, false
		e.cooldownUntil.Store(s.time + backwardStepCooldown)
		return
	}
	if s.time-e.baseline.time >= calibrationInterval {
		e.calibrate(s)
	}
	if !e.calibrated {
		e.cooldownUntil.Store(s.time + calibrationInterval)
		return
	}
	e.anchorTime.Store(s.time)
	e.slope.Store(e.estimate - e.estimate>>toleranceBits)
	e.anchorCycles.Store(s.cycles) // publishes anchorTime and slope to extrapolate
}

func (e *extrapolator) calibrate(s sample) {
	previous := e.estimate
	slope := float64(s.time-e.baseline.time) / float64(s.cycles-e.baseline.cycles) * (1 << slopeBits)
	e.baseline, e.estimate, e.calibrated = s, 0, false
	if minSlope <= slope && slope <= maxSlope {
		e.estimate = uint64(slope)
		e.calibrated = max(e.estimate, previous)-min(e.estimate, previous) <= e.estimate>>toleranceBits
	}
}
