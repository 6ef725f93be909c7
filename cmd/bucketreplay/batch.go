package main

import (
	"bufio"
	"bytes"
	"iter"
	"runtime"
	"sync"
)

const (
	batchBytes    = 256 << 10
	batchLines    = 2048
	byteOrderMark = "\ufeff"
)

type parsedLine struct {
	text     []byte // empty if the line is blank
	key      clientKey
	unixNano int64
	err      error
}

// A batch is a sequence of lines that one goroutine parses. Its memory is reused.
type batch struct {
	text   []byte
	keys   []byte
	lines  []parsedLine
	parser *parser
	parsed sync.WaitGroup
}

// parseBatches parses the lines of scanner in parallel, and yields them in order.
// A batch is valid for one iteration. If the caller stops early, a goroutine may
// still be reading scanner.
func parseBatches(cfg config, scanner *bufio.Scanner) iter.Seq[*batch] {
	return func(yield func(*batch) bool) {
		batchCount := min(runtime.GOMAXPROCS(0), 8) + 2 // one more to fill, and one to yield
		free, filled := make(chan *batch, batchCount), make(chan *batch, batchCount)
		defer close(free)
		for range batchCount {
			free <- &batch{parser: newParser(cfg)}
		}
		go func() {
			defer close(filled)
			var header w3cHeader
			for b := range free {
				hasMore := b.fill(scanner)
				b.parser.w3c = header
				if mayChangeW3CHeader(b.text) {
					b.parse() // the next batch depends on this one
					header = b.parser.w3c
				} else {
					b.parsed.Go(b.parse)
				}
				filled <- b
				if !hasMore {
					return
				}
			}
		}()
		for b := range filled {
			b.parsed.Wait()
			if !yield(b) {
				return
			}
			free <- b
		}
	}
}

func (b *batch) fill(scanner *bufio.Scanner) (hasMore bool) {
	b.text, b.keys, b.lines = b.text[:0], b.keys[:0], b.lines[:0]
	for len(b.text) < batchBytes && len(b.lines) < batchLines {
		if !scanner.Scan() {
			return false
		}
		start := len(b.text)
		b.text = append(b.text, bytes.TrimSpace(bytes.TrimPrefix(scanner.Bytes(), []byte(byteOrderMark)))...)
		b.lines = append(b.lines, parsedLine{text: b.text[start:]})
	}
	return true
}

func (b *batch) parse() {
	for i := range b.lines {
		if line := &b.lines[i]; len(line.text) > 0 {
			line.key, line.unixNano, line.err = b.parser.parse(line.text)
			start := len(b.keys)
			b.keys = append(b.keys, line.key...)
			line.key = b.keys[start:]
		}
	}
}
