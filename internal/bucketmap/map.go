// Package bucketmap maps fingerprints to bucket words, with lock-free access to known clients.
//
//	directory              table (one shard)
//	+----+                 +-----------------+-----------------+-----
//	| 00 |---------------->| hi | lo | word  | hi | lo | word  | ...
//	| 01 |--+              +-----------------+-----------------+-----
//	| 10 |--|--> table       slots, probed linearly from the
//	| 11 |--+--> table       high bits of the fingerprint
//	+----+
//	  indexed by the low bits of the fingerprint
//
// A slot is never reused, so a CAS cannot reach another client. Almost every structural
// change is one operation, the rebuild: seal a table's words, and publish a new table of
// the clients to keep. That is how a table grows, splits, merges, evicts full buckets and
// moves to a new limit.
//
// The lock order is Map.maintenance, a client's queue, a table, Map.publishing.
package bucketmap

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
	"github.com/tokenbucket-go/tokenbucket/internal/cpu"
	"github.com/tokenbucket-go/tokenbucket/internal/decision"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// A Key is a client's fingerprint.
type Key = fingerprint.Sum

// A Map holds a bucket for each client that is not known to be full.
//
// Either all clients share the limit of the current epoch, or the map is per-key and each
// has its own. Methods with a limit parameter take nil for the former and the key's valid
// limit for the latter.
type Map struct {
	directory atomic.Pointer[directory]
	epoch     atomic.Pointer[epoch]
	clock     *clock.Clock
	keyScales *keyScaleCache // nil unless the map is per-key

	maxClients   int64
	maxWaiters   int
	denyWhenFull bool
	shardSize    int

	_ [64]byte // every call reads the fields above, and insertions write those below

	liveCount      atomic.Int64
	displacedCount atomic.Uint64
	refusedCount   atomic.Uint64
	evictionCursor atomic.Uint64 // selects another table to evict from
	nextSweepTime  atomic.Int64  // the fastUntil of a new epoch
	sweepPending   atomic.Bool   // a background sweep is started and does not yet hold maintenance

	maintenance sync.Mutex // one SetLimit or sweep at a time
	publishing  sync.Mutex // one writer of the directory at a time
}

// New returns an empty map whose clients share limit, which must be valid. A table with
// more than shardSize clients is split when it is rebuilt.
func New(limit bucketstate.Limit, cfg *config.Config, shardSize int) *Map {
	c, now := clock.Start(cfg.Now)
	m := &Map{
		clock:        c,
		maxClients:   int64(cfg.MaxClients),
		maxWaiters:   cfg.MaxWaiters,
		denyWhenFull: cfg.DenyWhenFull,
		shardSize:    shardSize,
	}
	first := new(epoch)
	first.scale.Init(limit, now, c.Lag())
	m.nextSweepTime.Store(bucketstate.AddSaturating(now, sweepInterval))
	first.fastUntil.Store(m.nextSweepTime.Load())
	m.epoch.Store(first)
	d := make(directory, 1)
	d[0].Store(&table{epoch: first, slots: make([]slot, groupSize)})
	m.directory.Store(&d)
	return m
}

// NewPerKey returns an empty map in which each client has its own limit.
func NewPerKey(cfg *config.Config, shardSize int) *Map {
	m := New(bucketstate.Unlimited(), cfg, shardSize)
	m.keyScales = &keyScaleCache{start: m.epoch.Load().scale.Origin(), maxLag: m.clock.Lag()}
	m.getTable(0).keyScales = make([]*keyScale, groupSize)
	return m
}

// Clock returns the map's clock.
func (m *Map) Clock() *clock.Clock { return m.clock }

// ReadClock is the now of a call that must read the clock itself.
const ReadClock = math.MinInt64

// Take decides a request for n of key's tokens, and returns the resulting state. now is
// ReadClock, or a reading of the map's clock taken during the caller's own call.
func (m *Map) Take(key Key, limit *bucketstate.Limit, n int, now int64) (bucketstate.State, bucketstate.Outcome) {
	return m.take(key, limit, n, now, nil)
}

// take is Take or, if update is not nil, a check: it has the same outcome, removes nothing,
// and may set update.
//
// It is the CAS loop of the fast path. An unknown client, a changed limit, an epoch that
// has ended or is due for a sweep, an n outside 1 to Burst, a sealed word, or a denial
// that a stale clock reading could explain goes to takeSlow.
func (m *Map) take(key Key, limit *bucketstate.Limit, n int, now int64, update *pendingUpdate) (bucketstate.State, bucketstate.Outcome) {
	t := m.getTable(key.Hi)
	index := t.getStartIndex(key)
	group := (*probeGroup)(t.slots[index : index+groupSize])
	group.loadFirstSlot()
	index += group.matchSlot(key)
	if !t.slots[index].holds(key) {
		var known bool
		if index, known = t.findSlot(key); !known {
			if now == ReadClock {
				m.clock.Poll()
			}
			return m.takeSlow(key, limit, n, update != nil)
		}
	}
	word := &t.slots[index].word
	old := atomic.LoadUint64(word)
	hook.At(hook.Loaded)
	if now == ReadClock {
		var ok bool
		if now, ok = m.clock.Estimate(clock.ReadAnchoredCounter()); !ok {
			now = m.clock.Resync()
		}
	}
	scale := &t.epoch.scale
	if limit != nil {
		own := t.keyScales[index]
		if scale = &own.Scale; *limit != own.Limit() || own.hasLargerBurst() && own.isFull(old, now) {
			return m.takeSlow(key, limit, n, update != nil)
		}
	}
	// fastUntil is loaded after the clock is read, so the epoch was still open at now.
	if now >= t.epoch.fastUntil.Load() || !scale.CanUseFastPath(now, n) {
		return m.takeSlow(key, limit, n, update != nil)
	}

	instant := scale.At(now)
	for attempt := 1; !bucketstate.IsSealed(old); attempt++ {
		next, outcome := instant.Decide(old, n)
		hook.At(hook.Decided)
		if outcome != bucketstate.Granted || update != nil {
			// After a failed CAS, now is too old for the RetryAfter of a denial.
			if outcome == bucketstate.Retry || attempt > 1 || atomic.LoadUint64(word) != old {
				break
			}
			if update != nil {
				update.word, update.old, update.next = word, old, next
			}
			return instant.Read(old), outcome
		}
		if atomic.CompareAndSwapUint64(word, old, next) {
			return instant.Read(next), outcome
		}
		hook.At(hook.LostCAS)
		if instant.ShouldBackOff(old, atomic.LoadUint64(word), n, attempt) {
			cpu.Pause()
		}
		old = atomic.LoadUint64(word)
	}
	return m.takeSlow(key, limit, n, update != nil)
}

// Prefetch starts to load key's slots into the cache and, in a per-key map, their scale pointers.
func (m *Map) Prefetch(key Key) {
	t := m.getTable(key.Hi)
	index := t.getStartIndex(key)
	if t.keyScales != nil {
		cpu.PrefetchPointer(&t.keyScales[index])
	}
	cpu.Prefetch(&t.slots[index].hi)
}

// AllowEach takes one token for each of keys at the time now, sets allowed, and returns
// how many were allowed.
func (m *Map) AllowEach(keys []Key, allowed []bool, now int64) (allowedCount int) {
	for i, key := range keys {
		_, outcome := m.Take(key, nil, 1, now)
		if allowed[i] = outcome == bucketstate.Granted; allowed[i] {
			allowedCount++
		}
	}
	return allowedCount
}

// Tokens returns key's balance.
func (m *Map) Tokens(key Key) float64 {
	return decision.GetTokens(m.pollAndApply(key, nil, bucketstate.Peek(), direct).State, m.clock)
}

// Stats returns how many clients are held, were displaced and were refused.
func (m *Map) Stats() (live int, displaced, refused uint64) {
	return int(m.liveCount.Load()), m.displacedCount.Load(), m.refusedCount.Load()
}
