package httplimit_test

import (
	"fmt"
	"math"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func TestRetryAfterAndResetRoundUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := httplimit.Middleware(newStore("1/1500ms"))(okHandler)
		time.Sleep(time.Hour + 700*time.Millisecond)
		serveRequest(h, peerAddr)
		header := serveRequest(h, peerAddr).Header()
		assert.Equal(t, "2", header.Get("Retry-After"))
		assert.Equal(t, fmt.Sprint(time.Now().Unix()+3), header.Get("X-RateLimit-Reset"))
	})
}

func TestRetryAfterCountsPartialRefill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := httplimit.Middleware(newStore("1/100s burst 2"))(okHandler)
		serveRequest(h, peerAddr)
		time.Sleep(3 * time.Second)
		assert.Equal(t, http.StatusOK, serveRequest(h, peerAddr).Code)
		assert.Equal(t, "97", serveRequest(h, peerAddr).Header().Get("Retry-After"))
	})
}

func TestInfiniteWaitHasNoRetryAfterOrReset(t *testing.T) {
	h := httplimit.Middleware(newStore("0/s burst 1"))(okHandler)
	serveRequest(h, peerAddr)
	w := serveRequest(h, peerAddr)
	assert.Equal(t, http.StatusTooManyRequests, w.Code)
	assert.NotContains(t, w.Header(), "Retry-After")
	assert.NotContains(t, w.Header(), "X-Ratelimit-Reset")
	assert.Equal(t, "0", w.Header().Get("X-RateLimit-Remaining"))
}

func TestUnlimitedSetsNoHeaders(t *testing.T) {
	w := serveRequest(httplimit.Middleware(newStore("unlimited"), httplimit.WithIETFHeaders())(okHandler), peerAddr)
	assert.Equal(t, http.StatusOK, w.Code)
	assert.Empty(t, w.Header())
}

func TestLongestKeyAndLargestNumbersAreNotTruncated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const addr, burst, years = "2001:db80:1111:2222:3333:4444:5555:6666", min(1<<48, math.MaxInt), 280
		var results []httplimit.Result
		store := tokenbucket.Must(sharded.NewStore(tokenbucket.Every(365*24*time.Hour, burst)))
		w := serveRequest(httplimit.Middleware(store, httplimit.WithIPv6Prefix(128), httplimit.WithCost(getCost), recordResults(&results))(okHandler),
			"["+addr+"]:1", fmt.Sprint("Cost: ", years))
		assert.Equal(t, addr, results[0].Key)
		assert.Equal(t, fmt.Sprint(burst), w.Header().Get("X-RateLimit-Limit"))
		assert.Equal(t, fmt.Sprint(burst-years), w.Header().Get("X-RateLimit-Remaining"))
		full := time.Now().Add(results[0].ResetAfter).Add(time.Second - 1)
		assert.Greater(t, full.Year(), 2262, "past the range of Unix nanoseconds")
		assert.Equal(t, fmt.Sprint(full.Unix()), w.Header().Get("X-RateLimit-Reset"))
	})
}

func TestAddingToOneHeaderLeavesTheOthers(t *testing.T) {
	w := serveRequest(httplimit.Middleware(newStore("5/h"), httplimit.WithIETFHeaders())(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Add("X-RateLimit-Limit", "added")
		w.Header().Add("RateLimit-Policy", "added")
	})), peerAddr)
	assert.Equal(t, "4", w.Header().Get("X-RateLimit-Remaining"))
	assert.Contains(t, w.Header().Get("RateLimit"), "a=4")
}

func TestStackedMiddlewaresShowTheTighterOnce(t *testing.T) {
	for _, c := range []struct{ tight, loose string }{
		{"1/min burst 2", "1/s burst 50"},
		{"1/min burst 2", "unlimited"},
		{"1/min burst 2", "1/s burst 2"},
		{"0/s burst 2", "1/s burst 2"},
	} {
		for _, order := range [][2]string{{c.tight, c.loose}, {c.loose, c.tight}} {
			synctest.Test(t, func(t *testing.T) {
				limit := func(text string) func(http.Handler) http.Handler {
					return httplimit.Middleware(newStore(text), httplimit.WithName(text), httplimit.WithIETFHeaders())
				}
				stacked, alone := limit(order[0])(limit(order[1])(okHandler)), limit(c.tight)(okHandler)
				for range 3 {
					assert.Equal(t, serveRequest(alone, peerAddr).Header(), serveRequest(stacked, peerAddr).Header(), order)
					time.Sleep(time.Second / 2)
				}
			})
		}
	}
}

func TestInnerDenialReplacesTheOuterHeaders(t *testing.T) {
	inner := httplimit.Middleware(newStore("1/h burst 50"), httplimit.WithCost(getCost))
	w := serveRequest(httplimit.Middleware(newStore("2/h"), httplimit.WithIETFHeaders())(inner(okHandler)), peerAddr, "Cost: 51")
	assert.Equal(t, []string{"50"}, w.Header().Values("X-RateLimit-Remaining"))
	assert.NotContains(t, w.Header(), "Ratelimit")
}

func TestIETFFields(t *testing.T) {
	for _, c := range []struct {
		limit, name   string
		requests      int
		policy, state string
	}{
		{"100/min", "api", 50, `"api";q=100;w=60`, `"api";a=50;w=1;r=50;t=1`},
		{"10/min", "api", 10, `"api";q=10;w=60`, `"api";a=0;w=6;r=0;t=6`},
		{"3/10s", "api", 2, `"api";q=3;w=10`, `"api";a=1;w=4;r=1;t=4`},
		{"1/1500ms burst 3", "api", 4, `"api";q=3;w=5`, `"api";a=0;w=2;r=0;t=2`},
		{"1000/s burst 1", "api", 1, `"api";q=1;w=1`, `"api";a=0;w=1;r=0;t=1`},
		{"0/s burst 2", "api", 1, `"api";q=2`, `"api";a=1;r=1`},
		{"1/year burst 1000", "api", 1, `"api";q=1000`, `"api";a=999;w=31536000;r=999;t=31536000`},
		{"5/s burst 0", "a\"b\\c\r\né", 1, `"a\"b\\c___";q=0`, `"a\"b\\c___";a=0;r=0`},
	} {
		synctest.Test(t, func(t *testing.T) {
			h := httplimit.Middleware(newStore(c.limit), httplimit.WithName(c.name), httplimit.WithIETFHeaders())(okHandler)
			var header http.Header
			for range c.requests {
				header = serveRequest(h, peerAddr).Header()
			}
			assert.Equal(t, []string{c.policy}, header.Values("RateLimit-Policy"))
			assert.Equal(t, []string{c.state}, header.Values("RateLimit"))
		})
	}
}

func TestIETFPolicyIsNamedForTheTier(t *testing.T) {
	h := httplimit.Middleware(newTiers(func(string) string { return "free" }), httplimit.WithIETFHeaders())(okHandler)
	assert.Equal(t, `"free";q=10;w=36000`, serveRequest(h, peerAddr).Header().Get("RateLimit-Policy"))
}

func TestIETFWindowEndsAtTheNextToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newStore("1/10s burst 5")
		h := httplimit.Middleware(store, keyAlice, httplimit.WithCost(getCost), httplimit.WithIETFHeaders())(okHandler)
		getState := func(cost string) string { return serveRequest(h, peerAddr, "Cost: "+cost).Header().Get("RateLimit") }
		assert.Equal(t, `"default";a=5;w=10;r=5;t=10`, getState("0"))
		getState("3")
		time.Sleep(4 * time.Second)
		assert.Equal(t, `"default";a=1;w=6;r=1;t=6`, getState("1"))
		require.NoError(t, store.Charge(t.Context(), "alice", 3))
		assert.Equal(t, `"default";a=0;w=26;r=0;t=26`, getState("0"))
	})
}

func TestIETFFieldsHaveOneItemPerRule(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := httplimit.Middleware(newStore("1/2s"), httplimit.WithName("burst"), httplimit.WithIETFHeaders(),
			httplimit.WithRule(httplimit.Rule{Name: "open", Store: newStore("unlimited")}),
			httplimit.WithRule(httplimit.Rule{Name: "Burst", Store: newStore("60/h")}))(okHandler)
		header := serveRequest(h, peerAddr).Header()
		assert.Equal(t, []string{`"burst";q=1;w=2, "Burst-3";q=60;w=3600`}, header.Values("RateLimit-Policy"))
		assert.Equal(t, []string{`"burst";a=0;w=2;r=0;t=2, "Burst-3";a=59;w=60;r=59;t=60`}, header.Values("RateLimit"))

		header = serveRequest(h, peerAddr).Header()
		assert.Equal(t, "2", header.Get("Retry-After"))
		assert.Equal(t, `"burst";a=0;w=2;r=0;t=2, "Burst-3";a=59;w=2;r=59;t=2`, header.Get("RateLimit"))
	})
}
