package bucketmap

import (
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

const (
	// sweepInterval is the shortest time between background sweeps, and how long a bucket
	// must have been full for one to evict it.
	sweepInterval = 30 * time.Second

	// minSweepClients is the fewest clients of a single table that are worth a background sweep.
	minSweepClients = 64

	// A background sweep rebuilds a table if it can drop one used slot in minSweepRatio.
	minSweepRatio = 16
)

// startSweep starts a background sweep if this is the first call to find e.fastUntil at due.
// Only calls start sweeps, so an idle map has no goroutine or timer.
func (m *Map) startSweep(e *epoch, due, now int64) {
	next := bucketstate.AddSaturating(now, sweepInterval)
	if due == ended || !e.fastUntil.CompareAndSwap(due, next) {
		return
	}
	m.nextSweepTime.Store(next)
	isSmall := m.liveCount.Load() < minSweepClients && len(*m.directory.Load()) == 1
	if !isSmall && m.sweepPending.CompareAndSwap(false, true) {
		go m.sweepInBackground()
	}
}

// sweepInBackground does not poll the clock, so a WithClock function runs only in users' calls.
func (m *Map) sweepInBackground() {
	m.maintenance.Lock()
	defer m.maintenance.Unlock()
	m.sweepPending.Store(false)
	m.sweepTables(sweepInterval)
}

// Sweep evicts every full bucket, and merges tables that have become small.
func (m *Map) Sweep() {
	m.maintenance.Lock()
	defer m.maintenance.Unlock()
	m.clock.Poll()
	m.sweepTables(0)
}

// sweepTables evicts buckets that have been full for minIdle. The caller holds m.maintenance.
func (m *Map) sweepTables(minIdle time.Duration) {
	for t := range m.lockEachTable() {
		if m.needsSweep(t, minIdle) {
			m.rebuild(minIdle, t)
		}
	}
	hook.At(hook.Swept)
	m.mergeTables(0, 0, minIdle)
	m.shrinkDirectory()
}

// needsSweep reports whether rebuilding the locked table t would release enough memory:
// any at all if minIdle is zero.
func (m *Map) needsSweep(t *table, minIdle time.Duration) bool {
	e, now := m.loadEpochAndTime()
	if t.epoch != e || !t.queues.isEmpty() {
		return true
	}
	threshold := 0
	if minIdle > 0 {
		threshold = t.usedSlotCount / minSweepRatio
	}
	asOf := max(now-int64(minIdle), e.scale.Origin())
	instant, droppable := e.scale.At(asOf), t.usedSlotCount-t.liveCount
	for i := 0; i < len(t.slots) && droppable <= threshold; i++ {
		if s := &t.slots[i]; s.hi > tombstone && t.isFull(i, atomic.LoadUint64(&s.word), instant, asOf) {
			droppable++
		}
	}
	return droppable > threshold
}

// mergeTables merges the small tables under a suffix, from the deepest up.
func (m *Map) mergeTables(suffix uint64, depth uint8, minIdle time.Duration) {
	if m.getTable(suffix).depth <= depth { // less, if this half of a split is not yet published
		return
	}
	sibling := suffix | 1<<depth
	m.mergeTables(suffix, depth+1, minIdle)
	m.mergeTables(sibling, depth+1, minIdle)
	low, high := m.lockTable(suffix), m.lockTable(sibling)
	defer low.mu.Unlock()
	defer high.mu.Unlock()
	if low.depth == depth+1 && high.depth == depth+1 && low.liveCount+high.liveCount <= m.shardSize/2 {
		m.rebuild(minIdle, low, high)
	}
}
