package atomicbucket_test

import (
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

func TestStateIsEightBytesAndFullForACentury(t *testing.T) {
	assert.EqualValues(t, 8, unsafe.Sizeof(atomicbucket.State{}))
	// The second rate earns almost two units a nanosecond, which uses the range fastest.
	for _, limit := range []tokenbucket.Limit{tokenbucket.PerSecond(1e9, 1000), tokenbucket.Every(1<<20+1, 1000), tokenbucket.PerHour(1, 1000)} {
		clock, withClock := conformance.NewManualClock()
		policy, bucket := tokenbucket.Must(atomicbucket.NewPolicy(limit, withClock)), tokenbucket.Must(atomicbucket.New(limit, withClock))
		var used atomicbucket.State
		for range 100 {
			clock.Advance(exact.Year)
			assert.Equal(t, 1000.0, policy.Tokens(new(atomicbucket.State)))
			for range 3 {
				require.Equal(t, bucket.Take(600), policy.Take(&used, 600), "%v after %v", limit, clock.Elapsed())
				clock.Advance(100 * time.Nanosecond)
			}
		}
	}
}

func TestPolicyRefusesARateBeyondItsRange(t *testing.T) {
	_, err := atomicbucket.NewPolicy(tokenbucket.PerSecond(1e9+1, 1))
	require.ErrorContains(t, err, "above 10^9")
}
