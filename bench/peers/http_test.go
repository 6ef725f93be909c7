package peers

import (
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"time"

	"github.com/go-chi/httprate"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

// admitHourly is a limit that fixed-window peers can express, and that no client exhausts.
var admitHourly = workload.Scenario{Name: "admit", Limit: tokenbucket.PerHour(1e6, 1e6)}

func formatIPv4Port(client int) string {
	return netip.AddrPortFrom(workload.MakeIPv4(client), 40000).String()
}

func formatIPv6Port(client int) string {
	return netip.AddrPortFrom(workload.MakeIPv6(client), 40000).String()
}

// An exchange is a reusable request and response writer.
type exchange struct {
	request *http.Request
	client  *string // the field of request that identifies the client
	header  http.Header
	status  int
}

func newExchange(source keySource) *exchange {
	e := &exchange{request: httptest.NewRequest(http.MethodGet, "/", nil), header: http.Header{}}
	e.request.RemoteAddr = "10.0.0.1:40000"
	e.request.Header = http.Header{"Accept": {"*/*"}, "Accept-Encoding": {"gzip"}, "User-Agent": {"bench"}}
	e.client = &e.request.RemoteAddr
	if name := map[keySource]string{fromProxyHeader: "X-Forwarded-For", fromAccountHeader: accountHeader}[source]; name != "" {
		e.request.Header.Set(name, "")
		e.client = &e.request.Header[name][0]
	}
	return e
}

func (e *exchange) Header() http.Header         { return e.header }
func (e *exchange) Write(p []byte) (int, error) { return len(p), nil }
func (e *exchange) WriteHeader(status int)      { e.status = status }

var noContent = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })

// newHandlerCall returns the Keyed that serves one request per key. Its time includes
// clearing the response's headers, and the innermost handler.
func newHandlerCall(name string, source keySource, newHandler func(*testing.B, tokenbucket.Limit) http.Handler) workload.Keyed[string] {
	return workload.Keyed[string]{Name: name, New: func(b *testing.B, limit tokenbucket.Limit) workload.KeyLoop[string] {
		handler := newHandler(b, limit)
		return func(clients []string) int {
			e := newExchange(source)
			allowed := workload.CountAllowedKeys(clients, func(client string) bool {
				clear(e.header)
				*e.client, e.status = client, 0
				handler.ServeHTTP(e, e.request)
				return e.status == http.StatusNoContent
			})
			if len(e.header) < 3 || e.status != http.StatusNoContent && e.status != http.StatusTooManyRequests {
				b.Errorf("%s: status = %d with headers %v, expected 204 or 429 with at least 3 headers", name, e.status, e.header)
			}
			return allowed
		}
	}}
}

func BenchmarkMiddleware(b *testing.B) {
	timeLibraries := func(name string, scenario workload.Scenario, source keySource, makeKey func(int) string) {
		var limiters []workload.Keyed[string]
		for _, lib := range libraries {
			limiters = append(limiters, newHandlerCall(lib.name, source, func(b *testing.B, limit tokenbucket.Limit) http.Handler {
				return lib.newMiddleware(b, limit, source)(noContent)
			}))
		}
		timeStores(b, name, scenario, makeKey, limiters...)
	}
	timeLibraries("ipv4", admitHourly, fromRemoteAddr, formatIPv4Port)
	timeLibraries("ipv4", workload.Deny, fromRemoteAddr, formatIPv4Port)
	timeLibraries("ipv6", admitHourly, fromRemoteAddr, formatIPv6Port)
	timeLibraries("proxied", admitHourly, fromProxyHeader, workload.FormatIPv4)

	tiered := []workload.Keyed[string]{newHandlerCall(ownName, fromAccountHeader, func(_ *testing.B, limit tokenbucket.Limit) http.Handler {
		return httplimit.Middleware(newTiers(limit), httplimit.WithKey(getAccount))(noContent)
	})}
	for _, lib := range libraries {
		if lib.name == ownName || lib.name == "tollbooth" {
			continue
		}
		tiered = append(tiered, newHandlerCall(lib.name, fromAccountHeader, func(b *testing.B, limit tokenbucket.Limit) http.Handler {
			handlers := mapTiers(limit, func(limit tokenbucket.Limit) http.Handler {
				return lib.newMiddleware(b, limit, fromAccountHeader)(noContent)
			})
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handlers[getTier(getAccount(r))].ServeHTTP(w, r) })
		}))
	}
	timeStores(b, "tiered", admitHourly, formatAccount, tiered...)
}

// BenchmarkMiddlewareOption times Middleware/ipv4/admit with one option each.
func BenchmarkMiddlewareOption(b *testing.B) {
	timeOption := func(name string, option httplimit.Option) {
		limiter := newHandlerCall(ownName, fromRemoteAddr, func(_ *testing.B, limit tokenbucket.Limit) http.Handler {
			return httplimit.Middleware(newStore(limit), option)(noContent)
		})
		workload.TimeKnownClients(b, []workload.Keyed[string]{limiter}, workload.NewUniformKeys(name, 1e3, formatIPv4Port), admitHourly, 1)
	}
	timeOption("observer", httplimit.WithObserver(func(*http.Request, httplimit.Result) {}))
	timeOption("context", httplimit.WithResultInContext())
	timeOption("ietf", httplimit.WithIETFHeaders())
	timeOption("cost", httplimit.WithCost(func(*http.Request) int { return 2 }))
	timeOption("refund", httplimit.WithRefund(func(int) bool { return true }))
	timeOption("max-delay", httplimit.WithMaxDelay(time.Second))
	timeOption("rule", httplimit.WithRule(httplimit.Rule{Name: "second", Store: newStore(admitHourly.Limit)}))
}

// BenchmarkMiddlewareKey times the step from a request to its client's address, or IPv6 /64.
func BenchmarkMiddlewareKey(b *testing.B) {
	newKeyCall := func(name string, hasKey func(*http.Request) bool) workload.Keyed[string] {
		return workload.Keyed[string]{Name: name, New: func(*testing.B, tokenbucket.Limit) workload.KeyLoop[string] {
			return func(clients []string) int {
				e := newExchange(fromRemoteAddr)
				return workload.CountAllowedKeys(clients, func(client string) bool { *e.client = client; return hasKey(e.request) })
			}
		}}
	}
	getClientAddr := httplimit.ClientAddr()
	limiters := []workload.Keyed[string]{
		newKeyCall(ownName, func(r *http.Request) bool { return getClientAddr(r).IsValid() }),
		newKeyCall("httprate", func(r *http.Request) bool {
			host, _, err := net.SplitHostPort(r.RemoteAddr)
			return err == nil && httprate.CanonicalizeIP(host) != ""
		}),
	}
	workload.TimeKnownClients(b, limiters, workload.NewUniformKeys("ipv4", 1e3, formatIPv4Port), workload.Admit, 1)
	workload.TimeKnownClients(b, limiters, workload.NewUniformKeys("ipv6", 1e3, formatIPv6Port), workload.Admit, 1)
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// BenchmarkTransport times a request that is not delayed, without a network. Each key is a host.
func BenchmarkTransport(b *testing.B) {
	okResponse := &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}
	base := roundTripFunc(func(*http.Request) (*http.Response, error) { return okResponse, nil })
	newTransportCall := func(name string, newTransport func(tokenbucket.Limit) http.RoundTripper) workload.Keyed[string] {
		return workload.Keyed[string]{Name: name, New: func(b *testing.B, limit tokenbucket.Limit) workload.KeyLoop[string] {
			transport := newTransport(limit)
			return func(hosts []string) int {
				r := httptest.NewRequestWithContext(b.Context(), http.MethodGet, "https://example.com/", nil)
				return workload.CountAllowedKeys(hosts, func(host string) bool {
					r.URL.Host = host
					response, err := transport.RoundTrip(r) //nolint:bodyclose // the body is http.NoBody
					return err == nil && response == okResponse
				})
			}
		}}
	}
	timeStores(b, "RoundTrip", workload.Admit, func(client int) string { return formatAccount(client) + ".example" },
		newTransportCall(ownName, func(limit tokenbucket.Limit) http.RoundTripper {
			return &httplimit.Transport{Store: newStore(limit), Base: base}
		}),
		newTransportCall(xsyncName, func(limit tokenbucket.Limit) http.RoundTripper {
			hosts := newXRateMap[string](limit)
			return roundTripFunc(func(r *http.Request) (*http.Response, error) {
				if err := hosts.getLimiter(r.URL.Host).Wait(r.Context()); err != nil {
					return nil, err
				}
				return base.RoundTrip(r)
			})
		}))
}
