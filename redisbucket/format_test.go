package redisbucket

import (
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// Servers hold these bytes, written by earlier releases. They must never change.
const (
	goldenKey       = "tb:api+v1:b2wY9UeqoXDT5gNG0FnCJw"
	goldenSecretKey = "tb:api+v1:Dq2e8FnUa8-n2mCyJFuegQ"

	// 700/min burst 100 at 2100-01-01 00:00:00.05 UTC, with 60 + 7/12 tokens.
	goldenValue = "01 cf000e9326dd048350 07 ce000927c0 64 00 28 ce00055730"
)

func decodeHex(t *testing.T, text string) string {
	t.Helper()
	raw, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return string(raw)
}

func TestFormat1IsWritten(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	for key, opts := range map[string][]Option{goldenKey: nil, goldenSecretKey: {WithSecret("pepper")}} {
		clock := new(exact.Clock)
		s := useClock(newStore(t, client, "api v1", tokenbucket.PerMinute(700, 100), opts...), clock)
		mustTake(t, s, "alice", 39)
		clock.Advance(50 * time.Millisecond)
		mustTake(t, s, "alice", 1)
		assert.Equal(t, decodeHex(t, goldenValue), client.Get(t.Context(), key).Val(), key)
	}
}

func TestFormat1IsRead(t *testing.T) {
	t.Parallel()
	client, clock := redistest.Start(t).Client(), new(exact.Clock)
	clock.Advance(50 * time.Millisecond)
	s := useClock(newStore(t, client, "api v1", tokenbucket.PerMinute(700, 100)), clock)
	require.NoError(t, client.Set(t.Context(), goldenKey, decodeHex(t, goldenValue), 0).Err())
	d := mustTake(t, s, "alice", 61)
	assert.Equal(t, 60, d.Remaining)
	assert.Equal(t, 35715*time.Microsecond, d.RetryAfter)

	// 10^12/s burst 100, with 3×2^50 + 5 tokens spent.
	require.NoError(t, s.SetLimit(tokenbucket.PerSecond(1e12, 100)))
	require.NoError(t, client.Set(t.Context(), goldenKey, decodeHex(t, "01 cf000e9326dd048350 ce000f4240 01 64 03 05 00"), 0).Err())
	assert.Equal(t, 3_377_699_721*time.Microsecond, mustTake(t, s, "alice", 0).ResetAfter)
}

func TestUnreadableValueIsReportedAndUnchanged(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	s := newStore(t, client, "api", newQuota(5))
	key := s.keys.getRedisKey("bad")
	requireUnreadable := func(t *testing.T, cause string) {
		before := client.Dump(t.Context(), key).Val()
		d, err := s.Take(t.Context(), "bad", 1)
		assert.False(t, d.Allowed)
		for _, err := range []error{err, s.Refund(t.Context(), "bad", 1), s.Charge(t.Context(), "bad", 1), s.Reset(t.Context(), "bad")} {
			require.ErrorIs(t, err, tokenbucket.ErrUnreadableBucket)
			require.ErrorContains(t, err, key+" "+cause)
		}
		assert.Equal(t, before, client.Dump(t.Context(), key).Val())

		calls := takeInOneBatch(t, s, newUniqueName(), "bad", newUniqueName())
		require.ErrorIs(t, calls[1].err, tokenbucket.ErrUnreadableBucket)
		assert.Equal(t, result{spent: 1}, calls[0].result, "a call in the same batch")
		assert.Equal(t, result{spent: 1}, calls[2].result, "a call in the same batch")
	}

	const corrupt = "holds a corrupt value"
	for name, c := range map[string]struct{ value, cause string }{
		"later version":         {"02 00 01 01 05 00 01 00", "has format version 2"},
		"empty":                 {"", corrupt},
		"truncated":             {"01 cf0000", corrupt},
		"too few fields":        {"01 00 01 01 05 00 01", corrupt},
		"too many fields":       {"01 00 01 01 05 00 01 00 00", corrupt},
		"too long":              {"01" + strings.Repeat("91", 1000), corrupt},
		"text for a number":     {"01 a131 01 01 05 00 01 00", corrupt},
		"negative":              {"01 00 01 01 05 00 ff 00", corrupt},
		"fractional":            {"01 00 01 01 05 00 ca3fc00000 00", corrupt},
		"NaN":                   {"01 ca7fc00000 01 01 05 00 01 00", corrupt},
		"infinite":              {"01 00 01 ca7f800000 05 00 01 00", corrupt},
		"no period":             {"01 00 01 00 05 00 01 00", corrupt},
		"fraction over a token": {"01 00 01 02 05 00 01 02", corrupt},
	} {
		t.Run(name, func(t *testing.T) {
			require.NoError(t, client.Set(t.Context(), key, decodeHex(t, c.value), 0).Err())
			requireUnreadable(t, c.cause)
		})
	}
	t.Run("another type", func(t *testing.T) {
		require.NoError(t, client.Del(t.Context(), key).Err())
		require.NoError(t, client.HSet(t.Context(), key, "tokens", 1).Err())
		requireUnreadable(t, "does not hold a string")
	})
}
