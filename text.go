package tokenbucket

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	day = 24 * time.Hour

	maxTextBytes = 256
)

// timeUnits lists the units of a period. formatPeriod uses the first name of the
// first unit that divides the period, so it writes a month as "30day".
var timeUnits = []struct {
	duration time.Duration
	names    []string
}{
	{365 * day, []string{"year", "years", "yr", "y"}},
	{7 * day, []string{"week", "weeks", "wk", "w"}},
	{day, []string{"day", "days", "d"}},
	{30 * day, []string{"month", "months", "mo"}},
	{time.Hour, []string{"h", "hr", "hrs", "hour", "hours"}},
	{time.Minute, []string{"min", "m", "mins", "minute", "minutes"}},
	{time.Second, []string{"s", "sec", "secs", "second", "seconds"}},
	{time.Millisecond, []string{"ms", "millisecond", "milliseconds"}},
	{time.Microsecond, []string{"us", "µs", "μs", "microsecond", "microseconds"}},
	{time.Nanosecond, []string{"ns", "nanosecond", "nanoseconds"}},
}

// multipliers maps each lower-case prefix of a count's unit to its value.
var multipliers = map[string]int64{
	"":  1,
	"k": 1e3, "kilo": 1e3, "thousand": 1e3, "ki": 1 << 10,
	"m": 1e6, "mega": 1e6, "million": 1e6, "mi": 1 << 20,
	"g": 1e9, "giga": 1e9, "billion": 1e9, "gi": 1 << 30,
	"t": 1e12, "tera": 1e12, "ti": 1 << 40,
}

const (
	decimalSyntax = `(?:\d+(?:\.\d+)?|\.\d+)`
	groupedSyntax = `[1-9]\d{0,2}(?:[,_' ]\d{3})+(?:\.\d+)?`

	// The nouns are a closed list, so that an unknown multiplier is an error and is not ignored.
	nounSyntax = `b|r|quer(?:y|ies)|(?:bit|byte|req|request|(?:api )?call|token|op|operation|event|msg|message|` +
		`hit|attempt|login|time|conn|connection|packet|job|item|email)s?`
)

var (
	limitPattern        = compileLazily(`(?i)^(.*[^ ]) ?(?:/|per| (?:every|each|in|an?) ) ?(.+?)(?: ?[,;]? ?(burst) ?[=:]? ?(.*))?$`)
	abbreviationPattern = compileLazily(`(?i)^(.*?\d ?[a-z]{0,2}? ?)(?:(b)p|[rqt]p|-)([smhd])\b`)
	quantityPattern     = compileLazily(`(?i)^([+-]?(?:` + groupedSyntax + `|` + decimalSyntax + `(?:e[+-]?\d\d?)?)) ?(\pL*?) ?(` + nounSyntax + `)?$`)
	periodTermPattern   = compileLazily(`^ ?(` + decimalSyntax + `)? ?(\pL+)`)
	dotGroupPattern     = compileLazily(`^[1-9]\d{0,2}\.\d{3}$`)
	hourOrSecondPattern = compileLazily(`(?i)\d ?[hs]`)
)

// compileLazily keeps the compilation of pattern out of every importer's initialization.
func compileLazily(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// ParseLimit parses "unlimited", or a count, a period and an optional burst, in
// at most 256 bytes:
//
//	10/s burst 100    0.5/s    5/2s    3/1m30s    1000/day, burst=50
//	100 requests per minute    1,000 per day    1k/s    500/month
//	10r/s (nginx)    100-M (ulule/limiter; M is a minute)    50 rps
//	10MB/s burst 64KiB    8Mbit/s    100 Mbps
//
// Without a burst, Burst is the count rounded up, so "0/s" admits nothing. Periods
// run from ns to day, week, month (30 days) and year (365 days). k, M, G and T are
// powers of 1000, and Ki, Mi, Gi and Ti powers of 1024. A token is one byte, so a
// count of bits is divided by 8.
//
// Text with two common readings is an error that names both: "10.000/day" (10 or
// 10000), "100/1M" (minute or month), "10Mb/s" (bits or bytes) and "5m/s" (milli
// or million). Letter case is otherwise ignored.
func ParseLimit(s string) (Limit, error) {
	if limit, ok := parseSimpleLimit(s); ok {
		return limit, nil
	}
	limit, err := parseLimit(s)
	if err != nil {
		return Limit{}, fmt.Errorf(`tokenbucket: cannot parse limit %.100q: %w (a valid limit is "10/s burst 100")`, s, err)
	}
	return limit, nil
}

// parseSimpleLimit is the fast path of ParseLimit, for a valid limit of whole numbers in the
// form that String writes, with an optional burst, or in the form "100-M".
func parseSimpleLimit(text string) (limit Limit, ok bool) {
	count, rest := cutInteger(text)
	if count < 0 || len(rest) < 2 {
		return Limit{}, false
	}
	limit = Limit{Refill: count, Burst: count}
	switch rest[0] {
	case '-':
		if len(rest) == 2 && strings.IndexByte("SMHD", rest[1]) >= 0 {
			limit.Per, _ = findTimeUnit(string(rest[1] - 'A' + 'a'))
		}
	case '/':
		period, burst, hasBurst := strings.Cut(rest[1:], " burst ")
		if hasBurst {
			if limit.Burst, rest = cutInteger(burst); rest != "" {
				return Limit{}, false
			}
		}
		factor, unitName := cutInteger(period)
		if factor < 0 {
			factor = 1
		}
		if unit, ok := findTimeUnit(unitName); ok && !productExceeds(int64(factor), int64(unit), math.MaxInt64, 1) {
			limit.Per = time.Duration(factor) * unit
		}
	}
	return limit, limit.Per > 0 && limit.checkRange() == nil
}

// cutInteger removes up to nine leading digits from text. n is negative if there are none.
func cutInteger(text string) (n int, rest string) {
	length := 0
	for ; length < min(len(text), 9) && text[length]-'0' <= 9; length++ {
		n = 10*n + int(text[length]-'0')
	}
	if length == 0 {
		return -1, text
	}
	return n, text[length:]
}

func parseLimit(text string) (Limit, error) {
	if len(text) > maxTextBytes {
		return Limit{}, fmt.Errorf("the text is longer than %d bytes", maxTextBytes)
	}
	text = strings.Join(strings.Fields(text), " ")
	if strings.EqualFold(text, "unlimited") {
		return Unlimited(), nil
	}
	match := limitPattern().FindStringSubmatch(expandAbbreviation(text))
	if match == nil {
		return Limit{}, errors.New(`expected a count, then "/" or "per", then a period`)
	}
	count, err := parseQuantity(match[1])
	if err != nil {
		return Limit{}, fmt.Errorf("count %q %w", match[1], err)
	}
	period, err := parsePeriod(match[2])
	if err != nil {
		return Limit{}, fmt.Errorf("period %q %w", match[2], err)
	}
	burst, _ := new(big.Int).Divide(count.Num(), count.Denom(), nil, big.Ceil)
	if match[3] != "" {
		quantity, err := parseQuantity(match[4])
		if err != nil {
			return Limit{}, fmt.Errorf("burst %q %w", match[4], err)
		}
		if !quantity.IsInt() {
			return Limit{}, fmt.Errorf("burst %q is not a whole number of tokens", match[4])
		}
		burst = quantity.Num()
	}
	if burst.Cmp(big.NewInt(math.MaxInt)) > 0 {
		return Limit{}, fmt.Errorf("burst %d overflows int", burst)
	}
	limit := newLimitFromCount(count, period, int(burst.Int64()))
	return limit, limit.checkRange()
}

// expandAbbreviation rewrites "100-M", "100 rpm" and "8Mbps" with a slash.
func expandAbbreviation(text string) string {
	match := abbreviationPattern().FindStringSubmatch(text)
	if match == nil {
		return text
	}
	noun := match[2]
	switch {
	case noun == "b":
		noun = "bit"
	case noun == "B" && match[3] == "S":
		noun = "b" // "MBPS" is as ambiguous as "mb/s"
	}
	return match[1] + noun + "/" + strings.ToLower(match[3]) + text[len(match[0]):]
}

// parseQuantity parses a number with an optional multiplier and noun, and returns
// it in tokens. The caller prefixes an error with the quantity's name and text.
func parseQuantity(text string) (*big.Rat, error) {
	match := quantityPattern().FindStringSubmatch(text)
	if match == nil {
		return nil, errors.New(`is not a number such as 0.5, 1000 or 1,000, with an optional unit`)
	}
	number, prefix, noun := match[1], match[2], match[3]
	multiplier, ok := multipliers[strings.ToLower(prefix)]
	switch {
	case !ok:
		return nil, fmt.Errorf("has the unknown unit %q", strings.TrimSpace(text[len(number):]))
	case dotGroupPattern().MatchString(number):
		return nil, newDotGroupError(number)
	case noun == "b":
		return nil, fmt.Errorf("is ambiguous: write %[1]s%[2]sbit for bits, or %[1]s%[2]sB for bytes", number, prefix)
	case prefix == "m" && !strings.HasPrefix(strings.ToLower(noun), "b"):
		return nil, fmt.Errorf("is ambiguous: write %[1]sM for millions, or %[1]se-3 for thousandths", number)
	}
	quantity, _ := new(big.Rat).SetString(strings.NewReplacer(",", "", "_", "", "'", "", " ", "").Replace(number))
	if quantity.Sign() < 0 {
		return nil, errors.New("is negative")
	}
	unitsPerToken := int64(1)
	if strings.HasPrefix(strings.ToLower(noun), "bit") {
		unitsPerToken = 8
	}
	return quantity.Mul(quantity, big.NewRat(multiplier, unitsPerToken)), nil
}

// newDotGroupError gives an unambiguous spelling of both readings of a number such as 10.000.
func newDotGroupError(number string) error {
	decimal := strings.TrimSuffix(strings.TrimRight(number, "0"), ".")
	if decimal == number {
		decimal += "0"
	}
	return fmt.Errorf("is ambiguous: write %s if the dot is a decimal point, or %s if it separates thousands",
		decimal, strings.ReplaceAll(number, ".", ""))
}

// parsePeriod parses a unit, or a sum of terms such as "1m30s". The caller
// prefixes an error with the period's text.
func parsePeriod(text string) (time.Duration, error) {
	total := new(big.Rat)
	for remaining := text; remaining != ""; {
		term := periodTermPattern().FindStringSubmatch(remaining)
		// Only a single term may omit its number: "s s" is a typo, not two seconds.
		if term == nil || term[1] == "" && term[0] != text {
			return 0, errors.New(`is not a duration such as "s", "5min" or "1m30s"`)
		}
		number, unitName := term[1], term[2]
		unit, ok := findTimeUnit(strings.ToLower(unitName))
		switch {
		case !ok:
			return 0, fmt.Errorf("has the unknown unit %q", unitName)
		case unitName == "M" && !hourOrSecondPattern().MatchString(text):
			return 0, fmt.Errorf("is ambiguous: write %[1]smin for minutes, or %[1]smonth for months", number)
		case dotGroupPattern().MatchString(number) && strings.HasSuffix(number, "0"):
			// Duration.String writes "1.234s", but never a trailing zero as in "3.600s".
			return 0, newDotGroupError(number)
		}
		duration := big.NewRat(int64(unit), 1)
		if factor, ok := new(big.Rat).SetString(number); ok {
			duration.Mul(duration, factor)
		}
		total.Add(total, duration)
		remaining = remaining[len(term[0]):]
	}
	if !total.IsInt() || !total.Num().IsInt64() {
		return 0, errors.New("is not a whole number of nanoseconds below 292 years")
	}
	if total.Sign() == 0 {
		return 0, errors.New("is zero")
	}
	return time.Duration(total.Num().Int64()), nil
}

var getTimeUnitsByName = sync.OnceValue(func() map[string]time.Duration {
	units := map[string]time.Duration{}
	for _, unit := range timeUnits {
		for _, name := range unit.names {
			units[name] = unit.duration
		}
	}
	return units
})

func findTimeUnit(name string) (time.Duration, bool) {
	unit, ok := getTimeUnitsByName()[name]
	return unit, ok
}

// String returns l as text that [ParseLimit] parses to an equal Limit.
func (l Limit) String() string {
	if l == Unlimited() {
		return "unlimited"
	}
	count := strconv.Itoa(l.Refill)
	if l.Refill == notANumber {
		count = "NaN"
	}
	return count + "/" + formatPeriod(l.Per) + " burst " + strconv.Itoa(l.Burst)
}

func formatPeriod(period time.Duration) string {
	for _, unit := range timeUnits {
		switch {
		case period == unit.duration:
			return unit.names[0]
		case period != 0 && period%unit.duration == 0:
			return strconv.FormatInt(int64(period/unit.duration), 10) + unit.names[0]
		}
	}
	return "0s"
}

// MarshalText returns [Limit.String]. It returns an error for an invalid limit, which would not parse.
func (l Limit) MarshalText() ([]byte, error) {
	if err := l.Validate(); err != nil {
		return nil, err
	}
	return []byte(l.String()), nil
}

// UnmarshalText is [ParseLimit] for JSON, flags and the like. On an error l is unchanged.
func (l *Limit) UnmarshalText(text []byte) error {
	parsed, err := ParseLimit(string(text[:min(len(text), maxTextBytes+1)]))
	if err == nil {
		*l = parsed
	}
	return err
}
