package httplimit

import (
	"hash/maphash"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

const (
	maxHoldCount       = 1 << 18
	evictionSampleSize = 16
)

// A holdTable records until when each key is held. Its zero value is empty. It stores
// a seeded hash of the key, so an entry has a fixed size and retains no URL; a collision
// can only hold a key needlessly.
type holdTable struct {
	hasEntries atomic.Bool // read without mu

	mu         sync.Mutex
	seed       maphash.Seed
	epoch      time.Time
	expiries   map[uint64]time.Duration // since epoch
	lastExpiry time.Duration
	sweepSize  int // the size at which expired entries are next removed
}

// getRemaining returns how much longer key is held: zero or less if it is not.
func (h *holdTable) getRemaining(key string) time.Duration {
	if !h.hasEntries.Load() {
		return 0
	}
	return h.getRemainingSlow(key)
}

func (h *holdTable) getRemainingSlow(key string) time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Since(h.epoch)
	if now >= h.lastExpiry {
		h.expiries = nil
		h.hasEntries.Store(false)
		return 0
	}
	return h.expiries[maphash.String(h.seed, key)] - now
}

// extendHold holds key for duration, unless it is already held for longer.
func (h *holdTable) extendHold(key string, duration time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.expiries == nil {
		h.seed, h.epoch, h.expiries = maphash.MakeSeed(), time.Now(), map[uint64]time.Duration{}
		h.lastExpiry, h.sweepSize = 0, 0
		h.hasEntries.Store(true)
	}
	hash, now := maphash.String(h.seed, key), time.Since(h.epoch)
	previous, exists := h.expiries[hash]
	if !exists {
		h.evictForInsert(now)
	}
	expiry := max(previous, now+min(duration, tokenbucket.Never-now))
	h.expiries[hash], h.lastExpiry = expiry, max(h.lastExpiry, expiry)
}

// evictForInsert removes expired entries each time the table has doubled, and at
// maxHoldCount the entry of a random sample that expires first.
func (h *holdTable) evictForInsert(now time.Duration) {
	if len(h.expiries) >= h.sweepSize {
		maps.DeleteFunc(h.expiries, func(_ uint64, expiry time.Duration) bool { return expiry <= now })
		h.sweepSize = 2 * len(h.expiries)
	}
	if len(h.expiries) < maxHoldCount {
		return
	}
	victim, earliest, sampled := uint64(0), tokenbucket.Never, 0
	for hash, expiry := range h.expiries {
		if expiry <= earliest {
			victim, earliest = hash, expiry
		}
		if sampled++; sampled == evictionSampleSize {
			break
		}
	}
	delete(h.expiries, victim)
}
