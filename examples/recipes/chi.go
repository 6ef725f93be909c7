package recipes

import (
	"net/http"

	"github.com/go-chi/chi/v5"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

// ChiRouter limits every route by one store, and failed logins by another. chi
// needs no adapter. Omit chi's RealIP, which trusts the headers of any client.
func ChiRouter(requests, failedLogins tokenbucket.Store, home, login http.HandlerFunc) http.Handler {
	onlyFailures := httplimit.WithRefund(func(status int) bool { return status != http.StatusUnauthorized })

	router := chi.NewRouter()
	router.Use(httplimit.Middleware(requests))
	router.Get("/", home)
	router.With(httplimit.Middleware(failedLogins, onlyFailures)).Post("/login", login)
	return router
}
