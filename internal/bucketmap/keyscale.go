package bucketmap

import (
	"runtime"
	"sync"
	"time"
	"weak"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
)

// A keyScale is the scale of those clients of a per-key map that have the same keyScaleID.
// It is immutable. At 128 bytes, it is allocated on two whole cache lines.
type keyScale struct {
	limitHistory
	bucketstate.Scale
}

type keyScaleID struct {
	limit bucketstate.Limit
	limitHistory
}

// A limitHistory is what a client keeps of its previous limits.
type limitHistory struct {
	refillLimit bucketstate.Limit // the limit, or the previous one if the limit's Burst is 0

	// maxBurst is the largest Burst that the client has had since it was last full. It counts
	// as full only once it has earned that many tokens. Otherwise a change to a small Burst
	// and back would fill its bucket.
	maxBurst int
}

func (s *keyScale) hasLargerBurst() bool { return s.maxBurst > s.refillLimit.Burst }

func (s *keyScale) isFull(w bucketstate.Word, now int64) bool { return s.IsFull(w, now, s.maxBurst) }

// timeUntilFull is zero only if isFull. It leaves out the time to earn a larger maxBurst.
func (s *keyScale) timeUntilFull(w bucketstate.Word, now int64) time.Duration {
	if s.isFull(w, now) {
		return 0
	}
	return max(s.At(s.Clamp(now)).Read(w).TimeUntilFull(), 1)
}

// A keyScaleCache lets clients share scales. It holds them weakly, so its size follows the
// limits in use, and not all that were ever used.
type keyScaleCache struct {
	start  int64 // scales count from this time, so that those with equal rates convert exactly
	maxLag time.Duration
	byID   sync.Map // keyScaleID → weak.Pointer[keyScale]
}

// applyLimit returns the scale and the word of a client under limit, and a time from now on
// that the scale covers. The client has the word w under previous, or is unknown if previous
// is nil. With keepLimit, limit applies only to an unknown client.
func (c *keyScaleCache) applyLimit(previous *keyScale, w bucketstate.Word, limit bucketstate.Limit, now int64, keepLimit bool) (*keyScale, bucketstate.Word, int64) {
	id := keyScaleID{limit, limitHistory{limit, limit.Burst}}
	if previous == nil {
		s := c.getScale(id, now)
		return s, s.FullWord(), max(now, s.Origin())
	}

	now = max(now, previous.Origin())
	if keepLimit {
		id.limit = previous.Limit()
	}
	// Under Burst 0 a full bucket has no previous limit, just as if it had been evicted.
	isFull := previous.isFull(w, now)
	if keepLimit || limit.Burst == 0 && !isFull {
		id.refillLimit, id.maxBurst = previous.refillLimit, previous.refillLimit.Burst
	}
	if !isFull {
		id.maxBurst = max(id.maxBurst, previous.maxBurst)
	}
	if id == (keyScaleID{previous.Limit(), previous.limitHistory}) && previous.Covers(now) {
		return previous, w, now
	}
	s := c.getScale(id, now)
	now = max(now, s.Origin())
	return s, previous.Rescale(w, now, previous.maxBurst, &s.Scale), now
}

// getScale returns a scale for id that has not expired at the time now.
func (c *keyScaleCache) getScale(id keyScaleID, now int64) *keyScale {
	if cached, ok := c.byID.Load(id); ok {
		if s := cached.(weak.Pointer[keyScale]).Value(); s != nil && now < s.Expiry() {
			return s
		}
	}
	s := &keyScale{limitHistory: id.limitHistory}
	var refill bucketstate.Scale
	refill.Init(id.refillLimit, c.start, c.maxLag)
	s.InitAfter(&refill, id.limit, now, c.maxLag)

	pointer := weak.Make(s)
	c.byID.Store(id, pointer) // a concurrent call may replace it, which only costs sharing
	runtime.AddCleanup(s, func(id keyScaleID) { c.byID.CompareAndDelete(id, pointer) }, id)
	return s
}
