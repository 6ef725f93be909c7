package tokenbucket

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
)

// A Claim requests N tokens from the bucket of Key in Store.
type Claim struct {
	Store Store
	Key   string
	N     int
}

// TakeAll takes every claim or none, whatever their order. Claims on the same store and
// key add up. It returns the decision of the tightest claim, and its index: of those
// denied, the one with the longest wait; if none is, the one that could be repeated the
// fewest times. With an error, the index is that of the claim that failed, and only
// claims on that claim's server may have been charged. No claims at all is an error.
//
// Claims that share a backend, such as one Redis client, are decided in one step, also
// through [All], [Tiers] and [Fallback]. With several backends, every claim is checked
// before any is taken, so a denied call takes nothing. Only a call that loses a race for
// a last token takes tokens and then refunds them, which it does even if ctx has ended.
// Local stores are checked first: if one denies, no remote store is called, and the
// wait is the longest of the local ones.
//
// A Store that is not a [ClaimTaker] is a backend of its own, checked by a Take of 0.
func TakeAll(ctx context.Context, claims ...Claim) (decision Decision, tightest int, err error) {
	tightest, err = takeClaims(ctx, claims, nil, &decision, false)
	return decision, tightest, err
}

// TakeEach is [TakeAll] that sets decisions[i] for each claims[i]. The call is allowed if
// decisions[tightest] is. In a denied call, Allowed reports whether that claim had the
// tokens, and a claim that was not checked has the zero Decision. With an error every
// decision is zero. It is an error if decisions is shorter than claims.
func TakeEach(ctx context.Context, claims []Claim, decisions []Decision) (tightest int, err error) {
	if len(decisions) < len(claims) {
		return 0, fmt.Errorf("tokenbucket: TakeEach: len(decisions) = %d is less than len(claims) = %d", len(decisions), len(claims))
	}
	if tightest, err = takeClaims(ctx, claims, decisions, nil, false); err != nil {
		clear(decisions[:len(claims)])
	}
	return tightest, err
}

// checkClaim returns the decision that a Take would, and takes nothing.
func checkClaim(ctx context.Context, claim Claim) (d Decision, err error) {
	_, err = takeClaims(ctx, []Claim{claim}, nil, &d, true)
	return d, err
}

// takeClaims sets decisions or, if that is nil, *tightestDecision. It returns
// the index of the tightest claim or, with an error, of the one that failed.
func takeClaims(ctx context.Context, claims []Claim, decisions []Decision, tightestDecision *Decision, checkOnly bool) (index int, err error) {
	if len(claims) == 0 {
		return 0, errors.New("tokenbucket: claims is empty")
	}
	requestCount := 0
	for i := range claims {
		requestCount += countRequests(claims[i].Store)
	}
	if requestCount > maxRequests {
		return takeInBatch(ctx, claims, decisions, tightestDecision, checkOnly)
	}
	requests := makeRequests(requestCount)
	if requests == nil {
		buffer := bucketmap.GetRequestBuffer(requestCount)
		defer buffer.Release()
		requests = buffer.Requests
	}
	if index, err = convertClaims(ctx, requests, claims); err != nil {
		return index, err
	}
	if !areLocalAndDistinct(requests) {
		return takeInBatch(ctx, claims, decisions, tightestDecision, checkOnly)
	}
	return takeLocalClaims(ctx, requests, claims, decisions, tightestDecision, checkOnly)
}

// takeInBatch is takeClaims for any stores.
func takeInBatch(ctx context.Context, claims []Claim, decisions []Decision, tightestDecision *Decision, checkOnly bool) (index int, err error) {
	batch := batchPool.Get().(*claimBatch)
	if index, err = batch.decideClaims(ctx, claims, checkOnly); err == nil {
		index = batch.copyDecisions(decisions, tightestDecision)
	}
	batchPool.Put(batch)
	return index, err
}

// isComposite reports whether store is one that takeClaims expands into other stores.
func isComposite(store Store) bool {
	switch store.(type) {
	case *allStore, *Tiers, *Fallback:
		return true
	}
	return false
}

// isTighter reports whether a, for aCost tokens, is more restrictive than b, for bCost.
func isTighter(a *Decision, aCost int, b *Decision, bCost int) bool {
	if !a.Allowed || !b.Allowed {
		return !a.Allowed && (b.Allowed || a.RetryAfter > b.RetryAfter)
	}
	if aCost == 0 && bCost == 0 {
		aCost, bCost = 1, 1 // a peek reports the smallest balance
	}
	aRepeats, bRepeats := countRepeats(a.Remaining, aCost), countRepeats(b.Remaining, bCost)
	return aRepeats < bRepeats || aRepeats == bRepeats && a.ResetAfter > b.ResetAfter
}

// countRepeats returns how many more calls of cost tokens a balance of remaining allows.
func countRepeats(remaining, cost int) int {
	switch {
	case cost == 1:
		return remaining
	case cost <= 0 || remaining == math.MaxInt:
		return math.MaxInt
	}
	return remaining / cost
}
