package tokenbucket

import (
	"errors"
	"fmt"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/config"
)

// An Option configures a limiter in its constructor, which returns an error if the
// option is invalid or does not apply to that limiter.
type Option option

type option func(*config.Config) error

// WithClock makes a limiter read the time from now, which must be safe for concurrent use.
// A reading earlier than one that the limiter has seen counts as that later one. A forward
// step of over 200 years counts as 100, and the clock stops once 292 years are counted.
// Waiters still sleep on the runtime's timers, and call now when they wake.
//
// Tests inside a [testing/synctest] bubble need no option: a limiter created there
// follows the bubble's time.
func WithClock(now func() time.Time) Option {
	return func(c *config.Config) error {
		if now == nil {
			return errors.New("tokenbucket: WithClock: now is nil")
		}
		c.Now = now
		return nil
	}
}

// WithMaxWaiters lets at most n callers sleep on one bucket, or on one client's bucket.
// Beyond that, Wait fails immediately with [ErrTooManyWaiters]. By default there is no bound.
func WithMaxWaiters(n int) Option {
	return func(c *config.Config) error {
		if n < 0 {
			return fmt.Errorf("tokenbucket: WithMaxWaiters(%d): n is negative", n)
		}
		c.MaxWaiters = n
		return c.Require(config.Waiters, "WithMaxWaiters")
	}
}
