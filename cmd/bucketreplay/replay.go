package main

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

const mostDeniedCount = 5

// A limitResult summarizes the replay of one limit.
type limitResult struct {
	Limit          tokenbucket.Limit `json:"limit"`
	RequestsDenied int               `json:"requests_denied"`
	ClientsDenied  int               `json:"clients_denied"`
	MinBurst       minBurst          `json:"least_burst,omitzero"`
	MostDenied     []clientCounts    `json:"hardest_hit"`
	DeniedOverTime []int             `json:"denied_over_time"`
}

// clientCounts counts one client's requests and denials.
type clientCounts struct {
	Client   string `json:"client"`
	Requests int    `json:"requests"`
	Denied   int    `json:"denied"`
	key      clientKey
}

// replayLimit takes one token per request from a limiter whose clock is the request's time.
func replayLimit(traffic *requestTable, limit tokenbucket.Limit, steps timeline, progress *progressLine) (limitResult, error) {
	out := limitResult{Limit: limit, MostDenied: []clientCounts{}, DeniedOverTime: make([]int, len(steps.Requests))}
	var counts []struct{ requests, denied int }
	for s := range traffic.iterateShards(progress, "replaying "+limit.String()) {
		now := s.requests[0].getUnixNano()
		limiter, err := sharded.New[uint32](limit,
			tokenbucket.WithClock(func() time.Time { return time.Unix(0, now) }),
			sharded.WithMaxClients(math.MaxInt)) // eviction would refill a drained client
		if err != nil {
			return limitResult{}, err
		}
		counts = resetSlice(counts, len(s.clients))
		for _, r := range s.requests {
			now = r.getUnixNano()
			counts[r.client].requests++
			if !limiter.Allow(r.client) {
				counts[r.client].denied++
				out.DeniedOverTime[steps.getIndex(now)]++
			}
		}
		for client, count := range counts {
			if count.denied > 0 {
				out.addDeniedClient(clientCounts{Requests: count.requests, Denied: count.denied, key: s.getKey(s.clients[client])})
			}
		}
	}
	for i, denied := range out.MostDenied {
		out.MostDenied[i].Client = denied.key.format(traffic.ipv6Bits)
	}
	if limit != tokenbucket.Unlimited() {
		out.MinBurst = findMinBurst(traffic, limit, progress)
	}
	return out, nil
}

func (o *limitResult) addDeniedClient(client clientCounts) {
	o.RequestsDenied += client.Denied
	o.ClientsDenied++
	index, _ := slices.BinarySearchFunc(o.MostDenied, client, func(a, b clientCounts) int {
		return cmp.Or(b.Denied-a.Denied, bytes.Compare(a.key, b.key))
	})
	o.MostDenied = slices.Insert(o.MostDenied, index, client)
	o.MostDenied = o.MostDenied[:min(len(o.MostDenied), mostDeniedCount)]
}

// resetSlice returns n zero values, and reuses the array of s if its capacity allows.
func resetSlice[T any](s []T, n int) []T { return append(s[:0], make([]T, n)...) }
