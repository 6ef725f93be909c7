package httplimit_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// printResponses sends a handler some requests from one client, and prints each outcome.
func printResponses(handler http.Handler, requests int) {
	for range requests {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/?account=acme", nil))
		fmt.Println(w.Code, w.Header().Get("X-RateLimit-Remaining"), "left")
	}
}

// getAccountID replaces the application's authentication.
func getAccountID(r *http.Request) string { return r.URL.Query().Get("account") }

func ExampleMiddleware() {
	var api http.HandlerFunc = func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") }

	store := tokenbucket.Must(sharded.NewStore(tokenbucket.PerMinute(1, 2)))
	handler := httplimit.Middleware(store)(api)

	printResponses(handler, 3)
	// Output:
	// 200 1 left
	// 200 0 left
	// 429 0 left
}

func ExampleClientAddr() {
	behindProxy := httplimit.WithTrustedProxies(netip.MustParsePrefix("10.0.0.0/8"))
	clientAddr := httplimit.ClientAddr(behindProxy)

	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.RemoteAddr = "10.0.0.1:5000"
	r.Header.Set("X-Forwarded-For", "forged, 2001:db8:0:7::1234, 10.0.0.2")
	fmt.Println(clientAddr(r))
	// Output: 2001:db8:0:7::
}

func ExampleWithRule() {
	byAddress := tokenbucket.Must(sharded.NewStore(tokenbucket.PerMinute(10, 20)))
	byAccount := tokenbucket.Must(sharded.NewStore(tokenbucket.PerMinute(1, 1)))

	limit := httplimit.Middleware(byAddress,
		httplimit.WithName("address"),
		httplimit.WithRule(httplimit.Rule{Name: "account", Store: byAccount, Key: getAccountID}),
		httplimit.WithObserver(func(_ *http.Request, result httplimit.Result) {
			if !result.Allowed {
				fmt.Println("refused by", result.Name, result.Err)
			}
		}),
	)

	printResponses(limit(http.NotFoundHandler()), 2)
	// Output:
	// 404 0 left
	// refused by account <nil>
	// 429 0 left
}

// Only failed logins count.
func ExampleWithRefund() {
	failures := tokenbucket.Must(sharded.NewStore(tokenbucket.PerHour(5, 5)))
	limit := httplimit.Middleware(failures,
		httplimit.WithRefund(func(status int) bool { return status != http.StatusUnauthorized }))

	printResponses(limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})), 2)
	printResponses(limit(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) })), 2)
	// Output:
	// 200 4 left
	// 200 4 left
	// 401 4 left
	// 401 3 left
}

func ExampleWithRefusal() {
	asJSON := httplimit.WithRefusal(func(w http.ResponseWriter, _ *http.Request, status int, _ httplimit.Result) {
		w.Header().Set("Content-Type", "application/problem+json")
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(map[string]any{"status": status, "title": http.StatusText(status)})
	})

	blocked := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(0, 0)))
	w := httptest.NewRecorder()
	httplimit.Middleware(blocked, asJSON)(http.NotFoundHandler()).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	_, _ = w.Body.WriteTo(os.Stdout)
	// Output: {"status":429,"title":"Too Many Requests"}
}

// A handler is charged for work whose cost is known only afterwards.
func ExampleFromContext() {
	store := tokenbucket.Must(sharded.NewStore(tokenbucket.PerHour(1, 100)))

	limit := httplimit.Middleware(store, httplimit.WithResultInContext())
	handler := limit(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		result, _ := httplimit.FromContext(r.Context())
		const rowsRead = 60
		if err := store.Charge(context.WithoutCancel(r.Context()), result.Key, rowsRead); err != nil {
			log.Print(err)
		}
	}))

	printResponses(handler, 3)
	// Output:
	// 200 99 left
	// 200 38 left
	// 429 0 left
}

func ExampleTransport() {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()

	perHost := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(50, 1)))
	client := &http.Client{Transport: &httplimit.Transport{Store: perHost}}

	start := time.Now()
	for range 3 {
		response, err := client.Get(server.URL)
		if err != nil {
			log.Print(err)
			return
		}
		response.Body.Close()
	}
	fmt.Println("paced:", time.Since(start) > 39*time.Millisecond)
	// Output: paced: true
}

// Requests over the Burst are delayed by up to a second, and the rest are refused.
func ExampleWithMaxDelay() {
	store := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(20, 1)))
	limit := httplimit.Middleware(store, httplimit.WithMaxDelay(time.Second))

	handler := limit(http.NotFoundHandler())
	for range 3 {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		fmt.Println(w.Code)
	}
	// Output:
	// 404
	// 404
	// 404
}
