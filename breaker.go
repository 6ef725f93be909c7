package tokenbucket

// This file is the circuit breaker of a Fallback. Each partition of the primary has one:
//
//	closed    → open       a call fails, other than by a timeout; a probe fails; probes stay slow
//	open      → half-open  a probe succeeds in time
//	half-open → closed     a write succeeds
//	half-open → open       a call or a probe fails; probes stay slow
//
// Only a write closes a breaker, because a server that is out of memory or read-only
// still answers probes and denials.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/callerror"
)

const (
	probeInterval    = time.Second           // from a failure to the next probe
	probeTimeout     = time.Second           // for a primary with no timeout of its own
	probeWaitTimeout = 20 * time.Millisecond // how long the call that starts a due probe waits for it

	// A breaker opens after minSlowProbeCount consecutive slow probes that span minSlowDuration.
	// A probe is slow if it outlasts the timeout of a call whose deadline expired, unless
	// that timeout is at most minExpiredCallTimeout.
	minSlowProbeCount     = 3
	minSlowDuration       = time.Second
	minExpiredCallTimeout = 20 * time.Millisecond
	noExpiredCall         = 0

	// stallCheckInterval is the period of the timer whose lateness shows that this process is not running.
	stallCheckInterval = 20 * time.Millisecond
)

type breakerStatus uint8

const (
	breakerClosed   breakerStatus = iota // calls use the primary
	breakerOpen                          // calls use the backup
	breakerHalfOpen                      // calls use the primary, but the outage is not over
)

// A breakerState is immutable apart from isProbing. A nil one is closed.
type breakerState struct {
	status     breakerStatus
	cause      error     // set while open
	probeAt    time.Time // set while open
	target     probeTarget
	slowProbes slowProbes
	isProbing  atomic.Bool
}

func (s *breakerState) isClosed() bool { return s == nil || s.status == breakerClosed }
func (s *breakerState) isOpen() bool   { return s != nil && s.status == breakerOpen }

func newOpenState(target probeTarget, cause error) *breakerState {
	return &breakerState{
		status:  breakerOpen,
		cause:   fmt.Errorf("tokenbucket: the primary store is down: %w", cause),
		probeAt: time.Now().Add(probeInterval),
		target:  target,
	}
}

// A probeTarget is the call that failed. Probes repeat it, since other keys may still work.
type probeTarget struct {
	ctx   context.Context // for its values, which may select a tier or a limit
	store Store
	key   string
}

// newProbeTarget returns a target that stays valid after the call has returned.
func newProbeTarget(ctx context.Context, store Store, key string) probeTarget {
	return probeTarget{context.WithoutCancel(ctx), store, strings.Clone(key)}
}

// slowProbes describes the latest consecutive probes that were slower than expiredCallTimeout.
type slowProbes struct {
	count              int
	firstAt, lastAt    time.Time
	latency            time.Duration // of the last
	expiredCallTimeout time.Duration // the longest timeout of a call whose deadline expired
}

// isLatencyBelow reports whether the primary is slow, but fast enough for a call with this timeout.
func (s *slowProbes) isLatencyBelow(timeout time.Duration) bool {
	return s.count > 0 && s.latency < timeout
}

// A breakerSet holds the breakers of one Fallback.
type breakerSet struct {
	onChange   func(cause error)
	startTimer func(time.Duration) <-chan time.Time // time.After, except in tests

	mu sync.Mutex // serializes writes of states, and calls of onChange
	// states is copied on write. It has no entry for a healthy partition, and is nil if all are.
	states atomic.Pointer[map[string]*breakerState]
}

func (b *breakerSet) loadStates() map[string]*breakerState {
	if states := b.states.Load(); states != nil {
		return *states
	}
	return nil
}

func (b *breakerSet) loadState(partition string) *breakerState {
	if states := b.states.Load(); states != nil {
		return (*states)[partition]
	}
	return nil
}

// transitionState sets partition's breaker to next if it is still in the expected state, so
// the result of a slow call cannot overwrite a newer one. All closed states count as equal.
func (b *breakerSet) transitionState(partition string, expected, next *breakerState) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if current := b.loadState(partition); current == expected || current.isClosed() && expected.isClosed() {
		b.storeStateLocked(partition, next)
	}
}

// compareAndSwapState sets partition's breaker to next if it is exactly expected.
func (b *breakerSet) compareAndSwapState(partition string, expected, next *breakerState) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	isCurrent := b.loadState(partition) == expected
	if isCurrent {
		b.storeStateLocked(partition, next)
	}
	return isCurrent
}

// storeStateLocked calls onChange if the first breaker has opened, or the last has closed.
func (b *breakerSet) storeStateLocked(partition string, next *breakerState) {
	before, after := b.loadStates(), map[string]*breakerState{}
	maps.Copy(after, before)
	if after[partition] = next; next == nil {
		delete(after, partition)
	}
	if len(after) == 0 {
		b.states.Store(nil)
	} else {
		b.states.Store(&after)
	}
	switch wasOutage, isOutage := hasOutage(before), hasOutage(after); {
	case b.onChange == nil || wasOutage == isOutage:
	case isOutage:
		b.onChange(next.cause)
	default:
		b.onChange(nil)
	}
}

func hasOutage(states map[string]*breakerState) bool {
	for _, state := range states {
		if !state.isClosed() {
			return true
		}
	}
	return false
}

// recordResponse notes that the primary has answered a call that started in observedState
// and had timeout until its deadline.
func (b *breakerSet) recordResponse(partition string, observedState *breakerState, timeout time.Duration, didWrite bool) {
	states := b.loadStates()
	if states == nil { // a range over a nil map still starts an iterator
		return
	}
	for name, state := range states {
		var isRecovered bool
		switch slow := &state.slowProbes; {
		case name != partition:
			// After a failover no key maps to the old partition, so no call would close its breaker.
			isRecovered = didWrite && !time.Now().Before(state.probeAt) && getPartition(state.target.store, state.target.key) != name
		case state.isClosed():
			// A response alone may come from a cache, and does not show that the server is fast.
			isRecovered = slow.isLatencyBelow(timeout) || slow.count > 0 && time.Since(slow.lastAt) > probeInterval
		default:
			isRecovered = didWrite && state == observedState
		}
		if isRecovered {
			b.compareAndSwapState(name, state, nil)
		}
	}
}

// probeIfDue returns the state of a breaker that was open. If a probe is due it waits briefly
// for it, so that a primary that recovered while no calls arrived answers the first one.
// If waitDeadline is not nil, it holds the end of the first such wait, so that the Fallbacks
// of one TakeAll wait once in total.
func (b *breakerSet) probeIfDue(ctx context.Context, partition string, state *breakerState, waitDeadline *time.Time) *breakerState {
	now := time.Now()
	if now.Before(state.probeAt) {
		return state
	}
	if done := b.startProbe(partition, state, state.target, noExpiredCall); done != nil {
		timeout := probeWaitTimeout
		if waitDeadline != nil {
			if waitDeadline.IsZero() {
				*waitDeadline = now.Add(timeout)
			}
			timeout = waitDeadline.Sub(now)
		}
		select {
		case <-done:
		case <-ctx.Done():
		case <-time.After(timeout):
		}
	}
	return b.loadState(partition)
}

// startProbe probes target in the background, and returns a channel that is closed once the
// breaker has the result. It returns nil if a probe is running, or if observedState is stale.
// expiredCallTimeout is that of the call that missed its deadline, or noExpiredCall.
func (b *breakerSet) startProbe(partition string, observedState *breakerState, target probeTarget, expiredCallTimeout time.Duration) <-chan struct{} {
	state := b.loadState(partition)
	if state != observedState && (!state.isClosed() || !observedState.isClosed()) || state != nil && state.isProbing.Load() {
		return nil
	}
	if state == nil {
		if state = (&breakerState{target: target}); !b.compareAndSwapState(partition, nil, state) {
			return nil
		}
	}
	// A state is probed once: the probe's result always replaces it.
	if !state.isProbing.CompareAndSwap(false, true) {
		return nil
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		b.compareAndSwapState(partition, state, state.getNextState(target, b.runProbe(target), expiredCallTimeout))
	}()
	return done
}

type probeResult struct {
	err       error // nil if the primary responded, even with an error about the one call
	latency   time.Duration
	stallTime time.Duration // the part of latency in which this process was stopped or had no CPU
}

func (b *breakerSet) runProbe(target probeTarget) (result probeResult) {
	ctx, cancel := context.WithTimeout(target.ctx, probeTimeout)
	defer cancel()
	start, done := time.Now(), make(chan error, 1)
	go func() {
		_, err := target.store.Take(ctx, target.key, 0)
		done <- err
	}()
	for isDone := false; !isDone; {
		select {
		case result.err = <-done:
			isDone = true
		case <-b.startTimer(stallCheckInterval):
		}
		latency := time.Since(start)
		result.stallTime += max(latency-result.latency-stallCheckInterval, 0)
		result.latency = latency
	}
	if isNonOutageError(result.err) {
		result.err = nil
	}
	return result
}

// getNextState returns the state that follows s after a probe. It is never s itself.
func (s *breakerState) getNextState(target probeTarget, probe probeResult, expiredCallTimeout time.Duration) *breakerState {
	slow := s.slowProbes
	slow.expiredCallTimeout = max(slow.expiredCallTimeout, expiredCallTimeout)
	wasStalled := probe.stallTime > probe.latency/2
	switch {
	case wasStalled && !s.isOpen() && (probe.err == nil || isTimeout(probe.err)):
		slow = s.slowProbes // the probe measured this process, and not the primary
	case probe.err != nil:
		return newOpenState(target, probe.err)
	case slow.expiredCallTimeout <= minExpiredCallTimeout || probe.latency <= slow.expiredCallTimeout:
		slow = slowProbes{}
	default:
		slow.lastAt, slow.latency = time.Now(), probe.latency
		if slow.count++; slow.count == 1 {
			slow.firstAt = slow.lastAt
		}
		if slow.count >= minSlowProbeCount && slow.lastAt.Sub(slow.firstAt) >= minSlowDuration {
			next := newOpenState(target, fmt.Errorf("its latency of %v exceeds the callers' timeout of %v: %w",
				slow.latency.Round(time.Millisecond), slow.expiredCallTimeout.Round(time.Millisecond), context.DeadlineExceeded))
			next.slowProbes = slow
			return next
		}
	}
	switch {
	case !s.isClosed():
		return &breakerState{status: breakerHalfOpen, target: target, slowProbes: slow}
	case slow.count > 0:
		return &breakerState{status: breakerClosed, target: target, slowProbes: slow}
	}
	return nil
}

// callErrors come from a store that works.
var callErrors = []error{
	ErrUnreadableBucket, ErrUnknownTier, errors.ErrUnsupported,
	ErrExceedsBurst, ErrWouldExceedDeadline, ErrExhausted, ErrTooManyWaiters,
}

// isNonOutageError reports whether err is about one call or one key, and so no sign of an outage.
func isNonOutageError(err error) bool {
	return callerror.Is(err) || slices.ContainsFunc(callErrors, func(target error) bool { return errors.Is(err, target) })
}

func isTimeout(err error) bool {
	type timeoutError interface {
		error
		Timeout() bool
	}
	timeoutErr, ok := errors.AsType[timeoutError](err)
	return ok && timeoutErr.Timeout()
}
