package conformance

import (
	"math"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
)

var keyCases = []testCase{
	{"KeysNeverShareABucket", keyed, runOnFixture(func(f *fixture) {
		long := strings.Repeat("k", 4096)
		for _, key := range []string{"", "\x00", "a", "A", "a\x00", "{a}", "{a}b", "a\r\n", "\xff", long, long + "1", long + "2"} {
			require.Equal(f, 1, f.countAllowed(key, 2, 0), "%.20q", key)
		}
	}, "1/h burst 1")},
	{"ResetClearsDebtOfOneKey", keyed, runOnFixture(func(f *fixture) {
		f.charge(key, math.MaxInt)
		f.charge("other", 3)
		require.False(f, f.allow(key, 1))
		f.reset(key)
		f.reset("unknown")
		require.Equal(f, 3, f.countAllowed(key, 4, 0))
		require.False(f, f.allow("other", 1))
	}, "1/h burst 3")},
	{"LargerBurstFillsOnlyFullKeys", keyed | mutableLimit, runOnFixture(func(f *fixture) {
		f.take(key, 1)
		f.take("full", 0)
		f.setLimit(tokenbucket.PerHour(1, 20))
		require.Equal(f, 9.0, f.getTokens(key))
		require.Equal(f, 20.0, f.getTokens("full"))
	}, "1/h burst 10")},
}
