package workload

import (
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
)

// A Keyed is an implementation of a bucket per client, reduced to the call being timed.
type Keyed[K any] struct {
	Name string
	New  func(*testing.B, tokenbucket.Limit) KeyLoop[K]
}

// A KeyLoop makes one call for each key, and returns how many were allowed.
type KeyLoop[K any] func(keys []K) (allowed int)

// NewKeyed returns the Keyed that calls the result of newAllow for each key.
func NewKeyed[K any](name string, newAllow func(*testing.B, tokenbucket.Limit) func(K) bool) Keyed[K] {
	return Keyed[K]{name, func(b *testing.B, limit tokenbucket.Limit) KeyLoop[K] {
		allow := newAllow(b, limit)
		return func(keys []K) int { return CountAllowedKeys(keys, allow) }
	}}
}

// CountAllowedKeys is the body of a KeyLoop.
func CountAllowedKeys[K any](keys []K, allow func(K) bool) (allowed int) {
	for _, key := range keys {
		if workPerCall > 0 {
			doWorkPerCall()
		}
		if allow(key) {
			allowed++
		}
	}
	return allowed
}

// BindKey returns the Bucket of one key in each limiter.
func BindKey(limiters ...Keyed[string]) (buckets []Bucket) {
	for _, limiter := range limiters {
		buckets = append(buckets, Bucket{limiter.Name, func(b *testing.B, limit tokenbucket.Limit) Loop {
			loop, keys := limiter.New(b, limit), []string{FormatIPv4(1)}
			return func(callCount int) int { return CountAllowed(callCount, func() bool { return loop(keys) == 1 }) }
		}})
	}
	return buckets
}

// TimeKnownClients times calls for clients that have each made one call before.
// A drained scenario must have a Burst of 1.
func TimeKnownClients[K any](b *testing.B, limiters []Keyed[K], keys Keys[K], scenario Scenario, goroutineCounts ...int) {
	b.Run(scenario.Name+"/"+keys.name, func(parent *testing.B) {
		getSequence := sync.OnceValue(keys.generateSequence)
		for _, limiter := range limiters {
			var start time.Time
			getLoop := sync.OnceValue(func() KeyLoop[K] {
				start = time.Now()
				loop := limiter.New(parent, scenario.Limit)
				callEachOnce(loop, keys.generateAll(), min(slices.Max(goroutineCounts), keys.clientCount))
				return loop
			})
			offset := 0 // each run continues the sequence, so that none finds its clients in the cache
			for _, goroutineCount := range goroutineCounts {
				parent.Run(formatName(goroutineCount, limiter.Name), func(b *testing.B) {
					sequence, loop := getSequence(), getLoop()
					allowed := timeCalls(b, goroutineCount, func(id, callCount int) int {
						return callCyclically(loop, sequence, offset+id*(len(sequence)/goroutineCount), callCount)
					})
					offset = (offset + b.N) % len(sequence)
					scenario.checkAllowed(b, allowed, b.N, keys.clientCount, time.Since(start))
				})
			}
		}
	})
}

func callCyclically[K any](loop KeyLoop[K], sequence []K, offset, callCount int) (allowed int) {
	for offset %= len(sequence); callCount > 0; offset = 0 {
		keys := sequence[offset:min(offset+callCount, len(sequence))]
		allowed += loop(keys)
		callCount -= len(keys)
	}
	return allowed
}

func callEachOnce[K any](loop KeyLoop[K], keys []K, goroutineCount int) (allowed int) {
	return runCalls(goroutineCount, len(keys), func(id, _ int) int {
		return loop(keys[id*len(keys)/goroutineCount : (id+1)*len(keys)/goroutineCount])
	})
}

// TimeNewClients adds every client to an empty limiter, and reports the time and the
// memory per client. The bytes of the keys are allocated beforehand, and are not counted.
func TimeNewClients[K any](b *testing.B, limiters []Keyed[K], keys Keys[K], goroutineCounts ...int) {
	getKeys := sync.OnceValue(keys.generateAll)
	for _, goroutineCount := range goroutineCounts {
		for _, limiter := range limiters {
			b.Run("new/"+keys.name+"/"+formatName(goroutineCount, limiter.Name), func(b *testing.B) {
				allKeys, elapsed, heapGrowth := getKeys(), time.Duration(0), 0
				for b.Loop() {
					before := conformance.MeasureLiveHeap()
					loop, start := limiter.New(b, Deny.Limit), time.Now()
					allowed := callEachOnce(loop, allKeys, goroutineCount)
					elapsed += time.Since(start)
					if heapGrowth = conformance.MeasureLiveHeap() - before; allowed != len(allKeys) {
						b.Fatalf("%d of %d new clients were allowed", allowed, len(allKeys))
					}
					runtime.KeepAlive(loop)
				}
				b.ReportMetric(float64(elapsed)/float64(b.N)/float64(len(allKeys)), "ns/op")
				b.ReportMetric(float64(heapGrowth)/float64(len(allKeys)), "B/client")
			})
		}
	}
}
