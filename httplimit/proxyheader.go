package httplimit

import "strings"

// maxHopLength fits an element of Forwarded with the longest host name.
const maxHopLength = 512

// A hopList reads a proxy header from the right, where the proxies append. The
// client's own text is further left, so it cannot affect how their entries are
// parsed, or how long that takes.
type hopList struct {
	lines       []string // unread
	rest        string   // the unread prefix of the current line
	isRFC7239   bool
	hasLongLine bool // whether a line that was read exceeds maxHopLength
}

// popNode removes the last element and returns its node, or "" if there is no element
// or it is malformed. isEmpty reports an empty element, which RFC 9110 says to skip.
func (l *hopList) popNode() (node string, isEmpty bool) {
	if l.rest == "" {
		if len(l.lines) == 0 {
			return "", false
		}
		last := len(l.lines) - 1
		l.rest, l.lines = l.lines[last], l.lines[:last]
		l.hasLongLine = l.hasLongLine || len(l.rest) > maxHopLength
	}
	tail := l.rest[max(0, len(l.rest)-maxHopLength-1):]
	element := tail[strings.LastIndexByte(tail, ',')+1:]
	node, length := trimSpace(element), len(element)
	if isEmpty = node == ""; l.isRFC7239 && !isEmpty {
		node, length = parseLastElement(tail)
	}
	if length > maxHopLength {
		return "", false
	}
	l.rest = l.rest[:max(0, len(l.rest)-length-len(","))]
	return node, isEmpty
}

// parseLastElement returns the "for" value and the length of the last element of a
// Forwarded header. A quoted value may hold separators that a client chose.
func parseLastElement(s string) (node string, length int) {
	found, quoted, pairEnd := false, false, len(s)
	for i := len(s) - 1; ; i-- {
		switch {
		case i < 0 && quoted:
			return "", 0
		case i >= 0 && s[i] == '"':
			// Leftwards, quotes within a string follow a backslash, and the one that opens it does not.
			quoted = !quoted || i > 0 && s[i-1] == '\\'
		case i < 0 || !quoted && (s[i] == ';' || s[i] == ','):
			if pair := trimSpace(s[i+1 : pairEnd]); len(pair) >= len("for=") && strings.EqualFold(pair[:len("for=")], "for=") {
				if found {
					return "", 0
				}
				node, found = unquote(pair[len("for="):]), true
			}
			if pairEnd = i; i < 0 || s[i] == ',' {
				return node, len(s) - i - 1
			}
		}
	}
}

// unquote does not unescape backslashes: no address contains one.
func unquote(s string) string {
	if len(s) >= 2 && s[0] == '"' && s[len(s)-1] == '"' {
		return s[1 : len(s)-1]
	}
	return s
}

// trimSpace removes HTTP's optional white space.
func trimSpace(s string) string {
	for s != "" && (s[0] == ' ' || s[0] == '\t') {
		s = s[1:]
	}
	for s != "" && (s[len(s)-1] == ' ' || s[len(s)-1] == '\t') {
		s = s[:len(s)-1]
	}
	return s
}

// isToken reports whether s is a token of RFC 9110, as a header's name must be.
func isToken(s string) bool {
	return s != "" && !strings.ContainsFunc(s, func(c rune) bool {
		return c <= ' ' || c > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, c)
	})
}
