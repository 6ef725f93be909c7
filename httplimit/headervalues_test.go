package httplimit

import (
	"math"
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSetIntMatchesStrconv(t *testing.T) {
	checkValues := func(a, b, c int64) {
		h := new(headerValues)
		actual := [3]string{h.setInt(0, a)[0], h.setInt(1, b)[0], h.setInt(2, c)[0]}
		if expected := [3]string{strconv.FormatInt(a, 10), strconv.FormatInt(b, 10), strconv.FormatInt(c, 10)}; actual != expected {
			require.Equal(t, expected, actual)
		}
	}
	checkValues(-1, math.MinInt64, math.MaxInt64)
	for power := int64(1); power < 1e18; power *= 10 {
		checkValues(power-1, power, power+1)
	}
	random := rand.New(rand.NewPCG(1, 1))
	getRandomInt := func() int64 { return random.Int64N(1 << random.IntN(37)) }
	for range 20_000 {
		checkValues(getRandomInt(), getRandomInt(), getRandomInt())
	}
}
