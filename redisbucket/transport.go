package redisbucket

import (
	"context"
	"reflect"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket-go/tokenbucket/internal/clock"
)

// A transport sends requests to the servers behind a client, each at most once.
// All stores on a client share one, and so share round trips.
type transport struct {
	client redis.UniversalClient
	script *script
	clock  *clock.Clock

	// obeysDeadline is set if go-redis returns at a context's deadline.
	obeysDeadline bool
	// usesMarkers is set if go-redis may not detect that the server closed an idle connection.
	usesMarkers bool
	// isSharded is set if keys may be on different servers, so that each needs its own script run.
	isSharded atomic.Bool

	cluster  clusterClient // nil unless client is one
	hasSlots atomic.Bool   // once set, cluster finds a key's node without I/O
	// Each node has its own queues, so that a failed node delays only its own keys.
	queues sync.Map // queueKey → *queue
}

type queueKey struct {
	address string
	timeout time.Duration
}

type clusterClient interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ReloadState(ctx context.Context)
}

func newTransport(client redis.UniversalClient) *transport {
	t := &transport{client: client, script: bucketScript}
	t.clock, _ = clock.Start(nil)
	t.cluster, _ = client.(clusterClient)
	switch client := client.(type) {
	case *redis.Client:
		options := client.Options()
		t.obeysDeadline = options.ContextTimeoutEnabled && options.ReadTimeout >= 0 && options.WriteTimeout >= 0
	case *redis.AutoPipeliner: // hides its client, so assume one server until CROSSSLOT, and TLS
		t.usesMarkers = true
	default:
		t.isSharded.Store(true)
	}
	switch client := client.(type) {
	case interface{ Options() *redis.Options }:
		t.usesMarkers = client.Options().TLSConfig != nil
	case interface{ Options() *redis.ClusterOptions }:
		t.usesMarkers = client.Options().TLSConfig != nil
	case interface{ Options() *redis.RingOptions }:
		t.usesMarkers = client.Options().TLSConfig != nil
	}
	return t
}

// transports maps a client's identity to a weak.Pointer to its transport. Only stores keep
// a transport reachable, and its entry is deleted when the last of them is collected.
var transports sync.Map

// A clientAddress identifies a client without keeping it reachable. The address
// cannot be reused while the transport, which refers to the client, is reachable.
type clientAddress struct {
	pointerType reflect.Type
	address     uintptr
}

// getTransport returns the transport that the stores on client share.
func getTransport(client redis.UniversalClient) *transport {
	t := newTransport(client)
	var identity any = client
	if value := reflect.ValueOf(client); value.Kind() == reflect.Pointer {
		identity = clientAddress{value.Type(), value.Pointer()}
	} else if !value.Comparable() {
		return t
	}
	pointer := weak.Make(t)
	for {
		entry, exists := transports.LoadOrStore(identity, pointer)
		if !exists {
			runtime.AddCleanup(t, func(identity any) { transports.CompareAndDelete(identity, pointer) }, identity)
			return t
		}
		if shared := entry.(weak.Pointer[transport]).Value(); shared != nil {
			return shared
		}
		transports.CompareAndDelete(identity, entry)
	}
}

// findNode returns the address of the node that holds redisKey, or "" if that is unknown
// or there is one server. It never blocks. An error here recurs when a request is sent.
func (t *transport) findNode(redisKey string) string {
	var node *redis.Client
	if ring, ok := t.client.(*redis.Ring); ok {
		node, _ = ring.GetShardClientForKey(redisKey)
	} else if t.hasSlots.Load() {
		node, _ = t.cluster.MasterForKey(context.Background(), redisKey)
	}
	if node == nil {
		return ""
	}
	return node.Options().Addr
}

// getQueue returns the queue for r. A queue only groups requests: the client still routes them.
func (t *transport) getQueue(r *request, timeout time.Duration) *queue {
	key := queueKey{t.findNode(r.operations[0].redisKey), timeout}
	q, ok := t.queues.Load(key)
	if !ok {
		q, _ = t.queues.LoadOrStore(key, &queue{transport: t, timeout: timeout})
	}
	return q.(*queue)
}

// submit starts r and does not block.
func (t *transport) submit(r *request, timeout time.Duration) {
	t.getQueue(r, timeout).submit(r, false)
}

// execute sends r and waits for it. A caller whose context cannot end does the I/O
// itself, if go-redis is certain to return at the timeout.
func (t *transport) execute(r *request, timeout time.Duration) error {
	t.getQueue(r, timeout).submit(r, t.obeysDeadline && r.ctx.Done() == nil)
	return r.wait(r.ctx)
}

// loadSlots makes a cluster client read the slots, if it never has.
func (t *transport) loadSlots(ctx context.Context, redisKey string) {
	if t.cluster != nil && !t.hasSlots.Load() {
		if _, err := t.cluster.MasterForKey(ctx, redisKey); err == nil {
			t.hasSlots.Store(true)
		}
	}
}

// reloadSlots makes a cluster client read the slots again, in the background. After
// a command that it may not retry, it would otherwise use a failed node for a minute.
func (t *transport) reloadSlots() {
	if t.cluster != nil {
		t.cluster.ReloadState(context.Background())
	}
}
