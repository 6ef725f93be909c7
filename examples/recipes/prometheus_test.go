package recipes_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/assert"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/examples/recipes"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func TestPrometheus(t *testing.T) {
	registry := prometheus.NewRegistry()
	plans := map[string]string{"alice": "free", "bob": "free"}
	tiers := tokenbucket.Must(tokenbucket.NewTiers(
		map[string]tokenbucket.Limit{"free": tokenbucket.PerHour(1, 2), "pro": tokenbucket.PerHour(1, 20)},
		func(ctx context.Context, account string) (string, error) { return plans[account], ctx.Err() },
		func(tier string, limit tokenbucket.Limit) (*sharded.Store, error) {
			store, err := sharded.NewStore(limit, sharded.WithMaxClients(1), sharded.WithDenyWhenFull())
			if err == nil {
				recipes.ExportStats(registry, tier, store)
			}
			return store, err
		}))
	handler := httplimit.Middleware(tiers, httplimit.WithName("api"), recipes.CountResults(registry),
		httplimit.WithKey(func(r *http.Request) string { return r.URL.Path[1:] }))(http.NotFoundHandler())
	for _, account := range []string{"alice", "alice", "alice", "alice", "bob", "stranger"} {
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/"+account, nil))
	}

	// The client of this request has disconnected, so it is counted under no outcome.
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/alice", nil))

	scrape := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for _, line := range []string{
		`ratelimit_results_total{limit="api",outcome="allowed",tier="free"} 2`,
		`ratelimit_results_total{limit="api",outcome="denied",tier="free"} 3`,
		`ratelimit_results_total{limit="api",outcome="error",tier=""} 1`,
		`ratelimit_clients{store="free"} 1`,
		`ratelimit_clients{store="pro"} 0`,
		`ratelimit_displaced_total{store="free"} 0`,
		`ratelimit_refused_total{store="free"} 1`,
	} {
		assert.Contains(t, scrape.Body.String(), line+"\n")
	}
}
