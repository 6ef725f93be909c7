package httplimit

import (
	"fmt"
	"net/http"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// An Option configures [Middleware] or [ClientAddr].
type Option func(*config)

type config struct {
	clients   clientResolver
	rules     []Rule // the first holds the store given to Middleware
	skip      func(*http.Request) bool
	refuse    func(http.ResponseWriter, *http.Request, int, Result)
	refund    func(status int) bool
	observe   func(*http.Request, Result)
	maxDelay  time.Duration
	dryRun    bool
	ietf      bool
	inContext bool
}

func newConfig(store tokenbucket.Store, opts []Option) config {
	c := config{
		clients: clientResolver{ipv6Bits: DefaultIPv6Bits, hasWarned: new(atomic.Bool)},
		rules:   []Rule{{Name: "default", Store: store}},
	}
	for _, opt := range opts {
		opt(&c)
	}
	if c.clients.header == "" {
		c.clients.header = "X-Forwarded-For"
	} else if c.clients.proxies == nil {
		panicInvalidOption("WithProxyHeader(%q) requires WithTrustedProxies, or any client could forge the header", c.clients.header)
	}
	return c
}

func panicInvalidOption(format string, args ...any) {
	panic("httplimit: " + fmt.Sprintf(format, args...))
}

// WithTrustedProxies names the proxies whose header identifies the client. When the TCP
// peer is one of them, X-Forwarded-For is read from the right, and the client is
// the first address that is not. If an entry does not parse, or 32 in a row are
// trusted, the client is the last proxy seen.
//
// Without this option no header is trusted, and the first proxy header from a private
// or loopback peer logs one [log/slog] warning. An empty list disables that warning.
func WithTrustedProxies(proxies ...netip.Prefix) Option {
	return func(c *config) {
		if c.clients.proxies == nil {
			c.clients.proxies = []netip.Prefix{}
		}
		for i, proxy := range proxies {
			if !proxy.IsValid() {
				panicInvalidOption("WithTrustedProxies: proxies[%d] = %v is not a valid prefix", i, proxy)
			}
			if proxy.Addr().Is4In6() && proxy.Bits() >= 96 {
				proxy = netip.PrefixFrom(proxy.Addr().Unmap(), proxy.Bits()-96)
			}
			c.clients.proxies = append(c.clients.proxies, proxy)
		}
	}
}

// WithProxyHeader names the header that the trusted proxies set, instead of
// X-Forwarded-For. "Forwarded" is read as RFC 7239 defines it, and any other,
// such as "X-Real-IP", as a list of one or more addresses. No second header is
// ever read, since a proxy forwards those that it does not set.
func WithProxyHeader(name string) Option {
	return func(c *config) {
		if !isToken(name) {
			panicInvalidOption("WithProxyHeader: name = %q is not a valid header name", name)
		}
		c.clients.header = http.CanonicalHeaderKey(name)
	}
}

// WithIPv6Prefix sets how many leading bits of an IPv6 address identify one client,
// from 1 to 128. The default is [DefaultIPv6Bits].
func WithIPv6Prefix(bits int) Option {
	return func(c *config) {
		if bits < 1 || bits > 128 {
			panicInvalidOption("WithIPv6Prefix: bits = %d is outside 1 to 128", bits)
		}
		c.clients.ipv6Bits = bits
	}
}

// WithKey chooses each request's bucket. An empty key means the client's address.
// The store receives the key unchanged, unless it is an IP address or starts with
// "key:"; then it is prefixed with "key:".
//
// Return only keys that have been validated, such as an authenticated account:
// a client that can choose its key gets a full bucket for each new one.
func WithKey(key func(*http.Request) string) Option {
	return func(c *config) { c.rules[0].Key = key }
}

// WithCost sets how many tokens each request takes, instead of one. A cost of
// zero is always allowed; one that is negative or above Burst never is.
func WithCost(cost func(*http.Request) int) Option {
	return func(c *config) { c.rules[0].Cost = cost }
}

// WithName names the limit in a [Result] and in the IETF fields, instead of "default".
func WithName(name string) Option {
	return func(c *config) {
		if name == "" {
			panicInvalidOption("WithName: name is empty")
		}
		c.rules[0].Name = name
	}
}

// A Rule is one of several limits on a request.
type Rule struct {
	Name  string // required; see WithName
	Store tokenbucket.Store
	Key   func(*http.Request) string // nil means the client's address; see WithKey
	Cost  func(*http.Request) int    // nil means one; see WithCost
}

// WithRule adds a limit. A request is charged to all its limits or to none, and
// the response describes the tightest, as in [tokenbucket.TakeAll].
func WithRule(rule Rule) Option {
	return func(c *config) {
		if rule.Name == "" {
			panicInvalidOption("WithRule: rule.Name is empty")
		}
		c.rules = append(c.rules, rule)
	}
}

// WithMaxDelay delays a request whose tokens are due within duration, in arrival order,
// and refuses the others at once. The default is 0, which delays none. A request that is
// canceled during its delay has its tokens refunded. A dry run counts a request that
// would be delayed as allowed, and serves it at once.
//
// Each delayed request keeps its connection and goroutine, and a bucket can have
// rate × duration of them. With [WithRule], a request waits for its slowest rule.
func WithMaxDelay(duration time.Duration) Option {
	return func(c *config) {
		if duration < 0 {
			panicInvalidOption("WithMaxDelay: duration = %v is negative", duration)
		}
		c.maxDelay = duration
	}
}

// WithSkip exempts the requests for which skip is true. They are not charged or
// observed, and get no headers.
func WithSkip(skip func(*http.Request) bool) Option {
	return func(c *config) { c.skip = skip }
}

// WithDryRun evaluates a limit without enforcing it: requests are charged and observed as usual,
// but none is refused and no header is set.
func WithDryRun() Option {
	return func(c *config) { c.dryRun = true }
}

// WithRefusal replaces the response to a refused request. status is 429 for a
// denial, and 503 when the Result has an Err, which must not be sent to clients.
// The rate limit headers, Retry-After and Cache-Control are already set.
func WithRefusal(refuse func(w http.ResponseWriter, r *http.Request, status int, result Result)) Option {
	return func(c *config) { c.refuse = refuse }
}

// WithRefund refunds a request's tokens if refund returns true for the status that
// the handler sent. The tokens are held while the handler runs, so concurrent
// requests cannot overdraw. A handler that panics gets no refund, and one that
// hijacks the connection counts as 101.
func WithRefund(refund func(status int) bool) Option {
	return func(c *config) { c.refund = refund }
}

// WithObserver calls observe with the Result of each request, before the request
// is served or refused, and once more for each refund that fails. A request that
// is canceled before it is decided is not observed.
func WithObserver(observe func(*http.Request, Result)) Option {
	return func(c *config) { c.observe = observe }
}

// WithResultInContext lets handlers read the Result with [FromContext]. It costs
// a copy of each request, as any change of context does.
func WithResultInContext() Option {
	return func(c *config) { c.inContext = true }
}

// WithIETFHeaders adds the RateLimit and RateLimit-Policy fields of the IETF's
// draft (draft-ietf-httpapi-ratelimit-headers, versions 10 to 12). Each rule
// is one item, named for its tier, or else for the rule.
func WithIETFHeaders() Option {
	return func(c *config) { c.ietf = true }
}
