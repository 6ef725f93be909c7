package bucketmap

import (
	"math"
	"slices"
	"sort"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

const (
	// A scan at the cap must evict enough clients to amortize its cost. If fewer than one
	// bucket in minFullRatio is full, it displaces one in displacedRatio.
	minFullRatio   = 128
	displacedRatio = 16

	scanning = -1 // the fullAt of a table while it is being computed
)

// evictForInsert tries to bring the map under its cap for the new client key, and reports whether it did.
func (m *Map) evictForInsert(key Key) bool {
	// A refusal must be fast. Exceeding the cap is a last resort, so it is worth more scans.
	attempts := 8
	if m.denyWhenFull {
		attempts = 2
	}
	for hash := key.Hi; !m.evictFromTable(hash); hash = m.evictionCursor.Add(1) {
		if attempts--; attempts == 0 {
			return false
		}
	}
	return true
}

func (m *Map) evictFromTable(hash uint64) bool {
	t := m.lockTable(hash)
	defer t.mu.Unlock()
	e, now := m.loadEpochAndTime()
	switch {
	case m.liveCount.Load() < m.maxClients:
		return true
	case t.epoch != e:
		m.rebuild(0, t)
		return true
	case m.denyWhenFull && now < t.fullAt.Load(): // no bucket is full, so a flood costs no scans
		return false
	}
	candidates := t.selectEvictionCandidates(now, make([]candidate, 0, ShardSize/8), max(t.liveCount/displacedRatio, 1))
	full := candidates[sort.Search(len(candidates), func(i int) bool { return candidates[i].rank == fullRank }):]
	if m.denyWhenFull || len(full) > t.liveCount/minFullRatio {
		candidates = full
	}
	m.evictCandidates(t, candidates, now)
	return len(candidates) > 0
}

// evictCandidates removes clients from the locked table t. Their slots are tombstones until t is rebuilt.
func (m *Map) evictCandidates(t *table, candidates []candidate, now int64) {
	hook.At(hook.EvictionSelected)
	t.evictionWatermark.Store(now)
	for _, c := range candidates {
		s := &t.slots[c.index]
		q := t.queues.findQueue(Key{Hi: s.hi, Lo: s.lo})
		if q != nil && !q.tryClose() {
			continue // a waiter has arrived since the scan
		}
		if !atomic.CompareAndSwapUint64(&s.word, c.word, bucketstate.Sealed) {
			if q != nil {
				q.reopen()
			}
			continue // it may no longer be among the fullest
		}
		if c.rank != fullRank {
			m.displacedCount.Add(1)
		}
		if q != nil {
			t.queues.deleteQueue(q)
		}
		atomic.StoreUint64(&s.hi, tombstone)
		t.liveCount--
		m.liveCount.Add(-1)
	}
}

// A candidate is a client that could be evicted, as it was during the scan.
type candidate struct {
	word  bucketstate.Word
	rank  int64 // fullRank for a full bucket, and lower the more it lacks
	index int   // not a pointer, so that moving candidates needs no write barrier
}

const fullRank = 0

// selectEvictionCandidates appends up to maxCount clients of the locked table t, the fullest
// last, and skips those with waiters. It records in fullAt when the last of them will be full.
func (t *table) selectEvictionCandidates(now int64, selected []candidate, maxCount int) []candidate {
	t.fullAt.Store(scanning)
	instant := t.epoch.scale.At(now)
	burst := instant.Read(t.epoch.scale.FullWord()).Units()
	threshold := int64(math.MinInt64) // the rank that a client must exceed
	for i := range t.slots {
		s := &t.slots[i]
		w := atomic.LoadUint64(&s.word)
		rank := instant.Read(w).Units() - burst
		if t.keyScales != nil && s.hi > tombstone {
			rank = -int64(t.keyScales[i].timeUntilFull(w, now)) // units differ between limits
		}
		if s.hi <= tombstone {
			rank = math.MinInt64 // a conditional move, with no branch to mispredict
		}
		if rank <= threshold || t.queues.findQueue(Key{Hi: s.hi, Lo: s.lo}).isInUse() {
			continue
		}
		position := 0
		for position < len(selected) && selected[position].rank < rank {
			position++
		}
		if c := (candidate{w, rank, i}); len(selected) < maxCount {
			selected = slices.Insert(selected, position, c)
		} else {
			selected[copy(selected, selected[1:position])] = c
		}
		if len(selected) == maxCount {
			threshold = selected[0].rank
		}
	}
	if len(selected) > 0 {
		fullest := selected[len(selected)-1]
		wait := time.Duration(-fullest.rank)
		if t.keyScales == nil {
			wait = instant.Read(fullest.word).TimeUntilFull()
		}
		t.fullAt.CompareAndSwap(scanning, bucketstate.AddSaturating(now, wait)) // fails if a refund came meanwhile
	}
	return selected
}

// invalidateFullAt follows any change that could make a bucket of t full sooner.
func (t *table) invalidateFullAt() {
	if t.fullAt.Load() != 0 {
		t.fullAt.Store(0)
	}
}

// timeUntilCapacity estimates how long after now t has a full bucket to evict.
// fillTime is how long the new client's own bucket takes to fill.
func (t *table) timeUntilCapacity(now int64, fillTime time.Duration) time.Duration {
	wait := fillTime
	if fullAt := t.fullAt.Load(); fullAt > 0 && fullAt < math.MaxInt64 {
		wait = min(wait, time.Duration(fullAt-now))
	}
	return max(wait, time.Nanosecond)
}
