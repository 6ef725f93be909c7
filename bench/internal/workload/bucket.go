package workload

import (
	"slices"
	"testing"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// A Bucket is an implementation of one shared limit, reduced to the call being timed.
type Bucket struct {
	Name string
	New  func(*testing.B, tokenbucket.Limit) Loop
}

// A Loop makes callCount calls, and returns how many were allowed. It is a loop because
// an indirect call per iteration would add a tenth to the fastest results.
type Loop func(callCount int) (allowed int)

// CountAllowed is the body of a Loop. The compiler inlines it, and a function literal passed to it.
func CountAllowed(callCount int, allow func() bool) (allowed int) {
	for range callCount {
		if workPerCall > 0 {
			doWorkPerCall()
		}
		if allow() {
			allowed++
		}
	}
	return allowed
}

func (bucket Bucket) prepareLoop(b *testing.B, scenario Scenario) Loop {
	loop := bucket.New(b, scenario.Limit)
	if scenario.Drained {
		loop(scenario.Limit.Burst)
	}
	return loop
}

// TimeBuckets times calls in a tight loop.
func TimeBuckets(b *testing.B, buckets []Bucket, scenario Scenario, goroutineCounts ...int) {
	for _, goroutineCount := range goroutineCounts {
		for _, bucket := range buckets {
			b.Run(scenario.Name+"/"+formatName(goroutineCount, bucket.Name), func(b *testing.B) {
				start := time.Now()
				loop := bucket.prepareLoop(b, scenario)
				allowed := timeCalls(b, goroutineCount, func(_, callCount int) int { return loop(callCount) })
				scenario.checkAllowed(b, allowed, b.N, 1, time.Since(start))
			})
		}
	}
}

// TimeLatency reports percentiles of single calls by two goroutines, including one reading
// of the runtime's clock. Only one call in 16 is timed, which keeps the bucket contended.
func TimeLatency(b *testing.B, buckets []Bucket) {
	const goroutineCount, sampleInterval = 2, 16
	for _, bucket := range buckets {
		b.Run(formatName(goroutineCount, bucket.Name), func(b *testing.B) {
			loop, start := bucket.prepareLoop(b, Admit), time.Now()
			var samples [goroutineCount][]time.Duration
			for id := range samples {
				samples[id] = make([]time.Duration, 0, b.N/sampleInterval+1)
			}
			allowed := timeCalls(b, goroutineCount, func(id, callCount int) (allowed int) {
				local := samples[id]
				for ; callCount > 0; callCount -= sampleInterval {
					allowed += loop(min(callCount, sampleInterval) - 1)
					before := time.Since(start)
					allowed += loop(1)
					local = append(local, time.Since(start)-before)
				}
				samples[id] = local
				return allowed
			})
			Admit.checkAllowed(b, allowed, b.N, 1, time.Since(start))
			merged := slices.Concat(samples[:]...)
			b.ReportMetric(getQuantile(merged, 0.99), "p99-ns")
			b.ReportMetric(getQuantile(merged, 0.999), "p99.9-ns")
		})
	}
}

// TimeSparseCalls reports the time of a call that comes a millisecond after the previous
// one, less the time of measuring an empty call.
func TimeSparseCalls(b *testing.B, buckets []Bucket) {
	for _, bucket := range buckets {
		b.Run(formatName(1, bucket.Name), func(b *testing.B) {
			loop, start, allowed := bucket.prepareLoop(b, Admit), time.Now(), 0
			timeAfterSpin := func(loop Loop) (time.Duration, int) {
				before := time.Since(start)
				for deadline := before + time.Millisecond/2; before < deadline; {
					before = time.Since(start)
				}
				allowed := loop(1)
				return time.Since(start) - before, allowed
			}
			var withLimiter, withoutLimiter []time.Duration
			for b.Loop() {
				baseline, _ := timeAfterSpin(allowAll)
				elapsed, n := timeAfterSpin(loop)
				withLimiter, withoutLimiter, allowed = append(withLimiter, elapsed), append(withoutLimiter, baseline), allowed+n
			}
			Admit.checkAllowed(b, allowed, b.N, 1, time.Since(start))
			b.ReportMetric(getInterquartileMean(withLimiter)-getInterquartileMean(withoutLimiter), "ns/op")
		})
	}
}

// allowAll is the Loop of a caller that has no limiter.
func allowAll(callCount int) int { return callCount }

// getInterquartileMean ignores outliers as a median does, but resolves less than one tick of the clock.
func getInterquartileMean(samples []time.Duration) float64 {
	slices.Sort(samples)
	middle, sum := samples[len(samples)/4:len(samples)-len(samples)/4], time.Duration(0)
	for _, sample := range middle {
		sum += sample
	}
	return float64(sum) / float64(len(middle))
}

// getQuantile sorts samples, and returns the given quantile in nanoseconds.
func getQuantile(samples []time.Duration, quantile float64) float64 {
	slices.Sort(samples)
	return float64(samples[int(float64(len(samples))*quantile)])
}
