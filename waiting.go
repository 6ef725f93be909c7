package tokenbucket

import (
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

// Errors of Wait and WaitN, to be matched with [errors.Is]. A wait returns them immediately,
// with no tokens taken, or when a new limit can no longer serve it.
var (
	// ErrExceedsBurst means that n is greater than Burst.
	ErrExceedsBurst = waitqueue.ErrExceedsBurst

	// ErrWouldExceedDeadline means that the tokens would be due after the context's
	// deadline. It also matches [context.DeadlineExceeded].
	ErrWouldExceedDeadline = waitqueue.ErrWouldExceedDeadline

	// ErrExhausted means that no wait would succeed: the limit never refills, or the
	// bucket's debt is at its maximum.
	ErrExhausted = waitqueue.ErrExhausted

	// ErrTooManyWaiters means that the bound set by [WithMaxWaiters] is reached.
	ErrTooManyWaiters = waitqueue.ErrTooManyWaiters
)

// A Reservation holds tokens that are due at a fixed time. It may be copied, and used
// from any goroutine. The zero Reservation is due and holds no tokens. A refused one
// holds no tokens and is never due.
type Reservation reservation

type reservation waitqueue.Reservation

// Delay returns how long after the call to Reserve the tokens are due, or [Never] if
// Reserve refused. It does not count down.
func (r Reservation) Delay() time.Duration { return (*waitqueue.Reservation)(&r).Delay() }

// Cancel refunds the tokens, except those that a later reservation's time depends on. It
// refunds nothing on a second call, once the reservation is due, or once a faster limit
// has earned its tokens.
func (r Reservation) Cancel() { (*waitqueue.Reservation)(&r).Cancel() }
