// Package conformance is the test suite for the guarantees of every bucket and store.
// Each case declares the features that it requires, and runs on every subject that has them.
package conformance

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

// An Allower has the methods that every kind of bucket has.
type Allower interface {
	Allow() bool
	AllowN(n int) bool
	Tokens() float64
	Limit() tokenbucket.Limit
}

// A BasicBucket is a bucket without waiting or SetLimit.
type BasicBucket interface {
	Allower
	Take(n int) tokenbucket.Decision
	Refund(n int)
	Charge(n int)
}

// A Bucket has all the methods of atomicbucket.Bucket.
type Bucket interface {
	BasicBucket
	tokenbucket.LimitSetter
	Wait(ctx context.Context) error
	WaitN(ctx context.Context, n int) error
	Reserve(n int, maxWait time.Duration) (tokenbucket.Reservation, bool)
}

// A Constructor returns a full Bucket.
type Constructor func(tokenbucket.Limit, ...tokenbucket.Option) (Bucket, error)

// AdaptConstructor converts a constructor that returns a concrete type.
func AdaptConstructor[B Bucket](newBucket func(tokenbucket.Limit, ...tokenbucket.Option) (B, error)) Constructor {
	return func(limit tokenbucket.Limit, opts ...tokenbucket.Option) (Bucket, error) {
		return newBucket(limit, opts...)
	}
}

// A Store is a store with one limit for all keys.
type Store interface {
	tokenbucket.Store
	tokenbucket.Resetter
	tokenbucket.LimitSetter
}

// A StoreSubject is one kind of Store.
type StoreSubject struct {
	// New returns a store that reads clock, and shares no bucket with another store.
	New func(t *testing.T, limit tokenbucket.Limit, clock *exact.Clock) (Store, error)
	exact.Tolerance
	// RetriesWait means that tokenbucket.Wait retries Take, because the store has no queue.
	RetriesWait bool
}

// RunBucket runs the suite on the buckets that newBucket returns.
func RunBucket[B Bucket](t *testing.T, newBucket func(tokenbucket.Limit, ...tokenbucket.Option) (B, error)) {
	newBucketSubject(bucketFeatures, newBucket).runCases(t)
}

// RunBasicBucket runs the suite on buckets without waiting or SetLimit, at rates up to 10^9 a second.
func RunBasicBucket[B BasicBucket](t *testing.T, newBucket func(tokenbucket.Limit, ...tokenbucket.Option) (B, error)) {
	newBucketSubject(singleBucket|decisions, newBucket).runCases(t)
}

// RunRelaxedBucket runs the suite on buckets that may lose up to Burst/32 of their capacity.
func RunRelaxedBucket[B Allower](t *testing.T, newBucket func(tokenbucket.Limit, ...tokenbucket.Option) (B, error)) {
	newBucketSubject(singleBucket|highRates|relaxed, newBucket).runCases(t)
}

// RunStore runs the suite on a kind of store.
func RunStore(t *testing.T, s StoreSubject) {
	newLimiter := func(t *testing.T, limit tokenbucket.Limit, clock *exact.Clock) (limiter, error) {
		store, err := s.New(t, limit, clock)
		return limiter{store: store, LimitSetter: store}, err
	}
	features := storeFeatures
	if s.RetriesWait {
		features &^= storeQueue
	}
	subject{features: features, tolerance: s.Tolerance, newLimiter: newLimiter}.runCases(t)
}

// features is a set of capabilities that a subject has, or that a case requires.
type features uint

const (
	decisions    features = 1 << iota // Take, Refund and Charge, and no loss of capacity
	mutableLimit                      // SetLimit
	highRates                         // rates above 10^9 a second, and 290 years of idleness
	singleBucket                      // a constructor that takes options
	relaxed                           // a loss of up to Burst/32 of capacity
	queueing                          // the whole Bucket interface
	keyed                             // the tokenbucket.Store interface, Reset and Pause
	storeQueue                        // tokenbucket.Wait reserves its tokens on arrival
	limitPerKey                       // a LimitFunc
	oneLimit                          // a limit that the constructor and SetLimit validate

	noFeatures     features = 0
	bucketFeatures          = decisions | mutableLimit | highRates | singleBucket | queueing
	storeFeatures           = decisions | mutableLimit | highRates | keyed | storeQueue | oneLimit
)

type testCase struct {
	name     string
	requires features
	run      func(*testing.T, subject)
}

// A subject is one kind of limiter under test.
type subject struct {
	features   features
	tolerance  exact.Tolerance
	newLimiter func(*testing.T, tokenbucket.Limit, *exact.Clock) (limiter, error)
	newBucket  func(tokenbucket.Limit, ...tokenbucket.Option) (Allower, error) // nil for a store
}

func newBucketSubject[B Allower](features features, newBucket func(tokenbucket.Limit, ...tokenbucket.Option) (B, error)) subject {
	return subject{
		features:  features | oneLimit,
		tolerance: exact.InMemory,
		newLimiter: func(_ *testing.T, limit tokenbucket.Limit, clock *exact.Clock) (limiter, error) {
			bucket, err := newBucket(limit, tokenbucket.WithClock(clock.Now))
			return wrapBucket(bucket), err
		},
		newBucket: func(limit tokenbucket.Limit, opts ...tokenbucket.Option) (Allower, error) {
			return newBucket(limit, opts...)
		},
	}
}

func (s subject) hasFeatures(required features) bool { return s.features&required == required }

func (s subject) runCases(t *testing.T) {
	for _, c := range slices.Concat(amountCases, limitCases, randomCases, relaxedCases, concurrencyCases,
		waitCases, reserveCases, keyCases, storeWaitCases, combinedCases, perKeyCases) {
		if s.hasFeatures(c.requires) {
			t.Run(c.name, func(t *testing.T) {
				if s.hasFeatures(keyed) {
					t.Parallel() // overlaps the round trips of a remote store
				}
				c.run(t, s)
			})
		}
	}
}

// newAllower returns a full bucket. It requires singleBucket.
func (s subject) newAllower(t *testing.T, limit string, opts ...tokenbucket.Option) Allower {
	t.Helper()
	bucket, err := s.newBucket(MustParseLimit(limit), opts...)
	require.NoError(t, err)
	return bucket
}

// newQueueingBucket is the subject's Constructor. It requires queueing, as do the next two methods.
func (s subject) newQueueingBucket(limit tokenbucket.Limit, opts ...tokenbucket.Option) (Bucket, error) {
	bucket, err := s.newBucket(limit, opts...)
	return bucket.(Bucket), err
}

func (s subject) newFullBucket(t *testing.T, limit string, opts ...tokenbucket.Option) Bucket {
	t.Helper()
	return s.newAllower(t, limit, opts...).(Bucket)
}

func (s subject) newDrainedBucket(t *testing.T, limit string, opts ...tokenbucket.Option) Bucket {
	t.Helper()
	bucket := s.newFullBucket(t, limit, opts...)
	require.True(t, bucket.AllowN(bucket.Limit().Burst))
	return bucket
}
