// Package bucketstate is the arithmetic of a token bucket held in 64 bits: pure
// functions from a word, a time and an operation to the next word and an outcome.
// It reads no clock and shares no memory. Package atomicbucket draws the bit layout.
//
// Amounts are counted in units. A token is 2^fractionBits units, and a time is the
// number of units earned since the scale's origin. Times and balances then add and
// subtract exactly, so no rounding accumulates.
package bucketstate

import "math/bits"

// A Word is a timestamp, the balance at that timestamp, and two flags.
// A [Scale] gives it its meaning.
type Word = uint64

const (
	// Sealed marks a word as final: its balance has moved, or is moving, to another word.
	Sealed Word = 1 << 63

	// drained records that a clock reading taken after the word was stored showed less
	// than one token. A denial on such a word is correct even if the caller's own
	// reading is older than the word. Any change to the balance clears the flag.
	drained Word = 1
)

// IsSealed reports whether w has the Sealed flag.
func IsSealed(w Word) bool { return int64(w) < 0 }

// IsHigher reports whether a has a higher balance than b, under one scale.
func IsHigher(a, b Word) bool { return unpackLevel(a) > unpackLevel(b) }

// The level of a word is its timestamp and balance fields, read as one integer. The
// timestamp counts down, so a word's balance is its level minus the level of an
// empty bucket, which starts at emptyLevelAtOrigin and falls by one for each unit earned.
const emptyLevelAtOrigin = 1<<epochBits + 1<<amountBits - 1

func unpackLevel(w Word) int64   { return int64(w) >> 1 }
func packLevel(level int64) Word { return Word(level << 1) }

// An Instant is one time under one scale, at which any number of words can be read.
type Instant struct {
	scale      *Scale
	elapsed    uint64 // nanoseconds since the origin
	emptyLevel int64  // the level of a bucket whose balance is zero at this time
}

// At returns the instant now, which the scale must cover.
func (s *Scale) At(now int64) Instant {
	elapsed := uint64(now - s.origin)
	units, _ := s.countEarned(elapsed)
	return Instant{s, elapsed, emptyLevelAtOrigin - units}
}

// countEarned returns the units earned in elapsed nanoseconds from the origin, and
// the remaining fraction of a unit, times 2^64.
func (s *Scale) countEarned(elapsed uint64) (units int64, remainder uint64) {
	hi, lo := bits.Mul64(elapsed*uint64(s.rateMultiplier), s.rate)
	remainder, carry := bits.Add64(lo, s.originFraction, 0)
	hi, _ = bits.Add64(hi, 0, carry)
	return int64(hi), remainder
}

// Read returns the state of the unsealed word w at this instant.
func (i Instant) Read(w Word) State {
	return State{i.scale, i.elapsed, min(unpackLevel(w)-i.emptyLevel, i.scale.burst)}
}

// pack returns the word whose balance at this instant is balance.
func (i Instant) pack(balance int64) Word { return packLevel(i.emptyLevel + balance) }

// FullWord returns the word of a bucket that has been full since the origin.
func (s *Scale) FullWord() Word { return packLevel(emptyLevelAtOrigin + s.burst) }

// Decide is the decision of every fast path: whether n tokens can be taken from w.
// It requires [Scale.CanUseFastPath], and allows for a clock reading that lags or is
// older than w. The outcome is Granted, with the word to store; Insufficient, with
// w; or Retry, which [Instant.Apply] must settle on an exact reading.
func (i Instant) Decide(w Word, n int) (Word, Outcome) {
	cost := int64(n) * i.scale.token
	level := int64(w)>>1 - cost
	balance := level - i.emptyLevel // after the take, before the cap at Burst
	if balance < 0 {
		if w&drained != 0 && balance < -int64(i.scale.lagUnits) {
			return w, Insufficient
		}
		return w, Retry
	}
	// This is a branch and not a min, so that the CAS of a partly spent bucket does not wait for the clock.
	if balance <= i.scale.burst-cost {
		return Word(level << 1), Granted
	}
	return Word((i.emptyLevel + i.scale.burst - cost) << 1), Granted
}

// ShouldBackOff reports whether a caller should pause after its CAS to take n tokens from old
// found current, in its failures-th failure.
//
// A competitor that does work between calls takes once and leaves, so retrying at once is
// best. One in a tight loop shows as several takes or as a second failure, and a pause lets it
// make a run of calls without moving the cache line. Takes from a full bucket cannot be counted.
// Later failures do not pause, which bounds latency.
func (i Instant) ShouldBackOff(old, current Word, n, failures int) bool {
	const minTakes = 3
	takenUnits := unpackLevel(old) - unpackLevel(current)
	return failures == 2 || failures == 1 && !i.Read(old).IsFull() && takenUnits >= minTakes*int64(n)*i.scale.token
}
