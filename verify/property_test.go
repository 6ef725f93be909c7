package verify

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
)

func drawFrom(t *rapid.T) exact.Draw {
	return func(lo, hi int64) int64 { return rapid.Int64Range(lo, hi).Draw(t, "n") }
}

func TestEveryAnswerMatchesExactFractions(t *testing.T) {
	for name, newBucket := range constructors {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) { conformance.CheckExactness(t, newBucket, drawFrom(t)) }))
	}
}

func TestNoMixOfWaitingAdmitsTooMany(t *testing.T) {
	for name, newBucket := range constructors {
		t.Run(name, func(t *testing.T) {
			rapid.Check(t, func(r *rapid.T) {
				choices := rapid.SliceOfN(rapid.Uint8(), 300, 300).Draw(r, "choices")
				synctest.Test(t, func(t *testing.T) {
					conformance.CheckQueueing(t, newBucket, func(lo, hi int64) int64 {
						choices = append(choices[1:], choices[0])
						return lo + int64(choices[0])%(hi-lo+1)
					})
				})
			})
		})
	}
}

// Reservations take the tokens whether or not they are due a nanosecond sooner,
// so the two buckets stay in step and every delay can be compared.
func TestDelaysMatchTheMutexBucket(t *testing.T) {
	for name, newBucket := range map[string]conformance.Constructor{"atomic": newAtomicBucket, "sharded": newKeyedBucket} {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			draw := drawFrom(t)
			limit := draw.PickLimit()
			clock, withClock := newClock()
			subject, oracle := tokenbucket.Must(newBucket(limit, withClock)), tokenbucket.Must(newMutexBucket(limit, withClock))
			oracle.Charge(limit.Burst)
			subject.Charge(limit.Burst)
			fillTime := oracle.Take(0).ResetAfter
			if fillTime > 10*exact.Year || limit.Burst == 0 {
				t.Skip("coarse, or never refills")
			}
			for range 50 {
				clock.Advance(time.Duration(draw(0, int64(min(2*fillTime, 2*exact.Year)))))
				if draw(0, 20) == 20 && clock.Elapsed() < 50*exact.Year {
					clock.Advance(time.Duration(draw(0, int64(50*exact.Year))))
				}
				n := int(draw(1, int64(limit.Burst)))
				if oracle.Take(0).ResetAfter > 5*exact.Year || draw(0, 4) == 4 {
					oracle.Refund(n)
					subject.Refund(n)
					continue
				}
				expected, expectedOK := oracle.Reserve(n, tokenbucket.Never)
				actual, ok := subject.Reserve(n, tokenbucket.Never)
				require.True(t, expectedOK && ok)
				require.LessOrEqual(t, actual.Delay(), expected.Delay(), "late")
				require.LessOrEqual(t, expected.Delay()-actual.Delay(), 2*time.Nanosecond, "early")
			}
		}))
	}
}

func TestLowerBurstCutsWhatWaitersHadEarned(t *testing.T) {
	for name, newBucket := range constructors {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := tokenbucket.Must(newBucket(tokenbucket.PerSecond(1, 100)))
				require.True(t, b.AllowN(100))
				conformance.StartWaiter(t, b, 100)
				conformance.StartWaiter(t, b, 10)
				time.Sleep(90 * time.Second)
				require.NoError(t, b.SetLimit(tokenbucket.PerSecond(1, 10)))
				assert.False(t, b.Allow(), "the second waiter has the whole Burst")
			})
		})
	}
}
