package tokenbucket

import "time"

// The general paths behind the fast paths of ParseLimit, Validate, PerDay and TakeEach.
var (
	TakeInBatch    = takeInBatch
	ParseLimitSlow = parseLimit
	ValidateSlow   = Limit.validateSlow
	PerDaySlow     = func(rate float64, burst int) Limit { return newLimitFromCount(floatToRational(rate), day, burst) }
)

// DelayProbeTimers makes the timers of f's probes fire late, as they do in a process that is stopped.
func DelayProbeTimers(f *Fallback, delay time.Duration) {
	f.shared.breakers.startTimer = func(d time.Duration) <-chan time.Time { return time.After(d + delay) }
}
