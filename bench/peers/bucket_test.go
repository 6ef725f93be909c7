package peers

import (
	"context"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func BenchmarkBucket(b *testing.B) { workload.RunBucketSuite(b, bucketPeers...) }

func BenchmarkWork(b *testing.B) { workload.RunWorkSuite(b, bucketPeers, keyedPeers) }

func BenchmarkLatency(b *testing.B) { workload.TimeLatency(b, workload.WithOwnBuckets(bucketPeers...)) }

func BenchmarkSparse(b *testing.B) {
	workload.TimeSparseCalls(b, workload.WithOwnBuckets(bucketPeers...))
}

// delayed makes every reservation wait, and stays far from the debt horizon.
var delayed = workload.Scenario{Name: "delayed", Limit: tokenbucket.PerSecond(1, 1)}

// alternatingLimits make every SetLimit a change.
var alternatingLimits = [2]tokenbucket.Limit{tokenbucket.PerSecond(10, 5), tokenbucket.PerSecond(20, 6)}

// newBucketCall returns the Bucket that calls call with a limiter and the index of the iteration.
func newBucketCall[L any](name string, newLimiter func(tokenbucket.Limit) L, call func(L, int) bool) workload.Bucket {
	return workload.Bucket{Name: name, New: func(_ *testing.B, limit tokenbucket.Limit) workload.Loop {
		limiter := newLimiter(limit)
		return func(callCount int) int {
			i := 0
			return workload.CountAllowed(callCount, func() bool { i++; return call(limiter, i) })
		}
	}}
}

func newAtomicBucket(limit tokenbucket.Limit) *atomicbucket.Bucket {
	return tokenbucket.Must(atomicbucket.New(limit))
}

// chargeAndRefundXRate is the nearest that x/time/rate has to Charge(2) and Refund(1).
func chargeAndRefundXRate(l *rate.Limiter) bool {
	return l.ReserveN(time.Now(), 2).OK() && l.AllowN(time.Now(), -1)
}

func newStriped(limit tokenbucket.Limit) *atomicbucket.Striped {
	return tokenbucket.Must(atomicbucket.NewStriped(limit))
}

// A policyState is one State with its Policy.
type policyState struct {
	*atomicbucket.Policy
	state *atomicbucket.State
}

func newPolicyState(limit tokenbucket.Limit) policyState {
	return policyState{tokenbucket.Must(atomicbucket.NewPolicy(limit)), new(atomicbucket.State)}
}

func newHandle(limit tokenbucket.Limit) sharded.Bucket {
	return workload.NewSharded[string](limit).Bucket("client")
}

func callBucket(call func(*atomicbucket.Bucket, int) bool) workload.Bucket {
	return newBucketCall(ownName, newAtomicBucket, call)
}

func callStriped(call func(*atomicbucket.Striped, int) bool) workload.Bucket {
	return newBucketCall(ownName+"-striped", newStriped, call)
}

func callPolicy(call func(policyState, int) bool) workload.Bucket {
	return newBucketCall(ownName+"-policy", newPolicyState, call)
}

func callHandle(call func(sharded.Bucket, int) bool) workload.Bucket {
	return newBucketCall(ownName+"-handle", newHandle, call)
}

func callXRate(call func(*rate.Limiter, int) bool) workload.Bucket {
	return newBucketCall(xRate.Name, newXRate, call)
}

// BenchmarkCall times each method of each kind of bucket beside its nearest equivalent in x/time/rate.
func BenchmarkCall(b *testing.B) {
	ctx, cancel := context.WithCancel(b.Context())
	defer cancel()
	compare := func(name string, scenarios []workload.Scenario, buckets ...workload.Bucket) {
		b.Run(name, func(b *testing.B) {
			for _, scenario := range scenarios {
				workload.TimeBuckets(b, buckets, scenario, workload.GoroutineCounts...)
			}
		})
	}
	admit := []workload.Scenario{workload.Admit}
	compare("AllowN", admit,
		callBucket(func(l *atomicbucket.Bucket, _ int) bool { return l.AllowN(3) }),
		callStriped(func(l *atomicbucket.Striped, _ int) bool { return l.AllowN(3) }),
		callPolicy(func(l policyState, _ int) bool { return l.AllowN(l.state, 3) }),
		callHandle(func(l sharded.Bucket, _ int) bool { return l.AllowN(3) }),
		callXRate(func(l *rate.Limiter, _ int) bool { return l.AllowN(time.Now(), 3) }))
	compare("Take", []workload.Scenario{workload.Admit, workload.DenySlow},
		callBucket(func(l *atomicbucket.Bucket, _ int) bool { return l.Take(1).Allowed }),
		callPolicy(func(l policyState, _ int) bool { return l.Take(l.state, 1).Allowed }),
		callHandle(func(l sharded.Bucket, _ int) bool { return l.Take(1).Allowed }),
		callXRate(func(l *rate.Limiter, _ int) bool { return l.Allow() }))
	compare("Tokens", admit,
		callBucket(func(l *atomicbucket.Bucket, _ int) bool { return l.Tokens() > 0 }),
		callStriped(func(l *atomicbucket.Striped, _ int) bool { return l.Tokens() > 0 }),
		callPolicy(func(l policyState, _ int) bool { return l.Tokens(l.state) > 0 }),
		callHandle(func(l sharded.Bucket, _ int) bool { return l.Tokens() > 0 }),
		callXRate(func(l *rate.Limiter, _ int) bool { return l.Tokens() > 0 }))
	compare("Limit", admit,
		callBucket(func(l *atomicbucket.Bucket, _ int) bool { return l.Limit().Refill > 0 }),
		callXRate(func(l *rate.Limiter, _ int) bool { return l.Limit() > 0 }))
	compare("ChargeRefund", admit,
		callBucket(func(l *atomicbucket.Bucket, _ int) bool { l.Charge(2); l.Refund(1); return true }),
		callPolicy(func(l policyState, _ int) bool { l.Charge(l.state, 2); l.Refund(l.state, 1); return true }),
		callHandle(func(l sharded.Bucket, _ int) bool { l.Charge(2); l.Refund(1); return true }),
		callXRate(func(l *rate.Limiter, _ int) bool { return chargeAndRefundXRate(l) }))
	compare("Wait", admit,
		callBucket(func(l *atomicbucket.Bucket, _ int) bool { return l.Wait(ctx) == nil }),
		callHandle(func(l sharded.Bucket, _ int) bool { return l.Wait(ctx) == nil }),
		callXRate(func(l *rate.Limiter, _ int) bool { return l.Wait(ctx) == nil }))
	compare("Reserve", []workload.Scenario{workload.Admit, delayed},
		callBucket(func(l *atomicbucket.Bucket, _ int) bool { _, ok := l.Reserve(1, tokenbucket.Never); return ok }),
		callHandle(func(l sharded.Bucket, _ int) bool { _, ok := l.Reserve(1, tokenbucket.Never); return ok }),
		callXRate(func(l *rate.Limiter, _ int) bool { return l.Reserve().OK() }))
	compare("ReserveCancel", []workload.Scenario{delayed},
		callBucket(func(l *atomicbucket.Bucket, _ int) bool {
			r, ok := l.Reserve(1, tokenbucket.Never)
			r.Cancel()
			return ok
		}),
		callXRate(func(l *rate.Limiter, _ int) bool { r := l.Reserve(); r.Cancel(); return r.OK() }))
	compare("SetLimit", admit,
		callBucket(func(l *atomicbucket.Bucket, i int) bool { return l.SetLimit(alternatingLimits[i%2]) == nil }),
		callXRate(func(l *rate.Limiter, i int) bool {
			now, limit := time.Now(), alternatingLimits[i%2]
			l.SetLimitAt(now, rate.Limit(limit.Refill))
			l.SetBurstAt(now, limit.Burst)
			return true
		}))
}
