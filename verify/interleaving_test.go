//go:build tokenbucket_hooks

package verify

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

var (
	callSteps  = map[string]hook.Step{"loaded": hook.Loaded, "decided": hook.Decided}
	epochSteps = map[string]hook.Step{"sealed": hook.Sealed, "succeeded": hook.EpochBuilt}
)

const beyondEpochLifetime = 80 * exact.Year

// suspendAt runs f in a goroutine until it reaches step. The returned function resumes it, and waits for it.
func suspendAt(t *testing.T, step hook.Step, f func()) (finish func()) {
	t.Helper()
	finish, isSuspended := trySuspendAt(step, f)
	require.True(t, isSuspended, "the step was never reached")
	return finish
}

func trySuspendAt(step hook.Step, f func()) (finish func(), isSuspended bool) {
	var reached atomic.Bool
	suspended, resume, done := make(chan struct{}), make(chan struct{}), make(chan struct{})
	defer hook.Set(func(current hook.Step) {
		if current == step && !reached.Swap(true) {
			close(suspended)
			<-resume
		}
	})()
	go func() {
		defer close(done)
		f()
	}()
	select {
	case <-suspended:
		isSuspended = true
	case <-done:
	}
	return func() {
		close(resume)
		<-done
	}, isSuspended
}

func runAtEachStep(t *testing.T, steps map[string]hook.Step, test func(*testing.T, hook.Step)) {
	for name, step := range steps {
		t.Run(name, func(t *testing.T) { test(t, step) })
	}
}

func runOnBucketAndMap(t *testing.T, test func(*testing.T, conformance.Constructor)) {
	t.Run("bucket", func(t *testing.T) { test(t, newAtomicBucket) })
	t.Run("map", func(t *testing.T) { test(t, newKeyedBucket) })
}

func TestBucketIsNotBlockedByASuspendedSetLimit(t *testing.T) {
	runAtEachStep(t, epochSteps, func(t *testing.T, step hook.Step) {
		clock, withClock := newClock()
		b := tokenbucket.Must(newAtomicBucket(tokenbucket.PerSecond(1, 100), withClock))
		b.Charge(50)
		finish := suspendAt(t, step, func() { assert.NoError(t, b.SetLimit(tokenbucket.PerSecond(10, 100))) })
		assert.True(t, b.AllowN(7))
		assert.Equal(t, 40, b.Take(3).Remaining)
		b.Refund(1)
		finish()
		clock.Advance(time.Second)
		assert.Equal(t, 51.0, b.Tokens())
	})
}

func TestSuspendedSetLimitTakesEffectWhenItResumes(t *testing.T) {
	runAtEachStep(t, epochSteps, func(t *testing.T, step hook.Step) {
		b := tokenbucket.Must(newAtomicBucket(tokenbucket.PerSecond(1, 100)))
		finish := suspendAt(t, step, func() { assert.NoError(t, b.SetLimit(tokenbucket.PerSecond(2, 100))) })
		require.NoError(t, b.SetLimit(tokenbucket.PerSecond(3, 100)))
		assert.Equal(t, tokenbucket.PerSecond(3, 100), b.Limit())
		finish()
		assert.Equal(t, tokenbucket.PerSecond(2, 100), b.Limit())
	})
}

func TestBucketIsNotBlockedByASuspendedEpochChange(t *testing.T) {
	runAtEachStep(t, epochSteps, func(t *testing.T, step hook.Step) {
		clock, withClock := newClock()
		b := tokenbucket.Must(newAtomicBucket(conformance.MustParseLimit("1/year burst 18"), withClock))
		b.Charge(18)
		clock.Advance(beyondEpochLifetime)
		finish := suspendAt(t, step, func() { assert.True(t, b.Allow()) })
		assert.True(t, b.AllowN(9))
		finish()
		assert.Equal(t, 8, b.Take(0).Remaining)
	})
}

func TestSuspendedCallIsCountedOnceAcrossAChange(t *testing.T) {
	for name, change := range map[string]func(conformance.Bucket, *exact.Clock){
		"take":      func(b conformance.Bucket, _ *exact.Clock) { b.Allow(); b.Refund(2); b.Allow() },
		"new limit": func(b conformance.Bucket, _ *exact.Clock) { _ = b.SetLimit(conformance.MustParseLimit("0/s burst 60")) },
		"new epoch": func(b conformance.Bucket, c *exact.Clock) { c.Advance(beyondEpochLifetime); b.Charge(150) },
	} {
		t.Run(name, func(t *testing.T) {
			runOnBucketAndMap(t, func(t *testing.T, newBucket conformance.Constructor) {
				runAtEachStep(t, callSteps, func(t *testing.T, step hook.Step) {
					clock, withClock := newClock()
					b := tokenbucket.Must(newBucket(conformance.MustParseLimit("1/h burst 200"), withClock))
					b.Charge(150)
					finishAllow := suspendAt(t, step, func() { assert.True(t, b.AllowN(3)) })
					finishTake := suspendAt(t, step, func() { assert.True(t, b.Take(4).Allowed) })
					change(b, clock)
					finishAllow()
					finishTake()
					assert.Equal(t, 43, b.Take(0).Remaining)
				})
			})
		})
	}
}

// Both calls hold a stale word, and get a current time.
func TestStaleWordLosesNoRefundAndShowsNoFalseBalance(t *testing.T) {
	runOnBucketAndMap(t, func(t *testing.T, newBucket conformance.Constructor) {
		clock, withClock := newClock()
		b := tokenbucket.Must(newBucket(tokenbucket.PerSecond(1, 10), withClock))
		b.Charge(1)
		finishRefund := suspendAt(t, hook.Loaded, func() { b.Refund(2) })
		finishPeek := suspendAt(t, hook.Loaded, func() { assert.Equal(t, 3.0, b.Tokens()) })
		b.Charge(9)
		clock.Advance(time.Second)
		require.Equal(t, 1.0, b.Tokens())
		finishRefund()
		finishPeek()
	})
}

func TestEndedEpochEarnsNothingForASuspendedCall(t *testing.T) {
	clock, withClock := newClock()
	m := newTinyMap(tokenbucket.PerSecond(1000, 10), withClock)
	key := getCollidingKey(0)
	m.AllowN(key, 10)
	finishAllow := suspendAt(t, hook.Loaded, func() { assert.False(t, m.AllowN(key, 5)) })
	finishTake := suspendAt(t, hook.Loaded, func() { assert.False(t, m.Take(key, 5).Allowed) })
	finishChange := suspendAt(t, hook.EpochBuilt, func() { m.SetLimit(tokenbucket.PerSecond(1, 10)) })
	require.Equal(t, tokenbucket.PerSecond(1, 10), m.Limit(), "any caller can complete the change")
	clock.Advance(time.Second)
	finishTake()
	finishAllow()
	finishChange()
	assert.Equal(t, 1.0, m.Tokens(key))
}

func TestSweptClientEarnsNoTimeTwice(t *testing.T) {
	clock, withClock := newClock()
	m := newTinyMap(tokenbucket.PerSecond(1, 1), withClock)
	key := getCollidingKey(0)
	finish := suspendAt(t, hook.Decided, func() { assert.True(t, m.AllowN(key, 1)) })
	require.True(t, m.AllowN(key, 1))
	clock.Advance(time.Second)
	m.Sweep()
	finish()
	assert.False(t, m.AllowN(key, 1))
}

func TestEvictedClientEarnsNoTimeTwice(t *testing.T) {
	clock, withClock := newClock()
	m := newTinyMap(tokenbucket.PerSecond(1, 1), withClock, sharded.WithMaxClients(1))
	key := getCollidingKey(0)
	finish := suspendAt(t, hook.Decided, func() { assert.True(t, m.AllowN(key, 1)) })
	require.True(t, m.AllowN(key, 1))
	clock.Advance(time.Second)
	// Another client evicts key, which is full again, and is suspended before its own insertion.
	finishOther := suspendAt(t, hook.Loaded, suspendAt(t, hook.EvictionSelected, func() { m.AllowN(getCollidingKey(1), 1) }))
	finish()
	assert.False(t, m.AllowN(key, 1))
	finishOther()
}

func TestBucketSpentWhileBeingEvictedIsKept(t *testing.T) {
	m := newTinyMap(conformance.MustParseLimit("0/s burst 5"), sharded.WithMaxClients(1), sharded.WithDenyWhenFull())
	m.AllowN(getCollidingKey(0), 1)
	m.Reset(getCollidingKey(0))
	finish := suspendAt(t, hook.EvictionSelected, func() { assert.False(t, m.AllowN(getCollidingKey(1), 1)) })
	assert.True(t, m.AllowN(getCollidingKey(0), 2))
	finish()
	assert.Equal(t, 3.0, m.Tokens(getCollidingKey(0)))
}

func TestClientDrainedWhileBeingDisplacedIsKept(t *testing.T) {
	m := newTinyMap(conformance.MustParseLimit("0/s burst 5"), sharded.WithMaxClients(2))
	m.AllowN(getCollidingKey(0), 1)
	m.AllowN(getCollidingKey(1), 2)
	finish := suspendAt(t, hook.EvictionSelected, func() { assert.True(t, m.AllowN(getCollidingKey(2), 1)) })
	assert.True(t, m.AllowN(getCollidingKey(0), 4))
	finish()
	assert.Zero(t, m.Tokens(getCollidingKey(0)))
}

func TestClientThatGainsAWaiterWhileBeingDisplacedIsKept(t *testing.T) {
	_, withClock := newClock()
	m := newTinyMap(tokenbucket.PerHour(1, 1), withClock, sharded.WithMaxClients(1))
	key := getCollidingKey(0)
	m.AllowN(key, 1)
	require.True(t, m.Reserve(new(waitqueue.Reservation), key, 1, tokenbucket.Never)) // creates the queue
	finishEviction := suspendAt(t, hook.EvictionSelected, func() { assert.True(t, m.AllowN(getCollidingKey(1), 1)) })
	// A Reserve acquires the queue as a waiter does, and is suspended before it changes the word.
	finishReserve := suspendAt(t, hook.Decided, func() { m.Reserve(new(waitqueue.Reservation), key, 1, tokenbucket.Never) })
	finishEviction()
	finishReserve()
	assert.Equal(t, 3*time.Hour, m.Take(key, 1).RetryAfter)
}

func TestSweepSkipsAHalfPublishedSplit(t *testing.T) {
	m := newTinyMap(conformance.MustParseLimit("0/s burst 5"))
	for client := range 3 {
		m.AllowN(getCollidingKey(client), 1) // as many as the first table takes
	}
	finishSweep := suspendAt(t, hook.Swept, m.Sweep)
	finishSplit := suspendAt(t, hook.Published, func() { m.AllowN(getCollidingKey(3), 1) })
	swept := make(chan struct{})
	go func() {
		finishSweep()
		close(swept)
	}()
	time.Sleep(10 * time.Millisecond) // the result holds either way; this lets Sweep reach the split
	finishSplit()
	select {
	case <-swept:
	case <-time.After(10 * time.Second):
		require.FailNow(t, "Sweep is stuck")
	}
}

func TestSuspendedRebuildLosesNothingAndBlocksOneTable(t *testing.T) {
	runAtEachStep(t, map[string]hook.Step{"sealed": hook.Sealed, "rebuilt": hook.Rebuilt}, func(t *testing.T, step hook.Step) {
		const clients = 40
		m := newTinyMap(conformance.MustParseLimit("0/s burst 10"))
		for client := range clients {
			m.AllowN(getCollidingKey(client), 1)
		}
		m.AllowN(getCollidingKey(clients+2), 1)
		m.Reset(getCollidingKey(clients + 2)) // a full bucket for Sweep to evict, under a hash that ends in 0
		finish := suspendAt(t, step, m.Sweep)
		var callers sync.WaitGroup
		for client := range clients {
			if key := getCollidingKey(client); key.Hi%2 == 1 {
				assert.True(t, m.AllowN(key, 2))
			} else {
				callers.Go(func() { assert.True(t, m.AllowN(key, 2)) })
			}
		}
		time.Sleep(5 * time.Millisecond) // the result holds either way; this lets them reach the seal
		finish()
		callers.Wait()
		for client := range clients {
			assert.Equal(t, 7.0, m.Tokens(getCollidingKey(client)))
		}
	})
}

func TestRefundWakesAWaiterThatArrivesDuringIt(t *testing.T) {
	runOnBucketAndMap(t, func(t *testing.T, newBucket conformance.Constructor) {
		b := tokenbucket.Must(newBucket(conformance.MustParseLimit("1/h burst 1")))
		b.Charge(2)
		finish := suspendAt(t, hook.Decided, func() { b.Refund(10) })
		served := make(chan error)
		go func() { served <- b.Wait(t.Context()) }()
		require.Eventually(t, func() bool { return b.Take(1).RetryAfter > 2*time.Hour }, time.Minute, time.Millisecond)
		finish()
		select {
		case err := <-served:
			require.NoError(t, err)
		case <-time.After(10 * time.Second):
			require.FailNow(t, "the refund did not wake the waiter")
		}
	})
}

func TestClaimThatLosesARaceRefundsTheOthers(t *testing.T) {
	limit := conformance.MustParseLimit("0/s burst 2")
	user, shared := tokenbucket.Must(sharded.NewStore(limit)), tokenbucket.Must(sharded.NewStore(limit))
	both := tokenbucket.All(user, shared)
	require.True(t, tokenbucket.Must(both.Take(t.Context(), "key", 1)).Allowed)
	// The call has checked user, and is suspended in its take from shared.
	finish := suspendAt(t, hook.Loaded, suspendAt(t, hook.Decided, func() {
		assert.False(t, tokenbucket.Must(both.Take(t.Context(), "key", 1)).Allowed)
	}))
	require.True(t, tokenbucket.Must(user.Take(t.Context(), "key", 1)).Allowed)
	finish()
	assert.Equal(t, 1, tokenbucket.Must(shared.Take(t.Context(), "key", 0)).Remaining)
}

func TestSuspendedCancelRefundsNothingOnceDue(t *testing.T) {
	runOnBucketAndMap(t, func(t *testing.T, newBucket conformance.Constructor) {
		clock, withClock := newClock()
		b := tokenbucket.Must(newBucket(tokenbucket.PerSecond(1, 10), withClock))
		require.True(t, b.AllowN(10))
		reservation, ok := b.Reserve(10, tokenbucket.Never)
		require.True(t, ok)
		finish := suspendAt(t, hook.Loaded, reservation.Cancel)
		clock.Advance(time.Minute)
		require.True(t, b.AllowN(10))
		b.Charge(1) // this debt is not the reservation's
		finish()
		assert.False(t, b.Allow())
	})
}
