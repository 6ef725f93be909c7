package tokenbucket

import (
	"errors"
	"fmt"
	"iter"
	"math"
	"math/big"
	"math/bits"
	"strconv"
	"time"
)

// A Limit adds Refill tokens evenly over each Per, up to Burst. A bucket starts full.
//
// The rate is zero, or between one token a year and 10^12 a second; Burst is at
// most 2^48. Refill 0 never refills, and Burst 0 admits nothing. The zero Limit
// is invalid, so an unset field is an error and not a silent default.
type Limit struct {
	Refill int
	Per    time.Duration
	Burst  int
}

const (
	maxBurst         = 1 << 48
	maxPerNanosecond = 1000
	maxTokenInterval = 366 * day

	// notANumber is the Refill that carries a NaN rate as far as Validate.
	notANumber = math.MinInt
)

// PerSecond returns a limit of rate tokens a second. The rate is read as it was
// written: 0.1 is exactly a tenth, and 1.0/3 a third. +Inf is [Unlimited].
func PerSecond(rate float64, burst int) Limit { return newLimitFromRate(rate, time.Second, burst) }

// PerMinute is [PerSecond] for a rate in tokens a minute.
func PerMinute(rate float64, burst int) Limit { return newLimitFromRate(rate, time.Minute, burst) }

// PerHour is [PerSecond] for a rate in tokens an hour.
func PerHour(rate float64, burst int) Limit { return newLimitFromRate(rate, time.Hour, burst) }

// PerDay is [PerSecond] for a rate in tokens per 24 hours.
func PerDay(rate float64, burst int) Limit { return newLimitFromRate(rate, day, burst) }

// Every returns a limit of one token each interval, which must be positive.
func Every(interval time.Duration, burst int) Limit {
	return Limit{Refill: 1, Per: interval, Burst: burst}
}

// Unlimited returns the limit that admits everything. Test for it with ==.
func Unlimited() Limit {
	return Limit{Refill: math.MaxInt, Per: time.Nanosecond, Burst: math.MaxInt}
}

// Rate returns the tokens that l adds each second: +Inf for [Unlimited], and NaN if
// Per is not positive.
func (l Limit) Rate() float64 {
	switch {
	case l == Unlimited():
		return math.Inf(1)
	case l.Per <= 0 || l.Refill == notANumber:
		return math.NaN()
	}
	return float64(l.Refill) * float64(time.Second) / float64(l.Per)
}

// isSameLimit reports whether a and b are valid, and have the same rate and Burst.
func isSameLimit(a, b Limit) bool {
	return a.checkRange() == nil && b.checkRange() == nil && a.Burst == b.Burst &&
		!productExceeds(int64(a.Refill), int64(b.Per), int64(b.Refill), int64(a.Per)) &&
		!productExceeds(int64(b.Refill), int64(a.Per), int64(a.Refill), int64(b.Per))
}

// Validate returns an error that names the field and its value if no limiter would accept l.
func (l Limit) Validate() error {
	// Most limits are within these bounds, which imply those of checkRange.
	if uint64(l.Refill) <= uint64(l.Per) && uint64(l.Per-1) < uint64(maxTokenInterval) && uint64(l.Burst) <= maxBurst {
		return nil
	}
	return l.validateSlow()
}

func (l Limit) validateSlow() error {
	if err := l.checkRange(); err != nil {
		return fmt.Errorf("tokenbucket: invalid limit %q: %w", l, err)
	}
	return nil
}

// checkRange costs a valid limit two multiplications, and no division or allocation.
func (l Limit) checkRange() error {
	switch {
	case l == Unlimited():
		return nil
	case l.Refill == notANumber:
		return errors.New("the rate is NaN")
	case l.Refill < 0:
		return fmt.Errorf("the rate (Refill) is negative: %d", l.Refill)
	case l.Per == 0:
		return errors.New("the period (Per) is zero")
	case l.Per < 0:
		return fmt.Errorf("the period (Per) is negative: %v", l.Per)
	case l.Burst < 0:
		return fmt.Errorf("the Burst is negative: %d", l.Burst)
	case productExceeds(int64(l.Refill), 1, int64(l.Per), maxPerNanosecond):
		return fmt.Errorf("the rate is above 10^12 a second: Refill = %d, Per = %v", l.Refill, l.Per)
	case l.Refill > 0 && productExceeds(int64(l.Per), 1, int64(l.Refill), int64(maxTokenInterval)):
		return fmt.Errorf("the rate is below one token a year: Refill = %d, Per = %v", l.Refill, l.Per)
	case int64(l.Burst) > maxBurst:
		return fmt.Errorf("the Burst is above 2^48: %d", l.Burst)
	}
	return nil
}

// productExceeds reports whether a×b > c×d, for operands that are not negative.
func productExceeds(a, b, c, d int64) bool {
	leftHi, leftLo := bits.Mul64(uint64(a), uint64(b))
	rightHi, rightLo := bits.Mul64(uint64(c), uint64(d))
	return leftHi > rightHi || leftHi == rightHi && leftLo > rightLo
}

func newLimitFromRate(rate float64, unit time.Duration, burst int) Limit {
	switch {
	case math.IsInf(rate, 1):
		return Unlimited()
	case math.IsNaN(rate):
		return Limit{Refill: notANumber, Per: unit, Burst: burst}
	case rate < 0:
		return Limit{Refill: int(max(math.Floor(rate), -math.MaxInt32)), Per: unit, Burst: burst}
	}
	// A decimal of up to five places needs no math/big. A day times 10^5 fits in a Duration.
	for denominator := int64(1); denominator <= 1e5 && rate*float64(denominator) < math.MaxInt32; denominator *= 10 {
		if count := int64(math.Round(rate * float64(denominator))); float64(count)/float64(denominator) == rate {
			for _, factor := range [...]int64{2, 5} {
				for denominator%factor == 0 && count%factor == 0 {
					count, denominator = count/factor, denominator/factor
				}
			}
			return Limit{Refill: int(count), Per: unit * time.Duration(denominator), Burst: burst}
		}
	}
	return newLimitFromCount(floatToRational(rate), unit, burst)
}

// floatToRational returns the decimal value of f if it has at most 15 digits,
// as a literal does, or else the simplest fraction that rounds to f.
func floatToRational(f float64) *big.Rat {
	const maxLiteralDigits = 15
	decimal, _ := new(big.Rat).SetString(strconv.FormatFloat(f, 'e', maxLiteralDigits-1, 64))
	roundsToF := func(r *big.Rat) bool { rounded, _ := r.Float64(); return rounded == f }
	if roundsToF(decimal) && decimal.Denom().BitLen() < 50 {
		return decimal
	}
	exact := new(big.Rat).SetFloat64(f)
	for fraction := range iterateConvergents(exact) {
		if roundsToF(fraction) {
			return fraction
		}
	}
	return exact
}

// newLimitFromCount returns the limit of count tokens each period: exactly if Refill and
// Per can hold it, or else the nearest that they can.
func newLimitFromCount(count *big.Rat, period time.Duration, burst int) Limit {
	fits := func(refill, per *big.Int) bool {
		return per.IsInt64() && refill.IsInt64() && refill.Int64() <= math.MaxInt
	}
	refill, per := count.Num(), new(big.Int).Mul(count.Denom(), big.NewInt(int64(period)))
	if fits(refill, per) {
		return Limit{Refill: int(refill.Int64()), Per: time.Duration(per.Int64()), Burst: burst}
	}
	nearest := Limit{Refill: math.MaxInt - 1, Per: 1, Burst: burst} // above the maximum rate, and not Unlimited
	for r := range iterateConvergents(new(big.Rat).SetFrac(refill, per)) {
		if !fits(r.Num(), r.Denom()) {
			break
		}
		nearest.Refill, nearest.Per = int(r.Num().Int64()), time.Duration(r.Denom().Int64())
	}
	if nearest.Refill == 0 {
		return Every(Never, burst) // below the minimum rate, which Refill 0 is not
	}
	return nearest
}

// iterateConvergents yields ever closer fractions for r, which is positive, from its
// continued fraction. Each is the closest of its size, and the last is r.
func iterateConvergents(r *big.Rat) iter.Seq[*big.Rat] {
	return func(yield func(*big.Rat) bool) {
		num, den := new(big.Int).Set(r.Num()), new(big.Int).Set(r.Denom())
		p, previousP := big.NewInt(1), big.NewInt(0)
		q, previousQ := big.NewInt(0), big.NewInt(1)
		for den.Sign() != 0 {
			term, remainder := new(big.Int).QuoRem(num, den, new(big.Int))
			num, den = den, remainder
			p, previousP = previousP.Add(previousP, new(big.Int).Mul(term, p)), p
			q, previousQ = previousQ.Add(previousQ, new(big.Int).Mul(term, q)), q
			if !yield(new(big.Rat).SetFrac(p, q)) {
				return
			}
		}
	}
}
