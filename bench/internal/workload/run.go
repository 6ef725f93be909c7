// Package workload defines each benchmark once for every limiter. All workloads use
// the real clock, and fail unless the calls had the expected results. Setup runs inside
// the innermost benchmark, so a benchmark that -bench does not select costs nothing.
package workload

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// A Scenario is a limit, and the results that calls are expected to have under it.
type Scenario struct {
	Name  string
	Limit tokenbucket.Limit
	// Drained means that each bucket is emptied first, so that calls exceed the
	// limit. Otherwise every call must be allowed.
	Drained bool
}

// The scenarios.
var (
	// Admit keeps a bucket below Burst between calls. Its Burst exceeds the largest b.N.
	Admit = Scenario{"admit", tokenbucket.Every(5*time.Second, 1.2e9), false}
	// Refill fills a bucket between calls.
	Refill = Scenario{"refill", tokenbucket.PerSecond(1e9, 1e6), false}

	Deny           = Scenario{"deny", tokenbucket.PerHour(1, 1), true}
	DenySlow       = Scenario{"deny-10", tokenbucket.PerSecond(10, 1), true}
	DenyFast       = Scenario{"deny-10k", tokenbucket.PerSecond(1e4, 1), true}
	DenyLargeBurst = Scenario{"deny-burst-20k", tokenbucket.PerSecond(10, 20_000), true}
	MixedBucket    = Scenario{"mixed-1M", tokenbucket.PerSecond(1e6, 1), true}
	MixedClients   = Scenario{"mixed", tokenbucket.PerSecond(5000, 1), true}
)

// checkAllowed fails the benchmark unless allowed, of callCount calls on bucketCount
// buckets that were created elapsed ago, is consistent with the scenario.
func (s Scenario) checkAllowed(b *testing.B, allowed, callCount, bucketCount int, elapsed time.Duration) {
	b.Helper()
	minAllowed, maxAllowed := callCount, callCount
	if s.Drained {
		refill := float64(s.Limit.Refill) * float64(elapsed) / float64(s.Limit.Per)
		// The factor of two allows for peers that count in fixed windows.
		minAllowed, maxAllowed = 0, int(min(2*float64(bucketCount)*refill, float64(callCount)))
		if refill > 10 && callCount > 1e6 {
			minAllowed, maxAllowed = 1, min(maxAllowed, callCount-1)
		}
	}
	if allowed < minAllowed || allowed > maxAllowed {
		b.Fatalf("%s: %d of %d calls were allowed, expected %d to %d", s.Name, allowed, callCount, minAllowed, maxAllowed)
	}
}

// GoroutineCounts are the levels of concurrency at which most workloads run.
var GoroutineCounts = []int{1, 2, 64}

func formatName(goroutineCount int, implementation string) string {
	return fmt.Sprintf("g=%d/impl=%s", goroutineCount, implementation)
}

// timeCalls times runCalls for b.N calls. The result is wall time over all calls or, with
// the work tag, the time of one core that a call adds to the work.
func timeCalls(b *testing.B, goroutineCount int, run func(id, callCount int) int) int {
	if workPerCall > 0 {
		getStepNanoseconds() // its first call calibrates
	}
	b.ReportAllocs()
	b.ResetTimer()
	allowed := runCalls(goroutineCount, b.N, run)
	b.StopTimer()
	if workPerCall > 0 {
		start := time.Now()
		runCalls(goroutineCount, b.N, func(_, callCount int) int { return CountAllowed(callCount, func() bool { return true }) })
		coreCount := min(goroutineCount, runtime.GOMAXPROCS(0))
		b.ReportMetric(float64(b.Elapsed()-time.Since(start))*float64(coreCount)/float64(b.N), "ns/op")
	}
	return allowed
}

// runCalls divides callCount evenly among goroutines, so that none can do the share
// of a starved one, and returns the sum of the results of run.
func runCalls(goroutineCount, callCount int, run func(id, callCount int) int) int {
	var group sync.WaitGroup
	var sum atomic.Int64
	for id := range goroutineCount {
		group.Go(func() { sum.Add(int64(run(id, (callCount+id)/goroutineCount))) })
	}
	group.Wait()
	return int(sum.Load())
}
