package atomicbucket_test

import (
	"testing"

	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
)

func TestBucketConforms(t *testing.T) { conformance.RunBucket(t, atomicbucket.New) }

func TestPolicyConforms(t *testing.T) { conformance.RunBasicBucket(t, conformance.NewPolicyBucket) }

func TestStripedConforms(t *testing.T) { conformance.RunRelaxedBucket(t, atomicbucket.NewStriped) }
