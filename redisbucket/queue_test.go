package redisbucket

import (
	"context"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"testing"
	"time"
	"weak"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// submitTake starts a Take of one token, without waiting for it.
func submitTake(ctx context.Context, s *Store, key string) *request {
	r := newTakeRequest(ctx, s, key)
	s.transport.submit(r, s.timeout)
	return r
}

func waitForResult(t *testing.T, r *request) result {
	t.Helper()
	require.NoError(t, r.wait(t.Context()))
	return r.operations[0].result
}

// blockSenders freezes the server while every sender is busy, so that further requests accumulate.
func blockSenders(t *testing.T, server *redistest.Server, s *Store) (resume func()) {
	mustTake(t, s, "loads the script", 0)
	resumeServer := server.Freeze()
	var inFlight [maxSenders]*request
	for i := range inFlight {
		inFlight[i] = submitTake(t.Context(), s, "in flight")
	}
	return func() {
		resumeServer()
		for _, r := range inFlight {
			waitForResult(t, r)
		}
	}
}

func TestCallsDuringARoundTripShareTheNext(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	s := newStore(t, server.Client(), "api", newQuota(1000), WithTimeout(time.Hour))
	resume := blockSenders(t, server, s)
	sizes := map[*batch]int{}
	for range maxBatchSize + 10 {
		sizes[submitTake(t.Context(), s, "k").batch]++
	}
	resume()
	for b, size := range sizes {
		<-b.ctx.Done()
		assert.Contains(t, []int{maxBatchSize, 10}, size)
	}
	assert.Equal(t, 1+maxSenders+2, countScriptRuns(t, server.Client()))
	assert.Equal(t, 1000-maxBatchSize-10, mustTake(t, s, "k", 0).Remaining)
}

func TestStoresWithDifferentLimitsShareAScriptRun(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	client := server.Client()
	resume := blockSenders(t, server, newStore(t, client, "first", newQuota(5), WithTimeout(time.Hour)))
	var requests []*request
	for i := range 100 {
		s := newStore(t, client, strconv.Itoa(i/2), newQuota(1+i/2%2), WithTimeout(time.Hour))
		requests = append(requests, submitTake(t.Context(), s, "k"))
	}
	resume()
	for i, r := range requests {
		assert.Equal(t, i%4 == 1, waitForResult(t, r).isDenied, "only the second take under Burst 1 is denied: %d", i)
	}
	assert.Equal(t, 1+maxSenders+1, countScriptRuns(t, client))
}

func TestCallCanceledBeforeItIsSentIsNotCharged(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	s := newStore(t, server.Client(), "api", newQuota(5), WithTimeout(time.Hour))
	resume := blockSenders(t, server, s)
	ctx, cancel := context.WithCancel(t.Context())
	canceled, other := submitTake(ctx, s, "k"), submitTake(t.Context(), s, "k")
	cancel()
	resume()
	require.ErrorIs(t, waitForResult(t, canceled).err, context.Canceled)
	assert.Equal(t, result{spent: 1}, waitForResult(t, other))
}

func TestBatchDoesNotWaitForASlowRoundTrip(t *testing.T) {
	t.Parallel()
	var network redistest.Network
	s := newStore(t, redistest.Start(t).NewClient(&redis.Options{Dialer: network.Dial, ReadTimeout: -1}), "api", newQuota(5), WithTimeout(5*time.Second))
	mustTake(t, s, "loads the script", 0)
	network.DiscardScripts(true)
	var inFlight [maxSenders]*request
	for i := range inFlight {
		inFlight[i] = submitTake(t.Context(), s, "in flight")
	}
	redistest.WaitUntil(t, "both senders have written", func() bool { return network.CountScriptWrites() == 1+maxSenders })
	network.DiscardScripts(false)
	assert.Equal(t, 1, takeFromEachKey(t, s, 1))
	require.NoError(t, inFlight[0].batch.ctx.Err(), "the earlier round trip is still in flight")
}

func TestSlowRoundTripsFailNoCall(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	// The proportions of a 300 ms round trip and the default timeout, scaled for a loaded machine.
	const latency, timeout = 1500 * time.Millisecond, 2500 * time.Millisecond
	var network redistest.Network
	network.DelayScripts(latency)
	s := newStore(t, redistest.Start(t).NewClient(&redis.Options{Dialer: network.Dial}), "api", newQuota(1), WithTimeout(timeout))
	assert.Equal(t, 300, takeFromEachKey(t, s, 300))
}

func TestHandshakeThatOutlastsTheTimeoutServesLaterCalls(t *testing.T) {
	t.Parallel()
	var network redistest.Network
	network.DelayHandshakes(shortTimeout)
	s := newStore(t, redistest.Start(t).NewClient(&redis.Options{Dialer: network.Dial}), "api", newQuota(1), WithTimeout(shortTimeout))
	_, err := s.Take(t.Context(), "k", 1)
	require.ErrorIs(t, err, ErrTimeout)
	assert.Equal(t, 1, takeWithRetry(t, s, "k", 0).Remaining)
}

func TestCallThatTimesOutDuringTheHandshakeIsNotCharged(t *testing.T) {
	t.Parallel()
	server, release := redistest.Start(t), make(chan struct{})
	client := server.NewClient(&redis.Options{OnConnect: func(context.Context, *redis.Conn) error { <-release; return nil }})
	_, err := newStore(t, client, "api", newQuota(1), WithTimeout(shortTimeout)).Take(t.Context(), "k", 1)
	require.ErrorIs(t, err, ErrTimeout)
	close(release)
	observer := server.Client()
	redistest.WaitUntil(t, "go-redis has sent the command", func() bool { return countScriptRuns(t, observer) == 1 })
	assert.Zero(t, observer.DBSize(t.Context()).Val())
}

func TestLoneCallUsesTheCallersGoroutineOnlyIfItReturnsOnTime(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	isInline := func(ctx context.Context, options *redis.Options) bool {
		client, stacks := server.NewClient(options), make(chan string, 1)
		client.AddHook(commandHook(func(cmd redis.Cmder) {
			if cmd.Name() == "eval" {
				stacks <- string(debug.Stack())
			}
		}))
		_, err := newStore(t, client, "api", newQuota(5)).Take(ctx, "k", 1)
		require.NoError(t, err)
		return strings.Contains(<-stacks, "testing.tRunner")
	}
	assert.True(t, isInline(context.Background(), &redis.Options{ContextTimeoutEnabled: true}))
	assert.False(t, isInline(t.Context(), &redis.Options{ContextTimeoutEnabled: true}))
	assert.False(t, isInline(context.Background(), &redis.Options{}))
	assert.False(t, isInline(context.Background(), &redis.Options{ContextTimeoutEnabled: true, ReadTimeout: -2}))

	client := server.NewClient(&redis.Options{ContextTimeoutEnabled: true, ReadTimeout: -1})
	defer server.Freeze()()
	_, err := newStore(t, client, "api", newQuota(5), WithTimeout(shortTimeout)).Take(context.Background(), "k", 1)
	require.ErrorIs(t, err, ErrTimeout)
}

func TestManyProcessesGetExactlyTheBurst(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	allowed := make([]int, 4)
	runConcurrently(t, len(allowed), func(i int) error {
		s := newStore(t, server.Client(), "api", newQuota(5))
		for range 3 {
			allowed[i] += takeFromEachKey(t, s, 200)
		}
		return nil
	})
	assert.Equal(t, 5*200, allowed[0]+allowed[1]+allowed[2]+allowed[3])
}

func TestSharedTransportKeepsNoClientReachable(t *testing.T) {
	t.Parallel()
	client := redis.NewClient(&redis.Options{Addr: redistest.Start(t).Addr})
	pointer := weak.Make(client)
	for _, variant := range []redis.UniversalClient{client, struct{ redis.UniversalClient }{client}} {
		first, second := newStore(t, variant, "a", newQuota(1)), newStore(t, variant, "b", newQuota(1))
		require.True(t, first.CanTakeWith(second))
		mustTake(t, tokenbucket.All(first, second), "k", 0)
	}
	require.NoError(t, client.Close())
	redistest.WaitUntil(t, "the client is collected", func() bool {
		runtime.GC()
		return pointer.Value() == nil
	})
}

func TestUncomparableClientWorks(t *testing.T) {
	t.Parallel()
	client := struct {
		redis.UniversalClient
		_ []int
	}{UniversalClient: redistest.Start(t).Client()}
	assert.True(t, mustTake(t, newStore(t, client, "api", newQuota(1)), "k", 1).Allowed)
}

// Not parallel: it inspects every goroutine.
func TestIdleStoreRunsNoGoroutine(t *testing.T) {
	s := newStore(t, redistest.Start(t).Client(), "api", newQuota(1))
	require.Equal(t, 500, takeFromEachKey(t, s, 500))
	stacks := make([]byte, 1<<20)
	redistest.WaitUntil(t, "the senders have exited", func() bool {
		return !strings.Contains(string(stacks[:runtime.Stack(stacks, true)]), "(*queue)")
	})
	q := s.transport.getQueue(newTakeRequest(t.Context(), s, "k"), s.timeout)
	q.mu.Lock()
	defer q.mu.Unlock()
	assert.Zero(t, q.senderCount)
}
