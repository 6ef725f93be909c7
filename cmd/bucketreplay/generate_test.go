package main

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var noon = time.Date(2026, 3, 9, 12, 0, 0, 0, time.UTC)

type logEntry struct {
	client string
	at     time.Time
}

const userAgent = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/130.0.0.0 Safari/537.36"

func formatCommon(v logEntry) string {
	return fmt.Sprintf(`%s - - [%s] "GET /products/42?ref=home HTTP/1.1" 200 5120`, v.client, v.at.Format("02/Jan/2006:15:04:05 -0700"))
}

func formatCombined(v logEntry) string {
	return formatCommon(v) + ` "https://example.com/" "` + userAgent + `"`
}

func formatUnixSeconds(t time.Time) string { return fmt.Sprintf("%d.%09d", t.Unix(), t.Nanosecond()) }

func formatCaddy(v logEntry) string {
	return `{"level":"info","ts":` + formatUnixSeconds(v.at) + `,"logger":"http.log.access.log0","msg":"handled request",` +
		`"request":{"remote_ip":"10.0.0.1","remote_port":"41342","client_ip":"` + v.client + `","proto":"HTTP/2.0","method":"GET",` +
		`"host":"example.com","uri":"/products/42?ref=home","headers":{"User-Agent":["` + userAgent + `"],"Accept":["*/*"],` +
		`"Accept-Encoding":["gzip, deflate, br"]},"tls":{"resumed":false,"version":772,"cipher_suite":4865,"proto":"h2",` +
		`"server_name":"example.com"}},"bytes_read":0,"user_id":"","duration":0.000929675,"size":5120,"status":200,` +
		`"resp_headers":{"Server":["Caddy"],"Content-Encoding":["gzip"],"Content-Type":["text/html; charset=utf-8"]}}`
}

var formats = []struct {
	name string
	line func(logEntry) string
}{
	{"common", formatCommon},
	{"combined", formatCombined},
	{"vhost_combined", func(v logEntry) string { return "example.com:443 " + formatCombined(v) }},
	{"caddy", formatCaddy},
	{"caddy_2.6", func(v logEntry) string {
		return strings.Replace(formatCaddy(v), `10.0.0.1","remote_port":"41342","client_ip":"`, "", 1)
	}},
	{"nginx_json", func(v logEntry) string {
		return `{"time_iso8601":"` + v.at.Format(time.RFC3339) + `","remote_addr":"` + v.client + `","remote_user":"",` +
			`"request":"GET /products/42?ref=home HTTP/1.1","status":200,"body_bytes_sent":5120,"request_time":0.004,` +
			`"http_referer":"https://example.com/","http_user_agent":"` + userAgent + `"}`
	}},
}

func formatAddress(n int) string {
	return netip.AddrFrom4([4]byte{byte(10 + n>>24), byte(n >> 16), byte(n >> 8), byte(n)}).String()
}

// generatePageLoads returns n requests in overlapping bursts, so not in time order.
// Clients are IPv4, IPv6 and host names, with a Zipf distribution.
func generatePageLoads(seed uint64, n, clients int, precision time.Duration) []logEntry {
	random := rand.New(rand.NewPCG(seed, 0))
	popularity := rand.NewZipf(random, 1.1, 8, uint64(clients-1))
	var entries []logEntry
	for start := noon; len(entries) < n; start = start.Add(time.Duration(random.Int64N(int64(time.Second)))) {
		id := int(popularity.Uint64())
		client := formatAddress(id)
		switch id % 10 {
		case 3:
			client = fmt.Sprintf("2001:db8:%x:%x::1", id>>16+1, id&0xffff)
		case 7:
			client = fmt.Sprintf("host-%d.example.net", id)
		}
		at := start
		for range 1 + int(random.ExpFloat64()*12) {
			at = at.Add(time.Duration(random.Int64N(int64(100 * time.Millisecond))))
			entries = append(entries, logEntry{client, at.Truncate(precision)})
		}
	}
	return entries[:n]
}

// generateBurst returns n requests from client, all at noon plus after.
func generateBurst(client string, after time.Duration, n int) []logEntry {
	entries := make([]logEntry, n)
	for i := range entries {
		entries[i] = logEntry{client, noon.Add(after)}
	}
	return entries
}

func formatLog(line func(logEntry) string, entries []logEntry) string {
	var log strings.Builder
	for _, v := range entries {
		log.WriteString(line(v) + "\n")
	}
	return log.String()
}

func compressGzip(tb testing.TB, text string) string {
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	_, err := w.Write([]byte(text))
	require.NoError(tb, err)
	require.NoError(tb, w.Close())
	return compressed.String()
}

func writeTempFile(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func runCommand(stdin string, args ...string) (stdout, stderr string, exitCode int) {
	var out, errOut strings.Builder
	exitCode = run(args, strings.NewReader(stdin), &out, &errOut)
	return out.String(), errOut.String(), exitCode
}

// runJSONReport runs the command with -json and decodes its output.
func runJSONReport(t *testing.T, stdin string, args ...string) report {
	t.Helper()
	stdout, stderr, exitCode := runCommand(stdin, append(args, "-json")...)
	require.Empty(t, stderr)
	require.Zero(t, exitCode)
	var rep report
	require.NoError(t, json.Unmarshal([]byte(stdout), &rep))
	return rep
}
