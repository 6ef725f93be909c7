package httplimit_test

import (
	"bufio"
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

var (
	refundSuccess = httplimit.WithRefund(func(status int) bool { return status < http.StatusBadRequest })
	keyAlice      = httplimit.WithKey(func(*http.Request) string { return "alice" })
)

// remoteStore refunds only until its context ends, as a store across a network does.
type remoteStore struct {
	tokenbucket.Store
	refundErr error
}

func (s remoteStore) Refund(ctx context.Context, key string, n int) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if s.refundErr != nil {
		return s.refundErr
	}
	return s.Store.Refund(ctx, key, n)
}

func TestOnlyFailedLoginsCount(t *testing.T) {
	byAccount := newStore("1/h burst 10")
	h := httplimit.Middleware(newStore("1/h burst 2"), refundSuccess,
		httplimit.WithRule(httplimit.Rule{Name: "account", Store: byAccount, Key: getAccount}),
	)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Password") != "right" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	var statuses []int
	for _, password := range []string{"right", "right", "right", "wrong", "right", "wrong", "right"} {
		statuses = append(statuses, serveRequest(h, peerAddr, "Account: alice", "Password: "+password).Code)
	}
	assert.Equal(t, []int{200, 200, 200, 401, 200, 401, 429}, statuses)
	assert.Equal(t, 8, getRemaining(t, byAccount, "alice"))
}

func TestRefundSeesTheStatusThatTheClientSees(t *testing.T) {
	for name, first := range map[string]func(http.ResponseWriter){
		"nothing":     func(http.ResponseWriter) {},
		"status":      func(w http.ResponseWriter) { w.WriteHeader(http.StatusCreated) },
		"early hints": func(w http.ResponseWriter) { w.WriteHeader(http.StatusEarlyHints) },
		"write":       func(w http.ResponseWriter) { _, _ = io.WriteString(w, "text") },
		"flush":       func(w http.ResponseWriter) { w.(http.Flusher).Flush() },
		"copy": func(w http.ResponseWriter) {
			_, _ = w.(io.ReaderFrom).ReadFrom(io.LimitReader(strings.NewReader("text"), 4))
		},
		"empty copy": func(w http.ResponseWriter) { _, _ = w.(io.ReaderFrom).ReadFrom(io.LimitReader(nil, 0)) },
	} {
		seen := make(chan int, 1)
		server := httptest.NewUnstartedServer(httplimit.Middleware(newStore("1/h"),
			httplimit.WithRefund(func(status int) bool { seen <- status; return false }),
		)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			first(w)
			w.WriteHeader(http.StatusTeapot)
		})))
		server.Config.ErrorLog = log.New(io.Discard, "", 0) // it would log the second status
		server.Start()
		response, err := server.Client().Get(server.URL)
		require.NoError(t, err)
		assert.Equal(t, response.StatusCode, <-seen, name)
		require.NoError(t, response.Body.Close())
		server.Close()
	}
}

func TestRefundOutlivesTheRequestAndItsTier(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	tier := "free"
	tiers, remote := newTiers(func(string) string { return tier }), remoteStore{Store: newStore("1/h")}
	httplimit.Middleware(tiers, keyAlice, refundSuccess, httplimit.WithRule(httplimit.Rule{Name: "remote", Store: remote}))(
		http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			cancel()
			tier = "pro"
			tokenbucket.Must(tiers.Take(t.Context(), "alice", 100))
		})).ServeHTTP(httptest.NewRecorder(), newRequest(peerAddr).WithContext(ctx))

	assert.Equal(t, 1, getRemaining(t, remote, "198.51.100.7"))
	assert.Zero(t, getRemaining(t, tiers, "alice"))
	tier = "free"
	assert.Equal(t, 10, getRemaining(t, tiers, "alice"))
}

func TestNoRefundAfterAPanicOrADryRunDenial(t *testing.T) {
	store := newStore("1/h")
	panicking := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	assert.Panics(t, func() { serveRequest(httplimit.Middleware(store, keyAlice, refundSuccess)(panicking), peerAddr) })
	assert.Zero(t, getRemaining(t, store, "alice"))

	serveRequest(httplimit.Middleware(store, keyAlice, refundSuccess, httplimit.WithDryRun())(okHandler), peerAddr)
	assert.Zero(t, getRemaining(t, store, "alice"))
}

func TestFailedRefundIsObserved(t *testing.T) {
	var results []httplimit.Result
	h := httplimit.Middleware(remoteStore{newStore("1/h"), errStore}, refundSuccess, recordResults(&results))(okHandler)
	assert.Equal(t, http.StatusOK, serveRequest(h, peerAddr).Code)
	require.Len(t, results, 2)
	require.ErrorIs(t, results[1].Err, errStore)
}

func TestFlushHijackAndControllerKeepWorking(t *testing.T) {
	for _, opts := range [][]httplimit.Option{nil, {refundSuccess, httplimit.WithResultInContext()}} {
		flushed := make(chan struct{})
		mux := http.NewServeMux()
		mux.HandleFunc("/flush", func(w http.ResponseWriter, _ *http.Request) {
			assert.NoError(t, http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Hour)))
			_, _ = io.WriteString(w, "/flush\n")
			w.(http.Flusher).Flush()
			<-flushed
		})
		mux.HandleFunc("/hijack", func(w http.ResponseWriter, _ *http.Request) {
			conn, _, err := w.(http.Hijacker).Hijack()
			if assert.NoError(t, err) {
				_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n/hijack\n")
				assert.NoError(t, conn.Close())
			}
		})
		server := httptest.NewServer(httplimit.Middleware(newStore("10/h"), opts...)(mux))
		for _, path := range []string{"/flush", "/hijack"} {
			response, err := server.Client().Get(server.URL + path)
			require.NoError(t, err)
			line, _ := bufio.NewReader(response.Body).ReadString('\n')
			assert.Equal(t, path+"\n", line)
			require.NoError(t, response.Body.Close())
		}
		close(flushed)
		server.Close()
	}
}

func TestWriterThatCannotFlushOrHijackReturnsErrNotSupported(t *testing.T) {
	called := false
	httplimit.Middleware(newStore("1/h"), refundSuccess)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		called = true
		assert.ErrorIs(t, http.NewResponseController(w).Flush(), http.ErrNotSupported)
		_, _, err := http.NewResponseController(w).Hijack()
		assert.ErrorIs(t, err, http.ErrNotSupported)
	})).ServeHTTP(discardWriter{}, newRequest(peerAddr))
	assert.True(t, called)
}

func TestMaxBytesReaderClosesTheConnectionAsWithoutTheMiddleware(t *testing.T) {
	readLimited := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 1000)); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		}
	})
	limit, refund := httplimit.Middleware(newStore("1000/h")), httplimit.Middleware(newStore("1000/h"), refundSuccess)
	for name, handler := range map[string]http.Handler{
		"none":    readLimited,
		"default": limit(readLimited),
		"refund":  refund(readLimited),
		"stacked": limit(refund(http.StripPrefix("/", readLimited))),
		"MaxBytesHandler": refund(http.MaxBytesHandler(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
		}), 1000)),
	} {
		client := httptest.NewTestServer(t, handler).Client()
		for _, size := range []int{1, 512, 1000, 1002, 100_000} {
			response, err := client.Post("http://api.test/", "text/plain", strings.NewReader(strings.Repeat("x", size)))
			require.NoError(t, err)
			require.NoError(t, response.Body.Close())
			assert.Equal(t, size > 1000, response.Close, "%s, %d bytes", name, size)
		}
	}
}
