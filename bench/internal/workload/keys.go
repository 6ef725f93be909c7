package workload

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
)

// Keys is a set of clients, and the distribution of calls among them.
type Keys[K any] struct {
	name        string
	clientCount int
	makeKey     func(client int) K
	isZipf      bool
}

// NewUniformKeys returns clients that call equally often, in random order.
func NewUniformKeys[K any](name string, clientCount int, makeKey func(client int) K) Keys[K] {
	return Keys[K]{name, clientCount, makeKey, false}
}

// NewZipfKeys returns clients whose calls follow a Zipf distribution.
func NewZipfKeys[K any](name string, clientCount int, makeKey func(client int) K) Keys[K] {
	return Keys[K]{name, clientCount, makeKey, true}
}

func (k Keys[K]) generateAll() []K {
	keys := make([]K, k.clientCount)
	for client := range keys {
		keys[client] = k.makeKey(client)
	}
	return keys
}

// generateSequence allocates the key of each call separately and in order, as a request
// would: reading it causes no cache miss, and it never aliases a string that a map stored.
func (k Keys[K]) generateSequence() []K {
	random := rand.New(rand.NewPCG(1, 2))
	zipf := rand.NewZipf(random, 1.1, 1, uint64(k.clientCount-1))
	sequence := make([]K, min(max(2*k.clientCount, 1<<15), 1<<22))
	for i := range sequence {
		client := random.IntN(k.clientCount)
		if k.isZipf {
			client = int(zipf.Uint64())
		}
		sequence[i] = k.makeKey(client)
	}
	return sequence
}

// hashClient is a bijection on 32 bits, so distinct clients have distinct keys.
func hashClient(client int) uint32 { return uint32(client) * 2654435761 }

// MakeInt returns client.
func MakeInt(client int) int { return client }

// MakeIPv4 returns client's IPv4 address.
func MakeIPv4(client int) netip.Addr {
	n := hashClient(client)
	return netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)})
}

// MakeIPv6 returns an address in client's /64.
func MakeIPv6(client int) netip.Addr {
	b := MakeIPv4(client).As4()
	return netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, b[0], b[1], b[2], b[3], b[3], b[1], b[2], b[0], b[1], b[3], b[0], b[2]})
}

// MakeAddr returns IPv4 addresses for even clients, and IPv6 for odd ones.
func MakeAddr(client int) netip.Addr {
	if client%2 == 0 {
		return MakeIPv4(client)
	}
	return MakeIPv6(client)
}

// FormatIPv4 returns client's IPv4 address as a string of 7 to 15 bytes.
func FormatIPv4(client int) string { return MakeIPv4(client).String() }

// FormatIPv4Bytes is FormatIPv4 as a byte slice.
func FormatIPv4Bytes(client int) []byte { return []byte(FormatIPv4(client)) }

// FormatUUID returns a string of 36 bytes.
func FormatUUID(client int) string {
	return fmt.Sprintf("%08x-7425-40de-944b-%012x", hashClient(client), client)
}

// FormatLongKey returns a string of 200 bytes.
func FormatLongKey(client int) string { return strings.Repeat("k", 200-36) + FormatUUID(client) }

// A Route is a key with several fields.
type Route struct {
	Account int64
	Path    string
}

// MakeRoute returns client's Route.
func MakeRoute(client int) Route {
	return Route{int64(client / 8), fmt.Sprint("/api/v1/orders/", client%8)}
}
