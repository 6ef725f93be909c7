// Package config collects the options given to a limiter's constructor.
package config

import (
	"fmt"
	"math"
	"time"
)

const defaultMaxClients = 1 << 22

// NoBound is the default MaxWaiters.
const NoBound = math.MaxInt

// Features is a set of the capabilities that options depend on.
type Features uint8

// The features of a limiter.
const (
	Waiters Features = 1 << iota // it has a wait queue
	Clients                      // it has a bucket per client
)

// Config is what the options set.
type Config struct {
	Now          func() time.Time
	MaxWaiters   int
	MaxClients   int
	DenyWhenFull bool

	features Features
}

// Require returns an error that names option unless the limiter has feature.
func (c *Config) Require(feature Features, option string) error {
	switch {
	case c.features&feature != 0:
		return nil
	case feature == Waiters:
		return fmt.Errorf("tokenbucket: %s applies only to a limiter with a Wait method", option)
	}
	return fmt.Errorf("tokenbucket: %s applies only to a limiter with a bucket per client", option)
}

var defaults = Config{MaxWaiters: NoBound, MaxClients: defaultMaxClients}

// Apply returns the configuration of a limiter that has features. The caller must not modify it.
func Apply[Option ~func(*Config) error](features Features, options []Option) (*Config, error) {
	if len(options) == 0 {
		return &defaults, nil
	}
	c := new(defaults)
	c.features = features
	for i, option := range options {
		if option == nil {
			return nil, fmt.Errorf("tokenbucket: opts[%d] is nil", i)
		}
		if err := option(c); err != nil {
			return nil, err
		}
	}
	return c, nil
}
