package conformance

import (
	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// A KeyedBucket is the handle of one key in a sharded limiter, with that limiter's SetLimit.
type KeyedBucket struct {
	sharded.Bucket
	tokenbucket.LimitSetter
}

// NewKeyedBucket returns the bucket of one key in a new limiter.
func NewKeyedBucket(limit tokenbucket.Limit, opts ...tokenbucket.Option) (KeyedBucket, error) {
	limiter, err := sharded.New[string](limit, opts...)
	if err != nil {
		return KeyedBucket{}, err
	}
	return KeyedBucket{limiter.Bucket(key), limiter}, nil
}

// A PolicyBucket is one State with its Policy, as a [BasicBucket].
type PolicyBucket struct {
	*atomicbucket.Policy
	state atomicbucket.State
}

// NewPolicyBucket returns a zero State with a new Policy.
func NewPolicyBucket(limit tokenbucket.Limit, opts ...tokenbucket.Option) (*PolicyBucket, error) {
	policy, err := atomicbucket.NewPolicy(limit, opts...)
	return &PolicyBucket{Policy: policy}, err
}

// Allow implements [BasicBucket].
func (b *PolicyBucket) Allow() bool { return b.Policy.Allow(&b.state) }

// AllowN implements [BasicBucket].
func (b *PolicyBucket) AllowN(n int) bool { return b.Policy.AllowN(&b.state, n) }

// Take implements [BasicBucket].
func (b *PolicyBucket) Take(n int) tokenbucket.Decision { return b.Policy.Take(&b.state, n) }

// Tokens implements [BasicBucket].
func (b *PolicyBucket) Tokens() float64 { return b.Policy.Tokens(&b.state) }

// Refund implements [BasicBucket].
func (b *PolicyBucket) Refund(n int) { b.Policy.Refund(&b.state, n) }

// Charge implements [BasicBucket].
func (b *PolicyBucket) Charge(n int) { b.Policy.Charge(&b.state, n) }
