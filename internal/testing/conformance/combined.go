package conformance

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

var combinedCases = []testCase{
	{"CombinedDenialTakesNothing", keyed, runInBothOrders("2/min burst 2", "1/s burst 1", func(p *fixturePair) {
		require.True(p.first, p.takeBoth(key, 1, key, 1).Allowed)
		require.False(p.first, p.takeBoth(key, 1, key, 1).Allowed)
		p.advance(time.Second)
		require.True(p.first, p.takeBoth(key, 1, key, 1).Allowed)
	})},
	{"CombinedDenialReportsTheLongestWait", keyed, runInBothOrders("1/min burst 1", "1/s burst 1", func(p *fixturePair) {
		p.takeBoth(key, 1, key, 1)
		p.first.requireDelay(time.Minute, p.takeBoth(key, 1, key, 1).RetryAfter)
		require.Equal(p.first, tokenbucket.Never, p.takeBoth(key, 1, key, 2).RetryAfter)
	})},
	{"CombinedWithUnlimitedOrBlocked", keyed, func(t *testing.T, s subject) {
		for limit, isAllowed := range map[string]bool{"unlimited": true, "0/s": false} {
			runInBothOrders("1/h burst 5", limit, func(p *fixturePair) {
				require.Equal(t, isAllowed, p.takeBoth(key, 2, key, 1).Allowed)
			})(t, s)
		}
	}},
	{"DeniedFloodCausesNoOtherDenial", keyed, runInBothOrders("1/h burst 20", "1/h burst 1", func(p *fixturePair) {
		const floodCount, otherCount = 8, 19
		require.True(p.first, p.takeBoth("shared", 1, "flooder", 1).Allowed)
		require.Equal(p.first, otherCount, RunConcurrently(p.first, floodCount+otherCount, func(id int) (int, error) {
			if id < floodCount {
				return countAllowedClaims(p.makeClaims("shared", 1, "flooder", 1), 100)
			}
			return countAllowedClaims(p.makeClaims("shared", 1, string(rune('a'+id)), 1), 1)
		}))
	})},
	{"ConcurrentCombinedCallsTakeAllOrNothing", keyed, runInBothOrders("1/h burst 300", "1/h burst 100", func(p *fixturePair) {
		require.Equal(p.first, 100, RunConcurrently(p.first, 16, func(int) (int, error) {
			return countAllowedClaims(p.makeClaims(key, 1, key, 1), 20)
		}))
		p.first.getModel(key).AddTokens(-100)
		require.Equal(p.first, 200, p.first.take(key, 0).Remaining)
	})},
	{"ClaimsOnOneBucketAddUp", keyed, runOnFixture(func(f *fixture) {
		takeTwice := func(n int) tokenbucket.Decision {
			claim := tokenbucket.Claim{Store: f.store, Key: key, N: n}
			decision, _, err := tokenbucket.TakeAll(context.Background(), claim, claim)
			require.NoError(f, err)
			require.NoError(f, f.getModel(key).CheckDecision(2*n, decision))
			return decision
		}
		require.Equal(f, tokenbucket.Never, takeTwice(4).RetryAfter)
		require.Equal(f, 3, takeTwice(2).Remaining)
		f.requireDelay(time.Hour, takeTwice(2).RetryAfter)
		require.True(f, f.allow(key, 3))
	}, "1/h burst 7")},
	{"AllAppliesEveryLimit", keyed, runInBothOrders("1/h burst 5", "1/h burst 3", func(p *fixturePair) {
		claims := p.makeClaims(key, 1, key, 1)
		all := tokenbucket.All(claims[0].Store, claims[1].Store)
		allowed, err := countAllowedClaims([]tokenbucket.Claim{{Store: all, Key: key, N: 1}}, 10)
		require.NoError(p.first, err)
		require.Equal(p.first, 3, allowed)
		p.first.getModel(key).AddTokens(-3)
		require.Equal(p.first, 2, p.first.take(key, 0).Remaining)
	})},
	{"RandomClaimsMatchExactFractions", keyed, runInBothOrders("7/3s burst 9", "100/min burst 12", func(p *fixturePair) {
		draw, keys := exact.NewSeededDraw(1), []string{key, "other"}
		for range 150 {
			p.takeBoth(keys[draw(0, 1)], int(draw(0, 10)), keys[draw(0, 1)], int(draw(0, 6)))
			p.advance(time.Duration(draw(0, 1500)) * time.Millisecond)
		}
	})},
}

// A fixturePair is two stores of one kind, on one clock.
type fixturePair struct {
	first, second *fixture
	isReversed    bool // the claim on second precedes the claim on first
}

func runInBothOrders(firstLimit, secondLimit string, run func(*fixturePair)) func(*testing.T, subject) {
	return func(t *testing.T, s subject) {
		for _, isReversed := range []bool{false, true} {
			clock := new(exact.Clock)
			run(&fixturePair{s.newFixture(t, MustParseLimit(firstLimit), clock), s.newFixture(t, MustParseLimit(secondLimit), clock), isReversed})
		}
	}
}

func (p *fixturePair) advance(duration time.Duration) {
	p.first.advance(duration)
	p.second.advanceModels(duration)
}

func (p *fixturePair) makeClaims(firstKey string, firstN int, secondKey string, secondN int) []tokenbucket.Claim {
	claims := []tokenbucket.Claim{{Store: p.first.store, Key: firstKey, N: firstN}, {Store: p.second.store, Key: secondKey, N: secondN}}
	if p.isReversed {
		slices.Reverse(claims)
	}
	return claims
}

// takeBoth calls TakeEach, checks its decisions and both balances, and returns the tightest decision.
func (p *fixturePair) takeBoth(firstKey string, firstN int, secondKey string, secondN int) tokenbucket.Decision {
	p.first.Helper()
	claims, decisions := p.makeClaims(firstKey, firstN, secondKey, secondN), make([]tokenbucket.Decision, 2)
	tightest, err := tokenbucket.TakeEach(context.Background(), claims, decisions)
	require.NoError(p.first, err)
	for i, claim := range claims {
		f := p.first
		if claim.Store != f.store {
			f = p.second
		}
		if decisions[tightest].Allowed || i == tightest {
			require.NoError(f, f.getModel(claim.Key).CheckDecision(claim.N, decisions[i]), "claim %d of %+v", i, decisions)
		}
		f.take(claim.Key, 0)
	}
	return decisions[tightest]
}

func countAllowedClaims(claims []tokenbucket.Claim, callCount int) (allowed int, _ error) {
	for range callCount {
		decision, _, err := tokenbucket.TakeAll(context.Background(), claims...)
		if err != nil {
			return allowed, err
		}
		if decision.Allowed {
			allowed++
		}
	}
	return allowed, nil
}
