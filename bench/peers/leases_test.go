package peers

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
	"github.com/tokenbucket-go/tokenbucket/redisbucket"
)

const leaseDuration = 50 * time.Millisecond

// BenchmarkRedisLeaseAccuracy offers a share of the rate to one key, through four stores that
// stand for processes: each has its own client and leases. It fails if they exceed the limit.
func BenchmarkRedisLeaseAccuracy(b *testing.B) {
	const processCount, callersPerProcess, rate = 4, 8, 20_000
	measure := func(offeredPercent int, duration time.Duration) {
		b.Run(fmt.Sprintf("offered=%d%%/impl=%s", offeredPercent, ownName), func(b *testing.B) {
			const callerCount = processCount * callersPerProcess
			server := redistest.Start(b)
			var stores []tokenbucket.Store
			for range processCount {
				stores = append(stores, newRedisStore(server.Client(), "api", tokenbucket.PerSecond(rate, rate), redisbucket.WithLeases(leaseDuration)))
			}
			interval := time.Second * callerCount * 100 / time.Duration(rate*offeredPercent)
			var decisionCount atomic.Int64
			allowed, start := 0, time.Now()
			for b.Loop() {
				roundStart := time.Now()
				allowed += conformance.RunConcurrently(b, callerCount, func(id int) (allowed int, _ error) {
					take := bindTake(stores[id%processCount])
					for due := interval * time.Duration(id) / callerCount; max(due, time.Since(roundStart)) < duration; due += interval {
						time.Sleep(due - time.Since(roundStart))
						isAllowed, err := take(b.Context(), "key")
						if err != nil {
							return 0, err
						}
						if decisionCount.Add(1); isAllowed {
							allowed++
						}
					}
					return allowed, nil
				})
			}
			maxAllowed, decisions := rate+rate*time.Since(start).Seconds(), float64(decisionCount.Load())
			require.LessOrEqual(b, float64(allowed), maxAllowed, "the stores exceeded Burst + rate × T")
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(100*float64(allowed)/maxAllowed, "%limit")
			b.ReportMetric(100*(1-float64(allowed)/decisions), "%denied")
			b.ReportMetric(decisions/float64(countScriptCalls(b, server.Client())), "decisions/script")
		})
	}
	measure(200, 5*time.Second)
	measure(80, 2*time.Second)
}

func countScriptCalls(b *testing.B, client *redis.Client) (total int) {
	info := client.InfoMap(b.Context(), "commandstats")
	require.NoError(b, info.Err())
	for _, command := range []string{"eval", "evalsha"} {
		var count int
		_, _ = fmt.Sscanf(info.Item("Commandstats", "cmdstat_"+command), "calls=%d", &count) // absent if never called
		total += count
	}
	return total
}
