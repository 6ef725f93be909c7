package redisbucket

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

const (
	// sharingDivisor is the timeout divided by the longest wait for another call's answer.
	sharingDivisor = 16
	// timerSlack is how late a timer usually fires, at most.
	timerSlack = 2 * time.Millisecond
)

// A bucketClaim is a request for n tokens of one bucket, and the state of its decision.
type bucketClaim struct {
	store    *baseStore
	limit    *scriptLimit
	key      string
	sum      fingerprint.Sum // of key
	n        int
	decision tokenbucket.Decision

	entry        *denialEntry // nil if the denial cache has none
	snapshot     *snapshot    // of entry
	cacheVersion uint64
	operation    *operation // nil unless the claim was sent
}

// hasBalance reports whether the decision depends on the stored balance.
func (c *bucketClaim) hasBalance() bool { return !c.limit.isBlocking() && !c.limit.isUnlimited() }

// A takeCall is one all-or-nothing call on different buckets of one transport. Its claims are
// passed separately, so that they stay on the stack.
type takeCall struct {
	checkOnly bool
	transport *transport
	timeout   time.Duration
	startedAt int64
}

// decideClaims sets the decision of each claim, or returns an error and the index of its claim.
//
// A recently denied key has a snapshot, which bounds its balance. The call is denied
// locally if that bound is too low. It is sent if the bound covers it and the calls in flight.
// Otherwise it waits for one of those, whose answer is a better bound.
func decideClaims(ctx context.Context, claims []bucketClaim, checkOnly bool) (failedIndex int, err error) {
	t := takeCall{checkOnly: checkOnly, transport: claims[0].store.transport, timeout: math.MaxInt64}
	t.startedAt = t.transport.clock.Exact()
	for i := range claims {
		t.timeout = min(t.timeout, claims[i].store.timeout)
	}
	scarcest, isDenied := t.decideFromCache(claims)
	switch {
	case isDenied:
		return 0, nil
	case scarcest == nil:
		return t.decideOnServer(ctx, claims)
	}
	return t.decideScarce(ctx, claims, scarcest)
}

// decideFromCache denies the call if the snapshots prove that it would be denied. Otherwise
// it returns the cached claim that can be repeated the fewest times, if there is one.
func (t *takeCall) decideFromCache(claims []bucketClaim) (scarcest *bucketClaim, isDenied bool) {
	areAllFresh, minRepeats := true, int64(math.MaxInt64)
	for i := range claims {
		c := &claims[i]
		isDenied = isDenied || !c.limit.canAdmit(c.n)
		if !c.hasBalance() {
			continue
		}
		c.entry, c.snapshot = c.store.denials.getEntry(c.sum, c.limit)
		areAllFresh = areAllFresh && c.entry != nil && c.snapshot.isFresh(t.startedAt)
		if c.entry != nil && c.n > 0 {
			maxTokens := c.snapshot.getMaxTokens(t.startedAt)
			isDenied = isDenied || maxTokens < int64(c.n)
			if repeats := maxTokens / int64(c.n); repeats < minRepeats {
				scarcest, minRepeats = c, repeats
			}
		}
	}
	if !isDenied || !areAllFresh {
		return scarcest, false
	}
	for i := range claims {
		c := &claims[i]
		var b balance
		allowed := c.limit.canAdmit(c.n)
		if c.hasBalance() {
			b = c.snapshot.getMinBalance(t.startedAt)
			allowed = allowed && (c.n == 0 || c.limit.burst-b.spent >= int64(c.n))
		}
		c.limit.fillDecision(&c.decision, b, c.n, allowed)
	}
	return nil, true
}

// decideScarce decides a call that has a claim on a recently denied key.
func (t *takeCall) decideScarce(ctx context.Context, claims []bucketClaim, scarcest *bucketClaim) (failedIndex int, err error) {
	var sharingExpired <-chan time.Time // nil until the first wait
	for scarcest != nil {
		entry, s := scarcest.entry, scarcest.snapshot
		n, maxTokens := min(int64(scarcest.n), s.limit.burst), s.getMaxTokens(t.startedAt)
		pendingTokens, answered := entry.startCall(s, maxTokens, n)
		var due <-chan time.Time
		if answered == nil {
			defer entry.finishCall(n)
			if len(claims) == 1 || pendingTokens > maxTokens {
				break
			}
			// The tokens may be up to a round trip from due. An early request wastes a read of
			// every bucket, so a combined call waits for the lower bound, unless the bucket could fill.
			delay := s.limit.getTimeUntil(s.getMinBalance(t.transport.clock.Exact()), pendingTokens)
			if delay == 0 || delay >= s.limit.getTimeToEarn(s.limit.burst-pendingTokens, 0)-timerSlack {
				break
			}
			due = time.After(delay)
		}
		if sharingExpired == nil {
			sharingExpired = time.After(t.timeout / sharingDivisor)
			var cancel context.CancelFunc
			ctx, cancel = withTimeout(ctx, t.timeout)
			defer cancel()
		}
		select {
		case <-answered:
			var isDenied bool
			if scarcest, isDenied = t.decideFromCache(claims); isDenied {
				return 0, nil
			}
		case <-due:
			scarcest = nil
		case <-sharingExpired:
			scarcest = nil
		case <-ctx.Done():
			return 0, getContextError(ctx)
		}
	}
	return t.decideOnServer(ctx, claims)
}

// decideOnServer sends the claims, and records the answer in the denial caches.
func (t *takeCall) decideOnServer(ctx context.Context, claims []bucketClaim) (failedIndex int, err error) {
	r := t.newRequest(ctx, claims)
	sentAt := t.transport.clock.Exact()
	if r != nil {
		if len(r.operations) > 1 && t.transport.isSharded.Load() {
			t.executeAcrossShards(ctx, claims, r.operations)
		} else if err = t.transport.execute(r, t.timeout); err == nil && len(r.operations) > 1 && isCrossSlot(r.operations[0].err) {
			t.executeAcrossShards(ctx, claims, r.operations)
		}
	}

	isDenied := false
	for i := range claims {
		c := &claims[i]
		var outcome result
		if c.operation != nil {
			if err != nil {
				return i, err
			}
			if outcome = c.operation.result; outcome.err != nil {
				return i, outcome.err
			}
		}
		c.limit.fillDecision(&c.decision, outcome.balance, c.n, c.limit.canAdmit(c.n) && !outcome.isDenied)
		isDenied = isDenied || !c.decision.Allowed
	}
	for i := range claims {
		if c := &claims[i]; c.hasBalance() && (isDenied || c.entry != nil) {
			s := &snapshot{c.limit, c.operation.balance, sentAt, t.transport.clock.Exact()}
			if c.entry != nil {
				c.entry.updateSnapshot(s)
			} else {
				c.store.denials.putEntry(c.sum, c.cacheVersion, s)
			}
		}
	}
	return 0, nil
}

// newRequest returns the operations of the claims that need the server, or nil if none does.
func (t *takeCall) newRequest(ctx context.Context, claims []bucketClaim) *request {
	code := opTake
	for i := range claims {
		if c := &claims[i]; t.checkOnly || !c.limit.canAdmit(c.n) {
			code = opCheck
		}
	}
	var r *request
	for i := range claims {
		c := &claims[i]
		if c.limit.isBlocking() || c.limit.isLocal {
			continue
		}
		if r == nil {
			r = &request{ctx: ctx}
			if r.operations = r.storage[:0]; len(claims) > len(r.storage) {
				r.operations = make([]operation, 0, len(claims))
			}
		}
		op := operation{redisKey: c.store.keys.getRedisKey(c.key), limit: c.limit, code: opAdjust}
		if c.limit.isUnlimited() {
			op.cost = resetCost
		} else if c.n > 0 && c.limit.canAdmit(c.n) {
			op.code, op.cost = code, int64(c.n)
		}
		r.operations = append(r.operations, op)
		c.operation = &r.operations[len(r.operations)-1]
		c.cacheVersion = c.store.denials.getStripe(c.sum).version.Load()
	}
	return r
}

// executeAcrossShards applies operations that no one script can. It checks them all in one
// round trip, and takes them in a second. If another caller wins a race between the two,
// the tokens that were taken are refunded in the background.
func (t *takeCall) executeAcrossShards(ctx context.Context, claims []bucketClaim, operations []operation) {
	ctx, cancel := withTimeout(ctx, t.timeout)
	defer cancel()
	requests := make([]*request, len(operations))
	executeEach := func(takeCode opcode) (areAllApplied bool) {
		for i, op := range operations {
			if op.code == opTake {
				op.code = takeCode
			}
			requests[i] = newRequest(ctx, op)
			t.transport.submit(requests[i], t.timeout)
		}
		areAllApplied = true
		for i, r := range requests {
			op := &operations[i]
			if err := r.wait(ctx); err != nil {
				op.result = result{err: err}
			} else {
				op.result = r.operations[0].result
			}
			areAllApplied = areAllApplied && !op.isDenied && op.err == nil
		}
		return areAllApplied
	}
	hasTakes := slices.ContainsFunc(operations, func(op operation) bool { return op.code == opTake })
	if !executeEach(opCheck) || !hasTakes || executeEach(opTake) {
		return
	}
	index := 0
	for i := range claims {
		c := &claims[i]
		if op := c.operation; op != nil {
			if op.code == opTake && !op.isDenied {
				if op.spent -= op.cost; op.spent <= 0 {
					op.balance = balance{}
				}
				go c.store.refundIfTaken(requests[index], c.sum)
			}
			index++
		}
	}
}

// refundIfTaken waits for the take in r, whose caller may have stopped waiting, and undoes it.
func (s *baseStore) refundIfTaken(r *request, sum fingerprint.Sum) {
	ctx, op := context.Background(), &r.operations[0]
	if r.wait(ctx) == nil && op.err == nil && !op.isDenied {
		// There is no caller to report an error to, and tokens that are lost admit nothing.
		_, _ = s.executeOperation(ctx, operation{redisKey: op.redisKey, limit: op.limit, code: opAdjust, cost: -op.cost})
		s.denials.invalidateEntry(sum)
	}
}
