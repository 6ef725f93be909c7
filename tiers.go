package tokenbucket

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/callerror"
)

// ErrUnknownTier is the error for a key whose tier is not among the current ones.
var ErrUnknownTier = errors.New("tokenbucket: unknown tier")

// A TierStore holds the buckets of one tier. The Store types of packages sharded and
// redisbucket are TierStores, and so is a [Fallback].
type TierStore interface {
	Store
	LimitSetter
}

// Tiers is a [Store] that gives each key the limit of its tier. It suits a few named
// plans; for a limit per customer, see sharded.NewPerKeyStore and redisbucket.NewPerKey.
// Every call looks up the key's tier, and goes to that tier's store.
//
// A client has a bucket in each tier it has been in, and no bucket is ever
// replaced. So a client that leaves a tier and returns finds the balance it left,
// plus what that tier refilled meanwhile. The same holds when the tier itself is
// removed, blocked or made unlimited, and later restored.
type Tiers struct {
	tierOf   func(ctx context.Context, key string) (string, error)
	newStore func(tier string, limit Limit) (TierStore, error)
	table    atomic.Pointer[tierTable]

	mu     sync.Mutex           // serializes Update, and guards states
	states map[string]tierState // every store ever made, by tier
}

// A tierState is a tier's store, and the limit that it was last given.
type tierState struct {
	store TierStore
	limit Limit
}

// A tierTable is an immutable set of tiers.
type tierTable struct {
	hints    [64]*tierEntry // by getHintIndex; finds most of a few tiers without hashing the name
	byName   map[string]*tierEntry
	isRemote bool
	isLocal  bool // every entry has a backend
}

type tierEntry struct {
	name         string
	store        Store
	needsResolve bool
	backend      *bucketmap.Backend // nil unless store is of package sharded, or unlimited
}

func newTierTable(entries []tierEntry) *tierTable {
	table := &tierTable{byName: make(map[string]*tierEntry, len(entries)), isLocal: true}
	for i := range entries {
		entry := &entries[i]
		table.hints[table.getHintIndex(entry.name)], table.byName[entry.name] = entry, entry
		table.isRemote = table.isRemote || isRemote(entry.store)
		table.isLocal = table.isLocal && entry.backend != nil
	}
	return table
}

// getHintIndex requires a name that is not empty.
func (t *tierTable) getHintIndex(name string) uint {
	return (uint(len(name)) + 3*uint(name[0]) + 5*uint(name[len(name)-1])) % uint(len(t.hints))
}

// findEntry returns nil for an unknown name.
func (t *tierTable) findEntry(name string) *tierEntry {
	if name == "" {
		return nil
	}
	if entry := t.hints[t.getHintIndex(name)]; entry == nil || entry.name == name {
		return entry
	}
	return t.byName[name]
}

// NewTiers returns a store with the given limit for each named tier.
//
// tierOf returns a key's tier. It runs on every call, with that call's context.
// newStore makes the store of one tier, once for each name, and not until the tier
// has a limit other than [Unlimited].
func NewTiers[S TierStore](
	limits map[string]Limit,
	tierOf func(ctx context.Context, key string) (tier string, err error),
	newStore func(tier string, limit Limit) (S, error),
) (*Tiers, error) {
	if tierOf == nil {
		return nil, errors.New("tokenbucket: NewTiers: tierOf is nil")
	}
	if newStore == nil {
		return nil, errors.New("tokenbucket: NewTiers: newStore is nil")
	}
	t := &Tiers{
		tierOf:   tierOf,
		newStore: func(tier string, limit Limit) (TierStore, error) { return newStore(tier, limit) },
		states:   make(map[string]tierState, len(limits)),
	}
	if err := t.Update(limits); err != nil {
		return nil, err
	}
	return t, nil
}

// Update replaces the whole set of tiers, and is safe under traffic. A changed
// limit keeps each balance, as SetLimit does.
//
// Every limit is validated and every new store made before anything changes, so
// after an error the tiers are as they were. If a store refuses a valid limit,
// which none in this module does, those already changed are rolled back.
//
// The store of a tier that is removed, blocked or unlimited is kept for its
// balances. If it is a [Sweeper], each Update sweeps it to release memory.
func (t *Tiers) Update(limits map[string]Limit) error {
	if len(limits) == 0 {
		return errors.New("tokenbucket: limits is empty: there are no tiers")
	}
	t.mu.Lock()
	defer t.mu.Unlock()

	entries := make([]tierEntry, 0, len(limits))
	changed := map[string]tierState{}
	getUnlimitedBackend := sync.OnceValue(bucketmap.NewUnlimitedBackend) // one for all unlimited tiers

	for _, tier := range slices.Sorted(maps.Keys(limits)) { // sorted, so that the error is deterministic
		store, err := t.prepareTier(tier, limits[tier], changed)
		if err != nil {
			return fmt.Errorf("tier %q: %w", tier, err)
		}
		entry := tierEntry{tier, store, needsResolve(store), bucketmap.FindBackend(store)}
		if limits[tier] == Unlimited() {
			entry.backend = getUnlimitedBackend()
		}
		entries = append(entries, entry)
	}
	if err := t.applyLimits(changed); err != nil {
		return err
	}
	t.table.Store(newTierTable(entries))

	for tier, state := range t.states {
		if limits[tier] != state.limit || state.limit.Burst == 0 {
			sweepStore(state.store)
		}
	}
	return nil
}

// prepareTier returns the store that will serve tier, and adds it to changed if it needs
// a SetLimit. It modifies nothing that is in use.
func (t *Tiers) prepareTier(tier string, limit Limit, changed map[string]tierState) (Store, error) {
	if tier == "" {
		return nil, errors.New("tokenbucket: the name is empty") // a failed lookup must not name a tier
	}
	if err := limit.Validate(); err != nil {
		return nil, err
	}
	// Passing Unlimited to the tier's store would fill all its buckets.
	if limit == Unlimited() {
		return unlimitedStore{}, nil
	}
	state, exists := t.states[tier]
	if !exists {
		store, err := t.newStore(tier, limit)
		if err != nil {
			return nil, err
		}
		state = tierState{store, limit}
		t.states[tier] = state // kept even if the update fails, so that it is never made again
	}
	if state.limit != limit {
		changed[tier] = tierState{state.store, limit}
	}
	return state.store, nil
}

// applyLimits sets the limits of all the changed tiers, or of none.
func (t *Tiers) applyLimits(changed map[string]tierState) error {
	var applied []tierState
	for tier, state := range changed {
		if err := state.store.SetLimit(state.limit); err != nil {
			for _, previous := range applied {
				err = errors.Join(err, previous.store.SetLimit(previous.limit))
			}
			return fmt.Errorf("tier %q: %w", tier, err)
		}
		applied = append(applied, t.states[tier])
	}
	maps.Copy(t.states, changed)
	return nil
}

func (t *Tiers) findTier(ctx context.Context, key string) (*tierEntry, error) {
	tableBeforeLookup := t.table.Load()
	name, err := t.tierOf(ctx, key)
	if err != nil {
		return nil, callerror.Mark(fmt.Errorf("tokenbucket: finding the tier: %w", err))
	}
	if entry := t.table.Load().findEntry(name); entry != nil {
		return entry, nil
	}
	// The result of tierOf may predate the client's move out of a tier since removed.
	if entry := tableBeforeLookup.findEntry(name); entry != nil {
		return entry, nil
	}
	return nil, fmt.Errorf("%w %.100q", ErrUnknownTier, name)
}

// findBackend returns the Backend of key's tier. It returns nil, without looking up the tier,
// if some tier has none.
func (t *Tiers) findBackend(ctx context.Context, key string) (*bucketmap.Backend, error) {
	if !t.table.Load().isLocal {
		return nil, nil
	}
	entry, err := t.findTier(ctx, key)
	if err != nil {
		return nil, err
	}
	return entry.backend, nil
}

// Resolve returns key's tier and the store that serves it now. A Refund or Charge on
// that store reaches the bucket that its Take did, even if the client has changed tier
// in between.
func (t *Tiers) Resolve(ctx context.Context, key string) (tier string, store Store, err error) {
	entry, err := t.findTier(ctx, key)
	if err != nil {
		return "", nil, err
	}
	if !entry.needsResolve {
		return entry.name, entry.store, nil
	}
	if store, err = resolveStore(ctx, entry.store, key); err != nil {
		return "", nil, err
	}
	return entry.name, store, nil
}

// Take removes n tokens from key's bucket in its tier if at least n are available.
func (t *Tiers) Take(ctx context.Context, key string, n int) (d Decision, _ error) {
	entry, err := t.findTier(ctx, key)
	if err == nil {
		err = d.setResult(entry.store.Take(ctx, key, n))
	}
	return d, err
}

// Refund returns n tokens to key's bucket in its current tier.
func (t *Tiers) Refund(ctx context.Context, key string, n int) error {
	return t.callTier(ctx, key, func(store Store) error { return store.Refund(ctx, key, n) })
}

// Charge removes n tokens from key's bucket in its current tier, even into debt.
func (t *Tiers) Charge(ctx context.Context, key string, n int) error {
	return t.callTier(ctx, key, func(store Store) error { return store.Charge(ctx, key, n) })
}

// Reset fills key's bucket in its current tier. It fails if that tier's store is not a [Resetter].
func (t *Tiers) Reset(ctx context.Context, key string) error {
	return t.callTier(ctx, key, func(store Store) error { return resetKey(ctx, store, key) })
}

// WaitN is [Wait] in the tier that key is in when the wait starts.
func (t *Tiers) WaitN(ctx context.Context, key string, n int) error {
	return t.callTier(ctx, key, func(store Store) error { return Wait(ctx, store, key, n) })
}

// Pause is [Pause] in key's current tier.
func (t *Tiers) Pause(ctx context.Context, key string, duration time.Duration) error {
	return t.callTier(ctx, key, func(store Store) error { return Pause(ctx, store, key, duration) })
}

func (t *Tiers) callTier(ctx context.Context, key string, call func(Store) error) error {
	entry, err := t.findTier(ctx, key)
	if err != nil {
		return err
	}
	return call(entry.store)
}

// Sweep sweeps every tier's store that is a [Sweeper], including those of removed tiers.
func (t *Tiers) Sweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, state := range t.states {
		sweepStore(state.store)
	}
}

// CanTakeWith implements [ClaimTaker]. It accepts a Tiers, a [Fallback] and the result of [All].
func (t *Tiers) CanTakeWith(other Store) bool { return isComposite(other) }

// IsRemote implements [ClaimTaker]. It reports whether any tier's store is remote.
func (t *Tiers) IsRemote() bool { return t.table.Load().isRemote }

// TakeClaims implements [ClaimTaker], as [TakeEach] does.
func (t *Tiers) TakeClaims(ctx context.Context, claims []Claim, decisions []Decision, checkOnly bool) (failedIndex int, err error) {
	return takeClaims(ctx, claims, decisions, nil, checkOnly)
}

// unlimitedStore serves the tiers whose limit is Unlimited. It has no buckets.
type unlimitedStore struct{}

func (unlimitedStore) Take(_ context.Context, _ string, n int) (Decision, error) {
	if n < 0 {
		return Decision{Remaining: math.MaxInt, RetryAfter: Never, Limit: Unlimited()}, nil
	}
	return Decision{Allowed: true, Remaining: math.MaxInt, Limit: Unlimited()}, nil
}

func (unlimitedStore) Refund(context.Context, string, int) error { return nil }
func (unlimitedStore) Charge(context.Context, string, int) error { return nil }
func (unlimitedStore) Reset(context.Context, string) error       { return nil }

func (unlimitedStore) Pause(_ context.Context, _ string, duration time.Duration) error {
	if duration <= 0 {
		return nil
	}
	return fmt.Errorf("tokenbucket: Pause of duration = %v in an unlimited tier: %w", duration, errors.ErrUnsupported)
}
