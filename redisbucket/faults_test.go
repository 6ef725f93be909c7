package redisbucket

import (
	"context"
	"crypto/tls"
	"errors"
	"os"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// shortTimeout is for tests that wait for a timeout, and retry after an unexpected one.
const shortTimeout = 200 * time.Millisecond

// traffic is a caller for each of several keys, who takes a token at a time through a fault.
type traffic struct {
	t       *testing.T
	store   *Store
	clients [12]struct{ allowed, failed atomic.Int64 }
	stop    func()
}

const trafficBurst = 1_000_000

func startTraffic(t *testing.T, client redis.UniversalClient, opts ...Option) *traffic {
	tr := &traffic{t: t, store: newStore(t, client, newUniqueName(), newQuota(trafficBurst), opts...)}
	var callers errgroup.Group
	var stopped atomic.Bool
	tr.stop = func() {
		stopped.Store(true)
		assert.NoError(t, callers.Wait())
	}
	t.Cleanup(tr.stop)
	for i := range tr.clients {
		callers.Go(func() error {
			for ; !stopped.Load(); time.Sleep(20 * time.Millisecond) {
				d, err := tr.store.Take(context.Background(), strconv.Itoa(i), 1)
				assert.Equal(t, err == nil, d.Allowed, "an error is never an admission, and the tokens are there")
				if d.Allowed {
					tr.clients[i].allowed.Add(1)
				} else if tr.clients[i].failed.Add(1) == 1 {
					t.Logf("first failure of key %d: %v", i, err)
				}
			}
			return nil
		})
	}
	tr.waitForProgress()
	return tr
}

// waitForProgress waits until every caller has been admitted by a call begun from now on.
func (tr *traffic) waitForProgress() {
	tr.t.Helper()
	var before [len(tr.clients)]int64
	for i := range before {
		before[i] = tr.clients[i].allowed.Load()
	}
	for i := range before {
		redistest.WaitUntil(tr.t, "calls succeed", func() bool { return tr.clients[i].allowed.Load() > before[i]+1 })
	}
}

func (tr *traffic) countFailures() (count int64) {
	for i := range tr.clients {
		count += tr.clients[i].failed.Load()
	}
	return count
}

func (tr *traffic) waitForFailure() {
	tr.t.Helper()
	redistest.WaitUntil(tr.t, "a call fails", func() bool { return tr.countFailures() > 0 })
}

// stopAndVerify ends the traffic, and checks that every admission was paid for and no call charged twice.
func (tr *traffic) stopAndVerify() {
	tr.t.Helper()
	tr.waitForProgress()
	tr.stop()
	for i := range tr.clients {
		spent := int64(trafficBurst - takeWithRetry(tr.t, tr.store, strconv.Itoa(i), 0).Remaining)
		allowed, failed := tr.clients[i].allowed.Load(), tr.clients[i].failed.Load()
		assert.GreaterOrEqual(tr.t, spent, allowed)
		assert.LessOrEqual(tr.t, spent, allowed+failed)
	}
}

func takeWithRetry(t *testing.T, s *Store, key string, n int) (d tokenbucket.Decision) {
	t.Helper()
	redistest.WaitUntil(t, "the store answers", func() bool {
		var err error
		d, err = s.Take(t.Context(), key, n)
		return err == nil
	})
	return d
}

func TestScriptFlushFailsNoCall(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	tr := startTraffic(t, client)
	for range 3 {
		require.NoError(t, client.ScriptFlush(t.Context()).Err())
		tr.waitForProgress()
	}
	tr.stopAndVerify()
	assert.Zero(t, tr.countFailures())
}

func TestLostReplyIsChargedOnce(t *testing.T) {
	t.Parallel()
	for name, connect := range map[string]func(*testing.T, *redistest.Network) redis.UniversalClient{
		"one server": func(t *testing.T, n *redistest.Network) redis.UniversalClient {
			return redis.NewClient(&redis.Options{Addr: redistest.Start(t).Addr, Dialer: n.Dial})
		},
		"markers": func(t *testing.T, n *redistest.Network) redis.UniversalClient {
			return redis.NewClient(&redis.Options{Addr: redistest.Start(t).Addr, Dialer: n.Dial, TLSConfig: new(tls.Config)})
		},
		"auto-pipelining": func(t *testing.T, n *redistest.Network) redis.UniversalClient {
			client := redis.NewClient(&redis.Options{Addr: redistest.Start(t).Addr, Dialer: n.Dial})
			t.Cleanup(func() { _ = client.Close() })
			return tokenbucket.Must(client.AutoPipeline())
		},
		"ring": func(t *testing.T, n *redistest.Network) redis.UniversalClient {
			return redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": redistest.Start(t).Addr}, Dialer: n.Dial})
		},
		"cluster": func(t *testing.T, n *redistest.Network) redis.UniversalClient {
			redistest.SkipIfShort(t)
			return redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{redistest.StartCluster(t, 1).Nodes[0].Addr}, Dialer: n.Dial})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var network redistest.Network
			client := connect(t, &network)
			defer client.Close()
			s := newStore(t, client, "api", newQuota(10))
			mustTake(t, s, "k", 1)

			network.DropNextReply()
			d, err := s.Take(t.Context(), "k", 1)
			require.Error(t, err)
			assert.False(t, d.Allowed)
			assert.Equal(t, 8, mustTake(t, s, "k", 0).Remaining)

			network.DropNextReply()
			for _, c := range takeInOneBatch(t, s, "k", "k", "k") {
				require.Error(t, c.err)
			}
			assert.Equal(t, 5, mustTake(t, s, "k", 0).Remaining)
		})
	}
}

func TestRestartKeepsPersistedBalances(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	server := redistest.Start(t, "appendonly yes", "appendfsync always")
	tr := startTraffic(t, server.Client(), WithTimeout(time.Second))
	server.Kill()
	tr.waitForFailure()
	server.Restart()
	tr.stopAndVerify()
}

func TestFrozenServer(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	server := redistest.Start(t)
	// With no timeout of its own, go-redis would wait for ever: returning at all is the proof.
	client := redis.NewClient(&redis.Options{Addr: server.Addr, ReadTimeout: -1})
	defer client.Close()
	tr := startTraffic(t, client, WithTimeout(shortTimeout))
	resume := server.Freeze()

	longTimeoutStore := newStore(t, client, "api", newQuota(5), WithTimeout(time.Hour))
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := longTimeoutStore.Take(ctx, "k", 1)
	require.ErrorIs(t, err, context.DeadlineExceeded)

	ctx, cancel = context.WithCancel(t.Context())
	time.AfterFunc(20*time.Millisecond, cancel)
	require.ErrorIs(t, longTimeoutStore.Charge(ctx, "k", 1), context.Canceled)

	_, err = tokenbucket.Must(New(client, "api", newQuota(5))).Take(context.Background(), "k", 1)
	require.ErrorIs(t, err, ErrTimeout)
	require.ErrorContains(t, err, "500ms")
	assert.True(t, os.IsTimeout(errors.Unwrap(err)))

	tr.waitForFailure()
	resume()
	tr.stopAndVerify()
}

func TestHungConnectionsDoNotDelayLaterCalls(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	var network redistest.Network
	client := redis.NewClient(&redis.Options{Addr: redistest.Start(t).Addr, Dialer: network.Dial, ReadTimeout: -1})
	defer client.Close()
	s := newStore(t, client, "api", newQuota(5), WithTimeout(shortTimeout))
	takeWithRetry(t, s, "k", 0)
	network.DiscardScripts(true)
	for range maxSenders + 1 {
		_, err := s.Take(t.Context(), "hung", 1)
		require.ErrorIs(t, err, ErrTimeout)
	}
	network.DiscardScripts(false)
	assert.Equal(t, 5, takeWithRetry(t, s, "k", 0).Remaining)
}

func TestOutOfMemoryServerAdmitsNothingAndStillDenies(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t, "maxmemory-policy noeviction").Client()
	s := newStore(t, client, "api", newQuota(1))
	mustTake(t, s, "drained", 1)
	tr := startTraffic(t, client)
	require.NoError(t, client.ConfigSet(t.Context(), "maxmemory", "1").Err())
	calls := takeInOneBatch(t, s, "new", "drained")
	require.ErrorContains(t, calls[0].err, "OOM")
	require.NoError(t, calls[1].err)
	assert.True(t, calls[1].isDenied)
	tr.waitForFailure()

	require.NoError(t, client.ConfigSet(t.Context(), "maxmemory", "0").Err())
	assert.True(t, mustTake(t, s, "new", 1).Allowed)
	tr.stopAndVerify()
}

func TestReplicaAdmitsNothing(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	set := redistest.StartSentinelSet(t)
	_, err := newStore(t, set.Replica.Client(), "api", newQuota(1)).Take(t.Context(), "k", 1)
	assert.True(t, redis.IsReadOnlyError(err), "go-redis must recognise %v", err)
}

// checkFailover kills primary under traffic. Balances that had been replicated survive.
func checkFailover(t *testing.T, client redis.UniversalClient, primary, replica *redistest.Server) {
	s := newStore(t, client, "api", newQuota(1))
	require.Equal(t, 30, takeFromEachKey(t, s, 30))
	tr := startTraffic(t, client, WithTimeout(time.Second))
	// Replication is asynchronous, so writes stop until the replica has them all.
	require.NoError(t, primary.Client().Do(t.Context(), "client", "pause", redistest.Timeout.Milliseconds(), "write").Err())
	redistest.WaitForReplication(primary, replica)
	primary.Kill()
	tr.waitForFailure()
	tr.stopAndVerify()
	for i := range 30 {
		assert.False(t, takeWithRetry(t, s, strconv.Itoa(i), 1).Allowed)
	}
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	set := redistest.StartSentinelSet(t)
	checkFailover(t, set.Client(), set.Primary, set.Replica)
}
