// Redisclient calls a redisbucket.Store. It is built against both the release and
// the working tree, so this file uses only the release's API.
//
//	redisclient address secret limit key operation n
//
// It applies the operation, and prints the Decision of a "take" as JSON.
// The operation "flood" takes one token n times, and prints the number admitted.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/redisbucket"
)

var options = []redisbucket.Option{redisbucket.WithTimeout(time.Minute)}

func main() {
	address, secret, key, operation := os.Args[1], os.Args[2], os.Args[4], os.Args[5]
	limit, n := tokenbucket.Must(tokenbucket.ParseLimit(os.Args[3])), tokenbucket.Must(strconv.Atoi(os.Args[6]))
	if secret != "" {
		options = append(options, redisbucket.WithSecret(secret))
	}
	store := tokenbucket.Must(redisbucket.New(redis.NewClient(&redis.Options{Addr: address}), "api v1", limit, options...))

	ctx := context.Background()
	decision := tokenbucket.Decision{Limit: limit}
	var err error
	switch operation {
	case "take":
		decision, err = store.Take(ctx, key, n)
	case "charge":
		err = store.Charge(ctx, key, n)
	case "refund":
		err = store.Refund(ctx, key, n)
	case "reset":
		err = store.Reset(ctx, key)
	case "pause": // for n seconds; the release has no such method
		err = tokenbucket.Store(store).(interface {
			Pause(ctx context.Context, key string, duration time.Duration) error
		}).Pause(ctx, key, time.Duration(n)*time.Second)
	case "flood":
		printJSON(countAdmissions(ctx, store, key, n))
		return
	default:
		log.Fatalf("unknown operation %q", operation)
	}
	if err != nil {
		log.Fatal(err)
	}
	printJSON(decision)
}

// countAdmissions starts its Takes in small groups, so that concurrent processes interleave.
func countAdmissions(ctx context.Context, store tokenbucket.Store, key string, callCount int) int64 {
	var admittedCount atomic.Int64
	var calls sync.WaitGroup
	for index := range callCount {
		calls.Go(func() {
			if tokenbucket.Must(store.Take(ctx, key, 1)).Allowed {
				admittedCount.Add(1)
			}
		})
		if index%50 == 0 {
			time.Sleep(5 * time.Millisecond)
		}
	}
	calls.Wait()
	return admittedCount.Load()
}

func printJSON(value any) {
	if err := json.NewEncoder(os.Stdout).Encode(value); err != nil {
		log.Fatal(err)
	}
}
