package sharded

import (
	"fmt"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
)

// WithMaxClients caps the number of clients held, by default at 4,194,304.
//
// At the cap, a new client evicts others from its shard. Full buckets go first. If there are
// almost none, the fullest sixteenth are displaced, and start again from full. A client with
// waiters is never displaced, so the cap is exceeded if no other is found.
func WithMaxClients(n int) tokenbucket.Option {
	return func(c *config.Config) error {
		if n < 1 {
			return fmt.Errorf("sharded: WithMaxClients(%d): n is less than 1", n)
		}
		c.MaxClients = n
		return c.Require(config.Clients, "WithMaxClients")
	}
}

// WithDenyWhenFull makes a limiter at its cap deny new clients and displace none. It suits
// login guards, where a flood of keys must not refill an attacker's bucket.
//
// A new client is added once a full bucket is found, in its own shard or one other.
// RetryAfter estimates when, and Wait sleeps until then. Meanwhile Reserve refuses the
// client, Pause fails, and a Charge is not recorded.
func WithDenyWhenFull() tokenbucket.Option {
	return func(c *config.Config) error {
		c.DenyWhenFull = true
		return c.Require(config.Clients, "WithDenyWhenFull")
	}
}
