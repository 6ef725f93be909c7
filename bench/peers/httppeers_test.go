package peers

import (
	"net/http"
	"net/netip"
	"testing"

	"github.com/didip/tollbooth/v8"
	tollboothlimiter "github.com/didip/tollbooth/v8/limiter"
	"github.com/go-chi/chi/v5/middleware"
	"github.com/go-chi/httprate"
	golimiterhttp "github.com/sethvargo/go-limiter/httplimit"
	"github.com/throttled/throttled/v2"
	ulule "github.com/ulule/limiter/v3"
	"github.com/ulule/limiter/v3/drivers/middleware/stdlib"
	"github.com/ulule/limiter/v3/drivers/store/memory"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

const (
	trustedProxies = "10.0.0.0/24"
	accountHeader  = "Account"
)

type middlewareFunc = func(http.Handler) http.Handler

// A keySource is the part of a request that identifies the client.
type keySource int

const (
	fromRemoteAddr keySource = iota
	fromProxyHeader
	fromAccountHeader
)

func getAccount(r *http.Request) string { return r.Header.Get(accountHeader) }

// A library builds its middleware as its documentation shows, for a limit whose Refill is
// its Burst, or returns nil if it does not support the source. Only httprate, tollbooth
// and tokenbucket group IPv6 addresses by /64, and only httprate (through chi) and
// tokenbucket check the proxies in X-Forwarded-For.
type library struct {
	name          string
	newMiddleware func(b *testing.B, limit tokenbucket.Limit, source keySource) middlewareFunc
}

var libraries = []library{
	{ownName, func(_ *testing.B, limit tokenbucket.Limit, source keySource) middlewareFunc {
		return httplimit.Middleware(newStore(limit), map[keySource][]httplimit.Option{
			fromProxyHeader:   {httplimit.WithTrustedProxies(netip.MustParsePrefix(trustedProxies))},
			fromAccountHeader: {httplimit.WithKey(getAccount)},
		}[source]...)
	}},
	{"httprate", func(_ *testing.B, limit tokenbucket.Limit, source keySource) middlewareFunc {
		wrap := httprate.LimitBy(limit.Refill, limit.Per, map[keySource]httprate.KeyFunc{
			fromRemoteAddr: httprate.KeyByIP, //nolint:staticcheck // deprecated because it ignores proxies, as this source must
			fromProxyHeader: func(r *http.Request) (string, error) {
				return httprate.CanonicalizeIP(middleware.GetClientIP(r.Context())), nil
			},
			fromAccountHeader: func(r *http.Request) (string, error) { return getAccount(r), nil },
		}[source])
		if source == fromProxyHeader {
			return func(next http.Handler) http.Handler { return middleware.ClientIPFromXFF(trustedProxies)(wrap(next)) }
		}
		return wrap
	}},
	{goLimiter.Name, func(b *testing.B, limit tokenbucket.Limit, source keySource) middlewareFunc {
		return tokenbucket.Must(golimiterhttp.NewMiddleware(newGoLimiter(b, limit), map[keySource]golimiterhttp.KeyFunc{
			fromRemoteAddr:    golimiterhttp.IPKeyFunc(),
			fromProxyHeader:   golimiterhttp.IPKeyFunc("X-Forwarded-For"),
			fromAccountHeader: golimiterhttp.IPKeyFunc(accountHeader),
		}[source])).Handle
	}},
	{throttledGCRA.Name, func(_ *testing.B, limit tokenbucket.Limit, source keySource) middlewareFunc {
		return (&throttled.HTTPRateLimiterCtx{RateLimiter: newThrottled(limit, 0), VaryBy: map[keySource]*throttled.VaryBy{
			fromRemoteAddr:    {RemoteAddr: true},
			fromProxyHeader:   {Headers: []string{"X-Forwarded-For"}},
			fromAccountHeader: {Headers: []string{accountHeader}},
		}[source]}).RateLimit
	}},
	{"ulule", func(_ *testing.B, limit tokenbucket.Limit, source keySource) middlewareFunc {
		limiter := ulule.New(memory.NewStore(), ulule.Rate{Period: limit.Per, Limit: int64(limit.Refill)},
			ulule.WithTrustForwardHeader(source == fromProxyHeader))
		if source == fromAccountHeader {
			return stdlib.NewMiddleware(limiter, stdlib.WithKeyGetter(getAccount)).Handler
		}
		return stdlib.NewMiddleware(limiter).Handler
	}},
	{"tollbooth", func(_ *testing.B, limit tokenbucket.Limit, source keySource) middlewareFunc {
		if source == fromAccountHeader {
			return nil // its keys always include the address
		}
		lookup := map[keySource]string{fromRemoteAddr: "RemoteAddr", fromProxyHeader: "X-Forwarded-For"}[source]
		return tollbooth.HTTPMiddleware(tollbooth.NewLimiter(limit.Rate(), nil).
			SetBurst(limit.Burst).SetIPLookup(tollboothlimiter.IPLookup{Name: lookup}))
	}},
}
