package httplimit_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

const proxyAddr = "10.0.0.1:5000"

var trustProxies = httplimit.WithTrustedProxies(netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fd00::/8"))

// getClientKey returns r's client, and checks that the middleware charges the same one.
func getClientKey(t *testing.T, r *http.Request, opts ...httplimit.Option) string {
	t.Helper()
	addr := httplimit.ClientAddr(opts...)(r)
	var results []httplimit.Result
	httplimit.Middleware(failingStore{}, append(opts, recordResults(&results))...)(okHandler).ServeHTTP(httptest.NewRecorder(), r)
	assert.Equal(t, addr.String(), results[0].Key)
	return addr.String()
}

func TestPeerAddressForms(t *testing.T) {
	for remoteAddr, expected := range map[string]string{
		"203.0.113.9:1":             "203.0.113.9",
		"203.0.113.9":               "203.0.113.9",
		"[::ffff:203.0.113.9]:1":    "203.0.113.9",
		"[::ffff:203.0.113.10]:1":   "203.0.113.10",
		"[64:ff9b::cb00:7109]:1":    "203.0.113.9",
		"[2001:db8:0:1::1]:1":       "2001:db8:0:1::",
		"[2001:db8:0:1:ffff::2]:2":  "2001:db8:0:1::",
		"[2001:db8:0:2::1]:1":       "2001:db8:0:2::",
		"2001:DB8:0000:2::1":        "2001:db8:0:2::",
		"[fe80::1%eth0]:1":          "fe80::",
		"":                          "0.0.0.0",
		"@":                         "0.0.0.0",
		"example.com:80":            "0.0.0.0",
		"203.0.113.09:1":            "0.0.0.0",
		"203.0.113.9%eth0":          "0.0.0.0",
		"203.0.113.256:1":           "0.0.0.0",
		"203.0.113.9999:1":          "0.0.0.0",
		"203.0..9:1":                "0.0.0.0",
		"[2001:db8:0:0:1:2:3:4]:1":  "2001:db8::",
		"[2001:0db8:a:b::1]:1":      "2001:db8:a:b::",
		"[2001:0:0:1:0:0:0:1]:1":    "2001:0:0:1::",
		"[2001:db8::1":              "0.0.0.0",
		"[2001:db8::1]and-the-rest": "0.0.0.0",
	} {
		assert.Equal(t, expected, getClientKey(t, newRequest(remoteAddr)), remoteAddr)
	}
	assert.Equal(t, "2001:db8:0:100::", getClientKey(t, newRequest("[2001:db8:0:1ff::1]:1"), httplimit.WithIPv6Prefix(56)))
}

func TestHeadersFromAnUntrustedPeerAreIgnored(t *testing.T) {
	forged := []string{"X-Forwarded-For: 203.0.113.9", "Forwarded: for=203.0.113.9", "X-Real-IP: 203.0.113.9"}
	assert.Equal(t, "10.0.0.1", getClientKey(t, newRequest(proxyAddr, forged...)))
	assert.Equal(t, "198.51.100.7", getClientKey(t, newRequest(peerAddr, forged...), trustProxies))
	assert.Equal(t, "198.51.100.7", getClientKey(t, newRequest(peerAddr, forged...), trustProxies, httplimit.WithProxyHeader("X-Real-IP")))
	assert.Equal(t, "10.0.0.1", getClientKey(t, newRequest("[64:ff9b::10.0.0.1]:1", forged...), trustProxies), "NAT64 is no proof of being the proxy")
}

func TestProxyIsTrustedInEveryAddressFormat(t *testing.T) {
	const header = "X-Forwarded-For: 203.0.113.9"
	for _, remoteAddr := range []string{"[::ffff:10.0.0.1]:1", "[fd00::1%eth0]:1"} {
		assert.Equal(t, "203.0.113.9", getClientKey(t, newRequest(remoteAddr, header), trustProxies), remoteAddr)
	}
	mapped := httplimit.WithTrustedProxies(netip.MustParsePrefix("::ffff:10.0.0.0/104"))
	assert.Equal(t, "203.0.113.9", getClientKey(t, newRequest(proxyAddr, header), mapped))
}

func TestUnixSocketPeerIsLoopback(t *testing.T) {
	r := newRequest("@", "X-Forwarded-For: 203.0.113.9")
	loopback := httplimit.WithTrustedProxies(netip.MustParsePrefix("127.0.0.0/8"))
	assert.Equal(t, "0.0.0.0", getClientKey(t, r, loopback))

	r = r.WithContext(context.WithValue(t.Context(), http.LocalAddrContextKey, &net.UnixAddr{Net: "unix", Name: "api.sock"}))
	assert.Equal(t, "127.0.0.1", getClientKey(t, r))
	assert.Equal(t, "203.0.113.9", getClientKey(t, r, loopback))
}

// proxyCase holds the lines of a proxy header, separated by newlines.
type proxyCase struct{ lines, expected string }

func checkProxyHeader(t *testing.T, name string, cases []proxyCase) {
	t.Helper()
	for _, c := range cases {
		r := newRequest(proxyAddr, "X-Forwarded-For: 192.0.2.1", "Forwarded: for=192.0.2.2", "X-Real-IP: 192.0.2.3")
		r.Header[http.CanonicalHeaderKey(name)] = strings.Split(c.lines, "\n")
		assert.Equal(t, c.expected, getClientKey(t, r, trustProxies, httplimit.WithProxyHeader(name)), "%.80q", c.lines)
	}
}

func TestXForwardedForIsReadFromTheRight(t *testing.T) {
	checkProxyHeader(t, "X-Forwarded-For", []proxyCase{
		{"203.0.113.9", "203.0.113.9"},
		{"1.2.3.4, 203.0.113.9", "203.0.113.9"},
		{"1.2.3.4\n203.0.113.9", "203.0.113.9"},
		{`junk", 203.0.113.9`, "203.0.113.9"},
		{"10.0.0.9,\t203.0.113.9 , 10.0.0.3\n[fd00::1]:80,10.0.0.2", "203.0.113.9"},
		{"203.0.113.9:50001", "203.0.113.9"},
		{"203.0.113.9:50002", "203.0.113.9"},
		{"::ffff:203.0.113.9", "203.0.113.9"},
		{"2001:db8::1%eth0", "2001:db8::"},
		{"[2001:db8::2]", "2001:db8::"},
		{"[2001:db8::3%25eth0]:443", "2001:db8::"},
		{"10.0.0.3, 10.0.0.2", "10.0.0.3"},
		{"", "10.0.0.1"},
		{"1.2.3.4, junk", "10.0.0.1"},
		{"1.2.3.4,", "1.2.3.4"},
		{"1.2.3.4, 203.0.113.9, ,,10.0.0.2,\n", "203.0.113.9"},
		{"1.2.3.4" + strings.Repeat(",", 100), "10.0.0.1"},
		{"2001:db8:0:0:0:0:0:1:443", "2001:db8::"},
		{"2001:db8:1:2::1:50001", "2001:db8:1:2::"},
		{"::ffff:203.0.113.9:443", "203.0.113.9"},
		{"2001:db8:0:0:0:0:0:1:https", "10.0.0.1"},
		{"[2001:db8:0:0:0:0:0:1:443]", "10.0.0.1"},
		{"[1.2.3.4]:443", "10.0.0.1"},
		{"1.2.3.4:", "10.0.0.1"},
		{"1.2.3.4:5x", "10.0.0.1"},
		{"2001:db8:1:2:junk", "10.0.0.1"},
		{"2001:db8:1:2:3:4:5:6", "2001:db8:1:2::"},
		{"1.2.3.4, unknown, 10.0.0.2", "10.0.0.2"},
	})
	assert.Equal(t, "10.0.0.1", getClientKey(t, newRequest(proxyAddr, "X-Real-IP: 1.2.3.4", "Forwarded: for=1.2.3.4"), trustProxies))
}

func TestForwardedIsReadFromTheRight(t *testing.T) {
	checkProxyHeader(t, "forwarded", []proxyCase{
		{"for=203.0.113.9", "203.0.113.9"},
		{"for=1.2.3.4, by=10.0.0.1;FOR=203.0.113.9; proto=https", "203.0.113.9"},
		{"for=1.2.3.4\nfor=203.0.113.9, for=10.0.0.2", "203.0.113.9"},
		{`for="[2001:db8::1]:4711"`, "2001:db8::"},
		{`for="203.0.113.9:_hidden"`, "203.0.113.9"},
		{`for="unclosed, for=203.0.113.9`, "203.0.113.9"},
		{`for=203.0.113.9;host="a,for=1.2.3.4;b="`, "203.0.113.9"},
		{`for=203.0.113.9;host="\",for=1.2.3.4;b=\"\\"`, "203.0.113.9"},
		{"for=203.0.113.9;for=1.2.3.4", "10.0.0.1"},
		{"for=192.0.2.1,", "192.0.2.1"},
		{"for=1.2.3.4, for=203.0.113.9, ,for=10.0.0.2\n", "203.0.113.9"},
		{`for="2001:db8:0:0:0:0:0:1:443"`, "2001:db8::"},
		{"for=1.2.3.4, for=unknown", "10.0.0.1"},
		{"for=1.2.3.4, for=_hidden, for=10.0.0.2", "10.0.0.2"},
		{"for=1.2.3.4, proto=https", "10.0.0.1"},
		{`a";for=1.2.3.4`, "10.0.0.1"},
		{"1.2.3.4", "10.0.0.1"},
	})
}

func TestNamedHeaderIsTheOnlyOneRead(t *testing.T) {
	checkProxyHeader(t, "X-Real-IP", []proxyCase{
		{"203.0.113.9", "203.0.113.9"},
		{"1.2.3.4\n203.0.113.9", "203.0.113.9"},
		{"", "10.0.0.1"},
	})
}

// Each address below would be found by a scan that went on past its bound.
func TestScanOfHugeHeadersIsBounded(t *testing.T) {
	repeatToMegabyte := func(s string) string { return strings.Repeat(s, 1<<20/len(s)) }
	for name, label := range map[string]string{"X-Forwarded-For": "", "Forwarded": "for="} {
		checkProxyHeader(t, name, []proxyCase{
			{repeatToMegabyte("x") + ", " + label + "203.0.113.9", "203.0.113.9"},
			{label + "1.2.3.4" + repeatToMegabyte(" "), "10.0.0.1"},
			{repeatToMegabyte(" ") + label + "1.2.3.4", "10.0.0.1"},
			{label + "1.2.3.4" + repeatToMegabyte(","+label+"10.0.0.2"), "10.0.0.2"},
			{label + "1.2.3.4" + repeatToMegabyte("\n"+label+"10.0.0.2"), "10.0.0.2"},
		})
	}
}

func TestForgedHeaderThroughARealProxyGetsNoNewBucket(t *testing.T) {
	backend := httptest.NewServer(httplimit.Middleware(newStore("1/h"),
		httplimit.WithTrustedProxies(netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")))(okHandler))
	defer backend.Close()
	front := httputil.NewSingleHostReverseProxy(tokenbucket.Must(url.Parse(backend.URL)))

	assert.Equal(t, http.StatusOK, serveRequest(front, peerAddr).Code)
	for _, forged := range []string{"1.2.3.4", "127.0.0.1", "junk", strings.Repeat("1.2.3.4,", 10_000)} {
		assert.Equal(t, http.StatusTooManyRequests, serveRequest(front, peerAddr, "X-Forwarded-For: "+forged).Code)
	}
	assert.Equal(t, http.StatusOK, serveRequest(front, "198.51.100.8:1").Code)
}

// Whatever a client sends, the entry that its proxy appends decides.
func FuzzProxyHeaders(f *testing.F) {
	for _, seed := range []string{"", "1.2.3.4", `for="[::1]:1";by=_a`, `"`, `\"`, `",for=1.2.3.4;a="`, "10.0.0.2,,", "[fe80::1%a]:_b"} {
		f.Add(seed, seed)
	}
	f.Fuzz(func(t *testing.T, forged, host string) {
		host = strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(host[:min(len(host), 200)])
		for name, appended := range map[string]string{
			"X-Forwarded-For": "203.0.113.9",
			"Forwarded":       fmt.Sprintf(`a="%s";for=203.0.113.9`, host),
			"forwarded":       fmt.Sprintf(`for=203.0.113.9;host="%s"`, host),
		} {
			name = http.CanonicalHeaderKey(name)
			findAddr := httplimit.ClientAddr(trustProxies, httplimit.WithProxyHeader(name))
			for _, lines := range [][]string{{forged + ", " + appended}, {forged, appended}} {
				require.Equal(t, "203.0.113.9", findAddr(&http.Request{RemoteAddr: proxyAddr, Header: http.Header{name: lines}}).String())
			}
			require.True(t, findAddr(&http.Request{RemoteAddr: proxyAddr, Header: http.Header{name: {forged}}}).IsValid())
		}
	})
}

// Every address that netip reads is read alike, from the peer or from a proxy,
// and no other IPv4 address is.
func TestIPv4IsReadAsNetipReadsIt(t *testing.T) {
	octets := []string{"", "0", "7", "00", "09", "10", "99", "012", "100", "255", "256", "999", "1000", "a", "1:", "/", "\xfa", "\xff1"}
	getClientAddr, r := httplimit.ClientAddr(), newRequest("")
	for i := range len(octets) * len(octets) * len(octets) * len(octets) {
		parts := make([]string, 4)
		for j := range parts {
			parts[j], i = octets[i%len(octets)], i/len(octets)
		}
		host := strings.Join(parts, ".")
		expected, err := netip.ParseAddr(host)
		if err != nil {
			expected = netip.IPv4Unspecified()
		}
		for _, r.RemoteAddr = range []string{host, host + ":80"} {
			if actual := getClientAddr(r); actual != expected && parts[3] != "1:" { // that one ends in a port
				require.Equal(t, expected, actual, r.RemoteAddr)
			}
		}
	}
}

func FuzzAddress(f *testing.F) {
	for _, seed := range []string{
		"1.2.3.4:5", "255.10.0.199", "01.2.3.4", "[::ffff:1.2.3.4]:5", "fe80::1%a:b", "[fe80::1%a]:1", "1::",
		"[2001:db8:a:b:1:2:3:4]:5", "[0:0:0:1::]:5", "1:0:2:0:3::",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		addr, err := netip.ParseAddr(text)
		if withPort, portErr := netip.ParseAddrPort(text); portErr == nil && strings.Count(text, "]") < 2 {
			addr, err = withPort.Addr(), nil
		}
		if err != nil {
			actual := httplimit.ClientAddr()(newRequest(text))
			require.True(t, actual.IsUnspecified() || strings.Contains(text, ":"), actual)
			return
		}
		expected := httplimit.GroupAddr(addr, httplimit.DefaultIPv6Bits).String()
		require.Equal(t, expected, getClientKey(t, newRequest(text)))
		if !strings.Contains(text, ",") && len(text) < 500 {
			require.Equal(t, expected, getClientKey(t, newRequest(proxyAddr, "X-Forwarded-For: "+text), trustProxies))
		}
	})
}

func TestGroupAddr(t *testing.T) {
	for _, c := range []struct {
		addr     string
		bits     int
		expected string
	}{
		{"203.0.113.9", 8, "203.0.113.9"},
		{"::ffff:203.0.113.9", 64, "203.0.113.9"},
		{"::ffff:203.0.113.9%eth0", 64, "203.0.113.9"},
		{"64:ff9b::203.0.113.9", 64, "203.0.113.9"},
		{"64:ff9b::203.0.113.9%eth0", 64, "203.0.113.9"},
		{"2001:db8:1:2ff:3:4:5:6", 64, "2001:db8:1:2ff::"},
		{"2001:db8:1:2ff:3:4:5:6", 56, "2001:db8:1:200::"},
		{"fe80::1%eth0", 128, "fe80::1"},
		{"2001:db8::1", 200, "2001:db8::1"},
		{"2001:db8::1", -1, "::"},
	} {
		actual := httplimit.GroupAddr(netip.MustParseAddr(c.addr), c.bits)
		assert.Equal(t, netip.MustParseAddr(c.expected), actual, "%s by /%d", c.addr, c.bits)
	}
	assert.Zero(t, httplimit.GroupAddr(netip.Addr{}, 64))
}

// captureLog collects the output of the default slog logger until the test ends.
func captureLog(t *testing.T) *strings.Builder {
	output, previous := new(strings.Builder), log.Writer()
	log.SetOutput(output)
	t.Cleanup(func() { log.SetOutput(previous) })
	return output
}

func TestUntrustedPrivateProxyLogsOneWarning(t *testing.T) {
	const header = "X-Forwarded-For: 203.0.113.9"
	for _, c := range []struct {
		remoteAddr, header string
		opts               []httplimit.Option
		warningCount       int
	}{
		{proxyAddr, header, nil, 1},
		{proxyAddr, "Forwarded: for=203.0.113.9", nil, 1},
		{"127.0.0.1:1", "X-Real-IP: 203.0.113.9", nil, 1},
		{"172.16.0.1:1", header, nil, 1},
		{"192.168.0.1:1", header, nil, 1},
		{"192.0.2.1:1", header, nil, 0},
		{"[::1]:1", header, nil, 1},
		{"[fd00:1:2:3::4]:1", header, nil, 1},
		{proxyAddr, "Accept: */*", nil, 0},
		{peerAddr, header, nil, 0},
		{proxyAddr, header, []httplimit.Option{httplimit.WithTrustedProxies()}, 0},
	} {
		output, limit := captureLog(t), httplimit.Middleware(newStore("1/h"), c.opts...)
		serveRequest(limit(okHandler), c.remoteAddr, c.header)
		assert.Equal(t, http.StatusTooManyRequests, serveRequest(limit(okHandler), c.remoteAddr, c.header+"9").Code, c)
		assert.Equal(t, c.warningCount, strings.Count(output.String(), "WithTrustedProxies"), c)
		assert.NotContains(t, output.String(), "203.0.113.9")
	}
}

func TestEveryOctetValueMatchesNetipAtEveryIndex(t *testing.T) {
	findAddr := httplimit.ClientAddr()
	for value := range 1100 {
		for _, form := range []string{"%d.1.1.1", "1.%d.1.1", "1.1.%d.1:80", "1.1.1.%d", "1.1.1.%d:80", "1.1.1.%02d", "%03d.1.1.1"} {
			text := fmt.Sprintf(form, value)
			expected, err := netip.ParseAddr(strings.TrimSuffix(text, ":80"))
			if err != nil {
				expected = netip.IPv4Unspecified()
			}
			require.Equal(t, expected, findAddr(&http.Request{RemoteAddr: text}), text)
		}
	}
}
