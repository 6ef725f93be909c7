package redisbucket

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

func TestMain(m *testing.M) {
	logging.Disable() // go-redis logs each dial to a server that a test has killed
	os.Exit(m.Run())
}

// newQuota returns a limit that earns no token during a test.
func newQuota(burst int) tokenbucket.Limit { return tokenbucket.Every(24*time.Hour, burst) }

// newStore returns a store whose timeout is long enough for a loaded machine.
func newStore(tb testing.TB, client redis.UniversalClient, name string, limit tokenbucket.Limit, opts ...Option) *Store {
	tb.Helper()
	s, err := New(client, name, limit, append([]Option{WithTimeout(redistest.Timeout)}, opts...)...)
	require.NoError(tb, err)
	return s
}

// manualClockScript reads the time from its last two arguments, since a server's clock
// cannot be set. Its keys expire on that clock too, which starts far in the future.
var manualClockScript = sync.OnceValue(func() *script {
	source := bucketSource
	for old, replacement := range map[string]string{
		"tryCall('TIME')":                   "{ARGV[2], ARGV[3]}",
		"'PX', format('%d', milliseconds))": "'PXAT', format('%d', math.floor(now / 1000) + milliseconds))",
	} {
		if strings.Count(source, old) != 1 {
			panic("the script must contain this text once: " + old)
		}
		source = strings.Replace(source, old, replacement, 1)
	}
	return newScript(source)
})

// newManualTransport returns a transport on which both the server and the host follow manualClock.
func newManualTransport(client redis.UniversalClient, manualClock *exact.Clock) *transport {
	t := &transport{client: manualClockClient{client, manualClock}, script: manualClockScript()}
	t.clock, _ = clock.Start(manualClock.Now)
	return t
}

// useClock moves s to a transport of its own that follows manualClock.
func useClock(s *Store, manualClock *exact.Clock) *Store {
	s.transport = newManualTransport(s.transport.client, manualClock)
	return s
}

// useHostClock makes s call readHostClock for everything but the server's time.
func useHostClock(s *Store, readHostClock func() time.Time) *Store {
	s.transport.clock, _ = clock.Start(readHostClock)
	return s
}

type manualClockClient struct {
	redis.UniversalClient
	clock *exact.Clock
}

func (c manualClockClient) Process(ctx context.Context, cmd redis.Cmder) error {
	now, run := c.clock.Now(), cmd.(*command)
	run.StringCmd = redis.NewStringCmd(ctx, append(run.Args(), now.Unix(), now.Nanosecond()/1000)...)
	return c.UniversalClient.Process(ctx, run)
}

func newUniqueName() string { return rand.Text() }

func mustTake(tb testing.TB, s tokenbucket.Store, key string, n int) tokenbucket.Decision {
	tb.Helper()
	d, err := s.Take(tb.Context(), key, n)
	require.NoError(tb, err)
	return d
}

// runConcurrently calls run with each index below count, each in its own goroutine.
func runConcurrently(tb testing.TB, count int, run func(index int) error) {
	tb.Helper()
	var group errgroup.Group
	for i := range count {
		group.Go(func() error { return run(i) })
	}
	require.NoError(tb, group.Wait())
}

// takeFromEachKey takes a token from each of keyCount keys concurrently, and returns how many were allowed.
func takeFromEachKey(tb testing.TB, s tokenbucket.Store, keyCount int) (allowed int) {
	tb.Helper()
	decisions := make([]tokenbucket.Decision, keyCount)
	runConcurrently(tb, keyCount, func(i int) (err error) {
		decisions[i], err = s.Take(tb.Context(), strconv.Itoa(i), 1)
		return err
	})
	for _, d := range decisions {
		if d.Allowed {
			allowed++
		}
	}
	return allowed
}

func newTakeRequest(ctx context.Context, s *Store, key string) *request {
	return newRequest(ctx, operation{redisKey: s.keys.getRedisKey(key), limit: s.limit.Load(), code: opTake, cost: 1})
}

// takeInOneBatch sends a Take of one token for each key, in a single batch.
func takeInOneBatch(tb testing.TB, s *Store, keys ...string) (operations []*operation) {
	ctx, cancel := context.WithTimeout(tb.Context(), redistest.Timeout)
	defer cancel()
	var requests []*request
	for _, key := range keys {
		r := newTakeRequest(ctx, s, key)
		requests, operations = append(requests, r), append(operations, &r.operations[0])
	}
	s.transport.sendRequests(ctx, s.transport.getQueue(requests[0], s.timeout), requests)
	return operations
}

// countCommands returns how many times the server has run the named commands, in scripts too.
func countCommands(tb testing.TB, client *redis.Client, names ...string) (total int) {
	tb.Helper()
	info := client.InfoMap(tb.Context(), "commandstats")
	require.NoError(tb, info.Err())
	for _, name := range names {
		if statistics := info.Item("Commandstats", "cmdstat_"+name); statistics != "" {
			var count int
			_, err := fmt.Sscanf(statistics, "calls=%d", &count)
			require.NoError(tb, err)
			total += count
		}
	}
	return total
}

func countScriptRuns(tb testing.TB, client *redis.Client) int {
	tb.Helper()
	return countCommands(tb, client, "eval", "evalsha")
}

// getExpiry returns when key expires, to within the duration of one script run.
func getExpiry(tb testing.TB, client *redis.Client, redisKey string) time.Time {
	tb.Helper()
	const source = `local now = redis.call('TIME') return now[1] * 1000 + math.floor(now[2] / 1000) + redis.call('PTTL', KEYS[1])`
	// A script can be descheduled between the two commands, so take the median of several.
	var samples []int64
	for range 5 {
		milliseconds, err := client.Eval(tb.Context(), source, []string{redisKey}).Int64()
		require.NoError(tb, err)
		samples = append(samples, milliseconds)
	}
	slices.Sort(samples)
	return time.UnixMilli(samples[len(samples)/2])
}

// getOwedTokens returns the tokens that key's waiters are owed, canceled ones included.
func getOwedTokens(tb testing.TB, s *Store, key string) int64 {
	record := s.transport.client.Get(tb.Context(), getAuxiliaryKey(s.keys.getRedisKey(key), "wait")).Val()
	if record == "" {
		return 0
	}
	return readDouble(" "+record, 2)
}

// A commandHook is a go-redis hook that is called before each command is sent.
type commandHook func(redis.Cmder)

func (commandHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (hook commandHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		hook(cmd)
		return next(ctx, cmd)
	}
}

func (hook commandHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		for _, cmd := range cmds {
			hook(cmd)
		}
		return next(ctx, cmds)
	}
}
