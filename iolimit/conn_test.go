package iolimit_test

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket/iolimit"
)

// nettest.TestConn runs in examples/recipes, which already depends on golang.org/x/net.

// newPipe returns a throttled connection and its peer.
func newPipe(t *testing.T, readBucket, writeBucket iolimit.Bucket) (conn, peer net.Conn) {
	conn, peer = net.Pipe()
	conn = iolimit.NewConn(conn, readBucket, writeBucket)
	t.Cleanup(func() { assert.NoError(t, errors.Join(conn.Close(), peer.Close())) })
	return conn, peer
}

// runBlockedCall runs test with a Read, and then a Write, that waits 2 s for its token.
func runBlockedCall(t *testing.T, test func(t *testing.T, conn net.Conn, call func() error)) {
	for name, method := range map[string]func(net.Conn, []byte) (int, error){"Read": net.Conn.Read, "Write": net.Conn.Write} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				bucket := newBucket("1/2s")
				bucket.Charge(1)
				conn, peer := newPipe(t, bucket, bucket)
				go func() { _, _ = peer.Write([]byte("x")) }()
				go func() { _, _ = io.Copy(io.Discard, peer) }()
				test(t, conn, func() error {
					buffer := []byte("x")
					if name == "Read" {
						clear(buffer)
					}
					n, err := method(conn, buffer)
					assert.Equal(t, err == nil, string(buffer[:n]) == "x")
					return err
				})
			})
		})
	}
}

func TestConnDeadlineInterruptsWaitAndLosesNothing(t *testing.T) {
	runBlockedCall(t, func(t *testing.T, conn net.Conn, call func() error) {
		start := time.Now()
		require.NoError(t, conn.SetDeadline(start.Add(100*time.Millisecond)))
		for range 2 {
			err := call()
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			assert.True(t, err.(net.Error).Timeout()) //nolint:errorlint // callers of net.Conn assert the type directly
			assert.Equal(t, 100*time.Millisecond, time.Since(start))
		}
		require.NoError(t, conn.SetDeadline(time.Time{}))
		require.NoError(t, call())
		assert.InDelta(t, 2*time.Second, time.Since(start), 100)
	})
}

func TestConnDeadlineCanMoveDuringWait(t *testing.T) {
	runBlockedCall(t, func(t *testing.T, conn net.Conn, call func() error) {
		start := time.Now()
		moveDeadline := func(delay, timeout time.Duration) {
			time.AfterFunc(delay, func() {
				assert.NoError(t, errors.Join(conn.SetReadDeadline(start.Add(timeout)), conn.SetWriteDeadline(start.Add(timeout))))
			})
		}
		moveDeadline(0, 200*time.Millisecond)
		moveDeadline(100*time.Millisecond, time.Hour)
		moveDeadline(time.Second, -time.Hour)
		require.ErrorIs(t, call(), os.ErrDeadlineExceeded)
		assert.Equal(t, time.Second, time.Since(start))
	})
}

func TestConnCloseInterruptsWait(t *testing.T) {
	runBlockedCall(t, func(t *testing.T, conn net.Conn, call func() error) {
		start := time.Now()
		time.AfterFunc(time.Second, func() { assert.NoError(t, conn.Close()) })
		require.ErrorIs(t, call(), net.ErrClosed)
		_ = conn.SetDeadline(time.Time{}) // must not reopen the connection
		require.ErrorIs(t, call(), net.ErrClosed)
		assert.Equal(t, time.Second, time.Since(start))
	})
}

func TestConnThrottlesEachDirectionSeparately(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		measureTransfer := func(source, destination net.Conn) time.Duration {
			start, data, received := time.Now(), getRandomBytes(300), make([]byte, 300)
			go func() { _, _ = source.Write(data) }()
			_, err := io.ReadFull(destination, received)
			require.NoError(t, err)
			assert.Equal(t, data, received)
			return time.Since(start).Round(time.Microsecond)
		}
		conn, peer := newPipe(t, newBucket("100/s"), nil)
		assert.Equal(t, 2*time.Second, measureTransfer(peer, conn))
		assert.Zero(t, measureTransfer(conn, peer))

		conn, peer = newPipe(t, nil, newBucket("50/s"))
		assert.Zero(t, measureTransfer(peer, conn))
		assert.Equal(t, 5*time.Second, measureTransfer(conn, peer))
	})
}

func TestConnConcurrentWritesDoNotInterleave(t *testing.T) {
	conn, peer := newPipe(t, nil, newBucket("1000000/s burst 10"))
	var group errgroup.Group
	a, b := strings.Repeat("a", 200), strings.Repeat("b", 200)
	for _, message := range []string{a, b} {
		group.Go(func() error { _, err := io.WriteString(conn, message); return err })
	}
	received, err := io.ReadAll(io.LimitReader(peer, 400))
	require.NoError(t, errors.Join(err, group.Wait()))
	assert.Contains(t, []string{a + b, b + a}, string(received))
}

type halfCloser struct {
	net.Conn
	writeClosed bool
}

func (c *halfCloser) CloseWrite() error { c.writeClosed = true; return nil }

func TestConnForwardsCloseWrite(t *testing.T) {
	type closeWriter interface{ CloseWrite() error }
	pipe, _ := newPipe(t, nil, nil)
	require.ErrorIs(t, pipe.(closeWriter).CloseWrite(), errors.ErrUnsupported)

	underlying := &halfCloser{Conn: pipe}
	conn := iolimit.NewConn(underlying, nil, newBucket("1/s"))
	require.NoError(t, conn.(closeWriter).CloseWrite())
	assert.True(t, underlying.writeClosed)
	_, err := conn.Write([]byte("x"))
	require.ErrorIs(t, err, net.ErrClosed)
}
