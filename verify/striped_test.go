//go:build tokenbucket_hooks

package verify

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// Many goroutines try to refill a cache and are suspended, and the central bucket refills meanwhile.
func TestStripedTokensInTransitStayWithinBurst(t *testing.T) {
	const burst = 640
	clock, withClock := newClock()
	s := tokenbucket.Must(atomicbucket.NewStriped(tokenbucket.PerSecond(burst, burst), withClock))
	var finishCalls []func()
	var isResumed atomic.Bool // a resumed goroutine must leave its tokens for the count below
	for range 50 {
		clock.Advance(time.Second)
		finish, _ := trySuspendAt(hook.CacheLocked, func() {
			for i := 0; i < burst/16 && !isResumed.Load(); i++ {
				s.Allow()
			}
		})
		finishCalls = append(finishCalls, finish)
	}
	clock.Advance(time.Second)
	allowed := 0
	for s.Allow() {
		allowed++
	}
	assert.GreaterOrEqual(t, allowed, burst-burst/32, "a suspended goroutine blocks no other")
	isResumed.Store(true)
	for _, finish := range finishCalls {
		finish()
		for s.Allow() {
			allowed++
		}
	}
	assert.LessOrEqual(t, allowed, burst)
	assert.Zero(t, s.Tokens(), "a token is stranded")
}
