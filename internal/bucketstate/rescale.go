package bucketstate

import (
	"math"
	"time"
)

// saturatedEarnedUnits is a number of earned units after which every word is full, whatever its debt.
const saturatedEarnedUnits = 1 << 62

// countEarnedUntil is countEarned for any time, however long after s expired.
func (s *Scale) countEarnedUntil(now int64) (units int64, remainder uint64) {
	elapsed := uint64(max(now-s.origin, 0))
	// A rateShift above 1 earns at least 2^(rateShift-1) units a nanosecond.
	if s.rateShift > 1 && elapsed>>(63-s.rateShift) != 0 {
		return saturatedEarnedUnits, 0
	}
	if units, remainder = s.countEarned(elapsed); uint64(units) > saturatedEarnedUnits {
		return saturatedEarnedUnits, 0
	}
	return units, remainder
}

// readUncapped returns the balance that w would have at the time now with no cap at
// Burst, and the fraction of a unit beyond it, times 2^64.
func (s *Scale) readUncapped(w Word, now int64) (balance int64, remainder uint64) {
	units, remainder := s.countEarnedUntil(now)
	return unpackLevel(w) - emptyLevelAtOrigin + units, remainder
}

// IsFull reports whether w, with no cap at Burst, would hold maxBurst tokens at the time
// now, and at least a Burst. Unlike [Scale.At], it accepts a time after s has expired.
func (s *Scale) IsFull(w Word, now int64, maxBurst int) bool {
	balance, _ := s.readUncapped(w, now)
	return s.isFullBalance(balance, maxBurst)
}

func (s *Scale) isFullBalance(balance int64, maxBurst int) bool {
	// Capping at 2^epochBits units, which take decades to earn, avoids an overflow.
	tokens := min(int64(maxBurst), 1<<epochBits>>s.fractionBits)
	return !s.hasBalance() || balance >= max(s.toUnits(tokens), s.burst)
}

// Rescale converts w to a word of next at the time now, which next must cover. If w
// [Scale.IsFull] at maxBurst, so is the result. Otherwise the balance is rounded up
// once, and cut to the Burst and the maxDebt of next.
// A maxBurst of zero means the Burst of s.
func (s *Scale) Rescale(w Word, now int64, maxBurst int, next *Scale) Word {
	instant := next.At(now)
	balance, remainder := s.readUncapped(w, now)
	tokens := balance >> s.fractionBits
	switch {
	case s.isFullBalance(balance, maxBurst) || tokens >= next.burst>>next.fractionBits || !next.hasBalance():
		return instant.pack(next.burst)
	case tokens < -next.maxDebt:
		return instant.pack(-next.toUnits(next.maxDebt))
	}
	// hi and lo are the fraction of a token, times 2^128.
	hi, lo := uint64(balance)<<(64-s.fractionBits)|remainder>>s.fractionBits, remainder<<(64-s.fractionBits)
	units := int64(hi >> (64 - next.fractionBits))
	hi, lo = hi<<next.fractionBits|lo>>(64-next.fractionBits), lo<<next.fractionBits
	if _, earned := next.countEarned(instant.elapsed); hi > earned || hi == earned && lo != 0 {
		units++ // next has not yet earned that fraction of a unit
	}
	return instant.pack(next.toUnits(tokens) + units)
}

// Expiry returns the first time that s does not cover.
func (s *Scale) Expiry() int64 { return AddSaturating(s.origin, time.Duration(s.maxElapsed)) }

// Clamp returns the time nearest to now that s covers.
func (s *Scale) Clamp(now int64) int64 { return min(max(now, s.origin), s.Expiry()-1) }

// AddSaturating returns the time d after now, or MaxInt64 if that overflows. d is not negative.
func AddSaturating(now int64, d time.Duration) int64 {
	return now + min(int64(d), math.MaxInt64-max(now, 0))
}
