//go:build tokenbucket_hooks

package verify

import (
	"fmt"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/tokenbucket-go/tokenbucket"
)

// The model counts in whole seconds and whole tokens, so it needs no fractions.
// Every rate is a whole number of tokens a second.

type callKind int

const (
	take callKind = iota
	allow
	refund
	charge
	reset
	setLimit
	sweep
	allowBatch // allow, for this client and the next
)

// A call takes effect at one instant, with a clock reading from its own duration.
type call struct {
	kind             callKind
	client, n        int
	limit            tokenbucket.Limit
	isPerKey         bool // limit is the key's limit, which applies before the call
	earliest, latest int  // the clock when it began and when it returned
}

type result struct {
	allowed    bool
	remaining  int
	retryAfter time.Duration
}

// A bucket is one client's state: its balance at the time of the last change.
type bucket struct {
	limit         tokenbucket.Limit
	time, balance int
}

func (b bucket) at(now int) bucket {
	return bucket{b.limit, now, min(b.balance+(now-b.time)*b.limit.Refill, b.limit.Burst)}
}

func (b bucket) apply(c call) (bucket, result) {
	var a result
	if c.isPerKey {
		b.limit = c.limit
	}
	switch c.kind {
	case take, allow:
		if a.allowed = c.n == 0 || b.balance >= c.n; a.allowed {
			b.balance -= c.n
		}
		if c.kind == allow {
			break
		}
		if a.remaining = max(b.balance, 0); !a.allowed {
			a.retryAfter = time.Duration(c.n-b.balance) * time.Second / time.Duration(b.limit.Refill)
		}
	case refund:
		b.balance = min(b.balance+c.n, b.limit.Burst)
	case charge:
		b.balance -= c.n
	case reset:
		b.balance = b.limit.Burst
	case setLimit:
		if b.balance == b.limit.Burst || b.balance > c.limit.Burst {
			b.balance = c.limit.Burst
		}
		b.limit = c.limit
	}
	return b, a
}

// getNextStates returns every state that c can leave b in while returning actual.
func (b bucket) getNextStates(c call, actual result) (next []bucket) {
	for reading := c.earliest; reading <= c.latest; reading++ {
		// A reading older than the last change counts as that change's time.
		before := b.at(max(reading, b.time))
		after, expected := before.apply(c)
		// A CAS can succeed on a word that is newer than the call's reading. The outcome
		// is then still correct, and the Decision describes the call's own reading.
		if _, stale := b.at(reading).apply(c); reading < b.time && expected.allowed && stale == actual {
			expected = stale
		}
		// A full bucket is the same under every per-key rate, so a change of rate need not be stored.
		if after == before || c.isPerKey && min(before.balance, after.balance) == c.limit.Burst {
			after = b
		}
		if expected == actual {
			next = append(next, after)
		}
	}
	return next
}

// newModel returns the sequential model of one client, from a full bucket.
func newModel(limit tokenbucket.Limit) porcupine.Model {
	model := porcupine.NondeterministicModel{
		Init: func() []any { return []any{bucket{limit, 0, limit.Burst}} },
		Step: func(state, input, output any) (next []any) {
			for _, b := range state.(bucket).getNextStates(input.(call), output.(result)) {
				next = append(next, b)
			}
			return next
		},
		DescribeOperation: func(input, output any) string { return fmt.Sprintf("%+v: %+v", input, output) },
	}
	return model.ToModel()
}
