package conformance

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

// key is the key of the cases that need only one. A single bucket ignores it.
const key = "client"

// A limiter is a bucket or a store behind one set of methods.
type limiter struct {
	bucket                  Allower           // nil for a store
	store                   tokenbucket.Store // nil without the decisions feature
	tokenbucket.LimitSetter                   // nil without the mutableLimit feature
}

func wrapBucket(bucket Allower) limiter {
	l := limiter{bucket: bucket}
	l.LimitSetter, _ = bucket.(tokenbucket.LimitSetter)
	if basic, ok := bucket.(BasicBucket); ok {
		l.store = bucketStore{basic}
	}
	return l
}

// allowN calls AllowN on a bucket, and Take on a store.
func (l limiter) allowN(key string, n int) (bool, error) {
	if l.bucket != nil {
		return l.bucket.AllowN(n), nil
	}
	decision, err := l.store.Take(context.Background(), key, n)
	return decision.Allowed, err
}

// A bucketStore maps every key to one bucket.
type bucketStore struct{ bucket BasicBucket }

func (s bucketStore) Take(_ context.Context, _ string, n int) (tokenbucket.Decision, error) {
	return s.bucket.Take(n), nil
}

func (s bucketStore) Refund(_ context.Context, _ string, n int) error {
	s.bucket.Refund(n)
	return nil
}

func (s bucketStore) Charge(_ context.Context, _ string, n int) error {
	s.bucket.Charge(n)
	return nil
}

// A fixture is a limiter on a manual clock. Its methods check every result against the
// exact model, so a case asserts only the result that it is named for.
type fixture struct {
	TestingT
	limiter
	subject subject
	clock   *exact.Clock
	limit   tokenbucket.Limit
	models  map[string]*exact.Model
	unused  *exact.Model // the model of every key that is not in models
}

// runOnFixture returns a case that calls run with a new fixture for each limit.
func runOnFixture(run func(*fixture), limits ...string) func(*testing.T, subject) {
	return func(t *testing.T, s subject) {
		for _, limit := range limits {
			run(s.newFixture(t, MustParseLimit(limit), new(exact.Clock)))
		}
	}
}

func (s subject) newFixture(t *testing.T, limit tokenbucket.Limit, clock *exact.Clock) *fixture {
	l, err := s.newLimiter(t, limit, clock)
	require.NoError(t, err)
	return s.attachModel(t, l, limit, clock)
}

func (s subject) attachModel(t TestingT, l limiter, limit tokenbucket.Limit, clock *exact.Clock) *fixture {
	return &fixture{t, l, s, clock, limit, map[string]*exact.Model{}, exact.NewModel(limit, s.tolerance)}
}

func (f *fixture) getModel(key string) *exact.Model {
	if f.models[key] == nil {
		f.models[key] = new(*f.unused)
	}
	return f.models[key]
}

func (f *fixture) allow(key string, n int) bool {
	f.Helper()
	if f.bucket == nil {
		return f.take(key, n).Allowed
	}
	allowed := f.bucket.AllowN(n)
	require.NoError(f, f.getModel(key).CheckAllow(n, allowed), "AllowN at %v under %v", f.clock.Elapsed(), f.limit)
	return allowed
}

func (f *fixture) take(key string, n int) tokenbucket.Decision {
	f.Helper()
	decision, err := f.store.Take(context.Background(), key, n)
	require.NoError(f, err)
	require.NoError(f, f.getModel(key).CheckDecision(n, decision),
		"Take(%d) at %v under %v returned %+v", n, f.clock.Elapsed(), f.limit, decision)
	return decision
}

// getTokens calls Tokens on a bucket, and Take(0) on a store.
func (f *fixture) getTokens(key string) float64 {
	f.Helper()
	if f.bucket == nil {
		return float64(f.take(key, 0).Remaining)
	}
	tokens := f.bucket.Tokens()
	require.NoError(f, f.getModel(key).CheckTokens(tokens), "at %v under %v", f.clock.Elapsed(), f.limit)
	return tokens
}

// countAllowed requests one token callCount times, and advances the clock by interval after each.
func (f *fixture) countAllowed(key string, callCount int, interval time.Duration) (allowed int) {
	f.Helper()
	for range callCount {
		if f.allow(key, 1) {
			allowed++
		}
		f.advance(interval)
	}
	return allowed
}

func (f *fixture) drain() {
	f.Helper()
	require.True(f, f.allow(key, f.limit.Burst))
}

func (f *fixture) refund(key string, n int) {
	f.Helper()
	require.NoError(f, f.store.Refund(context.Background(), key, n))
	f.getModel(key).AddTokens(max(n, 0))
}

func (f *fixture) charge(key string, n int) {
	f.Helper()
	require.NoError(f, f.store.Charge(context.Background(), key, n))
	f.getModel(key).AddTokens(-max(n, 0))
}

func (f *fixture) reset(key string) {
	f.Helper()
	require.NoError(f, f.store.(tokenbucket.Resetter).Reset(context.Background(), key))
	f.getModel(key).Reset()
}

// setLimit also peeks at each key of a store, which may keep its old limit until its next call.
func (f *fixture) setLimit(limit tokenbucket.Limit) {
	f.Helper()
	require.NoError(f, f.SetLimit(limit))
	f.limit = limit
	f.unused.SetLimit(limit)
	for key, model := range f.models {
		if model.SetLimit(limit); f.bucket == nil {
			f.take(key, 0)
		}
	}
	if f.bucket != nil {
		require.Equal(f, limit, f.bucket.Limit())
	}
}

func (f *fixture) advance(duration time.Duration) {
	f.clock.Advance(duration)
	f.advanceModels(duration)
}

func (f *fixture) advanceModels(duration time.Duration) {
	for _, model := range f.models {
		model.Advance(duration)
	}
}

// requireDelay checks that actual is expected, or shorter by at most the tolerance.
func (f *fixture) requireDelay(expected, actual time.Duration) {
	f.Helper()
	require.LessOrEqual(f, actual, expected)
	require.GreaterOrEqual(f, actual, expected-f.subject.tolerance.Early)
}
