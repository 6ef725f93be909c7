package redisbucket

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// A fleet is processes that share the key "k" on a manual clock. Tests step its waiters themselves.
type fleet struct {
	t      *testing.T
	client *redis.Client
	clock  exact.Clock
	limit  tokenbucket.Limit
}

func newDrainedFleet(t *testing.T, limit tokenbucket.Limit) *fleet {
	f := &fleet{t: t, client: redistest.Start(t).Client(), limit: limit}
	mustTake(t, f.newProcess(), "k", limit.Burst)
	return f
}

func (f *fleet) newProcess() *Store {
	return useClock(newStore(f.t, f.client, "api", f.limit), &f.clock)
}

// reserve starts a waiter in a new process, and returns it and its delay.
func (f *fleet) reserve(n int) (*waiter, time.Duration) {
	s := f.newProcess()
	w := &waiter{store: &s.baseStore, key: "k", redisKey: s.keys.getRedisKey("k"), sum: fingerprint.String("k"), n: n}
	return w, f.getDelay(w)
}

func (f *fleet) getDelay(w *waiter) time.Duration {
	f.t.Helper()
	delay, err := w.advance(f.t.Context())
	require.NoError(f.t, err)
	return delay
}

func (f *fleet) getRetryAfter() time.Duration {
	return mustTake(f.t, f.newProcess(), "k", 1).RetryAfter
}

func (f *fleet) pause(duration time.Duration) {
	require.NoError(f.t, tokenbucket.Pause(f.t.Context(), f.newProcess(), "k", duration))
}

func TestWaitersOfAllProcessesAreServedInArrivalOrder(t *testing.T) {
	t.Parallel()
	f := newDrainedFleet(t, tokenbucket.PerSecond(1, 5))
	before := countScriptRuns(t, f.client)
	large, largeDelay := f.reserve(5)
	small, smallDelay := f.reserve(1)
	assert.Equal(t, 2, countScriptRuns(t, f.client)-before, "one round trip each")
	assert.Equal(t, []time.Duration{5 * time.Second, 6 * time.Second, 7 * time.Second}, []time.Duration{largeDelay, smallDelay, f.getRetryAfter()})
	f.clock.Advance(5*time.Second - time.Microsecond)
	assert.Equal(t, time.Microsecond, f.getDelay(large))
	f.clock.Advance(time.Microsecond)
	assert.Equal(t, time.Second, f.getDelay(small))
	assert.Zero(t, f.getDelay(large))
}

func TestPausesOverlapAndResumeFromAnEmptyBucket(t *testing.T) {
	t.Parallel()
	f := newDrainedFleet(t, tokenbucket.PerSecond(7, 100))
	f.clock.Advance(time.Minute)
	for _, duration := range []time.Duration{30*time.Second + time.Millisecond, 30*time.Second + time.Millisecond, time.Second, 0, -time.Hour} {
		f.pause(duration)
		assert.Equal(t, 30*time.Second+time.Millisecond, f.getRetryAfter())
	}
	f.clock.Advance(30*time.Second + time.Millisecond)
	assert.Equal(t, 1, mustTake(t, f.newProcess(), "k", 0).Remaining)
	assert.EqualValues(t, 1, f.client.DBSize(t.Context()).Val(), "a pause without waiters needs no wait record")

	f.pause(tokenbucket.Never)
	assert.InDelta(t, 18*exact.Year, f.getRetryAfter(), float64(time.Second), "the debt horizon")
}

func TestPauseNeedsAFiniteRefill(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	for _, limit := range []tokenbucket.Limit{tokenbucket.Unlimited(), tokenbucket.PerSecond(0, 5)} {
		require.ErrorIs(t, newStore(t, client, "api", limit).Pause(t.Context(), "k", time.Second), errors.ErrUnsupported)
	}
}

func TestPauseDelaysSleepingWaitersOfOtherProcesses(t *testing.T) {
	t.Parallel()
	f := newDrainedFleet(t, tokenbucket.PerSecond(1, 5))
	first, _ := f.reserve(1)
	second, _ := f.reserve(2)
	for range 10 {
		f.pause(30 * time.Second)
	}
	f.clock.Advance(3 * time.Second)
	assert.Equal(t, []time.Duration{27 * time.Second, 29 * time.Second, 30 * time.Second}, []time.Duration{f.getDelay(first), f.getDelay(second), f.getRetryAfter()})
	f.clock.Advance(27 * time.Second)
	assert.Zero(t, f.getDelay(first))
	assert.Equal(t, 2*time.Second, f.getDelay(second))
}

func TestLateWaiterIsNotReleasedInsideAPause(t *testing.T) {
	t.Parallel()
	f := newDrainedFleet(t, tokenbucket.PerSecond(1, 5))
	late, _ := f.reserve(1)
	punctual, _ := f.reserve(1)
	f.clock.Advance(2 * time.Second)
	require.Zero(t, f.getDelay(punctual))
	f.pause(30 * time.Second)
	assert.Equal(t, 30*time.Second, f.getDelay(late))
}

func TestChargeAndRefundMoveSleepingWaiters(t *testing.T) {
	t.Parallel()
	f := newDrainedFleet(t, tokenbucket.PerSecond(1, 5))
	w, _ := f.reserve(5)
	require.NoError(t, f.newProcess().Charge(t.Context(), "k", 10))
	assert.Equal(t, 15*time.Second, f.getDelay(w))
	require.NoError(t, f.newProcess().Refund(t.Context(), "k", 15))
	assert.Zero(t, f.getDelay(w))
}

func TestCancelAheadOfAWaiterDoesNotShareItsTime(t *testing.T) {
	t.Parallel()
	f := newDrainedFleet(t, tokenbucket.PerSecond(1, 1))
	a, _ := f.reserve(1)
	b, _ := f.reserve(1)
	a.refundReservation()
	c, delay := f.reserve(1)
	assert.Equal(t, []time.Duration{2 * time.Second, 3 * time.Second}, []time.Duration{f.getDelay(b), delay})
	c.refundReservation()
	assert.Equal(t, 3*time.Second, f.getRetryAfter(), "the last waiter is refunded")
}

func TestWaitersThatAllCancelReturnEveryToken(t *testing.T) {
	t.Parallel()
	f := newDrainedFleet(t, tokenbucket.PerSecond(1, 5))
	waiters := make([]*waiter, 20)
	for i := range waiters {
		waiters[i], _ = f.reserve(1 + i%5)
	}
	for _, i := range rand.Perm(len(waiters)) {
		waiters[i].refundReservation()
	}
	assert.Equal(t, time.Second, f.getRetryAfter())
}

func TestCancelDoesNotRefundWaitersOfAnEarlierQueue(t *testing.T) {
	t.Parallel()
	f := newDrainedFleet(t, tokenbucket.PerSecond(1, 5))
	first, _ := f.reserve(1)
	middle, _ := f.reserve(5)
	last, _ := f.reserve(1)
	middle.refundReservation()
	last.refundReservation()
	f.clock.Advance(time.Second)
	require.Zero(t, f.getDelay(first))

	f.clock.Advance(30 * time.Second)
	require.True(t, mustTake(t, f.newProcess(), "k", 5).Allowed)
	require.NoError(t, f.newProcess().Charge(t.Context(), "k", 1))
	w, _ := f.reserve(1)
	w.refundReservation()
	assert.Zero(t, mustTake(t, f.newProcess(), "k", 0).Remaining, "Burst was admitted at this instant")
	assert.Equal(t, 2*time.Second, f.getRetryAfter())
}

func TestRandomWaitersKeepTheBoundAndEveryPause(t *testing.T) {
	t.Parallel()
	limit := tokenbucket.PerSecond(1, 5)
	f, random := newDrainedFleet(t, limit), rand.New(rand.NewPCG(1, 2))
	model := exact.NewModel(limit, exact.Tolerance{})
	model.AddTokens(-limit.Burst)
	var waiters []*waiter
	var pausedUntil time.Duration
	servedCount := 0
	admit := func(n int) {
		require.NoError(t, model.CheckAllow(n, true))
		require.GreaterOrEqual(t, f.clock.Elapsed(), pausedUntil)
		servedCount++
	}
	for range 1000 {
		switch n := 1 + random.IntN(limit.Burst); random.IntN(20) {
		case 0, 1, 2:
			if w, delay := f.reserve(n); delay == 0 {
				admit(n)
			} else {
				waiters = append(waiters, w)
			}
		case 3, 4:
			if len(waiters) > 0 {
				i := random.IntN(len(waiters))
				waiters[i].refundReservation()
				waiters = slices.Delete(waiters, i, i+1)
			}
		case 5:
			if mustTake(t, f.newProcess(), "k", n).Allowed {
				admit(n)
			}
		case 6:
			f.pause(time.Duration(n) * time.Second)
			pausedUntil = max(pausedUntil, f.clock.Elapsed()+time.Duration(n)*time.Second)
		default:
			f.clock.Advance(time.Second)
			model.Advance(time.Second)
			waiters = slices.DeleteFunc(waiters, func(w *waiter) bool {
				isDue := f.getDelay(w) == 0
				if isDue {
					admit(w.n)
				}
				return isDue
			})
		}
	}
	assert.Greater(t, servedCount, 50)
}

func TestWaitThatCannotSucceedTakesNothing(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	s := newStore(t, client, "api", newQuota(5))
	require.NoError(t, tokenbucket.Wait(t.Context(), s, "k", 4))
	require.NoError(t, s.WaitN(t.Context(), "k", 0))
	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	require.ErrorIs(t, s.WaitN(ctx, "k", 2), tokenbucket.ErrWouldExceedDeadline)
	require.ErrorIs(t, s.WaitN(ctx, "k", math.MaxInt), tokenbucket.ErrExceedsBurst)
	require.ErrorContains(t, s.WaitN(ctx, "k", -1), "n = -1 is negative")
	cancel()
	require.ErrorIs(t, s.WaitN(ctx, "k", 1), context.Canceled)
	require.NoError(t, s.SetLimit(tokenbucket.PerSecond(0, 5)))
	require.ErrorIs(t, s.WaitN(t.Context(), "k", 2), tokenbucket.ErrExhausted)
	assert.Equal(t, 1, mustTake(t, s, "k", 0).Remaining)

	require.NoError(t, s.SetLimit(newQuota(5)))
	require.NoError(t, s.Charge(t.Context(), "k", math.MaxInt))
	require.ErrorIs(t, s.WaitN(t.Context(), "k", 1), tokenbucket.ErrExhausted, "at the debt horizon")
}

// startWait drains the key "k", starts a Wait for one token, and returns once that is reserved.
func startWait(ctx context.Context, t *testing.T, s *Store) <-chan error {
	mustTake(t, s, "k", s.Limit().Burst)
	done := make(chan error, 1)
	go func() { done <- tokenbucket.Wait(ctx, s, "k", 1) }()
	redistest.WaitUntil(t, "the token is reserved", func() bool { return getOwedTokens(t, s, "k") == 1 })
	return done
}

func TestSleepingWaiterFollowsItsStore(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	for limit, expectedErr := range map[tokenbucket.Limit]error{
		tokenbucket.PerSecond(100, 1): nil,
		tokenbucket.Unlimited():       nil,
		tokenbucket.PerSecond(0, 1):   tokenbucket.ErrExhausted,
		newQuota(0):                   tokenbucket.ErrExceedsBurst,
	} {
		s := newStore(t, client, newUniqueName(), newQuota(1))
		done := startWait(t.Context(), t, s)
		require.NoError(t, s.SetLimit(limit))
		require.ErrorIs(t, <-done, expectedErr, limit)
	}
}

func TestWaitFailsWhenAPauseOutlastsItsDeadline(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	s := newStore(t, client, "api", tokenbucket.PerHour(1, 1))
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Hour)
	defer cancel()
	done := startWait(ctx, t, s)
	require.NoError(t, newStore(t, client, "api", s.Limit()).Pause(t.Context(), "k", 3*time.Hour))
	require.ErrorIs(t, <-done, tokenbucket.ErrWouldExceedDeadline)
	redistest.WaitUntil(t, "the token is refunded", func() bool { return mustTake(t, s, "k", 1).RetryAfter <= 3*time.Hour })
}

func TestCanceledWaitIsRefunded(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	s := newStore(t, server.Client(), "api", newQuota(1), WithTimeout(time.Hour))
	isRefunded := func() bool { return mustTake(t, s, "k", 0).ResetAfter <= 24*time.Hour }
	ctx, cancel := context.WithCancel(t.Context())
	done := startWait(ctx, t, s)
	resume := server.Freeze()
	cancel()
	require.ErrorIs(t, <-done, context.Canceled, "a frozen server does not delay the return")
	resume()
	redistest.WaitUntil(t, "the token is refunded", isRefunded)

	// Cancel while the request to reserve is in flight.
	writes := countCommands(t, server.Client(), "set")
	ctx, cancel = context.WithCancel(t.Context())
	release := make(chan struct{})
	s.transport.client.AddHook(commandHook(func(redis.Cmder) { cancel(); <-release }))
	require.ErrorIs(t, s.WaitN(ctx, "k", 1), context.Canceled)
	close(release)
	observer := server.Client()
	redistest.WaitUntil(t, "it is reserved and canceled", func() bool { return countCommands(t, observer, "set") == writes+4 })
	assert.True(t, isRefunded())
}

func TestWaitIsPacedInRealTime(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	startedAt := time.Now()
	runConcurrently(t, 4, func(i int) error {
		s := newStore(t, server.Client(), "api", tokenbucket.PerSecond(100, 5))
		return errors.Join(s.WaitN(t.Context(), "k", 1+i), s.WaitN(t.Context(), "k", 5))
	})
	assert.GreaterOrEqual(t, time.Since(startedAt), 250*time.Millisecond, "30 tokens, less the Burst")
}
