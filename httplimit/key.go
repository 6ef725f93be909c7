package httplimit

import (
	"net/http"
	"net/netip"
	"strings"
)

// getKey returns the text of r's [ClientAddr], as a substring of the request where possible.
func (c *clientResolver) getKey(r *http.Request) string {
	if peer := r.RemoteAddr; len(c.proxies) == 0 {
		// The server wrote the peer's address, so only the part that becomes the key is validated.
		// A private IPv6 address (fc00::/7) goes to findAddr, which may log a warning.
		if len(peer) > 1 && peer[0] == '[' && peer[1] != 'f' {
			if key := c.formatAddrGroup(peer[1:]); key != "" {
				return key
			}
		} else if _, text := c.scanDirectIPv4(r); text != "" {
			return text
		}
	}
	addr, text := c.findAddr(r)
	if addr.Is4() && text != "" {
		return text
	}
	if key := c.formatAddrGroup(text); key != "" {
		return key
	}
	return GroupAddr(addr, c.ipv6Bits).String()
}

// formatAddrGroup returns the text of the /64 of the IPv6 address that s starts
// with, if ipv6Bits is 64 and s has it in canonical form. Otherwise it returns "".
func (c *clientResolver) formatAddrGroup(s string) string {
	if c.ipv6Bits != 64 {
		return ""
	}
	end := 0
	for group := range 4 {
		start := end
		for end < len(s) && isLowerHex[s[end]] {
			end++
		}
		// A last group of zero would merge into the "::".
		if digits := end - start; digits < 1 || digits > 4 || end == len(s) || s[end] != ':' ||
			s[start] == '0' && (digits > 1 || group == 3) {
			return ""
		}
		end++
	}
	return s[:end] + ":"
}

var isLowerHex = [256]bool{
	'0': true, '1': true, '2': true, '3': true, '4': true, '5': true, '6': true, '7': true,
	'8': true, '9': true, 'a': true, 'b': true, 'c': true, 'd': true, 'e': true, 'f': true,
}

const escapePrefix = "key:"

// escapeKey maps distinct application keys to distinct keys that are not IP addresses.
func escapeKey(key string) string {
	// An address's first dot or colon is among its first five bytes, like the prefix's.
	for i := range min(len(key), 5) {
		if key[i] == '.' || key[i] == ':' {
			if strings.HasPrefix(key, escapePrefix) || isAddr(key) {
				return escapePrefix + key
			}
			break
		}
	}
	return key
}

func isAddr(s string) bool {
	const maxLength = len("0000:0000:0000:0000:0000:ffff:255.255.255.255")
	if len(s) > maxLength || strings.Trim(s, "0123456789abcdef.:") != "" {
		return false // avoids allocating ParseAddr's error
	}
	_, err := netip.ParseAddr(s)
	return err == nil
}
