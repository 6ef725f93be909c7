package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// The default paths of each field, in order of preference.
var (
	defaultClientFields = []string{
		"request.client_ip", "request.remote_ip", "request.remote_addr", // Caddy, newest first
		"client_ip", "remote_addr", "remote_ip", "ClientHost", "ip", "downstream_remote_address",
	}
	defaultTimeFields = []string{"ts", "msec", "time_iso8601", "time_local", "@timestamp", "timestamp", "StartUTC", "time", "start_time"}
)

var (
	errIncompleteJSON = errors.New("the JSON object is truncated, or spans several lines")
	errNotAccess      = errors.New("a Caddy entry that is not from the access log")
)

// A jsonScanner extracts the client and the time from a JSON object. It stops once
// it has both and validates little, so it is much faster than encoding/json and
// accepts the non-standard escapes of nginx. A path is the keys joined with dots.
// An array is read as its first element, which suits Caddy's headers.
type jsonScanner struct {
	client, time, logger field

	candidates [][]candidate // by the length of the path
	objects    []string      // the paths of objects that contain a candidate, each with a final dot
	path       []byte        // the keys that lead to the current value
	parents    []int         // for each open object, the length of the path that leads to it
}

// A field is the top-ranked value found so far among its candidate paths.
type field struct {
	value      []byte
	rank       int
	errMissing error

	// parentPath is the object that contains value. A field's nested paths rank highest
	// and share one object, so no value after that object can outrank this one.
	parentPath string
}

type candidate struct {
	path   string
	field  *field
	rank   int    // 0 is preferred
	object string // the path without its last key
}

func newJSONScanner(clientField, timeField string) *jsonScanner {
	s := new(jsonScanner)
	s.addField(&s.client, "client", clientField, defaultClientFields)
	s.addField(&s.time, "time", timeField, defaultTimeFields)
	s.addField(&s.logger, "logger", "logger", nil)
	return s
}

func (s *jsonScanner) addField(f *field, role, flagValue string, paths []string) {
	if flagValue != "" {
		paths = []string{flagValue}
	}
	f.errMissing = fmt.Errorf("no %s in %s: name its field with -%s-field", role, strings.Join(paths, ", "), role)
	for rank, path := range paths {
		for len(s.candidates) <= len(path) {
			s.candidates = append(s.candidates, nil)
		}
		object := path[:max(strings.LastIndexByte(path, '.'), 0)]
		s.candidates[len(path)] = append(s.candidates[len(path)], candidate{path, f, rank, object})
		if object != "" && !slices.Contains(s.objects, object+".") {
			s.objects = append(s.objects, object+".")
		}
	}
}

// scan reads a line that starts with a brace.
func (s *jsonScanner) scan(line []byte) (client, timestamp []byte, err error) {
	s.client.value, s.time.value, s.logger.value = nil, nil, nil
	complete := s.scanObject(line)
	switch logger := s.logger.value; {
	case !complete:
		return nil, nil, errIncompleteJSON
	case isOtherCaddyLogger(logger):
		return nil, nil, errNotAccess
	case s.client.value == nil:
		return nil, nil, s.client.errMissing
	case s.time.value == nil:
		return nil, nil, s.time.errMissing
	}
	return s.client.value, s.time.value, nil
}

// isOtherCaddyLogger reports whether logger is one of Caddy's, other than the access
// log. Their entries have a client too: of the admin API, a handshake or a failed request.
func isOtherCaddyLogger(logger []byte) bool {
	namespace, name, hasName := bytes.Cut(logger, []byte("."))
	switch string(namespace) {
	case "admin", "http", "tls":
		return hasName && !bytes.HasPrefix(name, []byte("log.access"))
	}
	return false
}

// scanObject passes each value to matchValue. It returns false if line ends before
// the object does and before the top-ranked client and time are found.
func (s *jsonScanner) scanObject(line []byte) bool {
	s.path, s.parents = s.path[:0], s.parents[:0]
	for i := 0; i < len(line); i++ {
		switch line[i] {
		case ' ', '\t', ',', ':', '[', ']':
		case '{':
			if len(s.parents) == 0 || s.containsCandidate() {
				s.parents = append(s.parents, len(s.path))
			} else {
				i = findObjectEnd(line, i) - 1
			}
		case '}':
			last := len(s.parents) - 1
			if last == 0 {
				return true
			}
			s.path, s.parents = s.path[:s.parents[last]], s.parents[:last]
			if s.time.hasTopRank() && s.client.value != nil && s.client.parentPath == string(s.path) {
				return true
			}
		default:
			end := findScalarEnd(line, i)
			next := end
			for next < len(line) && (line[next] == ' ' || line[next] == '\t') {
				next++
			}
			if next == len(line) {
				return false
			}
			if line[next] == ':' {
				s.enterKey(line[i:end])
			} else if s.matchValue(line[i:end]) && s.client.hasTopRank() && s.time.hasTopRank() {
				return true
			}
			i = end - 1
		}
	}
	return false
}

func (s *jsonScanner) enterKey(key []byte) {
	s.path = s.path[:s.parents[len(s.parents)-1]]
	if len(s.parents) > 1 {
		s.path = append(s.path, '.')
	}
	s.path = append(s.path, unquote(key)...)
}

func (s *jsonScanner) containsCandidate() bool {
	n := len(s.path)
	return slices.ContainsFunc(s.objects, func(object string) bool {
		return len(object) > n && object[n] == '.' && object[:n] == string(s.path)
	})
}

// matchValue stores scalar in each field for which the current path outranks the
// stored value, and reports whether there was such a field.
func (s *jsonScanner) matchValue(scalar []byte) (matched bool) {
	if len(s.path) >= len(s.candidates) {
		return false
	}
	for _, c := range s.candidates[len(s.path)] {
		if c.path != string(s.path) || c.field.value != nil && c.field.rank <= c.rank {
			continue
		}
		if value := unquote(scalar); isPresent(value) && string(scalar) != "null" {
			c.field.value, c.field.rank, c.field.parentPath, matched = value, c.rank, c.object, true
		}
	}
	return matched
}

func (f *field) hasTopRank() bool { return f.value != nil && f.rank == 0 }

// findScalarEnd returns the index after the string, number or literal at start,
// or len(line) if it is unterminated.
func findScalarEnd(line []byte, start int) int {
	if line[start] != '"' {
		for i := start + 1; i < len(line); i++ {
			if c := line[i]; c == ',' || c == '}' || c == ']' || c <= ' ' {
				return i
			}
		}
		return len(line)
	}
	for i := start + 1; i < len(line); i++ {
		switch line[i] {
		case '"':
			return i + 1
		case '\\':
			i++
		}
	}
	return len(line)
}

// findObjectEnd is findScalarEnd for an object.
func findObjectEnd(line []byte, start int) int {
	depth := 0
	for i := start; i < len(line); i++ {
		switch line[i] {
		case '"':
			i = findScalarEnd(line, i) - 1
		case '{':
			depth++
		case '}':
			if depth--; depth == 0 {
				return i + 1
			}
		}
	}
	return len(line)
}

func unquote(scalar []byte) []byte {
	if scalar[0] != '"' {
		return scalar
	}
	if bytes.IndexByte(scalar, '\\') >= 0 {
		// An escape that JSON lacks, such as nginx's \x22, stays as it is written.
		if text := ""; json.Unmarshal(scalar, &text) == nil {
			return []byte(text)
		}
	}
	return scalar[1 : len(scalar)-1]
}
