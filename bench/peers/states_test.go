package peers

import (
	"testing"

	"golang.org/x/time/rate"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
)

// BenchmarkStates times a slice with a bucket for each client, as in a table of connections.
func BenchmarkStates(b *testing.B) {
	timeStates(b, "1k", 1e3)
	timeStates(b, "1M", 1e6)
}

func timeStates(b *testing.B, name string, clientCount int) {
	limiters := []workload.Keyed[int]{
		{Name: ownName, New: func(_ *testing.B, limit tokenbucket.Limit) workload.KeyLoop[int] {
			policy, states := tokenbucket.Must(atomicbucket.NewPolicy(limit)), make([]atomicbucket.State, clientCount)
			return func(clients []int) int {
				return workload.CountAllowedKeys(clients, func(client int) bool { return policy.Allow(&states[client]) })
			}
		}},
		{Name: xRate.Name, New: func(_ *testing.B, limit tokenbucket.Limit) workload.KeyLoop[int] {
			limiters := make([]*rate.Limiter, clientCount)
			for i := range limiters {
				limiters[i] = newXRate(limit)
			}
			return func(clients []int) int {
				return workload.CountAllowedKeys(clients, func(client int) bool { return limiters[client].Allow() })
			}
		}},
	}
	keys := workload.NewUniformKeys(name, clientCount, workload.MakeInt)
	workload.TimeKnownClients(b, limiters, keys, workload.Admit, workload.GoroutineCounts...)
	workload.TimeNewClients(b, limiters, keys, 1)
}
