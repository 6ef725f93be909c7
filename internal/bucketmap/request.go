package bucketmap

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/clock"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// A LimitFunc returns the valid limit of a key in a per-key map.
type LimitFunc func(ctx context.Context, key string) (bucketstate.Limit, error)

// A Backend is embedded in each store of package sharded, so that package tokenbucket can
// combine such stores without interface calls. It exports nothing for the store to inherit.
type Backend struct {
	store    any // the pointer that embeds the Backend
	clients  *Map
	getLimit LimitFunc // nil unless the map is per-key
}

// NewBackend returns the Backend for store to embed.
func NewBackend(store any, clients *Map, getLimit LimitFunc) Backend {
	return Backend{store, clients, getLimit}
}

// NewUnlimitedBackend returns a Backend of no store, which admits everything and holds no clients.
func NewUnlimitedBackend() *Backend {
	return &Backend{clients: New(bucketstate.Unlimited(), &config.Config{}, ShardSize)}
}

func (b *Backend) getBackend() *Backend { return b }

// FindBackend returns the Backend of store, or nil if it has none. A type that embeds a
// store has none, since it may override the store's methods.
func FindBackend(store any) *Backend {
	if holder, ok := store.(interface{ getBackend() *Backend }); ok {
		if b := holder.getBackend(); b.store == store {
			return b
		}
	}
	return nil
}

// A Request is one part of an all-or-nothing take, and its latest result.
type Request struct {
	Backend *Backend
	KeyText string // for a LimitFunc
	Key     Key    // the fingerprint of KeyText
	N       int

	State   bucketstate.State
	Outcome bucketstate.Outcome

	limit  bucketstate.Limit // if the map is per-key
	update pendingUpdate
}

// A RequestBuffer holds more requests than a caller keeps on its stack.
type RequestBuffer struct{ Requests []Request }

var requestBuffers = sync.Pool{New: func() any { return new(RequestBuffer) }}

// GetRequestBuffer returns a buffer of count zero requests.
func GetRequestBuffer(count int) *RequestBuffer {
	b := requestBuffers.Get().(*RequestBuffer)
	b.Requests = slices.Grow(b.Requests[:0], count)[:count]
	return b
}

// Release ends the use of b.
func (b *RequestBuffer) Release() {
	clear(b.Requests)
	requestBuffers.Put(b)
}

// A pendingUpdate is the CAS that would turn a granted check into a take.
type pendingUpdate struct {
	word      *bucketstate.Word // nil if the check took the slow path
	old, next bucketstate.Word
}

func (r *Request) getLimit() *bucketstate.Limit {
	if r.Backend.getLimit != nil {
		return &r.limit
	}
	return nil
}

// Clock returns the clock of r's map.
func (r *Request) Clock() *clock.Clock { return r.Backend.clients.clock }

// TakeRequests takes every request or, if one is denied or checkOnly is set, none. No two are
// on the same bucket. It checks them before it takes any, so tokens are taken and refunded only
// if another call wins a race for the last ones. If a LimitFunc fails, it takes nothing.
func TakeRequests(ctx context.Context, requests []Request, checkOnly bool) (failedIndex int, err error) {
	for i := range requests {
		if r := &requests[i]; r.Backend.getLimit != nil {
			if r.limit, err = r.Backend.getLimit(ctx, r.KeyText); err != nil {
				return i, err
			}
		}
	}

	// The last request needs no check of its own: if taking it is denied, nothing is taken yet.
	last := len(requests) - 1
	for i := range requests {
		r := &requests[i]
		m, now, update := r.Backend.clients, int64(ReadClock), &r.update
		if i > 0 && m.clock == requests[i-1].Backend.clients.clock {
			now = requests[i-1].State.Time()
		}
		if i == last && !checkOnly {
			update = nil
		}
		if r.State, r.Outcome = m.take(r.Key, r.getLimit(), r.N, now, update); r.Outcome != bucketstate.Granted {
			checkOnly = true
		}
	}
	for i := last - 1; i >= 0 && !checkOnly; i-- {
		if !requests[i].commit() {
			refundRequests(requests[i+1:])
			break
		}
	}
	return 0, nil
}

// commit takes a request whose check was granted, and reports whether the tokens were still there.
func (r *Request) commit() bool {
	hook.At(hook.Decided)
	if u := &r.update; u.word != nil && atomic.CompareAndSwapUint64(u.word, u.old, u.next) {
		r.State = r.State.SubtractTokens(int64(r.N))
	} else {
		r.State, r.Outcome = r.Backend.clients.Take(r.Key, r.getLimit(), r.N, ReadClock)
	}
	return r.Outcome == bucketstate.Granted
}

func refundRequests(requests []Request) {
	for i := range requests {
		r := &requests[i]
		r.Backend.clients.Add(r.Key, r.getLimit(), int64(r.N))
		r.State, _ = r.Backend.clients.Take(r.Key, r.getLimit(), 0, ReadClock)
	}
}
