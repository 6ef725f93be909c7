package main

import (
	"bytes"
	"errors"
	"strconv"
	"time"
)

// Times are limited to 100 years, the supported uptime of a limiter. In this range
// the digit count of a Unix time determines its unit.
var (
	minTime = time.Date(1990, 1, 1, 0, 0, 0, 0, time.UTC)
	maxTime = minTime.AddDate(100, 0, 0)
)

var (
	errTime      = errors.New("the time is not in Common Log Format, ISO 8601 or Unix time")
	errTimeRange = errors.New("the time is not in the years 1990 to 2089")
)

// Each layout also reads a fraction of a second. Without a zone the time is UTC.
var timeLayouts = []string{
	"02/Jan/2006:15:04:05 -0700",
	time.RFC3339,
	"2006-01-02T15:04:05Z0700",
	"2006-01-02T15:04:05",
	"2006-01-02 15:04:05Z07:00",
	"2006-01-02 15:04:05 Z0700",
	"2006-01-02 15:04:05",
	"2006/01/02 15:04:05",
	"02/Jan/2006:15:04:05",  // HAProxy
	"02/Jan/2006 15:04:05",  // Django, Werkzeug
	"2006/01/02 - 15:04:05", // Gin
	"02-Jan-2006 15:04:05",  // W3C
	time.ANSIC,
	time.RFC1123Z,
	"Mon, 02 Jan 2006 15:04:05 GMT",
	time.Stamp, // syslog; no year
}

// A timeParser caches its last result and layout, because a log repeats both.
type timeParser struct {
	text     []byte
	unixNano int64
	layout   int
}

// parse returns the time in Unix nanoseconds.
func (p *timeParser) parse(text []byte) (int64, error) {
	if len(text) > 0 && bytes.Equal(text, p.text) {
		return p.unixNano, nil
	}
	t, ok := parseUnix(text)
	if !ok {
		t, ok = p.parseDate(text)
	}
	if !ok {
		return 0, errTime
	}
	if t.Before(minTime) || !t.Before(maxTime) {
		return 0, errTimeRange
	}
	p.text, p.unixNano = append(p.text[:0], text...), t.UnixNano()
	return p.unixNano, nil
}

func (p *timeParser) parseDate(text []byte) (time.Time, bool) {
	for range timeLayouts {
		if t, err := time.ParseInLocation(timeLayouts[p.layout], string(text), time.UTC); err == nil {
			if timeLayouts[p.layout] == time.Stamp {
				t = inferYear(t)
			}
			return t, true
		}
		p.layout = (p.layout + 1) % len(timeLayouts)
	}
	return time.Time{}, false
}

// inferYear moves t from year 0 to the last year in which its date exists and has
// passed. A day of tolerance covers the unknown time zone.
func inferYear(t time.Time) time.Time {
	tomorrow := time.Now().UTC().Add(day)
	for year := tomorrow.Year(); ; year-- {
		if dated := t.AddDate(year, 0, 0); dated.Day() == t.Day() && dated.Before(tomorrow) {
			return dated
		}
	}
}

// parseUnix reads a decimal count of seconds, or of milli-, micro- or
// nanoseconds. It works on the digits because a float64 would round them.
func parseUnix(text []byte) (time.Time, bool) {
	if len(text) > 2 && text[1] == '.' { // an exponent, as in 1.7e9
		if f, err := strconv.ParseFloat(string(text), 64); err == nil {
			text = strconv.AppendFloat(nil, f, 'f', -1, 64)
		}
	}
	whole := bytes.IndexByte(text, '.')
	if whole < 0 {
		whole = len(text)
	}
	// Seconds have nine or ten digits, and each finer unit three more.
	if whole < 9 || whole > 19 || whole%3 == 2 {
		return time.Time{}, false
	}
	var nanoseconds uint64
	digitsLeft := 18 + whole%3
	for i, c := range text {
		if i != whole && !isDigit(c) {
			return time.Time{}, false
		}
		if i != whole && digitsLeft > 0 {
			nanoseconds = nanoseconds*10 + uint64(c-'0')
			digitsLeft--
		}
	}
	for range digitsLeft {
		nanoseconds *= 10
	}
	return time.Unix(int64(nanoseconds/1e9), int64(nanoseconds%1e9)), true
}
