//go:build unix

package peers

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/juju/ratelimit"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
	"github.com/tokenbucket-go/tokenbucket/iolimit"
)

type waitFunc func(ctx context.Context, key int) error

var waiters = []struct {
	name        string
	isOneBucket bool
	newCall     func(tokenbucket.Limit) waitFunc
}{
	{"bucket/impl=tokenbucket", true, func(limit tokenbucket.Limit) waitFunc {
		b := tokenbucket.Must(atomicbucket.New(limit))
		return func(ctx context.Context, _ int) error { return b.Wait(ctx) }
	}},
	{"bucket/impl=x-time-rate", true, func(limit tokenbucket.Limit) waitFunc {
		l := newXRate(limit)
		return func(ctx context.Context, _ int) error { return l.Wait(ctx) }
	}},
	{"keys/impl=tokenbucket", false, func(limit tokenbucket.Limit) waitFunc { return workload.NewSharded[int](limit).Wait }},
	{"keys/impl=xsync-rate", false, func(limit tokenbucket.Limit) waitFunc {
		m := newXRateMap[int](limit)
		return func(ctx context.Context, key int) error { return m.getLimiter(key).Wait(ctx) }
	}},
}

// BenchmarkQueue reports the time per waiter to enqueue and, in random order, cancel. A waiter is
// a new goroutine, or a worker whose stack has already grown, as an HTTP handler's has.
func BenchmarkQueue(b *testing.B) {
	for _, goroutines := range []string{"new", "reused"} {
		for _, count := range []int{1000, 10_000, 100_000} {
			for _, w := range waiters {
				b.Run(fmt.Sprintf("%s/%dk/%s", goroutines, count/1000, w.name), func(b *testing.B) {
					startTask := func(task func()) { go task() }
					if goroutines == "reused" {
						startTask = startWorkers(b, count)
					}
					run := func() { queueAndCancel(b, startTask, w.newCall(tokenbucket.PerMinute(1, 1)), count, w.isOneBucket) }
					run() // lets the runtime adapt its initial stack size to this workload
					for b.Loop() {
						run()
					}
					b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/op")
				})
			}
		}
	}
}

// startWorkers returns a function that runs a task on one of count goroutines.
func startWorkers(b *testing.B, count int) func(task func()) {
	tasks := make(chan func(), count)
	var workers sync.WaitGroup
	for range count {
		workers.Go(func() { runTasks(tasks) })
	}
	b.Cleanup(func() { close(tasks); workers.Wait() })
	return func(task func()) { tasks <- task }
}

// runTasks has a frame of 2 KiB, which keeps the garbage collector from shrinking its stack.
//
//go:noinline
func runTasks(tasks <-chan func()) {
	var frame [2048]byte
	for task := range tasks {
		task()
	}
	runtime.KeepAlive(&frame)
}

func queueAndCancel(b *testing.B, startTask func(func()), wait waitFunc, count int, isOneBucket bool) {
	var started, done sync.WaitGroup
	var canceledCount atomic.Int64
	started.Add(count)
	done.Add(count)
	cancels := make([]context.CancelFunc, count)
	for key := range cancels {
		if (key == 0 || !isOneBucket) && wait(b.Context(), key) != nil {
			b.Fatal("Wait failed on a full bucket")
		}
		ctx, cancel := context.WithCancel(context.Background())
		cancels[key] = cancel
		startTask(func() {
			started.Done()
			if errors.Is(wait(ctx, key), context.Canceled) {
				canceledCount.Add(1)
			}
			done.Done()
		})
	}
	started.Wait()
	runtime.Gosched()
	for _, key := range rand.Perm(count) {
		cancels[key]()
	}
	if done.Wait(); canceledCount.Load() != int64(count) {
		b.Fatalf("%d of %d waits returned context.Canceled", canceledCount.Load(), count)
	}
}

func getCPUTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkPacing reports the share of 5,000/s with Burst 1 that one caller gets, and its CPU use.
func BenchmarkPacing(b *testing.B) {
	for _, w := range waiters {
		b.Run(w.name, func(b *testing.B) {
			const rate = 5000
			wait, cpu := w.newCall(tokenbucket.PerSecond(rate, 1)), getCPUTime()
			for b.Loop() {
				if err := wait(b.Context(), 0); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(100*float64(b.N-1)/b.Elapsed().Seconds()/rate, "%rate")
			b.ReportMetric(100*float64(getCPUTime()-cpu)/float64(b.Elapsed()), "%core")
		})
	}
}

type nopReader struct{}

func (nopReader) Read(p []byte) (int, error) { return len(p), nil }

type nopConn struct{ net.Conn }

func (nopConn) Write(p []byte) (int, error) { return len(p), nil }

var streams = []struct {
	name    string
	newCall func(context.Context, tokenbucket.Limit) func([]byte) (int, error)
}{
	{"read/impl=tokenbucket", func(ctx context.Context, limit tokenbucket.Limit) func([]byte) (int, error) {
		return iolimit.NewReader(ctx, nopReader{}, tokenbucket.Must(atomicbucket.New(limit))).Read
	}},
	{"read/impl=juju", func(_ context.Context, limit tokenbucket.Limit) func([]byte) (int, error) {
		return ratelimit.Reader(nopReader{}, ratelimit.NewBucketWithRate(limit.Rate(), int64(limit.Burst))).Read
	}},
	{"write/impl=tokenbucket", func(ctx context.Context, limit tokenbucket.Limit) func([]byte) (int, error) {
		return iolimit.NewWriter(ctx, io.Discard, tokenbucket.Must(atomicbucket.New(limit))).Write
	}},
	{"write/impl=juju", func(_ context.Context, limit tokenbucket.Limit) func([]byte) (int, error) {
		return ratelimit.Writer(io.Discard, ratelimit.NewBucketWithRate(limit.Rate(), int64(limit.Burst))).Write
	}},
	{"write/impl=tokenbucket-conn", func(_ context.Context, limit tokenbucket.Limit) func([]byte) (int, error) {
		return iolimit.NewConn(nopConn{}, nil, tokenbucket.Must(atomicbucket.New(limit))).Write
	}},
	{"write/impl=tokenbucket-handle", func(ctx context.Context, limit tokenbucket.Limit) func([]byte) (int, error) {
		return iolimit.NewWriter(ctx, io.Discard, newHandle(limit)).Write
	}},
}

// BenchmarkStream times a 512-byte call that is not delayed.
func BenchmarkStream(b *testing.B) {
	for _, s := range streams {
		b.Run(s.name, func(b *testing.B) {
			transfer, buffer := s.newCall(b.Context(), tokenbucket.PerSecond(1e9, 1<<45)), make([]byte, 512)
			b.ReportAllocs()
			for b.Loop() {
				if n, err := transfer(buffer); n != len(buffer) {
					b.Fatal(n, err)
				}
			}
		})
	}
}

// BenchmarkBandwidth reports the share of the rate achieved over a second, with a Burst of 10 ms.
func BenchmarkBandwidth(b *testing.B) {
	for _, rate := range []int{1e3, 1e6, 1e9} {
		for _, s := range streams {
			b.Run(fmt.Sprintf("%.0eBps/%s", float64(rate), s.name), func(b *testing.B) {
				burst, buffer := rate/100, make([]byte, 32<<10)
				for b.Loop() {
					transfer := s.newCall(b.Context(), tokenbucket.PerSecond(float64(rate), burst))
					for remaining := rate + burst; remaining > 0; {
						remaining -= tokenbucket.Must(transfer(buffer[:min(remaining, len(buffer))]))
					}
				}
				b.ReportMetric(100*float64(b.N)/b.Elapsed().Seconds(), "%rate")
			})
		}
	}
}
