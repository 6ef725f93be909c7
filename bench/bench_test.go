package bench

import (
	"testing"

	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
)

func BenchmarkBucket(b *testing.B) { workload.RunBucketSuite(b) }

func BenchmarkWork(b *testing.B) { workload.RunWorkSuite(b, nil, nil) }

func BenchmarkClients(b *testing.B) { workload.RunClientSuite(b) }

func BenchmarkLatency(b *testing.B) { workload.TimeLatency(b, workload.WithOwnBuckets()) }
