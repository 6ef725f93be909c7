package bucketmap

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

// An account is one client's balance, as its queue sees it.
type account struct {
	m     *Map
	key   Key
	limit atomic.Pointer[bucketstate.Limit] // in a per-key map, the latest limit, to use if the client is unknown
}

func newQueue(m *Map, key Key, limit *bucketstate.Limit) *queue {
	q := &queue{account: account{m: m, key: key}}
	a := &q.account
	a.setLimit(limit)
	q.Init(waitqueue.WordAccount(func(op bucketstate.Operation) bucketstate.Result {
		a.m.clock.Poll() // with applySlow this is Map.pollAndApply, less one call and its frame
		return a.m.applySlow(a.key, a.limit.Load(), op, fromQueue)
	}), m.clock, m.maxWaiters)
	return q
}

// setLimit records limit, which is nil unless the map is per-key.
func (a *account) setLimit(limit *bucketstate.Limit) {
	if limit == nil {
		return
	}
	if latest := a.limit.Load(); latest == nil || *latest != *limit {
		a.limit.Store(new(*limit))
	}
}

// Wait blocks until it has taken n of key's tokens.
func (m *Map) Wait(ctx context.Context, key Key, limit *bucketstate.Limit, n int) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if _, outcome := m.Take(key, limit, n, ReadClock); outcome == bucketstate.Granted {
		return nil
	}
	q := m.acquireQueue(key, limit)
	defer m.releaseQueue(q, false)
	return q.Wait(ctx, n)
}

// Reserve takes n of key's tokens if they will be earned within maxWait, and sets the zero r.
func (m *Map) Reserve(r *waitqueue.Reservation, key Key, n int, maxWait time.Duration) bool {
	t := m.getTable(key.Hi)
	t.getProbeGroup(key).loadFirstSlot() // overlaps the cache misses of findQueue
	q := t.queues.findQueue(key)
	if maxWait <= 0 || q == nil || !q.IsBacklogged() || !q.tryAcquire() {
		if _, outcome := m.Take(key, nil, n, ReadClock); outcome == bucketstate.Granted {
			return true
		}
		if maxWait <= 0 {
			r.Refuse()
			return false
		}
		q = m.acquireQueue(key, nil)
	}
	ok := q.Reserve(r, n, maxWait)
	m.releaseQueue(q, ok && r.Delay() > 0)
	return ok
}

// Add refunds tokens to key, or charges them if negative.
func (m *Map) Add(key Key, limit *bucketstate.Limit, tokens int64) {
	if m.pollAndApply(key, limit, bucketstate.Add(tokens), unlessQueued).Outcome == bucketstate.Queued {
		m.useQueue(key, limit, func(q *queue) { q.Add(tokens) })
	}
}

// Reset fills key's bucket.
func (m *Map) Reset(key Key, limit *bucketstate.Limit) {
	if m.pollAndApply(key, limit, bucketstate.Fill(0), unlessQueued).Outcome == bucketstate.Queued {
		m.useQueue(key, limit, func(q *queue) {
			q.Reset(func(owed int64) { m.pollAndApply(key, q.account.limit.Load(), bucketstate.Fill(owed), fromQueue) })
		})
	}
}

// Pause lowers key's balance so that no token is due within duration.
// The outcome is Granted, Exhausted or MapFull.
func (m *Map) Pause(key Key, limit *bucketstate.Limit, duration time.Duration) (outcome bucketstate.Outcome) {
	if outcome = m.pollAndApply(key, limit, bucketstate.CapBalance(1, -duration), unlessQueued).Outcome; outcome == bucketstate.Queued {
		m.useQueue(key, limit, func(q *queue) { outcome = q.Pause(duration) })
	}
	return outcome
}

// useQueue calls f with key's queue, after it has applied any change of key's limit.
func (m *Map) useQueue(key Key, limit *bucketstate.Limit, f func(*queue)) {
	if limit != nil {
		m.pollAndApply(key, limit, bucketstate.Peek(), direct)
	}
	q := m.acquireQueue(key, limit)
	defer m.releaseQueue(q, false)
	f(q)
}

// hasQueue reports whether key has a queue in t, or may have one in the table that replaced t.
func (t *table) hasQueue(key Key) bool {
	if t.queues.isEmpty() {
		return false
	}
	if t.queues.findQueue(key) != nil {
		return true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.retired || t.queues.findQueue(key) != nil
}

// acquireQueue returns key's queue, and protects the client from displacement until releaseQueue.
func (m *Map) acquireQueue(key Key, limit *bucketstate.Limit) *queue {
	q := m.getTable(key.Hi).queues.findQueue(key)
	if !q.tryAcquire() {
		q = m.acquireQueueSlow(key, limit)
	}
	q.account.setLimit(limit)
	return q
}

// acquireQueueSlow creates the queue if there is none.
func (m *Map) acquireQueueSlow(key Key, limit *bucketstate.Limit) *queue {
	t := m.lockTable(key.Hi)
	defer t.mu.Unlock()
	q := t.queues.findQueue(key)
	if q.tryAcquire() {
		return q
	}
	q = newQueue(m, key, limit)
	q.userCount.Store(1)
	t.queues.insertQueue(q)
	return q
}

// releaseQueue deletes the queue if it has no user or pending reservation.
// hasReserved says that the caller has just made one, which saves the check.
func (m *Map) releaseQueue(q *queue, hasReserved bool) {
	hash := q.account.key.Hi
	if q.userCount.Add(-1) == 0 && !hasReserved {
		t := m.lockTable(hash)
		if q.tryClose() {
			if q.MayHaveReservations(m.clock.Reread(true)) {
				q.reopen()
			} else {
				t.queues.deleteQueue(q)
			}
		}
		t.mu.Unlock()
	}
	if m.denyWhenFull {
		m.getTable(hash).invalidateFullAt() // the last scan skipped this client
	}
}

// moveQueues moves the queues of the old tables that are still needed at the time now to the
// next tables. An evicted client's queue is dropped, so the cap bounds queues too.
func moveQueues(old, next []*table, now int64) {
	for _, source := range old {
		for q := range source.queues.iterateQueues() {
			t := next[0]
			if q.account.key.Hi&(1<<t.depth-1) != t.suffix {
				t = next[1]
			}
			if q.tryClose() {
				if _, known := t.findSlot(q.account.key); !known || !q.MayHaveReservations(now) {
					q.VoidReservations()
					q.next.Store(nil)
					continue
				}
				q.reopen()
			}
			t.queues.insertQueue(q)
		}
	}
}
