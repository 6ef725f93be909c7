package tokenbucket

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"
)

// maxInlineClaims is how many buckets a new claimBatch holds before it allocates.
const maxInlineClaims = 8

// A claimBatch is the working memory of one call of takeInBatch, which has three steps:
//
//  1. expandClaim replaces each All, Tiers and Fallback by the stores below it: the leaves.
//  2. mergeLeaves adds up the leaves on one bucket, and groupLeaves groups the buckets by backend.
//  3. decideGroups checks the groups, and then takes from them.
//
// If the primary of a Fallback fails, the steps are repeated with its backup.
type claimBatch struct {
	leaves []leafClaim
	groups []claimGroup

	// One element for each bucket, contiguous for each group.
	buckets   []Claim
	decisions []Decision
	// The buckets from decidedCount on were not checked.
	decidedCount int

	fallbackCalls []fallbackCall // of this attempt
	failedCalls   []primaryCall  // of earlier attempts
	probeDeadline time.Time      // see probeIfDue

	inlineLeaves    [maxInlineClaims]leafClaim
	inlineGroups    [maxInlineClaims]claimGroup
	inlineClaims    [maxInlineClaims]Claim
	inlineDecisions [maxInlineClaims]Decision
}

// batchPool exists because slices passed to a ClaimTaker cannot live on the stack.
var batchPool = sync.Pool{New: func() any {
	b := new(claimBatch)
	b.leaves, b.groups, b.buckets, b.decisions = b.inlineLeaves[:0], b.inlineGroups[:0], b.inlineClaims[:0], b.inlineDecisions[:0]
	return b
}}

const noIndex = -1

// A leafClaim is a claim on a store that is not expanded further.
type leafClaim struct {
	Claim
	claimIndex  int // in the caller's claims
	callIndex   int // in fallbackCalls, of the innermost Fallback whose primary this is part of, or noIndex
	firstIndex  int // in leaves, of the first leaf on the same bucket, whose N is the sum of them all
	bucketIndex int // in buckets, or noIndex until grouped
}

// A claimGroup is buckets[start:end], which one call decides.
type claimGroup struct {
	taker      ClaimTaker // nil for a plain Store, which has one bucket
	start, end int
	isRemote   bool
	isTaken    bool
}

// A fallbackCall is the part of a batch that goes through one Fallback.
type fallbackCall struct {
	primaryCall
	n          int
	usesBackup bool
}

// decideClaims fills b.decisions. With an error it returns the index of the claim that failed.
func (b *claimBatch) decideClaims(ctx context.Context, claims []Claim, checkOnly bool) (failedIndex int, err error) {
	b.failedCalls, b.probeDeadline = b.failedCalls[:0], time.Time{}
	for {
		b.leaves, b.fallbackCalls = b.leaves[:0], b.fallbackCalls[:0]
		for i := range claims {
			if err := b.expandClaim(ctx, claims[i].Store, &claims[i], i, noIndex); err != nil {
				return i, err
			}
		}
		b.mergeLeaves()
		b.groupLeaves()

		isAllowed, failedBucket, err := b.decideGroups(ctx, checkOnly)
		if !isAllowed || checkOnly {
			if unrefundedBucket, refundErr := b.refundGroups(ctx); refundErr != nil {
				if err == nil {
					failedBucket = unrefundedBucket
				}
				return b.findClaimIndex(failedBucket), errors.Join(err, refundErr)
			}
		}
		if err == nil {
			b.recordSuccess(ctx, isAllowed && !checkOnly)
			return 0, nil
		}
		canRetry, isUnconfirmed := b.recordFailure(ctx, failedBucket, err)
		if !canRetry {
			return b.findClaimIndex(failedBucket), err
		}
		if isUnconfirmed && b.isDeniedOnRecheck(ctx) {
			return 0, nil
		}
	}
}

// expandClaim appends the leaves of claim that are at or below store.
func (b *claimBatch) expandClaim(ctx context.Context, store Store, claim *Claim, claimIndex, callIndex int) error {
	switch composite := store.(type) {
	case nil:
		return fmt.Errorf("tokenbucket: claims[%d].Store is nil", claimIndex)
	case *allStore:
		for _, store := range composite.stores {
			if err := b.expandClaim(ctx, store, claim, claimIndex, callIndex); err != nil {
				return err
			}
		}
		return nil
	case *Tiers:
		tier, err := composite.findTier(ctx, claim.Key)
		if err != nil {
			return err
		}
		return b.expandClaim(ctx, tier.store, claim, claimIndex, callIndex)
	case *Fallback:
		return b.expandFallback(ctx, composite, claim, claimIndex, callIndex)
	case Resolver:
		var err error
		if store, err = resolveStore(ctx, store, claim.Key); err != nil {
			return err
		}
		if isComposite(store) {
			return b.expandClaim(ctx, store, claim, claimIndex, callIndex)
		}
	}
	b.leaves = slices.Grow(b.leaves, 1)[:len(b.leaves)+1]
	leaf := &b.leaves[len(b.leaves)-1] // set by field, for the reason given at copyDecision
	leaf.Store, leaf.Key, leaf.N = store, claim.Key, claim.N
	leaf.claimIndex, leaf.callIndex, leaf.bucketIndex = claimIndex, callIndex, noIndex
	return nil
}

// expandFallback expands the primary of f, or the backup if the primary is down or has failed this batch.
func (b *claimBatch) expandFallback(ctx context.Context, f *Fallback, claim *Claim, claimIndex, callIndex int) error {
	call := fallbackCall{n: claim.N}
	if err := f.startPrimaryCall(ctx, claim.Key, &call.primaryCall, &b.probeDeadline); err != nil {
		return err
	}
	call.usesBackup = call.outageCause != nil || slices.ContainsFunc(b.failedCalls, func(failed primaryCall) bool {
		return failed.shared == call.shared && failed.key == call.key
	})
	b.fallbackCalls = append(b.fallbackCalls, call)
	if call.usesBackup {
		return b.expandClaim(ctx, f.backup, claim, claimIndex, callIndex)
	}
	return b.expandClaim(ctx, call.store, claim, claimIndex, len(b.fallbackCalls)-1)
}

// maxScannedLeaves bounds the quadratic search of mergeLeaves. More leaves allocate a map.
const maxScannedLeaves = 32

// mergeLeaves sets the firstIndex of each leaf, and adds its cost to that leaf.
func (b *claimBatch) mergeLeaves() {
	var indexByBucket map[Claim]int // N is zero in its keys
	if len(b.leaves) > maxScannedLeaves {
		indexByBucket = make(map[Claim]int, len(b.leaves))
	}
	for i := range b.leaves {
		leaf, first := &b.leaves[i], i
		if indexByBucket == nil {
			first = b.findFirstLeaf(i)
		} else if bucket := (Claim{Store: leaf.Store, Key: leaf.Key}); isComparable(leaf.Store) {
			if index, ok := indexByBucket[bucket]; ok {
				first = index
			}
			indexByBucket[bucket] = first
		}
		if leaf.firstIndex = first; first != i {
			b.leaves[first].N = addCosts(b.leaves[first].N, leaf.N)
		}
	}
}

// findFirstLeaf returns the index of the first leaf on the same bucket as the one at index.
func (b *claimBatch) findFirstLeaf(index int) int {
	leaf := &b.leaves[index]
	for i := range index {
		if isSameStore(b.leaves[i].Store, leaf.Store) && b.leaves[i].Key == leaf.Key {
			return i
		}
	}
	return index
}

// groupLeaves fills b.buckets and b.groups, with the remote groups last.
func (b *claimBatch) groupLeaves() {
	b.buckets, b.groups = b.buckets[:0], b.groups[:0]
	for _, includeRemote := range [...]bool{false, true} {
		for i := range b.leaves {
			if first := &b.leaves[i]; first.bucketIndex == noIndex && first.firstIndex == i {
				taker, _ := first.Store.(ClaimTaker)
				if isRemote := taker != nil && taker.IsRemote(); includeRemote || !isRemote {
					b.addGroup(i, taker, isRemote)
				}
			}
		}
	}
	for i := range b.leaves {
		b.leaves[i].bucketIndex = b.leaves[b.leaves[i].firstIndex].bucketIndex
	}
	b.decisions = slices.Grow(b.decisions[:0], len(b.buckets))[:len(b.buckets)]
}

// addGroup adds a group for the leaf at index, whose store is taker, and the later leaves on its backend.
func (b *claimBatch) addGroup(index int, taker ClaimTaker, isRemote bool) {
	start, end := len(b.buckets), len(b.leaves)
	if taker == nil || !taker.CanTakeWith(b.leaves[index].Store) {
		taker, end = nil, index+1
	}
	for i := index; i < end; i++ {
		if leaf := &b.leaves[i]; i == index || leaf.bucketIndex == noIndex && leaf.firstIndex == i && taker.CanTakeWith(leaf.Store) {
			leaf.bucketIndex = len(b.buckets)
			b.buckets = append(b.buckets, leaf.Claim)
		}
	}
	b.groups = append(b.groups, claimGroup{taker: taker, start: start, end: len(b.buckets), isRemote: isRemote})
}

// addCosts saturates, and keeps a negative cost negative so that it is still denied.
func addCosts(a, b int) int {
	if a < 0 || b < 0 {
		return min(a, b)
	}
	return a + min(b, math.MaxInt-a)
}

// decideGroups checks every group but the last, whose take is its own check, and then
// takes the others. Unless isAllowed, the caller must call refundGroups.
func (b *claimBatch) decideGroups(ctx context.Context, checkOnly bool) (isAllowed bool, failedBucket int, err error) {
	isAllowed = true
	for i := range b.groups {
		group := &b.groups[i]
		if !isAllowed && group.isRemote && !b.groups[i-1].isRemote {
			break
		}
		isLast := i == len(b.groups)-1
		hasTokens, failedBucket, err := b.decideGroup(ctx, group, checkOnly || !isAllowed || !isLast)
		if err != nil && isAllowed {
			return false, failedBucket, err
		} else if err != nil {
			break // the denial stands, and this check could only have lengthened its wait
		}
		isAllowed, b.decidedCount = isAllowed && hasTokens, group.end
	}
	for i := len(b.groups) - 2; i >= 0 && isAllowed && !checkOnly && err == nil; i-- {
		if !b.groups[i].isTaken {
			isAllowed, failedBucket, err = b.decideGroup(ctx, &b.groups[i], false)
		}
	}
	return isAllowed, failedBucket, err
}

// decideGroup sets the group's decisions and isTaken.
func (b *claimBatch) decideGroup(ctx context.Context, group *claimGroup, checkOnly bool) (hasTokens bool, failedBucket int, err error) {
	buckets, decisions := b.buckets[group.start:group.end], b.decisions[group.start:group.end]
	if group.taker != nil && (checkOnly || len(buckets) > 1) {
		if failedIndex, err := group.taker.TakeClaims(ctx, buckets, decisions, checkOnly); err != nil {
			return false, group.start + min(max(failedIndex, 0), len(buckets)-1), err
		}
		hasTokens = true
		for i := range decisions {
			hasTokens = hasTokens && decisions[i].Allowed
		}
		group.isTaken = hasTokens && !checkOnly
		return hasTokens, 0, nil
	}

	bucket, d := &buckets[0], &decisions[0]
	if checkOnly {
		*d, err = bucket.Store.Take(ctx, bucket.Key, 0)
		if err != nil || d.Allowed && bucket.N >= 0 && d.Remaining >= bucket.N {
			return err == nil, group.start, err
		}
		// Only a Take returns the exact wait. It succeeds if the bucket has refilled since.
	}
	*d, err = bucket.Store.Take(ctx, bucket.Key, bucket.N)
	group.isTaken = err == nil && d.Allowed
	return group.isTaken, group.start, err
}

// refundGroups refunds every group that was taken, even if ctx has ended.
func (b *claimBatch) refundGroups(ctx context.Context) (failedBucket int, err error) {
	for i := range b.groups {
		group := &b.groups[i]
		for j := group.start; j < group.end && group.isTaken; j++ {
			bucket := &b.buckets[j]
			if refundErr := bucket.Store.Refund(context.WithoutCancel(ctx), bucket.Key, bucket.N); refundErr != nil {
				failedBucket, err = j, errors.Join(err, fmt.Errorf("tokenbucket: refunding N = %d: %w", bucket.N, refundErr))
			}
		}
		group.isTaken = false
	}
	return failedBucket, err
}

// recordSuccess reports a batch that ended without an error to each of its Fallbacks.
func (b *claimBatch) recordSuccess(ctx context.Context, isTaken bool) {
	for i := range b.fallbackCalls {
		call := &b.fallbackCalls[i]
		didWrite := isTaken && call.n > 0
		if didWrite {
			call.shared.lastStoreByKey.storeRoute(call.key, call.usesBackup)
		}
		if !call.usesBackup {
			call.recordResult(ctx, didWrite, nil)
		}
	}
}

// recordFailure reports err to the Fallback of every leaf on the server that failed, so that
// the batch waits for that server once. It can be retried if each of them has a backup.
// isUnconfirmed reports a timeout that has not opened its breaker.
func (b *claimBatch) recordFailure(ctx context.Context, failedBucket int, err error) (canRetry, isUnconfirmed bool) {
	group := b.groups[slices.IndexFunc(b.groups, func(g claimGroup) bool { return failedBucket < g.end })]
	partition := getPartition(b.buckets[failedBucket].Store, b.buckets[failedBucket].Key)
	canRetry = true
	for i := range b.leaves {
		leaf := &b.leaves[i]
		isInGroup := group.start <= leaf.bucketIndex && leaf.bucketIndex < group.end
		if !isInGroup || leaf.bucketIndex != failedBucket && getPartition(leaf.Store, leaf.Key) != partition {
			continue
		}
		if leaf.callIndex == noIndex {
			canRetry = false
			continue
		}
		call := &b.fallbackCalls[leaf.callIndex].primaryCall
		canRetry = call.recordResult(ctx, false, err) && canRetry
		isUnconfirmed = isUnconfirmed || call.isUnconfirmedTimeout(err)
		b.failedCalls = append(b.failedCalls, *call)
	}
	return canRetry, isUnconfirmed
}

// isDeniedOnRecheck checks the same groups again, and reports whether they deny the call.
func (b *claimBatch) isDeniedOnRecheck(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, recheckTimeout)
	defer cancel()
	isAllowed, _, err := b.decideGroups(ctx, true)
	_, refundErr := b.refundGroups(ctx)
	return !isAllowed && err == nil && refundErr == nil
}

func (b *claimBatch) findClaimIndex(bucketIndex int) int {
	return b.leaves[slices.IndexFunc(b.leaves, func(leaf leafClaim) bool { return leaf.bucketIndex == bucketIndex })].claimIndex
}

// copyDecisions gives each claim the decision of its tightest leaf, and returns the index
// of the tightest claim. Either parameter may be nil.
func (b *claimBatch) copyDecisions(decisions []Decision, tightestDecision *Decision) (tightest int) {
	tightestBucket, claimBucket := noIndex, noIndex
	for i := range b.leaves {
		leaf := &b.leaves[i]
		if b.isTighterBucket(leaf.bucketIndex, claimBucket) {
			claimBucket = leaf.bucketIndex
		}
		if i+1 < len(b.leaves) && b.leaves[i+1].claimIndex == leaf.claimIndex {
			continue
		}
		if decisions != nil && claimBucket == noIndex {
			decisions[leaf.claimIndex] = Decision{}
		} else if decisions != nil {
			copyDecision(&decisions[leaf.claimIndex], &b.decisions[claimBucket])
		}
		if b.isTighterBucket(claimBucket, tightestBucket) {
			tightest, tightestBucket = leaf.claimIndex, claimBucket
		}
		claimBucket = noIndex
	}
	if tightestDecision != nil {
		copyDecision(tightestDecision, &b.decisions[tightestBucket])
	}
	return tightest
}

// isTighterBucket reports whether bucket i was decided, and is tighter than bucket j. Either may be noIndex.
func (b *claimBatch) isTighterBucket(i, j int) bool {
	return i != noIndex && i < b.decidedCount &&
		(j == noIndex || isTighter(&b.decisions[i], b.buckets[i].N, &b.decisions[j], b.buckets[j].N))
}
