package redisbucket

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxBatchSize, in operations, bounds how long one script blocks the server.
	maxBatchSize = 128
	// maxSenders lets the server work on one batch while another is in transit.
	maxSenders = 2
	// lingerDivisor is the timeout divided by the longest wait of a batch for a free sender.
	// On a slow network, a wait for a whole round trip would leave no time for its own.
	lingerDivisor = 10
)

// A request is one caller's operations. If there are several, they are applied atomically.
type request struct {
	ctx        context.Context
	operations []operation
	batch      *batch
	storage    [1]operation // backs operations, to save an allocation
}

func newRequest(ctx context.Context, op operation) *request {
	r := &request{ctx: ctx, storage: [1]operation{op}}
	r.operations = r.storage[:]
	return r
}

// wait blocks until r's results are readable, or returns why they are not.
func (r *request) wait(ctx context.Context) error {
	b := r.batch
	if done := ctx.Done(); done == nil {
		<-b.ctx.Done()
	} else {
		select {
		case <-b.ctx.Done():
		case <-done:
		}
	}
	if b.isAnswered.Load() {
		return nil
	}
	if err := getContextError(ctx); err != nil {
		return err
	}
	return timeoutError(b.timeout)
}

// withTimeout returns a context that applies one timeout to a call with several steps.
func withTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, timeoutError(timeout))
}

// getContextError returns ctx.Err, or the timeout error if withTimeout ended ctx.
func getContextError(ctx context.Context) error {
	err := ctx.Err()
	if err != nil {
		if timeout, ok := errors.AsType[timeoutError](context.Cause(ctx)); ok {
			return timeout
		}
	}
	return err
}

// A queue batches the requests for one server that arrive during a round trip. A lone
// request is sent at once. Senders are goroutines that exit when there is no work. They
// let a caller return on time, however long go-redis blocks.
type queue struct {
	transport      *transport
	timeout        time.Duration
	isScriptLoaded atomic.Bool // the server has received the script's source

	mu          sync.Mutex
	openBatch   *batch // accepts requests; nil unless every sender is busy
	senderCount int    // excludes senders whose batch has timed out
}

// A batch is the requests that share a round trip and a deadline.
type batch struct {
	requests       []*request
	operationCount int
	timeout        time.Duration
	lingerTimer    *time.Timer

	ctx        context.Context // ends when the batch is answered or has timed out
	cancel     context.CancelFunc
	isAnswered atomic.Bool // publishes the results to the callers
}

// submit adds r to a batch. If canBlock is set it may also send the batch, which
// saves two goroutine switches.
func (q *queue) submit(r *request, canBlock bool) {
	q.mu.Lock()
	if q.openBatch == nil {
		q.openBatch = &batch{timeout: q.timeout}
		q.openBatch.ctx, q.openBatch.cancel = context.WithTimeout(context.Background(), q.timeout)
	}
	b := q.openBatch
	r.batch = b
	b.requests = append(b.requests, r)
	b.operationCount += len(r.operations)
	if q.senderCount >= maxSenders && b.operationCount < maxBatchSize {
		if b.lingerTimer == nil {
			b.lingerTimer = time.AfterFunc(q.timeout/lingerDivisor, func() { q.flushBatch(b) })
		}
		q.mu.Unlock()
		return
	}
	q.senderCount++
	q.closeBatch()
	q.mu.Unlock()
	if canBlock {
		b = q.sendBatch(b)
	}
	if b != nil {
		go q.runSender(b)
	}
}

// closeBatch removes the open batch and returns it. The caller holds mu.
func (q *queue) closeBatch() *batch {
	b := q.openBatch
	q.openBatch = nil
	if b.lingerTimer != nil {
		b.lingerTimer.Stop()
	}
	return b
}

// flushBatch sends b as an additional sender, if b is still open.
func (q *queue) flushBatch(b *batch) {
	q.mu.Lock()
	if q.openBatch != b {
		q.mu.Unlock()
		return
	}
	q.senderCount++
	q.closeBatch()
	q.mu.Unlock()
	q.runSender(b)
}

// runSender sends b, and then each batch that accumulates meanwhile.
func (q *queue) runSender(b *batch) {
	growStack(0)
	for b != nil {
		b = q.sendBatch(b)
	}
}

// growStack gives a new goroutine the stack that go-redis needs, while there is
// nothing on it to copy. Growing it by steps costs a tenth of a lone call's CPU.
//
//go:noinline
func growStack(index int) byte {
	var frame [10 << 10]byte
	return frame[index]
}

// sendBatch sends b, and returns the next batch for the same sender, if any.
func (q *queue) sendBatch(b *batch) (next *batch) {
	// A connection can hang forever, so at the timeout another goroutine replaces this sender.
	stopTimeoutHandler := context.AfterFunc(b.ctx, func() {
		q.transport.reloadSlots()
		q.runSender(q.takeNextBatch())
	})
	activeRequests := slices.DeleteFunc(b.requests, func(r *request) bool {
		err := getContextError(r.ctx)
		if err != nil {
			decodeReply([]*request{r}, "", err)
		}
		return err != nil
	})
	if len(activeRequests) > 0 {
		q.transport.sendRequests(b.ctx, q, activeRequests)
	}
	if stopTimeoutHandler() {
		next = q.takeNextBatch() // first, so that a caller who returns at once finds a free sender
	}
	b.isAnswered.Store(true)
	b.cancel()
	return next
}

// takeNextBatch returns the open batch, or nil if the calling sender must exit.
func (q *queue) takeNextBatch() *batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.openBatch == nil || q.senderCount > maxSenders {
		q.senderCount--
		return nil
	}
	return q.closeBatch()
}
