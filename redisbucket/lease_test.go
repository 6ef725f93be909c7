package redisbucket

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

const leaseDuration = 100 * time.Millisecond

func newLeasedStore(t *testing.T, client *redis.Client, name string, limit tokenbucket.Limit, clock *exact.Clock) *Store {
	return useClock(newStore(t, client, name, limit, WithLeases(leaseDuration)), clock)
}

func findLease(s *Store) *lease { return s.leases.findLease(fingerprint.String("k"), nil) }

// takeAndSettle takes n tokens of the key "k", and waits for any fetch that this starts.
func takeAndSettle(t *testing.T, s *Store, n int) bool {
	d, err := s.Take(context.Background(), "k", n)
	if err != nil {
		t.Fatal(err)
	}
	if s.leases == nil {
		return d.Allowed
	}
	if l := findLease(s); l != nil {
		if block := l.current.Load(); d.Allowed && block.tokens.Load() <= block.lowWatermark {
			l.prefetchBlock() // does not depend on when its goroutine runs
		}
		for isFetching := true; isFetching; {
			l.mu.Lock()
			isFetching = l.isFetching
			l.mu.Unlock()
			if isFetching {
				time.Sleep(10 * time.Microsecond)
			}
		}
	}
	return d.Allowed
}

// warmLease makes the key "k" busy, and returns how many tokens that took.
func warmLease(t *testing.T, s *Store) int {
	const callCount = 200
	for range callCount {
		require.True(t, takeAndSettle(t, s, 1))
	}
	require.Positive(t, findLease(s).current.Load().tokens.Load())
	return callCount
}

func TestLeasesUseTheLimitWithFewScriptRuns(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	const rate, seconds = 20_000, 5
	client, limit := redistest.Start(t).Client(), tokenbucket.PerSecond(rate, rate)
	for _, callsPerMillisecond := range []int{2 * rate / 1000, rate / 1000 * 8 / 10} {
		clock, name, random := new(exact.Clock), newUniqueName(), rand.New(rand.NewPCG(1, 2))
		var processes []*Store
		for range 4 {
			processes = append(processes, newLeasedStore(t, client, name, limit, clock))
		}
		model, allowed, runsBefore := exact.NewModel(limit, exact.Tolerance{}), 0, countScriptRuns(t, client)
		for range seconds * 1000 {
			allowedBefore := allowed
			for range callsPerMillisecond {
				if takeAndSettle(t, processes[random.IntN(len(processes))], 1) {
					allowed++
				}
			}
			require.NoError(t, model.CheckAllow(allowed-allowedBefore, true))
			clock.Advance(time.Millisecond)
			model.Advance(time.Millisecond)
		}
		calls, scriptRuns := seconds*1000*callsPerMillisecond, countScriptRuns(t, client)-runsBefore
		t.Logf("%d calls, %d allowed, %d script runs", calls, allowed, scriptRuns)
		assert.GreaterOrEqual(t, allowed, min(calls*99/100, (1+seconds)*rate*98/100))
		assert.LessOrEqual(t, scriptRuns, calls/20)
	}
}

func TestLeasedTokensPlusTheBalanceNeverExceedBurst(t *testing.T) {
	t.Parallel()
	client, limit := redistest.Start(t).Client(), tokenbucket.PerSecond(100_000, 200_000)
	for _, idleTime := range []time.Duration{0, 50 * time.Millisecond, leaseDuration - time.Microsecond, leaseDuration, time.Second} {
		clock, name := new(exact.Clock), newUniqueName()
		leased, unleased := newLeasedStore(t, client, name, limit, clock), useClock(newStore(t, client, name, limit), clock)
		warmLease(t, leased)
		clock.Advance(idleTime)
		allowed := mustTake(t, unleased, "k", 0).Remaining
		require.True(t, mustTake(t, unleased, "k", allowed).Allowed)
		for takeAndSettle(t, leased, 1) {
			allowed++
		}
		assert.LessOrEqual(t, allowed, limit.Burst, idleTime)
		assert.GreaterOrEqual(t, allowed, limit.Burst-limit.Burst/16, idleTime)
	}
}

func TestLeaseTermStartsBeforeItsRequestIsSent(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := newLeasedStore(t, client, "api", tokenbucket.PerSecond(1000, 100_000), clock)
	client.AddHook(commandHook(func(cmd redis.Cmder) {
		if c, ok := cmd.(*command); ok && c.requests[0].operations[0].code == opLease {
			clock.Advance(leaseDuration)
		}
	}))
	for range busyCallCount {
		takeAndSettle(t, s, 1)
	}
	before := countScriptRuns(t, client)
	assert.True(t, takeAndSettle(t, s, 1))
	assert.Equal(t, before+1, countScriptRuns(t, client), "the block had expired on arrival")
}

// Not parallel: its load would starve the other tests of CPU.
func TestLeasesKeepTheBoundInEveryWindow(t *testing.T) {
	redistest.SkipIfShort(t)
	const rate, burst, duration = 20_000, 10_000, 2 * time.Second
	server := redistest.Start(t)
	type admission struct {
		startedAt, endedAt time.Duration
		n                  int
	}
	processes := []struct {
		opts              []Option
		latency, lifetime time.Duration
		maxIdleTime       time.Duration
		maxCost           int
	}{
		{[]Option{WithLeases(leaseDuration)}, 0, duration, 600 * time.Millisecond, 1},
		{[]Option{WithLeases(10 * time.Millisecond)}, 0, duration, 600 * time.Millisecond, 5},
		{[]Option{WithLeases(leaseDuration)}, 0, duration / 3, 0, 1}, // is killed with tokens leased
		{[]Option{WithLeases(leaseDuration)}, 5 * time.Millisecond, duration, 900 * time.Millisecond, 3},
		{[]Option{WithLeases(leaseDuration)}, 50 * time.Millisecond, duration, 0, 1},
		{nil, 0, duration, 300 * time.Millisecond, burst},
	}
	var mu sync.Mutex
	var admissions []admission
	origin := time.Now()
	runConcurrently(t, len(processes), func(i int) error {
		var network redistest.Network
		p := processes[i]
		network.DelayScripts(p.latency)
		client := server.NewClient(&redis.Options{Dialer: network.Dial})
		defer client.Close()
		s := newStore(t, client, "api", tokenbucket.PerSecond(rate, burst), p.opts...)
		runConcurrently(t, 8, func(int) error {
			for time.Since(origin) < p.lifetime {
				a := admission{startedAt: time.Since(origin), n: 1 + rand.N(p.maxCost)}
				d, err := s.Take(t.Context(), "k", a.n)
				if a.endedAt = time.Since(origin); err != nil {
					return err
				}
				if d.Allowed {
					mu.Lock()
					admissions = append(admissions, a)
					mu.Unlock()
				} else {
					time.Sleep(min(time.Millisecond+rand.N(p.maxIdleTime+1), p.lifetime-a.endedAt))
				}
			}
			return nil
		})
		return nil
	})

	// A call that starts and ends within a window was admitted in it.
	slices.SortFunc(admissions, func(a, b admission) int { return cmp.Compare(a.endedAt, b.endedAt) })
	require.NotEmpty(t, admissions)
	const maxClockRatio = 1.001 // the server reads the wall clock, which may be slewed
	for start := time.Duration(0); start < duration; start += 2 * time.Millisecond {
		total := 0
		for _, a := range admissions {
			if a.startedAt >= start {
				if total += a.n; float64(total) > burst+rate*maxClockRatio*(a.endedAt-start+time.Microsecond).Seconds() {
					t.Fatalf("%d tokens were admitted from %v to %v", total, start, a.endedAt)
				}
			}
		}
	}
}

func TestQuietKeysTakeNoLease(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	limit := tokenbucket.PerSecond(10, 10_000)
	leased, unleased := newLeasedStore(t, client, "a", limit, clock), useClock(newStore(t, client, "b", limit), clock)
	for range 200 {
		require.Equal(t, mustTake(t, unleased, "k", 1), mustTake(t, leased, "k", 1))
		clock.Advance(leaseDuration / (busyCallCount - 2))
	}
	assert.Nil(t, findLease(leased))
}

func TestKeyThatBecomesQuietLosesItsLease(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := newLeasedStore(t, client, "api", newQuota(10_000), clock)
	used := warmLease(t, s)
	for range 20 {
		clock.Advance(leaseDuration / 4)
		takeAndSettle(t, s, 1)
		used++
	}
	assert.Nil(t, findLease(s))
	assert.InDelta(t, 10_000-used-10_000/32, mustTake(t, s, "k", 0).Remaining, 10_000/32, "at most two blocks are lost")
}

func TestOneExpensiveCallDoesNotSizeTheFirstBlock(t *testing.T) {
	t.Parallel()
	const burst, largeCost = 12_800, 100
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := newLeasedStore(t, client, "api", newQuota(burst), clock)
	for range busyCallCount - 1 {
		require.True(t, takeAndSettle(t, s, 1))
	}
	require.True(t, takeAndSettle(t, s, largeCost))
	clock.Advance(leaseDuration)
	const demand = busyCallCount - 1 + largeCost
	wastedTokens := burst - demand - mustTake(t, s, "k", 0).Remaining
	assert.LessOrEqual(t, wastedTokens, demand/blocksPerTerm+1)
}

func TestUnsuitableLimitsTakeNoLease(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	for _, limit := range []tokenbucket.Limit{tokenbucket.PerSecond(0, 10_000), tokenbucket.PerSecond(1e6, 10_000), newQuota(100), tokenbucket.Unlimited()} {
		s := newLeasedStore(t, client, newUniqueName(), limit, new(exact.Clock))
		for range 2 * busyCallCount {
			require.True(t, takeAndSettle(t, s, 1))
		}
		assert.Nil(t, findLease(s), limit)
	}
}

func TestCallLargerThanABlockFailsNoOtherCall(t *testing.T) {
	t.Parallel()
	const tokenCount = 2_000_000
	block := &leaseBlock{expiresAt: 1}
	block.tokens.Store(tokenCount)
	failureCount := 0
	runConcurrently(t, 2, func(i int) error {
		for range tokenCount {
			if i == 0 {
				block.tryTake(tokenCount+1, 0)
			} else if _, ok := block.tryTake(1, 0); !ok {
				failureCount++
			}
		}
		return nil
	})
	assert.Zero(t, failureCount)
}

func TestLeasedQuotaIsAdmittedInFull(t *testing.T) {
	t.Parallel()
	s := newLeasedStore(t, redistest.Start(t).Client(), "api", newQuota(10_000), new(exact.Clock))
	allowed := 0
	for takeAndSettle(t, s, 3) {
		allowed += 3
	}
	assert.InDelta(t, 10_000-2, allowed, 2)
}

func TestChangesShowAtOnceLocallyAndWithinATermElsewhere(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	for name, change := range map[string]func(*Store) error{
		"Pause":    func(s *Store) error { return s.Pause(t.Context(), "k", time.Hour) },
		"SetLimit": func(s *Store) error { return s.SetLimit(newQuota(0)) },
	} {
		clock, limit := new(exact.Clock), tokenbucket.PerSecond(1000, 100_000)
		local, remote := newLeasedStore(t, client, name, limit, clock), newLeasedStore(t, client, name, limit, clock)
		warmLease(t, local)
		warmLease(t, remote)
		require.NoError(t, change(local))
		assert.False(t, takeAndSettle(t, local, 1), name)
		assert.True(t, takeAndSettle(t, remote, 1), name)
		clock.Advance(leaseDuration)
		assert.Equal(t, name != "Pause", takeAndSettle(t, remote, 1), name)
	}
}

func TestLeaseIsNotReusedAfterItsLimitIsRestored(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	limit := tokenbucket.PerSecond(1000, 100_000)
	s := newLeasedStore(t, client, "api", limit, clock)
	warmLease(t, s)
	require.NoError(t, s.SetLimit(tokenbucket.PerSecond(1e6, limit.Burst)))
	require.NoError(t, s.WaitN(t.Context(), "k", 1))
	clock.Advance(leaseDuration / 2)
	require.NoError(t, s.SetLimit(limit))
	require.NoError(t, s.WaitN(t.Context(), "k", limit.Burst))
	allowed := limit.Burst
	for takeAndSettle(t, s, 1) {
		allowed++
	}
	assert.Equal(t, limit.Burst, allowed)
}

func TestExpiredLeasesAreEvictedForNewKeys(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	s := newLeasedStore(t, client, "api", newQuota(10_000), clock)
	group := s.leases.getGroup(fingerprint.String("k"))
	for i := range group {
		l := &lease{sum: fingerprint.String(strconv.Itoa(i))}
		l.expiresAt.Store(int64(leaseDuration))
		group[i].Store(l)
	}
	for range 2 * busyCallCount {
		require.True(t, takeAndSettle(t, s, 1))
	}
	require.Nil(t, findLease(s), "the group is full, so the key is served without a lease")
	clock.Advance(leaseDuration)
	warmLease(t, s)
}

// Not parallel: AllocsPerRun counts every goroutine.
func TestLeaseAdmissionNeedsNoAllocationLockOrServer(t *testing.T) {
	server := redistest.Start(t)
	s := newLeasedStore(t, server.Client(), "api", tokenbucket.PerSecond(1e6, 1e7), new(exact.Clock))
	for findLease(s) == nil || findLease(s).current.Load().tokens.Load() < 1000 {
		require.True(t, takeAndSettle(t, s, 1))
	}
	server.Kill()
	l, ctx := findLease(s), t.Context()
	l.mu.Lock()
	defer l.mu.Unlock()
	assert.Zero(t, testing.AllocsPerRun(400, func() {
		if d, err := s.Take(ctx, "k", 1); err != nil || !d.Allowed {
			t.Error(d, err)
		}
	}))
}
