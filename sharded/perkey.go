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
	"github.com/tokenbucket-go/tokenbucket/internal/config"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// A PerKeyStore is a [Store] in which each key has its own limit, from a function that runs
// on every call. An error or an invalid limit from that function is the call's error, and
// changes nothing. Memory depends on the clients and limits in use, not on past ones.
//
// A new limit takes effect at the key's next call. Time already elapsed counts at the old
// rate, and the balance is kept, up to the new Burst. A bucket counts as full, and so gets
// all of a larger Burst, only once it has earned the largest Burst that it had since it was
// last full. A key that alternates between finite limits is therefore admitted at most the
// largest Burst + the highest rate × T in any period T, plus 2 ns of refill for each change
// of rate. A limit with Burst 0 denies every call while the balance goes on refilling; once
// that bucket is full, it records no Charge or Pause. Unlimited fills the bucket.
//
// Create one with [NewPerKeyStore]: the zero value is not usable.
type PerKeyStore struct {
	claimTaker
	clients  *bucketmap.Map
	getLimit tokenbucket.LimitFunc
}

// NewPerKeyStore returns an empty store. It takes the options of [New].
func NewPerKeyStore(getLimit tokenbucket.LimitFunc, opts ...tokenbucket.Option) (*PerKeyStore, error) {
	if getLimit == nil {
		return nil, errors.New("sharded: NewPerKeyStore: getLimit is nil")
	}
	cfg, err := config.Apply(config.Waiters|config.Clients, opts)
	if err != nil {
		return nil, err
	}
	s := &PerKeyStore{clients: bucketmap.NewPerKey(cfg, bucketmap.ShardSize), getLimit: getLimit}
	s.backend = bucketmap.NewBackend(s, s.clients, s.loadLimit)
	return s, nil
}

// loadLimit returns the valid limit of key.
func (s *PerKeyStore) loadLimit(ctx context.Context, key string) (bucketstate.Limit, error) {
	limit, err := s.getLimit(ctx, key)
	if err == nil {
		err = limit.Validate()
	}
	if err != nil {
		err = callerror.Mark(fmt.Errorf("sharded: getLimit: %w", err))
	}
	return bucketstate.Limit(limit), err
}

// Take is [Limiter.Take] under key's limit.
func (s *PerKeyStore) Take(ctx context.Context, key string, n int) (d tokenbucket.Decision, err error) {
	id := fingerprint.String(key)
	s.clients.Prefetch(id) // the cache misses overlap getLimit
	limit, err := s.loadLimit(ctx, key)
	if err == nil {
		state, outcome := s.clients.Take(id, &limit, n, bucketmap.ReadClock)
		setDecision(&d, state, outcome, n, s.clients.Clock())
	}
	return d, err
}

// Refund is [Limiter.Refund] under key's limit.
func (s *PerKeyStore) Refund(ctx context.Context, key string, n int) error {
	return s.addTokens(ctx, key, int64(max(n, 0)))
}

// Charge is [Limiter.Charge] under key's limit.
func (s *PerKeyStore) Charge(ctx context.Context, key string, n int) error {
	return s.addTokens(ctx, key, -int64(max(n, 0)))
}

func (s *PerKeyStore) addTokens(ctx context.Context, key string, tokens int64) error {
	limit, err := s.loadLimit(ctx, key)
	if err == nil {
		s.clients.Add(fingerprint.String(key), &limit, tokens)
	}
	return err
}

// Reset is [Limiter.Reset] under key's limit.
func (s *PerKeyStore) Reset(ctx context.Context, key string) error {
	limit, err := s.loadLimit(ctx, key)
	if err == nil {
		s.clients.Reset(fingerprint.String(key), &limit)
	}
	return err
}

// WaitN is [Limiter.WaitN] under key's limit. A sleeping waiter is rescheduled when another
// call for key finds a new limit.
func (s *PerKeyStore) WaitN(ctx context.Context, key string, n int) error {
	limit, err := s.loadLimit(ctx, key)
	if err == nil {
		err = s.clients.Wait(ctx, fingerprint.String(key), &limit, n)
	}
	return err
}

// Pause is [Store.Pause] under key's limit.
func (s *PerKeyStore) Pause(ctx context.Context, key string, duration time.Duration) error {
	limit, err := s.loadLimit(ctx, key)
	if err == nil {
		err = pauseKey(s.clients, key, &limit, duration)
	}
	return err
}

// Sweep is [Limiter.Sweep].
func (s *PerKeyStore) Sweep() { s.clients.Sweep() }

// Stats is [Limiter.Stats].
func (s *PerKeyStore) Stats() Stats { return getStats(s.clients) }
