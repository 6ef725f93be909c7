package httplimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/retryqueue"
)

// Middleware returns a wrapper that charges each request to a bucket of store:
// by default one token, to the client's address. Handlers wrapped by one
// Middleware share its buckets.
//
// Each response carries X-RateLimit-Limit (the Burst), X-RateLimit-Remaining and
// X-RateLimit-Reset (the Unix second by which the bucket is full, if it ever
// is), unless the limit is unlimited. If the handler adds its own, as a reverse
// proxy does, only the tighter set is sent.
//
// A denied request gets 429, with Retry-After if waiting would help. If the store
// fails, the request gets 503. If the request's context is canceled before the store
// has decided, as when the client disconnects, it gets 499 and is not observed.
// All three carry Cache-Control: no-store.
//
// The handler's ResponseWriter may be a wrapper. It has the optional methods of
// net/http's own, and Unwrap for [http.ResponseController].
//
// Where middlewares are stacked, the headers are the tightest one's, and each
// charges independently. For all or nothing, use [WithRule].
func Middleware(store tokenbucket.Store, opts ...Option) func(http.Handler) http.Handler {
	c := newConfig(store, opts)
	for _, rule := range c.rules {
		if rule.Store == nil {
			panicInvalidOption("the Store of rule %q is nil", rule.Name)
		}
	}
	clock, queue := newWallClock(), new(retryqueue.Queue)
	return func(next http.Handler) http.Handler {
		return &middleware{config: c, clock: clock, queue: queue, next: next}
	}
}

type middleware struct {
	config
	clock *wallClock
	queue *retryqueue.Queue // see pollClaims
	next  http.Handler
}

// An evaluation is the state of one request. Its slices are indexed by rule.
type evaluation struct {
	claims    []tokenbucket.Claim // on resolved stores, so that a refund reaches the bucket that was charged
	tiers     []string
	decisions []tokenbucket.Decision
	ruleIndex int // the tightest rule, or the one whose store failed
}

// takeClaims takes every claim or none.
func (e *evaluation) takeClaims(ctx context.Context) (err error) {
	e.ruleIndex, err = tokenbucket.TakeEach(ctx, e.claims, e.decisions)
	return err
}

func (m *middleware) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case m.skip != nil && m.skip(r):
		m.next.ServeHTTP(w, r)
	case len(m.rules) == 1 && m.maxDelay == 0:
		m.serveOneRule(w, r)
	default:
		m.serveRules(w, r)
	}
}

func (m *middleware) serveOneRule(w http.ResponseWriter, r *http.Request) {
	var e evaluation
	e.claims, e.tiers, e.decisions = make([]tokenbucket.Claim, 1), make([]string, 1), make([]tokenbucket.Decision, 1)
	err := m.resolveClaims(r, &e)
	if claim := &e.claims[0]; err == nil {
		err = (*takeResult)(&e.decisions[0]).set(claim.Store.Take(r.Context(), claim.Key, claim.N))
	}
	m.respond(w, r, &e, err)
}

// maxInlineRules is how many rules are evaluated without a heap allocation.
const maxInlineRules = 4

func (m *middleware) serveRules(w http.ResponseWriter, r *http.Request) {
	count := len(m.rules)
	e := evaluation{
		claims:    slices.Grow(make([]tokenbucket.Claim, 0, maxInlineRules), count)[:count],
		tiers:     slices.Grow(make([]string, 0, maxInlineRules), count)[:count],
		decisions: slices.Grow(make([]tokenbucket.Decision, 0, maxInlineRules), count)[:count],
	}
	err := m.resolveClaims(r, &e)
	switch {
	case err != nil:
	case m.maxDelay > 0:
		err = m.takeWithDelay(r, &e)
	default:
		err = e.takeClaims(r.Context())
	}
	m.respond(w, r, &e, err)
}

// resolveClaims sets the claim and the tier of each rule.
func (m *middleware) resolveClaims(r *http.Request, e *evaluation) (err error) {
	for i := range m.rules {
		rule, claim := &m.rules[i], &e.claims[i]
		claim.Store, claim.N = rule.Store, 1
		if rule.Key != nil {
			claim.Key = escapeKey(rule.Key(r))
		}
		if claim.Key == "" {
			claim.Key = m.clients.getKey(r)
		}
		if rule.Cost != nil {
			claim.N = rule.Cost(r)
		}
		if _, ok := rule.Store.(tokenbucket.Resolver); ok {
			if e.tiers[i], claim.Store, err = tokenbucket.Resolve(r.Context(), rule.Store, claim.Key); err != nil {
				e.ruleIndex = i
				return err
			}
		}
	}
	return nil
}

// respond serves or refuses a request, given the decisions in e or the store's err.
func (m *middleware) respond(w http.ResponseWriter, r *http.Request, e *evaluation, err error) {
	allowed := err == nil && e.decisions[e.ruleIndex].Allowed
	if m.observe != nil && !isDisconnect(r, err) {
		m.observe(r, m.newResult(e, e.ruleIndex, err))
	}
	if !allowed && !m.dryRun {
		m.refuseRequest(w, r, e, err)
		return
	}
	if m.inContext {
		r = r.WithContext(&resultContext{r.Context(), m.newResult(e, e.ruleIndex, err)})
	}
	writer, body := newResponseWriter(w, r)
	if !m.dryRun {
		m.setHeaders(w.Header(), e, &writer.headers)
	}
	mayRefund := allowed && m.refund != nil
	if !mayRefund && !writer.headers.isSet() {
		m.next.ServeHTTP(w, r)
		return
	}
	if status := writer.serve(m.next, r, body); mayRefund && m.refund(status) {
		for i := range e.claims {
			m.refundClaim(r, e, i)
		}
	}
}

func (m *middleware) newResult(e *evaluation, ruleIndex int, err error) Result {
	claim := &e.claims[ruleIndex]
	result := Result{Name: m.rules[ruleIndex].Name, Tier: e.tiers[ruleIndex], Key: claim.Key, Cost: claim.N, Err: err}
	if err == nil {
		result.Decision = e.decisions[ruleIndex]
	}
	return result
}

// isDisconnect reports whether err is the cancellation of r, and so not a store failure.
func isDisconnect(r *http.Request, err error) bool {
	ctx := r.Context()
	return err != nil && errors.Is(ctx.Err(), context.Canceled) &&
		(errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx)))
}

// statusClientClosedRequest is nginx's status for a client that disconnected. It keeps
// such requests out of both the 2xx and the 5xx counts of an outer logger.
const statusClientClosedRequest = 499

var (
	deniedBody = []byte("Too Many Requests: the rate limit is exceeded\n")
	failedBody = []byte("Service Unavailable\n")
)

func (m *middleware) refuseRequest(w http.ResponseWriter, r *http.Request, e *evaluation, err error) {
	header, status, body := w.Header(), http.StatusServiceUnavailable, failedBody
	if len(header) > 0 { // an outer handler's; CDNs obey these instead of Cache-Control
		delete(header, "Cdn-Cache-Control")
		delete(header, "Surrogate-Control")
	}
	values := new(struct {
		limit   limitHeaders
		refusal headerValues
	})
	if err == nil {
		status, body = http.StatusTooManyRequests, deniedBody
		m.setHeaders(header, e, &values.limit)
		if retryAfter := e.decisions[e.ruleIndex].RetryAfter; retryAfter != tokenbucket.Never {
			header[retryAfterHeader] = values.refusal.setInt(0, ceilSeconds(retryAfter))
		}
	}
	header["Cache-Control"] = values.refusal.setString(1, "no-store")
	switch {
	case isDisconnect(r, err):
		w.WriteHeader(statusClientClosedRequest)
	case m.refuse != nil:
		m.refuse(w, r, status, m.newResult(e, e.ruleIndex, err))
	default:
		header["Content-Type"] = values.refusal.setString(2, "text/plain; charset=utf-8")
		w.WriteHeader(status)
		_, _ = w.Write(body) // fails only if the client has disconnected
	}
}

// refundClaim refunds one rule, even if r is canceled, and reports a failure to the observer.
func (m *middleware) refundClaim(r *http.Request, e *evaluation, ruleIndex int) {
	claim := &e.claims[ruleIndex]
	if err := claim.Store.Refund(context.WithoutCancel(r.Context()), claim.Key, claim.N); err != nil && m.observe != nil {
		m.observe(r, m.newResult(e, ruleIndex, fmt.Errorf("httplimit: refund of n = %d: %w", claim.N, err)))
	}
}
