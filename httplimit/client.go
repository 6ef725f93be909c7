package httplimit

import (
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"sync/atomic"
)

// maxHops bounds the work that a proxy header can cause.
const maxHops = 32

// ClientAddr returns a function that finds a request's client as [Middleware]
// does with the same options: the TCP peer, or the address that the trusted proxies
// report, grouped by [GroupAddr]. Only [WithTrustedProxies], [WithProxyHeader] and
// [WithIPv6Prefix] affect it.
//
// The address's String is the client's key in the store. A peer on a Unix socket
// is 127.0.0.1, and any other whose RemoteAddr is not an IP address is 0.0.0.0.
func ClientAddr(opts ...Option) func(*http.Request) netip.Addr {
	c := newConfig(nil, opts).clients
	return func(r *http.Request) netip.Addr {
		if octets, text := c.scanDirectIPv4(r); text != "" {
			return netip.AddrFrom4(octets)
		}
		addr, _ := c.findAddr(r)
		return GroupAddr(addr, c.ipv6Bits)
	}
}

// A clientResolver finds the address of a request's client.
type clientResolver struct {
	proxies   []netip.Prefix // nil without WithTrustedProxies
	header    string         // in canonical form
	ipv6Bits  int
	hasWarned *atomic.Bool // shared by the handlers of one Middleware
}

// scanDirectIPv4 is the fast path of findAddr, for an IPv4 peer when no proxy is trusted.
// text is empty in any other case. The server wrote the port, so it is not validated.
func (c *clientResolver) scanDirectIPv4(r *http.Request) (octets [4]byte, text string) {
	peer := r.RemoteAddr
	if len(c.proxies) > 0 {
		return octets, ""
	}
	octets, length := scanIPv4(peer)
	if length == 0 || length == len(peer) || peer[length] != ':' {
		return octets, ""
	}
	if mayBePrivate[octets[0]] {
		c.warnIfProxied(r, netip.AddrFrom4(octets))
	}
	return octets, peer[:length]
}

// mayBePrivate is true for the first octets of the private and loopback IPv4 ranges.
var mayBePrivate = [256]bool{10: true, 127: true, 172: true, 192: true}

// findAddr follows the hops back from the peer to the first that is not a trusted
// proxy. Its results are those of parseNode.
func (c *clientResolver) findAddr(r *http.Request) (addr netip.Addr, text string) {
	if addr, text = parseNode(r.RemoteAddr); !addr.IsValid() {
		local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
		if !ok || local.Network() != "unix" {
			return netip.IPv4Unspecified(), ""
		}
		addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	if !c.isTrusted(addr) {
		c.warnIfProxied(r, addr)
		return addr, text
	}
	lines, isRFC7239 := r.Header[c.header], c.header == "Forwarded"
	if len(lines) == 1 && !isRFC7239 { // fast path: one proxy, and one IPv4 entry
		if hop, length := scanIPv4(lines[0]); length > 0 && length == len(lines[0]) {
			return netip.AddrFrom4(hop), lines[0]
		}
	}
	return c.followHops(&hopList{lines: lines, isRFC7239: isRFC7239}, addr, text)
}

// followHops is the rest of findAddr, from the trusted peer at addr.
func (c *clientResolver) followHops(list *hopList, addr netip.Addr, text string) (netip.Addr, string) {
	for range maxHops {
		node, isEmpty := list.popNode()
		if isEmpty {
			continue
		}
		hop, hopText := parseNode(node)
		if !hop.IsValid() {
			break
		}
		if addr, text = hop, hopText; !c.isTrusted(addr) {
			break
		}
	}
	if list.hasLongLine {
		text = "" // a store that retains the key would retain the whole line
	}
	return addr, text
}

func (c *clientResolver) isTrusted(addr netip.Addr) bool {
	for i := range c.proxies {
		if c.proxies[i].Contains(addr) {
			return true
		}
	}
	return false
}

// warnIfProxied logs one warning if peer appears to be a proxy, and WithTrustedProxies was not used.
func (c *clientResolver) warnIfProxied(r *http.Request, peer netip.Addr) {
	if c.proxies != nil || c.hasWarned.Load() || !peer.IsPrivate() && !peer.IsLoopback() {
		return
	}
	for _, name := range [...]string{"X-Forwarded-For", "Forwarded", "X-Real-Ip"} {
		if len(r.Header[name]) > 0 && !c.hasWarned.Swap(true) {
			slog.WarnContext(r.Context(), "httplimit: ignoring a proxy header from a private or loopback peer, "+
				"so all clients behind that peer share one bucket; if it is your proxy, pass it to httplimit.WithTrustedProxies",
				"header", name, "peer", peer)
		}
	}
}
