package redisbucket

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/callerror"
)

// A PerKeyStore is a [Store] whose limit is looked up for each call. It has the same
// guarantees and the same stored format, and calls under different limits share round trips.
//
// When a key's limit changes, its balance is settled at the old rate and kept, up to the
// new Burst. A key that alternates between limits gets at most the largest Burst + the
// highest rate × T. Under a limit with Burst 0, Take is denied without a round trip, and
// Refund, Charge, Reset and Pause apply to the stored bucket, if it is not yet full.
//
// An error or an invalid limit from the lookup is that call's error, and is not
// an outage for a [tokenbucket.Fallback].
type PerKeyStore struct {
	baseStore
}

// NewPerKey is [New] with a limit for each key. getLimit runs on each call, so it should
// read from memory. The store's timeout does not cover it.
func NewPerKey(client redis.UniversalClient, name string, getLimit tokenbucket.LimitFunc, opts ...Option) (*PerKeyStore, error) {
	if getLimit == nil {
		return nil, errors.New("redisbucket: getLimit is nil")
	}
	s := new(PerKeyStore)
	if err := s.initialize(client, name, opts); err != nil {
		return nil, err
	}
	s.limits = &limitLookup{lookUp: getLimit, seed: maphash.MakeSeed()}
	return s, nil
}

// A limitLookup converts the results of a LimitFunc, through a direct-mapped cache of fixed size.
type limitLookup struct {
	lookUp tokenbucket.LimitFunc
	seed   maphash.Seed
	cache  [4096]atomic.Pointer[scriptLimit]
}

func (l *limitLookup) getLimit(ctx context.Context, key string) (*scriptLimit, error) {
	limit, err := l.lookUp(ctx, key)
	if err == nil {
		slot := &l.cache[maphash.Comparable(l.seed, limit)%uint64(len(l.cache))]
		if cached := slot.Load(); cached != nil && cached.limit == limit {
			return cached, nil
		}
		if err = limit.Validate(); err == nil {
			converted := newScriptLimit(limit)
			slot.Store(converted)
			return converted, nil
		}
	}
	return nil, callerror.Mark(fmt.Errorf("getLimit: %w", err))
}
