package tokenbucket_test

import (
	"context"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

const fakeTimeout = 500 * time.Millisecond

// A fakeServer is a remote backend that decides the claims of all its stores in one round trip.
type fakeServer struct {
	mu           sync.Mutex
	latency      time.Duration     // above fakeTimeout, calls time out
	timeoutCount int               // how many of the next calls time out
	nodeByKey    map[string]string // the partition of each key
	deadNodes    map[string]bool   // partitions that refuse connections

	roundTripCount, waitCount, sweepCount int
}

func (s *fakeServer) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *fakeServer) setLatency(latency time.Duration) { s.update(func() { s.latency = latency }) }

func (s *fakeServer) killNode(name string) {
	s.update(func() { s.deadNodes = map[string]bool{name: true} })
}

func (s *fakeServer) countRoundTrips(call func()) (count int) {
	s.update(func() { count = -s.roundTripCount })
	call()
	s.update(func() { count += s.roundTripCount })
	return count
}

// roundTrip returns the index of the key whose node failed.
func (s *fakeServer) roundTrip(ctx context.Context, keys ...string) (failedIndex int, err error) {
	var latency time.Duration
	s.update(func() {
		s.roundTripCount++
		if latency = s.latency; s.timeoutCount > 0 || latency > fakeTimeout {
			s.timeoutCount--
			latency, err = fakeTimeout, os.ErrDeadlineExceeded
		}
		for i, key := range keys {
			if s.deadNodes[s.nodeByKey[key]] {
				failedIndex, err = i, errPrimaryDown
			}
		}
	})
	if latency == 0 {
		return failedIndex, err
	}
	return failedIndex, respondAfter(latency, err)(ctx, "", 0)
}

// A fakeStore is a store on a fakeServer. It implements every optional interface but Resolver.
type fakeStore struct {
	server  *fakeServer
	buckets *sharded.Store
}

func (s *fakeServer) newStore(limit tokenbucket.Limit) *fakeStore {
	return &fakeStore{s, newMemoryStore(limit)}
}

func newMemoryStore(limit tokenbucket.Limit) *sharded.Store {
	return tokenbucket.Must(sharded.NewStore(limit))
}

// newQuota returns a limit that never refills.
func newQuota(burst int) tokenbucket.Limit { return tokenbucket.PerSecond(0, burst) }

func (s *fakeStore) callServer(ctx context.Context, key string, call func() error) error {
	if _, err := s.server.roundTrip(ctx, key); err != nil {
		return err
	}
	return call()
}

func (s *fakeStore) Take(ctx context.Context, key string, n int) (d tokenbucket.Decision, err error) {
	err = s.callServer(ctx, key, func() error { d, err = s.buckets.Take(ctx, key, n); return err })
	return d, err
}

func (s *fakeStore) Refund(ctx context.Context, key string, n int) error {
	return s.callServer(ctx, key, func() error { return s.buckets.Refund(ctx, key, n) })
}

func (s *fakeStore) Charge(ctx context.Context, key string, n int) error {
	return s.callServer(ctx, key, func() error { return s.buckets.Charge(ctx, key, n) })
}

func (s *fakeStore) Reset(ctx context.Context, key string) error {
	return s.callServer(ctx, key, func() error { return s.buckets.Reset(ctx, key) })
}

func (s *fakeStore) Pause(ctx context.Context, key string, duration time.Duration) error {
	return s.callServer(ctx, key, func() error { return tokenbucket.Pause(ctx, s.buckets, key, duration) })
}

func (s *fakeStore) WaitN(ctx context.Context, key string, n int) error {
	s.server.update(func() { s.server.waitCount++ })
	return s.callServer(ctx, key, func() error { return tokenbucket.Wait(ctx, s.buckets, key, n) })
}

func (s *fakeStore) Limit() tokenbucket.Limit               { return s.buckets.Limit() }
func (s *fakeStore) SetLimit(limit tokenbucket.Limit) error { return s.buckets.SetLimit(limit) }
func (s *fakeStore) Sweep()                                 { s.server.update(func() { s.server.sweepCount++ }) }
func (s *fakeStore) IsRemote() bool                         { return true }

func (s *fakeStore) Partition(key string) (node string) {
	s.server.update(func() { node = s.server.nodeByKey[key] })
	return node
}

func (s *fakeStore) CanTakeWith(other tokenbucket.Store) bool {
	store, ok := other.(*fakeStore)
	return ok && store.server == s.server
}

func (s *fakeStore) TakeClaims(ctx context.Context, claims []tokenbucket.Claim, decisions []tokenbucket.Decision, checkOnly bool) (int, error) {
	keys, localClaims := make([]string, len(claims)), make([]tokenbucket.Claim, len(claims))
	for i, claim := range claims {
		keys[i], localClaims[i] = claim.Key, claim
		localClaims[i].Store = claim.Store.(*fakeStore).buckets
	}
	if failedIndex, err := s.server.roundTrip(ctx, keys...); err != nil {
		return failedIndex, err
	}
	return tokenbucket.All(s.buckets).(tokenbucket.ClaimTaker).TakeClaims(ctx, localClaims, decisions, checkOnly)
}

// runWithServer runs test in a synctest bubble, which fails if a probe outlives it.
func runWithServer(t *testing.T, test func(t *testing.T, server *fakeServer)) {
	synctest.Test(t, func(t *testing.T) {
		test(t, new(fakeServer))
		time.Sleep(time.Minute)
	})
}

// A changeLog records the calls of a Fallback's onChange.
type changeLog struct {
	mu     sync.Mutex
	causes []error
}

func (l *changeLog) recordChange(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.causes = append(l.causes, cause)
}

func (l *changeLog) assertChanges(t *testing.T, expected ...error) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if assert.Len(t, l.causes, len(expected)) {
		for i := range expected {
			assert.ErrorIs(t, l.causes[i], expected[i])
		}
	}
}
