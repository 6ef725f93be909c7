package httplimit_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

// A fakeUpstream records when each request arrives. It answers with the status and
// headers that the request carries.
type fakeUpstream struct {
	*httplimit.Transport
	start    time.Time
	mu       sync.Mutex
	arrivals []string
}

func newUpstream(store tokenbucket.Store) *fakeUpstream {
	u := &fakeUpstream{start: time.Now()}
	u.Transport = &httplimit.Transport{Store: store, Base: roundTripFunc(func(r *http.Request) (*http.Response, error) {
		u.mu.Lock()
		u.arrivals = append(u.arrivals, fmt.Sprint(r.URL.Path[1:], "@", time.Since(u.start)))
		u.mu.Unlock()
		response := &http.Response{StatusCode: http.StatusOK, Header: r.Header, Body: http.NoBody}
		_, _ = fmt.Sscan(r.Header.Get("Status"), &response.StatusCode)
		if latency, err := time.ParseDuration(r.Header.Get("Latency")); err == nil {
			time.Sleep(latency)
		}
		return response, nil
	})}
	return u
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func (u *fakeUpstream) sendGet(ctx context.Context, url string, lines ...string) error {
	r := httptest.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	r.Header = newRequest(peerAddr, lines...).Header
	response, err := u.RoundTrip(r)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

// startGets starts the requests in order, and returns the group that waits for them.
func (u *fakeUpstream) startGets(ctx context.Context, urls ...string) *errgroup.Group {
	group := new(errgroup.Group)
	for _, url := range urls {
		group.Go(func() error { return u.sendGet(ctx, url) })
		synctest.Wait()
	}
	return group
}

func TestTransportPacesEachHostInArrivalOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := newUpstream(newStore("1/3s burst 2"))
		require.NoError(t, u.startGets(t.Context(),
			"http://a.test/1", "http://A.test/2", "http://a.test:80/3", "https://a.test:443/4", "http://a.test/5",
			"http://b.test/other", "http://a.test:81/port").Wait())
		assert.Equal(t, []string{"1@0s", "2@0s", "other@0s", "port@0s", "3@3s", "4@6s", "5@9s"}, u.arrivals)
	})
}

func TestTransportHoldsForTheStatedTime(t *testing.T) {
	const skewed = "Date: Mon, 01 Jan 2024 00:00:00 GMT"
	for lines, expected := range map[string]string{
		"Status: 429\nRetry-After: 7":                                                          "7s",
		"Status: 503\nRetry-After: 7":                                                          "7s",
		"Status: 429\nRetry-After: Sat, 01 Jan 2000 00:00:09 GMT":                              "9s",
		"Status: 429\nRetry-After: Mon, 01 Jan 2024 00:00:09 GMT\n" + skewed:                   "9s",
		"Status: 429\nRetry-After: 7\nX-RateLimit-Reset: 60":                                   "7s",
		"Status: 429\nX-RateLimit-Reset: 60":                                                   "1m0s",
		"Status: 429\nX-RateLimit-Reset: 1704067230\n" + skewed:                                "30s",
		"Status: 429\nRetry-After: 99999999999999999999999":                                    "1h0m0s",
		"Status: 429\nRetry-After: 99999999999999999999999 and then some junk":                 "0s",
		"Status: 429\nRetry-After: -5":                                                         "0s",
		"Status: 429\nRetry-After: Fri, 31 Dec 1999 23:59:59 GMT":                              "0s",
		"Status: 429\nX-RateLimit-Reset: 1704067205000\n" + skewed:                             "5s",
		"Status: 429\nX-RateLimit-Reset: 1704067205.5\n" + skewed:                              "5.5s",
		"Status: 429\nX-RateLimit-Reset: 1.5":                                                  "1.5s",
		"Status: 429\nX-Rate-Limit-Reset: 4":                                                   "4s",
		"Status: 429\nRetry-After: 2.5":                                                        "2.5s",
		"Status: 429\nRetry-After: 1m":                                                         "0s",
		"Status: 429\nRetry-After: NaN":                                                        "0s",
		"Status: 429\nretry-after-ms: 1500":                                                    "1.5s",
		"Status: 429\nretry-after-ms: 1500\nRetry-After: 2":                                    "1.5s",
		"Status: 429\nRateLimit: \"api\";r=0;t=8":                                              "8s",
		"Status: 429\nRateLimit: \"a\";a=0;w=8, \"b;a=0\";a=5;w=900\nRateLimit: \"c\";a=0;w=9": "9s",
		"Status: 403\nRetry-After: 60":                                                         "1m0s",
		"Status: 403\nX-RateLimit-Remaining: 0\nX-RateLimit-Reset: 60":                         "1m0s",
		"Status: 403\nX-RateLimit-Reset: 60":                                                   "0s",
		"Status: 403":                                                                          "0s",
		"Status: 429\nX-RateLimit-Remaining: 4000\nX-RateLimit-Reset: 3480":                    "0s",
		"Status: 429":                        "0s",
		"Status: 503\nX-RateLimit-Reset: 60": "0s",
		"Status: 301\nRetry-After: 7":        "0s",
	} {
		synctest.Test(t, func(t *testing.T) {
			u := newUpstream(newStore("unlimited"))
			require.NoError(t, u.sendGet(t.Context(), "http://a.test/1", strings.Split(lines, "\n")...))
			require.NoError(t, u.sendGet(t.Context(), "http://b.test/other"))
			require.NoError(t, u.sendGet(t.Context(), "http://a.test/2"))
			assert.Equal(t, []string{"1@0s", "other@0s", "2@" + expected}, u.arrivals, lines)
		})
	}
}

func TestMaxHold(t *testing.T) {
	for maxHold, expected := range map[time.Duration]string{time.Second: "2@1s", -1: "2@0s"} {
		synctest.Test(t, func(t *testing.T) {
			u := newUpstream(newStore("unlimited"))
			u.MaxHold = maxHold
			require.NoError(t, u.sendGet(t.Context(), "http://a.test/1", "Status: 429", "Retry-After: 60"))
			require.NoError(t, u.sendGet(t.Context(), "http://a.test/2"))
			assert.Equal(t, expected, u.arrivals[1])
		})
	}
}

func TestHoldAppliesToWaitersAndReleasesOnlyTheBalance(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := newUpstream(newStore("1/s burst 3"))
		var refused errgroup.Group
		for i, seconds := range []int{10, 60, 20} {
			refused.Go(func() error {
				return u.sendGet(t.Context(), "http://a.test/0", "Status: 429", fmt.Sprint("Retry-After: ", seconds), fmt.Sprintf("Latency: %dms", i+1))
			})
		}
		synctest.Wait()
		waiting := u.startGets(t.Context(), "http://a.test/1", "http://a.test/2", "http://a.test/3", "http://a.test/4", "http://a.test/5")
		require.NoError(t, errors.Join(refused.Wait(), waiting.Wait()))
		assert.Equal(t, []string{"4@1m1.002s", "5@1m2.002s"}, u.arrivals[6:])
		assert.ElementsMatch(t, []string{"1@1m0.002s", "2@1m0.002s", "3@1m0.002s"}, u.arrivals[3:6])
	})
}

func TestCanceledRequestLeavesTheQueueAndSpendsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := newUpstream(newStore("1/10s"))
		ctx, cancel := context.WithCancel(t.Context())
		canceled := u.startGets(ctx, "http://a.test/1", "http://a.test/head", "http://a.test/second")
		behind := u.startGets(t.Context(), "http://a.test/2")
		cancel()
		require.ErrorIs(t, canceled.Wait(), context.Canceled)
		assert.Equal(t, context.Canceled, u.sendGet(ctx, "http://b.test/already-canceled"))
		assert.Equal(t, 1, getRemaining(t, u.Store, "b.test"))
		require.NoError(t, behind.Wait())
		assert.Equal(t, []string{"1@0s", "2@10s"}, u.arrivals)
	})
}

func TestWaitPastTheDeadlineFailsAtOnce(t *testing.T) {
	for limit, lines := range map[string][]string{"1/min": nil, "unlimited": {"Status: 429", "Retry-After: 60"}} {
		synctest.Test(t, func(t *testing.T) {
			u := newUpstream(newStore(limit))
			ctx, cancel := context.WithTimeout(t.Context(), 59*time.Second)
			defer cancel()
			require.NoError(t, u.sendGet(ctx, "http://a.test/1", lines...))
			err := u.sendGet(ctx, "http://a.test/2")
			require.ErrorIs(t, err, tokenbucket.ErrWouldExceedDeadline)
			require.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Zero(t, time.Since(u.start))
		})
	}
}

func TestRaisedLimitWakesAWaitingRequestWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newStore("1/h")
		u := newUpstream(store)
		group := u.startGets(t.Context(), "http://a.test/1", "http://a.test/2")
		require.NoError(t, store.SetLimit(tokenbucket.PerSecond(100, 1)))
		require.NoError(t, group.Wait())
		assert.Equal(t, []string{"1@0s", "2@1s"}, u.arrivals)
	})
}

type closeRecorder struct {
	io.Reader
	closed bool
}

func (c *closeRecorder) Close() error { c.closed = true; return nil }

func TestUnsendableRequestFailsAndItsBodyIsClosed(t *testing.T) {
	spent := newStore("0/s burst 1")
	tokenbucket.Must(spent.Take(t.Context(), "a.test", 1))
	for store, expected := range map[tokenbucket.Store]struct {
		cause error
		text  string
	}{
		newStore("0/s"): {tokenbucket.ErrExceedsBurst, "n = 1 exceeds Burst = 0"},
		spent:           {tokenbucket.ErrExhausted, "n = 1 will never be available"},
		failingStore{}:  {errStore, errStore.Error()},
		nil:             {nil, "Transport.Store is nil"},
	} {
		u, body := newUpstream(store), &closeRecorder{}
		_, err := u.RoundTrip(httptest.NewRequest(http.MethodPost, "http://a.test/1", body)) //nolint:bodyclose // there is no response
		require.ErrorContains(t, err, expected.text)
		if expected.cause != nil {
			require.ErrorIs(t, err, expected.cause)
		}
		assert.True(t, body.closed)
		assert.Empty(t, u.arrivals)
	}
}

func TestTransportObeysTheMiddlewareOverARealConnection(t *testing.T) {
	server := httptest.NewServer(httplimit.Middleware(newStore("1/h"))(okHandler))
	defer server.Close()
	client := &http.Client{Transport: &httplimit.Transport{Store: newStore("unlimited")}, Timeout: time.Minute}
	defer client.CloseIdleConnections()
	for _, expected := range []int{http.StatusOK, http.StatusTooManyRequests} {
		response, err := client.Get(server.URL)
		require.NoError(t, err)
		assert.Equal(t, expected, response.StatusCode)
		require.NoError(t, response.Body.Close())
	}
	_, err := client.Get(server.URL) //nolint:bodyclose // there is no response
	require.ErrorIs(t, err, tokenbucket.ErrWouldExceedDeadline)
}

func TestClientErrorIsATimeoutOnlyForADeadline(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	drained := newStore("1/h")
	require.NoError(t, drained.Charge(ctx, "a.test", 1))
	for store, expected := range map[tokenbucket.Store]bool{drained: true, failingStore{}: false} {
		client := &http.Client{Transport: newUpstream(store)}
		_, err := client.Do(tokenbucket.Must(http.NewRequestWithContext(ctx, http.MethodGet, "http://a.test/", nil))) //nolint:bodyclose // there is no response
		require.Error(t, err)
		assert.Equal(t, expected, os.IsTimeout(err), err)
	}
}

// No response can hold a host for longer than MaxHold.
func FuzzRetryAfter(f *testing.F) {
	f.Add("7", "", "")
	f.Add("Fri, 31 Dec 9999 23:59:59 GMT", "", "Mon, 01 Jan 0001 00:00:00 GMT")
	f.Add("", "18446744073709551616", "junk")
	f.Fuzz(func(t *testing.T, retryAfter, reset, date string) {
		synctest.Test(t, func(t *testing.T) {
			u := newUpstream(newStore("unlimited"))
			u.MaxHold = time.Minute
			require.NoError(t, u.sendGet(t.Context(), "http://a.test/1", "Status: 429", "Retry-After: "+retryAfter, "X-RateLimit-Reset: "+reset, "Date: "+date))
			require.NoError(t, u.sendGet(t.Context(), "http://a.test/2"))
			require.LessOrEqual(t, time.Since(u.start), time.Minute)
		})
	})
}

func TestResetUsesTheLocalClockIfDateAgrees(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(30*365*24*time.Hour + 700*time.Millisecond)
		u := newUpstream(newStore("unlimited"))
		require.NoError(t, u.sendGet(t.Context(), "http://a.test/1", "Status: 429", "Date: "+time.Now().UTC().Format(http.TimeFormat),
			fmt.Sprint("X-RateLimit-Reset: ", time.Now().Add(5*time.Second).UnixMilli())))
		require.NoError(t, u.sendGet(t.Context(), "http://a.test/2"))
		assert.Equal(t, "2@5s", u.arrivals[1])
	})
}

func TestTransportKeyAndCost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := newUpstream(newStore("1/s burst 3"))
		u.Key, u.Cost = getAccount, getCost
		require.NoError(t, u.sendGet(t.Context(), "http://a.test/1", "Account: alice", "Cost: 3"))
		require.NoError(t, u.sendGet(t.Context(), "http://a.test/bob", "Account: bob", "Cost: 1", "Status: 429", "Retry-After: 9"))
		require.NoError(t, u.sendGet(t.Context(), "http://a.test/host", "Cost: 3"))
		assert.Zero(t, getRemaining(t, u.Store, "a.test"))
		require.NoError(t, u.sendGet(t.Context(), "http://b.test/2", "Account: alice", "Cost: 2"))
		require.NoError(t, u.sendGet(t.Context(), "http://b.test/bob", "Account: bob", "Cost: 0"))
		assert.Equal(t, []string{"1@0s", "bob@0s", "host@0s", "2@2s", "bob@9s"}, u.arrivals)

		err := u.sendGet(t.Context(), "http://a.test/3", "Account: secret", "Cost: 4")
		require.ErrorIs(t, err, tokenbucket.ErrExceedsBurst)
		assert.NotContains(t, err.Error(), "secret")
		require.ErrorContains(t, u.sendGet(t.Context(), "http://a.test/3", "Cost: -1"), "-1")
	})
}

func TestCheapRequestsOfAnotherTransportDoNotStarveACostlyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newStore("1/s burst 5")
		cheap, costly := newUpstream(store), newUpstream(store)
		costly.Cost = func(*http.Request) int { return 5 }
		group := cheap.startGets(t.Context(), slices.Repeat([]string{"http://a.test/cheap"}, 60)...)
		require.NoError(t, costly.sendGet(t.Context(), "http://a.test/costly"))
		assert.Less(t, time.Since(costly.start), 10*time.Second)
		require.NoError(t, group.Wait())
	})
}

func TestHoldThatBeginsDuringAWaitDelaysTheWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := newUpstream(newStore("1/10s"))
		var refused errgroup.Group
		refused.Go(func() error {
			return u.sendGet(t.Context(), "http://a.test/1", "Status: 429", "Retry-After: 8", "Latency: 5s")
		})
		synctest.Wait()
		require.NoError(t, errors.Join(u.startGets(t.Context(), "http://a.test/2", "http://a.test/3").Wait(), refused.Wait()))
		assert.Equal(t, []string{"1@0s", "2@13s", "3@23s"}, u.arrivals)
	})
}

func TestPauseStoreHoldsOtherTransports(t *testing.T) {
	for pauseStore, expected := range map[bool]time.Duration{false: 0, true: 30 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			store := newStore("10/s")
			first, second := newUpstream(store), newUpstream(store)
			first.PauseStore, first.MaxHold = pauseStore, 30*time.Second
			require.NoError(t, first.sendGet(t.Context(), "http://a.test/1", "Status: 429", "Retry-After: 600"))
			require.NoError(t, second.sendGet(t.Context(), "http://a.test/2"))
			assert.InDelta(t, expected, time.Since(second.start), 100)
		})
	}
}

func TestUnsupportedPauseHoldsLocallyAndWarnsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		output, u := captureLog(t), newUpstream(newStore("unlimited"))
		u.PauseStore = true
		for range 2 {
			require.NoError(t, u.sendGet(t.Context(), "http://a.test/1", "Status: 429", "Retry-After: 7"))
		}
		assert.Equal(t, []string{"1@0s", "1@7s"}, u.arrivals)
		assert.Equal(t, 1, strings.Count(output.String(), "PauseStore"))
	})
}

func TestHeldHostRetainsUnder200Bytes(t *testing.T) {
	getHeapBytes := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	const hostCount = 20_000
	refusal := &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"3600"}}, Body: http.NoBody}
	transport := &httplimit.Transport{Store: newStore("1/h"), Base: roundTripFunc(func(*http.Request) (*http.Response, error) { return refusal, nil })}
	path, before := strings.Repeat("x", 8<<10), getHeapBytes()
	for i := range hostCount {
		text := fmt.Sprintf("%06d.test/%s", i, path) // as after url.Parse, the host is a substring of the URL
		response, err := transport.RoundTrip(&http.Request{URL: &url.URL{Scheme: "http", Host: text[:len("000000.test")]}})
		require.NoError(t, errors.Join(err, response.Body.Close()))
	}
	assert.Less(t, (getHeapBytes()-before)/hostCount, 200)
	runtime.KeepAlive(transport)
}
