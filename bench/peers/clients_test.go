package peers

import (
	"context"
	"runtime"
	"slices"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/time/rate"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

var thousandKeys = workload.NewUniformKeys("1k", 1e3, workload.FormatIPv4)

func BenchmarkClients(b *testing.B) { workload.RunClientSuite(b, keyedPeers...) }

// BenchmarkKeys varies the type, the length and the number of keys.
func BenchmarkKeys(b *testing.B) {
	timeKeyType(b, workload.NewUniformKeys("int-1k", 1e3, workload.MakeInt))
	timeKeyType(b, workload.NewUniformKeys("addr-1k", 1e3, workload.MakeAddr))
	timeKeyType(b, workload.NewUniformKeys("struct-1k", 1e3, workload.MakeRoute))
	timeKeyType(b, workload.NewUniformKeys("int-10M", 1e7, workload.MakeInt))
	for _, keys := range []workload.Keys[string]{
		workload.NewUniformKeys("string-10", 10, workload.FormatIPv4),
		workload.NewUniformKeys("string-50k", 5e4, workload.FormatIPv4),
		workload.NewUniformKeys("uuid-1k", 1e3, workload.FormatUUID),
		workload.NewUniformKeys("uuid-1M", 1e6, workload.FormatUUID),
		workload.NewUniformKeys("200B-1k", 1e3, workload.FormatLongKey),
	} {
		timeKeyType(b, keys, goLimiter, throttledGCRA)
	}
	workload.TimeKnownClients(b, byteKeyLimiters, workload.NewUniformKeys("bytes-1k", 1e3, workload.FormatIPv4Bytes), workload.Admit, 1)
	workload.TimeKnownClients(b, byteKeyLimiters, workload.NewUniformKeys("bytes-1M", 1e6, workload.FormatIPv4Bytes), workload.Admit, 1)
}

var byteKeyLimiters = []workload.Keyed[[]byte]{
	workload.NewKeyed(ownName, func(_ *testing.B, limit tokenbucket.Limit) func([]byte) bool {
		limiter := workload.NewSharded[string](limit)
		return func(key []byte) bool { return sharded.AllowBytes(limiter, key) }
	}),
	{Name: ownName + "-batch", New: func(_ *testing.B, limit tokenbucket.Limit) workload.KeyLoop[[]byte] {
		limiter := workload.NewSharded[string](limit)
		return func(keys [][]byte) (allowed int) {
			var results [workload.BatchSize]bool
			for batch := range slices.Chunk(keys, len(results)) {
				allowed += sharded.AllowBatchBytes(limiter, batch, results[:])
			}
			return allowed
		}
	}},
	workload.NewKeyed(xsyncName, func(_ *testing.B, limit tokenbucket.Limit) func([]byte) bool {
		limiters := newXRateMap[string](limit)
		return func(key []byte) bool {
			limiter, ok := limiters.Load(unsafe.String(unsafe.SliceData(key), len(key))) // a lookup needs no copy
			if !ok {
				limiter = limiters.getLimiter(string(key))
			}
			return limiter.Allow()
		}
	}),
}

func timeKeyType[K comparable](b *testing.B, keys workload.Keys[K], morePeers ...workload.Keyed[K]) {
	limiters := append([]workload.Keyed[K]{workload.NewShardedAllow[K](), workload.NewShardedBatch[K](), newXsyncRate[K]()}, morePeers...)
	workload.TimeKnownClients(b, limiters, keys, workload.Admit, 1)
}

// newKeyedCall returns the Keyed that calls call with a limiter and each key.
func newKeyedCall[L any](name string, newLimiter func(tokenbucket.Limit) L, call func(L, string) bool) workload.Keyed[string] {
	return workload.Keyed[string]{Name: name, New: func(_ *testing.B, limit tokenbucket.Limit) workload.KeyLoop[string] {
		limiter := newLimiter(limit)
		return func(keys []string) int {
			return workload.CountAllowedKeys(keys, func(key string) bool { return call(limiter, key) })
		}
	}}
}

// BenchmarkClientCall times each method of a map beside its nearest equivalent in an xsync.Map of x/time/rate.
func BenchmarkClientCall(b *testing.B) {
	ctx, cancel := context.WithCancel(b.Context())
	defer cancel()
	type (
		ownMap  = *sharded.Limiter[string]
		peerMap = xRateMap[string]
	)
	compare := func(name string, own func(ownMap, string) bool, peer func(peerMap, string) bool, scenarios ...workload.Scenario) {
		b.Run(name, func(b *testing.B) {
			limiters := []workload.Keyed[string]{newKeyedCall(ownName, workload.NewSharded[string], own), newKeyedCall(xsyncName, newXRateMap[string], peer)}
			for _, scenario := range scenarios {
				workload.TimeKnownClients(b, limiters, thousandKeys, scenario, workload.GoroutineCounts...)
			}
		})
	}
	compare("AllowN",
		func(l ownMap, key string) bool { return l.AllowN(key, 3) },
		func(m peerMap, key string) bool { return m.getLimiter(key).AllowN(time.Now(), 3) }, workload.Admit)
	compare("Take",
		func(l ownMap, key string) bool { return l.Take(key, 1).Allowed },
		func(m peerMap, key string) bool { return m.getLimiter(key).Allow() }, workload.Admit, workload.Deny)
	compare("Tokens",
		func(l ownMap, key string) bool { return l.Tokens(key) > 0 },
		func(m peerMap, key string) bool { return m.getLimiter(key).Tokens() > 0 }, workload.Admit)
	compare("ChargeRefund",
		func(l ownMap, key string) bool { l.Charge(key, 2); l.Refund(key, 1); return true },
		func(m peerMap, key string) bool { return chargeAndRefundXRate(m.getLimiter(key)) }, workload.Admit)
	compare("ResetAllow",
		func(l ownMap, key string) bool { l.Reset(key); return l.Allow(key) },
		func(m peerMap, key string) bool { m.Delete(key); return m.getLimiter(key).Allow() }, workload.Admit)
	compare("Wait",
		func(l ownMap, key string) bool { return l.Wait(ctx, key) == nil },
		func(m peerMap, key string) bool { return m.getLimiter(key).Wait(ctx) == nil }, workload.Admit)
	compare("Reserve",
		func(l ownMap, key string) bool { _, ok := l.Reserve(key, 1, tokenbucket.Never); return ok },
		func(m peerMap, key string) bool { return m.getLimiter(key).Reserve().OK() }, workload.Admit, delayed)
}

// BenchmarkAtCap adds a million keys to a map capped at 100,000. Of the peers, only throttled has a cap.
func BenchmarkAtCap(b *testing.B) {
	const maxClients = 100_000
	workload.TimeNewClients(b, []workload.Keyed[string]{
		workload.NewKeyed(ownName, func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
			return tokenbucket.Must(sharded.New[string](limit, sharded.WithMaxClients(maxClients))).Allow
		}),
		workload.NewKeyed(throttledGCRA.Name, func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
			limiter := newThrottled(limit, maxClients)
			return func(key string) bool { return allowThrottled(limiter, key) }
		}),
	}, workload.NewUniformKeys("1M", 1e6, workload.FormatIPv4), 1)
}

// A wholeMap has the methods of sharded.Limiter that BenchmarkWholeMap calls.
type wholeMap interface {
	Allow(client int) bool
	Reset(client int)
	SetLimit(tokenbucket.Limit) error
	Sweep()
	Len() int
}

type wholeXRateMap struct{ xRateMap[int] }

func (m wholeXRateMap) Allow(client int) bool { return m.getLimiter(client).Allow() }
func (m wholeXRateMap) Reset(client int)      { m.getLimiter(client).AllowN(time.Now(), -m.limit.Burst) }
func (m wholeXRateMap) Len() int              { return m.Size() }

func (m wholeXRateMap) SetLimit(limit tokenbucket.Limit) error {
	now, newRate := time.Now(), getRate(limit)
	for _, limiter := range m.AllRelaxed() {
		limiter.SetLimitAt(now, newRate)
	}
	return nil
}

func (m wholeXRateMap) Sweep() {
	now := time.Now()
	m.DeleteMatching(func(_ int, l *rate.Limiter) (evict, stop bool) {
		return l.TokensAt(now) >= float64(m.limit.Burst), false
	})
}

// BenchmarkWholeMap reports the time per client of calls that visit a million clients.
func BenchmarkWholeMap(b *testing.B) {
	const clientCount = 1_000_000
	limit := tokenbucket.PerHour(1, 5)
	for name, newMap := range map[string]func() wholeMap{
		ownName:   func() wholeMap { return workload.NewSharded[int](limit) },
		xsyncName: func() wholeMap { return wholeXRateMap{newXRateMap[int](limit)} },
	} {
		timeCall := func(method string, fullCount int, call func(wholeMap) error) {
			b.Run(method+"/impl="+name, func(b *testing.B) {
				var elapsed time.Duration
				for b.Loop() {
					m := newMap()
					for client := range clientCount {
						if m.Allow(client); client < fullCount {
							m.Reset(client)
						}
					}
					runtime.GC()
					start := time.Now()
					err := call(m)
					if elapsed += time.Since(start); err != nil || m.Len() != clientCount-fullCount {
						b.Fatalf("Len = %d, expected %d; err = %v", m.Len(), clientCount-fullCount, err)
					}
				}
				b.ReportMetric(float64(elapsed)/float64(b.N)/clientCount, "ns/op")
			})
		}
		timeCall("SetLimit", 0, func(m wholeMap) error { return m.SetLimit(tokenbucket.PerHour(2, 5)) })
		timeCall("Sweep", clientCount/2, func(m wholeMap) error { m.Sweep(); return nil })
	}
}
