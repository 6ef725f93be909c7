package redisbucket_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/redisbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// One limit for every machine. While Redis is unavailable, each machine applies it locally.
func Example() {
	ctx := context.Background()

	client := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})
	limit := tokenbucket.PerSecond(10, 100)
	shared := tokenbucket.Must(redisbucket.New(client, "api", limit))
	local := tokenbucket.Must(sharded.NewStore(limit))
	store := tokenbucket.NewFallback(shared, local, func(cause error) {
		slog.Warn("rate limiter switched", "local", cause != nil, "cause", cause)
	})

	decision, err := store.Take(ctx, "alice", 1)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(decision.Allowed, decision.Remaining)
}

// A cluster or Sentinel needs only another client.
func ExampleNew_cluster() {
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{os.Getenv("REDIS_ADDR")}})
	logins, err := redisbucket.New(client, "logins", tokenbucket.PerMinute(5, 5),
		redisbucket.WithTimeout(100*time.Millisecond),
		redisbucket.WithSecret(os.Getenv("RATE_LIMIT_SECRET")))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(logins.Take(context.Background(), "203.0.113.9", 1))
}

// Each customer has its own limit, and all their calls share round trips.
func ExampleNewPerKey() {
	plans := map[string]tokenbucket.Limit{"acme": tokenbucket.PerSecond(100, 200)}
	client := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})
	customers, err := redisbucket.NewPerKey(client, "customers", func(_ context.Context, customer string) (tokenbucket.Limit, error) {
		if limit, ok := plans[customer]; ok {
			return limit, nil
		}
		return tokenbucket.PerMinute(60, 10), nil
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(customers.Take(context.Background(), "acme", 1))
}

// Most calls on a global limit then need no round trip.
func ExampleWithLeases() {
	client := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})
	global, err := redisbucket.New(client, "global", tokenbucket.PerSecond(200_000, 200_000),
		redisbucket.WithLeases(100*time.Millisecond))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(global.Take(context.Background(), "all", 1))
}
