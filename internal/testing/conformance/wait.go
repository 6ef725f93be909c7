package conformance

import (
	"context"
	"math"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

// A Waitable is a bucket that has WaitN.
type Waitable interface {
	WaitN(ctx context.Context, n int) error
}

// A Waiter is a goroutine in WaitN, inside a synctest bubble.
type Waiter struct {
	cancel     context.CancelFunc
	done       chan struct{}
	err        error
	returnedAt time.Time
}

// bubbleStart is the time at which every synctest bubble begins.
var bubbleStart = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// StartWaiter calls WaitN(n) in a new goroutine, and returns once that has blocked or returned.
func StartWaiter(t *testing.T, b Waitable, n int) *Waiter {
	ctx, cancel := context.WithCancel(t.Context())
	w := &Waiter{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(w.done)
		w.err = b.WaitN(ctx, n)
		w.returnedAt = time.Now()
	}()
	synctest.Wait()
	return w
}

// Cancel cancels the waiter's context, and returns once WaitN has returned.
func (w *Waiter) Cancel() {
	w.cancel()
	synctest.Wait()
}

// AssertServedAt asserts that WaitN returns nil at the expected time since the start of the bubble.
func (w *Waiter) AssertServedAt(t *testing.T, expected time.Duration) {
	t.Helper()
	<-w.done
	require.NoError(t, w.err)
	assert.InDelta(t, expected, w.returnedAt.Sub(bubbleStart), 4, "served at %v", w.returnedAt.Sub(bubbleStart))
}

func (w *Waiter) assertFailedAt(t *testing.T, expected time.Duration, err error) {
	t.Helper()
	<-w.done
	require.ErrorIs(t, w.err, err)
	assert.Equal(t, expected, w.returnedAt.Sub(bubbleStart))
}

func runInBubble(run func(*testing.T, subject)) func(*testing.T, subject) {
	return func(t *testing.T, s subject) { synctest.Test(t, func(t *testing.T) { run(t, s) }) }
}

// A callbackContext calls onDeadline from its Deadline method.
type callbackContext struct {
	context.Context
	onDeadline func()
}

func (c callbackContext) Deadline() (time.Time, bool) {
	c.onDeadline()
	return c.Context.Deadline()
}

var waitCases = []testCase{
	{"WaitCallsTheContextWithoutALock", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		require.NoError(t, b.WaitN(callbackContext{t.Context(), func() { b.Reserve(1, time.Hour) }}, 1))
		assert.Equal(t, 2*time.Second, time.Since(bubbleStart))
	})},
	{"NegativeAmountCannotWaitOrReserve", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 10")
		for _, n := range []int{-1, -5, math.MinInt} {
			require.Error(t, b.WaitN(t.Context(), n))
			_, ok := b.Reserve(n, time.Hour)
			assert.False(t, ok)
			assert.Equal(t, time.Second, b.Take(1).RetryAfter)
		}
	})},
	{"MaxDebtRejectsWaitAndReserve", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newFullBucket(t, "1/h burst 10")
		b.Charge(math.MaxInt)
		_, ok := b.Reserve(1, tokenbucket.Never)
		assert.False(t, ok)
		require.ErrorIs(t, b.Wait(t.Context()), tokenbucket.ErrExhausted)
	})},
	{"UnlimitedNeverWaits", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newFullBucket(t, "unlimited")
		for range 3 {
			StartWaiter(t, b, math.MaxInt).AssertServedAt(t, 0)
		}
	})},
	{"WaitersAreServedInArrivalOrder", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "300/min burst 3")
		var waiters []*Waiter
		for i := range 100 {
			waiters = append(waiters, StartWaiter(t, b, 3-i%3))
		}
		tokens := 0
		for i, w := range waiters {
			tokens += 3 - i%3
			w.AssertServedAt(t, time.Duration(tokens)*200*time.Millisecond)
		}
	})},
	{"AllowCannotStarveAWaiter", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "10/s burst 10")
		w := StartWaiter(t, b, 10)
		for range 100 {
			time.Sleep(10 * time.Millisecond)
			require.False(t, b.Allow())
		}
		w.AssertServedAt(t, time.Second)
	})},
	{"CanceledContextTakesNothing", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newFullBucket(t, "1/s burst 1")
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorIs(t, b.Wait(ctx), context.Canceled)
		assert.True(t, b.Allow())
	})},
	{"WaitPastDeadlineFailsImmediately", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 2")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := b.WaitN(ctx, 2)
		require.ErrorIs(t, err, tokenbucket.ErrWouldExceedDeadline)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Zero(t, time.Since(bubbleStart))
		require.NoError(t, b.Wait(ctx), "due at the deadline itself")
	})},
	{"UnsatisfiableWaitFailsImmediately", queueing, runInBubble(func(t *testing.T, s subject) {
		StartWaiter(t, s.newFullBucket(t, "1/s burst 2"), 3).assertFailedAt(t, 0, tokenbucket.ErrExceedsBurst)
		StartWaiter(t, s.newFullBucket(t, "0/s"), 1).assertFailedAt(t, 0, tokenbucket.ErrExceedsBurst)
		exhausted := s.newDrainedBucket(t, "0/s burst 2")
		StartWaiter(t, exhausted, 1).assertFailedAt(t, 0, tokenbucket.ErrExhausted)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		require.ErrorIs(t, exhausted.Wait(ctx), tokenbucket.ErrWouldExceedDeadline)
	})},
	{"WaitForZeroTokensSkipsTheQueue", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		first := StartWaiter(t, b, 1)
		StartWaiter(t, b, 0).AssertServedAt(t, 0)
		first.AssertServedAt(t, time.Second)
	})},
	{"FullQueueRejectsImmediately", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1", tokenbucket.WithMaxWaiters(2))
		first, second := StartWaiter(t, b, 1), StartWaiter(t, b, 1)
		StartWaiter(t, b, 1).assertFailedAt(t, 0, tokenbucket.ErrTooManyWaiters)
		first.Cancel()
		third := StartWaiter(t, b, 1)
		second.AssertServedAt(t, time.Second)
		third.AssertServedAt(t, 2*time.Second)
	})},
	{"CancelInAnyOrderAdvancesLaterWaiters", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		waiters := make([]*Waiter, 40)
		for i := range waiters {
			waiters[i] = StartWaiter(t, b, 1)
		}
		for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(len(waiters) / 2) {
			waiters[2*i].Cancel()
			waiters[2*i].assertFailedAt(t, 0, context.Canceled)
		}
		for i := range len(waiters) / 2 {
			waiters[2*i+1].AssertServedAt(t, time.Duration(i+1)*time.Second)
		}
		assert.Equal(t, time.Second, b.Take(1).RetryAfter)
	})},
	{"RaisingTheRateWakesWaiters", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/min burst 1")
		first, second := StartWaiter(t, b, 1), StartWaiter(t, b, 1)
		require.NoError(t, b.SetLimit(MustParseLimit("100/s burst 1")))
		first.AssertServedAt(t, 10*time.Millisecond)
		require.NoError(t, b.SetLimit(tokenbucket.Unlimited()))
		second.AssertServedAt(t, 10*time.Millisecond)
	})},
	{"LoweringTheRateDelaysWaiters", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		w := StartWaiter(t, b, 1)
		require.NoError(t, b.SetLimit(MustParseLimit("1/min burst 1")))
		w.AssertServedAt(t, time.Minute)
	})},
	{"SetLimitFailsUnsatisfiableWaiters", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 5")
		first, large, third, fourth := StartWaiter(t, b, 1), StartWaiter(t, b, 5), StartWaiter(t, b, 1), StartWaiter(t, b, 1)
		require.NoError(t, b.SetLimit(MustParseLimit("1/s burst 2")))
		large.assertFailedAt(t, 0, tokenbucket.ErrExceedsBurst)
		first.AssertServedAt(t, time.Second)
		third.AssertServedAt(t, 2*time.Second)
		require.NoError(t, b.SetLimit(MustParseLimit("0/s burst 2")))
		fourth.assertFailedAt(t, 2*time.Second, tokenbucket.ErrExhausted)
	})},
	{"SmallerMaxDebtReleasesNoWaiterEarly", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 1")
		waiters := make([]*Waiter, 30)
		for i := range waiters {
			waiters[i] = StartWaiter(t, b, 1)
		}
		require.NoError(t, b.SetLimit(MustParseLimit("1/year burst 1")))
		for _, w := range waiters[18:] {
			w.assertFailedAt(t, 0, tokenbucket.ErrExhausted)
		}
		for i, w := range waiters[:18] {
			w.AssertServedAt(t, time.Duration(i+1)*exact.Year)
		}
	})},
	{"RefundAndChargeRescheduleWaiters", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 5")
		first, second := StartWaiter(t, b, 5), StartWaiter(t, b, 5)
		b.Refund(3)
		first.AssertServedAt(t, 2*time.Second)
		b.Charge(10)
		second.AssertServedAt(t, 17*time.Second)
	})},
	{"WaiterFollowsInjectedClock", queueing, runInBubble(func(t *testing.T, s subject) {
		clock, withClock := NewManualClock()
		b := s.newDrainedBucket(t, "1/ns burst 1", withClock)
		w := StartWaiter(t, b, 1)
		time.Sleep(100 * time.Millisecond)
		clock.Advance(1)
		<-w.done
		require.NoError(t, w.err)
		assert.WithinRange(t, w.returnedAt, bubbleStart.Add(100*time.Millisecond), bubbleStart.Add(102*time.Millisecond))
	})},
	{"BlockingFailsWaitersAndRefundsThem", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "1/s burst 5")
		w := StartWaiter(t, b, 5)
		require.NoError(t, b.SetLimit(MustParseLimit("0/s")))
		w.assertFailedAt(t, 0, tokenbucket.ErrExceedsBurst)
		time.Sleep(2 * time.Second)
		StartWaiter(t, b, 1).assertFailedAt(t, 2*time.Second, tokenbucket.ErrExceedsBurst)
		require.NoError(t, b.SetLimit(MustParseLimit("1/s burst 5")))
		assert.Equal(t, 2, countAllowed(b, 5))
	})},
	{"WaitersStayPacedAfterAStall", queueing, runInBubble(func(t *testing.T, s subject) {
		const interval, maxAtOnce = 10 * time.Millisecond, 1 + 2 // Burst, and 20 ms of refill
		clock, withClock := NewManualClock()
		clock.FollowRealTime()
		b := s.newDrainedBucket(t, "100/s burst 1", withClock)
		waiters := make([]*Waiter, 400)
		for i := range waiters {
			waiters[i] = StartWaiter(t, b, 1)
		}
		synctest.Sleep(5*interval + interval/2)
		clock.Advance(3 * time.Second) // the limiter's time passes, and no timer fires
		for i, w := range waiters {
			<-w.done
			require.NoError(t, w.err)
			for j := range i {
				elapsed := w.returnedAt.Sub(waiters[j].returnedAt) + 4*time.Nanosecond
				require.LessOrEqual(t, i-j+1, maxAtOnce+int(elapsed/interval), "waiters %d to %d were released in %v", j, i, elapsed)
			}
		}
		assert.LessOrEqual(t, time.Since(bubbleStart), 401*interval, "the stall delayed the queue by more than its own length")
	})},
	{"PacesOneCallerAtTheFullRate", queueing, runInBubble(func(t *testing.T, s subject) {
		b := s.newDrainedBucket(t, "5000/s burst 1")
		for range 1000 {
			require.NoError(t, b.Wait(t.Context()))
		}
		assert.Equal(t, 200*time.Millisecond, time.Since(bubbleStart))
	})},
	{"RealWaitersAreNeverEarly", queueing, func(t *testing.T, s subject) {
		start := time.Now()
		b := s.newDrainedBucket(t, "5000/s burst 1")
		RunConcurrently(t, 4, func(int) (_ int, err error) {
			for i := 0; i < 25 && err == nil; i++ {
				err = b.Wait(t.Context())
			}
			return 0, err
		})
		assert.GreaterOrEqual(t, time.Since(start), 20*time.Millisecond)
	}},
}
