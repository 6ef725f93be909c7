package httplimit_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

// plainStore hides the optional interfaces of a store, as a user's own Store has none.
type plainStore struct{ tokenbucket.Store }

// runWithAndWithoutQueue runs test in a bubble, on stores that are Waiters and on stores that are not.
func runWithAndWithoutQueue(t *testing.T, test func(t *testing.T, newStore func(limit string) tokenbucket.Store)) {
	for name, newStore := range map[string]func(string) tokenbucket.Store{
		"sharded": func(limit string) tokenbucket.Store { return newStore(limit) },
		"plain":   func(limit string) tokenbucket.Store { return plainStore{newStore(limit)} },
	} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, newStore) }) })
	}
}

// A requestBatch sends requests in order, without waiting for their responses.
type requestBatch struct {
	handler   http.Handler
	start     time.Time
	group     sync.WaitGroup
	outcomes  [16]string // status@time, by arrival
	responses []*httptest.ResponseRecorder
}

func newRequestBatch(store tokenbucket.Store, opts ...httplimit.Option) *requestBatch {
	return &requestBatch{handler: httplimit.Middleware(store, opts...)(okHandler), start: time.Now()}
}

func (b *requestBatch) sendRequest(ctx context.Context, lines ...string) {
	index, w := len(b.responses), httptest.NewRecorder()
	b.responses = append(b.responses, w)
	b.group.Go(func() {
		b.handler.ServeHTTP(w, newRequest(peerAddr, lines...).WithContext(ctx))
		b.outcomes[index] = fmt.Sprint(w.Code, "@", time.Since(b.start).Round(time.Microsecond))
	})
	synctest.Wait()
}

func (b *requestBatch) waitForOutcomes() string {
	b.group.Wait()
	return strings.Join(b.outcomes[:len(b.responses)], " ")
}

func TestMaxDelayDelaysInArrivalOrderAndRefusesTheRestAtOnce(t *testing.T) {
	runWithAndWithoutQueue(t, func(t *testing.T, newStore func(string) tokenbucket.Store) {
		batch := newRequestBatch(newStore("1/s burst 2"), httplimit.WithMaxDelay(3*time.Second))
		for range 7 {
			batch.sendRequest(t.Context())
		}
		assert.Equal(t, "200@0s 200@0s 200@1s 200@2s 200@3s 429@0s 429@0s", batch.waitForOutcomes())
		assert.Equal(t, "0", batch.responses[2].Header().Get("X-RateLimit-Remaining"))
		assert.Empty(t, batch.responses[2].Header().Get("Retry-After"))
		assert.Equal(t, "4", batch.responses[6].Header().Get("Retry-After"))
		assert.Equal(t, "2", batch.responses[6].Header().Get("X-RateLimit-Limit"))
	})
}

func TestCheapRequestDoesNotOvertakeDelayedOne(t *testing.T) {
	runWithAndWithoutQueue(t, func(t *testing.T, newStore func(string) tokenbucket.Store) {
		batch := newRequestBatch(newStore("1/s burst 5"), httplimit.WithMaxDelay(time.Minute), httplimit.WithCost(getCost))
		batch.sendRequest(t.Context(), "Cost: 5")
		batch.sendRequest(t.Context(), "Cost: 5")
		time.Sleep(2500 * time.Millisecond)
		for _, cost := range []string{"1", "0", "-1"} {
			batch.sendRequest(t.Context(), "Cost: "+cost)
		}
		assert.Equal(t, "200@0s 200@5s 200@6s 200@2.5s 429@2.5s", batch.waitForOutcomes())
	})
}

func TestDisconnectDuringDelayRefundsEveryRule(t *testing.T) {
	runWithAndWithoutQueue(t, func(t *testing.T, newStore func(string) tokenbucket.Store) {
		var results []httplimit.Result
		daily := newStore("10/day")
		batch := newRequestBatch(newStore("1/10s"), httplimit.WithMaxDelay(time.Minute), recordResults(&results),
			httplimit.WithRule(httplimit.Rule{Name: "daily", Store: daily}))
		ctx, cancel := context.WithCancel(t.Context())
		batch.sendRequest(t.Context())
		batch.sendRequest(ctx)
		batch.sendRequest(t.Context())
		time.AfterFunc(time.Second, cancel)
		assert.Equal(t, "200@0s 499@1s 200@10s", batch.waitForOutcomes())
		assert.Equal(t, 8, getRemaining(t, daily, "198.51.100.7"))
		require.Len(t, results, 2)
		assert.True(t, results[1].Allowed)
	})
}

func TestDelayWaitsForTheSlowestRuleAndRefusalChargesNone(t *testing.T) {
	runWithAndWithoutQueue(t, func(t *testing.T, newStore func(string) tokenbucket.Store) {
		daily := newStore("10/day")
		batch := newRequestBatch(daily, httplimit.WithMaxDelay(5*time.Second),
			httplimit.WithRule(httplimit.Rule{Name: "fast", Store: newStore("1/s")}),
			httplimit.WithRule(httplimit.Rule{Name: "account", Store: newStore("1/2s"), Key: getAccount}))
		for range 5 {
			batch.sendRequest(t.Context(), "Account: alice")
		}
		assert.Equal(t, "200@0s 200@2s 200@4s 429@0s 429@0s", batch.waitForOutcomes())
		assert.Equal(t, 7, getRemaining(t, daily, "198.51.100.7"))
	})
}

func TestDifferentClientsWaitInOrderForASharedRule(t *testing.T) {
	runWithAndWithoutQueue(t, func(t *testing.T, newStore func(string) tokenbucket.Store) {
		batch := newRequestBatch(newStore("10/s"), httplimit.WithKey(getAccount), httplimit.WithMaxDelay(3*time.Second),
			httplimit.WithRule(httplimit.Rule{Name: "shared", Store: newStore("1/s")}))
		for i := range 5 {
			batch.sendRequest(t.Context(), fmt.Sprint("Account: ", i))
		}
		assert.Equal(t, "200@0s 200@1s 200@2s 200@3s 429@0s", batch.waitForOutcomes())
	})
}

func TestDelayPastTheRequestDeadlineIsRefusedAtOnce(t *testing.T) {
	runWithAndWithoutQueue(t, func(t *testing.T, newStore func(string) tokenbucket.Store) {
		batch := newRequestBatch(newStore("1/10s"), httplimit.WithMaxDelay(tokenbucket.Never))
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		batch.sendRequest(ctx)
		batch.sendRequest(ctx)
		batch.sendRequest(t.Context())
		assert.Equal(t, "200@0s 429@0s 200@10s", batch.waitForOutcomes())
	})
}

func TestDryRunChargesDelayedRequestsWithoutDelay(t *testing.T) {
	runWithAndWithoutQueue(t, func(t *testing.T, newStore func(string) tokenbucket.Store) {
		var results []httplimit.Result
		batch := newRequestBatch(newStore("1/s"), httplimit.WithMaxDelay(time.Second), httplimit.WithDryRun(), recordResults(&results))
		for range 3 {
			batch.sendRequest(t.Context())
		}
		assert.Equal(t, "200@0s 200@0s 200@0s", batch.waitForOutcomes())
		assert.Equal(t, []bool{true, true, false}, []bool{results[0].Allowed, results[1].Allowed, results[2].Allowed})
	})
}

// failingWaiter is a Waiter whose WaitN returns err.
type failingWaiter struct {
	tokenbucket.Store
	err error
}

func (s failingWaiter) WaitN(context.Context, string, int) error { return s.err }

func TestFailedWaitRefundsTheOtherRules(t *testing.T) {
	for err, expected := range map[error]string{errStore: "200@0s 503@0s", tokenbucket.ErrTooManyWaiters: "200@0s 429@0s"} {
		synctest.Test(t, func(t *testing.T) {
			daily := newStore("10/day")
			batch := newRequestBatch(daily, httplimit.WithMaxDelay(time.Minute),
				httplimit.WithRule(httplimit.Rule{Name: "failing", Store: failingWaiter{newStore("1/s"), err}}))
			batch.sendRequest(t.Context())
			batch.sendRequest(t.Context())
			assert.Equal(t, expected, batch.waitForOutcomes())
			assert.Equal(t, 9, getRemaining(t, daily, "198.51.100.7"))
		})
	}
}
