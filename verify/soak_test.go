package verify

import (
	"context"
	"errors"
	"flag"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

var soakDuration = flag.Duration("soak", 2*time.Second, "how long TestSoak runs")

// TestSoak floods two capped maps with new keys while their limits keep changing, and counts
// what a few greedy clients and each kind of single bucket are admitted meanwhile.
func TestSoak(t *testing.T) {
	const (
		goroutineCount, maxClients = 256, 100_000
		maxRate, burst             = 20, 1000
	)
	start, limit := time.Now(), tokenbucket.PerSecond(maxRate, burst)
	var changeCount, newKeyCount atomic.Int64
	getLimit := func() tokenbucket.Limit {
		return tokenbucket.Limit{Refill: maxRate - int(changeCount.Load()%2), Per: time.Second, Burst: burst}
	}
	limiter := tokenbucket.Must(sharded.New[int64](limit, sharded.WithMaxClients(maxClients)))
	perKey := tokenbucket.Must(sharded.NewPerKeyStore(
		func(context.Context, string) (tokenbucket.Limit, error) { return getLimit(), nil }, sharded.WithMaxClients(maxClients)))
	bucket, striped := tokenbucket.Must(atomicbucket.New(limit)), tokenbucket.Must(atomicbucket.NewStriped(limit))
	policy, state := tokenbucket.Must(atomicbucket.NewPolicy(limit)), new(atomicbucket.State)
	ctx, cancel := context.WithTimeout(t.Context(), *soakDuration)
	defer cancel()
	takePerKey := func(key int64, n int) bool {
		return tokenbucket.Must(perKey.Take(ctx, strconv.FormatInt(key, 10), n)).Allowed
	}

	greedyClients := []struct {
		name     string
		allowN   func(n int) bool
		admitted atomic.Int64
	}{
		{name: "Bucket", allowN: bucket.AllowN},
		{name: "Striped", allowN: striped.AllowN},
		{name: "Policy", allowN: func(n int) bool { return policy.AllowN(state, n) }},
		{name: "PerKeyStore", allowN: func(n int) bool { return takePerKey(-1, n) }},
		{name: "Limiter", allowN: func(n int) bool { return limiter.AllowN(-1, n) }},
		{name: "Limiter with waiters", allowN: func(n int) bool {
			return limiter.AllowN(-2, n) || waitWithTimeout(ctx, limiter, -2)
		}},
		{name: "AllowBatch", allowN: func(n int) bool {
			return limiter.AllowBatch(slices.Repeat([]int64{-3}, n), make([]bool, n)) == n
		}},
	}
	for i := range greedyClients {
		require.True(t, greedyClients[i].allowN(burst))
	}

	var heapSizes []int
	callCount := conformance.RunConcurrently(t, goroutineCount, func(id int) (callCount int, err error) {
		for ; ctx.Err() == nil && err == nil; callCount++ {
			if callCount%256 == 0 {
				runtime.Gosched() // or each of the others would keep a core for 10 ms
			}
			switch client := &greedyClients[id/4%len(greedyClients)]; {
			case id == 0:
				heapSizes = append(heapSizes, conformance.MeasureLiveHeap())
				time.Sleep(*soakDuration / 50)
			case id <= 2:
				changeCount.Add(1)
				err = errors.Join(limiter.SetLimit(getLimit()), bucket.SetLimit(getLimit()))
				if callCount%64 == 0 {
					limiter.Sweep()
					perKey.Sweep()
				}
			case id%4 != 3:
				if client.allowN(1) {
					client.admitted.Add(1)
				}
			case !limiter.AllowN(newKeyCount.Add(1), 5) || !takePerKey(newKeyCount.Add(1), 5):
				t.Error("a new client was denied")
			}
		}
		return callCount, err
	})

	// Each change of limit may round up by 4 ns of refill.
	bound := maxRate * (time.Since(start) + 4*time.Duration(changeCount.Load())).Seconds()
	for i := range greedyClients {
		client := &greedyClients[i]
		assert.LessOrEqual(t, float64(client.admitted.Load()), bound, client.name)
		t.Logf("%s admitted %d of at most %.0f", client.name, client.admitted.Load(), bound)
	}
	assert.LessOrEqual(t, max(limiter.Len(), perKey.Stats().Clients), maxClients)
	early, late := getMedian(heapSizes[:(len(heapSizes)+1)/2]), getMedian(heapSizes[len(heapSizes)/2:])
	assert.Less(t, late, 2*200*maxClients, "the heap grows") // it includes what is allocated during a collection
	t.Logf("%d calls, %d new keys, %d limit changes, %+v", callCount, newKeyCount.Load(), changeCount.Load(), limiter.Stats())
	t.Logf("live heap, median of each half: %d and %d bytes", early, late)
}

func getMedian(values []int) int { return slices.Sorted(slices.Values(values))[len(values)/2] }

func waitWithTimeout(ctx context.Context, limiter *sharded.Limiter[int64], key int64) bool {
	ctx, cancel := context.WithCancel(ctx)
	defer time.AfterFunc(100*time.Millisecond, cancel).Stop()
	defer cancel()
	return limiter.Wait(ctx, key) == nil
}
