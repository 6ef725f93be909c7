package waitqueue

import (
	"context"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
)

// A new client of a full map has no bucket to borrow from, so it polls for capacity.
const (
	minCapacityPollInterval = time.Millisecond
	maxCapacityPollInterval = time.Second
)

// Wait blocks until it has taken n tokens.
func (q *Queue) Wait(ctx context.Context, n int) error {
	w, delay, err := q.enqueueWaiter(ctx, n)
	for w == nil && delay > 0 {
		q.sleepForCapacity(ctx, delay)
		w, delay, err = q.enqueueWaiter(ctx, n)
	}
	for w != nil {
		w.sleeper.sleep(ctx.Done(), delay)
		var isWaiting bool
		if delay, isWaiting = q.pollWaiter(w, ctx.Err()); !isWaiting {
			return w.err
		}
	}
	return err
}

// enqueueWaiter borrows n tokens. If they are not yet earned, it returns a linked waiter and
// the argument for its first sleep. If the map is full it returns only a delay, and the caller
// must call sleepForCapacity.
func (q *Queue) enqueueWaiter(ctx context.Context, n int) (*entry, time.Duration, error) {
	if err := ctx.Err(); err != nil {
		return nil, 0, err
	}
	deadline, hasDeadline := ctx.Deadline() // the caller's code, so not under the lock
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiterCount >= q.maxWaiters {
		q.catchUp() // some waiters may be due and not yet awake
	}
	timeout := GetTimeout(deadline, hasDeadline)
	maxWait := timeout
	if q.waiterCount >= q.maxWaiters {
		maxWait = 0
	}
	switch loan := q.account.Borrow(n, maxWait); {
	case loan.Outcome != bucketstate.Granted:
		delay, err := q.handleRefusal(n, loan, timeout)
		return nil, delay, err
	case loan.Delay == 0:
		return nil, 0, nil
	}
	return q.linkWaiter(int64(n))
}

// handleRefusal is the end of enqueueWaiter, for a loan that was not granted.
func (q *Queue) handleRefusal(n int, loan Loan, timeout time.Duration) (capacityDelay time.Duration, err error) {
	mayGetCapacity := loan.Outcome == bucketstate.MapFull && loan.Delay != never
	switch {
	case q.waiterCount >= q.maxWaiters && (loan.Outcome == bucketstate.Insufficient || mayGetCapacity):
		return 0, newQueueFullError(q.maxWaiters)
	case mayGetCapacity && loan.Delay <= timeout:
		q.waiterCount++
		return min(max(loan.Delay, minCapacityPollInterval), maxCapacityPollInterval), nil
	case loan.Outcome == bucketstate.InvalidCount:
		return 0, NewCountError(n, loan.Burst)
	case loan.Outcome == bucketstate.MapFull && !mayGetCapacity:
		return 0, newExhaustedError(n, "the limiter is at WithMaxClients, and no bucket refills", timeout)
	case loan.Outcome == bucketstate.Exhausted:
		loan.Delay = never
	}
	return 0, NewDelayError(n, loan.Delay, timeout)
}

// linkWaiter is the end of enqueueWaiter, for a caller that has borrowed tokens.
func (q *Queue) linkWaiter(tokens int64) (w *entry, preciseDelay time.Duration, err error) {
	w = &entry{isWaiter: true, tokens: tokens, position: q.recordBorrow(tokens)}
	q.entries.pushWaiter(w)
	if q.waiterCount++; w != q.entries.head {
		w.sleeper.wake = make(chan struct{}, 1)
		return w, 0, nil
	}
	delay := q.catchUp() // also records the bounds that the list starts under
	if !w.isLinked() {
		return nil, 0, w.err
	}
	return w, w.sleeper.setTimer(q.clock, delay, q.bounds.FillTime), nil
}

func (q *Queue) sleepForCapacity(ctx context.Context, delay time.Duration) {
	select {
	case <-time.After(delay):
	case <-ctx.Done():
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiterCount--
}

// pollWaiter reports whether w must keep waiting, and returns the argument for its next sleep.
// A waiter that is due gets its tokens even if its context has since ended with ctxErr.
func (q *Queue) pollWaiter(w *entry, ctxErr error) (preciseDelay time.Duration, isWaiting bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !w.isLinked() {
		return 0, false
	}
	w.sleeper.isPolling = true
	delay := q.catchUp()
	switch isHead := w == q.entries.head; {
	case w.isLinked() && ctxErr != nil:
		// The head's time depends only on what was borrowed up to it.
		if q.cancelWaiter(w, ctxErr); isHead {
			q.reschedule()
		}
	case isHead:
		preciseDelay = w.sleeper.setTimer(q.clock, delay, q.bounds.FillTime)
	}
	w.sleeper.isPolling = false
	return preciseDelay, w.isLinked()
}
