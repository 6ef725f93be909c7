package httplimit

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/retryqueue"
)

// takeWithDelay is takeClaims under WithMaxDelay.
func (m *middleware) takeWithDelay(r *http.Request, e *evaluation) error {
	if !m.dryRun && slices.ContainsFunc(e.claims, lacksQueue) {
		return m.pollClaims(r.Context(), e)
	}
	return m.reserveClaims(r, e)
}

// shouldDelay reports whether e is a denial that ends within maxDelay.
func (m *middleware) shouldDelay(e *evaluation) bool {
	tightest := &e.decisions[e.ruleIndex]
	return !tightest.Allowed && tightest.RetryAfter <= m.maxDelay && tightest.RetryAfter != tokenbucket.Never
}

func lacksQueue(claim tokenbucket.Claim) bool {
	_, isWaiter := claim.Store.(tokenbucket.Waiter)
	return !isWaiter
}

// reserveClaims delays a request in its stores' own queues. Their RetryAfter includes earlier
// waiters, so a request that would wait too long is denied before it takes anything.
func (m *middleware) reserveClaims(r *http.Request, e *evaluation) error {
	ctx := r.Context()
	if err := e.takeClaims(ctx); err != nil || !m.shouldDelay(e) {
		return err
	}
	// Other goroutines use the copy, so that e stays on the stack of a request that is not delayed.
	shared := &evaluation{claims: slices.Clone(e.claims), tiers: slices.Clone(e.tiers), ruleIndex: e.ruleIndex}
	if isAcquired, err := m.waitForClaims(r, shared); !isAcquired {
		e.ruleIndex = shared.ruleIndex
		return err
	}
	for i, claim := range e.claims {
		// The tokens are taken, so a failure to read the new balance affects only the headers.
		if decision, err := claim.Store.Take(ctx, claim.Key, 0); err == nil {
			e.decisions[i] = decision
		}
		e.decisions[i].Allowed, e.decisions[i].RetryAfter = true, 0
	}
	return nil
}

// waitForClaims takes every claim or none. It waits for all of them concurrently, so
// that the request has its arrival position in each queue.
func (m *middleware) waitForClaims(r *http.Request, e *evaluation) (isAcquired bool, err error) {
	ctx, cancel := newDelayContext(r.Context(), m.maxDelay)
	defer cancel()
	var (
		group     sync.WaitGroup
		firstOnce sync.Once
		failed    bool
		isTaken   = make([]bool, len(e.claims))
	)
	waitForClaim := func(i int) {
		var waitErr error
		if claim := e.claims[i]; m.dryRun { // a dry run takes the tokens as debt, without the wait
			waitErr = claim.Store.Charge(ctx, claim.Key, claim.N)
		} else {
			waitErr = tokenbucket.Wait(ctx, claim.Store, claim.Key, claim.N)
		}
		if isTaken[i] = waitErr == nil; !isTaken[i] {
			firstOnce.Do(func() {
				if failed = true; !isDenial(ctx, waitErr) {
					e.ruleIndex, err = i, waitErr
				}
				cancel()
			})
		}
	}
	for i := 1; i < len(e.claims); i++ {
		group.Go(func() { waitForClaim(i) })
	}
	waitForClaim(0)
	group.Wait()
	for i := range e.claims {
		if failed && isTaken[i] {
			m.refundClaim(r, e, i)
		}
	}
	return !failed, err
}

// pollClaims delays a request that has a store without a queue. The request joins the
// middleware's queue for the bucket that denies it, whose head retries all its claims at once.
func (m *middleware) pollClaims(ctx context.Context, e *evaluation) error {
	hasDecisions := false
	retryClaims := func() (result retryqueue.Result, err error) {
		err = e.takeClaims(ctx)
		if hasDecisions = true; err != nil || e.decisions[e.ruleIndex].Allowed {
			return result, err
		}
		return convertDenial(ctx, &e.decisions[e.ruleIndex], e.claims[e.ruleIndex].N)
	}
	newRequest := func(i int) retryqueue.Request {
		return retryqueue.Request{Scope: i, Key: e.claims[i].Key, Cost: e.claims[i].N, MaxDelay: m.maxDelay}
	}
	queueIndex := -1
	for i, claim := range e.claims {
		if queueIndex < 0 && claim.N > 0 && m.queue.HasWaiters(newRequest(i)) {
			queueIndex = i // taking now would overtake those waiters
		}
	}
	if queueIndex < 0 {
		if err := e.takeClaims(ctx); err != nil || !m.shouldDelay(e) {
			return err
		}
		queueIndex, hasDecisions = e.ruleIndex, true
	}
	err := m.queue.Wait(ctx, newRequest(queueIndex), retryClaims)
	if err == nil || !isDenial(ctx, err) {
		return err
	}
	if claim := e.claims[queueIndex]; !hasDecisions { // refused by the queue, so only the headers need the balance
		decision, err := claim.Store.Take(ctx, claim.Key, 0)
		if e.ruleIndex = queueIndex; err != nil {
			return err
		}
		decision.Allowed, decision.RetryAfter = false, 1
		e.decisions[queueIndex] = decision
	}
	if delayErr, ok := errors.AsType[*retryqueue.DelayError](err); ok {
		tightest := &e.decisions[e.ruleIndex]
		tightest.RetryAfter = max(tightest.RetryAfter, delayErr.Delay)
	}
	return nil
}

// isDenial reports whether err, from a wait under ctx, means that the tokens do not come in time.
func isDenial(ctx context.Context, err error) bool {
	return errors.Is(err, tokenbucket.ErrWouldExceedDeadline) || errors.Is(err, tokenbucket.ErrTooManyWaiters) ||
		errors.Is(err, tokenbucket.ErrExceedsBurst) || errors.Is(err, tokenbucket.ErrExhausted) ||
		errors.Is(err, context.DeadlineExceeded) && ctx.Err() != nil
}

// delayGracePeriod lets a waiter whose tokens are due by the deadline wake up late.
const delayGracePeriod = time.Second

// A delayContext reports a deadline, which stores check when a waiter is queued, but
// ends only delayGracePeriod after it.
type delayContext struct {
	context.Context
	deadline time.Time
}

func newDelayContext(parent context.Context, maxDelay time.Duration) (context.Context, context.CancelFunc) {
	deadline := time.Now().Add(maxDelay)
	ctx, cancel := context.WithDeadline(parent, deadline.Add(delayGracePeriod))
	if parentDeadline, ok := parent.Deadline(); ok && parentDeadline.Before(deadline) {
		deadline = parentDeadline
	}
	return delayContext{ctx, deadline}, cancel
}

func (c delayContext) Deadline() (time.Time, bool) { return c.deadline, true }
