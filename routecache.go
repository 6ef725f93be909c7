package tokenbucket

import (
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

const (
	routesPerPage = 64
	backupBit     = 1
)

// A routeCache records, for a few thousand recent keys, which store of a Fallback admitted
// the last Take. It is direct-mapped, so a key may evict another. Pages are allocated on
// first use, so a tier with one customer stays small.
type routeCache struct {
	pages [64]atomic.Pointer[routePage]
}

// An entry of a routePage is a key's hash, with backupBit set if the backup admitted it.
type routePage [routesPerPage]atomic.Uint64

func (c *routeCache) storeRoute(key string, usedBackup bool) {
	entry, route := c.findEntry(key)
	if usedBackup {
		route |= backupBit
	}
	if entry.Load() != route { // a store would invalidate a hot key's cache line on every core
		entry.Store(route)
	}
}

func (c *routeCache) loadRoute(key string) (usedBackup, isKnown bool) {
	entry, hash := c.findEntry(key)
	route := entry.Load()
	return route&backupBit != 0, route&^backupBit == hash
}

func (c *routeCache) findEntry(key string) (entry *atomic.Uint64, hash uint64) {
	hash = fingerprint.String(key).Hi
	page := &c.pages[hash>>32%uint64(len(c.pages))]
	if page.Load() == nil {
		page.CompareAndSwap(nil, new(routePage))
	}
	return &page.Load()[hash>>1%routesPerPage], hash &^ backupBit
}
