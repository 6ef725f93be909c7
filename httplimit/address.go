package httplimit

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"strings"
)

// DefaultIPv6Bits is the prefix length that identifies one IPv6 client. A /64 is the
// smallest allocation to a subscriber, who can use every address in it.
const DefaultIPv6Bits = 64

// nat64 is the well-known prefix of RFC 6052, whose last 32 bits are an IPv4 address.
var nat64 = netip.MustParsePrefix("64:ff9b::/96")

// GroupAddr returns the address that identifies addr's client. It drops the
// zone, unwraps an IPv4 address that is mapped or translated by NAT64, and keeps
// the first ipv6Bits of any other IPv6 address. ipv6Bits is clamped to the range 0
// to 128. The zero Addr is returned unchanged.
func GroupAddr(addr netip.Addr, ipv6Bits int) netip.Addr {
	addr = addr.Unmap()
	if !addr.Is6() {
		return addr
	}
	if addr = addr.WithZone(""); nat64.Contains(addr) {
		octets := addr.As16()
		return netip.AddrFrom4([4]byte(octets[12:]))
	}
	group, _ := addr.Prefix(min(max(ipv6Bits, 0), 128)) // fails only outside that range
	return group.Addr()
}

// parseNode reads v4, v4:port, v6, v6:port, [v6] or [v6]:port, where v6 may have a
// zone. It returns the zero Addr for anything else. The address is neither zoned nor
// mapped, or Prefix.Contains would miss it; text is the part of s that represents
// it, if any.
func parseNode(s string) (addr netip.Addr, text string) {
	if ipv4, length := scanIPv4(s); length > 0 {
		if !isPortOrEmpty(s[length:]) {
			return netip.Addr{}, ""
		}
		return netip.AddrFrom4(ipv4), s[:length]
	}
	inside, isBracketed := strings.CutPrefix(s, "[")
	if isBracketed {
		var port string
		var isClosed bool
		if s, port, isClosed = strings.Cut(inside, "]"); !isClosed || !isPortOrEmpty(port) {
			return netip.Addr{}, ""
		}
	}
	// The zone is removed first, because netip would intern whatever a client wrote there.
	s, _, _ = strings.Cut(s, "%")
	if strings.IndexByte(s, ':') < 0 {
		return netip.Addr{}, "" // avoids allocating ParseAddr's error
	}
	addr, err := netip.ParseAddr(s)
	if colon := strings.LastIndexByte(s, ':'); err != nil && !isBracketed && colon > 0 && isPortOrEmpty(s[colon:]) {
		s = s[:colon]
		addr, _ = netip.ParseAddr(s)
	}
	if !addr.Is6() {
		return netip.Addr{}, ""
	}
	if addr.Is4In6() {
		return addr.Unmap(), ""
	}
	return addr, s
}

// isPortOrEmpty accepts a colon and then digits, or an obfuscated port of RFC 7239.
func isPortOrEmpty(s string) bool {
	if len(s) < 2 || s[0] != ':' {
		return s == ""
	}
	for i := 1; i < len(s); i++ {
		if s[i]-'0' > 9 {
			return s[1] == '_'
		}
	}
	return true
}

// scanIPv4 reads an IPv4 address from the start of s, in the one format that netip
// accepts, and returns its length or 0. It does not branch on the length of an octet,
// which is unpredictable: behind a proxy, the middleware is over 10% slower with netip.ParseAddr.
func scanIPv4(s string) (octets [4]byte, length int) {
	const minLength = len("0.0.0.0")
	if len(s) <= minLength {
		if len(s) < minLength {
			return octets, 0
		}
		s += " "
	}
	head := binary.LittleEndian.Uint64([]byte(s[:8]))
	high, highLength := scanOctetPair(head)
	// The second load ends within s, and the shift drops what precedes the third octet.
	start := min(highLength+1, len(s)-8)
	low, lowLength := scanOctetPair(binary.LittleEndian.Uint64([]byte(s[start:start+8])) >> (8 * (highLength + 1 - start) & 63))
	if highLength == 0 || lowLength == 0 || s[highLength] != '.' {
		return octets, 0
	}
	binary.LittleEndian.PutUint32(octets[:], high|low<<16)
	return octets, highLength + 1 + lowLength
}

// scanOctetPair reads two octets and the dot between them from the low bytes of text. It
// returns them as the two low bytes of pair, and their length or 0.
func scanOctetPair(text uint64) (pair uint32, length int) {
	// Digits become 0 to 9, and any other byte has a high bit before or after adding 6.
	first := text ^ 0x3030303030303030
	nonDigits := (first | (first + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0
	firstBits := uint(bits.TrailingZeros32(uint32(nonDigits)|1<<31)) & 24
	second := first >> (firstBits + 8)
	secondBits := uint(bits.TrailingZeros32(uint32(nonDigits>>(firstBits+8))|1<<31)) & 24

	// Each half of digits holds one octet, with its last digit in the highest byte.
	const lowBytes = 0x000000ff_000000ff
	digits := uint64(uint32(first)<<(-firstBits&31)) | uint64(uint32(second)<<(-secondBits&31))<<32
	values := digits>>8&lowBytes*100 + digits>>16&lowBytes*10 + digits>>24&lowBytes
	minimums := minOctetByLength[firstBits/8] | minOctetByLength[secondBits/8]<<32
	if (values|(values-minimums))&^lowBytes != 0 || byte(text>>firstBits) != '.' {
		return 0, 0
	}
	return uint32(values | values>>24), int(firstBits+secondBits)/8 + 1
}

// minOctetByLength rejects an octet that is empty or has a leading zero.
var minOctetByLength = [4]uint64{256, 0, 10, 100}
