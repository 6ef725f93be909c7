package iolimit

import (
	"context"
	"io"
)

// A Writer writes bytes no faster than its bucket allows.
type Writer struct {
	throttle    throttle
	destination io.Writer
}

// NewWriter returns a throttled w. The end of ctx interrupts a wait for tokens,
// but not a call to w.
func NewWriter(ctx context.Context, w io.Writer, bucket Bucket) *Writer {
	return &Writer{throttle{ctx, bucket}, w}
}

// Write writes p in one call if the tokens are available, and otherwise in paced
// chunks. The tokens of bytes that the destination does not accept are refunded.
func (w *Writer) Write(p []byte) (written int, err error) {
	for written < len(p) {
		acquired, err := w.throttle.acquireTokens(len(p) - written)
		if err != nil {
			return written, err
		}
		n, err := w.destination.Write(p[written : written+acquired])
		written += n
		if n < acquired {
			w.throttle.bucket.Refund(acquired - n)
			if err == nil {
				err = io.ErrShortWrite
			}
		}
		if err != nil {
			return written, err
		}
	}
	return written, nil
}
