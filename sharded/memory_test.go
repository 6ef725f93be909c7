package sharded_test

import (
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// heapTolerance allows for the allocations of the test itself.
const heapTolerance = 16 << 10

func TestClientCostsAtMost56Bytes(t *testing.T) {
	clock := new(exact.Clock)
	before := conformance.MeasureLiveHeap()
	l := newLimiter[int](t, "1/s burst 1", tokenbucket.WithClock(clock.Now))
	for clients := 100_000; clients <= 200_000; clients += 20_000 {
		allowKeyRange(l, l.Len(), clients)
		assert.LessOrEqual(t, conformance.MeasureLiveHeap()-before, 56*clients)
	}
	clock.Advance(time.Second)
	l.Sweep()
	assert.Less(t, conformance.MeasureLiveHeap()-before, heapTolerance, "Sweep releases all the memory")
	runtime.KeepAlive(l)
}

func TestLongKeysCostNoMoreThanShortOnes(t *testing.T) {
	measureHeapGrowth := func(padding int) int {
		before := conformance.MeasureLiveHeap()
		l := newLimiter[string](t, "1/h burst 1")
		for key := range 10000 {
			l.Allow(strings.Repeat("k", padding) + strconv.Itoa(key))
		}
		defer runtime.KeepAlive(l)
		return conformance.MeasureLiveHeap() - before
	}
	assert.InEpsilon(t, measureHeapGrowth(0), measureHeapGrowth(4096), 0.3)
}

func TestLimitersAreSmallAndDoNotLeak(t *testing.T) {
	const count = 20000
	limit, goroutineCount := tokenbucket.PerSecond(1, 1), runtime.NumGoroutine()
	buckets, maps := make([]*atomicbucket.Bucket, count), make([]*sharded.Limiter[string], count)
	before := conformance.MeasureLiveHeap()
	for i := range buckets {
		buckets[i] = tokenbucket.Must(atomicbucket.New(limit))
		buckets[i].Allow()
	}
	withBuckets := conformance.MeasureLiveHeap()
	for i := range maps {
		maps[i] = tokenbucket.Must(sharded.New[string](limit))
		maps[i].Allow("client")
	}
	assert.LessOrEqual(t, withBuckets-before, 160*count+heapTolerance)
	assert.LessOrEqual(t, conformance.MeasureLiveHeap()-withBuckets, 2048*count)

	clear(buckets)
	clear(maps)
	assert.Less(t, conformance.MeasureLiveHeap()-before, heapTolerance)
	assert.LessOrEqual(t, runtime.NumGoroutine(), goroutineCount)
	runtime.KeepAlive(buckets)
	runtime.KeepAlive(maps)
}

func TestReservationsOfEvictedClientsDoNotLeak(t *testing.T) {
	clock := new(exact.Clock)
	before := conformance.MeasureLiveHeap()
	l := newLimiter[int](t, "1/s burst 1", tokenbucket.WithClock(clock.Now))
	for i := range 10000 {
		l.Reserve(i/2, 1, time.Hour)
	}
	for key := range 2500 {
		l.Charge(key, 100)
		l.Reserve(key, 1, time.Hour)
		l.Reset(key)
	}
	clock.Advance(2 * time.Second)
	l.Sweep()
	assert.Less(t, conformance.MeasureLiveHeap()-before, heapTolerance)
	runtime.KeepAlive(l)
}
