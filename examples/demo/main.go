// Demo shows a burst running out, clients kept apart, and what a call costs.
package main

import (
	"fmt"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/mutexbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func main() {
	showBurst()
	showClients()
	showSpeed()
}

func showBurst() {
	limit := tokenbucket.Must(tokenbucket.ParseLimit("5/s burst 50"))
	bucket := tokenbucket.Must(atomicbucket.New(limit))
	fmt.Printf("One bucket, %v\n", limit)
	fmt.Printf("  %s\n", runRequests(55, bucket.Allow))
	time.Sleep(2 * time.Second)
	fmt.Printf("  after 2 s: %.1f tokens\n", bucket.Tokens())
}

func showClients() {
	limiter := tokenbucket.Must(sharded.New[string](tokenbucket.PerSecond(1, 10)))
	fmt.Printf("\nA bucket per client, %v\n", limiter.Limit())
	for i, requests := range []int{100, 10, 3} {
		client := fmt.Sprint("client-", i+1)
		fmt.Printf("  %s, %s\n", client, runRequests(requests, func() bool { return limiter.Allow(client) }))
	}
}

func showSpeed() {
	const calls = 3_000_000
	limit := tokenbucket.PerSecond(1, calls)
	perClient := tokenbucket.Must(sharded.New[string](limit))
	fmt.Println("\nAllow, from one goroutine")
	for _, limiter := range []struct {
		name  string
		allow func() bool
	}{
		{"atomicbucket", tokenbucket.Must(atomicbucket.New(limit)).Allow},
		{"sharded", func() bool { return perClient.Allow("client-1") }},
		{"mutexbucket", tokenbucket.Must(mutexbucket.New(limit)).Allow},
	} {
		start := time.Now()
		outcome := runRequests(calls, limiter.allow)
		fmt.Printf("  %-12s %6.1f ns/op  (%s)\n", limiter.name, float64(time.Since(start))/calls, outcome)
	}
}

func runRequests(requestCount int, allow func() bool) string {
	passedCount := 0
	for range requestCount {
		if allow() {
			passedCount++
		}
	}
	return fmt.Sprintf("%d requests: %d passed, %d blocked", requestCount, passedCount, requestCount-passedCount)
}
