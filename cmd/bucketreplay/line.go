package main

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
)

const maxClientBytes = 4096

var (
	errFormat        = errors.New("unknown log format: describe it with -pattern")
	errJSONArray     = errors.New("a JSON array, not one object per line: convert it with jq -c '.[]'")
	errBareCR        = errors.New("a carriage return inside the line: lines must end in LF or CRLF")
	errEmptyClient   = errors.New("the client is empty")
	errInvalidClient = errors.New("the client is neither an address nor a host name")
	errClientList    = errors.New("the client is a list, as in X-Forwarded-For: select it with -client-field to use its last public address")

	// errDirective marks a line that is valid but is not a request.
	errDirective = errors.New("a W3C directive")
)

// A record is the text of a request's client and time.
type record struct {
	client, timestamp []byte

	allowsText bool // the client may be any text, such as a user name or an API key
	allowsList bool // the client may be a list of addresses
}

// A parser extracts the client and the time from a line in any supported format.
type parser struct {
	cfg    config
	json   *jsonScanner
	w3c    w3cHeader
	times  timeParser
	key    clientKey
	fields [][]byte
}

func newParser(cfg config) *parser {
	return &parser{cfg: cfg, json: newJSONScanner(cfg.clientField, cfg.timeField)}
}

// parse parses a non-blank line. The key is valid until the next call.
func (p *parser) parse(line []byte) (key clientKey, unixNano int64, err error) {
	if bytes.IndexByte(line, '\r') >= 0 {
		return nil, 0, errBareCR
	}
	r, err := p.extractRecord(line)
	if err != nil {
		return nil, 0, err
	}
	if unixNano, err = p.times.parse(r.timestamp); err != nil {
		return nil, 0, err
	}
	if len(r.client) > maxClientBytes {
		return nil, 0, fmt.Errorf("the client has %d bytes, above the limit of %d", len(r.client), maxClientBytes)
	}
	if !isPresent(r.client) {
		return nil, 0, errEmptyClient
	}
	addr, isList := parseClientAddr(r.client)
	switch {
	case isList && !r.allowsList:
		return nil, 0, errClientList
	case addr.IsValid():
		p.key = appendAddrKey(p.key[:0], addr, p.cfg.ipv6Bits)
	case r.allowsText || isHostName(r.client):
		p.key = appendNameKey(p.key[:0], r.client)
	default:
		return nil, 0, errInvalidClient
	}
	return p.key, unixNano, nil
}

func (p *parser) extractRecord(line []byte) (record, error) {
	if p.cfg.pattern != nil {
		r, ok := matchRecord(p.cfg.pattern, line)
		if !ok {
			return record{}, errors.New("the line does not match -pattern")
		}
		r.allowsText = true
		return r, nil
	}
	// Fast path: the most common format runs no regular expression.
	if line[0] != '{' && p.cfg.clientField == "" && p.cfg.timeField == "" {
		if client, timestamp := splitCommonFast(line); len(client) > 0 {
			return record{client: client, timestamp: timestamp}, nil
		}
	}

	message, prefixTime := stripPrefix(line)
	switch {
	case len(message) == 0:
		return record{}, errFormat
	case message[0] == '{':
		client, timestamp, err := p.json.scan(message)
		return record{client: client, timestamp: timestamp, allowsText: true, allowsList: p.cfg.clientField != ""}, err
	case string(message) == "[" || bytes.HasPrefix(message, []byte("[{")):
		return record{}, errJSONArray
	case p.w3c.parseDirective(message):
		return record{}, errDirective
	case p.w3c.columns == nil:
		return p.extractPositional(message, prefixTime)
	}
	r, err := p.extractW3C(message)
	if err != nil {
		// A log in another format may have been concatenated to this one.
		if other, otherErr := p.extractPositional(message, prefixTime); otherErr == nil {
			return other, nil
		}
	}
	return r, err
}

// extractPositional handles the formats whose fields have numbers and no names.
func (p *parser) extractPositional(message, prefixTime []byte) (r record, err error) {
	if p.cfg.clientField == "" || p.cfg.timeField == "" {
		if r, err = matchFormat(message, prefixTime); err != nil {
			return record{}, err
		}
	}
	if p.cfg.clientField != "" {
		r.allowsText, r.allowsList = true, true
		r.client, err = p.selectField(message, "-client-field", p.cfg.clientField)
	}
	if p.cfg.timeField != "" && err == nil {
		r.timestamp, err = p.selectField(message, "-time-field", p.cfg.timeField)
	}
	return r, err
}

// selectField returns the field of message whose number, from 1, is flagValue.
func (p *parser) selectField(message []byte, flagName, flagValue string) ([]byte, error) {
	p.fields = appendFields(p.fields[:0], message)
	number, err := strconv.Atoi(flagValue)
	if err != nil || number < 1 || number > len(p.fields) {
		return nil, fmt.Errorf("%s %s does not exist: this line has fields 1 to %d, and no field names", flagName, flagValue, len(p.fields))
	}
	return p.fields[number-1], nil
}

// isPresent reports whether value is neither empty nor the placeholder "-".
func isPresent(value []byte) bool { return len(value) > 0 && string(value) != "-" }
