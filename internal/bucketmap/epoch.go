package bucketmap

import (
	"math"
	"slices"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// An epoch is a period with one limit and one time origin. It ends for all clients
// at one instant, and each table moves to the current epoch at its next rebuild.
type epoch struct {
	nextLimit atomic.Pointer[bucketstate.Limit] // set once, which ends the epoch
	next      atomic.Pointer[epoch]

	// fastUntil is when calls must leave the fast path: the time of the next background
	// sweep, or ended. One comparison thus covers both.
	fastUntil atomic.Int64
	scale     bucketstate.Scale
}

// ended is the fastUntil of an epoch that has ended.
const ended = math.MinInt64

func (e *epoch) hasEnded() bool { return e.nextLimit.Load() != nil }

// rescaleTo converts a word of e to a word of the later epoch target.
func (e *epoch) rescaleTo(w bucketstate.Word, target *epoch) bucketstate.Word {
	for ; e != target; e = e.next.Load() {
		next := &e.next.Load().scale
		w = e.scale.Rescale(w, next.Origin(), 0, next)
	}
	return w
}

// loadEpochAndTime returns the exact time, and an epoch that was still open at that time.
func (m *Map) loadEpochAndTime() (*epoch, int64) {
	for {
		e := m.epoch.Load()
		if now := max(m.clock.Reread(false), e.scale.Origin()); !e.hasEnded() && e.scale.Covers(now) {
			return e, now
		}
		m.advanceEpoch(e, e.scale.Limit())
	}
}

// advanceEpoch ends e, and reports whether this call's limit became the next one.
// Every step is idempotent, so any caller that finds an ended epoch completes the change.
func (m *Map) advanceEpoch(e *epoch, limit bucketstate.Limit) bool {
	isLimitInstalled := e.nextLimit.CompareAndSwap(nil, &limit) // publishes the limit to any caller that completes the change
	hook.At(hook.Announced)
	e.fastUntil.Store(ended)

	// The clock is read after both stores, so no call uses e at a time after the new origin.
	next := new(epoch)
	next.scale.InitAfter(&e.scale, *e.nextLimit.Load(), m.clock.Reread(false), m.clock.Lag())
	next.fastUntil.Store(m.nextSweepTime.Load())
	hook.At(hook.EpochBuilt)
	e.next.CompareAndSwap(nil, next)
	m.epoch.CompareAndSwap(e, e.next.Load())
	return isLimitInstalled
}

// refreshTable is for a caller that found a sealed word or an old epoch in t. It returns
// once the goroutine that sealed the word has finished, and t is current or replaced.
func (m *Map) refreshTable(t *table) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e, _ := m.loadEpochAndTime(); !t.retired && t.epoch != e {
		m.rebuild(rebuildMinIdle, t)
	}
}

// Limit returns the current limit.
func (m *Map) Limit() bucketstate.Limit {
	for {
		e := m.epoch.Load()
		if !e.hasEnded() {
			return e.scale.Limit()
		}
		m.advanceEpoch(e, e.scale.Limit())
	}
}

// SetLimit changes every client's limit, at one instant, to the valid limit.
// It then rebuilds each table, so that ended epochs do not accumulate.
func (m *Map) SetLimit(limit bucketstate.Limit) {
	m.maintenance.Lock()
	defer m.maintenance.Unlock()
	if m.Limit() == limit {
		return
	}
	m.clock.Poll()
	for isLimitInstalled := false; !isLimitInstalled; {
		isLimitInstalled = m.advanceEpoch(m.epoch.Load(), limit)
	}
	var queues []*queue
	for t := range m.lockEachTable() {
		queues = slices.AppendSeq(queues, t.queues.iterateQueues())
		if t.epoch.hasEnded() {
			m.rebuild(rebuildMinIdle, t)
		}
	}
	for _, q := range queues {
		q.NotifyLimitChange()
	}
}
