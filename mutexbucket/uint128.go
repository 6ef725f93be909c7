package mutexbucket

import "math/bits"

// A uint128 is an unsigned 128-bit integer. Its callers keep every value below 2^128.
type uint128 struct{ hi, lo uint64 }

func multiply(a, b uint64) uint128 {
	hi, lo := bits.Mul64(a, b)
	return uint128{hi, lo}
}

func (x uint128) add(y uint128) uint128 {
	lo, carry := bits.Add64(x.lo, y.lo, 0)
	hi, _ := bits.Add64(x.hi, y.hi, carry)
	return uint128{hi, lo}
}

// subtract returns x - y, or zero if x is less than y.
func (x uint128) subtract(y uint128) uint128 {
	lo, borrow := bits.Sub64(x.lo, y.lo, 0)
	hi, borrow := bits.Sub64(x.hi, y.hi, borrow)
	if borrow != 0 {
		return uint128{}
	}
	return uint128{hi, lo}
}

func (x uint128) isLess(y uint128) bool {
	_, borrow := bits.Sub64(x.lo, y.lo, 0)
	_, borrow = bits.Sub64(x.hi, y.hi, borrow)
	return borrow != 0
}

// divide returns x / divisor and x % divisor. The quotient must be below 2^64.
func (x uint128) divide(divisor uint64) (quotient, remainder uint64) {
	return bits.Div64(x.hi, x.lo, divisor)
}

// divideRoundingUp returns the ceiling of x / divisor, which must be below 2^64.
func (x uint128) divideRoundingUp(divisor uint64) uint64 {
	quotient, remainder := x.divide(divisor)
	return quotient + min(remainder, 1)
}
