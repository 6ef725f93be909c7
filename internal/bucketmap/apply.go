package bucketmap

import (
	"math"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// A route says how an operation relates to its client's wait queue.
type route uint8

const (
	// direct applies the operation.
	direct route = iota
	// unlessQueued has the outcome Queued for a client that has a queue, if it is in debt or the
	// operation is a CapBalance. A waiter creates the queue before it borrows, so checking after
	// the word is loaded cannot miss one.
	unlessQueued
	// fromQueue is for the queue itself. In a per-key map, a known client keeps its limit.
	fromQueue
)

func (m *Map) takeSlow(key Key, limit *bucketstate.Limit, n int, checkOnly bool) (bucketstate.State, bucketstate.Outcome) {
	op := bucketstate.Take(n)
	if checkOnly {
		op = bucketstate.Check(n)
	}
	result := m.applySlow(key, limit, op, direct)
	return result.State, result.Outcome
}

// pollAndApply applies op at the current time.
func (m *Map) pollAndApply(key Key, limit *bucketstate.Limit, op bucketstate.Operation, r route) bucketstate.Result {
	m.clock.Poll()
	return m.applySlow(key, limit, op, r)
}

// applySlow is the CAS loop for every operation; the caller has polled the clock.
// An unknown client has a full bucket, and inserting it takes the role of the CAS.
func (m *Map) applySlow(key Key, limit *bucketstate.Limit, op bucketstate.Operation, r route) bucketstate.Result {
	for mayLag, maxClients := m.clock.Lag() > 0 && !op.IsCapBalance(), m.maxClients; ; {
		t := m.getTable(key.Hi)
		index, known := t.findSlot(key)
		word, scale := &t.slots[index].word, &t.epoch.scale
		old := scale.FullWord()
		if known {
			old = atomic.LoadUint64(word)
		}
		hook.At(hook.Loaded)
		// An evicted bucket was full by the watermark. An earlier time would earn part of that again.
		now := max(m.clock.Reread(mayLag), t.evictionWatermark.Load(), scale.Origin())
		// An epoch that is still open after the clock is read ends no earlier than that reading.
		if bucketstate.IsSealed(old) || t.epoch.hasEnded() || !scale.Covers(now) {
			m.refreshTable(t)
			continue
		}
		if due := t.epoch.fastUntil.Load(); now >= due {
			m.startSweep(t.epoch, due, now)
		}

		c, limitChanged := client{key: key, word: old}, false
		if limit != nil {
			var previous *keyScale
			if known {
				previous = t.keyScales[index]
			}
			c.scale, c.word, now = m.keyScales.applyLimit(previous, old, *limit, now, r == fromQueue)
			if scale, limitChanged = &c.scale.Scale, known && c.scale != previous; limitChanged && mayLag {
				mayLag = false // the old rate must count up to the exact time
				continue
			}
		}

		next, result := scale.At(now).Apply(c.word, op, mayLag)
		isChanged := next != c.word
		c.word = next
		if r == unlessQueued && (result.State.IsInDebt() || op.IsCapBalance()) && t.hasQueue(key) {
			return bucketstate.Result{Outcome: bucketstate.Queued}
		}
		hook.At(hook.Decided)
		switch {
		case result.Outcome == bucketstate.Retry:
			mayLag = false
		case limitChanged:
			if q, ok := m.replaceClient(t, index, old, c); ok {
				if q != nil && r != fromQueue {
					q.NotifyLimitChange()
				}
				return result
			}
		case known:
			if c.word == old && atomic.LoadUint64(word) == old || c.word != old && atomic.CompareAndSwapUint64(word, old, c.word) {
				if bucketstate.IsHigher(next, old) {
					t.invalidateFullAt()
				}
				return result
			}
			hook.At(hook.LostCAS)
		case !isChanged && !m.isCheckAtCap(op, result):
			return result
		default:
			outcome := bucketstate.MapFull
			if isChanged {
				outcome = m.insertClient(t, c, now, maxClients)
			}
			switch {
			case outcome == bucketstate.Granted:
				return result
			case outcome == bucketstate.Retry || m.evictForInsert(key):
			case m.denyWhenFull:
				m.refusedCount.Add(1)
				delay := m.getTable(key.Hi).timeUntilCapacity(now, result.State.FillTime())
				return bucketstate.Result{State: result.State.WithCapacityDelay(delay), Outcome: bucketstate.MapFull}
			default:
				maxClients = math.MaxInt64 // every eviction candidate has waiters
			}
		}
	}
}

// isCheckAtCap reports whether op checks a take for an unknown client that the cap could refuse.
func (m *Map) isCheckAtCap(op bucketstate.Operation, result bucketstate.Result) bool {
	return m.denyWhenFull && op.IsNonzeroCheck() && result.Outcome == bucketstate.Granted &&
		*result.State.Limit() != bucketstate.Unlimited() && m.liveCount.Load() >= m.maxClients
}

// insertClient adds c, whose word was computed at the time now, to t. The outcome is
// MapFull if the map already holds maxClients, and Retry if the caller's view of t is stale.
func (m *Map) insertClient(t *table, c client, now, maxClients int64) bucketstate.Outcome {
	t.mu.Lock()
	defer t.mu.Unlock()
	index, known := t.findSlot(c.key)
	if known || t.retired || now < t.evictionWatermark.Load() {
		return bucketstate.Retry
	}
	for {
		liveCount := m.liveCount.Load()
		if liveCount >= maxClients {
			return bucketstate.MapFull
		}
		if t.exceedsLoadFactor() {
			m.rebuild(rebuildMinIdle, t)
			return bucketstate.Retry
		}
		if m.liveCount.CompareAndSwap(liveCount, liveCount+1) {
			break
		}
	}
	t.publishClient(index, c)
	t.liveCount++
	return bucketstate.Granted
}

// replaceClient moves a client from the slot at index to a new slot with another scale,
// if its word is still old. A slot's scale never changes, so a CAS prepared under one limit
// cannot succeed under another. It returns the client's queue, or nil if there is none.
func (m *Map) replaceClient(t *table, index int, old bucketstate.Word, c client) (q *queue, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.retired && t.exceedsLoadFactor() {
		m.rebuild(rebuildMinIdle, t)
	}
	s := &t.slots[index]
	if !atomic.CompareAndSwapUint64(&s.word, old, bucketstate.Sealed) { // every word of a retired table is sealed
		return nil, false
	}
	// The new slot is published first, so that a probe never misses the client.
	t.publishClient(t.findEmptySlot(index), c)
	atomic.StoreUint64(&s.hi, tombstone)
	return t.queues.findQueue(c.key), true
}
