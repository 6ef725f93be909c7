package main

import (
	"bytes"
	"regexp"
	"slices"
	"strings"
)

const maxPrefixCount = 4

// prefixPattern matches one prefix that a log transport puts before a line.
var prefixPattern = regexp.MustCompile(`^(?:` + strings.Join([]string{
	// RFC 5424: priority and version, time, host, application, process, message ID, structured data.
	`(?:\d+ )?(?:<\d+>)?1 (?P<time>\S+) \S+ \S+ \S+ \S+ (?:-|(?:\[(?:[^\]"]|"(?:[^"\\]|\\.)*")*\])+) \x{feff}?`,
	// A time alone (docker logs -t), or with a host and a tag (RFC 3164, rsyslog, journalctl) or a stream (CRI).
	`(?:<\d+>)?(?P<time>\d{4}-\d\d-\d\dT\S+|[A-Z][a-z]{2} +\d\d? [\d:.]+) (?:std(?:out|err) [FP] |(?:[\w.:-]*\w )?[\w./-]+(?:\[[^\]]*\])?: )?`,
	// docker compose logs and docker service logs, with or without color.
	`(?:\x1b\[[\d;]+m)?[\w.@-]+ +\|(?:\x1b\[0m)? `,
	// kubectl logs --prefix.
	`\[pod/\S+\] `,
}, "|") + `) *`)

// formatPatterns match the positional formats other than Common Log Format. A
// pattern with no time group uses the time in the line's prefix.
var formatPatterns = []*regexp.Regexp{
	// AWS Application and Network Load Balancers.
	regexp.MustCompile(`^(?:https?|h2|grpcs?|wss?) (?P<time>\S+) \S+ (?P<client>\S+):\d+ `),
	regexp.MustCompile(`^tls [\d.]+ (?P<time>\S+) \S+ \S+ (?P<client>\S+):\d+ `),
	// AWS Classic Load Balancer, whose first field is the time.
	regexp.MustCompile(`^[\w-]+ (?P<client>\S+):\d+ \S+ -?[\d.]+ -?[\d.]+ -?[\d.]+ `),
	// HAProxy: the HTTP, HTTPS and TCP formats, and the default format.
	regexp.MustCompile(`^(?P<client>\S+):\d+ \[(?P<time>[^\]]+)\] \S+ \S+/\S+ `),
	regexp.MustCompile(`^Connect from (?P<client>\S+):\d+ to `),
	// Envoy's default format has only X-Forwarded-For. Istio adds fields, including the peer address.
	regexp.MustCompile(`^(?:ACCESS )?\[(?P<time>[^\]]+)\] ".*?" \d+ (?:\S+ )+?\d+ \d+ [\d-]+ [\d-]+ ` +
		`"(?:-"(?:.*" \S+ \S+ \S+:\d+ (?P<client>\S+):\d+ )?|(?P<client>[^"]*)")`),
}

// stripPrefix returns line without its syslog and container prefixes, and the time in the last of them.
func stripPrefix(line []byte) (message, timestamp []byte) {
	const dockerPrefix = `{"log":"` // Docker's json-file driver
	if bytes.HasPrefix(line, []byte(dockerPrefix)) {
		start := len(dockerPrefix) - 1
		if end := findScalarEnd(line, start); bytes.HasPrefix(line[end:], []byte(`,"stream":`)) {
			line = bytes.TrimSpace(unquote(line[start:end]))
		}
	}
	for range maxPrefixCount {
		if len(line) == 0 || line[0] == '{' {
			break
		}
		match := prefixPattern.FindSubmatch(line)
		if match == nil {
			break
		}
		if value := findGroup(prefixPattern, match, "time"); value != nil {
			timestamp = value
		}
		line = line[len(match[0]):]
	}
	return line, timestamp
}

// matchFormat extracts the record of a message in any positional format.
func matchFormat(message, prefixTime []byte) (record, error) {
	// Only Common Log Format has an empty second field.
	if _, remaining, _ := bytes.Cut(message, []byte(" ")); !bytes.HasPrefix(remaining, []byte("- ")) {
		for _, pattern := range formatPatterns {
			if r, ok := matchRecord(pattern, message); ok {
				if r.timestamp == nil {
					r.timestamp = prefixTime
				}
				return r, nil
			}
		}
	}
	return splitCommon(message)
}

func matchRecord(pattern *regexp.Regexp, text []byte) (record, bool) {
	match := pattern.FindSubmatch(text)
	if match == nil {
		return record{}, false
	}
	return record{client: findGroup(pattern, match, "client"), timestamp: findGroup(pattern, match, "time"), allowsList: true}, true
}

// findGroup returns the first value in match among the groups called name.
func findGroup(pattern *regexp.Regexp, match [][]byte, name string) []byte {
	for index, groupName := range pattern.SubexpNames() {
		if groupName == name && isPresent(match[index]) {
			return match[index]
		}
	}
	return nil
}

// splitCommonFast is splitCommon for the usual form, with any unquoted prefix.
// It returns an empty client for any other line.
//
//	[prefix ]client - user [dd/...] "
func splitCommonFast(line []byte) (client, timestamp []byte) {
	ident := bytes.Index(line, []byte(" - "))
	if ident < 0 {
		return nil, nil
	}
	remaining := line[ident+len(" - "):]
	remaining = remaining[bytes.IndexByte(remaining, ' ')+1:] // skip user
	end := bytes.IndexByte(remaining, ']')
	if end < len("[dd/") || remaining[0] != '[' || remaining[3] != '/' || !bytes.HasPrefix(remaining[end:], []byte(`] "`)) {
		return nil, nil
	}
	start := bytes.LastIndexByte(line[:ident], ' ') + 1
	if start > 1 && (line[start-2] == ',' || bytes.IndexByte(line[:start], '"') >= 0) {
		return nil, nil // a list of addresses, or text inside another format
	}
	return line[start:ident], remaining[1:end]
}

// splitCommon extracts the record from Common Log Format and its extensions:
//
//	[virtual host ...] client ident user [time] "request" ...
//
// The client controls user, which may contain spaces and brackets, but servers escape a quote in it.
func splitCommon(line []byte) (record, error) {
	end := bytes.Index(line, []byte(`] "`))
	if end < 0 {
		end = max(bytes.IndexByte(line, ']'), 0)
	}
	start := bytes.LastIndexByte(line[:end], '[')
	if start < 0 {
		return record{}, errFormat
	}
	head := line[:start]

	// If ident is not "-", count the fields from the right.
	if ident := bytes.Index(head, []byte(" - ")); ident >= 0 && len(head) > ident+len(" - ") {
		head = head[:ident]
	} else {
		head, _ = cutLastField(head)
		head, _ = cutLastField(head)
	}
	prefix, client := cutLastField(head)
	switch identAndUser := line[len(head):start]; {
	case len(client) == 0:
		return record{}, errFormat
	case bytes.HasSuffix(prefix, []byte(", ")):
		client = bytes.TrimSpace(head)
	case string(identAndUser) != " - - " && !parseAddr(client).IsValid():
		// A word followed by an address belongs to an unknown prefix, and is not a host name.
		words := bytes.Fields(identAndUser)
		if index := slices.IndexFunc(words, func(word []byte) bool { return parseAddr(word).IsValid() }); index >= 0 {
			client = words[index]
		}
	}
	return record{client: client, timestamp: line[start+1 : end]}, nil
}

func cutLastField(text []byte) (before, field []byte) {
	text = bytes.TrimRight(text, " ")
	start := bytes.LastIndexByte(text, ' ') + 1
	return text[:start], text[start:]
}

// appendFields splits message at blanks. Quoted or bracketed text is one field, and
// so is a list joined by ", ". A field's delimiters and "name=" prefix are removed.
func appendFields(fields [][]byte, message []byte) [][]byte {
	for {
		if message = bytes.TrimLeft(message, " \t"); len(message) == 0 {
			return fields
		}
		if index := bytes.IndexAny(message, "= \t\"[{"); index > 0 && message[index] == '=' && index+1 < len(message) && message[index+1] != '=' {
			message = message[index+1:]
		}
		var field []byte
		switch message[0] {
		case '"':
			end := findScalarEnd(message, 0)
			field, message = bytes.TrimSuffix(message[1:end], []byte(`"`)), message[end:]
		case '[', '{':
			closer := message[0] + 2 // ']' or '}'
			field, message, _ = bytes.Cut(message[1:], []byte{closer})
			_, message = cutWord(message) // the port of "[::1]:80"
		default:
			field, message = cutWord(message)
		}
		fields = append(fields, field)
	}
}

// cutWord cuts text at the first blank that does not follow a comma.
func cutWord(text []byte) (word, remaining []byte) {
	for index, c := range text {
		if c == '\t' || c == ' ' && (index == 0 || text[index-1] != ',') {
			return text[:index], text[index:]
		}
	}
	return text, nil
}
