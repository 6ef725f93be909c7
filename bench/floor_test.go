package bench

import (
	"math/rand/v2"
	"testing"

	"github.com/tokenbucket-go/tokenbucket/internal/clock"
)

// BenchmarkFloor times the lower bounds of any limiter: reading the clock, and one
// cache miss among a million clients.
func BenchmarkFloor(b *testing.B) {
	var defaultClock *clock.Clock
	b.Run("counter", func(b *testing.B) {
		if defaultClock.Lag() == 0 {
			b.Skip("this build or machine has no counter")
		}
		for b.Loop() {
			clock.ReadCounter()
		}
	})
	b.Run("runtime-clock", func(b *testing.B) {
		for b.Loop() {
			defaultClock.Exact()
		}
	})
	b.Run("cache-miss-40MB", func(b *testing.B) {
		lines := make([][8]int64, 40<<20/64)
		order := rand.Perm(len(lines))
		for i, line := range order {
			lines[line][0] = int64(order[(i+1)%len(order)])
		}
		for next := int64(0); b.Loop(); {
			next = lines[next][0]
		}
	})
}
