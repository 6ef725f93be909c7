package sharded

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/callerror"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// A Store is a [Limiter] with string keys, as a [tokenbucket.Store]. Only WaitN blocks or
// uses its context, and Take, Refund, Charge and Reset never return an error.
type Store struct {
	claimTaker
	limiter Limiter[string]
}

// NewStore returns an empty store. It takes the options of [New].
func NewStore(limit tokenbucket.Limit, opts ...tokenbucket.Option) (*Store, error) {
	limiter, err := New[string](limit, opts...)
	if err != nil {
		return nil, err
	}
	s := &Store{limiter: *limiter}
	s.backend = bucketmap.NewBackend(s, limiter.clients, nil)
	return s, nil
}

// Take is [Limiter.Take].
func (s *Store) Take(_ context.Context, key string, n int) (d tokenbucket.Decision, _ error) {
	state, outcome := s.limiter.clients.Take(fingerprint.String(key), nil, n, bucketmap.ReadClock)
	setDecision(&d, state, outcome, n, s.limiter.clients.Clock())
	return d, nil
}

// Refund is [Limiter.Refund].
func (s *Store) Refund(_ context.Context, key string, n int) error {
	s.limiter.Refund(key, n)
	return nil
}

// Charge is [Limiter.Charge].
func (s *Store) Charge(_ context.Context, key string, n int) error {
	s.limiter.Charge(key, n)
	return nil
}

// Reset is [Limiter.Reset].
func (s *Store) Reset(_ context.Context, key string) error {
	s.limiter.Reset(key)
	return nil
}

// WaitN is [Limiter.WaitN].
func (s *Store) WaitN(ctx context.Context, key string, n int) error {
	return s.limiter.WaitN(ctx, key, n)
}

// Pause lowers key's balance so that no token, for a waiter or a new caller, is due
// within duration. See [tokenbucket.Pause].
func (s *Store) Pause(_ context.Context, key string, duration time.Duration) error {
	return pauseKey(s.limiter.clients, key, nil, duration)
}

func pauseKey(clients *bucketmap.Map, key string, limit *bucketstate.Limit, duration time.Duration) error {
	if duration <= 0 {
		return nil
	}
	switch clients.Pause(fingerprint.String(key), limit, duration) {
	case bucketstate.Exhausted:
		return fmt.Errorf("sharded: Pause for %v requires a limit with a positive, finite rate: %w", duration, errors.ErrUnsupported)
	case bucketstate.MapFull:
		return callerror.Mark(fmt.Errorf("sharded: Pause for %v cannot add a client: the store is at WithMaxClients", duration))
	}
	return nil
}

// Limit is [Limiter.Limit].
func (s *Store) Limit() tokenbucket.Limit { return s.limiter.Limit() }

// SetLimit is [Limiter.SetLimit].
func (s *Store) SetLimit(limit tokenbucket.Limit) error { return s.limiter.SetLimit(limit) }

// Sweep is [Limiter.Sweep].
func (s *Store) Sweep() { s.limiter.Sweep() }

// Stats is [Limiter.Stats].
func (s *Store) Stats() Stats { return s.limiter.Stats() }
