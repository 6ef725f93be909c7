package sharded

import (
	"fmt"
	"unsafe"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// chunkSize is how many keys are hashed and prefetched together. Their slots fit in the L1 cache.
const chunkSize = 64

// AllowBatch is Allow for each key in order, at one instant. It sets allowed[i] for keys[i],
// and returns how many are true. Keys may repeat, and may be new. It panics, before taking
// any token, if allowed is shorter than keys.
//
// With many clients it is several times faster than Allow, because it reads the clock once
// and overlaps the cache misses. The default clock is read again only to add a client or
// to confirm a denial.
func (l *Limiter[K]) AllowBatch(keys []K, allowed []bool) int {
	return allowBatch(l.clients, keys, allowed, func(key *K) bucketmap.Key {
		if s, ok := l.layout.AsString(unsafe.Pointer(key)); ok {
			return fingerprint.String(s)
		}
		return l.layout.Sum(unsafe.Pointer(key))
	})
}

// AllowBytes is l.Allow(string(key)), without the allocation of that conversion.
func AllowBytes(l *Limiter[string], key []byte) bool {
	return Bucket{l.clients, fingerprint.Bytes(key)}.Allow()
}

// AllowBatchBytes is [Limiter.AllowBatch] for string keys that are held as byte slices.
func AllowBatchBytes(l *Limiter[string], keys [][]byte, allowed []bool) int {
	return allowBatch(l.clients, keys, allowed, func(key *[]byte) bucketmap.Key { return fingerprint.Bytes(*key) })
}

func allowBatch[K any](clients *bucketmap.Map, keys []K, allowed []bool, hashKey func(*K) bucketmap.Key) (allowedCount int) {
	if len(allowed) < len(keys) {
		panic(fmt.Sprintf("sharded: AllowBatch: len(allowed) = %d is less than len(keys) = %d", len(allowed), len(keys)))
	}
	var buffer [chunkSize]bucketmap.Key
	now := clients.Clock().Now()
	for start := 0; start < len(keys); start += chunkSize {
		ids := buffer[:min(chunkSize, len(keys)-start)]
		for i := range ids {
			ids[i] = hashKey(&keys[start+i])
			clients.Prefetch(ids[i])
		}
		allowedCount += clients.AllowEach(ids, allowed[start:], now)
	}
	return allowedCount
}
