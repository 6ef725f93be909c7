package workload

import (
	"fmt"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// sliceDuration is the time that each core spends on private work in one slice.
const sliceDuration = 4 * time.Millisecond

// TimeWithWork reports the time, in nanoseconds of one core, that a call adds to a caller
// that does private work between calls. Slices with and without the limiter alternate, so
// that drift in the machine's speed cancels; the result is the median difference.
func TimeWithWork(b *testing.B, buckets []Bucket, scenario Scenario) {
	for _, work := range []time.Duration{100, 200, 600} {
		for _, goroutineCount := range GoroutineCounts {
			for _, bucket := range buckets {
				b.Run(fmt.Sprintf("%s/%v/%s", scenario.Name, work, formatName(goroutineCount, bucket.Name)), func(b *testing.B) {
					measureAddedTime(b, bucket, scenario, work, goroutineCount)
				})
			}
		}
	}
}

func measureAddedTime(b *testing.B, bucket Bucket, scenario Scenario, work time.Duration, goroutineCount int) {
	callsPerCore := int(sliceDuration / work)
	callCount := callsPerCore * min(goroutineCount, runtime.GOMAXPROCS(0))
	stepCount := int(math.Round(float64(work) / getStepNanoseconds()))
	timeSlice := func(loop Loop) (elapsed time.Duration, allowed int) {
		start := time.Now()
		allowed = runCalls(goroutineCount, callCount, func(id, callCount int) (allowed int) {
			state := uint64(id + 1)
			for range callCount {
				state = doWork(state, stepCount)
				allowed += loop(1)
			}
			workResult.Store(state)
			return allowed
		})
		return time.Since(start), allowed
	}

	start := time.Now()
	loop, totalAllowed := bucket.prepareLoop(b, scenario), 0
	var differences, baselines []time.Duration
	for b.Loop() {
		baseline, _ := timeSlice(allowAll)
		elapsed, allowed := timeSlice(loop)
		differences, baselines = append(differences, elapsed-baseline), append(baselines, baseline)
		totalAllowed += allowed
	}
	scenario.checkAllowed(b, totalAllowed, b.N*callCount, 1, time.Since(start))
	b.ReportMetric(getQuantile(differences, 0.5)/float64(callsPerCore), "ns/op")
	b.ReportMetric(getQuantile(baselines, 0.5)/float64(callsPerCore), "work-ns")
}

// workResult keeps the compiler from removing the work.
var workResult atomic.Uint64

// doWork runs stepCount dependent steps of xorshift, which touch no memory.
//
//go:noinline
func doWork(state uint64, stepCount int) uint64 {
	for range stepCount {
		state ^= state << 13
		state ^= state >> 7
		state ^= state << 17
	}
	return state
}

func doWorkPerCall() {
	if doWork(1, int(workPerCall/getStepNanoseconds())) == 0 {
		panic("xorshift reached zero") // uses the result, with no shared write
	}
}

// getStepNanoseconds returns the duration of one step of doWork, as the minimum of 20 measurements.
var getStepNanoseconds = sync.OnceValue(func() float64 {
	const stepCount = 200_000
	shortest := time.Hour
	for range 20 {
		start := time.Now()
		workResult.Store(doWork(1, stepCount))
		shortest = min(shortest, time.Since(start))
	}
	return float64(shortest) / stepCount
})
