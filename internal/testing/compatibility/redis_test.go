package compatibility

import (
	"encoding/binary"
	"encoding/json"
	"math"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// A call is one run of testdata/redisclient.
type call struct {
	secret, limit, operation string
	n                        int64
}

// A redisFixture is a server, and a redisclient executable of each version.
type redisFixture struct {
	client           *redis.Client
	release, current string
}

func (f *redisFixture) formatArgs(c call) []string {
	return []string{f.client.Options().Addr, c.secret, c.limit, "alice {1}", c.operation, strconv.FormatInt(c.n, 10)}
}

func (f *redisFixture) runCall(t *testing.T, program string, c call) (decision tokenbucket.Decision) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(runCommand(t, "", program, f.formatArgs(c)...)), &decision))
	return decision
}

func (f *redisFixture) getServerTime(t *testing.T) time.Time {
	now, err := f.client.Time(t.Context()).Result()
	require.NoError(t, err)
	return now
}

func (f *redisFixture) deleteKeys(t *testing.T) {
	require.NoError(t, f.client.FlushAll(t.Context()).Err())
}

// freezeValues dates each stored value in the year 2100, and returns them all by key. A
// bucket earns nothing before its date, so the next call does not depend on the clock.
func (f *redisFixture) freezeValues(t *testing.T) map[string]string {
	keys, err := f.client.Keys(t.Context(), "*").Result()
	require.NoError(t, err)
	values := map[string]string{}
	for _, key := range keys {
		value, err := f.client.Get(t.Context(), key).Bytes()
		require.NoError(t, err)
		require.Equal(t, "\x01\xcf", string(value[:2]), "format version 1, then a uint64")
		binary.BigEndian.PutUint64(value[2:], uint64(time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC).UnixMicro()))
		require.NoError(t, f.client.Set(t.Context(), key, value, 0).Err())
		values[key] = string(value)
	}
	return values
}

func TestRedis(t *testing.T) {
	releaseRoot, currentRoot := prepareTrees(t)
	source, err := filepath.Abs("testdata/redisclient/main.go")
	require.NoError(t, err)
	f := &redisFixture{
		client:  redistest.Start(t).Client(),
		release: buildProgram(t, releaseRoot, source),
		current: buildProgram(t, currentRoot, source),
	}
	t.Run("each version reads and writes the same values", f.testSameValues)
	t.Run("a bucket refills from the other version's write", f.testRefill)
	t.Run("the release obeys a pause", f.testPause)
	t.Run("a process of each version keeps the limit", func(t *testing.T) {
		assert.GreaterOrEqual(t, f.floodSharedKey(t, f.current), floodBurst)
	})
	t.Run("a process with leases keeps the limit", func(t *testing.T) {
		// Prepaid tokens may go unused, so fewer than floodBurst may be admitted.
		program := buildProgram(t, currentRoot, source, filepath.Join(filepath.Dir(source), "leases.go"))
		assert.GreaterOrEqual(t, f.floodSharedKey(t, program), floodBurst/2)
	})
}

// testSameValues runs one sequence of calls on the release alone, and then on the
// two versions in alternation. All Decisions must be equal. So must keys and values,
// until the limit changes: after that, the versions may encode one balance differently.
func (f *redisFixture) testSameValues(t *testing.T) {
	const slow, coprime, fixed, large = "7/h burst 100", "1000003/1000001s burst 5000", "0/s burst 9", "1e12/s burst 1000000000000"
	sequences := [][]call{
		{{"", slow, "take", 40}, {"", slow, "take", 61}, {"", slow, "take", 60}, {"", slow, "refund", 3}, {"", slow, "take", 0}},
		{{"pepper", coprime, "charge", 7000}, {"pepper", coprime, "take", 1}, {"pepper", coprime, "reset", 0}, {"pepper", coprime, "take", 4000}},
		{{"", fixed, "take", 4}, {"", fixed, "take", 6}, {"", fixed, "take", 5}, {"", fixed, "take", 10}},
		{{"", slow, "take", 70}, {"", coprime, "take", 1}, {"", fixed, "take", 1}, {"", slow, "take", 9}},
		{{"", large, "charge", 3<<50 + 5}, {"", large, "take", 1}, {"", large, "refund", 1 << 50}, {"", large, "take", 0}},
	}
	type result struct {
		decision tokenbucket.Decision
		values   map[string]string
	}
	runSequence := func(calls []call, programs ...string) (results []result) {
		f.deleteKeys(t)
		for index, c := range calls {
			decision := f.runCall(t, programs[index%len(programs)], c)
			if index == 0 && (c.limit == slow || c.limit == coprime) {
				// A frozen bucket earns no fraction of a token, so store one in the last field.
				key := f.client.RandomKey(t.Context()).Val()
				require.NoError(t, f.client.SetRange(t.Context(), key, f.client.StrLen(t.Context(), key).Val()-1, "\x7f").Err())
			}
			values := f.freezeValues(t)
			if c.limit != calls[0].limit || index > 0 && results[index-1].values == nil {
				values = nil
			}
			results = append(results, result{decision, values})
		}
		return results
	}
	for _, calls := range sequences {
		expected := runSequence(calls, f.release)
		require.Len(t, expected[0].values, 1)
		assert.Equal(t, expected, runSequence(calls, f.release, f.current), calls)
		assert.Equal(t, expected, runSequence(calls, f.current, f.release), calls)
	}
}

// testRefill covers what freezeValues hides: the date and the expiry.
func (f *redisFixture) testRefill(t *testing.T) {
	const limit, fillTime = "7/h burst 70", 10 * time.Hour
	for _, programs := range [][2]string{{f.release, f.current}, {f.current, f.release}} {
		f.deleteKeys(t)
		beforeWrite := f.getServerTime(t)
		f.runCall(t, programs[0], call{"", limit, "take", 70})
		afterWrite := f.getServerTime(t)

		ttl := f.client.PTTL(t.Context(), f.client.RandomKey(t.Context()).Val()).Val()
		beforeRead := f.getServerTime(t)
		decision := f.runCall(t, programs[1], call{"", limit, "take", 1})
		afterRead := f.getServerTime(t)

		assert.False(t, decision.Allowed)
		assert.GreaterOrEqual(t, decision.ResetAfter, fillTime-afterRead.Sub(beforeWrite))
		assert.LessOrEqual(t, decision.ResetAfter, fillTime-beforeRead.Sub(afterWrite)+time.Microsecond)
		assert.GreaterOrEqual(t, ttl, decision.ResetAfter-time.Millisecond)
	}
}

func (f *redisFixture) testPause(t *testing.T) {
	const limit = "1/s burst 10"
	f.deleteKeys(t)
	start := f.getServerTime(t)
	f.runCall(t, f.current, call{"", limit, "pause", 3600})
	decision := f.runCall(t, f.release, call{"", limit, "take", 1})
	assert.GreaterOrEqual(t, decision.RetryAfter, time.Hour-f.getServerTime(t).Sub(start))
	assert.LessOrEqual(t, decision.RetryAfter, time.Hour)
}

// Neither process can exhaust floodBurst alone, but together they exceed it.
const floodCallCount, floodBurst = 4000, 5000

// floodSharedKey calls one key from the release and from program at once, with and
// without refill. It asserts the upper bound, and returns the lowest admission count.
func (f *redisFixture) floodSharedKey(t *testing.T, program string) (minTotal int) {
	minTotal = math.MaxInt
	for _, rate := range []int{0, 100} {
		f.deleteKeys(t)
		args := f.formatArgs(call{"", tokenbucket.PerSecond(float64(rate), floodBurst).String(), "flood", floodCallCount})
		start := f.getServerTime(t)
		var admittedCounts [2]int
		var processes errgroup.Group
		for index, path := range []string{f.release, program} {
			processes.Go(func() error {
				output, err := exec.CommandContext(t.Context(), path, args...).Output()
				if err != nil {
					return err
				}
				return json.Unmarshal(output, &admittedCounts[index])
			})
		}
		require.NoError(t, processes.Wait())
		elapsed := f.getServerTime(t).Sub(start)

		total := admittedCounts[0] + admittedCounts[1]
		assert.LessOrEqual(t, total, floodBurst+int(float64(rate)*elapsed.Seconds()), "rate %d", rate)
		minTotal = min(minTotal, total)
	}
	return minTotal
}
