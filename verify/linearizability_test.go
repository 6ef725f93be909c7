//go:build tokenbucket_hooks

package verify

import (
	"flag"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
	"github.com/tokenbucket-go/tokenbucket/internal/hook"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
)

var histories = flag.Int("histories", 400, "how many concurrent histories to check on each limiter")

const (
	goroutines = 4
	callsEach  = 40
)

var firstLimit = tokenbucket.PerSecond(1, 4)

// A subject creates a limiter, and returns the function that performs a call on it.
type subject func(tokenbucket.Option) func(*call) []result

func newResult(d tokenbucket.Decision) result {
	// SetLimit may round by a nanosecond, which the model does not follow.
	return result{d.Allowed, d.Remaining, d.RetryAfter.Round(time.Millisecond)}
}

func performOnBucket(b conformance.BasicBucket, c *call) (r result) {
	switch c.kind {
	case take:
		r = newResult(b.Take(c.n))
	case allow:
		r.allowed = b.AllowN(c.n)
	case refund:
		b.Refund(c.n)
	case charge:
		b.Charge(c.n)
	}
	return r
}

func newBucketSubject(withClock tokenbucket.Option) func(*call) []result {
	b := tokenbucket.Must(newAtomicBucket(firstLimit, withClock))
	return func(c *call) []result {
		if c.kind == setLimit {
			return []result{{allowed: b.SetLimit(c.limit) != nil}}
		}
		return []result{performOnBucket(b, c)}
	}
}

// A policyBucket is a State with its Policy.
type policyBucket struct {
	*atomicbucket.Policy
	state *atomicbucket.State
}

func (b policyBucket) Allow() bool                     { return b.Policy.Allow(b.state) }
func (b policyBucket) AllowN(n int) bool               { return b.Policy.AllowN(b.state, n) }
func (b policyBucket) Take(n int) tokenbucket.Decision { return b.Policy.Take(b.state, n) }
func (b policyBucket) Tokens() float64                 { return b.Policy.Tokens(b.state) }
func (b policyBucket) Refund(n int)                    { b.Policy.Refund(b.state, n) }
func (b policyBucket) Charge(n int)                    { b.Policy.Charge(b.state, n) }

func newPolicySubject(withClock tokenbucket.Option) func(*call) []result {
	b := policyBucket{tokenbucket.Must(atomicbucket.NewPolicy(firstLimit, withClock)), new(atomicbucket.State)}
	return func(c *call) []result { return []result{performOnBucket(b, c)} }
}

func newMapSubject(withClock tokenbucket.Option) func(*call) []result {
	m := newTinyMap(firstLimit, withClock)
	return func(c *call) []result { return performOnMap(m.Map, c, nil) }
}

// newPerKeySubject varies only the rate, since the model has no memory of a larger Burst.
func newPerKeySubject(withClock tokenbucket.Option) func(*call) []result {
	m := bucketmap.NewPerKey(tokenbucket.Must(config.Apply(config.Clients, []tokenbucket.Option{withClock})), tinyShardSize)
	return func(c *call) []result {
		c.isPerKey, c.limit.Burst = true, firstLimit.Burst
		return performOnMap(m, c, (*bucketstate.Limit)(&c.limit))
	}
}

func performOnMap(m *bucketmap.Map, c *call, limit *bucketstate.Limit) []result {
	var r result
	switch key := getCollidingKey(c.client); c.kind {
	case take:
		var d tokenbucket.Decision
		d = decideOnMap(m, key, limit, c.n)
		r = newResult(d)
	case allow:
		_, outcome := m.Take(key, limit, c.n, bucketmap.ReadClock)
		r.allowed = outcome == bucketstate.Granted
	case allowBatch:
		var allowed [2]bool
		m.AllowEach([]bucketmap.Key{key, getCollidingKey(c.client + 1)}, allowed[:], m.Clock().Now())
		c.kind, c.n = allow, 1
		return []result{{allowed: allowed[0]}, {allowed: allowed[1]}}
	case refund:
		m.Add(key, limit, int64(c.n))
	case charge:
		m.Add(key, limit, -int64(c.n))
	case reset:
		m.Reset(key, limit)
	case setLimit:
		m.SetLimit(bucketstate.Limit(c.limit))
	case sweep:
		m.Sweep()
	}
	return []result{r}
}

// recordHistory runs random calls concurrently, and advances the clock between them.
func recordHistory(t *testing.T, newSubject subject, kinds []callKind, clients int, seed uint64) []porcupine.Operation {
	clock, withClock := newClock()
	perform := newSubject(withClock)
	seconds := func() int { return int(clock.Elapsed() / time.Second) }
	var order atomic.Int64
	logs := make([][]porcupine.Operation, goroutines)
	conformance.RunConcurrently(t, goroutines, func(id int) (int, error) {
		random := rand.New(rand.NewPCG(seed, uint64(id)))
		for range callsEach {
			if random.IntN(4*clients) == 0 {
				clock.Advance(time.Second)
			}
			c := call{
				kind: kinds[random.IntN(len(kinds))], client: random.IntN(clients), n: random.IntN(4),
				limit: tokenbucket.PerSecond(float64(int(1)<<random.IntN(3)), 3+random.IntN(4)),
			}
			began := order.Add(1)
			c.earliest = seconds()
			results := perform(&c)
			c.latest = seconds()
			returned := order.Add(1)
			for _, r := range results {
				logs[id] = append(logs[id], porcupine.Operation{ClientId: id, Input: c, Output: r, Call: began, Return: returned})
				c.client++
			}
		}
		return 0, nil
	})
	return slices.Concat(logs...)
}

// filterByClient returns the calls that affect one client. Sweep affects none.
func filterByClient(client int, history []porcupine.Operation) []porcupine.Operation {
	return slices.DeleteFunc(slices.Clone(history), func(op porcupine.Operation) bool {
		c := op.Input.(call)
		return c.kind == sweep || c.kind != setLimit && c.client != client
	})
}

// checkHistories yields at random at every step of the protocols, and returns how often each was reached.
func checkHistories(t *testing.T, newSubject subject, kinds []callKind, clients int) func(hook.Step) int64 {
	var reached [hook.StepCount]atomic.Int64
	defer hook.Set(func(step hook.Step) {
		if reached[step].Add(1); rand.IntN(3) == 0 {
			runtime.Gosched()
		}
	})()
	for seed := range uint64(*histories) {
		history := recordHistory(t, newSubject, kinds, clients, seed)
		for client := range clients {
			calls := filterByClient(client, history)
			if result, info := porcupine.CheckOperationsVerbose(newModel(firstLimit), calls, time.Minute); result != porcupine.Ok {
				path := t.ArtifactDir() + "/history.html"
				require.NoError(t, porcupine.VisualizePath(newModel(firstLimit), info, path))
				require.FailNow(t, "not linearizable", "%v for client %d; -artifacts keeps %s", result, client, path)
			}
		}
	}
	t.Logf("%d lost CASes, %d seals, %d rebuilds", reached[hook.LostCAS].Load(), reached[hook.Sealed].Load(), reached[hook.Rebuilt].Load())
	return func(step hook.Step) int64 { return reached[step].Load() }
}

func TestBucketIsLinearizable(t *testing.T) {
	reached := checkHistories(t, newBucketSubject, []callKind{take, take, allow, allow, refund, refund, charge, setLimit}, 1)
	assert.Positive(t, reached(hook.LostCAS))
	assert.Positive(t, reached(hook.Sealed))
}

func TestMapIsLinearizable(t *testing.T) {
	kinds := []callKind{take, take, take, take, allow, allow, allowBatch, allowBatch, refund, refund, charge, reset, setLimit, sweep}
	for _, clients := range []int{2, 8} {
		reached := checkHistories(t, newMapSubject, kinds, clients)
		assert.Positive(t, reached(hook.LostCAS))
		assert.Positive(t, reached(hook.Sealed))
		assert.Positive(t, reached(hook.Rebuilt))
	}
}

func TestPolicyIsLinearizable(t *testing.T) {
	reached := checkHistories(t, newPolicySubject, []callKind{take, take, allow, allow, refund, refund, charge}, 1)
	assert.Positive(t, reached(hook.LostCAS))
}

func TestPerKeyMapIsLinearizable(t *testing.T) {
	reached := checkHistories(t, newPerKeySubject, []callKind{take, take, take, allow, allow, refund, refund, charge, reset, sweep}, 3)
	assert.Positive(t, reached(hook.Rebuilt))
}

func TestModelRejectsWrongHistories(t *testing.T) {
	takeAll := call{kind: allow, n: firstLimit.Burst}
	for name, second := range map[string]porcupine.Operation{
		"too many": {Input: takeAll, Output: result{allowed: true}},
		"too few":  {Input: call{kind: allow, n: 1, earliest: 1, latest: 2}, Output: result{}},
	} {
		second.Call, second.Return = 2, 4
		first := porcupine.Operation{Input: takeAll, Output: result{allowed: true}, Call: 0, Return: 1}
		assert.False(t, porcupine.CheckOperations(newModel(firstLimit), []porcupine.Operation{first, second}), name)
	}
}
