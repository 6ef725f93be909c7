package main

import (
	"bytes"
	"encoding/json"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
)

const (
	maxSampleCount = 10_000
	maxSampleBytes = 8 << 10

	// maxServerCount is the most addresses that are assumed to be the operator's own servers.
	maxServerCount = 16
)

// safeFieldName matches the names that the report may put in a shell command.
var safeFieldName = regexp.MustCompile(`^[\w.@()-]{1,100}$`)

// A proxyDetector finds, in a sample of requests, a field that seems to hold the
// real client while the default client field holds a proxy.
type proxyDetector struct {
	sampleCount int
	clients     map[string]bool
	fields      map[string]*fieldStats
}

// fieldStats describes the samples in which a field holds an address other than the client.
type fieldStats struct {
	addrs              map[netip.Addr]bool
	count              int
	privateClientCount int // samples with a public address in the field and a private client
}

func newProxyDetector() *proxyDetector {
	return &proxyDetector{clients: map[string]bool{}, fields: map[string]*fieldStats{}}
}

// addSample records line, which p has parsed. It does nothing if a flag selects the client.
func (d *proxyDetector) addSample(p *parser, line []byte) {
	if p.cfg.clientField != "" || p.cfg.pattern != nil || d.sampleCount == maxSampleCount || len(line) > maxSampleBytes {
		return
	}
	r, err := p.extractRecord(line)
	if err != nil {
		return
	}
	d.sampleCount++
	d.clients[string(r.client)] = true
	client, _ := parseClientAddr(r.client)
	visitFields(line, p.w3c, func(name string, value []byte) {
		addr, _ := parseClientAddr(value)
		hasPort := bytes.Count(value, []byte(":")) == 1 || bytes.HasPrefix(value, []byte("["))
		isUpstream := hasPort || isPublic(client) && !isPublic(addr)
		if !addr.IsValid() || addr == client || isUpstream || slices.Contains(defaultClientFields, name) || !safeFieldName.MatchString(name) {
			return
		}
		if d.fields[name] == nil {
			d.fields[name] = &fieldStats{addrs: map[netip.Addr]bool{}}
		}
		stats := d.fields[name]
		stats.addrs[addr] = true
		stats.count++
		if isPublic(addr) && !isPublic(client) {
			stats.privateClientCount++
		}
	})
}

// findClientField returns the -client-field value to suggest, or "". A field qualifies
// if it has more addresses than there are clients, or if most samples have it and
// its addresses are too many, or too public, to be servers.
func (d *proxyDetector) findClientField() string {
	bestName, bestAddrCount := "", 1
	for _, name := range slices.Sorted(maps.Keys(d.fields)) {
		stats := d.fields[name]
		addrCount, half := len(stats.addrs), d.sampleCount/2
		qualifies := addrCount > len(d.clients) || stats.count > half && addrCount > maxServerCount || stats.privateClientCount > half
		if qualifies && addrCount > bestAddrCount {
			bestName, bestAddrCount = name, addrCount
		}
	}
	return bestName
}

// visitFields calls visit for each field of line, with the name that -client-field accepts for it.
func visitFields(line []byte, header w3cHeader, visit func(name string, value []byte)) {
	message, _ := stripPrefix(line)
	var object map[string]any
	switch {
	case bytes.HasPrefix(message, []byte("{")):
		// Doubling the backslash of nginx's \xHH makes it valid JSON. Other invalid lines have no fields.
		if json.Unmarshal(bytes.ReplaceAll(message, []byte(`\x`), []byte(`\\x`)), &object) == nil {
			for key, value := range object {
				visitJSON(key, value, visit)
			}
		}
	case header.columns != nil:
		fields := appendW3CFields(nil, message)
		for index := range min(len(fields), len(header.columns)) {
			visit(header.columns[index], fields[index])
		}
	default:
		for index, value := range appendFields(nil, message) {
			visit(strconv.Itoa(index+1), value)
		}
	}
}

func visitJSON(path string, value any, visit func(name string, value []byte)) {
	switch value := value.(type) {
	case string:
		visit(path, []byte(value))
	case []any:
		if len(value) > 0 {
			visitJSON(path, value[0], visit)
		}
	case map[string]any:
		for key, child := range value {
			visitJSON(path+"."+key, child, visit)
		}
	}
}
