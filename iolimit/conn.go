package iolimit

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// NewConn returns conn with reads throttled by readBucket and writes by writeBucket.
// A nil Bucket leaves that direction unlimited. conn must be a stream, because reads
// and writes are split into chunks.
//
// Close and the deadlines of the returned connection interrupt a wait for tokens as
// they interrupt I/O: with a [*net.OpError] that matches [net.ErrClosed] or
// [os.ErrDeadlineExceeded]. A Read that times out loses no bytes. The connection is
// safe for concurrent use, and forwards CloseWrite if conn has that method.
func NewConn(conn net.Conn, readBucket, writeBucket Bucket) net.Conn {
	return &throttledConn{
		Conn:   conn,
		reader: Reader{throttle: throttle{bucket: readBucket}, source: conn},
		writer: Writer{throttle: throttle{bucket: writeBucket}, destination: conn},
	}
}

type throttledConn struct {
	net.Conn

	readMu       sync.Mutex // guards reader
	reader       Reader
	readDeadline deadlineTimer

	writeMu       sync.Mutex // guards writer, and keeps the chunks of one Write contiguous
	writer        Writer
	writeDeadline deadlineTimer
}

func (c *throttledConn) Read(p []byte) (int, error) {
	if c.reader.throttle.bucket == nil {
		return c.Conn.Read(p)
	}
	c.readMu.Lock()
	defer c.readMu.Unlock()
	ctx := c.readDeadline.getContext()
	c.reader.throttle.ctx = ctx
	n, err := c.reader.Read(p)
	return n, c.convertError(ctx, "read", err)
}

func (c *throttledConn) Write(p []byte) (int, error) {
	if c.writer.throttle.bucket == nil || len(p) == 0 {
		return c.Conn.Write(p)
	}
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	ctx := c.writeDeadline.getContext()
	c.writer.throttle.ctx = ctx
	n, err := c.writer.Write(p)
	return n, c.convertError(ctx, "write", err)
}

// convertError replaces the error of an interrupted wait with the one that package net returns.
func (c *throttledConn) convertError(ctx context.Context, operation string, err error) error {
	if err == nil || !errors.Is(err, context.Canceled) || ctx.Err() == nil {
		return err
	}
	opError := &net.OpError{Op: operation, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: context.Cause(ctx)}
	if opError.Source != nil {
		opError.Net = opError.Source.Network()
	}
	return opError
}

func (c *throttledConn) Close() error {
	c.readDeadline.close()
	c.writeDeadline.close()
	return c.Conn.Close()
}

// CloseWrite half-closes the connection, as net/http and TCP proxies do.
func (c *throttledConn) CloseWrite() error {
	conn, ok := c.Conn.(interface{ CloseWrite() error })
	if !ok {
		return fmt.Errorf("iolimit: CloseWrite on %T: %w", c.Conn, errors.ErrUnsupported)
	}
	c.writeDeadline.close()
	return conn.CloseWrite()
}

func (c *throttledConn) SetDeadline(deadline time.Time) error {
	c.readDeadline.setDeadline(deadline)
	c.writeDeadline.setDeadline(deadline)
	return c.Conn.SetDeadline(deadline)
}

func (c *throttledConn) SetReadDeadline(deadline time.Time) error {
	c.readDeadline.setDeadline(deadline)
	return c.Conn.SetReadDeadline(deadline)
}

func (c *throttledConn) SetWriteDeadline(deadline time.Time) error {
	c.writeDeadline.setDeadline(deadline)
	return c.Conn.SetWriteDeadline(deadline)
}

// A deadlineTimer cancels a context when its deadline passes or it is closed. The
// context has no Deadline of its own, because the deadline can move during a wait.
type deadlineTimer struct {
	mu       sync.Mutex
	deadline time.Time // zero if there is none
	closed   bool
	timer    *time.Timer                     // calls update at deadline
	ctx      atomic.Pointer[context.Context] // read without mu
	cancel   context.CancelCauseFunc
}

func (d *deadlineTimer) getContext() context.Context {
	if d.ctx.Load() == nil {
		d.lockAndUpdate()
	}
	return *d.ctx.Load()
}

func (d *deadlineTimer) lockAndUpdate() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.update()
}

func (d *deadlineTimer) setDeadline(deadline time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.deadline = deadline
	d.update()
}

func (d *deadlineTimer) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	d.update()
}

// update makes ctx and timer agree with deadline and closed. It is idempotent, so a
// timer that fires for an earlier deadline has no effect. d.mu must be held.
func (d *deadlineTimer) update() {
	if current := d.ctx.Load(); current == nil || (*current).Err() != nil {
		var ctx context.Context
		ctx, d.cancel = context.WithCancelCause(context.Background())
		defer d.ctx.Store(&ctx) // last, so that no caller gets a live context after the deadline
	}
	if d.timer != nil {
		d.timer.Stop()
	}
	switch timeout := time.Until(d.deadline); {
	case d.closed:
		d.cancel(net.ErrClosed)
	case d.deadline.IsZero():
	case timeout <= 0:
		d.cancel(os.ErrDeadlineExceeded)
	case d.timer != nil:
		d.timer.Reset(timeout)
	default:
		d.timer = time.AfterFunc(timeout, d.lockAndUpdate)
	}
}
