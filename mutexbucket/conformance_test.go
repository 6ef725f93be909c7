package mutexbucket_test

import (
	"testing"

	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/mutexbucket"
)

func TestBucketConforms(t *testing.T) { conformance.RunBucket(t, mutexbucket.New) }
