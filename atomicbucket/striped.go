package atomicbucket

import (
	"math/bits"
	"runtime"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/cpu"
	"github.com/tokenbucket-go/tokenbucket/internal/decision"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

const (
	cacheBurstDivisor = 32      // the caches together hold at most Burst/cacheBurstDivisor tokens
	minCacheCapacity  = 2       // a smaller cache would save no access to the central bucket
	maxCacheCapacity  = 1 << 12 // a refill then serves thousands of calls

	// locked is the value of a cache whose tokens one goroutine is moving.
	// Other goroutines skip that cache, and do not wait.
	locked = -1
)

// A Striped is one limit for many cores. It is safe for concurrent use. Each core has a small
// cache of tokens, so most admissions touch only that core's cache line and read no clock.
// Use it in place of a [Bucket] when several cores call Allow at high rates and nobody waits.
//
// In any period T a Striped admits at most Burst + rate × T tokens, and its long-run rate is
// exact. A new one admits exactly Burst. Before it denies a call, it takes the tokens cached
// by other cores. It differs from a Bucket by at most Burst/32 tokens, in two ways: the caches
// do not refill while it is idle, and tokens that another goroutine is moving into or out of a
// cache are unavailable for that moment. With a Burst below 64 it has no caches.
//
// Its methods are lock-free and do not allocate, and it works if GOMAXPROCS changes. It has
// no waiting and no SetLimit. Create one with [NewStriped]: the zero value is not usable.
type Striped struct {
	// The capacity of central and those of the caches add up to Burst, and only central
	// refills. So the bound holds whenever cached tokens are spent.
	central       bucketCore
	caches        []tokenCache // the length is zero or a power of two
	cacheCapacity int64        // in tokens
	limit         tokenbucket.Limit

	_ [cpu.CacheLinePad]byte

	// Every cache was empty when depositCount was depositCountWhenEmpty. While they are equal,
	// a denial does not need to read the caches.
	depositCount          atomic.Uint64
	depositCountWhenEmpty atomic.Uint64

	_ [cpu.CacheLinePad]byte
}

type tokenCache struct {
	tokens atomic.Int64 // from 0 to cacheCapacity, or locked
	_      [cpu.CacheLinePad - 8]byte
}

// NewStriped returns a full limiter. It returns an error if limit or an option is invalid.
func NewStriped(limit tokenbucket.Limit, opts ...tokenbucket.Option) (*Striped, error) {
	cfg, err := applyOptions(limit, 0, opts)
	if err != nil {
		return nil, err
	}
	s := &Striped{limit: limit}
	centralLimit := limit
	if maxCached := limit.Burst / cacheBurstDivisor; maxCached >= minCacheCapacity && limit != tokenbucket.Unlimited() {
		cacheCount := 1 << min(bits.Len(uint(runtime.NumCPU()-1)), bits.Len(uint(maxCached/minCacheCapacity))-1)
		s.caches, s.cacheCapacity = make([]tokenCache, cacheCount), int64(min(maxCached/cacheCount, maxCacheCapacity))
		for i := range s.caches {
			s.caches[i].tokens.Store(s.cacheCapacity)
		}
		s.depositCount.Store(1)
		centralLimit.Burst -= cacheCount * int(s.cacheCapacity)
	}
	s.central.init(bucketstate.Limit(centralLimit), cfg.Now)
	return s, nil
}

// Allow takes one token if it is available, and reports whether it did.
func (s *Striped) Allow() bool { return s.AllowN(1) }

// AllowN takes n tokens if at least n are available, and reports whether it did. It denies
// a negative n. After idling, an n above 31/32 of Burst can be denied once: that call refills
// the caches, so that a later one succeeds.
func (s *Striped) AllowN(n int) bool {
	if s.mayHaveCachedTokens() && n > 0 && s.getLocalCache().take(int64(n)) {
		return true
	}
	state, outcome := s.central.take(n)
	if outcome == bucketstate.Granted {
		// Near empty, tokens stay in the central bucket, where every core finds them.
		if len(s.caches) > 0 && n > 0 && int64(n) < s.cacheCapacity && int64(state.Remaining()) >= 2*s.cacheCapacity {
			s.refillCache(s.getLocalCache())
		}
		return true
	}
	return (s.mayHaveCachedTokens() || outcome == bucketstate.InvalidCount) && s.takeFromAll(n, state)
}

// Tokens returns the balance, from zero to Burst. It reads the caches one at a time, so under
// concurrent calls it can be off by Burst/32.
func (s *Striped) Tokens() float64 {
	central := decision.GetTokens(s.central.pollAndApply(bucketstate.Peek()).State, s.central.clock)
	return central + float64(s.countCachedTokens())
}

// Limit returns the limit.
func (s *Striped) Limit() tokenbucket.Limit { return s.limit }

func (s *Striped) mayHaveCachedTokens() bool {
	return s.depositCount.Load() != s.depositCountWhenEmpty.Load()
}

func (s *Striped) getLocalCache() *tokenCache {
	return &s.caches[cpu.CoreIndex()&uint32(len(s.caches)-1)]
}

// take removes n > 0 tokens if the cache holds them.
func (c *tokenCache) take(n int64) bool {
	for {
		tokens := c.tokens.Load()
		if tokens < n {
			return false
		}
		if c.tokens.CompareAndSwap(tokens, tokens-n) {
			return true
		}
	}
}

// tryLock makes the caller the owner of the cache's tokens until unlockCache. Tokens in transit
// thus count against the cache's capacity, however long their goroutine is descheduled.
func (c *tokenCache) tryLock() (tokens int64, ok bool) {
	tokens = c.tokens.Swap(locked)
	return tokens, tokens != locked
}

func (s *Striped) unlockCache(c *tokenCache, tokens int64) {
	hook.At(hook.CacheLocked)
	c.tokens.Store(tokens)
	if tokens > 0 {
		s.depositCount.Add(1) // publishes the tokens to mayHaveCachedTokens
	}
}

// refillCache fills c from the central bucket, if that has enough tokens.
func (s *Striped) refillCache(c *tokenCache) {
	if tokens, ok := c.tryLock(); ok {
		if _, outcome := s.central.take(int(s.cacheCapacity - tokens)); outcome == bucketstate.Granted {
			tokens = s.cacheCapacity
		}
		s.unlockCache(c, tokens)
	}
}

// countCachedTokens sums the caches that are not locked, and records it if all are empty.
func (s *Striped) countCachedTokens() (sum int64) {
	depositCount := s.depositCount.Load()
	for i := range s.caches {
		sum += max(s.caches[i].tokens.Load(), 0)
	}
	if sum == 0 && s.depositCountWhenEmpty.Load() != depositCount {
		s.depositCountWhenEmpty.Store(depositCount) // a cache that is locked now will count a deposit
	}
	return sum
}

// takeFromAll takes n tokens from any cache, or from several and the central bucket together.
// centralState is the state in which the central bucket alone denied them.
func (s *Striped) takeFromAll(n int, centralState bucketstate.State) bool {
	if n <= 0 || n > s.limit.Burst {
		return false
	}
	for i := range s.caches {
		if s.caches[i].take(int64(n)) {
			return true
		}
	}
	// The extra token allows for the lag of the reading in centralState.
	if cached := s.countCachedTokens(); cached > 0 && cached+int64(centralState.Remaining())+1 >= int64(n) && s.gatherTokens(s.caches, int64(n)) {
		return true
	}
	if n > centralState.Limit().Burst && centralState.IsFull() { // only fuller caches can make up n
		for i := range s.caches {
			s.refillCache(&s.caches[i])
		}
	}
	return false
}

// gatherTokens takes missing tokens from caches, and the rest from the central bucket, or takes
// none. It keeps each cache locked until the result is known, so that it can restore them.
func (s *Striped) gatherTokens(caches []tokenCache, missing int64) bool {
	if len(caches) == 0 || missing == 0 {
		_, outcome := s.central.take(int(missing))
		return outcome == bucketstate.Granted
	}
	tokens, ok := caches[0].tryLock()
	if !ok {
		return s.gatherTokens(caches[1:], missing)
	}
	taken := min(tokens, missing)
	granted := s.gatherTokens(caches[1:], missing-taken)
	if granted {
		tokens -= taken
	}
	s.unlockCache(&caches[0], tokens)
	return granted
}
