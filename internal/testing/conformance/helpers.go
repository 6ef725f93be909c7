package conformance

import (
	"runtime"
	"sync/atomic"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

// A TestingT is a test of package testing or of a property-testing library.
type TestingT interface {
	require.TestingT
	Helper()
}

// MustParseLimit parses a limit, and panics if text is invalid.
func MustParseLimit(text string) tokenbucket.Limit {
	return tokenbucket.Must(tokenbucket.ParseLimit(text))
}

// NewManualClock returns a clock, and the option that makes a limiter read it.
func NewManualClock() (*exact.Clock, tokenbucket.Option) {
	clock := new(exact.Clock)
	return clock, tokenbucket.WithClock(clock.Now)
}

// RunConcurrently calls run in goroutineCount goroutines, and returns the sum of the results.
func RunConcurrently(t TestingT, goroutineCount int, run func(id int) (int, error)) int {
	t.Helper()
	var group errgroup.Group
	var sum atomic.Int64
	start := make(chan struct{})
	for id := range goroutineCount {
		group.Go(func() error {
			<-start
			n, err := run(id)
			sum.Add(int64(n))
			return err
		})
	}
	close(start)
	require.NoError(t, group.Wait())
	return int(sum.Load())
}

// MeasureLiveHeap returns the heap bytes in use after garbage collection.
func MeasureLiveHeap() int {
	runtime.GC()
	runtime.GC() // a sync.Pool keeps its items through one cycle
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func countAllowed(bucket Allower, callCount int) (allowed int) {
	for range callCount {
		if bucket.Allow() {
			allowed++
		}
	}
	return allowed
}
