package conformance

import (
	"cmp"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

func requireReserve(t *testing.T, b Bucket, n int, expectedDelay time.Duration) tokenbucket.Reservation {
	t.Helper()
	r, ok := b.Reserve(n, tokenbucket.Never)
	require.True(t, ok)
	require.Equal(t, expectedDelay, r.Delay())
	return r
}

var reserveCases = []testCase{
	{"ReserveRefusesPastMaxWait", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 2")
		for n, maxWait := range map[int]time.Duration{1: time.Second - 1, 2: -time.Hour, 3: tokenbucket.Never} {
			refused, ok := b.Reserve(n, maxWait)
			assert.False(t, ok)
			assert.Equal(t, tokenbucket.Never, refused.Delay())
			refused.Cancel()
		}
		r, ok := b.Reserve(1, time.Second)
		assert.True(t, ok)
		assert.Equal(t, time.Second, r.Delay())
	})},
	{"RefusedReservationIsNeverDue", queueing, runInBubble(func(t *testing.T, s subject) {
		for _, limit := range []string{"1/s burst 1", "0/s burst 1", "0/s"} {
			b := s.newDrainedBucket(t, limit)
			for _, n := range []int{-1, 1, 2} {
				for _, maxWait := range []time.Duration{0, time.Millisecond} {
					refused, ok := b.Reserve(n, maxWait)
					assert.False(t, ok)
					assert.Equal(t, tokenbucket.Never, refused.Delay(), "Reserve(%d, %v) under %s", n, maxWait, limit)
				}
			}
		}
		var zero tokenbucket.Reservation
		assert.Zero(t, zero.Delay())
		zero.Cancel()
	})},
	{"ReserveWithoutWaitingIsAllow", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newFullBucket(t, "10/s burst 1")
		allowed := RunConcurrently(t, 100, func(int) (allowed int, _ error) {
			for range 101 {
				if _, ok := b.Reserve(1, 0); ok {
					allowed++
				}
				time.Sleep(10 * time.Millisecond)
			}
			return allowed, nil
		})
		assert.Equal(t, 11, allowed)
	})},
	{"CancelInReverseOrderRefundsEverything", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		first, second := StartWaiter(t, b, 1), StartWaiter(t, b, 1)
		var reservations []tokenbucket.Reservation
		for i := range 200 {
			reservations = append(reservations, requireReserve(t, b, 1, time.Duration(i+3)*time.Second))
		}
		for _, r := range slices.Backward(reservations) {
			r.Cancel()
		}
		first.Cancel()
		requireReserve(t, b, 1, 2*time.Second)
		second.AssertServedAt(t, time.Second)
	})},
	{"CancelKeepsTokensOfLaterReservations", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		first := requireReserve(t, b, 1, time.Second)
		requireReserve(t, b, 1, 2*time.Second)
		first.Cancel()
		requireReserve(t, b, 1, 3*time.Second)

		b = s.newDrainedBucket(t, "1/s burst 5")
		first = requireReserve(t, b, 5, 5*time.Second)
		requireReserve(t, b, 2, 7*time.Second)
		first.Cancel()
		requireReserve(t, b, 1, 5*time.Second)
	})},
	{"CancelOfEveryReservationRefundsEverything", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 10")
		first, second, third := StartWaiter(t, b, 10), StartWaiter(t, b, 3), StartWaiter(t, b, 2)
		reservations := []tokenbucket.Reservation{requireReserve(t, b, 5, 20*time.Second), requireReserve(t, b, 9, 29*time.Second)}
		second.Cancel()
		for _, r := range reservations {
			r.Cancel()
		}
		first.Cancel()
		assert.Equal(t, 3*time.Second, b.Take(1).RetryAfter)
		third.AssertServedAt(t, 2*time.Second)
	})},
	{"CancelAfterRateIncreaseCreatesNoTokens", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 10")
		covered, pending := requireReserve(t, b, 10, 10*time.Second), requireReserve(t, b, 10, 20*time.Second)
		require.NoError(t, b.SetLimit(MustParseLimit("10/s burst 10")))
		time.Sleep(1500 * time.Millisecond)
		pending.Cancel()
		assert.Equal(t, 5, countAllowed(b, 20))
		covered.Cancel()
		assert.False(t, b.Allow())
	})},
	{"RepeatedOrLateCancelRefundsNothing", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newFullBucket(t, "1/s burst 5")
		requireReserve(t, b, 5, 0).Cancel()
		r := requireReserve(t, b, 2, 2*time.Second)
		duplicate := r
		r.Cancel()
		due := requireReserve(t, b, 2, 2*time.Second)
		duplicate.Cancel()
		assert.Equal(t, 3*time.Second, b.Take(1).RetryAfter)
		time.Sleep(2 * time.Second)
		due.Cancel()
		assert.Equal(t, time.Second, b.Take(1).RetryAfter)
	})},
	{"CanceledReservationAdvancesWaiters", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		first := StartWaiter(t, b, 1)
		r := requireReserve(t, b, 1, 2*time.Second)
		second := StartWaiter(t, b, 1)
		r.Cancel()
		first.AssertServedAt(t, time.Second)
		second.AssertServedAt(t, 2*time.Second)
	})},
	{"WaitersAdvanceAsFarAsAReservationAllows", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		first, second := StartWaiter(t, b, 1), StartWaiter(t, b, 1)
		requireReserve(t, b, 1, 3*time.Second)
		third := StartWaiter(t, b, 1)
		first.Cancel()
		second.AssertServedAt(t, time.Second)
		third.AssertServedAt(t, 4*time.Second)
	})},
	{"ChargeDoesNotDelayWaiterAheadOfReservation", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		first := StartWaiter(t, b, 1)
		requireReserve(t, b, 1, 2*time.Second)
		second := StartWaiter(t, b, 1)
		requireReserve(t, b, 1, 4*time.Second).Cancel()
		b.Charge(1)
		first.AssertServedAt(t, time.Second)
		second.AssertServedAt(t, 4*time.Second)
	})},
	{"RandomCancellationsNeverExceedTheLimit", queueing, func(t *testing.T, s subject) {
		for seed := range uint64(100) {
			synctest.Test(t, func(t *testing.T) { CheckQueueing(t, s.newQueueingBucket, exact.NewSeededDraw(seed)) })
		}
	}},
}

// An admission is n tokens admitted at one instant.
type admission struct {
	at time.Time
	n  int
}

// CheckQueueing mixes waiters, reservations, cancellations and charges on a bucket
// of one token a second, and checks Burst + rate × T over every interval. It must run in a synctest bubble.
func CheckQueueing(t *testing.T, newBucket Constructor, draw exact.Draw) {
	burst := draw(1, 8)
	b, err := newBucket(tokenbucket.PerSecond(1, int(burst)))
	require.NoError(t, err)
	var cancels []func()
	var outcomes []func() admission
	for range 50 {
		n := int(draw.PickLogUniform(burst))
		switch draw(0, 11) {
		case 0:
			if now := time.Now(); b.AllowN(n) {
				outcomes = append(outcomes, func() admission { return admission{now, n} })
			}
		case 1, 2:
			w := StartWaiter(t, b, n)
			cancels = append(cancels, w.Cancel)
			outcomes = append(outcomes, func() admission {
				if <-w.done; w.err != nil {
					return admission{}
				}
				return admission{w.returnedAt, n}
			})
		case 3, 4:
			r, ok := b.Reserve(n, time.Hour)
			require.True(t, ok)
			due := time.Now().Add(r.Delay())
			cancels = append(cancels, func() {
				if r.Cancel(); time.Now().Before(due) {
					n = 0
				}
			})
			outcomes = append(outcomes, func() admission { return admission{due, n} })
		case 5:
			b.Charge(n * int(draw(0, 1)))
		case 6, 7:
			time.Sleep(time.Duration(draw(1, 3*burst)) * time.Second / 2)
			synctest.Wait()
		default:
			if len(cancels) > 0 {
				cancels[max(int64(len(cancels))-draw(1, 6), 0)]()
			}
		}
	}

	var admissions []admission
	for _, outcome := range outcomes {
		if a := outcome(); a.n > 0 {
			admissions = append(admissions, a)
		}
	}
	slices.SortFunc(admissions, func(a, b admission) int { return cmp.Compare(a.at.UnixNano(), b.at.UnixNano()) })
	for i, from := range admissions {
		tokens := 0
		for _, to := range admissions[i:] {
			tokens += to.n
			span := to.at.Sub(from.at) + 4*time.Nanosecond
			require.LessOrEqual(t, float64(tokens), float64(burst)+span.Seconds(), "from %v to %v", from.at, to.at)
		}
	}
}
