package tokenbucket_test

import (
	"errors"
	"math"
	"math/big"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
)

func limitOf(refill int, per time.Duration, burst int) tokenbucket.Limit {
	return tokenbucket.Limit{Refill: refill, Per: per, Burst: burst}
}

func TestRatesAreReadAsWritten(t *testing.T) {
	for _, c := range []struct{ actual, expected tokenbucket.Limit }{
		{tokenbucket.PerSecond(10, 100), limitOf(10, time.Second, 100)},
		{tokenbucket.PerSecond(0, 1), limitOf(0, time.Second, 1)},
		{tokenbucket.PerSecond(0.1, 1), limitOf(1, 10*time.Second, 1)},
		{tokenbucket.PerSecond(2.5, 1), limitOf(5, 2*time.Second, 1)},
		{tokenbucket.PerSecond(0.123456789, 1), limitOf(123456789, 1e9*time.Second, 1)},
		{tokenbucket.PerSecond(1.0/3, 1), limitOf(1, 3*time.Second, 1)},
		{tokenbucket.PerSecond(700.0/60, 1), limitOf(35, 3*time.Second, 1)},
		{tokenbucket.PerSecond(1.0/(365*86400), 1), limitOf(1, 365*24*time.Hour, 1)},
		{tokenbucket.PerMinute(0.5, 1), limitOf(1, 2*time.Minute, 1)},
		{tokenbucket.PerHour(100, 30), limitOf(100, time.Hour, 30)},
		{tokenbucket.PerDay(1000, 50), limitOf(1000, 24*time.Hour, 50)},
		{tokenbucket.Every(time.Millisecond, 5), limitOf(1, time.Millisecond, 5)},
		{tokenbucket.PerHour(math.Inf(1), 5), tokenbucket.Unlimited()},
	} {
		assert.Equal(t, c.expected, c.actual)
		require.NoError(t, c.actual.Validate())
	}
}

func TestAnyRateInRangeIsKeptClosely(t *testing.T) {
	tolerance := max(1e-15, 1.0/math.MaxInt) // a 32-bit Refill cannot be as close
	random := rand.New(rand.NewPCG(1, 1))
	for i := range 2000 {
		rate := math.Pow(10, -7.4+19.4*random.Float64())
		if i == 0 {
			rate = 1e12
		}
		limit := tokenbucket.PerSecond(rate, 1)
		require.NoError(t, limit.Validate(), rate)
		kept := big.NewRat(int64(limit.Refill), int64(limit.Per))
		actual, _ := kept.Mul(kept, big.NewRat(1e9, 1)).Float64()
		require.InEpsilon(t, rate, actual, tolerance)
	}
}

func TestShortDecimalsConvertAsOnTheSlowPath(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		rate := float64(1+random.Int64N(1<<random.IntN(34))) / math.Pow10(random.IntN(8))
		require.Equal(t, tokenbucket.PerDaySlow(rate, 1), tokenbucket.PerDay(rate, 1), rate)
	}
}

func TestValidateAgreesWithItsSlowPathAtEveryBound(t *testing.T) {
	const year = 366 * 24 * time.Hour
	counts := []int{math.MinInt, -1, 0, 1, 2, 1000, 1001, min(1<<48, math.MaxInt), min(1<<48+1, math.MaxInt), math.MaxInt}
	for _, refill := range counts {
		for _, per := range []time.Duration{math.MinInt64, -1, 0, 1, 2, year, year + 1, math.MaxInt64} {
			for _, burst := range counts {
				limit := limitOf(refill, per, burst)
				require.Equal(t, tokenbucket.ValidateSlow(limit), limit.Validate())
			}
		}
	}
}

func TestRateIsInTokensPerSecond(t *testing.T) {
	for limit, expected := range map[tokenbucket.Limit]float64{
		tokenbucket.PerSecond(0.1, 1): 0.1,
		tokenbucket.PerDay(86_400, 0): 1,
		tokenbucket.PerHour(0, 5):     0,
		limitOf(1000, 1, 1):           1e12,
		tokenbucket.Unlimited():       math.Inf(1),
	} {
		assert.Equal(t, expected, limit.Rate(), limit)
	}
	assert.True(t, math.IsNaN(tokenbucket.Limit{}.Rate()))
	assert.True(t, math.IsNaN(tokenbucket.PerSecond(math.NaN(), 1).Rate()))
}

func TestValidateNamesTheCause(t *testing.T) {
	for cause, limits := range map[string][]tokenbucket.Limit{
		"period (Per) is zero":     {{}, tokenbucket.Every(0, 1)},
		"period (Per) is negative": {tokenbucket.Every(-1, 1)},
		"rate is NaN":              {tokenbucket.PerSecond(math.NaN(), 1)},
		"(Refill) is negative":     {tokenbucket.PerSecond(-0.1, 1), tokenbucket.PerSecond(math.Inf(-1), 1)},
		"Burst is negative":        {tokenbucket.PerSecond(1, -1)},
		"above 10^12":              {limitOf(1001, 1, 1), tokenbucket.PerSecond(math.MaxFloat64, math.MaxInt)},
		"below one token a year":   {tokenbucket.Every(367*24*time.Hour, 1), tokenbucket.PerHour(1e-300, 1)},
	} {
		for _, limit := range limits {
			require.ErrorContains(t, limit.Validate(), cause)
		}
	}
	if largest := min(1<<48, math.MaxInt); largest < math.MaxInt {
		require.NoError(t, tokenbucket.PerSecond(1, largest).Validate())
		require.ErrorContains(t, tokenbucket.PerSecond(1, largest+1).Validate(), "above 2^48")
	}
}

func TestMustPanicsWithTheError(t *testing.T) {
	assert.Equal(t, 7, tokenbucket.Must(7, nil))
	assert.PanicsWithError(t, "bad", func() { tokenbucket.Must(7, errors.New("bad")) })
}
