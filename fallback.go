package tokenbucket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// ErrUnreadableBucket is matched by the error of a [Store] that works, but cannot
// decode what it holds for one key. A [Fallback] returns it and counts no outage.
var ErrUnreadableBucket = errors.New("unreadable bucket")

// recheckTimeout bounds the check of a primary's balance that follows a timeout.
const recheckTimeout = 250 * time.Millisecond

// A Fallback is a [Store] that answers from a backup while its primary fails. It is a
// circuit breaker, with one breaker for each partition if the primary is a [Partitioner]:
// a dead node of a cluster moves only its own keys.
//
// The backup answers the call that fails, and later calls go directly to it. About once a
// second, as long as calls arrive, the primary is probed in the background with a Take of 0.
// When it responds, calls return to it. Balances are not copied between the stores, so each
// allows a Burst of its own.
//
// Three kinds of error do not by themselves start an outage:
//
//   - A timeout, since this process may have been stopped or starved of CPU. The outage
//     starts if a probe also fails while the process is running. Until then, a Take that
//     times out is denied if the primary reports within 250 ms that the tokens are missing,
//     and is otherwise answered by the backup.
//   - The end of the caller's context. That call fails, and starts a probe. The outage starts
//     if the probe fails, or if for a second every probe is slower than every caller's
//     deadline. Deadlines of 20 ms or less do not count, and a caller whose deadline is long
//     enough always uses a slow primary.
//   - An error about one call, which is returned: [ErrUnreadableBucket],
//     [errors.ErrUnsupported], the errors of [Wait], or a failed lookup of a tier or a limit.
type Fallback struct {
	primary, backup Store
	resolvesPrimary bool                     // the primary delegates keys to other stores, as Tiers does
	resolvedStores  *resolvedCache[Fallback] // results of Resolve; nil if neither store delegates keys
	shared          *fallbackState
}

// fallbackState is shared by a Fallback and those that its Resolve returns.
type fallbackState struct {
	breakers       breakerSet
	lastStoreByKey routeCache // tells Refund which store admitted a key

	syncBackupLimit bool       // SetLimit also applies to the backup
	setLimitMu      sync.Mutex // keeps concurrent calls of SetLimit from leaving two different limits
}

// NewFallback returns a store that uses primary when it can and backup when it cannot.
// The backup is usually a local limiter; an [Unlimited] one fails open. It panics if
// either store is nil.
//
// Unless it is nil, onChange is called with the cause when calls first move to the backup,
// and with nil when all are back on the primary. Its calls do not overlap. It must return
// promptly and must not use the store.
func NewFallback(primary, backup Store, onChange func(cause error)) *Fallback {
	if primary == nil || backup == nil {
		panic("tokenbucket: NewFallback needs a primary and a backup")
	}
	f := &Fallback{
		primary:         primary,
		backup:          backup,
		resolvesPrimary: needsResolve(primary),
		shared: &fallbackState{
			breakers:        breakerSet{onChange: onChange, startTimer: time.After},
			syncBackupLimit: isSameLimit(getStoreLimit(primary), getStoreLimit(backup)),
		},
	}
	if f.resolvesPrimary || needsResolve(backup) {
		f.resolvedStores = new(resolvedCache[Fallback])
	}
	return f
}

// Take removes n tokens from key's bucket in the primary or, during an outage, in the backup.
func (f *Fallback) Take(ctx context.Context, key string, n int) (d Decision, err error) {
	var call primaryCall
	if err := f.startPrimaryCall(ctx, key, &call, nil); err != nil {
		return Decision{}, err
	}
	usesBackup := call.outageCause != nil
	if !usesBackup {
		err = d.setResult(call.store.Take(ctx, key, n))
		if err != nil || f.shared.breakers.loadStates() != nil { // otherwise there is nothing to record
			usesBackup = call.recordResult(ctx, d.Allowed && n > 0, err)
		}
		// An unconfirmed timeout must not give a drained key a second Burst. The Take may
		// have been charged, so the primary is only checked, and not asked to take again.
		if usesBackup && call.isUnconfirmedTimeout(err) {
			if denial, isDenied := recheckClaim(ctx, Claim{call.store, key, n}); isDenied {
				return denial, nil
			}
		}
	}
	if usesBackup {
		d, err = f.backup.Take(ctx, key, n)
	}
	if err != nil {
		return Decision{}, err
	}
	if d.Allowed && n > 0 {
		f.shared.lastStoreByKey.storeRoute(key, usesBackup)
	}
	return d, nil
}

// recheckClaim reports whether claim's store denies it within recheckTimeout.
func recheckClaim(ctx context.Context, claim Claim) (d Decision, isDenied bool) {
	ctx, cancel := context.WithTimeout(ctx, recheckTimeout)
	defer cancel()
	d, err := checkClaim(ctx, claim)
	return d, err == nil && !d.Allowed
}

// WaitN is [Wait] on the primary or, during an outage, on the backup.
func (f *Fallback) WaitN(ctx context.Context, key string, n int) error {
	if n < 0 { // the primary's error for it would count as a failure
		return fmt.Errorf("tokenbucket: WaitN: n = %d is negative", n)
	}
	usedBackup, err := f.callWithFallback(ctx, key, n > 0, func(store Store) error { return Wait(ctx, store, key, n) })
	if err == nil && n > 0 {
		f.shared.lastStoreByKey.storeRoute(key, usedBackup)
	}
	return err
}

// Charge removes n tokens from key's bucket in the primary or, during an outage, in the backup.
func (f *Fallback) Charge(ctx context.Context, key string, n int) error {
	if n <= 0 {
		return nil
	}
	_, err := f.callWithFallback(ctx, key, true, func(store Store) error { return store.Charge(ctx, key, n) })
	return err
}

// Refund returns n tokens to the store that admitted key's last Take. That store is known
// for a few thousand recent keys; for others it is the one that a Take would use now.
// Tokens taken from a primary that is down are not refunded to the backup: Refund fails.
func (f *Fallback) Refund(ctx context.Context, key string, n int) error {
	if n <= 0 {
		return nil
	}
	refund := func(store Store) error { return store.Refund(ctx, key, n) }
	usedBackup, isKnown := f.shared.lastStoreByKey.loadRoute(key)
	if isKnown && usedBackup {
		return refund(f.backup)
	}
	if isKnown {
		_, err := f.callPrimary(ctx, key, true, refund)
		return err
	}
	_, err := f.callWithFallback(ctx, key, true, refund)
	return err
}

// Reset fills key's bucket in both stores. It fails if either is not a [Resetter], or if
// the primary is down.
func (f *Fallback) Reset(ctx context.Context, key string) error {
	for _, store := range []Store{f.primary, f.backup} {
		if _, ok := store.(Resetter); !ok {
			return newUnsupportedError(store, "Reset")
		}
	}
	_, err := f.callPrimary(ctx, key, false, func(store Store) error { return resetKey(ctx, store, key) })
	return errors.Join(resetKey(ctx, f.backup, key), err)
}

// Pause is [Pause] on both stores, so that an outage does not end the pause. A backup that
// cannot pause is skipped. During an outage only the backup is paused, and Pause fails if
// it cannot be.
func (f *Fallback) Pause(ctx context.Context, key string, duration time.Duration) error {
	pause := func(store Store) error { return Pause(ctx, store, key, duration) }
	usesBackup, primaryErr := f.callPrimary(ctx, key, false, pause)
	if primaryErr != nil && !usesBackup {
		return primaryErr
	}
	if err := pause(f.backup); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return primaryErr
}

// Limit returns the primary's limit, or the zero Limit if the primary is not a [LimitGetter].
func (f *Fallback) Limit() Limit { return getStoreLimit(f.primary) }

// SetLimit changes the primary's limit, and the backup's too if both had the same rate and
// Burst when the Fallback was made. A backup with a limit of its own, such as Unlimited or
// one machine's share, keeps it.
func (f *Fallback) SetLimit(limit Limit) error {
	f.shared.setLimitMu.Lock()
	defer f.shared.setLimitMu.Unlock()
	if err := setStoreLimit(f.primary, limit); err != nil || !f.shared.syncBackupLimit {
		return err
	}
	return setStoreLimit(f.backup, limit)
}

// Sweep sweeps each of the two stores that is a [Sweeper].
func (f *Fallback) Sweep() {
	sweepStore(f.primary)
	sweepStore(f.backup)
}

// Resolve implements [Resolver]. It returns key's tier in the primary, or else in the backup,
// and a Fallback of the two resolved stores that shares the breakers of f.
func (f *Fallback) Resolve(ctx context.Context, key string) (tier string, store Store, err error) {
	if f.resolvedStores == nil {
		return "", f, nil
	}
	primaryTier, primary, err := Resolve(ctx, f.primary, key)
	if err != nil {
		return "", nil, err
	}
	backupTier, backup, err := Resolve(ctx, f.backup, key)
	if err != nil { // only a call that uses the backup should fail, and that call resolves it again
		backupTier, backup = "", f.backup
	}
	resolved := f.resolvedStores.findStore(func(cached *Fallback) bool {
		return (!f.resolvesPrimary || isSameStore(cached.primary, primary)) &&
			(isSameStore(cached.backup, backup) || !needsResolve(f.backup))
	})
	if resolved == nil {
		resolved = &Fallback{primary: primary, backup: backup, shared: f.shared}
		f.resolvedStores.addStore(resolved)
	}
	return cmp.Or(primaryTier, backupTier), resolved, nil
}

// Partition implements [Partitioner] with the primary's partitions.
func (f *Fallback) Partition(key string) string { return getPartition(f.primary, key) }

// CanTakeWith implements [ClaimTaker]. It accepts a Fallback, a [Tiers] and the result of [All].
func (f *Fallback) CanTakeWith(other Store) bool { return isComposite(other) }

// IsRemote implements [ClaimTaker]. It reports whether either store is remote.
func (f *Fallback) IsRemote() bool { return isRemote(f.primary) || isRemote(f.backup) }

// TakeClaims implements [ClaimTaker], as [TakeEach] does.
func (f *Fallback) TakeClaims(ctx context.Context, claims []Claim, decisions []Decision, checkOnly bool) (failedIndex int, err error) {
	return takeClaims(ctx, claims, decisions, nil, checkOnly)
}

// callWithFallback runs operation on the primary and, if that is down, on the backup.
// isWrite is passed to recordResult.
func (f *Fallback) callWithFallback(ctx context.Context, key string, isWrite bool, operation func(Store) error) (usedBackup bool, err error) {
	if usedBackup, err = f.callPrimary(ctx, key, isWrite, operation); usedBackup {
		err = operation(f.backup)
	}
	return usedBackup, err
}

// callPrimary runs operation on the primary unless its breaker is open, and records the result.
// usesBackup reports whether err is a failure of the primary that the backup may cover.
func (f *Fallback) callPrimary(ctx context.Context, key string, isWrite bool, operation func(Store) error) (usesBackup bool, err error) {
	var call primaryCall
	if err := f.startPrimaryCall(ctx, key, &call, nil); err != nil {
		return false, err
	}
	if call.outageCause != nil {
		return true, call.outageCause
	}
	err = operation(call.store)
	return call.recordResult(ctx, isWrite, err), err
}

// A primaryCall is one use of the primary, from the check of its breaker to the result.
type primaryCall struct {
	shared        *fallbackState
	store         Store // the primary, resolved for key
	key           string
	partition     string
	timeout       time.Duration // from the start of the call to its context's deadline, or Never
	observedState *breakerState // the partition's breaker at the start of the call
	outageCause   error         // not nil if the breaker is open, so that the call must skip the primary
}

// startPrimaryCall resolves the primary for key, checks its breaker, and fills in call.
// probeDeadline is passed to probeIfDue.
func (f *Fallback) startPrimaryCall(ctx context.Context, key string, call *primaryCall, probeDeadline *time.Time) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	call.shared, call.store, call.key = f.shared, f.primary, key
	if f.resolvesPrimary {
		if call.store, err = resolveStore(ctx, f.primary, key); err != nil {
			return err
		}
	}
	call.partition, call.timeout = getPartition(call.store, key), getTimeLeft(ctx)

	state := f.shared.breakers.loadState(call.partition)
	if state.isOpen() {
		state = f.shared.breakers.probeIfDue(ctx, call.partition, state, probeDeadline)
	}
	if state.isOpen() && !state.slowProbes.isLatencyBelow(call.timeout) && !isBlocked(call.store) {
		call.outageCause = state.cause
	}
	call.observedState = state
	return nil
}

// isBlocked reports whether store has a limit with Burst 0. Such a store denies without its
// server, and a backup with a limit of its own must not admit the call instead.
func isBlocked(store Store) bool {
	limit := getStoreLimit(store)
	return limit.Burst == 0 && limit != Limit{}
}

// recordResult updates the breaker with the call's result, and reports whether the backup
// should answer instead. isWrite says that the call, if it succeeded, changed a bucket:
// only such a call closes a half-open breaker.
func (c *primaryCall) recordResult(ctx context.Context, isWrite bool, err error) (usesBackup bool) {
	breakers := &c.shared.breakers
	if err == nil || isNonOutageError(err) {
		breakers.recordResponse(c.partition, c.observedState, c.timeout, isWrite && err == nil)
		return false
	}
	target := newProbeTarget(ctx, c.store, c.key)
	switch {
	case getTimeLeft(ctx) <= 0: // not ctx.Err(): a socket with the same deadline may expire first
		breakers.startProbe(c.partition, c.observedState, target, c.timeout)
		return false // a caller must not be able to select the backup with a short deadline
	case ctx.Err() != nil: // canceled
		breakers.startProbe(c.partition, c.observedState, target, noExpiredCall)
		return false
	case isTimeout(err) && c.observedState.isClosed(): // the probe confirms it
		breakers.startProbe(c.partition, c.observedState, target, noExpiredCall)
	default:
		breakers.transitionState(c.partition, c.observedState, newOpenState(target, err))
	}
	return true
}

// isUnconfirmedTimeout reports whether err is a timeout that has not opened the call's breaker.
func (c *primaryCall) isUnconfirmedTimeout(err error) bool {
	return isTimeout(err) && c.shared.breakers.loadState(c.partition).isClosed()
}

// getTimeLeft returns the time until ctx's deadline, or Never if it has none.
func getTimeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return Never
}
