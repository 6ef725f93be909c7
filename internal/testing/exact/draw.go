package exact

import (
	"math"
	"math/big"
	"math/rand/v2"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// A Draw returns a pseudorandom number in [lo, hi].
type Draw func(lo, hi int64) int64

// NewSeededDraw returns a Draw whose sequence is determined by seed.
func NewSeededDraw(seed uint64) Draw {
	random := rand.New(rand.NewPCG(seed, 1))
	return func(lo, hi int64) int64 { return lo + int64(random.Uint64N(uint64(hi-lo)+1)) }
}

// PickLogUniform returns a number in [1, limit], uniform in magnitude and biased towards limit>>k.
func (draw Draw) PickLogUniform(limit int64) int64 {
	upperBound := max(limit>>draw(0, int64(big.NewInt(limit).BitLen())), 1)
	if draw(0, 3) == 0 {
		return upperBound
	}
	return draw(1, upperBound)
}

// PickLimit returns a finite limit from the whole supported range.
func (draw Draw) PickLimit() tokenbucket.Limit {
	refill := draw.PickLogUniform(math.MaxInt - 1)
	maxPer := int64(math.MaxInt64)
	if refill < maxPer/int64(Year) {
		maxPer = refill * int64(Year)
	}
	limit := tokenbucket.Limit{
		Refill: int(refill),
		Per:    time.Duration(max(draw.PickLogUniform(maxPer), (refill-1)/1000+1)),
		Burst:  int(draw.PickLogUniform(min(1<<48, math.MaxInt))),
	}
	switch draw(0, 19) {
	case 18:
		limit.Refill = 0
	case 19:
		limit.Burst = 0
	}
	return limit
}

// InvalidLimits maps a word to a limit that every limiter rejects with an error that contains the word.
var InvalidLimits = map[string]tokenbucket.Limit{
	"zero":     {},
	"NaN":      tokenbucket.PerSecond(math.NaN(), 1),
	"negative": tokenbucket.PerSecond(1, -1),
	"above":    tokenbucket.PerSecond(2e12, 1),
	"below":    tokenbucket.Every(2*Year, 1),
}
