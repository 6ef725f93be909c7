package tokenbucket_test

import (
	"encoding/json"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

var validLimitTexts = map[string]tokenbucket.Limit{
	"10/s burst 100":                  limitOf(10, time.Second, 100),
	"0.5/s":                           limitOf(1, 2*time.Second, 1),
	"2.5/sec":                         limitOf(5, 2*time.Second, 3),
	"100/min":                         limitOf(100, time.Minute, 100),
	"100 per hour":                    limitOf(100, time.Hour, 100),
	"5/2s":                            limitOf(5, 2*time.Second, 5),
	"1000/day, burst=50":              limitOf(1000, 24*time.Hour, 50),
	"\t10 PER 5 Minutes ,BURST : 3\n": limitOf(10, 5*time.Minute, 3),
	"10/s\u00a0burst 100":             limitOf(10, time.Second, 100),
	"10perSecondburst7":               limitOf(10, time.Second, 7),
	"3/1m30s":                         limitOf(3, 90*time.Second, 3),
	"1/0.5ms":                         limitOf(1, 500*time.Microsecond, 1),
	"1e3/µs burst 1":                  limitOf(1000, time.Microsecond, 1),
	"0/s":                             limitOf(0, time.Second, 0),
	"10r/s":                           limitOf(10, time.Second, 10),
	"30r/m burst=5":                   limitOf(30, time.Minute, 5),
	"100-M":                           limitOf(100, time.Minute, 100),
	"5-S":                             limitOf(5, time.Second, 5),
	"1000-h burst 9":                  limitOf(1000, time.Hour, 9),
	"2000-D":                          limitOf(2000, 24*time.Hour, 2000),
	"100 requests per minute":         limitOf(100, time.Minute, 100),
	"10 req/s":                        limitOf(10, time.Second, 10),
	"7 operations per second":         limitOf(7, time.Second, 7),
	"5 attempts every 15 minutes":     limitOf(5, 15*time.Minute, 5),
	"60 API calls an hour":            limitOf(60, time.Hour, 60),
	"3 times a day":                   limitOf(3, 24*time.Hour, 3),
	"9 tokens / s; burst 20 tokens":   limitOf(9, time.Second, 20),
	"50 rps":                          limitOf(50, time.Second, 50),
	"90k TPM":                         limitOf(90000, time.Minute, 90000),
	"10tps":                           limitOf(10, time.Second, 10),
	"2kqps burst 5":                   limitOf(2000, time.Second, 5),
	"1,000 per day":                   limitOf(1000, 24*time.Hour, 1000),
	"1,234,567/h burst 1_000":         limitOf(1234567, time.Hour, 1000),
	"10\u202f000/day":                 limitOf(10000, 24*time.Hour, 10000),
	"1k/s":                            limitOf(1000, time.Second, 1000),
	"1.5K req/min":                    limitOf(1500, time.Minute, 1500),
	"2M/day":                          limitOf(2000000, 24*time.Hour, 2000000),
	"1 million requests per month":    limitOf(1e6, 30*24*time.Hour, 1e6),
	"500/month":                       limitOf(500, 30*24*time.Hour, 500),
	"5/3mo":                           limitOf(5, 90*24*time.Hour, 5),
	"10MB/s burst 64KiB":              limitOf(10e6, time.Second, 64<<10),
	"512 B/s":                         limitOf(512, time.Second, 512),
	"1GiB per hour":                   limitOf(1<<30, time.Hour, 1<<30),
	"2 megabytes/s":                   limitOf(2e6, time.Second, 2e6),
	"8Mbit/s":                         limitOf(1e6, time.Second, 1e6),
	"8mbit/s burst 32kbit":            limitOf(1e6, time.Second, 4000),
	"100 Mbps":                        limitOf(12.5e6, time.Second, 12.5e6),
	"3MBps":                           limitOf(3e6, time.Second, 3e6),
	"0.125/s":                         limitOf(1, 8*time.Second, 1),
	"2.1250/s":                        limitOf(17, 8*time.Second, 3),
	"1/1.234s":                        limitOf(1, 1234*time.Millisecond, 1),
	"1/1H30M":                         limitOf(1, 90*time.Minute, 1),
	"1/MIN":                           limitOf(1, time.Minute, 1),
	" Unlimited ":                     tokenbucket.Unlimited(),
}

func TestParseLimitAcceptsCommonNotations(t *testing.T) {
	for text, expected := range validLimitTexts {
		actual, err := tokenbucket.ParseLimit(text)
		require.NoError(t, err)
		assert.Equal(t, expected, actual, text)
	}
}

func TestParseLimitErrorNamesInputAndCause(t *testing.T) {
	for text, cause := range map[string]string{
		"":                   "expected a count",
		"10":                 "expected a count",
		"100-Y":              "expected a count",
		"1 0/s":              `count "1 0" is not a number`,
		"1,5/s":              "not a number",
		"0,500/s":            "not a number",
		"1.000.000/day":      "not a number",
		"NaN/s":              "not a number",
		"\x1b[2J/s":          "not a number",
		"10/s/client":        "not a number",
		"5 dozen/s":          `unknown unit "dozen"`,
		"5 lakh requests/s":  `unknown unit "lakh requests"`,
		"-1/s":               `count "-1" is negative`,
		"1/s burst -1":       `burst "-1" is negative`,
		"1/s burst":          `burst "" is not a number`,
		"1/s burst 1.5":      "not a whole number",
		"1/s burst 5 please": `unknown unit "please"`,
		"1/fortnight":        `unknown unit "fortnight"`,
		"1/s s":              `period "s s" is not a duration`,
		"1/2":                "not a duration",
		"1/0s":               "zero",
		"0.5/0s":             "zero",
		"1/0.5ns":            "whole number of nanoseconds",
		"1/300y":             "292 years",
		"1/2y":               "year",
		"1e-99/s":            "year",
		"1e99/s burst 1":     "10^12",
		"1e99/s":             "overflows int",
	} {
		_, err := tokenbucket.ParseLimit(text)
		require.ErrorContains(t, err, cause)
		require.ErrorContains(t, err, strconv.Quote(text))
		require.ErrorContains(t, err, `"10/s burst 100"`)
	}
}

func TestParseLimitRefusesAmbiguousTextAndNamesBothReadings(t *testing.T) {
	for text, readings := range map[string][2]string{
		"10.000/day":       {"10", "10000"},
		"2.125/s":          {"2.1250", "2125"},
		"1.500 rpm":        {"1.5", "1500"},
		"1/s burst 1.000":  {"1", "1000"},
		"5/3.600s":         {"3.6", "3600"},
		"10000/1M":         {"1min", "1month"},
		"10r/M":            {"min", "month"},
		"900/1y6M":         {"6min", "6month"},
		"10Mb/s":           {"10Mbit", "10MB"},
		"10 kb per second": {"10kbit", "10kB"},
		"10MBPS":           {"10Mbit", "10MB"},
		"1MB/s burst 64Kb": {"64Kbit", "64KB"},
		"500m/s":           {"500M", "500e-3"},
	} {
		_, err := tokenbucket.ParseLimit(text)
		require.ErrorContains(t, err, "is ambiguous: write "+readings[0]+" ", text)
		require.ErrorContains(t, err, ", or "+readings[1]+" ", text)
	}
}

func TestParseLimitRefusesLongTextWithoutCopyingIt(t *testing.T) {
	text := strings.Repeat("9 ", 8<<20) + "/s"
	data := []byte(text)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, parseErr := tokenbucket.ParseLimit(text)
	unmarshalErr := new(tokenbucket.Limit).UnmarshalText(data)
	runtime.ReadMemStats(&after)

	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(len(text)/2))
	for _, err := range []error{parseErr, unmarshalErr} {
		require.ErrorContains(t, err, "longer than 256 bytes")
		assert.Less(t, len(err.Error()), 300)
	}
}

func TestLimitRoundTripsThroughText(t *testing.T) {
	assert.Equal(t, "5/2s burst 7", limitOf(5, 2*time.Second, 7).String())
	assert.Equal(t, "5/30day burst 5", tokenbucket.Must(tokenbucket.ParseLimit("5/month")).String())
	draw := exact.NewSeededDraw(1)
	limits := []tokenbucket.Limit{tokenbucket.Unlimited()}
	for range 500 {
		limits = append(limits, draw.PickLimit())
	}
	encoded, err := json.Marshal(limits)
	require.NoError(t, err)
	var decoded []tokenbucket.Limit
	require.NoError(t, json.Unmarshal(encoded, &decoded))
	assert.Equal(t, limits, decoded)
}

func TestUnmarshalTextErrorLeavesLimitUnchanged(t *testing.T) {
	limit := tokenbucket.PerSecond(1, 2)
	require.Error(t, limit.UnmarshalText([]byte("fast")))
	assert.Equal(t, tokenbucket.PerSecond(1, 2), limit)
	_, err := tokenbucket.Limit{}.MarshalText()
	require.ErrorContains(t, err, "zero")
}

func requireSameAsSlowPath(t *testing.T, text string) {
	t.Helper()
	expected, expectedErr := tokenbucket.ParseLimitSlow(text)
	limit, err := tokenbucket.ParseLimit(text)
	require.Equal(t, expectedErr == nil, err == nil, text)
	if err == nil {
		require.Equal(t, expected, limit, text)
	}
}

func TestSimpleLimitsParseAsOnTheSlowPath(t *testing.T) {
	for _, count := range []string{"", "0", "1", "007", "999999999", "1000000000"} {
		for _, period := range []string{
			"/", "/s", "/m", "/M", "/1M", "/0s", "/90min", "/µs", "/ns", "/2year", "/293year", "/999999999d",
			"/1000000000ns", "/5", "/1m30s", "-S", "-M", "-H", "-D", "-m", "-W", "-MS", "+s",
		} {
			for _, burst := range []string{"", " burst ", " burst 0", " burst 5", " burst 5k", " burst -1", " burst 1000000000"} {
				requireSameAsSlowPath(t, count+period+burst)
			}
		}
	}
}

func FuzzParseLimit(f *testing.F) {
	for text := range validLimitTexts {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		requireSameAsSlowPath(t, text)
		limit, err := tokenbucket.ParseLimit(text)
		if err != nil {
			require.Zero(t, limit)
			return
		}
		require.NoError(t, limit.Validate())
		reparsed, err := tokenbucket.ParseLimit(limit.String())
		require.NoError(t, err)
		require.Equal(t, limit, reparsed)
	})
}
