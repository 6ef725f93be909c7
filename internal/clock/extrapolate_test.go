//go:build amd64 && !purego

package clock

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A simulator is a machine whose counter and clock the test controls. Each reading takes time.
type simulator struct {
	extrapolator
	random   *rand.Rand
	time     int64
	cycles   float64
	gigaHz   float64
	coreSkew float64
	stall    time.Duration // spent inside each reading of the monotonic clock
	tick     time.Duration // the resolution of the monotonic clock
}

func newSimulator(seed uint64) *simulator {
	r := &simulator{random: rand.New(rand.NewPCG(seed, 3)), time: 1e6, cycles: 1e14, gigaHz: 2.5, tick: 1}
	r.readCounter = func() uint64 {
		r.advanceTime(10)
		return uint64(r.cycles + r.coreSkew)
	}
	r.readMonotonic = func() int64 {
		now := r.time - r.time%int64(r.tick)
		r.advanceTime(25 + r.stall)
		return now
	}
	return r
}

func (r *simulator) advanceTime(d time.Duration) {
	r.time += int64(d)
	r.cycles += float64(d) * r.gigaHz
}

// runCalls makes calls up to 20 µs apart. It returns how far the worst readings were
// behind the call's start and ahead of its end, and the share that came from the counter.
func (r *simulator) runCalls(d time.Duration, beforeCall func()) (behind, ahead time.Duration, fastShare float64) {
	calls := 0.0
	for end := r.time + int64(d); r.time < end; calls++ {
		r.advanceTime(time.Duration(r.random.Int64N(20000)))
		beforeCall()
		start := r.time
		now, fast := r.extrapolate(r.readCounter())
		if fast {
			fastShare++
		} else {
			now = r.resync()
		}
		behind, ahead = max(behind, time.Duration(start-now)), max(ahead, time.Duration(now-r.time))
	}
	return behind, ahead, fastShare / calls
}

func (r *simulator) requireHealthy(t *testing.T, beforeCall func()) {
	t.Helper()
	behind, ahead, fastShare := r.runCalls(200*time.Millisecond, beforeCall)
	require.LessOrEqual(t, behind, MaxLag)
	require.Zero(t, ahead)
	require.Greater(t, fastShare, 0.6) // the shortest window has about seven calls, and two of them miss
}

func TestStableCounterLagsByLessThanMaxLag(t *testing.T) {
	for _, gigaHz := range []float64{1.01, 2.5, 5.7} {
		r := newSimulator(1)
		r.gigaHz = gigaHz
		r.requireHealthy(t, func() {})
	}
}

func TestSlewedClockIsNeverOvertaken(t *testing.T) {
	r := newSimulator(1)
	r.requireHealthy(t, func() { r.gigaHz = 2.5 + 0.001*float64(r.time/30e6%2) })
}

func TestInterruptedSampleIsDiscarded(t *testing.T) {
	r := newSimulator(1)
	r.requireHealthy(t, func() { r.stall = time.Duration(r.random.IntN(8)/7) * 5 * time.Microsecond })
}

func TestMisbehavingCounterStaysWithinAMillisecond(t *testing.T) {
	for name, injectFault := range map[string]func(r *simulator, size float64){
		"jumps forward":     func(r *simulator, size float64) { r.cycles += size },
		"jumps back":        func(r *simulator, size float64) { r.cycles -= size },
		"resets":            func(r *simulator, _ float64) { r.cycles = 0 },
		"sleeps and runs":   func(r *simulator, size float64) { r.cycles += size; r.advanceTime(time.Duration(size / 100)) },
		"changes frequency": func(r *simulator, _ float64) { r.gigaHz = 0.6 + 5*r.random.Float64() },
		"differs by core":   func(r *simulator, size float64) { r.coreSkew = size * float64(r.random.IntN(2)) },
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(32) {
				r := newSimulator(seed)
				r.runCalls(20*time.Millisecond, func() {})
				behind, ahead, _ := r.runCalls(100*time.Millisecond, func() {
					if r.random.IntN(10<<(seed%8)) == 0 {
						injectFault(r, float64(int64(1000)<<(seed%24)))
					}
				})
				require.Less(t, max(behind, ahead), time.Millisecond, "seed %d", seed)

				r.gigaHz = 3
				r.advanceTime(time.Duration(backwardStepCooldown))
				r.runCalls(50*time.Millisecond, func() {})
				r.advanceTime(time.Duration(backwardStepCooldown))
				r.runCalls(50*time.Millisecond, func() {})
				r.requireHealthy(t, func() {})
			}
		})
	}
}

func TestCounterIsDistrustedAfterRunningBackwards(t *testing.T) {
	r := newSimulator(1)
	r.requireHealthy(t, func() {})
	r.cycles -= 1e9
	r.runCalls(time.Millisecond, func() {})
	_, _, fastShare := r.runCalls(500*time.Millisecond, func() {})
	assert.Zero(t, fastShare)
}

func TestCounterIsNotUsedUntilItsFrequencyIsStable(t *testing.T) {
	r := newSimulator(1)
	_, _, fastShare := r.runCalls(100*time.Millisecond, func() { r.gigaHz += 0.0005 })
	assert.Zero(t, fastShare)
}

func TestSlowCounterIsNeverUsed(t *testing.T) {
	r := newSimulator(1)
	r.gigaHz = 0.1
	_, _, fastShare := r.runCalls(100*time.Millisecond, func() {})
	assert.Zero(t, fastShare)
}

func TestCounterIsNotUsedOnACoarseClock(t *testing.T) {
	for _, tick := range []time.Duration{500 * time.Microsecond, time.Millisecond, 15625 * time.Microsecond} {
		r := newSimulator(1)
		r.tick = tick
		_, ahead, fastShare := r.runCalls(5*time.Second, func() {})
		assert.Zero(t, fastShare, "tick %v", tick)
		assert.Zero(t, ahead, "tick %v", tick)
	}
}
