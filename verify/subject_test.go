package verify

import (
	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/mutexbucket"
)

var (
	newAtomicBucket = conformance.AdaptConstructor(atomicbucket.New)
	newMutexBucket  = conformance.AdaptConstructor(mutexbucket.New)
	newKeyedBucket  = conformance.AdaptConstructor(conformance.NewKeyedBucket)

	constructors = map[string]conformance.Constructor{"atomic": newAtomicBucket, "mutex": newMutexBucket, "sharded": newKeyedBucket}
)

func newClock() (*exact.Clock, tokenbucket.Option) {
	c := new(exact.Clock)
	return c, tokenbucket.WithClock(c.Now)
}
