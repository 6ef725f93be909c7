package workload

import (
	"slices"
	"sync"
	"testing"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/mutexbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// OwnName names this module's main implementation in a workload. It is the prefix of
// the names of its other implementations, and of no peer's.
const OwnName = "tokenbucket"

// ownBuckets are this module's implementations of one shared limit.
var ownBuckets = []Bucket{
	{OwnName, func(_ *testing.B, limit tokenbucket.Limit) Loop {
		bucket := tokenbucket.Must(atomicbucket.New(limit))
		return func(callCount int) int { return CountAllowed(callCount, func() bool { return bucket.Allow() }) }
	}},
	{OwnName + "-striped", func(_ *testing.B, limit tokenbucket.Limit) Loop {
		striped := tokenbucket.Must(atomicbucket.NewStriped(limit))
		return func(callCount int) int { return CountAllowed(callCount, func() bool { return striped.Allow() }) }
	}},
	{OwnName + "-policy", func(_ *testing.B, limit tokenbucket.Limit) Loop {
		policy, state := tokenbucket.Must(atomicbucket.NewPolicy(limit)), new(atomicbucket.State)
		return func(callCount int) int { return CountAllowed(callCount, func() bool { return policy.Allow(state) }) }
	}},
	{OwnName + "-mutex", func(_ *testing.B, limit tokenbucket.Limit) Loop {
		bucket := tokenbucket.Must(mutexbucket.New(limit))
		return func(callCount int) int { return CountAllowed(callCount, func() bool { return bucket.Allow() }) }
	}},
}

// WithOwnBuckets returns this module's buckets followed by peers.
func WithOwnBuckets(peers ...Bucket) []Bucket { return slices.Concat(ownBuckets, peers) }

// NewSharded returns a limiter whose cap no workload reaches.
func NewSharded[K comparable](limit tokenbucket.Limit) *sharded.Limiter[K] {
	return tokenbucket.Must(sharded.New[K](limit, sharded.WithMaxClients(1<<24)))
}

// NewShardedAllow returns the Keyed for sharded.Limiter.Allow.
func NewShardedAllow[K comparable]() Keyed[K] {
	return NewKeyed(OwnName, func(_ *testing.B, limit tokenbucket.Limit) func(K) bool { return NewSharded[K](limit).Allow })
}

// BatchSize is the number of keys in one call of AllowBatch.
const BatchSize = 64

// NewShardedBatch returns the Keyed for sharded.Limiter.AllowBatch. Its time is per key.
func NewShardedBatch[K comparable]() Keyed[K] {
	return Keyed[K]{OwnName + "-batch", func(_ *testing.B, limit tokenbucket.Limit) KeyLoop[K] {
		limiter := NewSharded[K](limit)
		return func(keys []K) (allowed int) {
			var results [BatchSize]bool
			for batch := range slices.Chunk(keys, BatchSize) {
				allowed += limiter.AllowBatch(batch, results[:])
			}
			return allowed
		}
	}}
}

// mutexMap is one mutex around a map of mutex buckets.
var mutexMap = NewKeyed(OwnName+"-mutex", func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
	var mu sync.Mutex
	buckets := map[string]*mutexbucket.Bucket{}
	return func(key string) bool {
		mu.Lock()
		bucket := buckets[key]
		if bucket == nil {
			bucket = tokenbucket.Must(mutexbucket.New(limit))
			buckets[key] = bucket
		}
		mu.Unlock()
		return bucket.Allow()
	}
})

// RunBucketSuite compares this module's buckets and peers in a tight loop.
func RunBucketSuite(b *testing.B, peers ...Bucket) {
	for _, scenario := range []Scenario{Admit, Refill, DenySlow, DenyFast, DenyLargeBurst, MixedBucket} {
		TimeBuckets(b, WithOwnBuckets(peers...), scenario, GoroutineCounts...)
	}
}

// RunWorkSuite compares this module's limiters and peers with private work between calls.
func RunWorkSuite(b *testing.B, bucketPeers []Bucket, keyedPeers []Keyed[string]) {
	b.Run("bucket", func(b *testing.B) {
		TimeWithWork(b, WithOwnBuckets(bucketPeers...), Admit)
		TimeWithWork(b, WithOwnBuckets(bucketPeers...), Refill)
		TimeWithWork(b, WithOwnBuckets(bucketPeers...), DenyFast)
	})
	b.Run("hot-key", func(b *testing.B) {
		TimeWithWork(b, append(BindKey(NewShardedAllow[string](), mutexMap), BindKey(keyedPeers...)...), Admit)
	})
}

// RunClientSuite compares this module's limiters with string keys and peers.
func RunClientSuite(b *testing.B, peers ...Keyed[string]) {
	limiters := append([]Keyed[string]{NewShardedAllow[string](), NewShardedBatch[string](), mutexMap}, peers...)
	thousand, million := NewUniformKeys("1k", 1e3, FormatIPv4), NewUniformKeys("1M", 1e6, FormatIPv4)
	for _, keys := range []Keys[string]{
		NewUniformKeys("hot-key", 1, FormatIPv4), thousand, NewZipfKeys("zipf-1k", 1e3, FormatIPv4), million, NewZipfKeys("zipf-1M", 1e6, FormatIPv4),
	} {
		TimeKnownClients(b, limiters, keys, Admit, GoroutineCounts...)
	}
	for _, scenario := range []Scenario{Refill, Deny, MixedClients} {
		TimeKnownClients(b, limiters, thousand, scenario, GoroutineCounts...)
	}
	TimeKnownClients(b, limiters, million, Refill, 1, 2)
	TimeNewClients(b, limiters, million, 1, 2)
}
