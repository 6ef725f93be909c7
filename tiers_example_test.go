package tokenbucket_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func ExampleNewTiers() {
	ctx := context.Background()

	plans := map[string]string{"alice": "free", "acme": "enterprise"}
	tiers, err := tokenbucket.NewTiers(
		map[string]tokenbucket.Limit{
			"free":       tokenbucket.PerSecond(1, 10),
			"pro":        tokenbucket.PerSecond(10, 100),
			"enterprise": tokenbucket.PerSecond(100, 1000),
		},
		func(_ context.Context, account string) (string, error) { return plans[account], nil },
		func(_ string, limit tokenbucket.Limit) (*sharded.Store, error) { return sharded.NewStore(limit) },
	)
	if err != nil {
		log.Fatal(err)
	}

	for _, account := range []string{"alice", "acme", "stranger"} {
		decision, err := tiers.Take(ctx, account, 1)
		fmt.Println(account, decision.Allowed, decision.Remaining, err)
	}
	// Output:
	// alice true 9 <nil>
	// acme true 999 <nil>
	// stranger false 0 tokenbucket: unknown tier ""
}

func ExampleTiers_Update() {
	ctx := context.Background()
	tiers := tokenbucket.Must(tokenbucket.NewTiers(
		map[string]tokenbucket.Limit{"free": tokenbucket.PerHour(1, 10)},
		func(context.Context, string) (string, error) { return "free", nil },
		func(_ string, limit tokenbucket.Limit) (*sharded.Store, error) { return sharded.NewStore(limit) },
	))
	tokenbucket.Must(tiers.Take(ctx, "alice", 7))

	config := `{"free": "2/h burst 50", "staff": "unlimited", "suspended": "0/s"}`
	var limits map[string]tokenbucket.Limit
	if err := json.Unmarshal([]byte(config), &limits); err != nil {
		log.Fatal(err)
	}
	if err := tiers.Update(limits); err != nil {
		log.Fatal(err)
	}

	decision := tokenbucket.Must(tiers.Take(ctx, "alice", 0))
	fmt.Println(decision.Remaining, "left of", decision.Limit)
	// Output: 3 left of 2/h burst 50
}

func ExampleTakeAll() {
	ctx := context.Background()
	requests := tokenbucket.Must(sharded.NewStore(tokenbucket.PerHour(60, 60)))
	modelTokens := tokenbucket.Must(sharded.NewStore(tokenbucket.PerHour(10, 10_000)))

	for _, promptTokens := range []int{6000, 6000} {
		decision, tightest, err := tokenbucket.TakeAll(ctx,
			tokenbucket.Claim{Store: requests, Key: "alice", N: 1},
			tokenbucket.Claim{Store: modelTokens, Key: "acme", N: promptTokens},
		)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(decision.Allowed, "by claim", tightest)
	}
	fmt.Println(tokenbucket.Must(requests.Take(ctx, "alice", 0)).Remaining, "requests left")
	// Output:
	// true by claim 1
	// false by claim 1
	// 59 requests left
}

func ExampleAll() {
	store := tokenbucket.All(
		tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(10, 10))),
		tokenbucket.Must(sharded.NewStore(tokenbucket.PerHour(5, 5))),
	)
	decision := tokenbucket.Must(store.Take(context.Background(), "alice", 1))
	fmt.Println(decision.Remaining, "left of", decision.Limit)
	// Output: 4 left of 5/h burst 5
}
