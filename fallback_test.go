package tokenbucket_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

var errPrimaryDown = errors.New("connection refused")

// A primaryFault decides how a call to a faultyPrimary ends.
type primaryFault func(ctx context.Context, key string, n int) error

func refuseConnection(context.Context, string, int) error { return errPrimaryDown }

// respondAfter answers after delay with err, unless the context ends first.
func respondAfter(delay time.Duration, err error) primaryFault {
	return func(ctx context.Context, _ string, _ int) error {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(delay):
			return err
		}
	}
}

type faultyPrimary struct {
	*sharded.Store
	fault atomic.Pointer[primaryFault]
	calls atomic.Int64
}

func (p *faultyPrimary) applyFault(ctx context.Context, key string, n int) error {
	p.calls.Add(1)
	if fault := p.fault.Load(); fault != nil && *fault != nil {
		return (*fault)(ctx, key, n)
	}
	return nil
}

func (p *faultyPrimary) Take(ctx context.Context, key string, n int) (tokenbucket.Decision, error) {
	if err := p.applyFault(ctx, key, n); err != nil {
		return tokenbucket.Decision{}, err
	}
	return p.Store.Take(ctx, key, n)
}

func (p *faultyPrimary) Refund(ctx context.Context, key string, n int) error {
	if err := p.applyFault(ctx, key, n); err != nil {
		return err
	}
	return p.Store.Refund(ctx, key, n)
}

func (p *faultyPrimary) Charge(ctx context.Context, key string, n int) error {
	if err := p.applyFault(ctx, key, n); err != nil {
		return err
	}
	return p.Store.Charge(ctx, key, n)
}

func (p *faultyPrimary) Reset(ctx context.Context, key string) error {
	if err := p.applyFault(ctx, key, 0); err != nil {
		return err
	}
	return p.Store.Reset(ctx, key)
}

// A fallbackFixture has a primary of 100 tokens and a backup of 10, which never refill.
type fallbackFixture struct {
	*tokenbucket.Fallback
	t       *testing.T
	primary *faultyPrimary
	backup  *sharded.Store

	changeLog
}

func runWithFallback(t *testing.T, test func(t *testing.T, r *fallbackFixture)) {
	synctest.Test(t, func(t *testing.T) {
		r := &fallbackFixture{
			t:       t,
			primary: &faultyPrimary{Store: tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(0, 100)))},
			backup:  tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(0, 10))),
		}
		r.Fallback = tokenbucket.NewFallback(r.primary, r.backup, r.recordChange)
		test(t, r)
		time.Sleep(time.Minute) // the bubble then fails if a probe is still running
	})
}

func (r *fallbackFixture) setFault(fault primaryFault) { r.primary.fault.Store(&fault) }

// takeUsesBackup takes n tokens, and reports which store answered.
func (r *fallbackFixture) takeUsesBackup(key string, n int) bool {
	r.t.Helper()
	d, err := r.Take(r.t.Context(), key, n)
	require.NoError(r.t, err)
	return d.Limit == r.backup.Limit()
}

// getBalances returns what the primary and the backup hold for the key "k".
func (r *fallbackFixture) getBalances() [2]int {
	return [2]int{
		tokenbucket.Must(r.primary.Store.Take(r.t.Context(), "k", 0)).Remaining,
		tokenbucket.Must(r.backup.Take(r.t.Context(), "k", 0)).Remaining,
	}
}

func TestFallbackConforms(t *testing.T) {
	for name, fault := range map[string]primaryFault{"primary up": nil, "primary down": refuseConnection} {
		t.Run(name, func(t *testing.T) {
			conformance.RunStore(t, conformance.StoreSubject{
				New: func(_ *testing.T, limit tokenbucket.Limit, clock *exact.Clock) (conformance.Store, error) {
					backup, err := sharded.NewStore(limit, tokenbucket.WithClock(clock.Now))
					if err != nil {
						return nil, err
					}
					primary := &faultyPrimary{Store: tokenbucket.Must(sharded.NewStore(limit, tokenbucket.WithClock(clock.Now)))}
					primary.fault.Store(&fault)
					return resetsDespiteOutage{tokenbucket.NewFallback(primary, backup, nil)}, nil
				},
				Tolerance:   exact.InMemory,
				RetriesWait: true,
			})
		})
	}
}

// resetsDespiteOutage drops the error with which Reset says that it reached only the backup.
type resetsDespiteOutage struct{ *tokenbucket.Fallback }

func (s resetsDespiteOutage) Reset(ctx context.Context, key string) error {
	if err := s.Fallback.Reset(ctx, key); !errors.Is(err, errPrimaryDown) {
		return err
	}
	return nil
}

func TestFallbackReportsTheStartAndEndOfAnOutage(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		assert.False(t, r.takeUsesBackup("k", 1))
		r.assertChanges(t)

		r.setFault(refuseConnection)
		for range 5 {
			assert.True(t, r.takeUsesBackup("k", 1))
			time.Sleep(time.Second)
		}
		require.NoError(t, r.Charge(t.Context(), "k", 2))
		r.assertChanges(t, errPrimaryDown)

		r.setFault(nil)
		time.Sleep(time.Second)
		assert.False(t, r.takeUsesBackup("k", 1))
		r.assertChanges(t, errPrimaryDown, nil)
		assert.Equal(t, [2]int{98, 3}, r.getBalances())
	})
}

func TestFallbackDelaysOnlyTheCallThatFails(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		r.setFault(respondAfter(500*time.Millisecond, errPrimaryDown))
		assert.True(t, r.takeUsesBackup("k", 1))
		for range 1000 {
			start := time.Now()
			require.True(t, r.takeUsesBackup("k", 1))
			require.LessOrEqual(t, time.Since(start), 20*time.Millisecond)
			time.Sleep(10 * time.Millisecond)
		}
		assert.InDelta(t, 7, r.primary.calls.Load(), 1, "a probe each second and a half")
	})
}

func TestFallbackSkipsProbeForStaleState(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		r.setFault(func(ctx context.Context, key string, _ int) error {
			if key == "slow" {
				r.takeUsesBackup("k", 1) // the outage begins while this call is under way
				<-ctx.Done()
			}
			return errPrimaryDown
		})
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err := r.Take(ctx, "slow", 1)
		require.ErrorIs(t, err, errPrimaryDown)
		synctest.Wait()
		assert.EqualValues(t, 2, r.primary.calls.Load())
	})
}

func TestFallbackReturnsToASlowPrimary(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		r.setFault(refuseConnection)
		r.takeUsesBackup("k", 1)
		r.setFault(respondAfter(300*time.Millisecond, nil))
		time.Sleep(time.Second)
		assert.True(t, r.takeUsesBackup("k", 1))
		time.Sleep(time.Second)
		assert.False(t, r.takeUsesBackup("k", 1))
	})
}

func TestFallbackDoesNotFlapOnAPartlyFailingPrimary(t *testing.T) {
	for name, fails := range map[string]func(key string, n int) bool{
		"only peeks work": func(_ string, n int) bool { return n > 0 },
		"one key fails":   func(key string, _ int) bool { return key == "k" },
	} {
		t.Run(name, func(t *testing.T) {
			runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
				r.setFault(func(_ context.Context, key string, n int) error {
					if fails(key, n) {
						return errPrimaryDown
					}
					return nil
				})
				for range 5 {
					assert.True(t, r.takeUsesBackup("k", 1))
					time.Sleep(time.Second)
					assert.True(t, r.takeUsesBackup("other", 1))
				}
				r.assertChanges(t, errPrimaryDown)
			})
		})
	}
}

func TestFallbackRefundsWhereTheTakeWent(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		require.NoError(t, r.backup.Charge(t.Context(), "k", 2))
		r.takeUsesBackup("k", 5)
		r.setFault(refuseConnection)
		require.True(t, r.takeUsesBackup("k", 0))
		require.ErrorIs(t, r.Refund(t.Context(), "k", 1), errPrimaryDown)
		assert.Equal(t, [2]int{95, 8}, r.getBalances(), "the backup gets no refund")

		r.takeUsesBackup("k", 5)
		r.setFault(nil)
		time.Sleep(time.Second)
		require.False(t, r.takeUsesBackup("k", 0))
		require.NoError(t, r.Refund(t.Context(), "k", 2))
		assert.Equal(t, [2]int{95, 5}, r.getBalances())

		r.takeUsesBackup("k", 3)
		require.NoError(t, r.Refund(t.Context(), "k", 1))
		assert.Equal(t, [2]int{93, 5}, r.getBalances())
	})
}

func TestFallbackCountsNoOutageForOneCallersContext(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		r.setFault(respondAfter(5*time.Millisecond, nil))
		shortCtx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		d, err := r.Take(shortCtx, "k", 1)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assert.False(t, d.Allowed)
		_, err = r.Take(shortCtx, "k", 1)
		require.ErrorIs(t, err, context.DeadlineExceeded, "it had ended before the call")

		cancelled, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Millisecond, cancel)
		d, err = r.Take(cancelled, "k", 1)
		require.ErrorIs(t, err, context.Canceled)
		assert.False(t, d.Allowed)

		assert.False(t, r.takeUsesBackup("k", 1))
		r.assertChanges(t)
	})
}

func TestFallbackDetectsAnOutageBehindShortDeadlines(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		r.setFault(respondAfter(time.Hour, nil))
		failed := 0
		for range 100 {
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			if _, err := r.Take(ctx, "k", 1); err != nil {
				failed++
			}
			cancel()
		}
		r.assertChanges(t, context.DeadlineExceeded)
		assert.Less(t, failed, 25, "only until the probe times out")
		assert.Less(t, r.primary.calls.Load(), int64(25))
	})
}

func TestFallbackCountsNoDenialAsRecovery(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		r.setFault(func(_ context.Context, _ string, n int) error {
			if n == 1 { // a full server refuses only what it must write
				return errPrimaryDown
			}
			return nil
		})
		for range 3 {
			assert.True(t, r.takeUsesBackup("k", 1))
			time.Sleep(2 * time.Second)
			assert.False(t, r.takeUsesBackup("k", 101))
		}
		r.assertChanges(t, errPrimaryDown)
	})
}

func TestFallbackAroundTiersCountsNoOutageForAFailedLookup(t *testing.T) {
	type plan struct{}
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		tiers := tokenbucket.Must(tokenbucket.NewTiers(map[string]tokenbucket.Limit{"free": r.primary.Limit()},
			func(ctx context.Context, _ string) (string, error) {
				if tier, ok := ctx.Value(plan{}).(string); ok {
					return tier, nil
				}
				return "", errors.ErrUnsupported
			},
			func(string, tokenbucket.Limit) (*faultyPrimary, error) { return r.primary, nil }))
		f, free := tokenbucket.NewFallback(tiers, r.backup, nil), context.WithValue(t.Context(), plan{}, "free")
		answeredBy := func() tokenbucket.Limit { return tokenbucket.Must(f.Take(free, "k", 1)).Limit }

		_, err := f.Take(context.WithValue(t.Context(), plan{}, "gold"), "k", 1)
		require.ErrorIs(t, err, tokenbucket.ErrUnknownTier)
		_, err = f.Take(t.Context(), "k", 1)
		require.ErrorIs(t, err, errors.ErrUnsupported)
		assert.Equal(t, r.primary.Limit(), answeredBy())

		r.setFault(refuseConnection)
		assert.Equal(t, r.backup.Limit(), answeredBy())
		r.setFault(nil)
		time.Sleep(2 * time.Second)
		assert.Equal(t, r.primary.Limit(), answeredBy())
	})
}

func TestFallbackCountsNoOutageForOneUnreadableBucket(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		r.setFault(func(_ context.Context, key string, _ int) error {
			if key == "bad" {
				return fmt.Errorf("key %s: %w", key, tokenbucket.ErrUnreadableBucket)
			}
			return nil
		})
		_, err := r.Take(t.Context(), "bad", 1)
		require.ErrorIs(t, err, tokenbucket.ErrUnreadableBucket)
		assert.False(t, r.takeUsesBackup("good", 1))
		r.assertChanges(t)
	})
}

func TestFallbackReportsAnOutageOnceAndIgnoresStaleResults(t *testing.T) {
	runWithFallback(t, func(t *testing.T, r *fallbackFixture) {
		r.setFault(func(ctx context.Context, key string, n int) error {
			if key == "0" {
				return respondAfter(100*time.Millisecond, nil)(ctx, key, n)
			}
			return respondAfter(time.Millisecond, errPrimaryDown)(ctx, key, n)
		})
		var callers errgroup.Group
		for i := range 50 {
			callers.Go(func() error {
				_, err := r.Take(t.Context(), strconv.Itoa(i), 1)
				return err
			})
		}
		require.NoError(t, callers.Wait())
		r.assertChanges(t, errPrimaryDown)
	})
}

func TestFallbackFailsWhenBothStoresDo(t *testing.T) {
	broken, fault := &faultyPrimary{Store: tokenbucket.Must(sharded.NewStore(tokenbucket.Unlimited()))}, primaryFault(refuseConnection)
	broken.fault.Store(&fault)
	d, err := tokenbucket.NewFallback(broken, broken, nil).Take(t.Context(), "k", 1)
	require.ErrorIs(t, err, errPrimaryDown)
	assert.False(t, d.Allowed)
}

func TestFallbackSetLimitMovesOnlyABackupThatMatched(t *testing.T) {
	first, second := tokenbucket.PerSecond(10, 10), tokenbucket.PerSecond(20, 20)
	share := tokenbucket.PerSecond(2, 2)
	for before, after := range map[tokenbucket.Limit]tokenbucket.Limit{first: second, tokenbucket.PerMinute(600, 10): second, tokenbucket.PerSecond(10, 9): tokenbucket.PerSecond(10, 9), share: share, tokenbucket.Unlimited(): tokenbucket.Unlimited()} {
		primary, backup := tokenbucket.Must(sharded.NewStore(first)), tokenbucket.Must(sharded.NewStore(before))
		store := tokenbucket.NewFallback(primary, backup, nil)
		require.NoError(t, store.SetLimit(tokenbucket.Unlimited()))
		require.NoError(t, store.SetLimit(second))
		assert.Equal(t, second, primary.Limit())
		assert.Equal(t, second, store.Limit())
		assert.Equal(t, after, backup.Limit())
	}
}

func TestFallbackNamesAMissingMethod(t *testing.T) {
	local := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(1, 1)))
	store := tokenbucket.NewFallback(struct{ tokenbucket.Store }{local}, local, nil)
	require.ErrorIs(t, store.SetLimit(tokenbucket.Unlimited()), errors.ErrUnsupported)
	require.ErrorIs(t, store.Reset(t.Context(), "k"), errors.ErrUnsupported)
	assert.PanicsWithValue(t, "tokenbucket: NewFallback needs a primary and a backup", func() { tokenbucket.NewFallback(local, nil, nil) })
}
