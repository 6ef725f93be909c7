// Package cpu has the processor-level helpers of the fast paths: feature detection,
// the current core's index, prefetching and backoff.
package cpu

import (
	"sync"
	"sync/atomic"
)

// CacheLinePad separates data that different cores write. It covers the pair of 64-byte
// lines that x86 prefetches together, and the 128-byte line of some arm64 cores.
const CacheLinePad = 128

// Pause spins for about two microseconds.
func Pause() {
	const spinCount = 5000
	for range spinCount {
	}
}

const maxIndexes = 4096

var (
	// indexes holds the values that indexPool hands out, so that the pool never allocates one.
	indexes   [maxIndexes]atomic.Uint32
	nextIndex atomic.Uint32
	indexPool sync.Pool
)

// getPoolIndex is the portable CoreIndex: a sync.Pool keeps one item for each P.
func getPoolIndex() uint32 {
	index, ok := indexPool.Get().(*atomic.Uint32)
	if !ok {
		next := nextIndex.Add(1) % maxIndexes
		index = &indexes[next]
		index.Store(next)
	}
	indexPool.Put(index)
	return index.Load()
}
