package httplimit_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

// postThroughProxy returns the final header of a request to upstream, through a ReverseProxy behind limit.
func postThroughProxy(t *testing.T, limit func(http.Handler) http.Handler, upstream http.HandlerFunc, lines ...string) http.Header {
	t.Helper()
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "upstream.test"})
	proxy.Transport = httptest.NewTestServer(t, upstream).Client().Transport
	r := tokenbucket.Must(http.NewRequestWithContext(t.Context(), http.MethodPost, "http://proxy.test/", strings.NewReader("body")))
	r.Header = newRequest("", lines...).Header
	response, err := httptest.NewTestServer(t, limit(proxy)).Client().Do(r)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	require.Equal(t, http.StatusOK, response.StatusCode)
	return response.Header
}

func TestHeadersSurviveAnInformationalResponse(t *testing.T) {
	for expect, upstream := range map[string]http.HandlerFunc{
		"Accept: */*":          func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusEarlyHints) },
		"Expect: 100-continue": func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) },
	} {
		header := postThroughProxy(t, httplimit.Middleware(newStore("5/h"), httplimit.WithIETFHeaders()), upstream, expect)
		assert.Equal(t, []string{"5"}, header.Values("X-RateLimit-Limit"), expect)
		assert.Equal(t, []string{"4"}, header.Values("X-RateLimit-Remaining"), expect)
		assert.Len(t, header.Values("X-RateLimit-Reset"), 1, expect)
		assert.Equal(t, []string{`"default";q=5;w=3600`}, header.Values("RateLimit-Policy"), expect)
	}
}

func TestUpstreamHeadersAreMergedToTheTighterSet(t *testing.T) {
	const loose, own = "50/h", "0/h burst 5" // own has no reset
	for _, c := range []struct{ upstream, expected string }{
		{"X-RateLimit-Limit: 60\nX-RateLimit-Remaining: 2\nX-RateLimit-Reset: 30", "60 2 30"},
		{"X-RateLimit-Limit: 60\nX-RateLimit-Remaining: 59\nX-RateLimit-Reset: 30", "5 4 "},
		{"X-RateLimit-Remaining: 0.0", " 0.0 "},
		{"X-RateLimit-Remaining: many", "5 4 "},
		{"X-RateLimit-Limit: 60", "5 4 "},
	} {
		for _, limits := range [][]string{{own}, {own, loose}, {loose, own}} {
			for _, sendHints := range []bool{false, true} {
				stack := func(handler http.Handler) http.Handler {
					for _, limit := range limits {
						handler = httplimit.Middleware(newStore(limit))(handler)
					}
					return handler
				}
				header := postThroughProxy(t, stack, func(w http.ResponseWriter, _ *http.Request) {
					if sendHints {
						w.WriteHeader(http.StatusEarlyHints)
					}
					for line := range strings.SplitSeq(c.upstream, "\n") {
						name, value, _ := strings.Cut(line, ": ")
						w.Header().Set(name, value)
					}
				})
				var actual []string
				for _, suffix := range []string{"Limit", "Remaining", "Reset"} {
					actual = append(actual, strings.Join(header.Values("X-RateLimit-"+suffix), ","))
				}
				assert.Equal(t, c.expected, strings.Join(actual, " "), "%q behind %v, hints %v", c.upstream, limits, sendHints)
			}
		}
	}
}

func TestUpstreamIETFItemsAreKeptWithUniqueNames(t *testing.T) {
	for _, c := range []struct{ name, limit, expected string }{
		{"a,b;c", "2/h", `"api";q=5;w=3600, "a,b;c";q=2;w=3600`},
		{"API", "2/h", `"API";q=2;w=3600`},
		{"API", "9/h", `"api";q=5;w=3600`},
	} {
		header := postThroughProxy(t, httplimit.Middleware(newStore("5/h"), httplimit.WithName("api"), httplimit.WithIETFHeaders()),
			httplimit.Middleware(newStore(c.limit), httplimit.WithName(c.name), httplimit.WithIETFHeaders())(okHandler).ServeHTTP)
		assert.ElementsMatch(t, strings.Split(c.expected, ", "), strings.Split(strings.Join(header.Values("RateLimit-Policy"), ", "), ", "))
	}
}

func TestHandlerCanReplaceOrDeleteTheHeaders(t *testing.T) {
	w := serveRequest(httplimit.Middleware(newStore("5/h"))(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-RateLimit-Remaining", "99")
		w.Header().Del("X-RateLimit-Reset")
	})), peerAddr)
	assert.Equal(t, http.Header{"X-Ratelimit-Limit": {"5"}, "X-Ratelimit-Remaining": {"99"}}, w.Header())
}
