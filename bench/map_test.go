package bench

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
)

// BenchmarkRebuildPause reports the slowest call while a map grows. The same keys
// cause the same rebuilds in every run, so each call's minimum time of three
// excludes garbage collection and preemption.
func BenchmarkRebuildPause(b *testing.B) {
	for _, clientCount := range []int{1e6, 1e7} {
		b.Run(fmt.Sprintf("%dM", clientCount/1e6), func(b *testing.B) {
			defer debug.SetGCPercent(debug.SetGCPercent(-1))
			minTimes := slices.Repeat([]time.Duration{time.Hour}, clientCount)
			for range 3 * b.N {
				runtime.GC()
				l, start := workload.NewSharded[int](workload.Deny.Limit), time.Now()
				before := time.Duration(0)
				for client := range minTimes {
					if !l.Allow(client) {
						b.Fatal("a new client was denied")
					}
					after := time.Since(start)
					minTimes[client], before = min(minTimes[client], after-before), after
				}
			}
			b.ReportMetric(float64(slices.Max(minTimes)), "ns/op")
		})
	}
}

// BenchmarkMemory reports the maximum bytes per client at any size from 100k to 10M.
func BenchmarkMemory(b *testing.B) {
	b.Run("string", func(b *testing.B) { measureMemory(b, workload.FormatIPv4) })
	b.Run("int", func(b *testing.B) { measureMemory(b, workload.MakeInt) })
	b.Run("addr", func(b *testing.B) { measureMemory(b, workload.MakeAddr) })
}

func measureMemory[K comparable](b *testing.B, makeKey func(int) K) {
	maxBytes := 0.0
	for range b.N {
		before := conformance.MeasureLiveHeap()
		l := workload.NewSharded[K](workload.Deny.Limit)
		for client, next := 0, 100_000; client <= 1e7; client++ {
			if l.Allow(makeKey(client)); client == next {
				maxBytes = max(maxBytes, float64(conformance.MeasureLiveHeap()-before)/float64(l.Len()))
				next += next / 20
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(maxBytes, "B/client")
}
