package tokenbucket

import (
	"math"
	"time"
)

// Never is an infinite duration: the RetryAfter of a call that no wait would allow.
const Never time.Duration = math.MaxInt64

// A Decision is the result of one request for tokens.
type Decision struct {
	Allowed    bool
	Remaining  int           // whole tokens left after this call
	RetryAfter time.Duration // the shortest wait after which the call would succeed; 0 if allowed, Never if there is none
	ResetAfter time.Duration // until the bucket is full; Never if it does not refill
	Limit      Limit         // the limit that was applied
}

// copyDecision is *dst = *src for a src that was just written. A struct assignment uses
// 16-byte loads, which stall because they cannot be forwarded from 8-byte stores.
func copyDecision(dst, src *Decision) {
	dst.Allowed, dst.Remaining, dst.RetryAfter, dst.ResetAfter = src.Allowed, src.Remaining, src.RetryAfter, src.ResetAfter
	dst.Limit.Refill, dst.Limit.Per, dst.Limit.Burst = src.Limit.Refill, src.Limit.Per, src.Limit.Burst
}

// setResult stores the results of a Take in d, and returns err. As arguments they stay in
// registers, where an assignment would cause the stall that copyDecision avoids.
//
//go:noinline
func (d *Decision) setResult(result Decision, err error) error {
	copyDecision(d, &result)
	return err
}
