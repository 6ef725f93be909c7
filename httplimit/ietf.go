package httplimit

import (
	"bytes"
	"cmp"
	"iter"
	"math/bits"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// The fields of draft-ietf-httpapi-ratelimit-headers, in canonical form. Each is an
// RFC 9651 list with one item per policy.
const (
	policyField = "Ratelimit-Policy"
	stateField  = "Ratelimit"
)

// ietfFields holds the values of policyField and stateField.
type ietfFields [2]string

// formatIETFFields returns one item for each rule that is not unlimited. The draft has no
// burst, so a policy is a quota of Burst over the time to fill. The state is written with
// the parameters of draft 12 (a, w) and of drafts 10 and 11 (r, t): readers ignore the others.
func (m *middleware) formatIETFFields(e *evaluation) *ietfFields {
	policy, state := make([]byte, 0, 128), make([]byte, 0, 128)
	names := make([][]byte, 0, maxInlineRules)
	maxWindow := tokenbucket.Never
	if tightest := &e.decisions[e.ruleIndex]; !tightest.Allowed {
		maxWindow = tightest.RetryAfter // no window may end after Retry-After
	}
	for i := range e.decisions {
		decision := &e.decisions[i]
		if isUnlimited(&decision.Limit) || decision.Limit.Per == 0 { // Per is 0 if a denial left this rule unevaluated
			continue
		}
		if len(names) > 0 {
			policy, state = append(policy, ", "...), append(state, ", "...)
		}
		start := len(policy)
		policy = appendQuoted(policy, cmp.Or(e.tiers[i], m.rules[i].Name))
		for slices.ContainsFunc(names, func(name []byte) bool { return bytes.EqualFold(name, policy[start:]) }) {
			policy = append(strconv.AppendInt(append(policy[:len(policy)-1], '-'), int64(i+1), 10), '"')
		}
		names, state = append(names, policy[start:]), append(state, policy[start:]...)

		policy = appendParameter(policy, 'q', int64(decision.Limit.Burst))
		if window := getRefillTime(decision.Limit, decision.Limit.Burst); window > 0 && window != tokenbucket.Never {
			policy = appendParameter(policy, 'w', ceilSeconds(window))
		}
		window := min(getEffectiveWindow(decision), maxWindow)
		for _, parameter := range [...]struct{ available, window byte }{{'a', 'w'}, {'r', 't'}} {
			state = appendParameter(state, parameter.available, int64(decision.Remaining))
			if window != tokenbucket.Never {
				state = appendParameter(state, parameter.window, ceilSeconds(window))
			}
		}
	}
	both := string(append(policy, state...))
	return &ietfFields{both[:len(policy)], both[len(policy):]}
}

// getEffectiveWindow returns the time within which a client can use no more than
// Remaining tokens: until the next token, or after a denial until a retry succeeds.
func getEffectiveWindow(decision *tokenbucket.Decision) time.Duration {
	if !decision.Allowed {
		return decision.RetryAfter
	}
	limit := decision.Limit
	if limit.Burst == 0 {
		return tokenbucket.Never
	}
	if decision.Remaining >= limit.Burst || decision.ResetAfter == tokenbucket.Never {
		return getRefillTime(limit, 1)
	}
	return max(decision.ResetAfter-getRefillTime(limit, limit.Burst-decision.Remaining-1), 1)
}

// getRefillTime returns how long limit takes to add n tokens, rounded up, or [tokenbucket.Never].
func getRefillTime(limit tokenbucket.Limit, n int) time.Duration {
	hi, lo := bits.Mul64(uint64(n), uint64(limit.Per))
	if hi >= uint64(limit.Refill) {
		return tokenbucket.Never
	}
	nanoseconds, remainder := bits.Div64(hi, lo, uint64(limit.Refill))
	if nanoseconds >= uint64(tokenbucket.Never) {
		return tokenbucket.Never
	}
	return time.Duration(nanoseconds + min(remainder, 1))
}

// appendQuoted appends s as an RFC 9651 string, which holds printable ASCII only.
func appendQuoted(b []byte, s string) []byte {
	b = append(b, '"')
	for _, c := range s {
		switch {
		case c == '"' || c == '\\':
			b = append(b, '\\')
		case c < ' ' || c > '~':
			c = '_'
		}
		b = append(b, byte(c))
	}
	return append(b, '"')
}

func appendParameter(b []byte, name byte, n int64) []byte {
	const maxInteger = 999_999_999_999_999 // RFC 9651 allows 15 digits
	return strconv.AppendInt(append(b, ';', name, '='), min(n, maxInteger), 10)
}

// mergeInto leaves in header both f's items and those that the handler added. Names must
// be unique, so of two items with one name it keeps the handler's only if preferAdded is set.
func (f *ietfFields) mergeInto(header http.Header, preferAdded bool) {
	for i, field := range [...]string{policyField, stateField} {
		lines := slices.Concat(f[i:i+1], header[field])
		if preferAdded {
			lines = append(slices.DeleteFunc(lines, func(line string) bool { return line == f[i] }), f[i])
		}
		var items []string
		isSeen := map[string]bool{}
		for item := range splitUnquoted(strings.Join(lines, ","), ',') {
			for name := range splitUnquoted(strings.ToLower(item), ';') {
				if !isSeen[name] {
					isSeen[name], items = true, append(items, item)
				}
				break // the other parts are parameters
			}
		}
		header.Set(field, strings.Join(items, ", "))
	}
}

// splitUnquoted yields the trimmed, non-empty parts of s between separators that are outside quotes.
func splitUnquoted(s string, separator byte) iter.Seq[string] {
	return func(yield func(string) bool) {
		start, isQuoted := 0, false
		for i := 0; i <= len(s); i++ {
			switch {
			case i == len(s) || s[i] == separator && !isQuoted:
				if part := trimSpace(s[start:i]); part != "" && !yield(part) {
					return
				}
				start = i + 1
			case s[i] == '"':
				isQuoted = !isQuoted
			case s[i] == '\\' && isQuoted && i+1 < len(s):
				i++
			}
		}
	}
}
