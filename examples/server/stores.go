package main

import (
	"log"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/redisbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

type storeFactory func(tier string, limit tokenbucket.Limit) (tokenbucket.TierStore, error)

// newStoreFactory returns a factory of in-memory stores, or of Redis stores if redisAddr is set.
func newStoreFactory(redisAddr string) storeFactory {
	if redisAddr == "" {
		return func(_ string, limit tokenbucket.Limit) (tokenbucket.TierStore, error) { return sharded.NewStore(limit) }
	}
	client := redis.NewClient(&redis.Options{Addr: redisAddr})
	return func(tier string, limit tokenbucket.Limit) (tokenbucket.TierStore, error) {
		shared, err := redisbucket.New(client, "server-"+tier, limit)
		if err != nil {
			return nil, err
		}
		local, err := sharded.NewStore(limit)
		if err != nil {
			return nil, err
		}
		return tokenbucket.NewFallback(shared, local, func(cause error) {
			if cause != nil {
				log.Printf("tier %q is limited locally: %v", tier, cause)
			} else {
				log.Printf("tier %q is back on Redis", tier)
			}
		}), nil
	}
}
