package recipes

import (
	"net/http"

	"github.com/rs/cors"
)

// LimitWithCORS puts the CORS middleware outside the limiter. A preflight is then
// answered without a charge, and a 429 has the headers that let a script read it.
func LimitWithCORS(origins []string, limit func(http.Handler) http.Handler, api http.Handler) http.Handler {
	allowOrigins := cors.New(cors.Options{
		AllowedOrigins: origins,
		ExposedHeaders: []string{"Retry-After", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"},
	})
	return allowOrigins.Handler(limit(api))
}
