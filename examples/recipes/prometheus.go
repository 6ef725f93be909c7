package recipes

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tokenbucket-go/tokenbucket/httplimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// CountResults returns an option that counts requests by limit, tier and outcome.
// The key is not a label, because clients control its cardinality.
func CountResults(registry prometheus.Registerer) httplimit.Option {
	results := promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
		Name: "ratelimit_results_total", Help: "Decisions and errors of the rate limiter.",
	}, []string{"limit", "tier", "outcome"})

	return httplimit.WithObserver(func(_ *http.Request, result httplimit.Result) {
		outcome := "denied"
		if result.Err != nil {
			outcome = "error"
		} else if result.Allowed {
			outcome = "allowed"
		}
		results.WithLabelValues(result.Name, result.Tier, outcome).Inc()
	})
}

// ExportStats publishes the statistics of one in-memory store.
func ExportStats(registry prometheus.Registerer, name string, store *sharded.Store) {
	metrics, labels := promauto.With(registry), prometheus.Labels{"store": name}
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "ratelimit_clients", Help: "Clients in the store.", ConstLabels: labels,
	}, func() float64 { return float64(store.Stats().Clients) })
	metrics.NewCounterFunc(prometheus.CounterOpts{
		Name: "ratelimit_displaced_total", Help: "Clients evicted at the cap before they were full.", ConstLabels: labels,
	}, func() float64 { return float64(store.Stats().Displaced) })
	metrics.NewCounterFunc(prometheus.CounterOpts{
		Name: "ratelimit_refused_total", Help: "Requests of new clients denied at the cap.", ConstLabels: labels,
	}, func() float64 { return float64(store.Stats().Refused) })
}
