package sharded_test

import (
	"context"
	"testing"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func TestBucketConforms(t *testing.T) { conformance.RunBucket(t, conformance.NewKeyedBucket) }

// A limiterKey calls the methods of a Limiter itself, several of which bypass the Bucket handle.
type limiterKey struct{ *sharded.Limiter[int] }

func (l limiterKey) Allow() bool                            { return l.Limiter.Allow(1) }
func (l limiterKey) AllowN(n int) bool                      { return l.Limiter.AllowN(1, n) }
func (l limiterKey) Take(n int) tokenbucket.Decision        { return l.Limiter.Take(1, n) }
func (l limiterKey) Tokens() float64                        { return l.Limiter.Tokens(1) }
func (l limiterKey) Refund(n int)                           { l.Limiter.Refund(1, n) }
func (l limiterKey) Charge(n int)                           { l.Limiter.Charge(1, n) }
func (l limiterKey) Wait(ctx context.Context) error         { return l.Limiter.Wait(ctx, 1) }
func (l limiterKey) WaitN(ctx context.Context, n int) error { return l.Limiter.WaitN(ctx, 1, n) }

func (l limiterKey) Reserve(n int, maxWait time.Duration) (tokenbucket.Reservation, bool) {
	return l.Limiter.Reserve(1, n, maxWait)
}

func TestLimiterConforms(t *testing.T) {
	conformance.RunBucket(t, func(limit tokenbucket.Limit, opts ...tokenbucket.Option) (limiterKey, error) {
		limiter, err := sharded.New[int](limit, opts...)
		return limiterKey{limiter}, err
	})
}

func TestStoreConforms(t *testing.T) {
	conformance.RunStore(t, conformance.StoreSubject{
		New: func(_ *testing.T, limit tokenbucket.Limit, clock *exact.Clock) (conformance.Store, error) {
			return sharded.NewStore(limit, tokenbucket.WithClock(clock.Now))
		},
		Tolerance: exact.InMemory,
	})
}

func TestPerKeyStoreConforms(t *testing.T) {
	tolerance := exact.InMemory
	tolerance.KeepsLargestBurst = true
	conformance.RunPerKeyStore(t, conformance.PerKeySubject{
		New: func(_ *testing.T, getLimit tokenbucket.LimitFunc, clock *exact.Clock) (tokenbucket.Store, error) {
			return sharded.NewPerKeyStore(getLimit, tokenbucket.WithClock(clock.Now))
		},
		Tolerance: tolerance,
	})
}
