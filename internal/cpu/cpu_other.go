//go:build !amd64 || purego

package cpu

import "sync/atomic"

// CoreIndex returns a number that differs between goroutines that are running at once,
// in the low bits first. It is only a hint: the caller may change core at any time.
func CoreIndex() uint32 { return getPoolIndex() }

// Prefetch loads the cache line at address. Later instructions that do not need it run meanwhile.
func Prefetch(address *uint64) { atomic.LoadUint64(address) }

// PrefetchPointer does nothing in this build, where a load could race with a store to the pointer.
func PrefetchPointer[T any](**T) {}
