package redisbucket

import (
	"context"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/callerror"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

const (
	// maxConfirmInterval is how late a waiter can see a Refund, or another store's Reset or SetLimit.
	maxConfirmInterval = time.Second
	// maxCancelWait is how long a waiter whose context has ended waits for its refund.
	maxCancelWait = 50 * time.Millisecond
)

// A waiter is the state of one call to WaitN.
type waiter struct {
	store    *baseStore
	key      string
	redisKey string
	sum      fingerprint.Sum
	n        int

	limit  *scriptLimit // of the last request
	ticket [2]int64     // identifies the reservation; zero if there is none
	// unanswered is a request to reserve that may have been applied after the context ended.
	unanswered *request
}

// WaitN blocks until it has taken n tokens from key's bucket. It reserves them in one round
// trip, so all processes are served in arrival order. After it has slept it confirms the
// reservation with the server, so a Pause or Charge from any process delays it.
//
// It fails at once and takes nothing if n is negative, or with an error that matches
// [tokenbucket.ErrExceedsBurst], [tokenbucket.ErrWouldExceedDeadline] or
// [tokenbucket.ErrExhausted]. It also fails with those if a later change makes them true.
//
// A waiter that fails or is canceled gets a refund if it is the last in the queue.
// Otherwise those behind it keep their times, and its tokens return if they all cancel too.
func (s *baseStore) WaitN(ctx context.Context, key string, n int) error {
	w := waiter{store: s, key: key, redisKey: s.keys.getRedisKey(key), sum: fingerprint.String(key), n: n}
	for {
		signal := s.getWaiterSignal() // first, so that no change after the request is missed
		delay, err := w.advance(ctx)
		if err != nil {
			w.cancelReservation()
			return err
		}
		if delay == 0 {
			return nil
		}
		select {
		case <-time.After(min(delay, maxConfirmInterval)):
		case <-signal:
		case <-ctx.Done():
		}
	}
}

// advance reserves the tokens, or confirms the reservation. It returns the time until they are due.
func (w *waiter) advance(ctx context.Context) (time.Duration, error) {
	limit, err := w.store.getLimit(ctx, w.key)
	switch {
	case err != nil:
		return 0, err
	case w.n < 0 || !limit.canAdmit(w.n):
		err = callerror.Mark(waitqueue.NewCountError(w.n, limit.limit.Burst))
	case w.n == 0:
	case limit.isUnlimited():
		_, err = w.store.takeSlow(ctx, w.key, w.sum, limit, w.n)
		return 0, err
	default:
		w.limit = limit
		var delay time.Duration
		if w.hasTicket() {
			delay, err = w.confirmReservation(ctx)
		}
		if err == nil && !w.hasTicket() {
			delay, err = w.reserveTokens(ctx)
		}
		return delay, w.store.wrapError(err)
	}
	return 0, w.store.wrapError(err)
}

func (w *waiter) hasTicket() bool { return w.ticket != [2]int64{} }

func (w *waiter) newOperation(code opcode, arguments [2]int64) operation {
	return operation{redisKey: w.redisKey, limit: w.limit, code: code, cost: int64(w.n), arguments: arguments}
}

func (w *waiter) reserveTokens(ctx context.Context) (time.Duration, error) {
	maxWait := waitqueue.GetTimeout(ctx.Deadline())
	r := newRequest(ctx, w.newOperation(opReserve, [2]int64{maxWait.Microseconds()}))
	if err := w.store.transport.execute(r, w.store.timeout); err != nil {
		w.unanswered = r
		return 0, err
	}
	switch op := &r.operations[0]; {
	case op.err != nil:
		return 0, op.err
	case op.isDenied && op.values[0] == 1:
		return 0, waitqueue.NewDelayError(w.n, tokenbucket.Never, maxWait)
	case op.isDenied:
		return 0, waitqueue.NewDelayError(w.n, w.limit.getTimeUntil(op.balance, int64(w.n)), maxWait)
	default:
		w.store.denials.invalidateEntry(w.sum)
		w.ticket = [2]int64(op.values[:2])
		return w.limit.getTimeUntil(op.balance, 0), nil
	}
}

// confirmReservation drops the ticket if the server no longer honors it.
func (w *waiter) confirmReservation(ctx context.Context) (time.Duration, error) {
	answer, err := w.store.executeOperation(ctx, w.newOperation(opConfirm, w.ticket))
	if err != nil || !answer.isDenied {
		return 0, err
	}
	tokensBehind, isVoid := answer.values[0], answer.values[1] == 1
	if isVoid {
		w.ticket = [2]int64{}
		return 0, nil
	}
	delay := w.limit.getTimeUntil(answer.balance, -tokensBehind)
	if maxWait := waitqueue.GetTimeout(ctx.Deadline()); delay > maxWait || delay == tokenbucket.Never {
		return 0, waitqueue.NewDelayError(w.n, delay, maxWait)
	}
	return delay, nil
}

// cancelReservation gives up any reservation. The request continues in the background
// after maxCancelWait, so that an unresponsive server cannot delay the caller.
func (w *waiter) cancelReservation() {
	if !w.hasTicket() && w.unanswered == nil {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		w.refundReservation()
	}()
	select {
	case <-done:
	case <-time.After(maxCancelWait):
	}
}

func (w *waiter) refundReservation() {
	ctx := context.Background()
	if r := w.unanswered; r != nil && r.wait(ctx) == nil && r.operations[0].err == nil && !r.operations[0].isDenied {
		w.ticket = [2]int64(r.operations[0].values[:2])
	}
	if w.hasTicket() {
		// The caller already has an error, and tokens that are lost admit nothing.
		_, _ = w.store.executeOperation(ctx, w.newOperation(opCancel, w.ticket))
		w.store.denials.invalidateEntry(w.sum)
	}
}

// getWaiterSignal returns a channel that the next notifyWaiters closes.
func (s *baseStore) getWaiterSignal() <-chan struct{} {
	for {
		if signal := s.waiterSignal.Load(); signal != nil {
			return *signal
		}
		s.waiterSignal.CompareAndSwap(nil, new(make(chan struct{})))
	}
}

// notifyWaiters makes the store's sleeping waiters confirm their reservations now.
func (s *baseStore) notifyWaiters() {
	if signal := s.waiterSignal.Swap(nil); signal != nil {
		close(*signal)
	}
}
