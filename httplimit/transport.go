package httplimit

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/retryqueue"
)

const defaultMaxHold = time.Hour

// Transport is an [http.RoundTripper] that paces requests, with a bucket per key:
// by default the host. Requests that must wait for a key are sent in arrival order.
//
// After a 429, 403 or 503 that states a wait, it holds that key's requests until the
// wait is over. It reads Retry-After and retry-after-ms and then, on a 429 or 403 whose
// quota is exhausted, the IETF RateLimit field and X-RateLimit-Reset. The response is
// returned unchanged: Transport never retries. It holds at most 262,144 keys at once,
// and beyond that ends one of the shortest holds early.
//
// A request fails unsent with ctx.Err() when its context ends, or as soon as its wait is
// known to pass its deadline. That error matches [tokenbucket.ErrWouldExceedDeadline]
// and [context.DeadlineExceeded], and [url.Error.Timeout] is true for it.
//
// A Transport must not be copied or changed after its first use.
type Transport struct {
	// Store is required. With an unlimited store, Transport only applies holds.
	Store tokenbucket.Store
	// Base sends the requests. Nil means [http.DefaultTransport].
	Base http.RoundTripper
	// Key returns the key of a request's bucket and hold. Nil, or an empty result, means
	// the URL's host in lower case, with the port unless it is the scheme's default.
	Key func(*http.Request) string
	// Cost returns how many tokens a request takes. Nil means 1.
	Cost func(*http.Request) int
	// MaxHold is the longest that one response can hold a key. Zero means an
	// hour, and a negative value disables holds.
	MaxHold time.Duration
	// PauseStore also passes each hold to [tokenbucket.Pause], so that every process that
	// shares Store obeys it. If that fails the hold is only local, and the first
	// failure is logged with [log/slog].
	PauseStore bool

	queue     retryqueue.Queue
	holds     holdTable
	hasWarned atomic.Bool
}

// RoundTrip waits for the request's tokens, and then sends it.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	ctx, key, cost := r.Context(), "", 1
	if t.Key != nil {
		key = t.Key(r)
	}
	if key == "" {
		key = getHostKey(r.URL)
	}
	if t.Cost != nil {
		cost = t.Cost(r)
	}
	if err := t.waitForTokens(ctx, key, cost); err != nil {
		if r.Body != nil {
			_ = r.Body.Close() // required of a RoundTripper, even if it sends nothing
		}
		if ctxErr := ctx.Err(); ctxErr != nil && errors.Is(err, ctxErr) {
			return nil, ctxErr
		}
		// The message names the host, because a custom key may be a credential.
		return nil, waitError{fmt.Errorf("httplimit: request of cost %d to %q: %w", cost, r.URL.Host, err)}
	}
	base := t.Base
	if base == nil {
		base = http.DefaultTransport
	}
	response, err := base.RoundTrip(r)
	if err == nil && t.MaxHold >= 0 {
		if hold := getRequestedHold(response); hold > 0 {
			t.holdKey(ctx, key, min(hold, cmp.Or(t.MaxHold, defaultMaxHold)))
		}
	}
	return response, err
}

// CloseIdleConnections forwards the call from [http.Client.CloseIdleConnections] to Base.
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.Base}).CloseIdleConnections()
}

// waitForTokens takes cost tokens of key's bucket. Only the head of the key's queue calls the
// store, and only after the hold, so the end of a hold releases no more than the balance.
func (t *Transport) waitForTokens(ctx context.Context, key string, cost int) error {
	if t.Store == nil {
		return errors.New("Transport.Store is nil")
	}
	if hold := t.holds.getRemaining(key); hold > 0 {
		if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < hold {
			return &retryqueue.DelayError{Delay: hold, TimeLeft: time.Until(deadline)}
		}
	}
	wasDenied := false
	return t.queue.Wait(ctx, retryqueue.Request{Key: key, Cost: cost}, func() (retryqueue.Result, error) {
		if hold := t.holds.getRemaining(key); hold > 0 {
			return retryqueue.Result{Delay: hold}, nil
		}
		if !wasDenied { // a denial tells the queue when the requests behind this one are due
			var decision tokenbucket.Decision
			if err := (*takeResult)(&decision).set(t.Store.Take(ctx, key, cost)); err != nil || decision.Allowed {
				return retryqueue.Result{}, err
			}
			wasDenied = true
			return convertDenial(ctx, &decision, cost)
		}
		// Wait reserves the tokens, so that cheaper requests of other processes cannot starve this one.
		if err := tokenbucket.Wait(ctx, t.Store, key, cost); err != nil {
			return retryqueue.Result{}, err
		}
		hold := t.holds.getRemaining(key)
		if hold > 0 && !t.PauseStore { // a refund would shorten the store's pause
			return retryqueue.Result{Delay: hold}, t.Store.Refund(context.WithoutCancel(ctx), key, cost)
		}
		return retryqueue.Result{Delay: hold}, nil
	})
}

func convertDenial(ctx context.Context, denial *tokenbucket.Decision, cost int) (retryqueue.Result, error) {
	return retryqueue.ConvertDenial(ctx, cost, denial.RetryAfter, denial.Limit.Burst, denial.Limit.Rate())
}

func (t *Transport) holdKey(ctx context.Context, key string, hold time.Duration) {
	t.holds.extendHold(key, hold)
	if !t.PauseStore {
		return
	}
	if err := tokenbucket.Pause(context.WithoutCancel(ctx), t.Store, key, hold); err != nil && !t.hasWarned.Swap(true) {
		slog.WarnContext(ctx, "httplimit: Transport.PauseStore failed, so the hold applies only to this Transport", "error", err)
	}
}

// A waitError adds Timeout, which url.Error looks for without unwrapping.
type waitError struct{ error }

func (e waitError) Unwrap() error { return e.error }

func (e waitError) Timeout() bool {
	timeoutErr, ok := errors.AsType[interface {
		error
		Timeout() bool
	}](e.error)
	return ok && timeoutErr.Timeout() || errors.Is(e.error, context.DeadlineExceeded)
}

func getHostKey(u *url.URL) string {
	host := u.Host
	switch u.Scheme {
	case "http":
		host = strings.TrimSuffix(host, ":80")
	case "https":
		host = strings.TrimSuffix(host, ":443")
	}
	if mayHaveUpperCase(host) {
		return strings.ToLower(host)
	}
	return host
}

// mayHaveUpperCase tests eight bytes at a time for bit 0x20, which is set in lower-case
// letters, digits, '.', '-' and ':'. That is several times faster than ToLower.
func mayHaveUpperCase(host string) bool {
	const caseBits = 0x2020202020202020
	if len(host) < 8 {
		return true
	}
	commonBits := binary.LittleEndian.Uint64([]byte(host[len(host)-8:]))
	for ; len(host) > 8; host = host[8:] {
		commonBits &= binary.LittleEndian.Uint64([]byte(host[:8]))
	}
	return commonBits&caseBits != caseBits
}
