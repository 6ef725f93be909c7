//go:build !amd64 || purego

package clock

const hasCounter = false

// ReadCounter has no counter to read in this build.
func ReadCounter() uint64 { return 0 }

// ReadAnchoredCounter is ReadCounter in this build.
func ReadAnchoredCounter() uint64 { return 0 }

// Estimate always fails in this build.
func (*Clock) Estimate(uint64) (now int64, ok bool) { return 0, false }

// Resync is Exact in this build.
func (c *Clock) Resync() int64 { return c.Exact() }
