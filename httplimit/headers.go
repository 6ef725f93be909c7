package httplimit

import (
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// The names are in canonical form, to index a Header directly.
const (
	limitHeader      = "X-Ratelimit-Limit"
	remainingHeader  = "X-Ratelimit-Remaining"
	resetHeader      = "X-Ratelimit-Reset"
	retryAfterHeader = "Retry-After"
)

// The indexes of the X-RateLimit headers in limitHeaderNames and limitHeaders.values.
const (
	limitIndex = iota
	remainingIndex
	resetIndex
)

var limitHeaderNames = [...]string{limitHeader, remainingHeader, resetHeader}

// limitHeaders holds the rate limit headers that the middleware set on one response.
type limitHeaders struct {
	headerValues
	ietf *ietfFields // nil without WithIETFHeaders
}

func (l *limitHeaders) isSet() bool { return l.values[limitIndex] != "" }

// setHeaders describes e in header, with the values stored in own, unless e is
// unlimited, or is an admission and header already describes a tighter limit.
func (m *middleware) setHeaders(header http.Header, e *evaluation, own *limitHeaders) {
	decision := &e.decisions[e.ruleIndex]
	if isUnlimited(&decision.Limit) {
		return
	}
	quota := quota{remaining: int64(decision.Remaining), reset: math.MaxInt64}
	if decision.ResetAfter != tokenbucket.Never {
		quota.reset = m.clock.getUnixSecondAfter(decision.ResetAfter)
	}
	if len(header) > 0 && len(header[remainingHeader]) > 0 {
		if decision.Allowed && !quota.isTighter(parseQuota(header.Get(remainingHeader), header.Get(resetHeader))) {
			return
		}
		delete(header, resetHeader)
		delete(header, policyField)
		delete(header, stateField)
	}
	header[limitHeader] = own.setInt(limitIndex, int64(decision.Limit.Burst))
	header[remainingHeader] = own.setInt(remainingIndex, quota.remaining)
	if quota.reset != math.MaxInt64 {
		header[resetHeader] = own.setInt(resetIndex, quota.reset)
	}
	if m.ietf {
		own.ietf = m.formatIETFFields(e)
		header[policyField], header[stateField] = own.ietf[:1:1], own.ietf[1:]
	}
}

// isIntact reports whether header has no second value for any header in l.
func (l *limitHeaders) isIntact(header http.Header) bool {
	return len(header[limitHeader]) < 2 && len(header[remainingHeader]) < 2 && len(header[resetHeader]) < 2 &&
		(l.ietf == nil || len(header[policyField]) < 2 && len(header[stateField]) < 2)
}

// mergeInto leaves one set of X-RateLimit headers in header: the handler's if it is
// tighter than l, and otherwise l.
func (l *limitHeaders) mergeInto(header http.Header) {
	var added [len(limitHeaderNames)]string
	for i, name := range limitHeaderNames {
		// Header.Add appends, so the last value is the handler's, unless it is l's own element.
		if values := header[name]; len(values) > 0 && &values[len(values)-1] != &l.values[i] {
			added[i] = values[len(values)-1]
		}
	}
	selected := l.values
	isAddedTighter := added[remainingIndex] != "" &&
		parseQuota(added[remainingIndex], added[resetIndex]).isTighter(parseQuota(l.values[remainingIndex], l.values[resetIndex]))
	if isAddedTighter {
		selected = added
	}
	for i, name := range limitHeaderNames {
		if delete(header, name); selected[i] != "" {
			header[name] = selected[i : i+1 : i+1]
		}
	}
	if l.ietf != nil {
		l.ietf.mergeInto(header, isAddedTighter)
	}
}

// A quota holds X-RateLimit-Remaining and X-RateLimit-Reset, with MaxInt64 for an absent or invalid value.
type quota struct{ remaining, reset int64 }

func parseQuota(remaining, reset string) quota {
	return quota{parseIntOrMax(remaining), parseIntOrMax(reset)}
}

// isTighter reports whether q has fewer tokens than other, or as many and a later reset.
func (q quota) isTighter(other quota) bool {
	return q.remaining < other.remaining || q.remaining == other.remaining && q.reset > other.reset
}

// parseIntOrMax drops a fraction, which some servers send.
func parseIntOrMax(s string) int64 {
	integer, _, _ := strings.Cut(s, ".")
	if n, err := strconv.ParseInt(integer, 10, 64); err == nil {
		return n
	}
	return math.MaxInt64
}

func isUnlimited(limit *tokenbucket.Limit) bool {
	return limit.Burst == math.MaxInt && *limit == tokenbucket.Unlimited() // the first comparison is cheaper
}

func ceilSeconds(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return int64((d-1)/time.Second) + 1
}
