package bucketmap

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// rebuildMinIdle is how long a bucket must have been full for an ordinary rebuild to evict
// it. Without it, a client that refills between calls would be evicted and inserted repeatedly.
const rebuildMinIdle = 250 * time.Millisecond

var clientBuffers = sync.Pool{New: func() any { return new([]client) }}

// rebuild replaces one locked table, or merges a locked pair of siblings.
// It evicts the buckets that have been full for minIdle.
func (m *Map) rebuild(minIdle time.Duration, old ...*table) {
	e, now := m.loadEpochAndTime()
	buffer := clientBuffers.Get().(*[]client)
	defer clientBuffers.Put(buffer)
	kept, liveCount := (*buffer)[:0], 0
	for _, t := range old {
		kept = t.sealClients(kept, e, max(now-int64(minIdle), e.scale.Origin()))
		liveCount += t.liveCount
		t.retired = true
	}
	*buffer = kept

	suffix, depth := old[0].suffix, old[0].depth-uint8(len(old)-1)
	groups := [][]client{kept}
	if len(kept) > m.shardSize {
		// Fingerprints that the bit does not separate stay together, or the directory would double without end.
		if low, high := partitionClients(kept, 1<<depth); len(low) > 0 && len(high) > 0 {
			groups = [][]client{low, high}
			depth++
		}
	}
	next := make([]*table, 0, 2)
	for i, group := range groups {
		t := &table{epoch: e, suffix: suffix | uint64(i)<<depth>>1, depth: depth, slots: newSlots(len(group), depth)}
		if m.keyScales != nil {
			t.keyScales = make([]*keyScale, len(t.slots))
		}
		t.evictionWatermark.Store(now)
		t.fillSlots(group)
		next = append(next, t)
	}
	moveQueues(old, next, now)
	hook.At(hook.Rebuilt)
	m.liveCount.Add(int64(len(kept) - liveCount)) // first, or the next holder of the lock would evict again
	m.publishTables(next...)
}

// sealClients seals every word of t, and appends the clients that were not full at
// the time asOf, with their words converted to the epoch e.
func (t *table) sealClients(kept []client, e *epoch, asOf int64) []client {
	instant := e.scale.At(asOf)
	for i := range t.slots {
		s := &t.slots[i]
		if s.hi <= tombstone {
			continue
		}
		// Add is cheaper than Or, and equivalent because a word is sealed only once.
		w := t.epoch.rescaleTo(atomic.AddUint64(&s.word, bucketstate.Sealed)&^bucketstate.Sealed, e)
		hook.At(hook.Sealed)
		if t.isFull(i, w, instant, asOf) {
			continue
		}
		kept = append(kept, client{key: Key{Hi: s.hi, Lo: s.lo}, word: w})
		if t.keyScales != nil {
			kept[len(kept)-1].scale = t.keyScales[i]
		}
	}
	return kept
}

// fillSlots stores clients in a table that is not yet shared.
func (t *table) fillSlots(clients []client) {
	t.liveCount, t.usedSlotCount = len(clients), len(clients)
	for i := range clients {
		c := &clients[i]
		index := t.findEmptySlot(t.getStartIndex(c.key))
		s := &t.slots[index]
		s.hi, s.lo, s.word = c.key.Hi, c.key.Lo, c.word
		if c.scale != nil {
			t.keyScales[index] = c.scale
		}
	}
}

// partitionClients reorders clients into those whose hash has bit clear and those with it set.
func partitionClients(clients []client, bit uint64) (low, high []client) {
	lowCount := 0
	for i, c := range clients {
		if c.key.Hi&bit == 0 {
			clients[lowCount], clients[i] = c, clients[lowCount]
			lowCount++
		}
	}
	return clients[:lowCount], clients[lowCount:]
}
