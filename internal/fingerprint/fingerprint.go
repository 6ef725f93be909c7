// Package fingerprint hashes a client's key to 128 bits that identify it.
//
// Up to 16 bytes go through a permutation, so two keys of one length cannot
// collide. Up to 64 go through two NH hashes (the universal hash of UMAC) with independent
// keys, and longer ones through two independently seeded runs of hash/maphash.
// All seeds are random, so a client cannot target another's bucket or one shard.
package fingerprint

import (
	"encoding/binary"
	"hash/maphash"
	"math/bits"
	"math/rand/v2"
	"net/netip"
	"unsafe"
)

// A Sum identifies a key. Hi is uniformly distributed, and never 0 or 1, which a table uses as markers.
type Sum struct{ Hi, Lo uint64 }

const (
	size      = 16
	maxNHSize = 4 * size
	minHi     = 2
)

// Inputs of different classes are permuted from different random offsets.
// Classes 0 to maxNHSize are the lengths of strings.
const (
	ipv4Class = maxNHSize + 1 + iota
	ipv6Class
	classes
)

var (
	offsets     [classes]Sum
	nhKeys      [maxNHSize / size][2]Sum // for each block, those of both hashes
	multipliers = [3]uint64{rand.Uint64() | 1, rand.Uint64() | 1, rand.Uint64() | 1}
	seeds       = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}
)

func init() {
	newRandomSum := func() Sum { return Sum{rand.Uint64(), rand.Uint64()} }
	for class := range offsets {
		offsets[class] = newRandomSum()
	}
	for block := range nhKeys {
		nhKeys[block] = [2]Sum{newRandomSum(), newRandomSum()}
	}
}

// String returns the fingerprint of s, and keeps no reference to it.
func String(s string) Sum {
	b := unsafe.Slice(unsafe.StringData(s), len(s))
	var head, tail uint64 // together they hold every byte of a short string
	switch n := len(b); {
	case n > size:
		return hashLongString(s)
	case n >= 8:
		head, tail = binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint64(b[n-8:])
	case n >= 4:
		head, tail = uint64(binary.LittleEndian.Uint32(b)), uint64(binary.LittleEndian.Uint32(b[n-4:]))
	case n > 0:
		head = uint64(b[0]) | uint64(b[n/2])<<8 | uint64(b[n-1])<<16
	}
	return permute(head, tail, &offsets[len(b)])
}

// hashLongString is String for more than size bytes.
func hashLongString(s string) Sum {
	if len(s) > maxNHSize {
		// Comparable hashes s in one pass, where maphash.String takes 128 bytes at a time.
		return Sum{max(maphash.Comparable(seeds[0], s), minHi), maphash.Comparable(seeds[1], s)}
	}
	// The last block may overlap the one before, which is unambiguous for one length.
	b := unsafe.Slice(unsafe.StringData(s), len(s))
	var first, second Sum
	for i := 0; i < len(b); i += size {
		block, keys := (*[size]byte)(b[min(i, len(b)-size):]), &nhKeys[i/size%len(nhKeys)]
		head, tail := binary.LittleEndian.Uint64(block[:8]), binary.LittleEndian.Uint64(block[8:])
		first, second = first.addProduct(head+keys[0].Hi, tail+keys[0].Lo), second.addProduct(head+keys[1].Hi, tail+keys[1].Lo)
	}
	// Two inputs collide in one hash with probability at most 2^-64. The permutation keeps
	// a difference in the first from canceling one in the second.
	sum := permute(first.Hi, first.Lo, &offsets[len(b)])
	return Sum{max(sum.Hi+second.Hi, minHi), sum.Lo + second.Lo}
}

// addProduct returns s + a × b, modulo 2^128.
func (s Sum) addProduct(a, b uint64) Sum {
	hi, lo := bits.Mul64(a, b)
	lo, carry := bits.Add64(s.Lo, lo, 0)
	hi, _ = bits.Add64(s.Hi, hi, carry)
	return Sum{hi, lo}
}

// Bytes returns the fingerprint of string(b), and keeps no reference to b.
func Bytes(b []byte) Sum { return String(unsafe.String(unsafe.SliceData(b), len(b))) }

// hashAddr hashes the zone's text, because netip.Addr holds a pointer for it that the garbage collector can reuse.
func hashAddr(addr netip.Addr) Sum {
	if !addr.IsValid() {
		return String("")
	}
	if addr.Is4() {
		b := addr.As4()
		return permute(uint64(binary.BigEndian.Uint32(b[:])), 0, &offsets[ipv4Class])
	}
	b := addr.As16()
	sum := permute(binary.BigEndian.Uint64(b[:8]), binary.BigEndian.Uint64(b[8:]), &offsets[ipv6Class])
	if zone := addr.Zone(); zone != "" {
		return Bytes(String(zone).appendTo(sum.appendTo(make([]byte, 0, 2*size))))
	}
	return sum
}

// permute is a Feistel network: each round mixes one half into the other, and is invertible.
func permute(a, b uint64, offset *Sum) Sum {
	b ^= offset.Lo
	hi, lo := bits.Mul64(b, multipliers[0])
	a ^= offset.Hi ^ hi ^ lo
	hi, lo = bits.Mul64(a, multipliers[1])
	b ^= hi ^ lo
	hi, lo = bits.Mul64(b, multipliers[2])
	return Sum{max(a^hi^lo, minHi), b}
}

func (s Sum) appendTo(b []byte) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(b, s.Hi), s.Lo)
}
