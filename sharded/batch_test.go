package sharded_test

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func ExampleLimiter_AllowBatch() {
	limiter := tokenbucket.Must(sharded.New[string](tokenbucket.PerMinute(1, 2)))
	senders := []string{"a", "b", "a", "a"}
	allowed := make([]bool, len(senders))
	fmt.Println(limiter.AllowBatch(senders, allowed), allowed)
	// Output: 3 [true true true false]
}

func TestAllowBatchEqualsAllowInOrder(t *testing.T) {
	clock, withClock := conformance.NewManualClock()
	batched, asBytes, single := newLimiter[string](t, "1/s burst 3", withClock), newLimiter[string](t, "1/s burst 3", withClock), newLimiter[string](t, "1/s burst 3", withClock)
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		clock.Advance(time.Duration(random.IntN(3)) * time.Second / 4)
		size, keyCount := random.IntN(200), 1+random.IntN(1<<random.IntN(13))
		keys, byteKeys, expected, expectedCount := make([]string, size), make([][]byte, size), make([]bool, size+1), 0
		for i := range keys {
			keys[i] = strings.Repeat(strconv.Itoa(random.IntN(keyCount))+"/", 1+5*(i%2))
			byteKeys[i] = []byte(keys[i])
			if expected[i] = single.Allow(keys[i]); expected[i] {
				expectedCount++
			}
		}
		allowed := make([]bool, size+1)
		require.Equal(t, expectedCount, batched.AllowBatch(keys, allowed))
		require.Equal(t, expected, allowed)
		require.Equal(t, expectedCount, sharded.AllowBatchBytes(asBytes, byteKeys, allowed))
		require.Equal(t, expected, allowed)
	}
}

func TestAllowBatchReadsTheClockOnce(t *testing.T) {
	readCount := 0
	l := newLimiter[int](t, "1/s burst 1", tokenbucket.WithClock(func() time.Time {
		readCount++
		return time.Unix(int64(readCount), 0)
	}))
	keys := make([]int, 3000)
	for i := range keys {
		keys[i] = i % 1000
	}
	readCount = 10
	assert.Equal(t, 1000, l.AllowBatch(keys, make([]bool, len(keys))))
	assert.Equal(t, 11, readCount)
}

func TestAllowBatchPanicsOnAShortSliceBeforeTaking(t *testing.T) {
	l := newLimiter[int](t, "1/h burst 1")
	assert.PanicsWithValue(t, "sharded: AllowBatch: len(allowed) = 2 is less than len(keys) = 3", func() {
		l.AllowBatch([]int{1, 2, 3}, make([]bool, 2, 3))
	})
	assert.Zero(t, l.Len())
}

func TestByteKeysShareBucketsWithStringsAndDoNotAllocate(t *testing.T) {
	l, key := newLimiter[string](t, "0/s burst 1000"), strings.Repeat("k", 100)
	keys, byteKeys, allowed := []string{key}, [][]byte{[]byte(key)}, make([]bool, 1)
	assert.Zero(t, testing.AllocsPerRun(99, func() {
		l.AllowBatch(keys, allowed)
		sharded.AllowBatchBytes(l, byteKeys, allowed)
		sharded.AllowBytes(l, byteKeys[0])
	}))
	assert.Equal(t, 700.0, l.Tokens(key))
}

func TestConcurrentBatchesAdmitExactlyBurst(t *testing.T) {
	l, keys := newLimiter[int](t, "0/s burst 7"), rand.Perm(3000)
	assert.Equal(t, 7*len(keys), conformance.RunConcurrently(t, 12, func(int) (int, error) {
		return l.AllowBatch(keys, make([]bool, len(keys))), nil
	}))
}
