package mutexbucket

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
)

// Callers read the clock before they lock, so readings reach the state out of order.
func TestEarlierReadingNeitherAddsNorRemovesTokens(t *testing.T) {
	s := newState(tokenbucket.Every(time.Microsecond, 10), 0)
	require.True(t, s.take(10))
	for _, now := range []int64{3000, 1000, 3000} {
		s.refill(now)
		assert.Equal(t, 3, s.makeDecision(0, true).Remaining, "now = %d", now)
	}
}

func TestOnlyADenialWithinTheLagNeedsTheExactTime(t *testing.T) {
	s := newState(tokenbucket.Every(time.Microsecond, 2), 0)
	require.True(t, s.take(2))
	s.refill(500)
	assert.True(t, s.isDueWithin(1, 500))
	assert.False(t, s.isDueWithin(1, 499))
	assert.False(t, s.isDueWithin(3, time.Hour), "n exceeds Burst")
}

func TestLaggingReadingCausesNoDenial(t *testing.T) {
	b := tokenbucket.Must(New(tokenbucket.Every(time.Nanosecond, 1)))
	for start := time.Now(); time.Since(start) < 20*time.Millisecond; {
		// Empty the bucket a little ahead of the clock, then call as soon as the token is due.
		s := b.lockExact()
		s.level, s.updatedAt = s.zeroLevel, s.updatedAt+200
		dueAt := s.updatedAt + 1
		b.mu.Unlock()
		for b.clock.Exact() < dueAt { //nolint:revive // a sleep would outlast the lag
		}
		if !b.Allow() {
			t.Fatal("Allow was denied after its token was due")
		}
	}
}
