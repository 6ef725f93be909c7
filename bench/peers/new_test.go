package peers

import (
	"testing"

	"github.com/throttled/throttled/v2"
	ulule "github.com/ulule/limiter/v3"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// timeConstructor times newLimiter and a first call, since a limiter may defer work to that call.
func timeConstructor[L any](b *testing.B, name string, newLimiter func(tokenbucket.Limit) L, allow func(L) bool) {
	b.Run(name, func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			if !allow(newLimiter(alternatingLimits[0])) {
				b.Fatal("the first call was denied")
			}
		}
	})
}

func allowOnce[L interface{ Allow() bool }](limiter L) bool { return limiter.Allow() }

func BenchmarkNew(b *testing.B) {
	timeConstructor(b, "bucket/impl="+ownName, newAtomicBucket, allowOnce)
	timeConstructor(b, "bucket/impl="+ownName+"-striped", newStriped, allowOnce)
	timeConstructor(b, "bucket/impl="+ownName+"-policy", newPolicyState, func(l policyState) bool { return l.Allow(l.state) })
	timeConstructor(b, "bucket/impl="+xRate.Name, newXRate, allowOnce)

	timeConstructor(b, "map/impl="+ownName, workload.NewSharded[string], func(l *sharded.Limiter[string]) bool { return l.Allow("client") })
	timeConstructor(b, "map/impl="+xsyncName, newXRateMap[string], func(m xRateMap[string]) bool { return m.getLimiter("client").Allow() })
	timeConstructor(b, "map/impl="+throttledGCRA.Name, func(limit tokenbucket.Limit) *throttled.GCRARateLimiterCtx { return newThrottled(limit, 0) },
		func(l *throttled.GCRARateLimiterCtx) bool { return allowThrottled(l, "client") })

	timeConstructor(b, "per-key/impl="+ownName, newPerKeyStore, func(s tokenbucket.Store) bool { return takeOne(s, "0000") })
	timeConstructor(b, "per-key/impl="+xsyncName, func(limit tokenbucket.Limit) workload.KeyLoop[string] { return xsyncPerKey.New(b, limit) },
		func(loop workload.KeyLoop[string]) bool { return loop([]string{"0000"}) == 1 })
}

func BenchmarkLimit(b *testing.B) {
	timeCall := func(name string, call func() bool) {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if !call() {
					b.Fatal("the call returned an unexpected result")
				}
			}
		})
	}
	limit := tokenbucket.PerMinute(100, 100)
	timeCall("Parse/impl="+ownName, func() bool { parsed, _ := tokenbucket.ParseLimit("100/min"); return parsed == limit })
	timeCall("Parse/impl="+ownName+"-ulule-form", func() bool { parsed, _ := tokenbucket.ParseLimit("100-M"); return parsed == limit })
	timeCall("Parse-prose/impl="+ownName, func() bool { parsed, _ := tokenbucket.ParseLimit("100 requests per minute"); return parsed == limit })
	timeCall("Parse/impl=ulule", func() bool { parsed, _ := ulule.NewRateFromFormatted("100-M"); return parsed.Limit == 100 })
	timeCall("String/impl="+ownName, func() bool { return limit.String() != "" })
	timeCall("Validate/impl="+ownName, func() bool { return limit.Validate() == nil })
	timeCall("PerSecond-fraction/impl="+ownName, func() bool { return tokenbucket.PerSecond(2.5, 1).Refill > 0 })
}
