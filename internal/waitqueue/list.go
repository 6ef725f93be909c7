package waitqueue

// An entry is a waiter or a gap. A gap counts tokens that were borrowed behind a
// waiter and that no goroutine sleeps for, such as a run of reservations.
type entry struct {
	previous, next *entry
	linked         bool
	isWaiter       bool
	tokens         int64

	// Only for a waiter:
	position int64  // see Queue.position
	gap      *entry // the gap that counts, or will count, the next reservation behind it; see ensureGap
	err      error  // the result of the wait, once it is unlinked
	sleeper  sleeper
}

func (e *entry) isGap() bool { return !e.isWaiter }

func (e *entry) isLinked() bool { return e != nil && e.linked }

// ensureGap returns the gap of the waiter e, which is allocated once a caller follows e.
func (e *entry) ensureGap() *entry {
	if e.gap == nil {
		e.gap = &entry{}
	}
	return e.gap
}

// notifyWaiter wakes the waiter e, which may be nil, so that it polls the queue again.
func (e *entry) notifyWaiter() {
	if e != nil {
		e.sleeper.notify()
	}
}

// An entryList is a doubly linked list in arrival order, with the sum of its tokens.
type entryList struct {
	head, tail *entry
	tokens     int64
	gapCount   int
}

// insertAfter links e after previous, which is nil only if the list is empty.
func (l *entryList) insertAfter(e, previous *entry) {
	e.previous, e.next, e.linked = previous, nil, true
	if previous == nil {
		l.head = e
	} else {
		e.next, previous.next = previous.next, e
	}
	if e.next == nil {
		l.tail = e
	} else {
		e.next.previous = e
	}
	l.tokens += e.tokens
	if e.isGap() {
		l.gapCount++
	}
}

func (l *entryList) remove(e *entry) {
	if e.previous == nil {
		l.head = e.next
	} else {
		e.previous.next = e.next
	}
	if e.next == nil {
		l.tail = e.previous
	} else {
		e.next.previous = e.previous
	}
	l.tokens -= e.tokens
	if e.isGap() {
		l.gapCount--
	}
	e.previous, e.next, e.linked, e.tokens = nil, nil, false, 0
}

// resizeGap adds tokens to a linked gap, and removes the gap once it is empty.
func (l *entryList) resizeGap(gap *entry, tokens int64) {
	gap.tokens += tokens
	l.tokens += tokens
	if gap.tokens == 0 {
		l.remove(gap)
	}
}

// removeGaps leaves only waiters. It starts at the tail, where most gaps are.
func (l *entryList) removeGaps() {
	for e := l.tail; l.gapCount > 0; {
		previous := e.previous
		if e.isGap() {
			l.remove(e)
		}
		e = previous
	}
}

// ensureTailGap returns the gap at the tail, and links one if the tail is a waiter.
// It returns nil for an empty list, where no waiter depends on later tokens.
func (l *entryList) ensureTailGap() *entry {
	if l.tail != nil && !l.tail.isGap() {
		l.insertAfter(l.tail.ensureGap(), l.tail)
	}
	return l.tail
}

// pushWaiter links w at the tail. Waiters with no gap between them share the next gap.
func (l *entryList) pushWaiter(w *entry) {
	if l.tail != nil && !l.tail.isGap() {
		w.gap = l.tail.ensureGap()
	}
	l.insertAfter(w, l.tail)
}
