// Package waitqueue is the queue behind Wait and Reserve, for every kind of bucket.
//
// A caller borrows its tokens on arrival, so the balance becomes negative. Allow then
// finds no tokens: it cannot starve the queue, and does not need to read it. The queue
// only computes when each waiter's tokens have been earned. The head is due once the
// debt is at most what the entries behind it borrowed. So only the head needs a timer,
// and when a waiter is canceled the others advance without being updated.
package waitqueue

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
)

const never = bucketstate.Never

// maxCatchUp is the refill, beyond one Burst, that overdue waiters receive at once. It
// keeps the full rate when a timer is late, and bounds the release after a stall.
const maxCatchUp = 20 * time.Millisecond

// A Queue orders the callers of one bucket.
type Queue struct {
	// Most calls of Reserve write only the first 56 bytes, so cores exchange one cache line.
	mu sync.Mutex
	// position counts the tokens borrowed, and may wrap. The difference between two
	// callers' positions is what was borrowed after the first, up to and including the second.
	position           int64
	lastReserved       marker // but its due time is the latest of all pending reservations
	nextBit            uint64 // of batch; zero once all 64 are assigned
	activeReservations int    // made and not canceled, since the last time that none was pending

	withheldTokens   int64 // that cancellations could not refund, since the same time
	batch            *batch
	limitChangeCount uint64
	entries          entryList
	waiterCount      int
	bounds           LimitBounds // those that the entries were last validated against

	// These fields do not require mu.
	account    Account
	clock      *clock.Clock
	maxWaiters int
	backlogged atomic.Bool
	generation atomic.Uint64 // canceling a reservation of an earlier generation refunds nothing
}

// Init initializes the zero q for account.
func (q *Queue) Init(account Account, c *clock.Clock, maxWaiters int) {
	q.account, q.clock, q.maxWaiters = account, c, maxWaiters
}

// New returns an empty queue for account.
func New(account Account, c *clock.Clock, maxWaiters int) *Queue {
	q := new(Queue)
	q.Init(account, c, maxWaiters)
	return q
}

// Add refunds tokens, or charges them if negative, and reschedules the waiters.
func (q *Queue) Add(tokens int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.catchUp()
	charged := q.account.Add(tokens)
	// A reservation's time is fixed, so a charge must not delay an earlier waiter
	// to that same time. The charge is queued behind the reservation.
	if gap := q.lastReserved.gap; charged > 0 && gap.isLinked() && q.hasReservations() {
		q.entries.resizeGap(gap, charged)
	}
	q.reschedule()
}

// Reset calls fill to set the balance to Burst minus what the waiters borrowed, so that
// they draw on the full bucket in order. Pending reservations can no longer be refunded.
func (q *Queue) Reset(fill func(owed int64)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.catchUp()
	q.VoidReservations()
	q.entries.removeGaps()
	fill(q.entries.tokens)
	q.reschedule()
}

// Pause lowers the balance so that no token, for a waiter or a new caller, is due within
// duration. Pending reservations keep their times, and can no longer be refunded.
func (q *Queue) Pause(duration time.Duration) bucketstate.Outcome {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.catchUp()
	outcome := q.account.CapBalance(1-q.entries.tokens, -duration)
	if outcome == bucketstate.Granted {
		q.VoidReservations()
		q.reschedule()
	}
	return outcome
}

// NotifyLimitChange reschedules the waiters under a new limit.
func (q *Queue) NotifyLimitChange() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.limitChangeCount++
	q.catchUp()
	q.entries.head.notifyWaiter()
}

// reschedule follows a change to the balance.
func (q *Queue) reschedule() {
	q.releaseDueWaiters(false)
	q.entries.head.notifyWaiter()
}

// catchUp releases the waiters that became due as time passed, and returns the head's delay.
func (q *Queue) catchUp() time.Duration { return q.releaseDueWaiters(true) }

// releaseDueWaiters ends the waits that are over, and returns the head's delay.
// With limitRelease, it first discards refill beyond Burst plus maxCatchUp.
func (q *Queue) releaseDueWaiters(limitRelease bool) time.Duration {
	for previousHead := q.entries.head; q.entries.head != nil; {
		head := q.entries.head
		if head.isGap() {
			q.entries.remove(head)
			continue
		}
		delay, bounds := q.account.TimeUntilDebt(q.entries.tokens - head.tokens)
		switch {
		case bounds != q.bounds || head.tokens > bounds.Burst:
			q.applyBounds(bounds)
		case delay == 0:
			if limitRelease && q.entries.tokens > bounds.Burst {
				q.account.CapBalance(bounds.Burst-q.entries.tokens, maxCatchUp) // the head stays due
				limitRelease = false
			}
			q.releaseWaiter(head, nil)
		case delay == never:
			q.cancelWaiter(head, NewDelayError(int(head.tokens), never, never))
		default:
			if head != previousHead {
				head.notifyWaiter() // it needs a timer now
			}
			return delay
		}
	}
	return never
}

// applyBounds fails the waiters that a new limit cannot serve.
func (q *Queue) applyBounds(bounds LimitBounds) {
	// The limit change erased any debt beyond a lower MaxDebt, so the entries that
	// borrowed it are removed without a refund.
	for bounds.MaxDebt < q.bounds.MaxDebt && q.entries.tokens > bounds.MaxDebt && q.entries.tail != q.entries.head {
		q.VoidReservations()
		if tail := q.entries.tail; tail.isGap() {
			q.entries.remove(tail)
		} else {
			q.releaseWaiter(tail, NewDelayError(int(tail.tokens), never, never))
		}
	}
	q.bounds = bounds
	waiterCount := q.waiterCount
	for e := q.entries.head; e != nil; {
		next := e.next
		if !e.isGap() && e.tokens > bounds.Burst {
			q.cancelWaiter(e, NewCountError(int(e.tokens), int(bounds.Burst)))
		}
		e = next
	}
	// What those waiters had earned, and the others now receive, is cut to the new Burst.
	if q.waiterCount < waiterCount && bounds.Burst > 0 {
		q.account.CapBalance(bounds.Burst-q.entries.tokens, 0)
	}
}

// releaseWaiter ends the wait of w with err.
func (q *Queue) releaseWaiter(w *entry, err error) {
	q.entries.remove(w)
	q.waiterCount--
	w.err = err
	w.notifyWaiter()
}

// cancelWaiter ends the wait of w with err, and refunds its tokens.
func (q *Queue) cancelWaiter(w *entry, err error) {
	if withheld := w.tokens - q.refundTokens(w.tokens, w.position, bucketstate.NoDueTime); withheld > 0 {
		// The withheld tokens go in the next gap, so that the waiters before that gap advance.
		if !w.gap.isLinked() {
			w.gap = &entry{}
			q.entries.insertAfter(w.gap, w)
		}
		q.entries.resizeGap(w.gap, withheld)
	}
	q.releaseWaiter(w, err)
}

// recordBorrow counts tokens that a caller borrowed, and returns the caller's position.
func (q *Queue) recordBorrow(tokens int64) int64 {
	q.position += tokens
	return q.position
}

// refundTokens refunds the tokens borrowed at position, and returns how many it could.
// A later reservation keeps its time, so everything borrowed up to it is withheld:
// once refunded, those tokens could be taken again just when that reservation is due.
func (q *Queue) refundTokens(tokens, position, due int64) int64 {
	if reservedTokens := q.lastReserved.position - position; reservedTokens > 0 && q.hasReservations() {
		q.withheldTokens += min(reservedTokens, tokens)
		tokens -= min(reservedTokens, tokens)
	} else if position == q.position {
		q.position -= tokens
	}
	q.account.RefundLoan(tokens, due)
	return tokens
}
