package waitqueue

import (
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/clock"
)

const (
	// maxTimerLateness is how late the runtime's timers can fire in an idle process.
	maxTimerLateness = 1500 * time.Microsecond

	// stoppedClockPollInterval is the shortest sleep between readings of a clock that does not advance.
	stoppedClockPollInterval = time.Millisecond
)

// A sleeper blocks one waiter. Its methods, except sleep, require the queue's lock.
//
// Only the head has a timer. A waiter that arrives as the head is also notified through
// that timer, and so needs no wake channel.
type sleeper struct {
	wake        chan struct{}
	timer       *time.Timer
	lastReading int64 // of the clock, when the timer was last set
	isNotified  bool  // since the timer was last set
	isPolling   bool  // the waiter holds the lock itself, and so needs no notification
}

// notify ends the current or the next sleep.
func (s *sleeper) notify() {
	if s.isNotified || s.isPolling {
		return
	}
	if s.isNotified = true; s.wake != nil {
		s.wake <- struct{}{} // setTimer has emptied the buffer
	} else if s.timer != nil {
		s.timer.Reset(0)
	}
}

// setTimer discards pending notifications, and makes the next sleep end after delay or sooner.
// It returns the argument for that sleep.
func (s *sleeper) setTimer(c *clock.Clock, delay, fillTime time.Duration) (preciseDelay time.Duration) {
	switch {
	case !c.IsDefault():
		now := c.Exact()
		if s.timer != nil && !s.isNotified && now == s.lastReading {
			delay = max(delay, stoppedClockPollInterval)
		}
		s.lastReading = now
	case fillTime >= 2*maxTimerLateness:
		// A late wakeup costs nothing while the bucket stores the refill. A bucket that
		// fills within a timer's lateness overflows, which lowers the achieved rate.
	case delay > maxTimerLateness:
		delay -= maxTimerLateness
	default:
		preciseDelay = delay
	}
	select {
	case <-s.wake:
	default:
	}
	if s.isNotified = false; s.timer == nil {
		s.timer = time.NewTimer(delay)
	} else {
		s.timer.Reset(delay)
	}
	return preciseDelay
}

// sleep returns after a notification, the timer, or the closing of done. If preciseDelay is
// positive, it may sleep for that long instead. The caller polls the queue in every case.
func (s *sleeper) sleep(done <-chan struct{}, preciseDelay time.Duration) {
	if preciseDelay > 0 && sleepPrecisely(preciseDelay) {
		return
	}
	var timeout <-chan time.Time
	if s.timer != nil {
		timeout = s.timer.C
	}
	select {
	case <-timeout:
	case <-s.wake:
	case <-done:
	}
}
