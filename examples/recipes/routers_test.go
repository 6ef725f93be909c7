package recipes_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/labstack/echo/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/examples/recipes"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func newStore(limit string, opts ...tokenbucket.Option) *sharded.Store {
	return tokenbucket.Must(sharded.NewStore(tokenbucket.Must(tokenbucket.ParseLimit(limit)), opts...))
}

type failingStore struct{ tokenbucket.Store }

func (failingStore) Take(context.Context, string, int) (tokenbucket.Decision, error) {
	return tokenbucket.Decision{}, errors.New("secret")
}

var onlyFailures = httplimit.WithRefund(func(status int) bool { return status != http.StatusUnauthorized })

// checkRouter expects seven requests and two failed logins a day, and a handler
// for "/" that counts its calls in served.
func checkRouter(t *testing.T, router http.Handler, served *int) {
	t.Helper()
	for i, step := range []struct{ method, target, expected string }{
		{http.MethodGet, "/", "200 6/7"},
		{http.MethodPost, "/login?password=right", "200 1/2"},
		{http.MethodPost, "/login?password=right", "200 1/2"},
		{http.MethodPost, "/login?password=wrong", "401 1/2"},
		{http.MethodPost, "/login?password=wrong", "401 0/2"},
		{http.MethodPost, "/login?password=right", "429 0/2"},
		{http.MethodGet, "/", "200 0/7"},
		{http.MethodGet, "/", "429 0/7"},
	} {
		w := httptest.NewRecorder()
		router.ServeHTTP(w, httptest.NewRequest(step.method, step.target, nil))
		header := w.Result().Header
		assert.Equal(t, step.expected, fmt.Sprintf("%d %s/%s", w.Code, header.Get("X-RateLimit-Remaining"), header.Get("X-RateLimit-Limit")), i)
		assert.Equal(t, w.Code == http.StatusTooManyRequests, header.Get("Retry-After") != "", i)
		assert.LessOrEqual(t, strings.Count(w.Body.String(), "Unauthorized"), 1, i)
	}
	assert.Equal(t, 2, *served)
}

func TestChi(t *testing.T) {
	served := 0
	checkRouter(t, recipes.ChiRouter(newStore("7/day"), newStore("2/day"),
		func(http.ResponseWriter, *http.Request) { served++ },
		func(w http.ResponseWriter, r *http.Request) {
			if r.FormValue("password") != "right" {
				w.WriteHeader(http.StatusUnauthorized)
			}
		}), &served)
}

func TestGin(t *testing.T) {
	gin.SetMode(gin.TestMode)
	served, router := 0, gin.New()
	router.Use(recipes.Gin(httplimit.Middleware(newStore("7/day"), httplimit.WithResultInContext())))
	router.GET("/", func(c *gin.Context) {
		if result, _ := httplimit.FromContext(c.Request.Context()); assert.True(t, result.Allowed) {
			served++
		}
	})
	router.POST("/login", recipes.Gin(httplimit.Middleware(newStore("2/day"), onlyFailures)), func(c *gin.Context) {
		if c.Query("password") != "right" {
			c.String(http.StatusUnauthorized, "Unauthorized")
		}
	})
	checkRouter(t, router, &served)
}

func TestEcho(t *testing.T) {
	served, router := 0, echo.New()
	router.Use(recipes.Echo(httplimit.Middleware(newStore("7/day"), httplimit.WithResultInContext())))
	router.GET("/", func(c *echo.Context) error {
		if result, _ := httplimit.FromContext(c.Request().Context()); assert.True(t, result.Allowed) {
			served++
		}
		return nil
	})
	router.POST("/login", func(c *echo.Context) error {
		if c.QueryParam("password") != "right" {
			return echo.ErrUnauthorized
		}
		return nil
	}, recipes.Echo(httplimit.Middleware(newStore("2/day"), onlyFailures)))
	checkRouter(t, router, &served)
}

// serveRequest sends a request with the headers, given as alternating names and values.
func serveRequest(handler http.Handler, method, target string, headers ...string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequest(method, target, nil)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	handler.ServeHTTP(w, r)
	return w
}

func TestGinKeepsChargeWhenOuterMiddlewareWritesTheStatus(t *testing.T) {
	gin.SetMode(gin.TestMode)
	for name, failLogin := range map[string]gin.HandlerFunc{
		"Error": func(c *gin.Context) { _ = c.Error(errors.New("wrong password")) },
		"Abort": (*gin.Context).Abort,
	} {
		router := gin.New()
		router.Use(func(c *gin.Context) {
			c.Next()
			if !c.Writer.Written() && (len(c.Errors) > 0 || c.IsAborted()) {
				c.String(http.StatusUnauthorized, "Unauthorized")
			}
		}, recipes.Gin(httplimit.Middleware(newStore("2/day"), onlyFailures)))
		router.POST("/right", func(*gin.Context) {})
		router.POST("/wrong", failLogin)
		var statuses []int
		for _, target := range []string{"/right", "/right", "/wrong", "/right", "/wrong", "/right"} {
			statuses = append(statuses, serveRequest(router, http.MethodPost, target).Code)
		}
		assert.Equal(t, []int{200, 200, 401, 200, 401, 429}, statuses, name)
	}
}

func TestGinPropagatesHandlerPanic(t *testing.T) {
	gin.SetMode(gin.TestMode)
	router := gin.New()
	router.GET("/", recipes.Gin(httplimit.Middleware(newStore("2/day"))), func(*gin.Context) { panic("handler") })
	assert.PanicsWithValue(t, "handler", func() { serveRequest(router, http.MethodGet, "/") })
}

func TestGinKeyFunctionReadsContextValues(t *testing.T) {
	gin.SetMode(gin.TestMode)
	byAccount := httplimit.WithKey(func(r *http.Request) string {
		account, _ := r.Context().Value("account").(string)
		return account
	})
	router := gin.New()
	router.GET("/:account", func(c *gin.Context) { c.Set("account", c.Param("account")) },
		recipes.Gin(httplimit.Middleware(newStore("1/day"), byAccount)))
	var statuses []int
	for _, target := range []string{"/alice", "/bob", "/alice"} {
		statuses = append(statuses, serveRequest(router, http.MethodGet, target).Code)
	}
	assert.Equal(t, []int{200, 200, 429}, statuses)
}

func TestGinStreamBehindRefundSeesTheDisconnect(t *testing.T) {
	gin.SetMode(gin.TestMode)
	router, clientGone := gin.New(), make(chan bool, 1)
	router.GET("/", func(c *gin.Context) {
		clientGone <- c.Stream(func(w io.Writer) bool {
			_, _ = io.WriteString(w, "event\n")
			return true
		})
	})
	server := httptest.NewTestServer(t, httplimit.Middleware(newStore("1/day"), onlyFailures)(router))
	server.Start()
	response, err := server.Client().Get(server.URL)
	require.NoError(t, err)
	events, err := io.ReadAll(io.LimitReader(response.Body, 12))
	require.NoError(t, errors.Join(err, response.Body.Close()))
	assert.Equal(t, "event\nevent\n", string(events))
	assert.True(t, <-clientGone)
}

func TestCORSPreflightIsFreeAndRefusalIsReadable(t *testing.T) {
	const origin = "https://app.example.com"
	handler := recipes.LimitWithCORS([]string{origin}, httplimit.Middleware(newStore("1/day")), http.NotFoundHandler())
	for range 3 {
		w := serveRequest(handler, http.MethodOptions, "/", "Origin", origin, "Access-Control-Request-Method", http.MethodPost)
		assert.Equal(t, http.StatusNoContent, w.Code)
	}
	assert.Equal(t, http.StatusNotFound, serveRequest(handler, http.MethodPost, "/", "Origin", origin).Code)
	w := serveRequest(handler, http.MethodPost, "/", "Origin", origin)
	assert.Equal(t, http.StatusTooManyRequests, w.Code)
	assert.Equal(t, origin, w.Header().Get("Access-Control-Allow-Origin"))
	assert.Contains(t, w.Header().Get("Access-Control-Expose-Headers"), "Retry-After")
}

func TestGoogleLoadBalancerClientIsTheSecondLastEntry(t *testing.T) {
	getClientAddr := httplimit.ClientAddr(recipes.TrustGoogleLoadBalancer(netip.MustParseAddr("198.51.100.1")))
	for remoteAddr, expected := range map[string]string{
		"35.191.3.4:5000":  "203.0.113.9",
		"130.211.1.2:5000": "203.0.113.9",
		"192.0.2.7:5000":   "192.0.2.7",
	} {
		r := &http.Request{RemoteAddr: remoteAddr, Header: http.Header{"X-Forwarded-For": {"192.0.2.99, 203.0.113.9,198.51.100.1"}}}
		assert.Equal(t, expected, getClientAddr(r).String())
	}
}
