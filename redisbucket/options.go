package redisbucket

import (
	"errors"
	"fmt"
	"time"
)

const defaultTimeout = 500 * time.Millisecond

// An Option configures [New] or [NewPerKey].
type Option interface{ apply(*config) error }

type config struct {
	timeout       time.Duration
	secret        string
	leaseDuration time.Duration // 0 without leases
}

type optionFunc func(*config) error

func (f optionFunc) apply(c *config) error { return f(c) }

// WithTimeout sets how long a call waits for the server before it fails with
// [ErrTimeout]. The default is 500 ms. Calls in one batch share the deadline of the
// first, so a call can time out up to a tenth sooner.
func WithTimeout(timeout time.Duration) Option {
	return optionFunc(func(c *config) error {
		if timeout <= 0 {
			return fmt.Errorf("redisbucket: WithTimeout: timeout = %v is not positive", timeout)
		}
		c.timeout = timeout
		return nil
	})
}

// WithSecret mixes secret into the hash of every key. Without it, someone who can
// read the server can test guesses, such as addresses, against the hashes, and
// someone who knows the store's name can search for keys that share a slot.
// Processes share buckets only if they have the same secret.
func WithSecret(secret string) Option {
	return optionFunc(func(c *config) error {
		if secret == "" {
			return errors.New("redisbucket: WithSecret: secret is empty")
		}
		c.secret = secret
		return nil
	})
}

// WithLeases makes the store prepay blocks of a busy key's tokens, and admit Take from
// them with no round trip, lock or allocation. A block is valid for one term: duration,
// or the time to earn Burst/16 if that is shorter. duration is from 2 ms to 1 minute.
//
// Processes with the same limit, with leases or without, still admit at most
// Burst + rate × T between them. In exchange, for a key with 16 or more admissions
// in a term in this process:
//
//   - Take can be denied while another process holds unused tokens. A process holds at
//     most two blocks of at most Burst/32 each, and loses what it does not use.
//   - The balance stays one term's refill below Burst.
//   - Once the bucket runs short, Take is denied locally for up to a quarter of a term.
//   - Another process's Pause, Reset or SetLimit, and any Charge, takes up to one term to show.
//   - Decision.Remaining and Decision.ResetAfter are estimates.
//
// Other keys, combined claims and WaitN behave as without leases. So does a limit that never
// refills or has a term under 2 ms, and a server that takes over half a term to answer.
func WithLeases(duration time.Duration) Option {
	return optionFunc(func(c *config) error {
		if duration < minLeaseTerm || duration > maxLeaseTerm {
			return fmt.Errorf("redisbucket: WithLeases: duration = %v is not between %v and %v", duration, minLeaseTerm, maxLeaseTerm)
		}
		c.leaseDuration = duration
		return nil
	})
}
