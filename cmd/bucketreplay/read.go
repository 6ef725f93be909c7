package main

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf8"
)

// Limits on the input, which bound the time and memory of a run.
const (
	defaultMaxRequests = 100_000_000
	maxLineBytes       = 4 << 20 // enough for a JSON line with a megabyte of headers
	maxKeyBytes        = 1 << 30 // of all clients together
	maxSkippedRun      = 1_000_000

	// Access logs compress 10 to 40 times, and one repeated line over 200 times.
	maxGzipRatio         = 100
	minGzipBytesForRatio = 256 << 20
)

const (
	bufferBytes = 64 << 10
	gzipMagic   = "\x1f\x8b"

	// The proxyDetector samples the first requests of each file, and then one in each interval.
	initialSampleCount = 256
	sampleInterval     = 1024
)

var errNotText = errors.New("not UTF-8 text: convert it if it is UTF-16, or decompress it if it is not gzip")

// A reader collects the requests of any number of logs.
type reader struct {
	cfg        config
	stdin      io.Reader
	progress   *progressLine
	traffic    *requestTable
	proxies    *proxyDetector
	unreadable unreadableLines
	emptyFiles []string
}

type unreadableLines struct {
	Lines int             `json:"lines"`
	First *unreadableLine `json:"first,omitempty"`
}

type unreadableLine struct {
	File  string `json:"file"`
	Line  int    `json:"line"`
	Cause string `json:"cause"`
	Text  string `json:"text"`
}

func newReader(cfg config, stdin io.Reader, progress *progressLine) *reader {
	return &reader{cfg: cfg, stdin: stdin, progress: progress, traffic: newRequestTable(cfg.ipv6Bits), proxies: newProxyDetector()}
}

func (r *reader) readFile(name string) error {
	source := r.stdin
	if name == "-" {
		name = "standard input"
	} else {
		file, err := os.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		source = file
	}
	err := r.readLines(name, source)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%s: the gzip data is truncated; pipe it through zcat to use the intact part", name)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

func (r *reader) readLines(name string, source io.Reader) error {
	text, err := decompress(source)
	if err != nil {
		return err
	}
	scanner := bufio.NewScanner(text)
	scanner.Buffer(make([]byte, bufferBytes), maxLineBytes)

	var firstUnreadable *unreadableLine
	var lineNumber, lastRequestLine, requestCount int
	for b := range parseBatches(r.cfg, scanner) {
		for i := range b.lines {
			lineNumber++
			switch line := &b.lines[i]; {
			case line.err == nil && len(line.text) > 0:
				r.traffic.add(line.key, line.unixNano)
				if requestCount < initialSampleCount || requestCount%sampleInterval == 0 {
					r.proxies.addSample(b.parser, line.text)
				}
				requestCount, lastRequestLine = requestCount+1, lineNumber
			case line.err != nil && !errors.Is(line.err, errDirective):
				r.unreadable.Lines++
				if firstUnreadable == nil {
					firstUnreadable = describeLine(name, lineNumber, line.text, line.err)
				}
			}
		}
		r.progress.show("reading: %s requests", formatThousands(r.traffic.requests))
		switch {
		case r.traffic.requests > r.cfg.maxRequests:
			return fmt.Errorf("the logs exceed the limit of %s: replay fewer files, or raise -max-requests", formatCount(r.cfg.maxRequests, "request"))
		case r.traffic.keyBytes > maxKeyBytes:
			return fmt.Errorf("the client names exceed the limit of %d GiB in total: replay fewer files", maxKeyBytes>>30)
		case lineNumber-lastRequestLine > maxSkippedRun:
			return fmt.Errorf("no request from line %d on, past the limit of %s consecutive lines%s",
				lastRequestLine+1, formatThousands(maxSkippedRun), firstUnreadable.formatSuffix())
		}
	}
	if r.unreadable.First == nil {
		r.unreadable.First = firstUnreadable
	}
	switch err := scanner.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return fmt.Errorf("line %d is too long: the limit is %d MiB", lineNumber+1, maxLineBytes>>20)
	case err != nil || requestCount > 0:
		return err
	case firstUnreadable != nil:
		return fmt.Errorf("no readable line%s", firstUnreadable.formatSuffix())
	}
	r.emptyFiles = append(r.emptyFiles, escapeControls(name))
	return nil
}

func describeLine(file string, lineNumber int, line []byte, cause error) *unreadableLine {
	if !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
		cause = errNotText
	}
	return &unreadableLine{File: escapeControls(file), Line: lineNumber, Cause: escapeControls(cause.Error()), Text: formatExcerpt(line)}
}

// formatSuffix describes l at the end of an error message. It returns "" if l is nil.
func (l *unreadableLine) formatSuffix() string {
	if l == nil {
		return ""
	}
	return fmt.Sprintf(": line %d: %s: %s", l.Line, l.Cause, l.Text)
}

func decompress(source io.Reader) (io.Reader, error) {
	compressed := &countingReader{source: source}
	buffered := bufio.NewReader(compressed)
	magic, err := buffered.Peek(len(gzipMagic))
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if string(magic) != gzipMagic {
		return buffered, nil
	}
	text, err := gzip.NewReader(buffered)
	return &countingReader{source: text, compressed: compressed}, err
}

// A countingReader counts the bytes of source. If compressed is the input of
// source, Read fails once the ratio of the two counts exceeds maxGzipRatio.
type countingReader struct {
	source     io.Reader
	compressed *countingReader
	byteCount  int64
}

func (r *countingReader) Read(buffer []byte) (int, error) {
	if r.compressed != nil && r.byteCount > max(minGzipBytesForRatio, maxGzipRatio*r.compressed.byteCount) {
		return 0, fmt.Errorf("the gzip data expands more than %d times, which is the limit above %d MiB: if it is a real log, pipe it through zcat",
			maxGzipRatio, minGzipBytesForRatio>>20)
	}
	n, err := r.source.Read(buffer)
	r.byteCount += int64(n)
	return n, err
}
