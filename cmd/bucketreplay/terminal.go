package main

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// escapeControls replaces non-printable characters and invalid UTF-8 with Go escapes.
func escapeControls(text string) string {
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		char := text[:size]
		if r == utf8.RuneError || !strconv.IsPrint(r) {
			char = strings.Trim(strconv.Quote(char), `"`)
		}
		out.WriteString(char)
		text = text[size:]
	}
	return out.String()
}

// formatExcerpt truncates text and escapes its control characters.
func formatExcerpt(text []byte) string {
	const maxExcerptBytes = 120
	if len(text) > maxExcerptBytes {
		return escapeControls(string(text[:maxExcerptBytes])) + "..."
	}
	return escapeControls(string(text))
}

func isTerminal(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

// A progressLine rewrites one line of a terminal. A nil progressLine prints nothing.
type progressLine struct {
	terminal   io.Writer
	nextUpdate time.Time
	width      int // of the longest line printed
}

func newProgressLine(w io.Writer) *progressLine {
	if file, ok := w.(*os.File); !ok || !isTerminal(file) {
		return nil
	}
	return &progressLine{terminal: w, nextUpdate: time.Now().Add(time.Second)}
}

func (p *progressLine) show(format string, args ...any) {
	if p == nil || time.Now().Before(p.nextUpdate) {
		return
	}
	p.nextUpdate = time.Now().Add(time.Second / 5)
	line := fmt.Sprintf(format, args...)
	fmt.Fprintf(p.terminal, "\r%-*s", p.width, line)
	p.width = max(p.width, len(line))
}

func (p *progressLine) clear() {
	if p != nil && p.width > 0 {
		fmt.Fprintf(p.terminal, "\r%*s\r", p.width, "")
	}
}
