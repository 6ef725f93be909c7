package tokenbucket_test

import (
	"context"
	"errors"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/callerror"
)

var (
	primaryLimit = newQuota(10_000)
	backupLimit  = newQuota(5_000)
)

// A route is the way that a call was answered.
type route string

const (
	byPrimary route = "primary"
	byBackup  route = "backup"
	byError   route = "error"
)

type breakerFixture struct {
	changeLog
	server   *fakeServer
	primary  *fakeStore
	fallback *tokenbucket.Fallback
	store    tokenbucket.Store // fallback, alone or combined
}

// runWithBreaker runs test on a bare Fallback, and on one that is part of a combined limit.
func runWithBreaker(t *testing.T, test func(t *testing.T, f *breakerFixture)) {
	for name, wrapStore := range map[string]func(tokenbucket.Store) tokenbucket.Store{
		"Take": func(store tokenbucket.Store) tokenbucket.Store { return store },
		"TakeAll": func(store tokenbucket.Store) tokenbucket.Store {
			return tokenbucket.All(store, newMemoryStore(tokenbucket.Unlimited()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithServer(t, func(t *testing.T, server *fakeServer) {
				f := &breakerFixture{server: server, primary: server.newStore(primaryLimit)}
				f.fallback = tokenbucket.NewFallback(f.primary, newMemoryStore(backupLimit), f.recordChange)
				f.store = wrapStore(f.fallback)
				test(t, f)
			})
		})
	}
}

func (f *breakerFixture) takeWithin(timeout time.Duration, key string) route {
	ctx := context.Background()
	if timeout != tokenbucket.Never {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	switch d, err := f.store.Take(ctx, key, 1); {
	case err != nil:
		return byError
	case d.Limit == backupLimit:
		return byBackup
	}
	return byPrimary
}

func (f *breakerFixture) takeKey(key string) route { return f.takeWithin(tokenbucket.Never, key) }

// countRoutes calls in a loop for duration.
func (f *breakerFixture) countRoutes(duration, timeout time.Duration) map[route]int {
	counts := map[route]int{}
	for start := time.Now(); time.Since(start) < duration; time.Sleep(10 * time.Millisecond) {
		counts[f.takeWithin(timeout, "k")]++
	}
	return counts
}

func TestTimeoutWithAHealthyPrimaryIsNoOutage(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		for range 3 {
			f.server.update(func() { f.server.timeoutCount = 1 })
			assert.Equal(t, byBackup, f.takeKey("k"))
			assert.Equal(t, byPrimary, f.takeKey("k"))
		}
		f.assertChanges(t)
		assert.Equal(t, primaryLimit.Burst-3, tokenbucket.Must(f.primary.Take(t.Context(), "k", 0)).Remaining, "no call is sent twice")
	})
}

func TestTimeoutGivesADrainedKeyNoSecondBurst(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		takeFrom(t, f.primary, primaryLimit.Burst)
		f.server.update(func() { f.server.timeoutCount = 20 })
		var callers sync.WaitGroup
		for range 20 {
			callers.Go(func() {
				d, err := f.store.Take(t.Context(), "alice", 1)
				assert.False(t, d.Allowed)
				assert.NoError(t, err)
			})
		}
		callers.Wait()
		f.assertChanges(t)
	})
}

func TestConfirmedTimeoutIsAnOutage(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		f.server.setLatency(time.Hour)
		start := time.Now()
		assert.Equal(t, byBackup, f.takeKey("k"))
		assert.Equal(t, fakeTimeout+250*time.Millisecond, time.Since(start))
		f.assertChanges(t)

		time.Sleep(300 * time.Millisecond)
		f.assertChanges(t, os.ErrDeadlineExceeded)
		assert.Zero(t, f.server.countRoundTrips(func() { assert.Equal(t, byBackup, f.takeKey("k")) }))

		f.server.setLatency(0)
		time.Sleep(time.Second)
		assert.Equal(t, byPrimary, f.takeKey("k"))
		f.assertChanges(t, os.ErrDeadlineExceeded, nil)
	})
}

func TestProbeInAStalledProcessConfirmsNoTimeout(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		tokenbucket.DelayProbeTimers(f.fallback, 300*time.Millisecond)
		f.server.setLatency(time.Hour)
		f.countRoutes(5*time.Second, tokenbucket.Never)
		f.server.setLatency(200 * time.Millisecond)
		f.countRoutes(5*time.Second, 100*time.Millisecond)
		f.assertChanges(t)

		f.server.killNode("")
		assert.Equal(t, byBackup, f.takeKey("k"))
		f.assertChanges(t, errPrimaryDown)
	})
}

func TestDeadNodeMovesOnlyItsKeys(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		f.server.nodeByKey = map[string]string{"a": "node1", "b": "node1", "c": "node2", "d": "node3"}
		f.server.killNode("node1")
		assert.Equal(t, byBackup, f.takeKey("a"))
		assert.Zero(t, f.server.countRoundTrips(func() { assert.Equal(t, byBackup, f.takeKey("b")) }))
		for range 5 {
			assert.Equal(t, []route{byBackup, byPrimary, byPrimary}, []route{f.takeKey("a"), f.takeKey("c"), f.takeKey("d")})
			time.Sleep(time.Second)
		}

		f.server.killNode("node2")
		assert.Equal(t, []route{byBackup, byPrimary}, []route{f.takeKey("c"), f.takeKey("a")})
		f.assertChanges(t, errPrimaryDown)
		f.server.killNode("none")
		time.Sleep(time.Second)
		assert.Equal(t, byPrimary, f.takeKey("c"))
		f.assertChanges(t, errPrimaryDown, nil)
	})
}

func TestOutageEndsWhenTheKeysOfADeadNodeFailOver(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		f.server.nodeByKey = map[string]string{"a": "node1"}
		f.server.killNode("node1")
		assert.Equal(t, byBackup, f.takeKey("a"))
		f.server.update(func() { f.server.nodeByKey["a"] = "replica" })
		time.Sleep(time.Second)
		assert.Equal(t, byPrimary, f.takeKey("a"))
		f.assertChanges(t, errPrimaryDown, nil)
	})
}

func TestPrimarySlowerThanEveryDeadlineIsAnOutage(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		const timeout = 100 * time.Millisecond
		f.server.setLatency(2 * timeout)
		f.countRoutes(2*time.Second, timeout)
		f.assertChanges(t, context.DeadlineExceeded)
		counts := f.countRoutes(10*time.Second, timeout)
		assert.Positive(t, counts[byBackup])
		assert.Zero(t, counts[byError])

		f.server.setLatency(timeout / 2)
		f.countRoutes(2*time.Second, timeout)
		assert.Equal(t, byPrimary, f.takeWithin(timeout, "k"))
		f.assertChanges(t, context.DeadlineExceeded, nil)
	})
}

func TestOneCallersShortDeadlineForcesNoOutage(t *testing.T) {
	for name, c := range map[string]struct{ latency, timeout, otherTimeout time.Duration }{
		"others have no deadline":     {200 * time.Millisecond, 100 * time.Millisecond, tokenbucket.Never},
		"others have a long deadline": {200 * time.Millisecond, 100 * time.Millisecond, 300 * time.Millisecond},
		"no other caller":             {200 * time.Millisecond, 20 * time.Millisecond, 0},
	} {
		t.Run(name, func(t *testing.T) {
			runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
				f.server.setLatency(c.latency)
				var callers sync.WaitGroup
				if c.otherTimeout > 0 {
					callers.Go(func() { assert.Zero(t, f.countRoutes(10*time.Second, c.otherTimeout)[byBackup]) })
				}
				assert.Zero(t, f.countRoutes(10*time.Second, c.timeout)[byBackup])
				callers.Wait()
				f.assertChanges(t)
			})
		})
	}
}

func TestCallerWithALongDeadlineKeepsASlowPrimary(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		f.server.setLatency(200 * time.Millisecond)
		assert.Positive(t, f.countRoutes(3*time.Second, 100*time.Millisecond)[byBackup])
		assert.Equal(t, byPrimary, f.takeKey("other"))
	})
}

func TestBriefSlowPeriodsAreNoOutage(t *testing.T) {
	runWithBreaker(t, func(t *testing.T, f *breakerFixture) {
		for range 5 {
			f.server.setLatency(200 * time.Millisecond)
			f.countRoutes(700*time.Millisecond, 100*time.Millisecond)
			f.server.setLatency(time.Millisecond)
			f.countRoutes(2*time.Second, 100*time.Millisecond)
		}
		f.assertChanges(t)
	})
}

func TestErrorAboutOneCallIsNoOutage(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		lookupErr := errors.New("no such customer")
		r.setFault(func(context.Context, string, int) error { return callerror.Mark(lookupErr) })
		_, err := r.Take(t.Context(), "k", 1)
		require.ErrorIs(t, err, lookupErr)
		_, _, err = tokenbucket.TakeAll(t.Context(), claimOn(r.Fallback, 1), claimOn(r.backup, 1))
		require.ErrorIs(t, err, lookupErr)

		r.setFault(nil)
		require.ErrorIs(t, tokenbucket.Wait(t.Context(), r.Fallback, "k", 101), tokenbucket.ErrExceedsBurst)
		require.NoError(t, tokenbucket.Wait(t.Context(), r.Fallback, "k", 100))
		require.ErrorIs(t, tokenbucket.Wait(t.Context(), r.Fallback, "k", 1), tokenbucket.ErrExhausted)
		require.ErrorContains(t, tokenbucket.Wait(t.Context(), r.Fallback, "k", -1), "n = -1")
		require.ErrorIs(t, tokenbucket.Pause(t.Context(), r.Fallback, "k", time.Second), errors.ErrUnsupported)
		r.assertChanges(t)
	})
}

// A locallyBlockingStore needs no server under Burst 0, like a Redis store.
type locallyBlockingStore struct{ *fakeStore }

func (s locallyBlockingStore) Take(ctx context.Context, key string, n int) (tokenbucket.Decision, error) {
	if s.Limit().Burst == 0 {
		return s.buckets.Take(ctx, key, n)
	}
	return s.fakeStore.Take(ctx, key, n)
}

func TestBlockedPrimaryStaysBlockedDuringAnOutage(t *testing.T) {
	runWithServer(t, func(t *testing.T, server *fakeServer) {
		primary := locallyBlockingStore{server.newStore(primaryLimit)}
		fallback := tokenbucket.NewFallback(primary, newMemoryStore(tokenbucket.Unlimited()), nil)
		server.killNode(primary.Partition("key"))
		require.True(t, tokenbucket.Must(fallback.Take(t.Context(), "key", 1)).Allowed)
		require.NoError(t, fallback.SetLimit(newQuota(0)))
		assert.False(t, tokenbucket.Must(fallback.Take(t.Context(), "key", 1)).Allowed)
	})
}
