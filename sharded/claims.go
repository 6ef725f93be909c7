package sharded

import (
	"context"
	"fmt"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// claimTaker implements [tokenbucket.ClaimTaker] for both kinds of store.
type claimTaker struct{ backend }

type backend = bucketmap.Backend // an unexported name for the embedded field

// CanTakeWith reports whether other is a [Store] or a [PerKeyStore].
func (*claimTaker) CanTakeWith(other tokenbucket.Store) bool {
	return bucketmap.FindBackend(other) != nil
}

// IsRemote returns false.
func (*claimTaker) IsRemote() bool { return false }

// TakeClaims implements [tokenbucket.ClaimTaker]. It checks the claims before it takes any,
// so tokens are taken and refunded only if another call wins a race for the last ones.
func (*claimTaker) TakeClaims(ctx context.Context, claims []tokenbucket.Claim, decisions []tokenbucket.Decision, checkOnly bool) (failedIndex int, err error) {
	buffer := bucketmap.GetRequestBuffer(len(claims))
	defer buffer.Release()
	requests := buffer.Requests
	for i := range claims {
		r, claim := &requests[i], &claims[i]
		r.Backend, r.KeyText, r.Key, r.N = bucketmap.FindBackend(claim.Store), claim.Key, fingerprint.String(claim.Key), claim.N
		if r.Backend == nil {
			return i, fmt.Errorf("sharded: TakeClaims: claims[%d].Store is a %T, not a store of this package", i, claim.Store)
		}
	}
	if failedIndex, err := bucketmap.TakeRequests(ctx, requests, checkOnly); err != nil {
		return failedIndex, err
	}
	for i := range requests {
		r := &requests[i]
		setDecision(&decisions[i], r.State, r.Outcome, r.N, r.Clock())
	}
	return 0, nil
}
