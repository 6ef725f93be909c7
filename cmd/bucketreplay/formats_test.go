package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const isoMillis = "2006-01-02T15:04:05.000Z"

// sampleEntries has three clients. Under limitFlag only the first is denied, three times.
var sampleEntries = slices.Concat(
	generateBurst("203.0.113.9", 0, 8), generateBurst("198.51.100.1", 4*time.Second, 2), generateBurst("2001:db8::1", 9*time.Second, 3))

// newLineFormat returns a formatter that substitutes CLIENT and TIME in template.
func newLineFormat(timeLayout, template string) func(logEntry) string {
	return func(entry logEntry) string {
		return strings.NewReplacer("CLIENT", entry.client, "TIME", entry.at.Format(timeLayout)).Replace(template)
	}
}

var (
	formatALB   = newLineFormat(isoMillis, `h2 TIME app/shop/7f3a CLIENT:51234 10.1.0.4:8080 0.000 0.012 0.000 200 200 310 5120 "GET https://shop.test:443/ HTTP/2.0" "agent - - [x]" - -`)
	formatEnvoy = newLineFormat(isoMillis, `[TIME] "GET /a HTTP/2" 503 UF,URX 0 91 3 - "CLIENT" "agent" "id" "shop.test" "10.1.0.4:8080"`)
)

// A logFormat is a log's header lines, and the formatter of its other lines.
type logFormat struct {
	header     string
	formatLine func(logEntry) string
}

var logFormats = map[string]logFormat{
	"Combined":     {"", formatCombined},
	"Caddy":        {"", formatCaddy},
	"ALB":          {"", formatALB},
	"NLB":          {"", newLineFormat("2006-01-02T15:04:05", `tls 2.0 TIME net/shop/7f3a 91bc CLIENT:51234 10.1.0.4:443 7 3 310 5120 - -`)},
	"Classic ELB":  {"", newLineFormat(isoMillis, `TIME shop-lb CLIENT:51234 - -1 -1 -1 503 0 0 0 "GET http://shop.test:80/ HTTP/1.1" "agent" - -`)},
	"HAProxy HTTP": {"", newLineFormat("02/Jan/2006:15:04:05.000", `CLIENT:1234 [TIME] www~ shop/<NOSRV> 0/-1/-1/-1/0 403 192 - - PR-- 3/3/0/0/0 0/0 {shop.test} "GET /[1] HTTP/1.1"`)},
	"HAProxy TCP":  {"", newLineFormat("02/Jan/2006:15:04:05.000", `CLIENT:51234 [TIME] db db/primary 1/0/250 4096 -- 3/3/2/2/0 0/0`)},
	"Envoy":        {"", formatEnvoy},
	"Envoy JSON":   {"", newLineFormat(isoMillis, `{"start_time":"TIME","x_forwarded_for":null,"downstream_remote_address":"CLIENT"}`)},
	"Istio":        {"", newLineFormat(isoMillis, `[TIME] "GET /a HTTP/1.1" 200 - via_upstream - "-" 0 91 3 2 "CLIENT" "agent" "id" "shop" "10.1.0.4:80" inbound|80|| 127.0.0.6:4001 10.1.0.4:80 10.1.0.9:5001 - default`)},
	"Istio TCP":    {"", newLineFormat(isoMillis, `[TIME] "- - -" 0 - - - "-" 70 91 3 - "-" "-" "-" "-" "10.1.0.4:80" inbound|80|| 127.0.0.6:4001 10.1.0.4:80 CLIENT:5001 - -`)},
	"IIS": {
		"#Software: IIS\n#Fields: date time s-ip cs-uri-stem cs-username c-ip cs(User-Agent)\n",
		newLineFormat(time.DateTime, `TIME 10.1.0.4 /[a - CLIENT agent,`),
	},
	"CloudFront": {
		"#Version: 1.0\n#Fields: date time x-edge-location c-ip cs(User-Agent) sc-status\n",
		newLineFormat("2006-01-02\t15:04:05", "TIME\tAMS1\tCLIENT\tan agent\t200"),
	},
	"W3C with quotes and no date": {
		"#Date: 09-Mar-2026 11:00:00\n#Fields: time cs(User-Agent) c-ip cs(Referer)\n",
		newLineFormat(time.TimeOnly, `TIME "an agent" CLIENT "a b"`),
	},
}

func addPrefix(prefix string) func(string) string {
	return func(line string) string { return prefix + line }
}

var logTransports = map[string]func(line string) string{
	"none":                     addPrefix(""),
	"RFC 3164":                 addPrefix("Jan  2 03:04:05 web-1 app[71]: "),
	"RFC 3164 with no host":    addPrefix("<134>Jan 12 03:04:05 app: "),
	"rsyslog":                  addPrefix("2026-01-02T03:04:05.678+01:00 10.1.0.4 docker/web[71]: "),
	"RFC 5424":                 addPrefix("<134>1 2026-01-02T03:04:05Z web-1 app - - - "),
	"RFC 5424 structured data": addPrefix(`210 <134>1 2026-01-02T03:04:05Z 10.1.0.4 app 71 - [a@1 x="\] \""][b@1] ` + byteOrderMark),
	"docker logs -t":           addPrefix("2026-01-02T03:04:05.123456789Z "),
	"docker compose logs -t":   addPrefix("web-1   | 2026-01-02T03:04:05.123456789Z "),
	"docker-compose in color":  addPrefix("\x1b[36mweb_1  |\x1b[0m "),
	"CRI":                      addPrefix("2026-01-02T03:04:05.123456789Z stdout F "),
	"kubectl logs --prefix":    addPrefix("[pod/web-1/app] "),
	"Docker json-file": func(line string) string {
		quoted, _ := json.Marshal(line + "\n")
		return `{"log":` + string(quoted) + `,"stream":"stdout","time":"2026-01-02T03:04:05Z"}`
	},
}

func TestEveryFormatGivesTheSameReportAfterEveryPrefix(t *testing.T) {
	expected := runJSONReport(t, formatLog(formatCombined, sampleEntries), limitFlag)
	require.Equal(t, 3, expected.Clients)
	require.Equal(t, []clientCounts{{Client: "203.0.113.9", Requests: 8, Denied: 3}}, expected.Limits[0].MostDenied)
	for formatName, format := range logFormats {
		for transportName, wrapLine := range logTransports {
			t.Run(formatName+"/"+transportName, func(t *testing.T) {
				var log strings.Builder
				for line := range strings.Lines(format.header + formatLog(format.formatLine, sampleEntries)) {
					log.WriteString(wrapLine(strings.TrimSuffix(line, "\n")) + "\n")
				}
				assert.Equal(t, expected, runJSONReport(t, log.String(), limitFlag))
			})
		}
	}
}

func TestSyslogTimeIsInTheLastYearThatHadTheDate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // the time is 2000-01-01
		const line = " lb haproxy[7]: Connect from 203.0.113.9:1 to 10.1.0.4:80 (www/HTTP)\n"
		rep := runJSONReport(t, "Feb 29 23:59:59"+line+"Jan  1 00:00:01"+line, limitFlag)
		assert.Equal(t, "1996-02-29 23:59:59", rep.First.Format(time.DateTime))
		assert.Equal(t, "2000-01-01 00:00:01", rep.Last.Format(time.DateTime))
	})
}

func TestW3CFieldsApplyUntilTheNextDirective(t *testing.T) {
	entries := generatePageLoads(5, 6*batchLines, 50, time.Second)
	entries = slices.DeleteFunc(entries, func(entry logEntry) bool { return strings.HasPrefix(entry.client, "host") })
	third := len(entries) / 3
	log := "#Fields: date time c-ip s-ip\n" + formatLog(newLineFormat(time.DateTime, "TIME CLIENT 10.1.0.4"), entries[:third]) +
		"#Fields: date time s-ip c-ip\n" + formatLog(newLineFormat(time.DateTime, "TIME 10.1.0.4 CLIENT"), entries[third:2*third]) +
		formatLog(formatCombined, entries[2*third:])
	assert.Equal(t, runJSONReport(t, formatLog(formatCombined, entries), limitFlag), runJSONReport(t, log, limitFlag))
}

func TestFlagsDescribeOtherFormats(t *testing.T) {
	expected := runJSONReport(t, formatLog(formatCombined, sampleEntries), limitFlag)
	for template, flags := range map[string][]string{
		"200;TIME;CLIENT":                            {`-pattern=;(?P<time>[^;]+);(?P<client>.+)`},
		"TIME - CLIENT":                              {`-pattern=^(?P<time>\S+) (?P<client>\S+) (?P<client>\S+)`},
		`"GET /a b" at=TIME [CLIENT]`:                {"-client-field=3", "-time-field=2"},
		`192.0.2.7, CLIENT - - [TIME] "GET /" 200 5`: {"-client-field=1"},
	} {
		actual := runJSONReport(t, formatLog(newLineFormat(isoMillis, template), sampleEntries), append(flags, limitFlag)...)
		assert.Equal(t, expected, actual, template)
	}
}

func TestFieldThatTheFormatLacksIsAnError(t *testing.T) {
	for name, format := range logFormats {
		for _, flagName := range []string{"-client-field", "-time-field"} {
			for _, value := range []string{"user_name", "0", "99"} {
				stdout, stderr, exitCode := runCommand(format.header+formatLog(format.formatLine, sampleEntries), flagName, value)
				assert.Equal(t, 1, exitCode, name)
				assert.Empty(t, stdout, name)
				assert.Contains(t, stderr, flagName, name)
			}
		}
	}
}

func TestReportNamesTheFieldThatHoldsTheClientBehindAProxy(t *testing.T) {
	expected := runJSONReport(t, formatLog(formatCombined, sampleEntries), limitFlag)
	for _, c := range []struct{ header, template, argument string }{
		{"", `10.0.0.1 - - [TIME] "GET / HTTP/1.1" 200 5 "-" "an \"agent\"" "CLIENT"`, "10"},
		{"", `web-1 | 192.0.2.200 - - [TIME] "GET /" 200 5 upstream=10.1.0.4:80 xff="192.0.2.7, CLIENT, 10.0.0.2"`, "9"},
		{"", `10.0.0.1:1234 [TIME] www shop/web 0/0/1/2/3 200 5 - - ---- 1/1/0/0/0 0/0 {CLIENT} "GET /"`, "13"},
		{"", `{"time":"TIME","remote_addr":"10.0.0.1","agent":"\x22","headers":{"X-Real-Ip":["CLIENT"]}}`, "headers.X-Real-Ip"},
		{"#Fields: sc-status time c-ip cs(X-Forwarded-For)\n", `200 TIME 10.0.0.1 CLIENT,+10.0.0.2`, "'cs(X-Forwarded-For)'"},
	} {
		log := c.header + formatLog(newLineFormat(isoMillis, c.template), sampleEntries)
		stdout, _, _ := runCommand(log, limitFlag)
		assert.Contains(t, stdout, "look like proxies", c.template)
		assert.Contains(t, stdout, "-client-field "+c.argument+"\n", c.template)
		assert.Equal(t, expected, runJSONReport(t, log, limitFlag, "-client-field", strings.Trim(c.argument, "'")), c.template)
	}
}

func TestProxyDetectionComparesAddressCounts(t *testing.T) {
	for name, c := range map[string]struct {
		client, other           string // formats of an address, given a number
		clientCount, otherCount int
		expected                string
	}{
		"more CDN edges than clients":     {"192.0.2.%d", "203.0.113.%d", 60, 20, "8"},
		"as many private proxies":         {"10.0.0.%d", "203.0.113.%d", 3, 3, "8"},
		"private proxy, private clients":  {"10.0.0.%d", "10.9.0.%d", 1, 5, "8"},
		"the same address twice":          {"203.0.113.%d", "203.0.113.%d", 40, 40, ""},
		"upstream servers":                {"203.0.113.%d", "10.1.0.%d", 2, 40, ""},
		"upstream servers with ports":     {"10.0.0.%d", "10.1.0.%d:80", 2, 40, ""},
		"the servers' own addresses":      {"203.0.113.%d", "192.0.2.%d", 40, 3, ""},
		"private clients of a public one": {"10.0.0.%d", "192.0.2.%d", 40, 1, ""},
	} {
		var log strings.Builder
		for i := range 120 {
			fmt.Fprintf(&log, c.client+" - -%s "+c.other+"\n", i%c.clientCount, commonSuffix, i%c.otherCount)
		}
		assert.Equal(t, c.expected, runJSONReport(t, log.String(), limitFlag).LikelyClientField, name)
	}
}
