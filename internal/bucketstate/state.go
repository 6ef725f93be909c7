package bucketstate

import (
	"math"
	"math/bits"
	"time"
)

// A State is a bucket at one instant: a word, unpacked.
type State struct {
	scale   *Scale
	elapsed uint64 // nanoseconds since the origin
	balance int64  // in units; negative in debt
}

// Limit returns the limit that applies to the bucket.
func (s State) Limit() *Limit { return &s.scale.limit }

// Time returns the clock reading of the state.
func (s State) Time() int64 { return s.scale.origin + int64(s.elapsed) }

// Units returns the balance, for comparison with other states of the same scale.
func (s State) Units() int64 { return s.balance }

// SubtractTokens returns s after a take of tokens, which is at most Burst.
func (s State) SubtractTokens(tokens int64) State {
	return State{s.scale, s.elapsed, s.balance - s.scale.toUnits(tokens)}
}

// IsFull reports whether the bucket equals a new one.
func (s State) IsFull() bool { return s.balance == s.scale.burst }

// Remaining returns the whole tokens that a caller can take.
func (s State) Remaining() int {
	if s.scale.maxFastCount == 0 { // unlimited, or Burst 0
		return s.scale.limit.Burst
	}
	return int(max(s.balance, 0) >> (s.scale.fractionBits & 63))
}

// Tokens is Remaining with the fraction of the next token.
func (s State) Tokens() float64 {
	if s.scale.maxFastCount == 0 {
		return float64(s.Remaining())
	}
	return float64(max(s.balance, 0)) / float64(s.scale.token)
}

// Debt returns the tokens owed, rounded up.
func (s State) Debt() int64 { return max(-(s.balance >> s.scale.fractionBits), 0) }

// IsInDebt reports whether the balance is negative.
func (s State) IsInDebt() bool { return s.balance < 0 }

// MaxDebt returns the most tokens that the bucket can owe, or MaxInt64 if it keeps no balance.
func (s State) MaxDebt() int64 {
	if !s.scale.hasBalance() {
		return math.MaxInt64
	}
	return s.scale.maxDebt
}

// CountChargeable returns the whole tokens by which the balance can fall before it reaches MaxDebt.
func (s State) CountChargeable() int64 { return s.balance>>s.scale.fractionBits + s.scale.maxDebt }

// TimeUntilTokens returns the shortest wait after which the balance is tokens,
// which is at most Burst and may be negative.
func (s State) TimeUntilTokens(tokens int64) time.Duration {
	return s.timeUntilBalance(s.scale.toUnits(max(tokens, -s.scale.maxDebt)))
}

// TimeUntilFull returns the shortest wait after which IsFull is true.
func (s State) TimeUntilFull() time.Duration { return s.timeUntilBalance(s.scale.burst) }

// FillTime returns how long an empty bucket takes to fill.
func (s State) FillTime() time.Duration { return State{scale: s.scale}.TimeUntilFull() }

// timeUntilBalance returns the shortest wait after which the balance is target units.
// It is the exact inverse of countEarned.
func (s State) timeUntilBalance(target int64) time.Duration {
	if target <= s.balance {
		return 0
	}
	deficit := uint64(target - s.balance)
	if deficit > s.scale.rate { // the quotient would not fit in 64 bits
		return Never
	}
	_, remainder := s.scale.countEarned(s.elapsed)
	quotient, _ := bits.Div64(deficit-1, ^remainder, s.scale.rate) // the longest wait that is too short
	return time.Duration(min(quotient>>(s.scale.rateShift&63)+1, math.MaxInt64))
}

// WithCapacityDelay returns the state that accompanies the outcome MapFull. Such a client has
// no balance, so that field holds the estimated time until the map has capacity for it.
func (s State) WithCapacityDelay(delay time.Duration) State {
	return State{s.scale, s.elapsed, int64(delay)}
}

// CapacityDelay returns the delay given to WithCapacityDelay.
func (s State) CapacityDelay() time.Duration { return time.Duration(s.balance) }

// IsNearWholeToken reports whether clock lag could hide a whole token, as in 8.999 of 9.
// It is false at rates where a token takes under eight times the lag, since no caller
// could observe the difference.
func (s State) IsNearWholeToken() bool {
	lag := int64(s.scale.lagUnits)
	return ^s.balance&(s.scale.token-1) < lag && s.scale.token >= 8*lag
}

// CorrectClockLag advances s to its next whole token if that is due by exactNow.
func (s State) CorrectClockLag(exactNow int64) State {
	target := (s.balance + s.scale.token) &^ (s.scale.token - 1)
	if wait := s.timeUntilBalance(target); int64(wait) <= exactNow-s.Time() {
		s.elapsed, s.balance = s.elapsed+uint64(wait), target
	}
	return s
}
