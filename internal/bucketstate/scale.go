package bucketstate

import (
	"math"
	"math/bits"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/debt"
)

// A Limit has the fields of a valid tokenbucket.Limit, and converts to and from one.
type Limit struct {
	Refill int
	Per    time.Duration
	Burst  int
}

// Unlimited returns the limit that admits everything.
func Unlimited() Limit { return Limit{math.MaxInt, time.Nanosecond, math.MaxInt} }

// Never is the duration of a wait that does not end.
const Never time.Duration = math.MaxInt64

// A level has 62 bits, which hold one Burst, one epoch's earnings and one debt.
const (
	amountBits = 60 // a Burst or a debt is at most 2^60 units
	epochBits  = 61 // a scale expires before it has earned 2^61 units
)

// A Scale gives words their meaning under one limit, from one origin. It is immutable
// once initialized. The fast path reads only the last 64 bytes.
//
// A limit with Burst 0 denies every take, while the other fields
// keep describing the previous limit, under which balances go on refilling.
type Scale struct {
	limit   Limit
	maxDebt int64 // in tokens

	origin         int64  // in nanoseconds, on the limiter's clock
	maxElapsed     uint64 // nanoseconds from the origin until the scale expires
	rate           uint64 // units a nanosecond, times 2^(64-rateShift), rounded up
	originFraction uint64 // the fraction of a unit already earned at the origin, times 2^64
	burst          int64  // in units; zero if there is no balance to keep
	token          int64  // one token in units: 2^fractionBits
	maxFastCount   int    // the largest n that Decide accepts
	lagUnits       int32  // the units earned in the time by which the clock may lag
	rateMultiplier uint16 // 2^rateShift
	rateShift      uint8
	fractionBits   uint8
}

// Init initializes the zero s for limit, starting at origin on a clock that lags by up to maxLag.
func (s *Scale) Init(limit Limit, origin int64, maxLag time.Duration) {
	s.limit, s.origin, s.maxElapsed, s.token = limit, origin, math.MaxInt64, 1
	if limit == Unlimited() || limit.Burst == 0 {
		return
	}
	s.maxDebt, s.maxFastCount = debt.Horizon(limit.Refill, limit.Per, limit.Burst), limit.Burst

	// The unit is the largest that takes at most a nanosecond to earn, if maxDebt then fits.
	refill, per := uint64(limit.Refill), uint64(limit.Per)
	fractionBits := amountBits - bits.Len64(uint64(s.maxDebt-1))
	if refill > 0 {
		shift := max(bits.Len64(per)-bits.Len64(refill), 0)
		if refill<<shift < per {
			shift++
		}
		fractionBits = min(fractionBits, shift)
	}
	s.fractionBits, s.token = uint8(fractionBits), 1<<fractionBits
	s.burst = s.toUnits(int64(limit.Burst))

	refill <<= fractionBits
	if s.rateShift = 1; refill/2 >= per {
		s.rateShift = uint8(bits.Len64(refill / per))
	}
	s.rateMultiplier = 1 << s.rateShift
	rate, remainder := bits.Div64(refill>>s.rateShift, refill<<(64-s.rateShift), per)
	s.rate = rate + min(remainder, 1)
	s.maxElapsed = 1 << (epochBits - s.rateShift) // a nanosecond earns under 2^rateShift units

	if maxLag > 0 {
		lag, _ := s.countEarned(uint64(maxLag))
		s.lagUnits = int32(lag + 1)
	}
}

// InitAfter initializes the zero s as the successor of previous at the time now. If the
// rate is unchanged, s continues to earn exactly where previous stops.
func (s *Scale) InitAfter(previous *Scale, limit Limit, now int64, maxLag time.Duration) {
	now = max(now, previous.origin)
	if limit.Burst == 0 {
		*s = *previous
		s.limit, s.origin, s.maxFastCount = limit, now, 0
	} else {
		s.Init(limit, now, maxLag)
	}
	if s.rate == previous.rate && s.rateShift == previous.rateShift && s.token == previous.token {
		_, s.originFraction = previous.countEarnedUntil(now)
	}
}

// ExtendLifetime triples the lifetime of s, to over 100 years at up to 10^9 tokens a
// second. Levels then use the Sealed bit as their sign, so no word of s can be sealed.
func (s *Scale) ExtendLifetime() { s.maxElapsed = 3 * min(s.maxElapsed, math.MaxInt64/3) }

// Limit returns the limit that s enforces.
func (s *Scale) Limit() Limit { return s.limit }

// Origin returns the first time that s covers.
func (s *Scale) Origin() int64 { return s.origin }

// Covers reports whether now is at or after the origin, and before s expires.
func (s *Scale) Covers(now int64) bool { return uint64(now-s.origin) < s.maxElapsed }

// CanUseFastPath reports whether [Instant.Decide] can take n tokens at the time now:
// s covers now, the limit is finite, and n is from 1 to Burst.
func (s *Scale) CanUseFastPath(now int64, n int) bool {
	return uint64(now-s.origin) < s.maxElapsed && uint(n-1) < uint(s.maxFastCount)
}

// hasBalance is false if s is unlimited, or has Burst 0 and no finite previous limit.
func (s *Scale) hasBalance() bool { return s.burst != 0 }

func (s *Scale) toUnits(tokens int64) int64 { return tokens * s.token }
