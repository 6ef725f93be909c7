package tokenbucket

// This file calls the optional interfaces on a Store that may lack them.

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Pause lowers key's balance in store so that its next token is due no sooner than
// duration from now. The bucket then refills from empty. Pause never raises a balance, so
// pauses overlap and do not add up, and a duration of zero or less does nothing.
//
// The error matches [errors.ErrUnsupported] if store is not a [Pauser], or if its limit
// is unlimited or never refills.
func Pause(ctx context.Context, store Store, key string, duration time.Duration) error {
	if pauser, ok := store.(Pauser); ok {
		return pauser.Pause(ctx, key, duration)
	}
	return newUnsupportedError(store, "Pause")
}

func resetKey(ctx context.Context, store Store, key string) error {
	if resetter, ok := store.(Resetter); ok {
		return resetter.Reset(ctx, key)
	}
	return newUnsupportedError(store, "Reset")
}

func setStoreLimit(store Store, limit Limit) error {
	if setter, ok := store.(LimitSetter); ok {
		return setter.SetLimit(limit)
	}
	return newUnsupportedError(store, "SetLimit")
}

// getStoreLimit returns the zero Limit if store has no single limit.
func getStoreLimit(store Store) Limit {
	if getter, ok := store.(LimitGetter); ok {
		return getter.Limit()
	}
	return Limit{}
}

func sweepStore(store Store) {
	if sweeper, ok := store.(Sweeper); ok {
		sweeper.Sweep()
	}
}

func getPartition(store Store, key string) string {
	if partitioner, ok := store.(Partitioner); ok {
		return partitioner.Partition(key)
	}
	return ""
}

// isRemote reports whether store declares that its calls cost a round trip.
func isRemote(store Store) bool {
	taker, ok := store.(ClaimTaker)
	return ok && taker.IsRemote()
}

func newUnsupportedError(store Store, method string) error {
	return fmt.Errorf("tokenbucket: %T has no %s method: %w", store, method, errors.ErrUnsupported)
}
