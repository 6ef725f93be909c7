// Package iolimit throttles readers, writers and connections with a bucket of one
// token per byte.
//
// Streams that share a bucket wait in FIFO order, for chunks of at most 32 KiB, and
// SetLimit on the bucket applies in mid-transfer. A limit with Burst 0 returns
// [tokenbucket.ErrExceedsBurst], and an empty bucket that never refills returns
// [tokenbucket.ErrExhausted]. To reach its full rate, a limit needs a Burst of at
// least one millisecond of bytes.
package iolimit

import (
	"context"
	"errors"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// A Bucket is the limiter that a stream takes its tokens from. The Bucket types of
// packages atomicbucket, mutexbucket and sharded implement it.
type Bucket interface {
	AllowN(n int) bool
	Take(n int) tokenbucket.Decision
	WaitN(ctx context.Context, n int) error
	Refund(n int)
	Limit() tokenbucket.Limit
}

// These bound the chunk that a stream waits for, so that the transfer rate is
// smooth and a stream's share does not depend on its buffer size.
const (
	maxChunkDuration = 50 * time.Millisecond
	maxChunkBytes    = 32 << 10
)

type throttle struct {
	ctx    context.Context
	bucket Bucket
}

// getChunkSize returns how many of requestedBytes to transfer next: up to the
// balance or one chunk, whichever is larger. It is 0 only if requestedBytes or Burst is.
func (t throttle) getChunkSize(requestedBytes int) int {
	limit := t.bucket.Limit()
	refillBytes := min(float64(limit.Refill)*float64(maxChunkDuration)/float64(limit.Per), maxChunkBytes)
	chunkBytes := min(max(int(refillBytes), 1), limit.Burst)
	if requestedBytes <= chunkBytes {
		return requestedBytes
	}
	return min(requestedBytes, max(t.bucket.Take(0).Remaining, chunkBytes))
}

// acquireTokens waits for the next chunk of requestedBytes > 0, and returns its size.
func (t throttle) acquireTokens(requestedBytes int) (acquired int, err error) {
	if err := t.ctx.Err(); err != nil {
		return 0, err
	}
	if t.bucket.AllowN(requestedBytes) {
		return requestedBytes, nil
	}
	for n := max(t.getChunkSize(requestedBytes), 1); ; {
		if err = t.bucket.WaitN(t.ctx, n); err == nil {
			return n, nil
		}
		smallerSize := t.getChunkSize(n) // the limit may have changed during the wait
		isTooLarge := errors.Is(err, tokenbucket.ErrExceedsBurst) || errors.Is(err, tokenbucket.ErrExhausted)
		if !isTooLarge || smallerSize == 0 || smallerSize == n {
			return 0, err
		}
		n = smallerSize
	}
}
