package bucketstate

import (
	"math"
	"math/bits"
	"time"
)

// An Outcome is the result of an operation. Every error and Decision derives from it.
type Outcome uint8

const (
	// Granted means that the operation was applied.
	Granted Outcome = iota
	// Insufficient means that the tokens are not available within the operation's maxWait.
	Insufficient
	// InvalidCount means that n is negative or above Burst.
	InvalidCount
	// Exhausted means that a Borrow cannot be repaid: the limit never refills, or the
	// debt would exceed maxDebt. For CapBalance it means that the limit has no finite, positive rate.
	Exhausted
	// MapFull means that the operation needs a new client in a map that is at its cap.
	MapFull
	// Queued means that the operation was not applied, and must go through the bucket's wait queue.
	Queued
	// Retry means that the operation must be repeated, on an exact clock reading.
	Retry
)

// An Operation is a request to a bucket.
type Operation struct {
	kind     operationKind
	tokens   int64
	duration time.Duration // for kindRefundLoan, a clock reading
}

type operationKind uint8

// The kinds that take tokens come first, up to kindBorrow.
const (
	kindTake operationKind = iota
	kindCheck
	kindBorrow
	kindAdd
	kindRefundLoan
	kindFill
	kindCap
)

// Take removes n tokens if they are available.
func Take(n int) Operation { return Operation{kind: kindTake, tokens: int64(n)} }

// Check has the outcome of Take(n), and removes nothing.
func Check(n int) Operation { return Operation{kind: kindCheck, tokens: int64(n)} }

// Peek changes nothing.
func Peek() Operation { return Take(0) }

// Borrow removes n tokens if the balance is then back to zero within maxWait.
func Borrow(n int, maxWait time.Duration) Operation { return Operation{kindBorrow, int64(n), maxWait} }

// Add adds tokens, which may be negative, as far as Burst or maxDebt.
func Add(tokens int64) Operation { return Operation{kind: kindAdd, tokens: tokens} }

// NoDueTime is the due time of a loan that ends when the balance is no longer negative.
const NoDueTime = math.MinInt64

// RefundLoan adds tokens that were borrowed, unless they are due by now. Others may then
// have spent a full bucket.
func RefundLoan(tokens, due int64) Operation {
	return Operation{kindRefundLoan, tokens, time.Duration(due)}
}

// Fill sets the balance to Burst minus owed.
func Fill(owed int64) Operation { return Operation{kind: kindFill, tokens: owed} }

// CapBalance lowers the balance to at most tokens plus the refill of offset, which may be negative.
func CapBalance(tokens int64, offset time.Duration) Operation {
	return Operation{kindCap, tokens, offset}
}

// IsNonzeroCheck reports whether op is a Check of at least one token.
func (op Operation) IsNonzeroCheck() bool { return op.kind == kindCheck && op.tokens > 0 }

// IsCapBalance reports whether op is a CapBalance.
func (op Operation) IsCapBalance() bool { return op.kind == kindCap }

// A Result describes an applied operation. At four words, it stays in registers.
type Result struct {
	// State is the bucket after a Take, Check or Borrow, and before any other operation.
	State   State
	Outcome Outcome
}

// Apply returns the word that follows w under op, and the result. If mayLag is set, the
// instant may come from a clock reading that lags or is older than w, and so every denial
// and CapBalance has the outcome Retry. Otherwise it must be exact, and read after w was loaded.
func (i Instant) Apply(w Word, op Operation, mayLag bool) (Word, Result) {
	state := i.Read(w)
	if op.kind > kindBorrow {
		balance, outcome := state.applyAdjustment(op, mayLag)
		if balance != state.balance {
			w = i.pack(balance)
		}
		return w, Result{state, outcome}
	}

	switch {
	case uint64(op.tokens) > uint64(i.scale.limit.Burst):
		return w, Result{state, InvalidCount}
	case op.tokens == 0 || !i.scale.hasBalance():
		return w, Result{state, Granted}
	}
	after := state.SubtractTokens(op.tokens)
	switch isGranted := after.isRepaidWithin(op.duration); {
	case isGranted && op.kind == kindCheck:
		return w, Result{state, Granted}
	case isGranted:
		return i.pack(after.balance), Result{after, Granted}
	case mayLag:
		return w, Result{state, Retry}
	case op.kind == kindBorrow && !after.isRepaidWithin(Never):
		return w, Result{state, Exhausted}
	case state.balance < i.scale.token:
		w |= drained
	}
	return w, Result{state, Insufficient}
}

// isRepaidWithin reports whether the debt, if any, is at most maxDebt and ends within maxWait.
func (s State) isRepaidWithin(maxWait time.Duration) bool {
	if s.balance >= 0 || maxWait <= 0 || s.balance < -s.scale.toUnits(s.scale.maxDebt) {
		return s.balance >= 0
	}
	// At a rate of a unit a nanosecond or more, most cases need no division.
	return s.scale.rate >= 1<<63 && -s.balance <= int64(maxWait) || s.timeUntilBalance(0) <= min(maxWait, Never-1)
}

// applyAdjustment returns the balance after an Add, RefundLoan, Fill or CapBalance.
func (s State) applyAdjustment(op Operation, mayLag bool) (int64, Outcome) {
	scale := s.scale
	maxChange := scale.maxDebt + scale.burst>>scale.fractionBits
	amount := scale.toUnits(min(max(op.tokens, -maxChange), maxChange))
	var balance int64
	switch {
	case op.kind == kindRefundLoan && s.Time() >= int64(op.duration) && (op.duration != NoDueTime || s.balance >= 0):
		return s.balance, Granted
	case op.kind == kindAdd || op.kind == kindRefundLoan:
		balance = s.balance + amount
	case op.kind == kindFill:
		balance = scale.burst - amount
	case scale.rate == 0:
		return s.balance, Exhausted
	case mayLag: // a pause dated by a lagging reading would end early
		return s.balance, Retry
	default:
		balance = min(s.balance, amount+s.countEarnedDuring(op.duration))
	}
	return min(max(balance, -scale.toUnits(scale.maxDebt)), scale.burst), Granted
}

// countEarnedDuring returns the units earned in the next |offset|, with the sign of offset.
// It saturates above any balance.
func (s State) countEarnedDuring(offset time.Duration) int64 {
	nanoseconds := uint64(max(offset, -max(offset, -math.MaxInt64))) // the absolute value, saturating
	nanoseconds = min(nanoseconds, math.MaxUint64>>s.scale.rateShift)
	_, remainder := s.scale.countEarned(s.elapsed)
	hi, lo := bits.Mul64(nanoseconds<<s.scale.rateShift, s.scale.rate)
	_, carry := bits.Add64(lo, remainder, 0)
	units := int64(min(hi+carry, 1<<epochBits))
	if offset < 0 {
		return -units
	}
	return units
}
