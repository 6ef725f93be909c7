// Package debt defines how far below zero a balance may go.
package debt

import (
	"math/bits"
	"time"
)

const (
	// longest is the most refill that can be owed. With a Burst and an epoch's
	// earnings beside it, it is what 63 bits hold at one nanosecond's precision.
	longest = 18 * 365 * 24 * time.Hour

	mostTokens    = 1 << 60
	withoutRefill = 1 << 32
)

// Horizon returns the most tokens that a bucket with a valid, finite limit can
// owe: 18 years of refill (2^32 tokens if it never refills), but at least one
// Burst and at most 2^60.
func Horizon(refill int, per time.Duration, burst int) int64 {
	if refill == 0 {
		return max(withoutRefill, int64(burst))
	}
	hi, lo := bits.Mul64(uint64(refill), uint64(longest))
	if hi >= uint64(per) {
		return mostTokens
	}
	tokens, _ := bits.Div64(hi, lo, uint64(per))
	return max(int64(min(tokens, mostTokens)), int64(burst))
}
