package main

import (
	"cmp"
	"flag"
	"fmt"
	"math"
	"slices"
	"sort"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/mutexbucket"
)

var realLog = flag.String("log", "", "an access log for TestShardedAgreesWithMutexbucket to replay too")

// replayWithMutexbuckets returns the denials of each client that has any.
func replayWithMutexbuckets(limit tokenbucket.Limit, entries []logEntry) map[string]int {
	entries = slices.SortedFunc(slices.Values(entries), func(a, b logEntry) int { return a.at.Compare(b.at) })
	var now time.Time
	buckets, denied := map[string]*mutexbucket.Bucket{}, map[string]int{}
	for _, v := range entries {
		now = v.at
		if buckets[v.client] == nil {
			buckets[v.client] = tokenbucket.Must(mutexbucket.New(limit, tokenbucket.WithClock(func() time.Time { return now })))
		}
		if !buckets[v.client].Allow() {
			denied[v.client]++
		}
	}
	return denied
}

func TestShardedAgreesWithMutexbucket(t *testing.T) {
	for _, precision := range []time.Duration{time.Second, time.Millisecond} {
		t.Run("generated to "+precision.String(), func(t *testing.T) {
			entries := generatePageLoads(1, 3000, 400, precision)
			compareWithMutexbuckets(t, writeTempFile(t, "access.log", formatLog(formatCaddy, entries)), entries)
		})
	}
	t.Run("real", func(t *testing.T) {
		if *realLog == "" {
			t.Skip("name a log with -log")
		}
		logs := newReader(config{ipv6Bits: 64, maxRequests: defaultMaxRequests}, nil, nil)
		require.NoError(t, logs.readFile(*realLog))
		logs.traffic.indexAndSort(nil)
		var entries []logEntry
		for s := range logs.traffic.iterateShards(nil, "") {
			for _, r := range s.requests {
				entries = append(entries, logEntry{string(s.getKey(s.clients[r.client])), time.Unix(0, r.getUnixNano())})
			}
		}
		compareWithMutexbuckets(t, *realLog, entries)
	})
}

func compareWithMutexbuckets(t *testing.T, path string, entries []logEntry) {
	rep := runJSONReport(t, "", path, "-limit=1/s burst 10", "-limit=5/s burst 20", "-limit=10/s burst 100", "-limit=100/h burst 30")
	require.Len(t, rep.Limits, 4)
	require.Equal(t, len(entries), rep.Requests)
	require.Positive(t, rep.Limits[0].RequestsDenied, "the traffic is too light to compare anything")
	for _, actual := range rep.Limits {
		var denials []int
		total := 0
		for _, n := range replayWithMutexbuckets(actual.Limit, entries) {
			denials, total = append(denials, n), total+n
		}
		slices.SortFunc(denials, func(a, b int) int { return cmp.Compare(b, a) })
		assert.Equal(t, total, actual.RequestsDenied, actual.Limit)
		assert.Len(t, denials, actual.ClientsDenied, actual.Limit)
		require.Len(t, actual.MostDenied, min(len(denials), mostDeniedCount))
		for i, denied := range actual.MostDenied {
			assert.Equal(t, denials[i], denied.Denied, actual.Limit)
		}

		searchMinBurst := func(clients int) int {
			return sort.Search(2*actual.MinBurst.NoDenials, func(burst int) bool {
				limit := actual.Limit
				limit.Burst = burst
				return len(replayWithMutexbuckets(limit, entries)) <= clients
			})
		}
		expected := minBurst{NoDenials: searchMinBurst(0), OnePercent: searchMinBurst(rep.Clients / 100)}
		assert.Equal(t, expected, actual.MinBurst, actual.Limit)

		const row = "%-14s %-11s requests denied %5d, clients denied %3d, least Burst %+v"
		t.Logf(row, actual.Limit, "sharded", actual.RequestsDenied, actual.ClientsDenied, actual.MinBurst)
		t.Logf(row, actual.Limit, "mutexbucket", total, len(denials), expected)
	}
}

func TestExtremeLimits(t *testing.T) {
	const year = 365 * day
	entries := slices.Concat(generateBurst("a", -36*year, 3), generateBurst("a", 63*year, 4))
	fastest := tokenbucket.Limit{Refill: 1000, Per: time.Nanosecond, Burst: 3}
	for limit, expected := range map[string]struct{ denied, minBurst int }{
		"unlimited":      {0, 0},
		"0/s":            {7, 7},
		"0/s burst 5":    {2, 7},
		"1/year burst 3": {1, 4},
		fastest.String(): {1, 4},
	} {
		actual := runJSONReport(t, formatLog(formatCommon, entries), "-limit", limit).Limits[0]
		assert.Equal(t, expected.denied, actual.RequestsDenied, limit)
		assert.Equal(t, expected.minBurst, actual.MinBurst.NoDenials, limit)
	}
	assert.Equal(t, math.MaxInt, computeRefill(tokenbucket.Limit{Refill: 2, Per: 1}, math.MaxInt64))
}

var drainedClientCount = flag.Int("clients", 20_000, "how many clients TestNoClientIsEvicted drains")

// All the clients are in one shard, so that one limiter must hold them at once.
// Try -clients 5000000, which is past the limiter's default cap.
func TestNoClientIsEvicted(t *testing.T) {
	clients := *drainedClientCount
	traffic := newRequestTable(64)
	traffic.add(appendNameKey(nil, []byte("any")), noon.UnixNano())
	for s := range traffic.iterateShards(nil, "") {
		s.requests, s.clients = nil, make([]uint32, clients)
		for i := range 2 * clients {
			s.requests = append(s.requests, request{seconds: uint32(noon.Unix()), client: uint32(i % clients)})
		}
	}
	actual, err := replayLimit(traffic, tokenbucket.PerHour(1, 1), newTimeline(traffic), nil)
	require.NoError(t, err)
	assert.Equal(t, clients, actual.ClientsDenied)
}

func TestKeyCacheMissDoesNotDuplicateClient(t *testing.T) {
	const clients = 30_000
	traffic := newRequestTable(64)
	for i := range 2 * clients {
		traffic.add(appendNameKey(nil, fmt.Append(nil, i%clients)), noon.UnixNano())
	}
	traffic.indexAndSort(nil)
	assert.Equal(t, clients, traffic.clients)
}

func TestProposalsDenyAtMostOnePercentOfClients(t *testing.T) {
	entries := generatePageLoads(2, 5000, 2000, time.Second)
	for span, periods := range map[time.Duration][]time.Duration{
		0:       {time.Minute, 10 * time.Second, time.Second},
		2 * day: {time.Hour, time.Minute, 10 * time.Second},
	} {
		rep := runJSONReport(t, formatLog(formatCommon, slices.Concat(entries, generateBurst("scraper", span, 2000))))
		assert.True(t, rep.Proposed)
		require.Len(t, rep.Limits, len(periods))
		for i, actual := range rep.Limits {
			assert.Equal(t, periods[i], actual.Limit.Per)
			assert.LessOrEqual(t, actual.ClientsDenied, rep.Clients/100)
			assert.Equal(t, "scraper", actual.MostDenied[0].Client)
			assert.Less(t, actual.Limit.Refill, 1000, "the scraper set the rate")
		}
	}
}

func TestOneRequestIsEnoughForAProposal(t *testing.T) {
	rep := runJSONReport(t, formatLog(formatCommon, generateBurst("a", 0, 1)))
	require.Len(t, rep.Limits, 1)
	assert.Equal(t, tokenbucket.PerSecond(1, 1), rep.Limits[0].Limit)
}

func TestRoundUp(t *testing.T) {
	for n, expected := range map[int]int{1: 1, 7: 7, 10: 10, 11: 15, 26: 30, 31: 40, 100: 100, 101: 150, 967: 1000} {
		assert.Equal(t, expected, roundUp(n), n)
	}
}
