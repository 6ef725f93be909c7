package bucketmap

import (
	"iter"
	"math/bits"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

// A queue belongs to a client that has waiters or reservations.
type queue struct {
	userCount atomic.Int32 // or closed; on the cache line that a Reserve writes
	waitqueue.Queue
	account account
	next    atomic.Pointer[queue] // in its chain of a queueTable
}

// closed is the userCount of a queue that is deleted, or that the holder of its table's lock
// may be about to delete.
const closed = -1

func (q *queue) isInUse() bool { return q != nil && q.userCount.Load() > 0 }

// tryAcquire adds a user to q, unless q is nil or closed.
func (q *queue) tryAcquire() bool {
	for q != nil {
		userCount := q.userCount.Load()
		if userCount == closed {
			break
		}
		if q.userCount.CompareAndSwap(userCount, userCount+1) {
			return true
		}
	}
	return false
}

// tryClose closes q unless it has a user. The caller holds the table's lock, and reopens
// or deletes q before it unlocks.
func (q *queue) tryClose() bool { return q.userCount.CompareAndSwap(0, closed) }

func (q *queue) reopen() { q.userCount.Store(0) }

// A queueTable is a chained hash table of the queues of one table's clients. Changing it
// requires that table's lock. Without the lock, findQueue can miss a queue that is being relinked.
type queueTable struct {
	chains atomic.Pointer[queueChains] // nil if there are no queues
	count  int
}

// The length of a queueChains is a power of two.
type queueChains []atomic.Pointer[queue]

func (c queueChains) getHead(key Key) *atomic.Pointer[queue] { return &c[key.Lo&uint64(len(c)-1)] }

func (c queueChains) linkQueue(q *queue) {
	head := c.getHead(q.account.key)
	q.next.Store(head.Load())
	head.Store(q) // publishes q to findQueue
}

func (t *queueTable) isEmpty() bool { return t.chains.Load() == nil }

// findQueue returns key's queue, or nil.
func (t *queueTable) findQueue(key Key) *queue {
	chains := t.chains.Load()
	if chains == nil {
		return nil
	}
	q := chains.getHead(key).Load()
	for q != nil && q.account.key != key {
		q = q.next.Load()
	}
	return q
}

// insertQueue adds q, and keeps at least two chains for each queue.
func (t *queueTable) insertQueue(q *queue) {
	chains := t.chains.Load()
	if t.count++; chains == nil || len(*chains) < 2*t.count {
		chains = new(make(queueChains, 4<<bits.Len(uint(t.count-1))))
		for old := range t.iterateQueues() {
			chains.linkQueue(old)
		}
		t.chains.Store(chains)
	}
	chains.linkQueue(q)
}

// deleteQueue removes the closed q. Its reservations can no longer be refunded.
func (t *queueTable) deleteQueue(q *queue) {
	q.VoidReservations()
	link := t.chains.Load().getHead(q.account.key)
	for link.Load() != q {
		link = &link.Load().next
	}
	link.Store(q.next.Swap(nil)) // or a Reservation that refers to q would retain the chain
	if t.count--; t.count == 0 {
		t.chains.Store(nil)
	}
}

// iterateQueues yields each queue. The caller may delete or relink the one that it was given.
func (t *queueTable) iterateQueues() iter.Seq[*queue] {
	return func(yield func(*queue) bool) {
		chains := t.chains.Load()
		for i := 0; chains != nil && i < len(*chains); i++ {
			for q := (*chains)[i].Load(); q != nil; {
				next := q.next.Load()
				if !yield(q) {
					return
				}
				q = next
			}
		}
	}
}
