package atomicbucket

import (
	"fmt"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
	"github.com/tokenbucket-go/tokenbucket/internal/decision"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// A State is an 8-byte token bucket, to embed by value in a connection or session struct.
// Its zero value is full. Use a State with one [Policy] only, and do not copy it after first use.
type State struct {
	word atomic.Uint64 // XORed with the Policy's fullWord, so that zero is full
}

// A Policy is the immutable limit and clock that any number of States share. It is safe for
// concurrent use, on the same State too.
//
// Its methods give the answers of a [Bucket]: in any period T a State admits at most
// Burst + rate × T tokens, plus refunds; a call is denied only if the tokens are missing; a
// token is never late and at most 2 ns early. They are lock-free and do not allocate.
//
// A Policy has no waiting and no SetLimit. Its rate is at most 10^9 tokens a second, and its
// States refill for at least 100 years from NewPolicy. The zero value is not usable.
type Policy struct {
	scale    bucketstate.Scale
	fullWord bucketstate.Word
	clock    *clock.Clock
}

// NewPolicy returns a policy for limit. It returns an error if limit or an option is
// invalid, or if the rate is finite and above 10^9 tokens a second.
func NewPolicy(limit tokenbucket.Limit, opts ...tokenbucket.Option) (*Policy, error) {
	cfg, err := applyOptions(limit, 0, opts)
	if err != nil {
		return nil, err
	}
	if limit != tokenbucket.Unlimited() && int64(limit.Refill) > int64(limit.Per) {
		return nil, fmt.Errorf("atomicbucket: NewPolicy: the rate of limit %q is above 10^9 a second; use a Bucket", limit)
	}
	source, now := clock.Start(cfg.Now)
	p := &Policy{clock: source}
	p.scale.Init(bucketstate.Limit(limit), now, source.Lag())
	p.scale.ExtendLifetime()
	p.fullWord = p.scale.FullWord()
	return p, nil
}

// Allow takes one token from s if it is available, and reports whether it did.
func (p *Policy) Allow(s *State) bool {
	_, outcome := p.take(s, 1)
	return outcome == bucketstate.Granted
}

// AllowN takes n tokens from s if at least n are available, and reports whether it did.
// It denies a negative n.
func (p *Policy) AllowN(s *State, n int) bool {
	_, outcome := p.take(s, n)
	return outcome == bucketstate.Granted
}

// Take is AllowN with a full Decision. If n is negative or above Burst, RetryAfter is
// [tokenbucket.Never]. With n == 0 it returns the current state and changes nothing.
func (p *Policy) Take(s *State, n int) (d tokenbucket.Decision) {
	state, outcome := p.take(s, n)
	d.Allowed, d.Limit = outcome == bucketstate.Granted, p.Limit()
	d.Remaining, d.RetryAfter, d.ResetAfter = decision.Describe(state, outcome, n, p.clock)
	return d
}

// Tokens returns the balance of s, from zero to Burst.
func (p *Policy) Tokens(s *State) float64 {
	p.clock.Poll()
	state, _ := p.applySlow(s, bucketstate.Peek(), true)
	return decision.GetTokens(state, p.clock)
}

// Refund returns n unused tokens to s, up to Burst. It ignores a negative n.
func (p *Policy) Refund(s *State, n int) { p.addTokens(s, int64(max(n, 0))) }

// Charge takes n tokens from s even if the balance becomes negative, which delays later
// calls. The debt stops at about 18 years of refill. It ignores a negative n.
func (p *Policy) Charge(s *State, n int) { p.addTokens(s, -int64(max(n, 0))) }

// Limit returns the limit of the policy.
func (p *Policy) Limit() tokenbucket.Limit { return tokenbucket.Limit(p.scale.Limit()) }

func (p *Policy) addTokens(s *State, tokens int64) {
	p.clock.Poll()
	p.applySlow(s, bucketstate.Add(tokens), true)
}

// take makes one attempt on the fast path. A State is rarely contended, so a failed CAS
// goes to applySlow, as do an n outside 1 to Burst and a denial that a stale reading could explain.
func (p *Policy) take(s *State, n int) (bucketstate.State, bucketstate.Outcome) {
	old := s.word.Load()
	hook.At(hook.Loaded)
	now, ok := p.clock.Estimate(clock.ReadAnchoredCounter())
	if !ok {
		now = p.clock.Resync()
	}
	if p.scale.CanUseFastPath(now, n) {
		instant := p.scale.At(now)
		next, outcome := instant.Decide(old^p.fullWord, n)
		hook.At(hook.Decided)
		if outcome == bucketstate.Granted && s.word.CompareAndSwap(old, next^p.fullWord) ||
			outcome == bucketstate.Insufficient && s.word.Load() == old {
			return instant.Read(next), outcome
		}
	}
	return p.applySlow(s, bucketstate.Take(n), false)
}

// applySlow is the CAS loop for every operation; the caller has polled the clock.
func (p *Policy) applySlow(s *State, op bucketstate.Operation, mayLag bool) (bucketstate.State, bucketstate.Outcome) {
	for mayLag = mayLag && p.clock.Lag() > 0; ; {
		old := s.word.Load()
		hook.At(hook.Loaded)
		now := p.scale.Clamp(p.clock.Reread(mayLag))
		next, result := p.scale.At(now).Apply(old^p.fullWord, op, mayLag)
		hook.At(hook.Decided)
		switch {
		case result.Outcome == bucketstate.Retry:
			mayLag = false
		case commitWord(&s.word, old, next^p.fullWord):
			return result.State, result.Outcome
		}
	}
}
