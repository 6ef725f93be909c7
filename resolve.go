package tokenbucket

import (
	"context"
	"reflect"
	"sync/atomic"
)

// Resolve returns key's tier in store, or "" if it has none, and the store that serves key
// now. A Refund or Charge on that store reaches the buckets that its Take did, even if key
// has changed tier in between. Unless store is a [Resolver], it is store itself.
func Resolve(ctx context.Context, store Store, key string) (tier string, resolved Store, err error) {
	if tiers, ok := store.(*Tiers); ok {
		return tiers.Resolve(ctx, key)
	}
	resolver, ok := store.(Resolver)
	if !ok {
		return "", store, nil
	}
	tier, resolved, err = resolver.Resolve(ctx, key)
	if err == nil && embedsStore(store) {
		resolved = store
	}
	return tier, resolved, err
}

// resolveStore is Resolve for a caller that does not need the tier.
func resolveStore(ctx context.Context, store Store, key string) (resolved Store, err error) {
	resolver, ok := store.(Resolver)
	if !ok || embedsStore(store) {
		return store, nil
	}
	_, resolved, err = resolver.Resolve(ctx, key)
	return resolved, err
}

// needsResolve reports whether Resolve can return a tier, or anything other than store.
func needsResolve(store Store) bool {
	switch store := store.(type) {
	case *allStore:
		return store.resolvedStores != nil
	case *Fallback:
		return store.resolvedStores != nil
	}
	_, ok := store.(Resolver)
	return ok
}

// embedsStore reports whether store has its optional methods by embedding another store.
// Those methods would bypass a Take that store overrides.
func embedsStore(store Store) bool {
	taker, ok := store.(ClaimTaker)
	return ok && !taker.CanTakeWith(store)
}

// isSameStore is a == b, but false where that would panic.
func isSameStore(a, b Store) bool {
	return reflect.TypeOf(a) == reflect.TypeOf(b) && isComparable(a) && a == b
}

func isComparable(store Store) bool {
	value := reflect.ValueOf(store)
	return value.Kind() == reflect.Pointer || value.Comparable()
}

// A resolvedCache keeps the most recent stores that a Resolve method has built, so that it
// allocates only for a new combination of tiers. Entries fill from index 0.
type resolvedCache[S any] struct {
	entries     [32]atomic.Pointer[S]
	insertCount atomic.Uint32
}

// findStore returns the first entry that matches, or nil.
func (c *resolvedCache[S]) findStore(matches func(*S) bool) *S {
	for i := range c.entries {
		if store := c.entries[i].Load(); store == nil || matches(store) {
			return store
		}
	}
	return nil
}

// addStore replaces the oldest entry once the cache is full.
func (c *resolvedCache[S]) addStore(store *S) {
	c.entries[(c.insertCount.Add(1)-1)%uint32(len(c.entries))].Store(store)
}
