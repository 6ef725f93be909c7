// Package retryqueue makes callers wait, in arrival order, on a store that can only
// tell them when to retry. Each key has a FIFO queue in which only the head polls.
package retryqueue

import (
	"container/list"
	"context"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

const (
	// maxPollInterval bounds how late the head sees a refund or a raised limit.
	maxPollInterval = time.Second
	// defaultPollInterval replaces the RetryAfter of a store that reports none.
	defaultPollInterval = 10 * time.Millisecond

	never time.Duration = math.MaxInt64
)

// A Request describes one caller of [Queue.Wait].
type Request struct {
	// Callers with the same Scope and Key share a queue. Scope is nil or comparable.
	Scope any
	Key   string
	// Cost is the token count, from which the delay of later callers is estimated.
	Cost int
	// MaxDelay, if positive, bounds the wait in addition to the context's deadline.
	MaxDelay time.Duration
}

// A Result is the outcome of one attempt. The zero Result is success.
type Result struct {
	// Delay is the time until the next attempt can succeed.
	Delay time.Duration
	// Rate is the tokens a second available to later callers once Delay has passed,
	// or 0 if that is unknown.
	Rate float64
}

// ConvertDenial returns the Result for a Take of n tokens that was denied with
// retryAfter, under a limit of burst and rate. If no wait would help, it returns
// the error that WaitN would.
func ConvertDenial(ctx context.Context, n int, retryAfter time.Duration, burst int, rate float64) (Result, error) {
	switch {
	case n < 0 || n > burst && retryAfter == never:
		return Result{}, waitqueue.NewCountError(n, burst)
	case retryAfter == never:
		return Result{}, waitqueue.NewDelayError(n, never, waitqueue.GetTimeout(ctx.Deadline()))
	case retryAfter <= 0:
		return Result{Delay: defaultPollInterval}, nil
	}
	return Result{Delay: retryAfter, Rate: rate}, nil
}

// A DelayError reports a wait that would pass the context's deadline or MaxDelay. It
// matches tokenbucket.ErrWouldExceedDeadline and [context.DeadlineExceeded].
type DelayError struct {
	Delay    time.Duration // a lower bound on the remaining wait
	TimeLeft time.Duration // until the deadline
}

func (e *DelayError) Error() string {
	if e.Delay == never {
		return "tokenbucket: an infinite wait exceeds the deadline"
	}
	return fmt.Sprintf("tokenbucket: wait of %v exceeds the deadline in %v", e.Delay, e.TimeLeft)
}

func (e *DelayError) Unwrap() error { return waitqueue.ErrWouldExceedDeadline }

// Timeout returns true, as net.Error and url.Error expect of a missed deadline.
func (e *DelayError) Timeout() bool { return true }

// A Queue holds a FIFO queue for each key that has waiters, and no memory for any
// other. The zero Queue is ready to use.
type Queue struct {
	keyCount atomic.Int64 // len(byKey), readable without mu
	mu       sync.Mutex
	byKey    map[queueKey]*keyQueue
}

type queueKey struct {
	scope any
	key   string
}

// A keyQueue is guarded by Queue.mu.
type keyQueue struct {
	key       queueKey
	waiters   list.List // of *waiter
	totalCost float64   // of all waiters

	// From the head's last denial: headCost tokens are due at dueAt, and the rest follow at rate.
	dueAt    time.Time
	headCost float64
	rate     float64
}

type waiter struct {
	queue      *keyQueue
	element    *list.Element
	cost       float64
	becameHead chan struct{} // closed when the waiter reaches the head
}

// HasWaiters reports whether a call of Wait with request would queue behind another.
func (q *Queue) HasWaiters(request Request) bool {
	if q.keyCount.Load() == 0 {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.byKey[queueKey{request.Scope, request.Key}] != nil
}

// Wait calls try until it returns the zero Result or an error, and returns that error.
// While the key has no waiters the first attempt is immediate, and nothing is allocated.
// Otherwise try is first called when all earlier waiters have left.
//
// Wait returns ctx.Err() when ctx ends, and a [*DelayError] as soon as the wait is
// known to pass the deadline of ctx or request.MaxDelay.
func (q *Queue) Wait(ctx context.Context, request Request, try func() (Result, error)) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	var result Result
	if !q.HasWaiters(request) {
		if result, err = try(); err != nil || result.Delay <= 0 {
			return err
		}
	}

	deadline, _ := ctx.Deadline()
	var maxDelayExpired <-chan time.Time
	if request.MaxDelay > 0 {
		if maxDelayAt := time.Now().Add(request.MaxDelay); deadline.IsZero() || maxDelayAt.Before(deadline) {
			deadline, maxDelayExpired = maxDelayAt, time.After(request.MaxDelay)
		}
	}
	w, isHead, err := q.enqueueWaiter(request, result, deadline)
	if err != nil {
		return err
	}
	hasTokens := false
	defer func() { q.removeWaiter(w, hasTokens) }() // also if try panics

	if !isHead {
		select {
		case <-w.becameHead:
			result = Result{}
		case <-maxDelayExpired:
			return &DelayError{Delay: q.estimateHeadDelay(w.queue)}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	for {
		if result.Delay > 0 {
			select {
			case <-time.After(min(result.Delay, maxPollInterval)):
			case <-ctx.Done():
			}
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if result, err = try(); err != nil || result.Delay <= 0 {
			hasTokens = err == nil
			return err
		}
		q.mu.Lock()
		w.queue.recordDenial(w.cost, result)
		q.mu.Unlock()
		if err := checkDeadline(deadline, result.Delay); err != nil {
			return err
		}
	}
}

// enqueueWaiter appends a waiter unless its tokens are due after deadline. firstResult is
// the caller's own denial, or zero if it made no attempt.
func (q *Queue) enqueueWaiter(request Request, firstResult Result, deadline time.Time) (w *waiter, isHead bool, err error) {
	cost := float64(max(request.Cost, 0))
	q.mu.Lock()
	defer q.mu.Unlock()
	queue, delay := q.byKey[queueKey{request.Scope, request.Key}], firstResult.Delay
	if queue != nil {
		delay = max(delay, queue.estimateDelay(cost))
	}
	if err := checkDeadline(deadline, delay); err != nil {
		return nil, false, err
	}
	if isHead = queue == nil; isHead {
		queue = &keyQueue{key: queueKey{request.Scope, strings.Clone(request.Key)}}
		queue.recordDenial(cost, firstResult)
		if q.byKey == nil {
			q.byKey = map[queueKey]*keyQueue{}
		}
		q.byKey[queue.key] = queue
		q.keyCount.Add(1)
	}
	w = &waiter{queue: queue, cost: cost, becameHead: make(chan struct{})}
	w.element = queue.waiters.PushBack(w)
	queue.totalCost += cost
	return w, isHead, nil
}

// removeWaiter unlinks w and, if it was the head, wakes its successor.
func (q *Queue) removeWaiter(w *waiter, hasTokens bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	queue := w.queue
	wasHead := queue.waiters.Front() == w.element
	queue.waiters.Remove(w.element)
	queue.totalCost -= w.cost
	if hasTokens {
		queue.headCost -= w.cost
	}
	switch next := queue.waiters.Front(); {
	case next == nil:
		delete(q.byKey, queue.key)
		if q.keyCount.Add(-1) == 0 {
			q.byKey = nil // a map never shrinks
		}
	case wasHead:
		close(next.Value.(*waiter).becameHead)
	}
}

// estimateHeadDelay returns a positive lower bound on the wait of a caller behind queue's head.
func (q *Queue) estimateHeadDelay(queue *keyQueue) time.Duration {
	q.mu.Lock()
	defer q.mu.Unlock()
	return max(time.Until(queue.dueAt), 1)
}

func (k *keyQueue) recordDenial(headCost float64, result Result) {
	k.dueAt, k.headCost, k.rate = time.Now().Add(result.Delay), headCost, result.Rate
}

// estimateDelay returns a lower bound on the wait of a new last waiter. It assumes that
// no waiter cancels, and that nothing is refunded.
func (k *keyQueue) estimateDelay(cost float64) time.Duration {
	delay := time.Until(k.dueAt)
	if k.rate <= 0 {
		return delay
	}
	nanoseconds := float64(delay) + (k.totalCost+cost-k.headCost)*float64(time.Second)/k.rate
	if nanoseconds >= float64(never) {
		return never
	}
	return time.Duration(max(nanoseconds, 0))
}

// checkDeadline returns a [*DelayError] if delay ends after deadline, which is zero for none.
func checkDeadline(deadline time.Time, delay time.Duration) error {
	if deadline.IsZero() || delay <= 0 {
		return nil
	}
	if timeLeft := time.Until(deadline); delay > timeLeft {
		return &DelayError{Delay: delay, TimeLeft: max(timeLeft, 0)}
	}
	return nil
}
