package redisbucket

import (
	"math"
	"math/big"
	"math/bits"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/debt"
)

// maxExact bounds both terms of a rate, so that the script's doubles can add any two of its numbers.
const maxExact = 1 << 52

// A scriptLimit is a valid Limit in the script's units. It is immutable.
type scriptLimit struct {
	limit tokenbucket.Limit
	scriptParameters

	// isLocal is set for Unlimited if no earlier limit can have left a bucket on the server.
	isLocal bool
	// previous is, for a blocking limit, the store's last limit that had a Burst, if any.
	previous *scriptLimit
}

// scriptParameters are equal for limits with the same rate and Burst.
type scriptParameters struct {
	refill, period uint64 // refill tokens each period microseconds
	burst          int64
	maxSpent       int64 // burst plus the debt horizon
}

// A balance is burst - spent + fraction/period tokens.
type balance struct {
	spent    int64
	fraction uint64
}

// unlimitedParameters describe a bucket with no capacity for tokens or debt, which is always full.
var unlimitedParameters = scriptParameters{period: maxExact}

func newScriptLimit(limit tokenbucket.Limit) *scriptLimit {
	l := &scriptLimit{limit: limit, scriptParameters: unlimitedParameters}
	if l.isUnlimited() {
		return l
	}
	l.burst = int64(limit.Burst)
	l.maxSpent = l.burst + debt.Horizon(limit.Refill, limit.Per, limit.Burst)
	// Without refill any period is valid, and the largest preserves a fraction of a token best.
	if limit.Refill > 0 {
		l.refill, l.period = getMicrosecondRate(uint64(limit.Refill), uint64(limit.Per))
	}
	return l
}

// newStoredLimit returns the limit that a stored bucket records.
func newStoredLimit(refill, period, burst int64) *scriptLimit {
	nanoseconds := period * int64(time.Microsecond)
	divisor := int64(findGCD(uint64(refill), uint64(nanoseconds)))
	limit := tokenbucket.Limit{
		Refill: int(min(refill/divisor, math.MaxInt)),
		Per:    time.Duration(nanoseconds / divisor),
		Burst:  int(min(burst, math.MaxInt)),
	}
	maxSpent := burst + debt.Horizon(limit.Refill, limit.Per, limit.Burst)
	return &scriptLimit{limit: limit, scriptParameters: scriptParameters{uint64(refill), uint64(period), burst, maxSpent}}
}

// getMicrosecondRate returns tokens/nanoseconds as a rate per microsecond, in lowest terms. If a
// term is above maxExact, it returns a rate that is faster by about 2^-52: 0.7 µs in a century.
func getMicrosecondRate(tokens, nanoseconds uint64) (refill, period uint64) {
	divisor := findGCD(tokens, nanoseconds)
	tokens, period = tokens/divisor, nanoseconds/divisor
	divisor = findGCD(period, uint64(time.Microsecond))
	multiplier := uint64(time.Microsecond) / divisor
	period /= divisor
	if tokens <= maxExact/multiplier && period <= maxExact {
		return tokens * multiplier, period
	}

	numerator, denominator := new(big.Int).SetUint64(tokens), new(big.Int).SetUint64(period)
	numerator.Mul(numerator, new(big.Int).SetUint64(multiplier))
	multiplyDivide := func(x uint64, factor, divisor *big.Int) uint64 {
		product := new(big.Int).SetUint64(x)
		return product.Quo(product.Mul(product, factor), divisor).Uint64()
	}
	if numerator.Cmp(denominator) < 0 {
		refill = multiplyDivide(maxExact, numerator, denominator)
		return refill, multiplyDivide(refill, denominator, numerator)
	}
	period = multiplyDivide(maxExact-1, denominator, numerator)
	return multiplyDivide(period, numerator, denominator) + 1, period
}

func findGCD(a, b uint64) uint64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

func (l *scriptLimit) isUnlimited() bool { return l.limit == tokenbucket.Unlimited() }

func (l *scriptLimit) isBlocking() bool { return l.limit.Burst == 0 }

// canAdmit reports whether a full bucket has n tokens.
func (l *scriptLimit) canAdmit(n int) bool { return n >= 0 && n <= l.limit.Burst }

// fillDecision sets decision for a Take of n that left the bucket at b.
func (l *scriptLimit) fillDecision(decision *tokenbucket.Decision, b balance, n int, allowed bool) {
	*decision = tokenbucket.Decision{
		Allowed:    allowed,
		Remaining:  int(max(l.burst-b.spent, 0)),
		ResetAfter: l.getTimeToEarn(b.spent, b.fraction),
		Limit:      l.limit,
	}
	if l.isUnlimited() {
		decision.Remaining = math.MaxInt
	}
	switch {
	case allowed:
	case l.canAdmit(n):
		decision.RetryAfter = l.getTimeUntil(b, int64(n))
	default:
		decision.RetryAfter = tokenbucket.Never
	}
}

// getTimeUntil returns how long b takes to reach the given number of tokens.
func (l *scriptLimit) getTimeUntil(b balance, tokens int64) time.Duration {
	return l.getTimeToEarn(b.spent+tokens-l.burst, b.fraction)
}

// getTimeToEarn returns how long tokens take to arrive when fraction of the first
// is present, rounded up to the server's microsecond.
func (l *scriptLimit) getTimeToEarn(tokens int64, fraction uint64) time.Duration {
	if tokens <= 0 {
		return 0
	}
	// For x above 0, x/refill rounded up is (x-1)/refill + 1.
	hi, lo := multiplyAdd(uint64(tokens-1), l.period, l.period-fraction-1)
	if hi >= l.refill {
		return tokenbucket.Never
	}
	microseconds, _ := bits.Div64(hi, lo, l.refill)
	if microseconds >= uint64(tokenbucket.Never/time.Microsecond) {
		return tokenbucket.Never
	}
	return time.Duration(microseconds+1) * time.Microsecond
}

// getEarnedTokens returns fraction plus the refill of the given time, as whole tokens
// and a new fraction. It saturates at maxSpent.
func (l *scriptLimit) getEarnedTokens(microseconds int64, fraction uint64) (tokens int64, newFraction uint64) {
	hi, lo := multiplyAdd(uint64(microseconds), l.refill, fraction)
	if hi < l.period {
		if earned, remainder := bits.Div64(hi, lo, l.period); earned < uint64(l.maxSpent) {
			return int64(earned), remainder
		}
	}
	return l.maxSpent, 0
}

// advanceBalance returns b after elapsed, which counts as 0 if it is negative.
func (l *scriptLimit) advanceBalance(b balance, elapsed time.Duration) balance {
	earned, fraction := l.getEarnedTokens(max(elapsed.Microseconds(), 0), b.fraction)
	if earned >= b.spent {
		return balance{}
	}
	return balance{b.spent - earned, fraction}
}

// getPausedBalance returns the balance whose next token is due in the given time.
func (l *scriptLimit) getPausedBalance(microseconds int64) balance {
	tokens, fraction := l.getEarnedTokens(microseconds, 0)
	if fraction == 0 {
		return balance{spent: l.burst - 1 + tokens}
	}
	return balance{l.burst + tokens, l.period - fraction}
}

// multiplyAdd returns a×b + c in 128 bits.
func multiplyAdd(a, b, c uint64) (hi, lo uint64) {
	hi, lo = bits.Mul64(a, b)
	lo, carry := bits.Add64(lo, c, 0)
	return hi + carry, lo
}
