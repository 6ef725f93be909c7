package waitqueue

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// The causes of a failed wait, documented where package tokenbucket exports them.
var (
	ErrExceedsBurst        = errors.New("tokenbucket: n exceeds Burst")
	ErrWouldExceedDeadline = fmt.Errorf("tokenbucket: the wait exceeds the context deadline: %w", context.DeadlineExceeded)
	ErrExhausted           = errors.New("tokenbucket: the limit is exhausted")
	ErrTooManyWaiters      = errors.New("tokenbucket: the number of waiters is at WithMaxWaiters")
)

// A waitError gives the values of one call, and matches its cause.
type waitError struct {
	message string
	cause   error
}

func (e *waitError) Error() string { return "tokenbucket: " + e.message }
func (e *waitError) Unwrap() error { return e.cause }

// errExhaustedBeforeDeadline is the cause of an endless wait under a deadline, which is both.
var errExhaustedBeforeDeadline = errors.Join(ErrExhausted, ErrWouldExceedDeadline)

// NewCountError returns the error of a wait for an n that is negative or above burst.
func NewCountError(n, burst int) error {
	if n < 0 {
		return fmt.Errorf("tokenbucket: n = %d is negative", n)
	}
	return &waitError{fmt.Sprintf("n = %d exceeds Burst = %d", n, burst), ErrExceedsBurst}
}

// NewDelayError returns the error of a wait for n tokens whose delay is Never, or exceeds
// timeout, which is a result of [GetTimeout].
func NewDelayError(n int, delay, timeout time.Duration) error {
	if delay == never {
		return newExhaustedError(n, "the limit does not refill, or its debt is at the maximum", timeout)
	}
	message := fmt.Sprintf("wait of %v for n = %d exceeds the context deadline in %v", delay, n, timeout)
	return &waitError{message, ErrWouldExceedDeadline}
}

func newExhaustedError(n int, reason string, timeout time.Duration) error {
	err := &waitError{fmt.Sprintf("n = %d will never be available: %s", n, reason), ErrExhausted}
	if timeout != never {
		err.cause = errExhaustedBeforeDeadline
	}
	return err
}

// GetTimeout converts the results of a context's Deadline to the time left, or Never.
func GetTimeout(deadline time.Time, hasDeadline bool) time.Duration {
	if hasDeadline {
		return min(max(time.Until(deadline), 0), never-1)
	}
	return never
}

func newQueueFullError(maxWaiters int) error {
	return &waitError{fmt.Sprintf("the number of waiters is at WithMaxWaiters(%d)", maxWaiters), ErrTooManyWaiters}
}
