package redisbucket

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/callerror"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// maxInlineClaims is how many claims can be denied from the cache without allocating.
const maxInlineClaims = 4

// getBaseStore returns nil unless store is of one of this package's types. A type
// that embeds one is not, since its own Take must be called.
func getBaseStore(store tokenbucket.Store) *baseStore {
	switch store := store.(type) {
	case *Store:
		return &store.baseStore
	case *PerKeyStore:
		return &store.baseStore
	}
	return nil
}

// CanTakeWith reports whether other is a [Store] or [PerKeyStore] on the same client.
func (s *baseStore) CanTakeWith(other tokenbucket.Store) bool {
	base := getBaseStore(other)
	return base != nil && base.transport == s.transport
}

// IsRemote returns true.
func (s *baseStore) IsRemote() bool { return true }

// TakeClaims implements [tokenbucket.ClaimTaker], for [tokenbucket.TakeAll]. On one server it
// is one atomic script run. On a cluster it checks every claim and then takes them, in two
// round trips. The shortest timeout of the claims' stores covers the whole call.
//
// Claims on one key in stores of the same name add up. If those stores have different
// limits, it returns an error.
func (s *baseStore) TakeClaims(ctx context.Context, claims []tokenbucket.Claim, decisions []tokenbucket.Decision, checkOnly bool) (failedIndex int, err error) {
	if len(claims) == 0 {
		return 0, nil
	}
	if err := ctx.Err(); err != nil {
		return 0, s.wrapError(err)
	}
	if len(claims) == 1 && !checkOnly && s.CanTakeWith(claims[0].Store) {
		decisions[0], err = getBaseStore(claims[0].Store).Take(ctx, claims[0].Key, claims[0].N)
		return 0, err
	}

	buckets := make([]bucketClaim, 0, maxInlineClaims)
	bucketIndexes := make([]int, 0, maxInlineClaims) // of each claim
	for i, claim := range claims {
		if !s.CanTakeWith(claim.Store) {
			return i, s.wrapError(callerror.Mark(fmt.Errorf("claims[%d].Store, a %T, is not on the same client", i, claim.Store)))
		}
		store := getBaseStore(claim.Store)
		limit, err := store.getLimit(ctx, claim.Key)
		if err != nil {
			return i, err
		}
		index := slices.IndexFunc(buckets, func(b bucketClaim) bool { return b.key == claim.Key && b.store.keys == store.keys })
		if index < 0 {
			index = len(buckets)
			buckets = append(buckets, bucketClaim{store: store, limit: limit, key: claim.Key, sum: fingerprint.String(claim.Key), n: claim.N})
		} else if b := &buckets[index]; b.limit.scriptParameters == limit.scriptParameters {
			b.n = addCosts(b.n, claim.N)
		} else {
			return i, store.wrapError(callerror.Mark(fmt.Errorf(
				"two stores with this name have different limits, %v and %v: give each its own name", b.limit.limit, limit.limit)))
		}
		bucketIndexes = append(bucketIndexes, index)
	}

	if index, err := decideClaims(ctx, buckets, checkOnly); err != nil {
		return slices.Index(bucketIndexes, index), buckets[index].store.wrapError(err)
	}
	for i, index := range bucketIndexes {
		decisions[i] = buckets[index].decision
	}
	return 0, nil
}

// addCosts returns a + b, saturated. A negative cost is denied, and so is a sum that includes one.
func addCosts(a, b int) int {
	if a < 0 || b < 0 {
		return -1
	}
	return a + min(b, math.MaxInt-a)
}
