// Package exact is the test oracle: a token bucket in rational arithmetic, a manual
// clock, and generators of limits from the whole supported range.
package exact

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/debt"
)

// A Tolerance bounds a limiter's deviation from exact arithmetic. No token may be late.
type Tolerance struct {
	Tick       time.Duration // the resolution of the limiter's clock
	Early      time.Duration // how early a token may be
	Coarse     bool          // a bucket that takes over 18 years to fill may be ahead by Burst/2^57
	RoundsDown bool          // SetLimit may round down as well as up

	// KeepsLargestBurst means that a bucket that is full under a reduced Burst
	// need not be full when Burst is raised again.
	KeepsLargestBurst bool
}

// InMemory is the tolerance that package tokenbucket guarantees.
var InMemory = Tolerance{Tick: time.Nanosecond, Early: 2 * time.Nanosecond, Coarse: true}

// A Model checks the results of calls on one bucket. It keeps a lower and an upper
// bound on the balance, which are equal until SetLimit rounds. Its Rats are immutable.
type Model struct {
	tolerance    Tolerance
	currentLimit tokenbucket.Limit // what callers see
	limit        tokenbucket.Limit // what the balance follows: the last limit with a Burst
	largestBurst int
	lower, upper *big.Rat
}

// NewModel returns the model of a full bucket.
func NewModel(limit tokenbucket.Limit, tolerance Tolerance) *Model {
	m := &Model{tolerance: tolerance, limit: tokenbucket.Unlimited()} // always full, until a limit has a Burst
	m.Reset()
	m.SetLimit(limit)
	return m
}

func toRat(n int) *big.Rat                { return big.NewRat(int64(n), 1) }
func addRats(a, b *big.Rat) *big.Rat      { return new(big.Rat).Add(a, b) }
func subtractRats(a, b *big.Rat) *big.Rat { return new(big.Rat).Sub(a, b) }
func roundDown(r *big.Rat) *big.Int       { return new(big.Int).Div(r.Num(), r.Denom()) }

// getRefill returns the tokens added in duration.
func (m *Model) getRefill(duration time.Duration) *big.Rat {
	return new(big.Rat).Mul(big.NewRat(int64(m.limit.Refill), int64(m.limit.Per)), big.NewRat(int64(duration), 1))
}

// getMaxError returns the tolerance in tokens.
func (m *Model) getMaxError() *big.Rat {
	early, coarse := m.getRefill(m.tolerance.Early), big.NewRat(int64(m.limit.Burst), 1<<57)
	if m.tolerance.Coarse && m.getRefill(18*Year).Cmp(toRat(m.limit.Burst)) < 0 && coarse.Cmp(early) > 0 {
		return coarse
	}
	return early
}

// getMaxBalance returns the upper bound plus the tolerance.
func (m *Model) getMaxBalance() *big.Rat { return m.clampBalance(addRats(m.upper, m.getMaxError())) }

// clampBalance limits balance to the range from the debt horizon to Burst.
func (m *Model) clampBalance(balance *big.Rat) *big.Rat {
	burst := toRat(m.limit.Burst)
	if m.limit == tokenbucket.Unlimited() || balance.Cmp(burst) > 0 {
		return burst
	}
	if minBalance := big.NewRat(-debt.Horizon(m.limit.Refill, m.limit.Per, m.limit.Burst), 1); balance.Cmp(minBalance) < 0 {
		return minBalance
	}
	return balance
}

func (m *Model) addToBounds(tokens *big.Rat) {
	m.lower, m.upper = m.clampBalance(addRats(m.lower, tokens)), m.clampBalance(addRats(m.upper, tokens))
}

// AddTokens refunds n tokens, or charges -n if n is negative.
func (m *Model) AddTokens(n int) { m.addToBounds(toRat(n)) }

// Advance adds the refill of duration.
func (m *Model) Advance(duration time.Duration) { m.addToBounds(m.getRefill(duration)) }

// Reset fills the bucket.
func (m *Model) Reset() { m.lower, m.upper = toRat(m.limit.Burst), toRat(m.limit.Burst) }

// Pause lowers the balance so that the next token is due after duration, which must be positive.
// It returns false, and changes nothing, if the limit cannot pause.
func (m *Model) Pause(duration time.Duration) bool {
	if m.limit == tokenbucket.Unlimited() || m.limit.Refill == 0 {
		return false
	}
	upper := subtractRats(toRat(1), m.getRefill(duration))
	lower := subtractRats(upper, addRats(m.getMaxError(), m.getRefill(m.tolerance.Tick))) // it may round towards later
	if lower.Cmp(m.lower) < 0 {
		m.lower = m.clampBalance(lower)
	}
	if upper.Cmp(m.upper) < 0 {
		m.upper = m.clampBalance(upper)
	}
	return true
}

func (m *Model) isBlocked() bool { return m.currentLimit.Burst == 0 }

// SetLimit changes the limit, and widens the bounds by one rounding. A limit with Burst 0
// only denies calls: the balance goes on refilling under the previous limit.
func (m *Model) SetLimit(limit tokenbucket.Limit) {
	if m.currentLimit = limit; m.isBlocked() || limit == m.limit {
		return
	}
	oldBurst, oldMaxError, lower, upper := toRat(m.limit.Burst), m.getMaxError(), m.lower, m.getMaxBalance()
	isFull, mayBeFull := lower.Cmp(oldBurst) >= 0, upper.Cmp(oldBurst) >= 0
	if m.tolerance.KeepsLargestBurst && m.limit.Burst < m.largestBurst {
		isFull = false
	}
	m.limit, m.largestBurst = limit, max(m.largestBurst, limit.Burst)
	if limit == tokenbucket.Unlimited() {
		m.largestBurst = 0
	}

	upper = addRats(upper, m.getMaxError())
	if limit.Refill == 0 {
		upper = addRats(upper, big.NewRat(1, 1<<28))
	}
	if m.tolerance.RoundsDown {
		if lower = subtractRats(lower, addRats(oldMaxError, m.getMaxError())); limit.Refill == 0 {
			lower.SetInt(roundDown(lower)) // without refill, a fraction can never become a token
		}
	}
	m.Reset()
	if !isFull {
		m.lower = m.clampBalance(lower)
	}
	if !mayBeFull {
		m.upper = m.clampBalance(upper)
	}
}

// CheckAllow returns an error if allowed is the wrong result for AllowN(n). It
// removes n tokens if allowed is true.
func (m *Model) CheckAllow(n int, allowed bool) error {
	hasTokens := func(balance *big.Rat) bool { return n == 0 || n > 0 && !m.isBlocked() && balance.Cmp(toRat(n)) >= 0 }
	switch {
	case allowed && !hasTokens(m.getMaxBalance()):
		return fmt.Errorf("n = %d was allowed with a balance of at most %s", n, m.upper.FloatString(12))
	case !allowed && hasTokens(m.lower):
		return fmt.Errorf("n = %d was denied with a balance of at least %s", n, m.lower.FloatString(12))
	case allowed:
		m.AddTokens(-n)
	}
	return nil
}

// CheckDecision is CheckAllow for every field of the result of Take(n).
func (m *Model) CheckDecision(n int, decision tokenbucket.Decision) error {
	if err := m.CheckAllow(n, decision.Allowed); err != nil {
		return err
	}
	if decision.Limit != m.currentLimit {
		return fmt.Errorf("expected Limit = %v, got %v", m.currentLimit, decision.Limit)
	}
	upper := m.getMaxBalance()
	var minRetry, maxRetry time.Duration
	if n < 0 || n > m.currentLimit.Burst {
		minRetry, maxRetry = tokenbucket.Never, tokenbucket.Never
	} else if !decision.Allowed {
		minRetry, maxRetry = max(m.getDelay(upper, n), 1), m.getDelay(m.lower, n)
	}
	if m.isBlocked() {
		return errors.Join(
			checkRange("Remaining", int64(decision.Remaining), 0, 0),
			checkRange("RetryAfter", decision.RetryAfter, minRetry, maxRetry),
			checkRange("ResetAfter", decision.ResetAfter, 0, 0),
		)
	}
	return errors.Join(
		checkRange("Remaining", int64(decision.Remaining), max(roundDown(m.lower).Int64(), 0), max(roundDown(upper).Int64(), 0)),
		checkRange("RetryAfter", decision.RetryAfter, minRetry, maxRetry),
		checkRange("ResetAfter", decision.ResetAfter, m.getDelay(upper, m.limit.Burst), m.GetTimeUntilFull()),
	)
}

// CheckTokens returns an error if tokens is the wrong result for Tokens.
func (m *Model) CheckTokens(tokens float64) error {
	if m.isBlocked() {
		return checkRange("Tokens", tokens, 0, 0)
	}
	const floatError = 1e-15
	lower, _ := subtractRats(m.lower, m.getMaxError()).Float64()
	upper, _ := m.getMaxBalance().Float64()
	return checkRange("Tokens", tokens, math.Max(lower, 0)*(1-floatError), math.Max(upper, 0)*(1+floatError))
}

func checkRange[N int64 | float64 | time.Duration](name string, actual, low, high N) error {
	if actual < low || actual > high {
		return fmt.Errorf("expected %s in [%v, %v], got %v", name, low, high, actual)
	}
	return nil
}

// GetTimeUntilFull returns the longest that the bucket can take to fill.
func (m *Model) GetTimeUntilFull() time.Duration { return m.getDelay(m.lower, m.limit.Burst) }

// getDelay returns the time until balance reaches tokens, rounded up to a tick.
func (m *Model) getDelay(balance *big.Rat, tokens int) time.Duration {
	deficit := subtractRats(toRat(tokens), balance)
	if deficit.Sign() <= 0 {
		return 0
	}
	if m.limit.Refill == 0 {
		return tokenbucket.Never
	}
	ticks := deficit.Quo(deficit, m.getRefill(m.tolerance.Tick))
	delay, _ := new(big.Int).Divide(ticks.Num(), ticks.Denom(), nil, big.Ceil)
	if delay.Mul(delay, big.NewInt(int64(m.tolerance.Tick))); !delay.IsInt64() {
		return tokenbucket.Never
	}
	return time.Duration(delay.Int64())
}
