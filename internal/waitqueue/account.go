package waitqueue

import (
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
)

// An Account is the balance of the bucket that a Queue serves. Each method is atomic,
// and none calls back into the Queue.
type Account interface {
	// Borrow takes n tokens, into debt if they are earned within maxWait.
	// It changes nothing unless the outcome is Granted.
	Borrow(n int, maxWait time.Duration) Loan

	// Add changes the balance, as far as Burst or MaxDebt, and returns the whole
	// tokens by which it fell.
	Add(tokens int64) (charged int64)

	// RefundLoan adds tokens if the time is before due or, for NoDueTime, if the balance is
	// negative. Checking that atomically keeps a suspended cancellation from refunding earned tokens.
	RefundLoan(tokens, due int64)

	// CapBalance lowers the balance to at most tokens plus the refill of offset, as far as
	// MaxDebt. Both may be negative. It is Exhausted unless the rate is positive and finite.
	CapBalance(tokens int64, offset time.Duration) bucketstate.Outcome

	// Debt returns the tokens owed, rounded up.
	Debt() int64

	// TimeUntilDebt returns how long until the debt is at most owed tokens, and the
	// bounds of the limit that this was computed under.
	TimeUntilDebt(owed int64) (time.Duration, LimitBounds)
}

// A Loan is the result of [Account.Borrow].
type Loan struct {
	// Outcome is Granted, Insufficient (Delay exceeds maxWait), InvalidCount, Exhausted or MapFull.
	Outcome bucketstate.Outcome
	Now     int64         // the clock reading, if the outcome is Granted with a Delay
	Delay   time.Duration // until the tokens are earned; for MapFull, until there may be capacity
	Burst   int
}

// LimitBounds are the properties of a limit that decide which waiters it can serve.
type LimitBounds struct {
	Burst    int64
	MaxDebt  int64         // in tokens; MaxInt64 if the bucket is unlimited
	FillTime time.Duration // from empty to full
}

// A WordAccount is the Account of a word. It applies an operation to that word atomically.
type WordAccount func(bucketstate.Operation) bucketstate.Result

// Borrow implements [Account].
func (apply WordAccount) Borrow(n int, maxWait time.Duration) Loan {
	result := apply(bucketstate.Borrow(n, maxWait))
	loan := Loan{Outcome: result.Outcome, Now: result.State.Time(), Burst: result.State.Limit().Burst}
	switch {
	case result.Outcome == bucketstate.Granted && n > 0:
		loan.Delay = result.State.TimeUntilTokens(0)
	case result.Outcome == bucketstate.Insufficient:
		loan.Delay = result.State.TimeUntilTokens(int64(n))
	case result.Outcome == bucketstate.MapFull:
		loan.Delay = result.State.CapacityDelay()
	}
	return loan
}

// Add implements [Account].
func (apply WordAccount) Add(tokens int64) (charged int64) {
	if result := apply(bucketstate.Add(tokens)); result.Outcome == bucketstate.Granted {
		charged = min(max(-tokens, 0), result.State.CountChargeable())
	}
	return charged
}

// RefundLoan implements [Account].
func (apply WordAccount) RefundLoan(tokens, due int64) { apply(bucketstate.RefundLoan(tokens, due)) }

// CapBalance implements [Account].
func (apply WordAccount) CapBalance(tokens int64, offset time.Duration) bucketstate.Outcome {
	return apply(bucketstate.CapBalance(tokens, offset)).Outcome
}

// Debt implements [Account].
func (apply WordAccount) Debt() int64 { return apply(bucketstate.Peek()).State.Debt() }

// TimeUntilDebt implements [Account].
func (apply WordAccount) TimeUntilDebt(owed int64) (time.Duration, LimitBounds) {
	state := apply(bucketstate.Peek()).State
	return state.TimeUntilTokens(-owed), LimitBounds{int64(state.Limit().Burst), state.MaxDebt(), state.FillTime()}
}
