package bucketstate

import (
	"math"
	"math/big"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	maxLag = 500 * time.Nanosecond
	year   = 365 * 24 * time.Hour
)

func newScale(limit Limit) *Scale {
	s := new(Scale)
	s.Init(limit, 0, maxLag)
	return s
}

func TestLaggingReadingHidesNoWholeToken(t *testing.T) {
	s := newScale(Limit{1, time.Hour, 10})
	const now = 1e6
	nine, _ := s.At(now).Decide(s.FullWord(), 1)
	lagging := s.At(now - 400).Read(nine)
	require.Less(t, lagging.Tokens(), 9.0)
	require.True(t, lagging.IsNearWholeToken())
	assert.Equal(t, 9.0, lagging.CorrectClockLag(now).Tokens())
	assert.Less(t, lagging.CorrectClockLag(now-1).Tokens(), 9.0, "not yet earned")
}

func TestDenialWithinClockLagIsNotFinal(t *testing.T) {
	s := newScale(Limit{1, time.Second, 1})
	empty, _ := s.At(0).Decide(s.FullWord(), 1)
	confirmed, _ := s.At(0).Apply(empty, Take(1), false)
	for early, expected := range map[time.Duration]Outcome{0: Granted, 1: Retry, maxLag: Retry, 3 * maxLag: Insufficient} {
		instant := s.At(int64(time.Second - early))
		_, fast := instant.Decide(confirmed, 1)
		_, slow := instant.Apply(confirmed, Take(1), true)
		assert.Equal(t, expected, fast, "%v early", early)
		assert.NotEqual(t, Insufficient, slow.Outcome, "%v early", early)
	}
}

// The reading is older than the word by any amount, as when the counter is read before a load completes.
func TestStaleReadingNeverDeniesAvailableTokens(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, limit := range []Limit{{10, 1, 1000}, {1, 100, 20}, {1, time.Microsecond, 3}, {1, time.Second, 2}} {
		s := newScale(limit)
		w, now, changedAt, denials := s.FullWord(), int64(time.Hour), int64(0), 0
		for range 20000 {
			now += random.Int64N(int64(limit.Per)/int64(limit.Refill) + 1)
			var result Result
			if w, result = s.At(now).Apply(w, Take(1+random.IntN(min(limit.Burst, 12))), false); result.Outcome == Granted {
				changedAt = now
			}
			n, reading := 1+random.IntN(1+random.IntN(limit.Burst)), now-random.Int64N(1<<random.IntN(40))
			hasTokens := s.At(max(reading, changedAt)).Read(w).Remaining() >= n
			if _, outcome := s.At(reading).Decide(w, n); outcome == Insufficient {
				require.False(t, hasTokens, "limit %v, n = %d", limit, n)
				denials++
			}
			if random.IntN(50) == 0 {
				w, _ = s.At(now).Apply(w, Add(int64(limit.Burst)), false)
				changedAt = now
			}
		}
		assert.Positive(t, denials, "limit %v", limit)
	}
}

func TestCapBalanceIsExactAndIgnoresALaggingReading(t *testing.T) {
	s := newScale(Limit{7, 13 * time.Second, 5})
	for _, pause := range []time.Duration{1, time.Second, 3 * year} {
		w, _ := s.At(12345).Apply(s.FullWord(), CapBalance(1, -pause), false)
		assert.Equal(t, pause, s.At(12345).Read(w).TimeUntilTokens(1))
	}
	w, _ := s.At(0).Apply(s.FullWord(), CapBalance(1, -Never), false)
	assert.Equal(t, s.maxDebt, s.At(0).Read(w).Debt())
	_, result := s.At(0).Apply(s.FullWord(), CapBalance(1, -time.Second), true)
	assert.Equal(t, Retry, result.Outcome)
}

func FuzzArithmetic(f *testing.F) {
	for _, seed := range [][3]int64{{10, 13e9, 1}, {1000, 1, 1 << 48}, {1, int64(year), 1 << 48}, {0, 1, 5}, {1, int64(year), 18}, {1e9 + 1, 1e9, 3}} {
		for _, end := range []uint64{0, 12345678901, math.MaxUint64} {
			f.Add(seed[0], seed[1], seed[2], end, end, uint64(1))
			f.Add(seed[0], seed[1], seed[2], end, ^end, end)
		}
	}
	f.Fuzz(func(t *testing.T, refill, per, burst int64, when, spent, tokens uint64) {
		limit := Limit{int(refill), time.Duration(per), int(min(burst, math.MaxInt))}
		rate := float64(limit.Refill) / float64(per)
		if per <= 0 || limit.Burst <= 0 || burst > 1<<48 || rate > 1000 || rate != 0 && rate < 1/float64(year) {
			t.Skip("not a valid, finite limit")
		}
		s := newScale(limit)
		now := int64(min(when, s.maxElapsed-1))
		instant := s.At(now)
		state := State{s, uint64(now), s.burst - int64(min(spent, uint64(s.burst+s.toUnits(s.maxDebt))))}
		w, n := instant.pack(state.balance), int(min(tokens, uint64(limit.Burst)))

		require.Less(t, w, Sealed, "the level overflows into the seal")
		require.Equal(t, state, instant.Read(w), "pack and Read disagree")

		exact := new(big.Int).Mul(big.NewInt(now), big.NewInt(int64(limit.Refill)))
		exact.Quo(exact.Lsh(exact, uint(s.fractionBits)), big.NewInt(per))
		earned, _ := s.countEarned(uint64(now))
		require.Contains(t, []int64{0, 1}, earned-exact.Int64(), "countEarned differs from the exact rate")

		applied, result := instant.Apply(w, Take(n), false)
		if result.Outcome == Insufficient {
			w = applied // it may have the drained flag
		}
		if next, outcome := instant.Decide(w, n); s.CanUseFastPath(now, n) && outcome != Retry {
			require.Equal(t, result.Outcome, outcome, "Decide and Apply disagree")
			require.Equal(t, applied, next)
		}

		if wait := state.TimeUntilFull(); wait > 0 && uint64(wait) < s.maxElapsed-uint64(now) {
			require.False(t, s.At(now+int64(wait)-1).Read(w).IsFull())
			require.True(t, s.At(now+int64(wait)).Read(w).IsFull())
		}

		var next Scale
		next.InitAfter(s, limit, now, maxLag)
		moved := next.At(now).Read(s.Rescale(w, now, 0, &next))
		require.Equal(t, state.balance, moved.balance, "moving the origin changes the balance")
		require.Equal(t, state.TimeUntilFull(), moved.TimeUntilFull())
	})
}
