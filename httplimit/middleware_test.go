package httplimit_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

const peerAddr = "198.51.100.7:40000"

var (
	okHandler = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
	errStore  = errors.New("dial tcp 10.1.2.3:6379: secret")
)

func newStore(limit string) *sharded.Store {
	return tokenbucket.Must(sharded.NewStore(tokenbucket.Must(tokenbucket.ParseLimit(limit))))
}

func newTiers(getTier func(key string) string) *tokenbucket.Tiers {
	return tokenbucket.Must(tokenbucket.NewTiers(
		map[string]tokenbucket.Limit{"free": tokenbucket.PerHour(1, 10), "pro": tokenbucket.PerHour(1, 100)},
		func(_ context.Context, key string) (string, error) { return getTier(key), nil },
		func(_ string, limit tokenbucket.Limit) (*sharded.Store, error) { return sharded.NewStore(limit) }))
}

func getRemaining(t *testing.T, store tokenbucket.Store, key string) int {
	t.Helper()
	return tokenbucket.Must(store.Take(t.Context(), key, 0)).Remaining
}

// failingStore returns an error together with an admission.
type failingStore struct{ tokenbucket.Store }

func (failingStore) Take(context.Context, string, int) (tokenbucket.Decision, error) {
	return tokenbucket.Decision{Allowed: true}, errStore
}

// newRequest returns a request from an address, with header lines written "Name: value".
func newRequest(remoteAddr string, lines ...string) *http.Request {
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.RemoteAddr = remoteAddr
	for _, line := range lines {
		name, value, _ := strings.Cut(line, ": ")
		r.Header.Add(name, value)
	}
	return r
}

func serveRequest(h http.Handler, remoteAddr string, lines ...string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, newRequest(remoteAddr, lines...))
	return w
}

func getAccount(r *http.Request) string { return r.Header.Get("Account") }

func getCost(r *http.Request) int { return tokenbucket.Must(strconv.Atoi(r.Header.Get("Cost"))) }

func recordResults(results *[]httplimit.Result) httplimit.Option {
	return httplimit.WithObserver(func(_ *http.Request, result httplimit.Result) { *results = append(*results, result) })
}

func TestDefaultIsABucketPerAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		served, start := 0, time.Now().Unix()
		h := httplimit.Middleware(newStore("1/10s burst 2"))(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { served++ }))

		w := serveRequest(h, peerAddr)
		assert.Equal(t, http.StatusOK, w.Code)
		assert.Equal(t, http.Header{
			"X-Ratelimit-Limit": {"2"}, "X-Ratelimit-Remaining": {"1"}, "X-Ratelimit-Reset": {fmt.Sprint(start + 10)},
		}, w.Header())

		serveRequest(h, "198.51.100.7:40001")
		w = serveRequest(h, peerAddr)
		assert.Equal(t, http.StatusTooManyRequests, w.Code)
		assert.Equal(t, http.Header{
			"X-Ratelimit-Limit": {"2"}, "X-Ratelimit-Remaining": {"0"}, "X-Ratelimit-Reset": {fmt.Sprint(start + 20)},
			"Retry-After": {"10"}, "Cache-Control": {"no-store"}, "Content-Type": {"text/plain; charset=utf-8"},
		}, w.Header())
		assert.Contains(t, w.Body.String(), "rate limit")
		assert.Equal(t, 2, served)

		assert.Equal(t, http.StatusOK, serveRequest(h, "198.51.100.8:40000").Code)
	})
}

func TestStoreFailureIs503WithoutInternals(t *testing.T) {
	for _, store := range []tokenbucket.Store{failingStore{}, newTiers(func(string) string { return "secret" })} {
		var results []httplimit.Result
		w := serveRequest(httplimit.Middleware(store, recordResults(&results))(nil), peerAddr)
		assert.Equal(t, http.StatusServiceUnavailable, w.Code)
		assert.Equal(t, "Service Unavailable\n", w.Body.String())
		assert.Equal(t, http.Header{"Cache-Control": {"no-store"}, "Content-Type": {"text/plain; charset=utf-8"}}, w.Header())
		require.Len(t, results, 1)
		require.ErrorContains(t, results[0].Err, "secret")
		assert.Equal(t, httplimit.Result{Name: "default", Key: "198.51.100.7", Cost: 1, Err: results[0].Err}, results[0])
	}
}

func TestMissingKeyFallsBackToTheAddress(t *testing.T) {
	h := httplimit.Middleware(newStore("1/h"), httplimit.WithKey(getAccount))(okHandler)
	assert.Equal(t, http.StatusOK, serveRequest(h, peerAddr).Code)
	assert.Equal(t, http.StatusOK, serveRequest(h, "198.51.100.8:1").Code)
	assert.Equal(t, http.StatusTooManyRequests, serveRequest(h, peerAddr, "Account: ").Code)

	assert.Equal(t, http.StatusOK, serveRequest(h, peerAddr, "Account: alice").Code)
	assert.Equal(t, http.StatusTooManyRequests, serveRequest(h, "198.51.100.9:1", "Account: alice").Code)
}

func TestKeyNeverEqualsAnAddressOrAnotherKey(t *testing.T) {
	h := httplimit.Middleware(newStore("1/h"), httplimit.WithKey(getAccount))(okHandler)
	assert.Equal(t, http.StatusOK, serveRequest(h, "[2001:db8::1]:1").Code)
	for _, key := range []string{"198.51.100.7", "key:198.51.100.7", "key:key:198.51.100.7", "2001:db8::", "::", ""} {
		assert.Equal(t, http.StatusOK, serveRequest(h, peerAddr, "Account: "+key).Code, key)
	}
}

func TestOrdinaryKeysReachTheStoreUnchanged(t *testing.T) {
	for _, key := range []string{"acme", "12345", "ada.l@example.com", "org:42", "1.2", "abc:def"} {
		store := newStore("1/h")
		serveRequest(httplimit.Middleware(store, httplimit.WithKey(getAccount))(okHandler), peerAddr, "Account: "+key)
		assert.Zero(t, getRemaining(t, store, key), key)
	}
}

func TestKeyDoesNotRetainAHugeHeader(t *testing.T) {
	var results []httplimit.Result
	r := newRequest(proxyAddr, "X-Forwarded-For: "+strings.Repeat("x", 1<<20)+",203.0.113.9")
	httplimit.Middleware(newStore("1/h"), trustProxies, recordResults(&results))(okHandler).ServeHTTP(httptest.NewRecorder(), r)
	assert.Equal(t, "203.0.113.9", results[0].Key)
	assert.NotSame(t, unsafe.StringData(r.Header.Get("X-Forwarded-For")[1<<20+1:]), unsafe.StringData(results[0].Key))
}

func TestCost(t *testing.T) {
	h := httplimit.Middleware(newStore("1/h burst 10"), httplimit.WithCost(getCost))(okHandler)
	for _, c := range []struct {
		cost, status int
		remaining    string
	}{{7, 200, "3"}, {4, 429, "3"}, {-5, 429, "3"}, {3, 200, "0"}, {0, 200, "0"}} {
		w := serveRequest(h, peerAddr, fmt.Sprint("Cost: ", c.cost))
		assert.Equal(t, c.status, w.Code, c)
		assert.Equal(t, c.remaining, w.Header().Get("X-RateLimit-Remaining"), c)
	}
}

func TestSkippedRequestIsNotChargedOrObserved(t *testing.T) {
	var results []httplimit.Result
	h := httplimit.Middleware(newStore("0/s"), recordResults(&results),
		httplimit.WithSkip(func(r *http.Request) bool { return getAccount(r) == "probe" }))(okHandler)
	w := serveRequest(h, peerAddr, "Account: probe")
	assert.Equal(t, http.StatusOK, w.Code)
	assert.Empty(t, w.Header())
	assert.Empty(t, results)
	assert.Equal(t, http.StatusTooManyRequests, serveRequest(h, peerAddr).Code)
}

func TestDryRunIsSeenOnlyByTheObserver(t *testing.T) {
	var results []httplimit.Result
	store := newStore("1/h")
	for _, store := range []tokenbucket.Store{store, store, failingStore{}} {
		w := serveRequest(httplimit.Middleware(store, httplimit.WithDryRun(), recordResults(&results))(http.NotFoundHandler()), peerAddr)
		assert.Equal(t, http.StatusNotFound, w.Code)
		assert.NotContains(t, w.Header(), "X-Ratelimit-Limit")
		assert.NotContains(t, w.Header(), "Retry-After")
	}
	require.Len(t, results, 3)
	assert.True(t, results[0].Allowed)
	assert.False(t, results[1].Allowed)
	require.ErrorIs(t, results[2].Err, errStore)
}

func TestCustomRefusal(t *testing.T) {
	refusal := httplimit.WithRefusal(func(w http.ResponseWriter, _ *http.Request, status int, result httplimit.Result) {
		w.WriteHeader(status)
		fmt.Fprint(w, result.Name, " ", result.Err != nil)
	})
	h := httplimit.Middleware(newStore("1/h"), refusal, httplimit.WithName("api"))(okHandler)
	assert.Empty(t, serveRequest(h, peerAddr).Body.String())
	w := serveRequest(h, peerAddr)
	assert.Equal(t, http.StatusTooManyRequests, w.Code)
	assert.Equal(t, "api false", w.Body.String())
	assert.NotEmpty(t, w.Header().Get("Retry-After"))

	w = serveRequest(httplimit.Middleware(failingStore{}, refusal)(okHandler), peerAddr)
	assert.Equal(t, http.StatusServiceUnavailable, w.Code)
	assert.Equal(t, "default true", w.Body.String())
}

func TestHandlerAndObserverSeeTheTierAndDecision(t *testing.T) {
	type outerKey struct{}
	var results []httplimit.Result
	h := httplimit.Middleware(newTiers(func(string) string { return "pro" }),
		httplimit.WithName("api"), httplimit.WithKey(getAccount), httplimit.WithResultInContext(), recordResults(&results),
	)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		result, found := httplimit.FromContext(r.Context())
		assert.True(t, found)
		assert.Equal(t, "kept", r.Context().Value(outerKey{}))
		results = append(results, result)
	}))
	h.ServeHTTP(httptest.NewRecorder(), newRequest(peerAddr, "Account: acme").WithContext(context.WithValue(t.Context(), outerKey{}, "kept")))

	require.Len(t, results, 2)
	assert.Equal(t, results[0], results[1])
	assert.Equal(t, 99, results[0].Remaining)
	assert.Equal(t, httplimit.Result{Decision: results[0].Decision, Name: "api", Tier: "pro", Key: "acme", Cost: 1}, results[0])

	_, found := httplimit.FromContext(t.Context())
	assert.False(t, found)
}

func TestRulesAreAllOrNothing(t *testing.T) {
	var results []httplimit.Result
	byAddress, byAccount := newStore("1/h burst 3"), newTiers(func(string) string { return "free" })
	h := httplimit.Middleware(byAddress, httplimit.WithName("address"), recordResults(&results),
		httplimit.WithRule(httplimit.Rule{Name: "account", Store: byAccount, Key: getAccount, Cost: getCost}))(okHandler)

	for _, c := range []struct {
		account, cost       string
		status              int
		ruleName, remaining string
	}{
		{"alice", "6", 200, "account/free", "4"},
		{"alice", "6", 429, "account/free", "4"},
		{"alice", "1", 200, "address/", "1"},
		{"bob", "1", 200, "address/", "0"},
		{"alice", "1", 429, "address/", "0"},
	} {
		w := serveRequest(h, peerAddr, "Account: "+c.account, "Cost: "+c.cost)
		last := results[len(results)-1]
		assert.Equal(t, c.status, w.Code, c)
		assert.Equal(t, c.ruleName, last.Name+"/"+last.Tier, c)
		assert.Equal(t, c.remaining, w.Header().Get("X-RateLimit-Remaining"), c)
	}
	assert.Equal(t, 3, getRemaining(t, byAccount, "alice"))
}

func TestFailingRuleChargesNoOther(t *testing.T) {
	for _, failing := range []tokenbucket.Store{failingStore{}, newTiers(func(string) string { return "gone" })} {
		var results []httplimit.Result
		store := newStore("1/h")
		h := httplimit.Middleware(store, recordResults(&results), httplimit.WithRule(httplimit.Rule{Name: "failing", Store: failing}))(okHandler)
		assert.Equal(t, http.StatusServiceUnavailable, serveRequest(h, peerAddr).Code)
		assert.Equal(t, "failing", results[0].Name)
		assert.Equal(t, 1, getRemaining(t, store, "198.51.100.7"))
	}
}

func TestClientTextNeverReachesTheResponse(t *testing.T) {
	const text = "<script>"
	byKey := newTiers(func(key string) string { return key })
	for _, store := range []tokenbucket.Store{newStore("1/h"), newStore("0/s"), byKey} {
		h := httplimit.Middleware(store, httplimit.WithKey(getAccount), httplimit.WithIETFHeaders())(okHandler)
		w := serveRequest(h, peerAddr, "Account: "+text)
		assert.NotContains(t, fmt.Sprint(w.Header(), w.Body), text)
	}
}

func TestInvalidOptionsPanicAtConstruction(t *testing.T) {
	for expected, option := range map[string]httplimit.Option{
		"WithTrustedProxies: proxies[0] = invalid Prefix is not a valid prefix":                          httplimit.WithTrustedProxies(netip.Prefix{}),
		`WithProxyHeader("X-Real-Ip") requires WithTrustedProxies, or any client could forge the header`: httplimit.WithProxyHeader("X-Real-IP"),
		`WithProxyHeader: name = "X-Real-IP:" is not a valid header name`:                                httplimit.WithProxyHeader("X-Real-IP:"),
		"WithIPv6Prefix: bits = 0 is outside 1 to 128":                                                   httplimit.WithIPv6Prefix(0),
		"WithIPv6Prefix: bits = 129 is outside 1 to 128":                                                 httplimit.WithIPv6Prefix(129),
		"WithMaxDelay: duration = -1s is negative":                                                       httplimit.WithMaxDelay(-time.Second),
		"WithName: name is empty":                                                                        httplimit.WithName(""),
		"WithRule: rule.Name is empty":                                                                   httplimit.WithRule(httplimit.Rule{}),
		`the Store of rule "account" is nil`:                                                             httplimit.WithRule(httplimit.Rule{Name: "account"}),
	} {
		assert.PanicsWithValue(t, "httplimit: "+expected, func() { httplimit.Middleware(newStore("1/s"), option) })
	}
}

func TestConcurrentRequestsGetExactlyTheBurst(t *testing.T) {
	var served atomic.Int64
	server := httptest.NewServer(httplimit.Middleware(newStore("1/day burst 50"))(
		http.HandlerFunc(func(http.ResponseWriter, *http.Request) { served.Add(1) })))
	defer server.Close()
	var group errgroup.Group
	group.SetLimit(8)
	for range 200 {
		group.Go(func() error {
			response, err := server.Client().Get(server.URL)
			if err != nil {
				return err
			}
			return response.Body.Close()
		})
	}
	require.NoError(t, group.Wait())
	assert.EqualValues(t, 50, served.Load())
}

// discardWriter is a response writer that allocates nothing of its own.
type discardWriter http.Header

func (w discardWriter) Header() http.Header       { return http.Header(w) }
func (discardWriter) Write(p []byte) (int, error) { return len(p), nil }
func (discardWriter) WriteHeader(int)             {}

func TestAllocationsPerRequest(t *testing.T) {
	proxied := httplimit.WithTrustedProxies(netip.MustParsePrefix("198.51.100.0/24"))
	for name, c := range map[string]struct {
		limit    func(http.Handler) http.Handler
		r        *http.Request
		expected float64
	}{
		"IPv4":    {httplimit.Middleware(newStore("1000000/s")), newRequest(peerAddr), 1},
		"IPv6":    {httplimit.Middleware(newStore("1000000/s")), newRequest("[2001:db8:aaaa:bbbb:1:2:3:4]:1"), 2},
		"proxied": {httplimit.Middleware(newStore("1000000/s"), proxied), newRequest(peerAddr, "X-Forwarded-For: junk, 203.0.113.9"), 1},
		"tiered":  {httplimit.Middleware(newTiers(func(string) string { return "pro" }), httplimit.WithKey(getAccount)), newRequest(peerAddr, "Account: a"), 1},
		"on time": {httplimit.Middleware(newStore("1000000/s"), httplimit.WithMaxDelay(time.Second)), newRequest(peerAddr), 1},
		"denied":  {httplimit.Middleware(newStore("1/h")), newRequest(peerAddr), 1},
		"body":    {httplimit.Middleware(newStore("1000000/s")), httptest.NewRequest(http.MethodPost, "/", strings.NewReader("body")), 1},
	} {
		h, w := c.limit(okHandler), discardWriter{}
		assert.Equal(t, c.expected, testing.AllocsPerRun(50, func() { clear(w); h.ServeHTTP(w, c.r) }), name)
	}
}

func TestRefusalIsNeverCacheable(t *testing.T) {
	customRefusal := httplimit.WithRefusal(func(w http.ResponseWriter, _ *http.Request, status int, _ httplimit.Result) { w.WriteHeader(status) })
	for _, store := range []tokenbucket.Store{newStore("0/s"), failingStore{}} {
		for _, opts := range [][]httplimit.Option{nil, {customRefusal}} {
			w := httptest.NewRecorder()
			w.Header().Set("Cache-Control", "public, max-age=600")
			w.Header().Set("CDN-Cache-Control", "max-age=600")
			httplimit.Middleware(store, opts...)(okHandler).ServeHTTP(w, newRequest(peerAddr))
			assert.Equal(t, []string{"no-store"}, w.Header().Values("Cache-Control"))
			assert.Empty(t, w.Header().Values("CDN-Cache-Control"))
		}
	}
}

// blockingStore returns from Take when its context ends, as a remote store does in mid-call.
type blockingStore struct{ tokenbucket.Store }

func (blockingStore) Take(ctx context.Context, _ string, _ int) (tokenbucket.Decision, error) {
	<-ctx.Done()
	return tokenbucket.Decision{}, fmt.Errorf("take: %w", ctx.Err())
}

func TestDisconnectIsNotAStoreFailure(t *testing.T) {
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	expired, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	for name, c := range map[string]struct {
		ctx                 context.Context
		store               tokenbucket.Store
		status, resultCount int
	}{
		"disconnect":               {canceled, blockingStore{}, 499, 0},
		"slow store":               {expired, blockingStore{}, 503, 1},
		"failure after disconnect": {canceled, failingStore{}, 503, 1},
	} {
		var results []httplimit.Result
		w := httptest.NewRecorder()
		httplimit.Middleware(c.store, recordResults(&results))(nil).ServeHTTP(w, newRequest(peerAddr).WithContext(c.ctx))
		assert.Equal(t, c.status, w.Code, name)
		assert.Len(t, results, c.resultCount, name)
	}
}

func TestWrappedTiersReportTheTierAndGetTheRefund(t *testing.T) {
	wrapInAll := func(store tokenbucket.Store) tokenbucket.Store { return tokenbucket.All(newStore("1000/h"), store) }
	wrapInFallback := func(store tokenbucket.Store) tokenbucket.Store {
		return tokenbucket.NewFallback(store, newStore("1000/h"), nil)
	}
	for name, wrapStore := range map[string]func(tokenbucket.Store) tokenbucket.Store{
		"All":             wrapInAll,
		"Fallback":        wrapInFallback,
		"All of Fallback": func(store tokenbucket.Store) tokenbucket.Store { return wrapInAll(wrapInFallback(store)) },
		"Fallback of All": func(store tokenbucket.Store) tokenbucket.Store { return wrapInFallback(wrapInAll(store)) },
	} {
		var results []httplimit.Result
		tier := "free"
		tiers := newTiers(func(string) string { return tier })
		serveRequest(httplimit.Middleware(wrapStore(tiers), keyAlice, refundSuccess, recordResults(&results))(
			http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
				assert.Equal(t, 9, getRemaining(t, tiers, "alice"), name)
				tier = "pro"
				tokenbucket.Must(tiers.Take(t.Context(), "alice", 100))
			})), peerAddr)

		require.Len(t, results, 1, name)
		assert.Equal(t, "free", results[0].Tier, name)
		assert.Zero(t, getRemaining(t, tiers, "alice"), name)
		tier = "free"
		assert.Equal(t, 10, getRemaining(t, tiers, "alice"), name)
	}
}

// A countingTiers embeds Tiers, so it has a Resolve method that would bypass its own Take.
type countingTiers struct {
	*tokenbucket.Tiers
	takeCount int
}

func (s *countingTiers) Take(ctx context.Context, key string, n int) (tokenbucket.Decision, error) {
	s.takeCount++
	return s.Tiers.Take(ctx, key, n)
}

func TestStoreThatEmbedsTiersKeepsItsOwnTake(t *testing.T) {
	store := &countingTiers{Tiers: newTiers(func(string) string { return "free" })}
	httplimit.Middleware(store)(okHandler).ServeHTTP(httptest.NewRecorder(), newRequest(peerAddr))
	assert.Equal(t, 1, store.takeCount)
}
