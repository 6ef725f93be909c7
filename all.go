package tokenbucket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// All returns a store that applies several limits to the same key and cost, such
// as 10 a second and 1,000 a day. It panics if a store is nil.
//
// Its Take is [TakeAll]. Refund, Charge, Reset, Sweep and Pause go to every store; Pause
// skips those that cannot pause, unless none can. It is also a [Resolver], whose tier is
// the first that one of the stores names, a [ClaimTaker] and a [Partitioner].
func All(first Store, others ...Store) Store {
	var stores []Store
	for i, store := range slices.Concat([]Store{first}, others) {
		switch store := store.(type) {
		case nil:
			panic(fmt.Sprintf("tokenbucket: All: the store at index %d is nil", i))
		case *allStore:
			stores = append(stores, store.stores...)
		default:
			stores = append(stores, store)
		}
	}
	all := newAllStore(stores)
	for i, store := range stores {
		if needsResolve(store) {
			all.resolverIndexes = append(all.resolverIndexes, i)
		}
	}
	if len(all.resolverIndexes) > 0 {
		all.resolvedStores = new(resolvedCache[allStore])
	}
	return all
}

type allStore struct {
	stores []Store
	// backends has the Backend of each store, or nil for a Tiers. It is nil if there are
	// other stores, or more than maxRequests.
	backends     []*bucketmap.Backend
	mayNeedBatch bool // a backend is nil or repeated
	// Both are nil unless one of stores needs resolving.
	resolverIndexes []int
	resolvedStores  *resolvedCache[allStore]
}

func newAllStore(stores []Store) *allStore {
	all := &allStore{stores: stores}
	for _, store := range stores {
		backend := bucketmap.FindBackend(store)
		if _, isTiers := store.(*Tiers); backend == nil && !isTiers || len(stores) > maxRequests {
			return &allStore{stores: stores}
		}
		all.mayNeedBatch = all.mayNeedBatch || backend == nil || slices.Contains(all.backends, backend)
		all.backends = append(all.backends, backend)
	}
	return all
}

func (a *allStore) Take(ctx context.Context, key string, n int) (d Decision, err error) {
	if a.backends != nil {
		requests := makeRequests(len(a.backends))
		if requests == nil {
			buffer := bucketmap.GetRequestBuffer(len(a.backends))
			defer buffer.Release()
			requests = buffer.Requests
		}
		if err := a.setRequests(ctx, requests, key, fingerprint.String(key), n); err != nil {
			return d, err
		}
		if !a.mayNeedBatch || areLocalAndDistinct(requests) {
			if _, err = bucketmap.TakeRequests(ctx, requests, false); err == nil {
				describeTightest(requests, &d)
			}
			return d, err
		}
	}
	_, err = takeInBatch(ctx, []Claim{{a, key, n}}, nil, &d, false)
	return d, err
}

// setRequests sets a request for each of a.backends. id is the fingerprint of key.
func (a *allStore) setRequests(ctx context.Context, requests []bucketmap.Request, key string, id bucketmap.Key, n int) (err error) {
	for i, backend := range a.backends {
		if backend == nil {
			if backend, err = a.stores[i].(*Tiers).findBackend(ctx, key); err != nil {
				return err
			}
		}
		r := &requests[i]
		r.Backend, r.KeyText, r.Key, r.N = backend, key, id, n
	}
	return nil
}

func (a *allStore) Refund(ctx context.Context, key string, n int) error {
	return a.callEach(func(store Store) error { return store.Refund(ctx, key, n) })
}

func (a *allStore) Charge(ctx context.Context, key string, n int) error {
	return a.callEach(func(store Store) error { return store.Charge(ctx, key, n) })
}

func (a *allStore) Reset(ctx context.Context, key string) error {
	return a.callEach(func(store Store) error { return resetKey(ctx, store, key) })
}

// Pause needs only one store that can pause, since one denial denies the call.
func (a *allStore) Pause(ctx context.Context, key string, duration time.Duration) error {
	var unsupported []error
	err := a.callEach(func(store Store) error {
		err := Pause(ctx, store, key, duration)
		if errors.Is(err, errors.ErrUnsupported) {
			unsupported = append(unsupported, err)
			return nil
		}
		return err
	})
	if len(unsupported) == len(a.stores) {
		return errors.Join(unsupported...)
	}
	return err
}

// callEach makes call on every store, even after an error, and joins the errors.
func (a *allStore) callEach(call func(Store) error) (err error) {
	for _, store := range a.stores {
		err = errors.Join(err, call(store))
	}
	return err
}

func (a *allStore) Sweep() {
	for _, store := range a.stores {
		sweepStore(store)
	}
}

func (a *allStore) Resolve(ctx context.Context, key string) (tier string, _ Store, _ error) {
	if a.resolvedStores == nil {
		return "", a, nil
	}
	stores := append(make([]Store, 0, maxInlineClaims), a.stores...)
	for _, i := range a.resolverIndexes {
		storeTier, store, err := Resolve(ctx, stores[i], key)
		if err != nil {
			return "", nil, err
		}
		tier, stores[i] = cmp.Or(tier, storeTier), store
	}
	resolved := a.resolvedStores.findStore(func(cached *allStore) bool {
		return !slices.ContainsFunc(a.resolverIndexes, func(i int) bool { return !isSameStore(cached.stores[i], stores[i]) })
	})
	if resolved == nil {
		resolved = newAllStore(append([]Store(nil), stores...))
		a.resolvedStores.addStore(resolved)
	}
	return tier, resolved, nil
}

// Partition names every server that holds one of key's buckets, since a call needs them all.
func (a *allStore) Partition(key string) string {
	names := make([]string, 0, maxInlineClaims)
	for _, store := range a.stores {
		if name := getPartition(store, key); name != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ",")
}

func (a *allStore) CanTakeWith(other Store) bool { return isComposite(other) }

func (a *allStore) IsRemote() bool { return slices.ContainsFunc(a.stores, isRemote) }

func (a *allStore) TakeClaims(ctx context.Context, claims []Claim, decisions []Decision, checkOnly bool) (int, error) {
	return takeClaims(ctx, claims, decisions, nil, checkOnly)
}
