package redisbucket

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

const (
	// snapshotLifetime is how long another process's Refund or Reset can go unseen.
	snapshotLifetime = 100 * time.Millisecond
	// sweepInterval is the age at which an unused entry is evicted.
	sweepInterval = 2 * snapshotLifetime

	stripeCount = 32
)

// A denialCache holds the last known balance of each key that was recently denied, so
// that a flood does not reach the server. Its size is bounded by the number of keys
// that the server can answer for in two sweep intervals.
type denialCache struct {
	entries   sync.Map // fingerprint.Sum → *denialEntry
	stripes   [stripeCount]denialStripe
	nextSweep atomic.Int64
}

// A denialStripe orders the insertions and invalidations of the keys that hash to it.
type denialStripe struct {
	mu sync.Mutex
	// version counts invalidations. A reply that was in transit during one may be stale.
	version atomic.Uint64
}

type denialEntry struct {
	snapshot atomic.Pointer[snapshot]

	mu            sync.Mutex
	pendingTokens int64         // requested by the calls in flight
	answered      chan struct{} // closed when one of them ends; nil if no caller waits
}

// A snapshot is a bucket's balance at some time between sentAt and receivedAt.
type snapshot struct {
	limit              *scriptLimit
	balance            balance
	sentAt, receivedAt int64
}

// getMaxTokens returns an upper bound on the whole tokens at the given time, or at the
// time of the snapshot if that is later. Only a refund or a change of limit exceeds it.
func (s *snapshot) getMaxTokens(at int64) int64 {
	// The server's clock has a resolution of 1 µs, so it can be that far ahead.
	return s.limit.burst - s.limit.advanceBalance(s.balance, time.Duration(at-s.sentAt)+time.Microsecond).spent
}

// getMinBalance returns a lower bound on the balance at the given time, if no other call debits it.
func (s *snapshot) getMinBalance(at int64) balance {
	return s.limit.advanceBalance(s.balance, time.Duration(at-s.receivedAt))
}

func (s *snapshot) isFresh(at int64) bool { return time.Duration(at-s.sentAt) < snapshotLifetime }

func (c *denialCache) getStripe(key fingerprint.Sum) *denialStripe {
	return &c.stripes[key.Hi%stripeCount]
}

// getEntry returns key's entry and its snapshot, or nils if it has none under limit.
func (c *denialCache) getEntry(key fingerprint.Sum, limit *scriptLimit) (*denialEntry, *snapshot) {
	value, ok := c.entries.Load(key)
	if !ok {
		return nil, nil
	}
	entry := value.(*denialEntry)
	if s := entry.snapshot.Load(); s.limit.limit == limit.limit {
		return entry, s
	}
	c.invalidateEntry(key)
	return nil, nil
}

// putEntry records s, unless key's stripe has been invalidated since it had version.
func (c *denialCache) putEntry(key fingerprint.Sum, version uint64, s *snapshot) {
	if next := c.nextSweep.Load(); s.receivedAt >= next && c.nextSweep.CompareAndSwap(next, s.receivedAt+int64(sweepInterval)) {
		c.evictEntries(s.receivedAt - int64(sweepInterval))
	}
	stripe := c.getStripe(key)
	stripe.mu.Lock()
	defer stripe.mu.Unlock()
	if stripe.version.Load() != version {
		return
	}
	entry := new(denialEntry)
	entry.snapshot.Store(s)
	if existing, exists := c.entries.LoadOrStore(key, entry); exists {
		existing.(*denialEntry).updateSnapshot(s)
	}
}

// invalidateEntry drops key's entry, after a call that may have changed its bucket.
func (c *denialCache) invalidateEntry(key fingerprint.Sum) {
	stripe := c.getStripe(key)
	stripe.mu.Lock()
	defer stripe.mu.Unlock()
	stripe.version.Add(1)
	c.entries.Delete(key)
}

func (c *denialCache) evictEntries(receivedBefore int64) {
	for key, entry := range c.entries.Range {
		if entry.(*denialEntry).snapshot.Load().receivedAt < receivedBefore {
			c.entries.CompareAndDelete(key, entry)
		}
	}
}

// updateSnapshot keeps s, unless the entry has one from a later request.
func (e *denialEntry) updateSnapshot(s *snapshot) {
	for {
		old := e.snapshot.Load()
		if old.sentAt > s.sentAt || e.snapshot.CompareAndSwap(old, s) {
			return
		}
	}
}

// startCall registers a call for n tokens if none is in flight, or if maxTokens covers it
// and those in flight. It then returns the tokens of all of them. Otherwise it returns a
// channel that is closed when the caller should read the snapshot again.
func (e *denialEntry) startCall(observed *snapshot, maxTokens, n int64) (pendingTokens int64, answered <-chan struct{}) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.snapshot.Load() != observed {
		return 0, closedChannel
	}
	if e.pendingTokens == 0 || e.pendingTokens+n <= maxTokens {
		e.pendingTokens += n
		return e.pendingTokens, nil
	}
	if e.answered == nil {
		e.answered = make(chan struct{})
	}
	return 0, e.answered
}

// finishCall ends a call that startCall registered, and wakes the callers that wait for it.
func (e *denialEntry) finishCall(n int64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pendingTokens -= n
	if e.answered != nil {
		close(e.answered)
		e.answered = nil
	}
}

var closedChannel = func() <-chan struct{} {
	channel := make(chan struct{})
	close(channel)
	return channel
}()
