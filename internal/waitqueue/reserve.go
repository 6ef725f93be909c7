package waitqueue

import (
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
)

// A Reservation holds all the state that Cancel needs, so the queue stores nothing
// for it. A reservation that was due immediately is the zero value.
type Reservation struct {
	batch  *batch
	bit    uint64 // its bit in batch.canceled
	tokens int64
	delay  time.Duration
	marker
	previous marker // the queue's lastReserved before it
}

// A marker locates a reservation in the queue.
type marker struct {
	position int64
	due      int64
	gap      *entry // the gap that counts its tokens, if a waiter was ahead of it
}

// A batch records which of 64 reservations are canceled. Sharing it saves each of
// them an allocation, and it is garbage collected with them.
type batch struct {
	queue            *Queue
	generation       uint64
	limitChangeCount uint64
	canceled         uint64
}

// Refuse makes the zero r a refused reservation, which is never due.
func (r *Reservation) Refuse() { r.delay = never }

// Reserve takes n tokens if they will be earned within maxWait, and sets the zero r.
func (q *Queue) Reserve(r *Reservation, n int, maxWait time.Duration) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	loan := q.account.Borrow(n, max(maxWait, 0))
	granted := loan.Outcome == bucketstate.Granted
	if backlogged := !granted || loan.Delay > 0; backlogged != q.backlogged.Load() {
		q.backlogged.Store(backlogged)
	}
	if !granted {
		r.Refuse()
	} else if loan.Delay > 0 {
		q.recordReservation(r, int64(n), loan.Now, loan.Delay)
	}
	return granted
}

func (q *Queue) recordReservation(r *Reservation, tokens, now int64, delay time.Duration) {
	if now >= q.lastReserved.due {
		q.activeReservations, q.withheldTokens = 0, 0
	}
	q.activeReservations++
	generation := q.generation.Load()
	if b := q.batch; q.nextBit == 0 || b.generation != generation || b.limitChangeCount != q.limitChangeCount {
		q.batch, q.nextBit = &batch{queue: q, generation: generation, limitChangeCount: q.limitChangeCount}, 1
	}
	r.batch, r.bit = q.batch, q.nextBit
	q.nextBit <<= 1

	r.tokens, r.position = tokens, q.recordBorrow(tokens)
	r.delay, r.due = delay, bucketstate.AddSaturating(now, delay)
	if r.gap = q.entries.ensureTailGap(); r.gap != nil {
		q.entries.resizeGap(r.gap, r.tokens)
	}
	last := &q.lastReserved
	r.previous.position, r.previous.due, r.previous.gap = last.position, last.due, last.gap
	// After a refund, the last reservation made need not be the last due.
	last.position, last.due, last.gap = r.position, max(r.due, last.due), r.gap
}

// IsBacklogged reports whether the last Reserve on q, which may be nil, found too few
// tokens. It is a hint that trying the fast path first would only cost a clock reading.
func (q *Queue) IsBacklogged() bool { return q != nil && q.backlogged.Load() }

// MayHaveReservations reports whether a reservation may be due after now. It does not
// wait for the lock, so it is true for a queue that another goroutine is using.
func (q *Queue) MayHaveReservations(now int64) bool {
	if !q.mu.TryLock() {
		return true
	}
	defer q.mu.Unlock()
	return q.lastReserved.due > now
}

func (q *Queue) hasReservations() bool {
	return q.lastReserved.due != 0 && !q.clock.HasReached(q.lastReserved.due)
}

// VoidReservations makes Cancel refund nothing for the reservations made so far. It takes no lock.
func (q *Queue) VoidReservations() { q.generation.Add(1) }

// Delay returns how long after Reserve the reservation is due.
func (r *Reservation) Delay() time.Duration { return r.delay }

// Cancel refunds as much as it can of a reservation that is not yet due.
func (r *Reservation) Cancel() {
	if r.batch == nil {
		return
	}
	q := r.batch.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	q.catchUp()
	if r.batch.canceled&r.bit != 0 || r.batch.generation != q.generation.Load() || q.clock.HasReached(r.due) {
		return
	}
	r.batch.canceled |= r.bit
	// A faster limit may have earned the tokens long ago. Refunding them now would
	// add them to everything that the bucket has earned since.
	if r.batch.limitChangeCount == q.limitChangeCount || q.account.Debt() > max(q.position-r.position, 0) {
		if refunded := q.refundTokens(r.tokens, r.position, r.due); r.gap.isLinked() {
			q.entries.resizeGap(r.gap, -refunded)
		}
	}
	if r.position == q.lastReserved.position {
		q.lastReserved = r.previous
	}
	if q.activeReservations--; q.activeReservations == 0 {
		q.refundWithheld()
	}
	q.reschedule()
}

// refundWithheld runs once every reservation is canceled. It only clears debt: withheld
// tokens whose time has passed are lost.
func (q *Queue) refundWithheld() {
	q.lastReserved.due = 0
	q.entries.removeGaps()
	if q.withheldTokens > 0 {
		q.account.RefundLoan(max(min(q.withheldTokens, q.account.Debt()-q.entries.tokens), 0), bucketstate.NoDueTime)
	}
}
