package main

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"
)

const (
	fieldsDirective = "#Fields:"
	dateDirective   = "#Date:"
)

// A w3cHeader is the state that the directives of a W3C extended log (IIS,
// CloudFront) set for the lines after them. Copies may share its slices.
type w3cHeader struct {
	columns []string
	date    string // for a log with no date column
}

// parseDirective applies message and returns true if it is a directive or a comment.
func (h *w3cHeader) parseDirective(message []byte) bool {
	if names, ok := bytes.CutPrefix(message, []byte(fieldsDirective)); ok {
		h.columns = strings.Fields(string(names))
	} else if date, ok := bytes.CutPrefix(message, []byte(dateDirective)); ok {
		h.date, _, _ = strings.Cut(strings.TrimSpace(string(date)), " ")
	}
	return message[0] == '#'
}

// mayChangeW3CHeader reports whether text may contain a directive that changes a w3cHeader.
func mayChangeW3CHeader(text []byte) bool {
	hasHash := bytes.IndexByte(text, '#') >= 0
	return hasHash && (bytes.Contains(text, []byte(fieldsDirective)) || bytes.Contains(text, []byte(dateDirective)))
}

// appendW3CFields splits message at tabs if it has any, and otherwise at spaces outside quotes.
func appendW3CFields(fields [][]byte, message []byte) [][]byte {
	if bytes.IndexByte(message, '\t') >= 0 {
		return slices.AppendSeq(fields, bytes.SplitSeq(message, []byte("\t")))
	}
	for len(message) > 0 {
		separator := []byte(" ")
		if message[0] == '"' {
			message, separator = message[1:], []byte(`" `)
		}
		field, remaining, _ := bytes.Cut(message, separator)
		fields, message = append(fields, bytes.TrimSuffix(field, []byte(`"`))), bytes.TrimLeft(remaining, " ")
	}
	return fields
}

func (p *parser) extractW3C(message []byte) (record, error) {
	columns := p.w3c.columns
	p.fields = appendW3CFields(p.fields[:0], message)
	if len(p.fields) != len(columns) {
		return record{}, fmt.Errorf("the line has %d fields, but %s lists %d", len(p.fields), fieldsDirective, len(columns))
	}
	findValue := func(column string) []byte {
		if index := slices.IndexFunc(columns, func(name string) bool { return strings.EqualFold(name, column) }); index >= 0 {
			return p.fields[index]
		}
		return nil
	}
	clientColumn, timeColumn := cmp.Or(p.cfg.clientField, "c-ip"), cmp.Or(p.cfg.timeField, "time")
	isSelected := p.cfg.clientField != ""
	r := record{client: findValue(clientColumn), timestamp: findValue(timeColumn), allowsText: isSelected, allowsList: isSelected}
	switch {
	case r.client == nil:
		return record{}, fmt.Errorf("%s has no %s: name the client's field with -client-field", fieldsDirective, clientColumn)
	case r.timestamp == nil:
		return record{}, fmt.Errorf("%s has no %s: name the time's field with -time-field", fieldsDirective, timeColumn)
	case bytes.IndexByte(r.timestamp, ':') == len("15"): // a time of day
		date := findValue("date")
		if date == nil {
			date = []byte(p.w3c.date)
		}
		r.timestamp = slices.Concat(date, []byte(" "), r.timestamp)
	}
	return r, nil
}
