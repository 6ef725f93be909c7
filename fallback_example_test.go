package tokenbucket_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// unreachableStore simulates a store on another machine, during an outage.
type unreachableStore struct{ tokenbucket.Store }

func (unreachableStore) Take(context.Context, string, int) (tokenbucket.Decision, error) {
	return tokenbucket.Decision{}, errors.New("connection refused")
}

// With an unlimited backup, an outage of the limiter is not an outage of the service.
func ExampleNewFallback() {
	var primary unreachableStore
	failOpen := tokenbucket.Must(sharded.NewStore(tokenbucket.Unlimited()))
	store := tokenbucket.NewFallback(primary, failOpen, func(cause error) { fmt.Println(cause) })

	for range 2 {
		decision, err := store.Take(context.Background(), "alice", 1)
		fmt.Println(decision.Allowed, err)
	}
	// Output:
	// tokenbucket: the primary store is down: connection refused
	// true <nil>
	// true <nil>
}
