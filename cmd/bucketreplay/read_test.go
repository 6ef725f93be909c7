package main

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A repeatReader repeats text without end.
type repeatReader struct {
	text   string
	offset int
}

func (r *repeatReader) Read(buffer []byte) (int, error) {
	n := copy(buffer, r.text[r.offset:])
	r.offset = (r.offset + n) % len(r.text)
	return n, nil
}

// runOnEndlessInput requires the command to fail on text repeated without end, and returns its error output.
func runOnEndlessInput(t *testing.T, text string, args ...string) string {
	var stderr strings.Builder
	require.Equal(t, 1, run(args, &repeatReader{text: text}, io.Discard, &stderr))
	return stderr.String()
}

func TestEmptyFileAmongOthersIsSkippedWithANote(t *testing.T) {
	paths := []string{
		writeTempFile(t, "empty.log", ""), writeTempFile(t, "blank.log.gz", compressGzip(t, "\n")),
		writeTempFile(t, "header.log", "#Fields: date time c-ip\n"),
	}
	rep := runJSONReport(t, smallLog, append([]string{"-"}, paths...)...)
	assert.Equal(t, 16, rep.Requests)
	assert.Equal(t, paths, rep.EmptyFiles)
	assert.Contains(t, rep.formatText(), "Skipped 3 empty files. The first is "+paths[0])

	_, stderr, exitCode := runCommand("", paths[0])
	assert.Contains(t, stderr, "empty.log: no readable line: it is empty")
	assert.Equal(t, 1, exitCode)
}

func TestLongClientNameIsRefused(t *testing.T) {
	formatLine := func(nameBytes int) string { return formatCaddy(logEntry{strings.Repeat("a", nameBytes), noon}) + "\n" }
	rep := runJSONReport(t, formatLine(maxClientBytes)+formatLine(3<<20), limitFlag)
	assert.Equal(t, 1, rep.Requests)
	assert.Equal(t, "the client has 3145728 bytes, above the limit of 4096", rep.Unreadable.First.Cause)
}

func TestTotalSizeOfClientNamesIsLimited(t *testing.T) {
	logs := newReader(config{maxRequests: defaultMaxRequests}, nil, nil)
	logs.traffic.keyBytes = maxKeyBytes - 100
	require.NoError(t, logs.readLines("short", strings.NewReader(formatCommon(logEntry{"a", noon}))))
	err := logs.readLines("long", strings.NewReader(formatCommon(logEntry{strings.Repeat("a", 100), noon})))
	assert.ErrorContains(t, err, "the client names exceed the limit of 1 GiB")
}

func TestRequestCountIsLimited(t *testing.T) {
	assert.Equal(t, 16, runJSONReport(t, smallLog, "-max-requests=16").Requests)
	assert.Contains(t, runOnEndlessInput(t, smallLog, "-max-requests=5000"), "the limit of 5,000 requests: replay fewer files, or raise -max-requests")
}

func TestConsecutiveLinesWithoutARequestAreLimited(t *testing.T) {
	stderr := runOnEndlessInput(t, compressGzip(t, strings.Repeat("\n", 1<<20)))
	assert.Contains(t, stderr, "no request from line 1 on, past the limit of 1,000,000 consecutive lines")
}

func TestGzipExpansionIsLimited(t *testing.T) {
	if testing.Short() {
		t.Skip("decompresses 256 MiB")
	}
	line := formatCombined(logEntry{"203.0.113.9", noon}) + "\n"
	text, err := decompress(&repeatReader{text: compressGzip(t, strings.Repeat(line, 1<<14))})
	require.NoError(t, err)
	byteCount, err := io.CopyN(io.Discard, text, 2*minGzipBytesForRatio)
	require.ErrorContains(t, err, "expands more than 100 times")
	assert.Greater(t, byteCount, int64(minGzipBytesForRatio))
}

func TestGzipWithAnOrdinaryRatioHasNoSizeLimit(t *testing.T) {
	text := &countingReader{source: strings.NewReader("x"), byteCount: 40 << 30, compressed: &countingReader{byteCount: 1 << 30}}
	_, err := io.ReadAll(text)
	assert.NoError(t, err)
}
