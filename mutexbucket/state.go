package mutexbucket

import (
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/debt"
)

// A state is a balance, counted in units. A token is Per units and a nanosecond adds Refill
// units, so every amount is an integer and only setLimit rounds. It is not synchronized.
//
// The level is the balance plus the maximum debt, so it is never negative:
//
//	0              zeroLevel              fullLevel
//	|---- in debt -----|---- tokens available ----|
//
// The maximum debt is at most 2^60 tokens and Burst at most 2^48, so a level is below 2^124.
type state struct {
	level     uint128
	updatedAt int64 // the latest clock reading that level includes

	limit tokenbucket.Limit

	// These come from the last limit that had a Burst, since a Burst of 0 only denies calls.
	zeroLevel, fullLevel uint128
	unitsPerToken        uint64
	unitsPerNanosecond   uint64
	isUnlimited          bool
}

// newState returns a full state. It counts as unlimited, and so stays full, until a limit has a Burst.
func newState(limit tokenbucket.Limit, now int64) state {
	s := state{updatedAt: now}
	s.setScale(tokenbucket.Unlimited())
	s.level = s.fullLevel
	s.setLimit(limit)
	return s
}

// refill advances the state to now. An earlier reading counts as the latest one.
func (s *state) refill(now int64) {
	if now > s.updatedAt {
		s.addUnits(multiply(uint64(now-s.updatedAt), s.unitsPerNanosecond))
		s.updatedAt = now
	}
}

func (s *state) addUnits(units uint128) {
	if s.level = s.level.add(units); s.fullLevel.isLess(s.level) {
		s.level = s.fullLevel
	}
}

func (s *state) subtractUnits(units uint128) {
	if !s.isUnlimited {
		s.level = s.level.subtract(units)
	}
}

// toUnits converts tokens, which must not be negative.
func (s *state) toUnits(tokens int64) uint128 { return multiply(uint64(tokens), s.unitsPerToken) }

// getDeficit returns the units that are missing for a balance of tokens, which must not be negative.
func (s *state) getDeficit(tokens int64) uint128 {
	return s.zeroLevel.add(s.toUnits(tokens)).subtract(s.level)
}

func (s *state) isValidCount(n int) bool { return 0 <= n && n <= s.limit.Burst }

// take removes n tokens if at least n are available.
func (s *state) take(n int) bool {
	units := s.toUnits(int64(n))
	if !s.isValidCount(n) || s.level.isLess(s.zeroLevel.add(units)) {
		return n == 0
	}
	s.subtractUnits(units)
	return true
}

// isDueWithin reports whether n tokens are available after duration.
func (s *state) isDueWithin(n int, duration time.Duration) bool {
	return s.isValidCount(n) && !multiply(uint64(duration), s.unitsPerNanosecond).isLess(s.getDeficit(int64(n)))
}

// getRefillTime returns the time to add units, rounded up, or Never if no Duration is long enough.
func (s *state) getRefillTime(units uint128) time.Duration {
	switch {
	case units == uint128{}:
		return 0
	case multiply(uint64(tokenbucket.Never), s.unitsPerNanosecond).isLess(units):
		return tokenbucket.Never
	}
	return time.Duration(units.divideRoundingUp(s.unitsPerNanosecond))
}

// getBalance returns the balance that callers see, as whole tokens and remaining units.
func (s *state) getBalance() (tokens, units uint64) {
	if s.limit.Burst == 0 {
		return 0, 0
	}
	return s.level.subtract(s.zeroLevel).divide(s.unitsPerToken)
}

// makeDecision describes the state after a request for n tokens.
func (s *state) makeDecision(n int, allowed bool) tokenbucket.Decision {
	remaining, _ := s.getBalance()
	d := tokenbucket.Decision{Allowed: allowed, Remaining: int(remaining), Limit: s.limit}
	if s.limit.Burst > 0 {
		d.ResetAfter = s.getRefillTime(s.fullLevel.subtract(s.level))
	}
	if !s.isValidCount(n) {
		d.RetryAfter = tokenbucket.Never
	} else if !allowed {
		d.RetryAfter = s.getRefillTime(s.getDeficit(int64(n)))
	}
	return d
}

func (s *state) getMaxDebt() int64 {
	tokens, _ := s.zeroLevel.divide(s.unitsPerToken)
	return int64(tokens)
}

// setLimit converts the balance to the units of limit, rounding up. A full bucket stays full.
func (s *state) setLimit(limit tokenbucket.Limit) {
	if s.limit = limit; limit.Burst == 0 {
		return
	}
	old := *s
	s.setScale(limit)
	if old.level == old.fullLevel || s.isUnlimited {
		s.level = s.fullLevel
		return
	}
	tokens, units := old.level.divide(old.unitsPerToken)
	fraction := uint128{lo: multiply(units, s.unitsPerToken).divideRoundingUp(old.unitsPerToken)}
	level := s.zeroLevel.add(s.toUnits(int64(tokens))).add(fraction).subtract(s.toUnits(old.getMaxDebt()))
	s.level = uint128{}
	s.addUnits(level)
}

func (s *state) setScale(limit tokenbucket.Limit) {
	s.unitsPerToken, s.unitsPerNanosecond = uint64(limit.Per), uint64(limit.Refill)
	if limit.Refill == 0 {
		s.unitsPerToken = 1 << 32 // Per is arbitrary here, and may be too small to keep a fraction
	}
	s.isUnlimited, s.zeroLevel = limit == tokenbucket.Unlimited(), uint128{}
	if !s.isUnlimited {
		s.zeroLevel = s.toUnits(debt.Horizon(limit.Refill, limit.Per, limit.Burst))
	}
	s.fullLevel = s.zeroLevel.add(s.toUnits(int64(limit.Burst)))
}
