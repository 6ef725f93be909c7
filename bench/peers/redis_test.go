package peers

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
	"github.com/tokenbucket-go/tokenbucket/redisbucket"
)

// go-redis logs when a client closes during a call, which would corrupt a line of results.
func init() { logging.Disable() }

// admitStored refills so slowly that every call finds its bucket on the server.
var admitStored = workload.Scenario{Name: "admit", Limit: tokenbucket.PerMinute(1, 10_000_000)}

type (
	redisCall    = func(ctx context.Context, key string) (allowed bool, err error)
	newRedisCall = func(redis.UniversalClient, tokenbucket.Limit) redisCall
)

// A redisBackend connects to a server or cluster that shares this process's cores.
type redisBackend func() redis.UniversalClient

func startServer(b *testing.B) redisBackend {
	server := redistest.Start(b)
	return func() redis.UniversalClient { return server.Client() }
}

// newKeyed returns the Keyed that makes calls through a new client, on an empty database.
// Each goroutine has its own cancelable context, as a request does.
func (connect redisBackend) newKeyed(name string, newCall newRedisCall) workload.Keyed[string] {
	return workload.Keyed[string]{Name: name, New: func(b *testing.B, limit tokenbucket.Limit) workload.KeyLoop[string] {
		client := connect()
		if err := client.FlushAll(b.Context()).Err(); err != nil {
			b.Error(err)
		}
		call := newCall(client, limit)
		return func(keys []string) int {
			ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
			defer cancel()
			return workload.CountAllowedKeys(keys, func(key string) bool {
				allowed, err := call(ctx, key)
				if err != nil {
					b.Errorf("%s: %v", name, err)
				}
				return allowed
			})
		}
	}}
}

// compareWithRedisRate returns own, followed by peer on a plain and on an auto-pipelining client.
func (connect redisBackend) compareWithRedisRate(own, peer newRedisCall) []workload.Keyed[string] {
	return []workload.Keyed[string]{
		connect.newKeyed(ownName, own),
		connect.newKeyed("redis_rate", peer),
		connect.newKeyed("redis_rate-pipelined", func(client redis.UniversalClient, limit tokenbucket.Limit) redisCall {
			return peer(tokenbucket.Must(client.AutoPipeline()), limit)
		}),
	}
}

func newRedisStore(client redis.UniversalClient, name string, limit tokenbucket.Limit, opts ...redisbucket.Option) *redisbucket.Store {
	return tokenbucket.Must(redisbucket.New(client, name, limit, append(opts, redisbucket.WithTimeout(time.Minute))...))
}

func bindTake(store tokenbucket.Store) redisCall {
	return func(ctx context.Context, key string) (bool, error) {
		decision, err := store.Take(ctx, key, 1)
		return decision.Allowed, err
	}
}

func newRedisTake(client redis.UniversalClient, limit tokenbucket.Limit) redisCall {
	return bindTake(newRedisStore(client, "api", limit))
}

func newRedisRateAllow(client redis.UniversalClient, limit tokenbucket.Limit) redisCall {
	limiter, peerLimit := redis_rate.NewLimiter(client), redis_rate.Limit{Rate: limit.Refill, Period: limit.Per, Burst: limit.Burst}
	return func(ctx context.Context, key string) (bool, error) {
		result, err := limiter.Allow(ctx, key, peerLimit)
		return err == nil && result.Allowed > 0, err
	}
}

var oneKey = workload.NewUniformKeys("hot-key", 1, workload.FormatIPv4)

func BenchmarkRedis(b *testing.B) {
	connect := startServer(b)
	b.Run("Take", func(b *testing.B) {
		limiters := connect.compareWithRedisRate(newRedisTake, newRedisRateAllow)
		workload.TimeKnownClients(b, limiters, thousandKeys, admitStored, 1, 16, 256)
		workload.TimeKnownClients(b, limiters, oneKey, admitStored, 256)
		workload.TimeKnownClients(b, limiters, workload.NewUniformKeys("100k", 1e5, workload.FormatIPv4), admitStored, 256)
		workload.TimeKnownClients(b, limiters, thousandKeys, workload.Deny, 256)
		workload.TimeKnownClients(b, limiters, oneKey, workload.Deny, 256)
	})
	b.Run("three-limits", func(b *testing.B) {
		limiters := connect.compareWithRedisRate(
			func(client redis.UniversalClient, limit tokenbucket.Limit) redisCall {
				return bindTake(tokenbucket.All(newRedisStore(client, "a", limit), newRedisStore(client, "b", limit), newRedisStore(client, "c", limit)))
			},
			func(client redis.UniversalClient, limit tokenbucket.Limit) redisCall {
				allow := newRedisRateAllow(client, limit)
				return func(ctx context.Context, key string) (bool, error) {
					for _, prefix := range [...]string{"a:", "b:", "c:"} {
						if allowed, err := allow(ctx, prefix+key); !allowed {
							return false, err
						}
					}
					return true, nil
				}
			})
		workload.TimeKnownClients(b, limiters, thousandKeys, admitStored, 1, 64)
	})
	b.Run("5000-limits", func(b *testing.B) {
		perKey := connect.newKeyed(ownName+"-per-key", func(client redis.UniversalClient, base tokenbucket.Limit) redisCall {
			return bindTake(tokenbucket.Must(redisbucket.NewPerKey(client, "api", newPlanLookup(base), redisbucket.WithTimeout(time.Minute))))
		})
		workload.TimeKnownClients(b, append(connect.compareWithRedisRate(newRedisTake, newRedisRateAllow), perKey), customerKeys, admitStored, 256)
	})
	b.Run("leases", func(b *testing.B) {
		limiters := connect.compareWithRedisRate(func(client redis.UniversalClient, limit tokenbucket.Limit) redisCall {
			return bindTake(newRedisStore(client, "api", limit, redisbucket.WithLeases(leaseDuration)))
		}, newRedisRateAllow)
		// A lease is bounded by the refill of its term, so the rate must exceed what the callers can take.
		workload.TimeKnownClients(b, limiters, oneKey, workload.Scenario{Name: "admit", Limit: tokenbucket.PerSecond(1e9, 1e9)}, 1, 256)
	})

	// redis_rate has few of the other methods, so each is compared with its Allow.
	timeMethod := func(name string, call func(ctx context.Context, store *redisbucket.Store, key string) error) {
		b.Run(name, func(b *testing.B) {
			limiters := connect.compareWithRedisRate(func(client redis.UniversalClient, limit tokenbucket.Limit) redisCall {
				store := newRedisStore(client, "api", limit)
				return func(ctx context.Context, key string) (bool, error) { return true, call(ctx, store, key) }
			}, newRedisRateAllow)
			workload.TimeKnownClients(b, limiters, thousandKeys, admitStored, 1, 64)
		})
	}
	timeMethod("Charge", func(ctx context.Context, s *redisbucket.Store, key string) error { return s.Charge(ctx, key, 1) })
	timeMethod("Refund", func(ctx context.Context, s *redisbucket.Store, key string) error { return s.Refund(ctx, key, 1) })
	timeMethod("Wait", func(ctx context.Context, s *redisbucket.Store, key string) error { return s.WaitN(ctx, key, 1) })
	timeMethod("Pause", func(ctx context.Context, s *redisbucket.Store, key string) error {
		return s.Pause(ctx, key, time.Minute)
	})
	timeMethod("Reset", func(ctx context.Context, s *redisbucket.Store, key string) error { return s.Reset(ctx, key) })
}

func BenchmarkRedisCluster(b *testing.B) {
	cluster := redistest.StartCluster(b, 3)
	connect := redisBackend(func() redis.UniversalClient { return cluster.Client() })
	workload.TimeKnownClients(b, connect.compareWithRedisRate(newRedisTake, newRedisRateAllow), thousandKeys, admitStored, 1, 256)
}

// BenchmarkRedisMemory reports the growth of the server's used_memory per client.
func BenchmarkRedisMemory(b *testing.B) {
	const goroutineCount, clientCount = 250, 100_000
	measure := func(name string, makeKey func(int) string, newCall newRedisCall) {
		b.Run(name, func(b *testing.B) {
			connect := startServer(b)
			observer := connect()
			getUsedMemory := func() int {
				return tokenbucket.Must(strconv.Atoi(observer.(*redis.Client).InfoMap(b.Context(), "memory").Item("Memory", "used_memory")))
			}
			var growth int
			for b.Loop() {
				require.NoError(b, observer.FlushAll(b.Context()).Err())
				before, client := getUsedMemory(), connect()
				call := newCall(client, tokenbucket.PerHour(1, 100))
				conformance.RunConcurrently(b, goroutineCount, func(id int) (_ int, err error) {
					for i := id; i < clientCount && err == nil; i += goroutineCount {
						_, err = call(b.Context(), makeKey(i))
					}
					return 0, err
				})
				require.NoError(b, client.Close())
				require.EqualValues(b, clientCount, observer.DBSize(b.Context()).Val())
				growth = getUsedMemory() - before
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(growth)/clientCount, "B/client")
		})
	}
	measure("ipv4/impl="+ownName, workload.FormatIPv4, newRedisTake)
	measure("ipv4/impl=redis_rate", workload.FormatIPv4, newRedisRateAllow)
	measure("200B/impl="+ownName, workload.FormatLongKey, newRedisTake)
	measure("200B/impl=redis_rate", workload.FormatLongKey, newRedisRateAllow)
}
