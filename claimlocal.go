package tokenbucket

// This file decides claims that are all on distinct buckets of package sharded. It needs no
// claimBatch, because their maps are called directly.

import (
	"context"
	"math"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/decision"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// maxRequests bounds the quadratic search of areLocalAndDistinct.
const maxRequests = 64

// makeRequests returns count requests on the stack of the caller, into which it is inlined.
// It returns nil for a count above maxInlineClaims.
func makeRequests(count int) []bucketmap.Request {
	switch {
	case count <= 2:
		return make([]bucketmap.Request, count, 2) // less to clear
	case count <= maxInlineClaims:
		return make([]bucketmap.Request, count, maxInlineClaims)
	}
	return nil
}

// countRequests returns how many requests a claim on store becomes.
func countRequests(store Store) int {
	if all, ok := store.(*allStore); ok {
		return len(all.stores)
	}
	return 1
}

// findClaimOfRequest returns the index of the claim that the request at requestIndex came from.
func findClaimOfRequest(claims []Claim, requestIndex int) (claimIndex int) {
	for end := countRequests(claims[0].Store); end <= requestIndex; end += countRequests(claims[claimIndex].Store) {
		claimIndex++
	}
	return claimIndex
}

// convertClaims sets the requests of each claim. If one is not on stores of package sharded,
// directly or through All or Tiers, it leaves a nil Backend.
func convertClaims(ctx context.Context, requests []bucketmap.Request, claims []Claim) (failedIndex int, err error) {
	next := 0
	for i := range claims { // first, since a claimBatch would repeat each lookup of a tier
		switch store := claims[i].Store.(type) {
		case *Tiers:
		case *allStore:
			if store.backends == nil {
				return 0, nil
			}
		default:
			if requests[next].Backend = bucketmap.FindBackend(store); requests[next].Backend == nil {
				return 0, nil
			}
		}
		next += countRequests(claims[i].Store)
	}

	var id bucketmap.Key
	for i := range claims {
		claim, r := &claims[i], &requests[0]
		if i == 0 || claim.Key != claims[i-1].Key {
			id = fingerprint.String(claim.Key)
		}
		r.KeyText, r.Key, r.N = claim.Key, id, claim.N
		switch store := claim.Store.(type) {
		case *Tiers:
			r.Backend, err = store.findBackend(ctx, claim.Key)
		case *allStore:
			err = store.setRequests(ctx, requests, claim.Key, id, claim.N)
		}
		if r.Backend == nil || err != nil {
			return i, err
		}
		requests = requests[countRequests(claim.Store):]
	}
	return 0, nil
}

// areLocalAndDistinct reports whether every request has a Backend, and a bucket of its own.
func areLocalAndDistinct(requests []bucketmap.Request) bool {
	for i := range requests {
		r := &requests[i]
		if r.Backend == nil {
			return false
		}
		for j := range i {
			if requests[j].Backend == r.Backend && requests[j].Key == r.Key {
				return false
			}
		}
	}
	return true
}

// takeLocalClaims is takeClaims, with the requests that convertClaims has set.
func takeLocalClaims(ctx context.Context, requests []bucketmap.Request, claims []Claim, decisions []Decision, tightestDecision *Decision, checkOnly bool) (index int, err error) {
	if failedIndex, err := bucketmap.TakeRequests(ctx, requests, checkOnly); err != nil {
		return findClaimOfRequest(claims, failedIndex), err
	}
	if decisions == nil {
		if index = describeTightest(requests, tightestDecision); len(requests) > len(claims) {
			index = findClaimOfRequest(claims, index)
		}
		return index, nil
	}
	for i := range claims {
		count := countRequests(claims[i].Store)
		if count == 1 {
			decisions[i].setRequest(&requests[0])
		} else {
			describeTightest(requests[:count], &decisions[i])
		}
		if requests = requests[count:]; i > 0 && isTighter(&decisions[i], claims[i].N, &decisions[index], claims[index].N) {
			index = i
		}
	}
	return index, nil
}

// describeTightest sets d for the tightest of the decided requests, and returns its index.
// It computes durations, which cost a division, only where the balances do not decide.
func describeTightest(requests []bucketmap.Request, d *Decision) (index int) {
	minRepeats := math.MaxInt
	for i := range requests {
		minRepeats = min(minRepeats, countRequestRepeats(&requests[i]))
	}
	for countRequestRepeats(&requests[index]) != minRepeats {
		index++
	}
	d.setRequest(&requests[index])
	for i := index + 1; i < len(requests); i++ {
		if r := &requests[i]; countRequestRepeats(r) == minRepeats {
			var other Decision
			if other.setRequest(r); isTighter(&other, r.N, d, requests[index].N) {
				copyDecision(d, &other)
				index = i
			}
		}
	}
	return index
}

// countRequestRepeats is countRepeats for a granted request, and -1 for a denied one.
func countRequestRepeats(r *bucketmap.Request) int {
	if r.Outcome != bucketstate.Granted {
		return -1
	}
	return countRepeats(r.State.Remaining(), r.N)
}

// setRequest sets d from the decided r.
func (d *Decision) setRequest(r *bucketmap.Request) {
	d.Allowed, d.Limit = r.Outcome == bucketstate.Granted, Limit(*r.State.Limit())
	d.Remaining, d.RetryAfter, d.ResetAfter = decision.Describe(r.State, r.Outcome, r.N, r.Clock())
}
