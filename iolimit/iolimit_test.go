package iolimit_test

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/iolimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func newBucket(limit string) *atomicbucket.Bucket {
	return tokenbucket.Must(atomicbucket.New(conformance.MustParseLimit(limit)))
}

// A transferFunc copies data through a throttle, and returns the output.
type transferFunc func(ctx context.Context, b iolimit.Bucket, data []byte) ([]byte, error)

func runForEachDirection(t *testing.T, test func(*testing.T, transferFunc)) {
	for name, transfer := range map[string]transferFunc{
		"Reader": func(ctx context.Context, b iolimit.Bucket, data []byte) ([]byte, error) {
			out := bytes.NewBuffer(make([]byte, 0, len(data)+bytes.MinRead))
			_, err := out.ReadFrom(iolimit.NewReader(ctx, bytes.NewReader(data), b))
			return out.Bytes(), err
		},
		"Writer": func(ctx context.Context, b iolimit.Bucket, data []byte) ([]byte, error) {
			var out bytes.Buffer
			n, err := iolimit.NewWriter(ctx, &out, b).Write(data)
			return out.Bytes()[:n], err
		},
	} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, transfer) }) })
	}
}

func getRandomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestTransferLargerThanBurstIsSplitAndPaced(t *testing.T) {
	runForEachDirection(t, func(t *testing.T, transfer transferFunc) {
		for limit, expected := range map[string]time.Duration{
			"1024/s burst 1024":      7 * time.Second,
			"1000000000/s burst 192": 8 * time.Microsecond,
			"8191/min burst 1":       time.Minute,
			"1/year burst 8192":      0,
			"unlimited":              0,
		} {
			start, data := time.Now(), getRandomBytes(8192)
			actual, err := transfer(t.Context(), newBucket(limit), data)
			require.NoError(t, err)
			assert.Equal(t, data, actual)
			assert.InDelta(t, expected, time.Since(start), 100, limit)
		}
	})
}

func TestSetLimitAppliesInMidTransfer(t *testing.T) {
	runForEachDirection(t, func(t *testing.T, transfer transferFunc) {
		b, start, data := newBucket("1000/s burst 1000"), time.Now(), getRandomBytes(12010)
		time.AfterFunc(1010*time.Millisecond, func() { assert.NoError(t, b.SetLimit(conformance.MustParseLimit("10000/s burst 20"))) })
		actual, err := transfer(t.Context(), b, data)
		require.NoError(t, err)
		assert.Equal(t, data, actual)
		assert.InDelta(t, 2010*time.Millisecond, time.Since(start), 100)
	})
}

func TestBlockedOrExhaustedLimitIsAnError(t *testing.T) {
	runForEachDirection(t, func(t *testing.T, transfer transferFunc) {
		actual, err := transfer(t.Context(), newBucket("0/s"), getRandomBytes(500))
		require.ErrorIs(t, err, tokenbucket.ErrExceedsBurst)
		assert.Empty(t, actual)

		actual, err = transfer(t.Context(), newBucket("0/s burst 100"), getRandomBytes(500))
		require.ErrorIs(t, err, tokenbucket.ErrExhausted)
		assert.Equal(t, getRandomBytes(100), actual)

		_, err = transfer(t.Context(), newBucket("0/s burst 100"), getRandomBytes(100))
		require.NoError(t, err, "a quota may be used to its last byte")

		for limit, expected := range map[string]error{"0/s": tokenbucket.ErrExceedsBurst, "0/s burst 100": tokenbucket.ErrExhausted} {
			b := newBucket("100/s burst 100")
			time.AfterFunc(1001*time.Millisecond, func() { assert.NoError(t, b.SetLimit(conformance.MustParseLimit(limit))) })
			actual, err = transfer(t.Context(), b, getRandomBytes(500))
			require.ErrorIs(t, err, expected)
			assert.Len(t, actual, 200)
		}
	})
}

func TestContextEndsTheTransfer(t *testing.T) {
	runForEachDirection(t, func(t *testing.T, transfer transferFunc) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(1001*time.Millisecond, cancel)
		actual, err := transfer(ctx, newBucket("100/s burst 100"), getRandomBytes(500))
		require.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, getRandomBytes(200), actual)
	})
}

func TestStreamsShareFairlyWhateverTheirBuffers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("100000/s burst 100000")
		b.Charge(100000)
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		var group errgroup.Group
		written := make([]int, 4)
		for i := range written {
			group.Go(func() error {
				for w, buffer := iolimit.NewWriter(ctx, io.Discard, b), make([]byte, 5000<<(3*i)); ; {
					n, err := w.Write(buffer)
					if written[i] += n; err != nil {
						return err
					}
				}
			})
		}
		require.ErrorIs(t, group.Wait(), context.DeadlineExceeded)
		assert.InEpsilonSlice(t, []int{500000, 500000, 500000, 500000}, written, 0.02)
	})
}

func TestReaderThatWasIdleWaitsForOneChunkOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("1000/s burst 100000")
		source, sink := io.Pipe()
		time.AfterFunc(time.Second, func() {
			b.Charge(100000)
			_, _ = sink.Write(getRandomBytes(100000))
		})
		n, err := iolimit.NewReader(t.Context(), source, b).Read(make([]byte, 100000))
		require.NoError(t, err)
		assert.Equal(t, 50, n)
	})
}

func TestShortReadIsChargedOnlyItsLength(t *testing.T) {
	b := newBucket("0/s burst 1000")
	actual, err := io.ReadAll(iolimit.NewReader(t.Context(), iotest.OneByteReader(strings.NewReader("hello")), b))
	require.NoError(t, err)
	assert.Equal(t, "hello", string(actual))
	assert.Equal(t, 995.0, b.Tokens())
}

func TestFailedWaitLosesNoBytes(t *testing.T) {
	b := newBucket("0/s burst 4")
	r := iolimit.NewReader(t.Context(), iotest.DataErrReader(strings.NewReader("hello")), b)
	actual, err := io.ReadAll(r)
	require.ErrorIs(t, err, tokenbucket.ErrExhausted)
	b.Refund(1)
	rest, err := io.ReadAll(r)
	require.NoError(t, err)
	assert.Equal(t, []string{"hell", "o"}, []string{string(actual), string(rest)})
}

func TestReaderKeepsTheReaderContract(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		data := getRandomBytes(1000)
		require.NoError(t, iotest.TestReader(iolimit.NewReader(t.Context(), bytes.NewReader(data), newBucket("100/s burst 2")), data))
	})
}

type halfWriter struct{ err error }

func (w halfWriter) Write(p []byte) (int, error) { return len(p) / 2, w.err }

func TestUnwrittenBytesAreRefunded(t *testing.T) {
	for returned, expected := range map[error]error{nil: io.ErrShortWrite, io.ErrClosedPipe: io.ErrClosedPipe} {
		b := newBucket("0/s burst 1000")
		n, err := iolimit.NewWriter(t.Context(), halfWriter{returned}, b).Write(getRandomBytes(100))
		require.ErrorIs(t, err, expected)
		assert.Equal(t, 50, n)
		assert.Equal(t, 950.0, b.Tokens())
	}
}

func TestReadSeekerKeepsTheSeekerContract(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		data := getRandomBytes(1000)
		require.NoError(t, iotest.TestReader(iolimit.NewReadSeeker(t.Context(), bytes.NewReader(data), newBucket("100/s burst 2")), data))
	})
}

func TestSeekAccountsForBufferedBytes(t *testing.T) {
	b := newBucket("0/s burst 4")
	r := iolimit.NewReadSeeker(t.Context(), strings.NewReader("abcdefgh"), b)
	_, err := io.ReadAll(r) // returns "abcd" and buffers "e"
	require.ErrorIs(t, err, tokenbucket.ErrExhausted)
	_, err = r.Seek(-1, io.SeekStart)
	require.Error(t, err)
	assert.EqualValues(t, 6, tokenbucket.Must(r.Seek(2, io.SeekCurrent)))
	b.Refund(4)
	assert.Equal(t, "gh", string(tokenbucket.Must(io.ReadAll(r))))
}

func TestServeContentChargesOnlyTheRequestedRange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, data := time.Now(), getRandomBytes(10000)
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
		r.Header.Set("Range", "bytes=5000-5299")
		http.ServeContent(w, r, "image.png", time.Time{}, iolimit.NewReadSeeker(t.Context(), bytes.NewReader(data), newBucket("100/s")))
		assert.Equal(t, data[5000:5300], w.Body.Bytes())
		assert.InDelta(t, 2*time.Second, time.Since(start), 100)
	})
}

func TestStreamsOfOneKeyShareItsBandwidth(t *testing.T) {
	runForEachDirection(t, func(t *testing.T, transfer transferFunc) {
		bandwidth, start := tokenbucket.Must(sharded.New[string](tokenbucket.PerSecond(100, 100))), time.Now()
		var group errgroup.Group
		elapsed := make([]time.Duration, 3)
		for i, key := range []string{"alice", "alice", "bob"} {
			group.Go(func() error {
				_, err := transfer(t.Context(), bandwidth.Bucket(key), getRandomBytes(300))
				elapsed[i] = time.Since(start)
				return err
			})
		}
		require.NoError(t, group.Wait())
		assert.InDelta(t, 5*time.Second, max(elapsed[0], elapsed[1]), 100)
		assert.InDelta(t, 2*time.Second, elapsed[2], 100)
	})
}
