// Package decision converts a bucket's state and outcome to the values that callers see.
package decision

import (
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
)

// Describe returns the fields of the same names of a tokenbucket.Decision, for a request of
// n tokens that had outcome and left state, read on c. They are separate results because
// copying a Decision costs as much as computing one.
func Describe(state bucketstate.State, outcome bucketstate.Outcome, n int, c *clock.Clock) (remaining int, retryAfter, resetAfter time.Duration) {
	if outcome == bucketstate.MapFull {
		return 0, state.CapacityDelay(), state.CapacityDelay()
	}
	if state.IsNearWholeToken() {
		// A denial keeps its own reading if the correction would supply the missing token.
		if corrected := state.CorrectClockLag(c.Exact()); outcome == bucketstate.Granted || corrected.Remaining() < n {
			state = corrected
		}
	}
	if state.Limit().Burst != 0 {
		resetAfter = state.TimeUntilFull()
	}
	switch outcome {
	case bucketstate.Insufficient:
		retryAfter = state.TimeUntilTokens(int64(n))
	case bucketstate.InvalidCount:
		retryAfter = bucketstate.Never
	}
	return state.Remaining(), retryAfter, resetAfter
}

// GetTokens returns the balance of state, read on c, from zero to Burst.
func GetTokens(state bucketstate.State, c *clock.Clock) float64 {
	if state.IsNearWholeToken() {
		state = state.CorrectClockLag(c.Exact())
	}
	return state.Tokens()
}
