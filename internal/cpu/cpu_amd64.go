//go:build !purego

package cpu

import "unsafe"

var hasRDPID = hasFeature(0x7, func(ecx, _ uint32) uint32 { return ecx & (1 << 22) })

// HasInvariantCounter reports whether the cycle counter has one frequency in every power state.
func HasInvariantCounter() bool {
	return hasFeature(0x8000_0007, func(_, edx uint32) uint32 { return edx & (1 << 8) })
}

func hasFeature(leaf uint32, selectBit func(ecx, edx uint32) uint32) bool {
	const extendedLeaves = 0x8000_0000
	if maxLeaf, _, _ := cpuid(leaf & extendedLeaves); maxLeaf < leaf {
		return false
	}
	_, ecx, edx := cpuid(leaf)
	return selectBit(ecx, edx) != 0
}

// CoreIndex returns a number that differs between goroutines that are running at once,
// in the low bits first. It is only a hint: the caller may change core at any time.
func CoreIndex() uint32 {
	if !hasRDPID {
		return getPoolIndex()
	}
	// Processor ids can be sparse, as in a cpuset, so each is numbered on first use.
	index := &indexes[readProcessorID()%maxIndexes] // Linux puts the NUMA node above bit 12
	if index.Load() == 0 {
		index.CompareAndSwap(0, nextIndex.Add(1))
	}
	return index.Load()
}

// Prefetch starts to load the 96 bytes at address into the cache, and does not wait for them.
//
//go:noescape
func Prefetch(address *uint64)

func cpuid(leaf uint32) (eax, ecx, edx uint32)

func readProcessorID() uint32

// PrefetchPointer is Prefetch for the address of a pointer.
func PrefetchPointer[T any](address **T) { Prefetch((*uint64)(unsafe.Pointer(address))) }
