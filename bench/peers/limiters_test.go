package peers

import (
	"context"
	"testing"
	"time"

	"github.com/juju/ratelimit"
	"github.com/puzpuzpuz/xsync/v4"
	golimiter "github.com/sethvargo/go-limiter"
	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/throttled/throttled/v2"
	"github.com/throttled/throttled/v2/store/memstore"
	"golang.org/x/time/rate"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
)

const ownName = workload.OwnName

var (
	bucketPeers = []workload.Bucket{xRate, juju}
	keyedPeers  = []workload.Keyed[string]{newXsyncRate[string](), goLimiter, throttledGCRA}
)

func getInterval(limit tokenbucket.Limit) time.Duration {
	return limit.Per / time.Duration(limit.Refill)
}

func getRate(limit tokenbucket.Limit) rate.Limit {
	return rate.Limit(limit.Rate())
}

func newXRate(limit tokenbucket.Limit) *rate.Limiter {
	return rate.NewLimiter(getRate(limit), limit.Burst)
}

var xRate = workload.Bucket{Name: "x-time-rate", New: func(_ *testing.B, limit tokenbucket.Limit) workload.Loop {
	limiter := newXRate(limit)
	return func(callCount int) int {
		return workload.CountAllowed(callCount, func() bool { return limiter.Allow() })
	}
}}

var juju = workload.Bucket{Name: "juju", New: func(_ *testing.B, limit tokenbucket.Limit) workload.Loop {
	bucket := ratelimit.NewBucket(getInterval(limit), int64(limit.Burst))
	return func(callCount int) int {
		return workload.CountAllowed(callCount, func() bool { return bucket.TakeAvailable(1) == 1 })
	}
}}

// xsyncName names an xsync.Map of x/time/rate limiters.
const xsyncName = "xsync-rate"

type xRateMap[K comparable] struct {
	*xsync.Map[K, *rate.Limiter]
	limit tokenbucket.Limit
}

func newXRateMap[K comparable](limit tokenbucket.Limit) xRateMap[K] {
	return xRateMap[K]{xsync.NewMap[K, *rate.Limiter](), limit}
}

func (m xRateMap[K]) getLimiter(key K) *rate.Limiter {
	limiter, ok := m.Load(key)
	if !ok {
		limiter, _ = m.LoadOrStore(key, newXRate(m.limit))
	}
	return limiter
}

func newXsyncRate[K comparable]() workload.Keyed[K] {
	return workload.NewKeyed(xsyncName, func(_ *testing.B, limit tokenbucket.Limit) func(K) bool {
		limiters := newXRateMap[K](limit)
		return func(key K) bool { return limiters.getLimiter(key).Allow() }
	})
}

// newGoLimiter returns a fixed-window store whose window is the time to refill Burst.
func newGoLimiter(b *testing.B, limit tokenbucket.Limit) golimiter.Store {
	store := tokenbucket.Must(memorystore.New(&memorystore.Config{
		Tokens: uint64(limit.Burst), Interval: getInterval(limit) * time.Duration(limit.Burst), DisablePurge: true,
	}))
	b.Cleanup(func() { _ = store.Close(context.Background()) })
	return store
}

func allowGoLimiter(store golimiter.Store, key string) bool {
	_, _, _, ok, err := store.Take(context.Background(), key)
	return ok && err == nil
}

var goLimiter = workload.NewKeyed("go-limiter", func(b *testing.B, limit tokenbucket.Limit) func(string) bool {
	store := newGoLimiter(b, limit)
	return func(key string) bool { return allowGoLimiter(store, key) }
})

// newThrottled returns a limiter of at most maxKeys keys, or of any number if maxKeys is 0.
func newThrottled(limit tokenbucket.Limit, maxKeys int) *throttled.GCRARateLimiterCtx {
	quota := throttled.RateQuota{MaxRate: throttled.PerDuration(limit.Refill, limit.Per), MaxBurst: limit.Burst - 1}
	limiter := tokenbucket.Must(throttled.NewGCRARateLimiterCtx(tokenbucket.Must(memstore.NewCtx(maxKeys)), quota))
	limiter.SetMaxCASAttemptsLimit(1 << 30) // the default returns errors under contention
	return limiter
}

func allowThrottled(limiter *throttled.GCRARateLimiterCtx, key string) bool {
	limited, _, err := limiter.RateLimitCtx(context.Background(), key, 1)
	return !limited && err == nil
}

var throttledGCRA = workload.NewKeyed("throttled", func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
	limiter := newThrottled(limit, 0)
	return func(key string) bool { return allowThrottled(limiter, key) }
})
