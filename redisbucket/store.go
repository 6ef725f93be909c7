// Package redisbucket keeps a token bucket per key in Redis or Valkey, so that any
// number of processes enforce one limit and balances outlive them. It works on a single
// server, Sentinel and Cluster, from Redis 6.2 on, through a go-redis client on its
// default options.
//
// A script decides each call atomically, on the server's clock, with the answers of an
// in-memory bucket to within a microsecond. Calls that arrive during a round trip share
// the next one, across all stores on a client. A bucket is one small Redis key, which
// expires when the bucket is full.
//
// To keep answering while the server is unavailable, put the store in a
// [tokenbucket.Fallback]. In unit tests, use a store from package sharded.
package redisbucket

import (
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// ErrTimeout is matched by the error of a call that the server did not answer in time.
// That error also has a Timeout method that returns true.
var ErrTimeout = errors.New("no answer from the server within the timeout")

type timeoutError time.Duration

func (e timeoutError) Error() string { return fmt.Sprintf("%v of %v", ErrTimeout, time.Duration(e)) }
func (timeoutError) Unwrap() error   { return ErrTimeout }
func (timeoutError) Timeout() bool   { return true }

// resetCost refunds more than any bucket can owe.
const resetCost = -math.MaxInt64

// A Store is a [tokenbucket.Store] on Redis or Valkey, with one limit for all keys. It is
// safe for concurrent use, runs no goroutine while idle, and needs no closing.
//
// All stores of one name together admit at most Burst + rate × T for a key in any span T.
// If their limits differ, that is the largest Burst and the highest rate.
//
// A call is charged at most once. An error is never an admission, though the call that
// failed may have been charged. A call returns when its context ends or the store's
// timeout passes, whatever the server does.
//
// A store may repeat a denial from memory for up to 100 ms, and never past the time when
// the tokens are due. So another store's Refund or Reset can take that long to show; its
// own show at once.
//
// If a Redis key holds anything but a bucket in a known format, calls for that key fail
// with [tokenbucket.ErrUnreadableBucket] and leave the value unchanged.
type Store struct {
	baseStore
	setLimitMu sync.Mutex
}

// New returns a store that shares its buckets with every store of the same name on
// the same servers, and with no other. It does not contact the server, so a service
// can start during an outage. The caller still owns client.
func New(client redis.UniversalClient, name string, limit tokenbucket.Limit, opts ...Option) (*Store, error) {
	s := new(Store)
	if err := s.initialize(client, name, opts); err != nil {
		return nil, err
	}
	if err := s.SetLimit(limit); err != nil {
		return nil, err
	}
	return s, nil
}

// Limit returns the limit that this store applies.
func (s *Store) Limit() tokenbucket.Limit { return s.limit.Load().limit }

// SetLimit changes the limit that this store applies; call it in each process. A bucket
// refills at its old rate until its next call, and then keeps its balance, up to the new
// Burst and rounded down by less than a microsecond's refill. A full bucket stays full,
// unless it has not yet refilled what was spent under an earlier, larger Burst.
//
// A limit with Burst 0 denies calls without a round trip, and balances go on refilling
// under the previous limit. A store whose limit has only ever been Unlimited does not
// contact the server.
func (s *Store) SetLimit(limit tokenbucket.Limit) error {
	if err := limit.Validate(); err != nil {
		return err
	}
	s.setLimitMu.Lock()
	defer s.setLimitMu.Unlock()
	l, old := newScriptLimit(limit), s.limit.Load()
	l.isLocal = l.isUnlimited() && (old == nil || old.isLocal)
	if l.isBlocking() && old != nil {
		if l.previous = old; old.isBlocking() {
			l.previous = old.previous
		}
	}
	s.limit.Store(l)
	if old != nil && old.limit != limit {
		if s.leases != nil {
			s.leases.removeAllLeases() // or a later SetLimit to old.limit would make them valid again
		}
		s.notifyWaiters()
	}
	return nil
}

var (
	_ tokenbucket.LimitGetter = (*Store)(nil)
	_ tokenbucket.LimitSetter = (*Store)(nil)
	_ interface {
		tokenbucket.Store
		tokenbucket.Resetter
		tokenbucket.Waiter
		tokenbucket.Pauser
		tokenbucket.ClaimTaker
		tokenbucket.Partitioner
	} = (*baseStore)(nil)
)

// A baseStore is the part that Store and PerKeyStore share.
type baseStore struct {
	name      string
	keys      keyspace
	timeout   time.Duration
	transport *transport

	limit  atomic.Pointer[scriptLimit] // of a Store
	limits *limitLookup                // of a PerKeyStore

	denials denialCache
	leases  *leaseTable // nil without WithLeases
	// waiterSignal is closed when sleeping waiters must confirm early. It is nil if none has asked for it.
	waiterSignal atomic.Pointer[chan struct{}]
}

func (s *baseStore) initialize(client redis.UniversalClient, name string, opts []Option) error {
	if value := reflect.ValueOf(client); client == nil || value.Kind() == reflect.Pointer && value.IsNil() {
		return errors.New("redisbucket: client is nil")
	}
	if name == "" {
		return errors.New("redisbucket: name is empty")
	}
	c := config{timeout: defaultTimeout}
	for i, opt := range opts {
		if opt == nil {
			return fmt.Errorf("redisbucket: opts[%d] is nil", i)
		}
		if err := opt.apply(&c); err != nil {
			return err
		}
	}
	s.name, s.keys, s.timeout, s.transport = name, newKeyspace(name, c.secret), c.timeout, getTransport(client)
	if c.leaseDuration > 0 {
		s.leases = &leaseTable{duration: c.leaseDuration}
	}
	return nil
}

// getLimit returns the limit of key, or an error that is already wrapped.
func (s *baseStore) getLimit(ctx context.Context, key string) (*scriptLimit, error) {
	if err := ctx.Err(); err != nil {
		return nil, s.wrapError(err)
	}
	if s.limits == nil {
		return s.limit.Load(), nil
	}
	limit, err := s.limits.getLimit(ctx, key)
	return limit, s.wrapError(err)
}

// Take removes n tokens from key's bucket if at least n are available. With n == 0 it
// returns the current state. An n that is negative or above Burst is denied, with a
// RetryAfter of [tokenbucket.Never].
func (s *baseStore) Take(ctx context.Context, key string, n int) (decision tokenbucket.Decision, err error) {
	limit, err := s.getLimit(ctx, key)
	if err != nil {
		return decision, err
	}
	sum := fingerprint.String(key)
	if s.leases != nil && n > 0 && n <= limit.limit.Burst {
		if l := s.leases.findLease(sum, limit); l != nil && l.take(int64(n), &decision) {
			return decision, nil
		}
	}
	return s.takeSlow(ctx, key, sum, limit, n)
}

// takeSlow is Take for a call that no lease decides.
func (s *baseStore) takeSlow(ctx context.Context, key string, sum fingerprint.Sum, limit *scriptLimit, n int) (tokenbucket.Decision, error) {
	var startedAt int64
	if s.leases != nil {
		startedAt = s.transport.clock.Exact()
	}
	claims := []bucketClaim{{store: s, limit: limit, key: key, sum: sum, n: n}}
	if _, err := decideClaims(ctx, claims, false); err != nil {
		return tokenbucket.Decision{}, s.wrapError(err)
	}
	c := &claims[0]
	if s.leases != nil && n > 0 && c.decision.Allowed && c.hasBalance() {
		s.leases.recordAdmission(c, startedAt)
	}
	return c.decision, nil
}

// Refund returns n unused tokens to key's bucket, up to Burst. It ignores a negative n.
func (s *baseStore) Refund(ctx context.Context, key string, n int) error {
	if n <= 0 {
		return nil
	}
	return s.adjustBalance(ctx, key, -int64(n))
}

// Charge removes n tokens even if the balance becomes negative, which delays later
// calls. Debt stops at the same horizon as in memory. It ignores a negative n.
func (s *baseStore) Charge(ctx context.Context, key string, n int) error {
	if n <= 0 {
		return nil
	}
	return s.adjustBalance(ctx, key, int64(n))
}

// Reset sets key's balance to Burst, which clears any debt.
func (s *baseStore) Reset(ctx context.Context, key string) error {
	defer s.notifyWaiters()
	return s.adjustBalance(ctx, key, resetCost)
}

// Pause lowers key's balance so that its next token is due no sooner than duration from
// now, in every process. Callers that are asleep in WaitN are delayed too. Pauses overlap
// and do not add up. A limit that is Unlimited or never refills returns an error that
// matches [errors.ErrUnsupported].
func (s *baseStore) Pause(ctx context.Context, key string, duration time.Duration) error {
	if duration <= 0 {
		return nil
	}
	return s.updateBucket(ctx, key, func(op *operation) error {
		if op.limit.refill == 0 {
			return fmt.Errorf("cannot pause under limit %v, which has no finite refill: %w", op.limit.limit, errors.ErrUnsupported)
		}
		microseconds := (duration - 1).Microseconds() + 1
		paused := op.limit.getPausedBalance(microseconds)
		op.code, op.cost, op.arguments = opPause, paused.spent, [2]int64{int64(paused.fraction), microseconds}
		return nil
	})
}

// Partition returns the address of the cluster node or ring shard that holds key. It
// returns "" for a single server, and for a cluster until the first call on its client.
func (s *baseStore) Partition(key string) string {
	if !s.transport.isSharded.Load() {
		return ""
	}
	return s.transport.findNode(s.keys.getRedisKey(key))
}

func (s *baseStore) adjustBalance(ctx context.Context, key string, cost int64) error {
	return s.updateBucket(ctx, key, func(op *operation) error {
		if op.cost = cost; op.limit.isUnlimited() {
			op.cost = resetCost
		}
		return nil
	})
}

// updateBucket applies the operation that prepare completes, under the limit at which key's balance refills.
func (s *baseStore) updateBucket(ctx context.Context, key string, prepare func(*operation) error) error {
	limit, err := s.getLimit(ctx, key)
	if err != nil {
		return err
	}
	op := operation{redisKey: s.keys.getRedisKey(key), limit: limit}
	if limit.previous != nil {
		op.limit = limit.previous
	} else if limit.isBlocking() {
		// Only the stored bucket records the last limit that had a Burst.
		var cancel context.CancelFunc
		ctx, cancel = withTimeout(ctx, s.timeout)
		defer cancel()
		stored, err := s.executeOperation(ctx, operation{redisKey: op.redisKey, limit: limit, code: opGetLimit})
		if err != nil {
			return s.wrapError(err)
		}
		op.limit = &scriptLimit{limit: limit.limit, isLocal: true}
		if refill, period, burst := stored.values[0], stored.values[1], stored.values[2]; burst > 0 {
			op.limit = newStoredLimit(refill, period, burst)
		}
	}
	if err := prepare(&op); err != nil || op.limit.isLocal {
		return s.wrapError(err)
	}
	_, err = s.executeOperation(ctx, op)
	sum := fingerprint.String(key)
	s.denials.invalidateEntry(sum)
	if s.leases != nil {
		s.leases.invalidateLease(sum, &op)
	}
	return s.wrapError(err)
}

func (s *baseStore) executeOperation(ctx context.Context, op operation) (*result, error) {
	r := newRequest(ctx, op)
	if err := s.transport.execute(r, s.timeout); err != nil {
		return nil, err
	}
	return &r.operations[0].result, r.operations[0].err
}

// wrapError adds the store's name to err, unless err is nil.
func (s *baseStore) wrapError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("redisbucket %q: %w", s.name, err)
}
