package main

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const limitFlag = "-limit=1/s burst 5"

var smallLog = formatLog(formatCommon, slices.Concat(
	generateBurst("203.0.113.9", 0, 8), generateBurst("198.51.100.1", 4*time.Second, 2),
	generateBurst("2001:db8::1", 9*time.Second, 3), generateBurst("2001:db8::2", 9*time.Second, 3),
)) + "oops\n"

func TestTextReport(t *testing.T) {
	stdout, stderr, exitCode := runCommand(smallLog, limitFlag, "-limit=unlimited")
	assert.Zero(t, exitCode)
	assert.Empty(t, stderr)
	assert.Equal(t, `16 requests from 3 clients, 2026-03-09 12:00:00 to 2026-03-09 12:00:09 UTC
  |█   ▂    ▆| peak 8 in 1s

Skipped 1 unreadable line. The first is standard input:17: unknown log format: describe it with -pattern
  oops

The log has one-second timestamps, so the results are coarse: a second's requests
arrive at once, and a least Burst may be off by one second's refill.

1/s burst 5
  requests denied  4 of 16 (25.0%)
  clients denied   2 of 3 (66.7%)
  least Burst      8 denies nobody, 8 denies at most 1% of clients
  hit hardest      203.0.113.9    3 of 8 denied
                   2001:db8::/64  1 of 6 denied
  |█        ▃| peak 3 denied

unlimited
  requests denied  0 of 16 (0.0%)
  clients denied   0 of 3 (0.0%)
`, stdout)
}

func TestJSONReport(t *testing.T) {
	stdout, _, _ := runCommand(smallLog, limitFlag, "-json")
	assert.JSONEq(t, `{
		"requests": 16, "clients": 3, "first": "2026-03-09T12:00:00Z", "last": "2026-03-09T12:00:09Z",
		"unreadable": {"lines": 1, "first": {"file": "standard input", "line": 17, "text": "oops",
			"cause": "unknown log format: describe it with -pattern"}},
		"coarse_timestamps": true, "proposed": false,
		"timeline": {"start": "2026-03-09T12:00:00Z", "step_seconds": 1, "requests": [8,0,0,0,2,0,0,0,0,6]},
		"limits": [{
			"limit": "1/s burst 5", "requests_denied": 4, "clients_denied": 2,
			"least_burst": {"denying_nobody": 8, "denying_one_percent": 8},
			"hardest_hit": [{"client": "203.0.113.9", "requests": 8, "denied": 3}, {"client": "2001:db8::/64", "requests": 6, "denied": 1}],
			"denied_over_time": [3,0,0,0,0,0,0,0,0,1]
		}]}`, stdout)
}

func TestTheSameTrafficGivesTheSameReport(t *testing.T) {
	entries := generatePageLoads(3, 400, 30, time.Second)
	clean := formatLog(formatCombined, entries)
	expected := runJSONReport(t, clean, limitFlag)
	require.Len(t, entries, expected.Requests)
	require.Positive(t, expected.Limits[0].RequestsDenied)

	early, late := formatLog(formatCombined, entries[:150]), formatLog(formatCaddy, entries[150:])
	backwards := slices.Clone(entries)
	slices.Reverse(backwards)
	for i := range backwards {
		backwards[i].at = backwards[i].at.In(time.FixedZone("", (i%9-4)*5400))
	}
	logs := map[string]string{
		"CRLF":                    strings.ReplaceAll(clean, "\n", "\r\n"),
		"blank lines":             strings.ReplaceAll(clean, "\n", " \n\n\t\n"),
		"no final newline":        strings.TrimSuffix(clean, "\n"),
		"joined files with BOMs":  byteOrderMark + early + byteOrderMark + late,
		"joined gzip files":       compressGzip(t, byteOrderMark+late) + compressGzip(t, early),
		"Latin-1 in an agent":     strings.ReplaceAll(clean, "Linux", "Lin\xfcx"),
		"backwards in many zones": formatLog(formatCommon, backwards),
	}
	for _, format := range formats {
		logs[format.name] = formatLog(format.line, entries)
	}
	for name, log := range logs {
		assert.Equal(t, expected, runJSONReport(t, log, limitFlag), name)
	}
	assert.Equal(t, expected, runJSONReport(t, late, "-", limitFlag, writeTempFile(t, "access.log.2.gz", compressGzip(t, early))), "a file and standard input")
}

func TestFlagsChooseTheClientAndTime(t *testing.T) {
	log := strings.Repeat(`{"ip":"10.0.0.1","ts":0,"at":{"ms":1773057600001},"headers":{"X-Api-Key":["k 1"]}}`+"\n", 6)
	rep := runJSONReport(t, log, limitFlag, "-client-field=headers.X-Api-Key", "-time-field=at.ms")
	assert.Equal(t, []clientCounts{{Client: "k 1", Requests: 6, Denied: 1}}, rep.Limits[0].MostDenied)
	assert.Equal(t, noon.Add(time.Millisecond), rep.First)
	assert.False(t, rep.CoarseTimestamps)

	assert.Equal(t, 4, runJSONReport(t, smallLog, "-ipv6-bits=128").Clients)
}

func TestFirstUnreadableLineIsShownAndAllAreCounted(t *testing.T) {
	good := formatLog(formatCommon, generateBurst("a", 0, 1))
	second := writeTempFile(t, "second.log", good+"\none\ntwo\n")
	actual := runJSONReport(t, "", writeTempFile(t, "first.log", good), second, writeTempFile(t, "third.log", "three\n"+good)).Unreadable
	assert.Equal(t, unreadableLines{Lines: 3, First: &unreadableLine{File: second, Line: 3, Cause: errFormat.Error(), Text: "one"}}, actual)
}

func TestInvalidFileErrorNamesCause(t *testing.T) {
	compressed := compressGzip(t, smallLog)
	for cause, content := range map[string]string{
		"no readable line: line 2: unknown log format": "\ndate,ip\n",
		"no readable line: line 1: not UTF-8":          "\xff\xfe" + strings.Join(strings.Split(smallLog, ""), "\x00"),
		"no readable line: line 1: a carriage":         strings.ReplaceAll(smallLog, "\n", "\r"),
		"no readable line: line 1: no client in":       `{"who":"a"}`,
		"the gzip data is truncated":                   compressed[:len(compressed)-20],
		"gzip: invalid checksum":                       compressed[:len(compressed)-8] + "12345678",
	} {
		stdout, stderr, exitCode := runCommand(smallLog, "-", writeTempFile(t, "bad.log", content))
		assert.Contains(t, stderr, "bad.log: "+cause)
		assert.Empty(t, stdout, cause)
		assert.Equal(t, 1, exitCode, cause)
	}
	_, stderr, exitCode := runCommand("", "missing.log")
	assert.Contains(t, stderr, "open missing.log")
	assert.Equal(t, 1, exitCode)
}

func TestALongLineIsRefusedWithoutReadingItAll(t *testing.T) {
	line := formatCommon(logEntry{"a", noon})
	longest := line + strings.Repeat(" ", maxLineBytes-len(line)-1) + "\n"
	input := io.MultiReader(strings.NewReader(longest+strings.Repeat("x", maxLineBytes+2*bufferBytes)), iotest.ErrReader(errors.New("read too far")))
	var stderr strings.Builder
	assert.Equal(t, 1, run(nil, input, io.Discard, &stderr))
	assert.Contains(t, stderr.String(), "line 2 is too long: the limit is 4 MiB")
}

func TestUsage(t *testing.T) {
	for arg, cause := range map[string]string{
		"-limit=fast": `a valid limit is`, "-ipv6-bits=129": "from 0 to 128", "-nope": "not defined",
		"-pattern=(": "missing closing", `-pattern=(?P<client>.)`: "must have the groups", "-max-requests=0": "must be positive",
	} {
		_, stderr, exitCode := runCommand(smallLog, arg)
		assert.Contains(t, stderr, cause)
		assert.Equal(t, 2, exitCode)
	}
	stdout, _, exitCode := runCommand("", "-help")
	assert.Contains(t, stdout, "-client-field")
	assert.Zero(t, exitCode)
}

func requireNoControls(t *testing.T, text string) {
	t.Helper()
	require.True(t, utf8.ValidString(text), "%q", text)
	require.False(t, strings.ContainsFunc(text, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf) }), "%q", text)
}

func TestOutputEscapesControlCharacters(t *testing.T) {
	const hostileLine = "\x1b[2J\x9b\u009b\u202e\x7f oops\n"
	log := hostileLine + `{"ts":1773057600,"ip":"\u001b]0;x\u0007\u009b\u202e\u007f\r\noops"}`
	for _, c := range [][]string{{log, "-limit=0/s"}, {log, "-limit=0/s", "-json"}, {hostileLine}, {"", hostileLine}} {
		stdout, stderr, _ := runCommand(c[0], c[1:]...)
		assert.Contains(t, stdout+stderr, `\x1b`)
		requireNoControls(t, strings.ReplaceAll(stdout+stderr, "\n", ""))
	}
}

func TestChartFitsAnySpan(t *testing.T) {
	for span := time.Second; span < 60*365*day; span += span / 3 {
		steps := runJSONReport(t, formatLog(formatCaddy, slices.Concat(generateBurst("a", 999*time.Millisecond, 1), generateBurst("a", span, 1))), limitFlag).Timeline.Requests
		assert.LessOrEqual(t, len(steps), maxSteps, span)
		assert.Positive(t, steps[0]*steps[len(steps)-1], span)
	}
}

func TestProgressIsShownOnlyOnATerminalAndForLongRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var screen strings.Builder
		assert.Nil(t, newProgressLine(&screen))

		progress := &progressLine{terminal: &screen, nextUpdate: time.Now().Add(time.Second)}
		progress.show("too soon")
		time.Sleep(time.Second)
		progress.show("reading")
		progress.show("too often")
		time.Sleep(time.Second)
		progress.show("sort")
		progress.clear()
		assert.Equal(t, "\rreading\rsort   \r       \r", screen.String())
	})
}

func TestEveryRequestOfABusyClientIsReplayed(t *testing.T) {
	const requests = 2*chunkLength + 1
	rep := runJSONReport(t, formatLog(formatCommon, generateBurst("a", 0, requests)), limitFlag)
	assert.Equal(t, []clientCounts{{Client: "a", Requests: requests, Denied: requests - 5}}, rep.Limits[0].MostDenied)
}

func TestLinesKeepTheirNumbersAcrossBatches(t *testing.T) {
	const before = 12*batchLines + 7
	good := formatLog(formatCommon, generatePageLoads(4, before, 50, time.Second))
	rep := runJSONReport(t, good+strings.Repeat("oops\n", 3*batchLines), limitFlag)
	assert.Equal(t, before, rep.Requests)
	assert.Equal(t, 50, rep.Clients)
	assert.Equal(t, 3*batchLines, rep.Unreadable.Lines)
	assert.Equal(t, before+1, rep.Unreadable.First.Line)
}
