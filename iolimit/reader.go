package iolimit

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/tokenbucket-go/tokenbucket"
)

// A Reader returns bytes no faster than its bucket allows.
// It is not safe for concurrent use.
type Reader struct {
	throttle throttle
	source   io.Reader

	buffered []byte // read from source, and not yet charged
	err      error  // the error that source returned with buffered
}

// NewReader returns a throttled r. The end of ctx interrupts a wait for tokens,
// but not a call to r.
func NewReader(ctx context.Context, r io.Reader, bucket Bucket) *Reader {
	return &Reader{throttle: throttle{ctx, bucket}, source: r}
}

// Read reads from the source and then waits for one token per byte read, so
// an idle stream holds no tokens. If the wait fails,
// the bytes are kept for a later Read.
func (r *Reader) Read(p []byte) (int, error) {
	if err := r.throttle.ctx.Err(); err != nil || len(p) == 0 {
		return 0, err
	}
	size := r.throttle.getChunkSize(len(p))
	if size == 0 {
		return 0, fmt.Errorf("iolimit: read of %d bytes with Burst = 0: %w", len(p), tokenbucket.ErrExceedsBurst)
	}
	if len(r.buffered) > 0 {
		return r.readBuffered(p[:size])
	}
	n, readErr := r.source.Read(p[:size])
	if n == 0 {
		return 0, readErr
	}
	acquired, err := r.throttle.acquireTokens(n)
	if acquired < n {
		r.buffered, r.err = slices.Clone(p[acquired:n]), readErr
		return acquired, err
	}
	return n, readErr
}

func (r *Reader) readBuffered(p []byte) (int, error) {
	acquired, err := r.throttle.acquireTokens(min(len(p), len(r.buffered)))
	copy(p, r.buffered[:acquired])
	if r.buffered = r.buffered[acquired:]; len(r.buffered) == 0 {
		r.buffered, r.err, err = nil, nil, r.err
	}
	return acquired, err
}

// A ReadSeeker is a [Reader] that can seek, as [net/http.ServeContent] and upload
// clients require. Seeking costs no tokens, and bytes that are read twice are charged twice.
type ReadSeeker struct {
	Reader
	seeker io.Seeker
}

// NewReadSeeker is [NewReader] for a source that can seek.
func NewReadSeeker(ctx context.Context, r io.ReadSeeker, bucket Bucket) *ReadSeeker {
	return &ReadSeeker{Reader: *NewReader(ctx, r, bucket), seeker: r}
}

// Seek implements [io.Seeker]. The current offset is that of the next byte that Read returns.
func (r *ReadSeeker) Seek(offset int64, whence int) (int64, error) {
	if whence == io.SeekCurrent {
		offset -= int64(len(r.buffered)) // the source is ahead by the buffered bytes
	}
	position, err := r.seeker.Seek(offset, whence)
	if err == nil {
		r.buffered, r.err = nil, nil
	}
	return position, err
}
