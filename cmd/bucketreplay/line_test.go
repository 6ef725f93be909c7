package main

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	commonSuffix = ` [09/Mar/2026:12:00:00 +0000] "GET / HTTP/1.1" 200 5`
	timestamp    = `"ts":1773057600`
)

// Each of these is a request at noon.
var validLines = map[string]struct{ line, client string }{
	"common":                           {`203.0.113.9 - -` + commonSuffix, "203.0.113.9"},
	"trailing fields":                  {`203.0.113.9 - -` + commonSuffix + ` "-" "a [b] \"c\"" "198.51.100.1" rt=0.004 [up] "x"`, "203.0.113.9"},
	"no request line":                  {`203.0.113.9 - - [09/Mar/2026:12:00:00 +0000] "-" 408 0`, "203.0.113.9"},
	"a field after the time":           {`203.0.113.9 - - [09/Mar/2026:12:00:00 +0000] example.com "GET /[1] HTTP/1.1"`, "203.0.113.9"},
	"user":                             {`203.0.113.9 - alice` + commonSuffix, "203.0.113.9"},
	"empty user":                       {`203.0.113.9 - ""` + commonSuffix, "203.0.113.9"},
	"user that mimics a line":          {`203.0.113.9 - 198.51.100.1 - - [1700000000] x` + commonSuffix, "203.0.113.9"},
	"ident":                            {`203.0.113.9 alice -` + commonSuffix, "203.0.113.9"},
	"vhost":                            {`example.com:443 203.0.113.9 - -` + commonSuffix, "203.0.113.9"},
	"vhost that is an IP":              {`192.0.2.1:80 203.0.113.9 - alice b` + commonSuffix, "203.0.113.9"},
	"vhost and ident":                  {`example.com 203.0.113.9 alice bob` + commonSuffix, "203.0.113.9"},
	"vhost and host name":              {`example.com:80 crawl-1.example.net - -` + commonSuffix, "crawl-1.example.net"},
	"syslog":                           {`Mar  9 12:00:01 web nginx[71]: 203.0.113.9 - -` + commonSuffix, "203.0.113.9"},
	"Unix socket":                      {`unix: - -` + commonSuffix, "unix:"},
	"port":                             {`203.0.113.9:50001 - -` + commonSuffix, "203.0.113.9"},
	"trailing zeros":                   {`10.0.0.0 - -` + commonSuffix, "10.0.0.0"},
	"IPv6":                             {`2001:DB8:0:1:2:3:4:5 - -` + commonSuffix, "2001:db8:0:1::/64"},
	"IPv6 and port":                    {`[2001:db8::1]:4711 - -` + commonSuffix, "2001:db8::/64"},
	"IPv6 and zone":                    {`fe80::1%eth0 - -` + commonSuffix, "fe80::/64"},
	"IPv6 loopback":                    {`::1 - -` + commonSuffix, "::/64"},
	"mapped":                           {`::ffff:203.0.113.9 - -` + commonSuffix, "203.0.113.9"},
	"NAT64":                            {`64:ff9b::203.0.113.9 - -` + commonSuffix, "203.0.113.9"},
	"Caddy behind a proxy":             {formatCaddy(logEntry{"203.0.113.9", noon}), "203.0.113.9"},
	"Caddy 2.6":                        {`{` + timestamp + `,"request":{"remote_ip":"203.0.113.9"}}`, "203.0.113.9"},
	"Caddy 2.4":                        {`{` + timestamp + `,"request":{"remote_addr":"203.0.113.9:1"}}`, "203.0.113.9"},
	"Caddy, fields reordered":          {`{` + timestamp + `,"request":{"remote_ip":"10.0.0.1","tls":{"a":"}"},"client_ip":"203.0.113.9"}}`, "203.0.113.9"},
	"unknown prefix with dashes":       {`INFO - access - 203.0.113.9 - -` + commonSuffix, "203.0.113.9"},
	"vhost and no ident":               {`example.com 203.0.113.9 -` + commonSuffix, "203.0.113.9"},
	"RFC 5424 and host name":           {`<190>1 - - nginx - - - crawl-1.example.net - -` + commonSuffix, "crawl-1.example.net"},
	"prefixed JSON that quotes a line": {`web | {"agent":"198.51.100.1 - - [09/Mar/2026:12:00:00 +0000]","ip":"203.0.113.9",` + timestamp + `}`, "203.0.113.9"},
	"JSON with a log field":            {`{"log":"access","ip":"203.0.113.9",` + timestamp + `}`, "203.0.113.9"},
	"JSON with another logger":         {`{"logger":"app.access","ip":"203.0.113.9",` + timestamp + `}`, "203.0.113.9"},
	"Envoy with a forged entry":        {formatEnvoy(logEntry{"198.51.100.1, 203.0.113.9,10.0.0.2", noon}), "203.0.113.9"},
	"Envoy with private entries":       {formatEnvoy(logEntry{"10.0.0.7,10.0.0.2", noon}), "10.0.0.7"},
	"user that mimics a time":          {`203.0.113.9 - x [01/Jan/2020:00:00:00 +0000]` + commonSuffix, "203.0.113.9"},
	"RFC 5424 and Envoy":               {`<190>1 - web envoy 71 - - ` + formatEnvoy(logEntry{"203.0.113.9", noon}), "203.0.113.9"},
	"JSON with spaces":                 {`{ "remote_addr" : "203.0.113.9" , "msec" : 1773057600 }`, "203.0.113.9"},
	"JSON with escapes":                {`{"\u0069p":"203.0.113.9","time_local":"09\/Mar\/2026:12:00:00 +0000"}`, "203.0.113.9"},
	"JSON with nginx escapes":          {`{"agent":"\x22","ip":"203.0.113.9",` + timestamp + `}`, "203.0.113.9"},
	"JSON with empty fields":           {`{"client_ip":"","remote_addr":"-","remote_ip":null,"ip":"203.0.113.9",` + timestamp + `}`, "203.0.113.9"},
	"JSON with two times":              {`{"time":"2026-03-09T11:59:59Z","msec":"1773057600.000","ip":"203.0.113.9"}`, "203.0.113.9"},
	"JSON with decoys": {
		`{"uri":"\",\"client_ip\":\"1.1.1.1\\","up":[{"client_ip":"2.2.2.2"},{}],"":{"client_ip":"3.3.3.3"},"ip":"203.0.113.9",` + timestamp + `}`,
		"203.0.113.9",
	},
}

var invalidLines = map[string]struct{ line, cause string }{
	"prose":                 {`hello`, "unknown log format"},
	"an error log":          {`2026/03/09 12:00:00 [error] 7#7: open() failed`, "unknown log format"},
	"truncated in the time": {`203.0.113.9 - - [09/Mar/2026:12:`, "unknown log format"},
	"no such date":          {`203.0.113.9 - - [30/Feb/2026:12:00:00 +0000] "GET /"`, "the time is not in Common"},
	"no time":               {`203.0.113.9 - - [] "GET /"`, "the time is not in Common"},
	"an unset clock":        {`203.0.113.9 - - [01/Jan/1970:00:00:09 +0000] "GET /"`, "1990 to 2089"},
	"no client":             {`- - -` + commonSuffix, "the client is empty"},
	"grep's prefix":         {`access.log:203.0.113.9 - -` + commonSuffix, "neither an address nor a host name"},
	"a list":                {`198.51.100.1, 203.0.113.9 - -` + commonSuffix, "X-Forwarded-For"},
	"a list in JSON":        {`{"ip":"unknown, 203.0.113.9",` + timestamp + `}`, "X-Forwarded-For"},
	"CR alone":              {`203.0.113.9 - -` + commonSuffix + "\r203.0.113.9 - -" + commonSuffix, "LF or CRLF"},
	"truncated in a string": {`{` + timestamp + `,"ip":"203.0.113.9`, "truncated"},
	"truncated in a number": {`{"request":{"client_ip":"203.0.113.9"},"ts":177305760`, "truncated"},
	"indented JSON":         {`{`, "several lines"},
	"a JSON array":          {`[{"ip":"203.0.113.9",` + timestamp + `}]`, "a JSON array"},
	"unknown client":        {`{"who":"203.0.113.9",` + timestamp + `}`, "-client-field"},
	"unknown time":          {`{"ip":"203.0.113.9","when":1773057600}`, "-time-field"},
	"an ambiguous date":     {`{"ip":"203.0.113.9","time":"03/09/2026 12:00:00"}`, "the time is not in Common"},
	"a duration as time":    {`{"ip":"203.0.113.9","time":0.004}`, "the time is not in Common"},
	"Caddy's admin API":     {`{"level":"info",` + timestamp + `,"logger":"admin.api","msg":"received request","remote_ip":"127.0.0.1"}`, "not from the access log"},
	"Caddy's TLS log":       {`{"level":"debug",` + timestamp + `,"logger":"tls.handshake","remote_ip":"203.0.113.9"}`, "not from the access log"},
	"HAProxy's error line":  {`Mar  9 12:00:00 lb haproxy[7]: 203.0.113.9:1 [09/Mar/2026:12:00:00.000] www/1: SSL handshake failure`, "unknown log format"},
	"Envoy with no client":  {formatEnvoy(logEntry{"-", noon}), "the client is empty"},
	"only a prefix":         {`{"log":"\n","stream":"stdout"}`, "unknown log format"},
	"Caddy's error log":     {strings.Replace(formatCaddy(logEntry{"203.0.113.9", noon}), "log.access", "log.error", 1), "not from the access log"},
}

func TestFindsClientAndTime(t *testing.T) {
	p := newParser(config{ipv6Bits: 64})
	for name, c := range validLines {
		key, at, err := p.parse([]byte(c.line))
		require.NoError(t, err, name)
		assert.Equal(t, c.client, key.format(64), name)
		assert.Equal(t, noon.UnixNano(), at, name)
	}
}

func TestUnreadableLineErrorNamesCause(t *testing.T) {
	p := newParser(config{})
	for name, c := range invalidLines {
		_, _, err := p.parse([]byte(c.line))
		assert.ErrorContains(t, err, c.cause, name)
	}
}

func TestReadsTimesExactly(t *testing.T) {
	var p timeParser
	for text, afterNoon := range map[string]time.Duration{
		"09/Mar/2026:07:00:00 -0500":     0,
		"09/Mar/2026:17:30:00.25 +0530":  250 * time.Millisecond,
		"2026-03-09T13:00:00+01:00":      0,
		"2026-03-09T12:00:00.123456789Z": 123456789,
		"2026-03-09T13:00:00.123+0100":   123 * time.Millisecond,
		"2026-03-09T12:00:01":            time.Second,
		"2026-03-09 13:00:00+01:00":      0,
		"2026-03-09 13:00:00 +0100":      0,
		"2026-03-09 12:00:00,5":          500 * time.Millisecond,
		"2026/03/09 12:00:00.000000001":  1,
		"1773057600":                     0,
		"1773057600.1":                   100 * time.Millisecond,
		"1773057600.1234567891":          123456789,
		"1773057600123.4567":             123456700,
		"1773057600123456":               123456000,
		"1773057600123456789":            123456789,
		"1.7730576005e+09":               500 * time.Millisecond,
		"973057600":                      -800_000_000 * time.Second,
	} {
		at, err := p.parse([]byte(text))
		require.NoError(t, err, text)
		assert.Equal(t, afterNoon, time.Unix(0, at).Sub(noon), text)
	}
	for _, text := range []string{"", "9999999999999999999", "20260309120000", "-773057600", "1773057600.1.2", "1.0e999"} {
		_, err := p.parse([]byte(text))
		assert.Error(t, err, text)
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range validLines {
		f.Add([]byte(c.line))
	}
	for _, c := range invalidLines {
		f.Add([]byte(c.line))
	}
	used := newParser(config{ipv6Bits: 64})
	f.Fuzz(func(t *testing.T, line []byte) {
		if len(line) == 0 {
			return
		}
		used.w3c = w3cHeader{}
		visitFields(line, w3cHeader{}, func(string, []byte) {})
		visitFields(line, w3cHeader{columns: []string{"c-ip"}}, func(string, []byte) {})
		key, at, err := newParser(config{ipv6Bits: 64}).parse(line)
		usedKey, usedAt, usedErr := used.parse(line)
		require.Equal(t, []any{key, at, err}, []any{usedKey, usedAt, usedErr}, "earlier lines changed the answer")
		if err == nil {
			require.WithinRange(t, time.Unix(0, at), minTime, maxTime)
			requireNoControls(t, key.format(64))
		}
	})
}

// Whatever surrounds a field, the scanner reads what encoding/json wrote.
func FuzzJSONAgreesWithEncodingJSON(f *testing.F) {
	f.Add(`alice`, `who`, []byte(`{"a":{"who":"decoy"},"b":[1,"]",{"when":2}]}`))
	f.Add("\"\\é\x1b", `\`, []byte(`"\\\":"`))
	f.Fuzz(func(t *testing.T, client, key string, other []byte) {
		client = "user " + strings.ToValidUTF8(client, "")
		noise := map[string]json.RawMessage{key: other}
		line, err := json.MarshalIndent(map[string]any{"a": noise, "m": map[string]any{"a": noise, "who": []string{client, "second"}}, "n": noise, "when": 7}, "", "\t")
		if err != nil {
			t.Skip()
		}
		actualClient, actualTime, err := newJSONScanner("m.who", "when").scan(bytes.ReplaceAll(line, []byte("\n"), nil))
		require.NoError(t, err)
		require.Equal(t, client, string(actualClient))
		require.Equal(t, "7", string(actualTime))
	})
}
