package main

import (
	"bytes"
	"net/netip"

	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

// A clientKey is a compact client identifier: a 0 byte and a name, or the byte
// length of an address and the address without trailing zeros.
type clientKey []byte

func appendNameKey(key clientKey, name []byte) clientKey {
	return append(append(key, 0), name...)
}

func appendAddrKey(key clientKey, addr netip.Addr, ipv6Bits int) clientKey {
	addr = httplimit.GroupAddr(addr, ipv6Bits)
	octets, length := addr.As16(), addr.BitLen()/8
	key = append(append(key, byte(length)), octets[len(octets)-length:]...)
	return bytes.TrimRight(key, "\x00")
}

// format returns the client as text with no control characters.
func (key clientKey) format(ipv6Bits int) string {
	if key[0] == 0 {
		return formatExcerpt(key[1:])
	}
	octets := make([]byte, key[0])
	copy(octets, key[1:])
	addr, _ := netip.AddrFromSlice(octets)
	if addr.Is6() && ipv6Bits < addr.BitLen() {
		return netip.PrefixFrom(addr, ipv6Bits).String()
	}
	return addr.String()
}

// parseClientAddr parses an address, or a list as in X-Forwarded-For. Proxies append
// to a list, so its client is the last public address: a client can forge earlier
// entries. With no public address it is the first. On failure addr is invalid.
func parseClientAddr(text []byte) (addr netip.Addr, isList bool) {
	if bytes.IndexByte(text, ',') < 0 {
		return parseAddr(text), false
	}
	for hasMore := true; hasMore && !isPublic(addr); {
		before, entry, found := bytes.CutLast(text, []byte(","))
		if !found {
			entry = text
		}
		// IIS writes a space as "+", and CloudFront as "%20".
		entryAddr := parseAddr(bytes.TrimPrefix(bytes.Trim(entry, " +"), []byte("%20")))
		if !entryAddr.IsValid() {
			break
		}
		addr, text, hasMore = entryAddr, before, found
	}
	return addr, addr.IsValid()
}

// parseAddr parses an address with optional brackets and port. On failure the result is invalid.
func parseAddr(text []byte) netip.Addr {
	host := text
	if inner, ok := bytes.CutPrefix(text, []byte("[")); ok {
		host, _, _ = bytes.Cut(inner, []byte("]"))
	} else if before, port, ok := bytes.Cut(text, []byte(":")); ok && bytes.IndexByte(port, ':') < 0 {
		host = before
	}
	addr, _ := netip.ParseAddr(string(host))
	return addr
}

func isPublic(addr netip.Addr) bool { return addr.IsGlobalUnicast() && !addr.IsPrivate() }

func isHostName(text []byte) bool {
	for _, c := range text {
		if letter := c | ('a' - 'A'); (letter < 'a' || letter > 'z') && !isDigit(c) && c != '.' && c != '-' && c != '_' {
			return string(text) == "unix:" // nginx's name for the peer of a Unix socket
		}
	}
	return true
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }
