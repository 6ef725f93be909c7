package recipes

import (
	"net/netip"

	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

// TrustGoogleLoadBalancer returns the option for a backend of Google Cloud's global
// external Application Load Balancer. That appends two entries to X-Forwarded-For:
// the client, then its own frontend address. Unless each frontend address is trusted
// too, it is taken as the client, and all clients share its bucket.
func TrustGoogleLoadBalancer(frontends ...netip.Addr) httplimit.Option {
	// The load balancer connects to its backends from these ranges.
	proxies := []netip.Prefix{netip.MustParsePrefix("35.191.0.0/16"), netip.MustParsePrefix("130.211.0.0/22")}
	for _, frontend := range frontends {
		proxies = append(proxies, netip.PrefixFrom(frontend, frontend.BitLen()))
	}
	return httplimit.WithTrustedProxies(proxies...)
}
