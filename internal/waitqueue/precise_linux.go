package waitqueue

import (
	"sync/atomic"
	"syscall"
	"time"
)

// maxPreciseSleepers bounds the threads that precise sleeps hold. With more
// sleepers than this the process is seldom idle, so its timers are prompt.
const maxPreciseSleepers = 8

var preciseSleepers atomic.Int32

// sleepPrecisely sleeps in the kernel, and reports whether it did. The runtime
// waits for timers in epoll, which counts in whole milliseconds.
func sleepPrecisely(delay time.Duration) bool {
	defer preciseSleepers.Add(-1)
	if preciseSleepers.Add(1) > maxPreciseSleepers {
		return false
	}
	spec := syscall.NsecToTimespec(int64(delay))
	return syscall.Nanosleep(&spec, nil) == nil
}
