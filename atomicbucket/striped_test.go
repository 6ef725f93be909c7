package atomicbucket_test

import (
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
)

var stripedBursts = []int{1, 2, 63, 64, 127, 128, 129, 1000, 20_000}

// drainConcurrently calls Allow from several goroutines until each is denied.
func drainConcurrently(t *testing.T, s *atomicbucket.Striped) int {
	return conformance.RunConcurrently(t, 8, func(int) (allowed int, _ error) {
		for s.Allow() {
			allowed++
		}
		return allowed, nil
	})
}

func TestStripedAdmitsBurstWhenNewAndMostOfItAfterIdling(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for i, burst := range stripedBursts {
		clock, withClock := conformance.NewManualClock()
		s := tokenbucket.Must(atomicbucket.NewStriped(tokenbucket.PerSecond(float64(burst), burst), withClock))
		assert.Equal(t, float64(burst), s.Tokens())
		assert.Equal(t, burst, drainConcurrently(t, s))
		assert.Zero(t, s.Tokens())

		runtime.GOMAXPROCS(1 + 3*(i%3))
		clock.Advance(time.Hour)
		allowed := drainConcurrently(t, s)
		assert.LessOrEqual(t, allowed, burst)
		assert.GreaterOrEqual(t, allowed, burst-burst/32)
	}
}

func TestStripedLongRunRateIsExact(t *testing.T) {
	clock, withClock := conformance.NewManualClock()
	s := tokenbucket.Must(atomicbucket.NewStriped(tokenbucket.PerSecond(7001, 5000), withClock))
	allowed := drainConcurrently(t, s)
	for range 100 {
		clock.Advance(100 * time.Millisecond)
		allowed += drainConcurrently(t, s)
	}
	assert.Equal(t, 5000+70010, allowed)
}

// A Bucket with the same limit is the upper bound, and one with 31/32 of its Burst the lower.
func FuzzStripedStaysBetweenTwoBuckets(f *testing.F) {
	for _, burst := range stripedBursts {
		f.Add(uint64(1), uint16(burst))
	}
	f.Fuzz(func(t *testing.T, seed uint64, shortBurst uint16) {
		random, burst := rand.New(rand.NewPCG(seed, 2)), int(shortBurst)
		clock, withClock := conformance.NewManualClock()
		limit := tokenbucket.PerSecond(float64(burst), burst)
		s, upper := tokenbucket.Must(atomicbucket.NewStriped(limit, withClock)), tokenbucket.Must(atomicbucket.New(limit, withClock))
		for range 3000 {
			clock.Advance(time.Duration(random.Int64N(1 << random.IntN(31))))
			n := random.IntN(1+burst>>random.IntN(15)) + random.IntN(2)
			if s.AllowN(n) {
				require.True(t, upper.AllowN(n), "Burst %d: n = %d exceeds the limit", burst, n)
			} else {
				require.Less(t, s.Tokens(), float64(n), "Burst %d: a token is stranded", burst)
			}
			require.GreaterOrEqual(t, s.Tokens()+1e-3, upper.Tokens()-float64(burst/32))
		}
	})
}

func TestStripedAdmitsAWholeBurstInOneCall(t *testing.T) {
	clock, withClock := conformance.NewManualClock()
	s := tokenbucket.Must(atomicbucket.NewStriped(tokenbucket.PerSecond(1000, 1000), withClock))
	assert.False(t, s.AllowN(1001))
	assert.False(t, s.AllowN(-1))
	assert.True(t, s.AllowN(1000))
	clock.Advance(time.Hour)
	if !s.AllowN(1000) {
		clock.Advance(time.Second / 32)
		assert.True(t, s.AllowN(1000))
	}
	assert.False(t, s.Allow())
}

func TestTypesWithoutWaitingRefuseWithMaxWaiters(t *testing.T) {
	_, err := atomicbucket.NewStriped(tokenbucket.PerSecond(1, 1), tokenbucket.WithMaxWaiters(1))
	require.ErrorContains(t, err, "WithMaxWaiters")
	_, err = atomicbucket.NewPolicy(tokenbucket.PerSecond(1, 1), tokenbucket.WithMaxWaiters(1))
	require.ErrorContains(t, err, "WithMaxWaiters")
}
