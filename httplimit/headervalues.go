package httplimit

import (
	"encoding/binary"
	"math/bits"
	"strconv"
	"unsafe"
)

// headerValues holds the values of three headers, so that together they cost one
// small allocation. Each value is set at most once, since it may refer to its digits.
type headerValues struct {
	values [3]string
	digits [3][10]byte // enough for a Unix time
}

// setString stores s as value i, and returns it as a header's slice. The slice has no spare capacity, so that
// Header.Add cannot overwrite the next value.
func (h *headerValues) setString(i int, s string) []string {
	h.values[i] = s
	return h.values[i : i+1 : i+1]
}

// setInt is setString for an integer. It formats most without a loop, a copy or an allocation.
func (h *headerValues) setInt(i int, n int64) []string {
	if n < 100 || n >= 1e10 { // strconv has constants for the former
		return h.setString(i, strconv.FormatInt(n, 10))
	}
	digits, high := &h.digits[i], uint64(n)/1e8
	low := splitDigits(uint64(n) - high*1e8)
	binary.LittleEndian.PutUint64(digits[2:], low|0x3030303030303030)
	start := 2 + bits.TrailingZeros64(low|1<<56)/8
	if high > 0 {
		digits[0], digits[1] = '0'+byte(high/10), '0'+byte(high%10)
		start = 1 - int(min(high/10, 1))
	}
	return h.setString(i, unsafe.String(&digits[start], len(digits)-start))
}

// splitDigits returns the eight decimal digits of n, one a byte, with the first in the lowest.
// Each step divides every lane at once, by multiplying with a reciprocal.
func splitDigits(n uint64) uint64 {
	fours := n/10_000 | n%10_000<<32
	hundreds := fours * 10486 >> 20 & 0x0000007f_0000007f
	pairs := hundreds | (fours-100*hundreds)<<16
	tens := pairs * 103 >> 10 & 0x000f_000f_000f_000f
	return tens | (pairs-10*tens)<<8
}
