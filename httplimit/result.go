package httplimit

import (
	"context"

	"github.com/tokenbucket-go/tokenbucket"
)

// A Result is the middleware's decision on one request. Where several rules
// apply, it describes the tightest, or the one whose store failed.
type Result struct {
	tokenbucket.Decision        // zero if Err is set
	Name                 string // the limit's name
	Tier                 string // the client's tier, if the store is a tokenbucket.Resolver
	Key                  string // as passed to the store; it may contain client input
	Cost                 int
	Err                  error // the store's failure, if any
}

type resultKey struct{}

// resultContext is context.WithValue without a second allocation for the value.
type resultContext struct {
	context.Context
	result Result
}

func (c *resultContext) Value(key any) any {
	if key == (resultKey{}) {
		return &c.result
	}
	return c.Context.Value(key)
}

// FromContext returns the Result that the innermost middleware with
// [WithResultInContext] stored in a request's context, and whether there is one.
func FromContext(ctx context.Context) (Result, bool) {
	if result, ok := ctx.Value(resultKey{}).(*Result); ok {
		return *result, true
	}
	return Result{}, false
}

// A takeResult is a Decision that receives the results of a Take.
type takeResult tokenbucket.Decision

// set stores d and returns err. As arguments they stay in registers. An assignment
// would copy d with 16-byte loads, which stall behind its 8-byte stores.
//
//go:noinline
func (r *takeResult) set(d tokenbucket.Decision, err error) error {
	r.Allowed, r.Remaining, r.RetryAfter, r.ResetAfter = d.Allowed, d.Remaining, d.RetryAfter, d.ResetAfter
	r.Limit.Refill, r.Limit.Per, r.Limit.Burst = d.Limit.Refill, d.Limit.Per, d.Limit.Burst
	return err
}
