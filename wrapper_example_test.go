package tokenbucket_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// A prefixedStore puts each key of a shared store in a namespace.
type prefixedStore struct {
	inner  tokenbucket.Store
	prefix string
}

func (s prefixedStore) Take(ctx context.Context, key string, n int) (tokenbucket.Decision, error) {
	return s.inner.Take(ctx, s.prefix+key, n)
}

func (s prefixedStore) Refund(ctx context.Context, key string, n int) error {
	return s.inner.Refund(ctx, s.prefix+key, n)
}

func (s prefixedStore) Charge(ctx context.Context, key string, n int) error {
	return s.inner.Charge(ctx, s.prefix+key, n)
}

func (s prefixedStore) Resolve(ctx context.Context, key string) (string, tokenbucket.Store, error) {
	tier, resolved, err := tokenbucket.Resolve(ctx, s.inner, s.prefix+key)
	return tier, prefixedStore{resolved, s.prefix}, err
}

func (s prefixedStore) WaitN(ctx context.Context, key string, n int) error {
	return tokenbucket.Wait(ctx, s.inner, s.prefix+key, n)
}

func (s prefixedStore) Pause(ctx context.Context, key string, duration time.Duration) error {
	return tokenbucket.Pause(ctx, s.inner, s.prefix+key, duration)
}

func (s prefixedStore) Reset(ctx context.Context, key string) error {
	if resetter, ok := s.inner.(tokenbucket.Resetter); ok {
		return resetter.Reset(ctx, s.prefix+key)
	}
	return errors.ErrUnsupported
}

func (s prefixedStore) SetLimit(limit tokenbucket.Limit) error {
	if setter, ok := s.inner.(tokenbucket.LimitSetter); ok {
		return setter.SetLimit(limit)
	}
	return errors.ErrUnsupported
}

func (s prefixedStore) Sweep() {
	if sweeper, ok := s.inner.(tokenbucket.Sweeper); ok {
		sweeper.Sweep()
	}
}

func (s prefixedStore) Partition(key string) string {
	if partitioner, ok := s.inner.(tokenbucket.Partitioner); ok {
		return partitioner.Partition(s.prefix + key)
	}
	return ""
}

// CanTakeWith requires equal prefixes, so that distinct claims stay distinct when unwrapped.
func (s prefixedStore) CanTakeWith(other tokenbucket.Store) bool {
	taker, isTaker := s.inner.(tokenbucket.ClaimTaker)
	wrapper, isWrapper := other.(prefixedStore)
	return isTaker && isWrapper && wrapper.prefix == s.prefix && taker.CanTakeWith(wrapper.inner)
}

func (s prefixedStore) IsRemote() bool {
	taker, ok := s.inner.(tokenbucket.ClaimTaker)
	return ok && taker.IsRemote()
}

func (s prefixedStore) TakeClaims(ctx context.Context, claims []tokenbucket.Claim, decisions []tokenbucket.Decision, checkOnly bool) (int, error) {
	unwrapped := slices.Clone(claims)
	for i, claim := range claims {
		unwrapped[i].Store, unwrapped[i].Key = claim.Store.(prefixedStore).inner, s.prefix+claim.Key
	}
	return s.inner.(tokenbucket.ClaimTaker).TakeClaims(ctx, unwrapped, decisions, checkOnly)
}

// A wrapper that forwards the optional interfaces hides nothing of the store inside it.
func ExampleStore_wrapper() {
	tiers := tokenbucket.Must(tokenbucket.NewTiers(
		map[string]tokenbucket.Limit{"free": tokenbucket.PerHour(1, 10)},
		func(context.Context, string) (string, error) { return "free", nil },
		func(_ string, limit tokenbucket.Limit) (*sharded.Store, error) { return sharded.NewStore(limit) },
	))
	ctx := context.Background()
	tier, store, err := tokenbucket.Resolve(ctx, prefixedStore{tiers, "search:"}, "alice")
	fmt.Println(tier, err)

	tokenbucket.Must(store.Take(ctx, "alice", 3))
	fmt.Println(tokenbucket.Must(tiers.Take(ctx, "search:alice", 0)).Remaining)
	// Output:
	// free <nil>
	// 7
}
