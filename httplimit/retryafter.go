package httplimit

import (
	"net/http"
	"strings"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// getRequestedHold returns how long a response asks its client to wait: zero or less if it does not.
func getRequestedHold(r *http.Response) time.Duration {
	switch r.StatusCode {
	case http.StatusTooManyRequests, http.StatusForbidden, http.StatusServiceUnavailable:
	default:
		return 0
	}
	for _, name := range [...]string{"Retry-After-Ms", "X-Ms-Retry-After-Ms"} {
		if delay, ok := parseDuration(r.Header.Get(name), "ms"); ok {
			return delay
		}
	}
	retryAfter := r.Header.Get(retryAfterHeader)
	if delay, ok := parseDuration(retryAfter, "s"); ok {
		return delay
	}
	if date, err := http.ParseTime(retryAfter); err == nil {
		return date.Sub(getServerTime(r))
	}
	if r.StatusCode == http.StatusServiceUnavailable {
		return 0
	}
	if window := getExhaustedWindow(r.Header[stateField]); window > 0 {
		return window
	}
	for _, prefix := range [...]string{"X-Ratelimit-", "X-Rate-Limit-", "Ratelimit-"} {
		// A reset time applies only to an exhausted quota, which a 429 implies unless it says otherwise.
		remaining := r.Header.Get(prefix + "Remaining")
		if parseIntOrMax(remaining) <= 0 || remaining == "" && r.StatusCode == http.StatusTooManyRequests {
			if delay := getResetDelay(r, r.Header.Get(prefix+"Reset")); delay > 0 {
				return delay
			}
		}
	}
	return 0
}

// getExhaustedWindow returns the longest window among the IETF RateLimit items with no quota available.
func getExhaustedWindow(lines []string) (longest time.Duration) {
	for item := range splitUnquoted(strings.Join(lines, ","), ',') {
		isExhausted, window := false, time.Duration(0)
		for parameter := range splitUnquoted(item, ';') {
			switch name, value, _ := strings.Cut(parameter, "="); name {
			case "a", "r":
				isExhausted = parseIntOrMax(value) == 0
			case "w", "t":
				window, _ = parseDuration(value, "s")
			}
		}
		if isExhausted {
			longest = max(longest, window)
		}
	}
	return longest
}

// minUnixSeconds separates the meanings of a reset: as a delay it is 31 years, and as a
// Unix time it is in 2001. A thousand times as much is the same date in Unix milliseconds.
const minUnixSeconds = 1e9

// getResetDelay reads reset as Unix milliseconds, Unix seconds or seconds from now.
func getResetDelay(r *http.Response, reset string) time.Duration {
	unit := "s"
	if parseIntOrMax(reset) >= 1000*minUnixSeconds {
		unit = "ms"
	}
	delay, _ := parseDuration(reset, unit)
	if delay >= minUnixSeconds*time.Second {
		return time.Unix(0, int64(delay)).Sub(getServerTime(r))
	}
	return delay
}

// parseDuration reads an unsigned decimal number of unit, and saturates.
func parseDuration(number, unit string) (time.Duration, bool) {
	integer, fraction, _ := strings.Cut(number, ".")
	if integer == "" || strings.Trim(integer+fraction, "0123456789") != "" {
		return 0, false
	}
	duration, err := time.ParseDuration(number + unit)
	if err != nil { // the syntax is valid, so this is an overflow
		return tokenbucket.Never, true
	}
	return duration, true
}

// getServerTime returns the time on the server's clock, to which the dates in r refer.
// Date is truncated to a second, so the local clock is more precise if it agrees.
func getServerTime(r *http.Response) time.Time {
	now := time.Now()
	if date, err := http.ParseTime(r.Header.Get("Date")); err == nil && !date.Equal(now.Truncate(time.Second)) {
		return date
	}
	return now
}
