//go:build !linux

package waitqueue

import "time"

// sleepPrecisely leaves the sleep to the runtime's timers.
func sleepPrecisely(time.Duration) bool { return false }
