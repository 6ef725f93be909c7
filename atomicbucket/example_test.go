package atomicbucket_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
)

func Example() {
	bucket := tokenbucket.Must(atomicbucket.New(tokenbucket.PerMinute(1, 2)))
	fmt.Println(bucket.Allow(), bucket.Allow(), bucket.Allow())
	fmt.Println("retry in", bucket.Take(1).RetryAfter.Round(time.Minute))
	// Output:
	// true true false
	// retry in 1m0s
}

func ExampleBucket_Wait() {
	bucket := tokenbucket.Must(atomicbucket.New(tokenbucket.PerMinute(1, 1)))
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()

	fmt.Println(bucket.Wait(ctx))
	fmt.Println(errors.Is(bucket.Wait(ctx), tokenbucket.ErrWouldExceedDeadline))
	// Output:
	// <nil>
	// true
}

func ExampleBucket_Reserve() {
	bucket := tokenbucket.Must(atomicbucket.New(tokenbucket.PerSecond(100, 1)))
	for job := range 2 {
		reservation, ok := bucket.Reserve(1, time.Second)
		if !ok {
			return // more than a second away, and nothing was taken
		}
		time.Sleep(reservation.Delay())
		fmt.Println("job", job)
	}
	// Output:
	// job 0
	// job 1
}

// Pay an estimate first, and correct it when the true cost is known.
func ExampleBucket_Charge() {
	budget := tokenbucket.Must(atomicbucket.New(tokenbucket.PerHour(10, 1000)))
	const estimate, actual = 100, 250
	if budget.AllowN(estimate) {
		budget.Charge(actual - estimate) // each ignores a negative amount
		budget.Refund(estimate - actual)
	}
	fmt.Println(budget.Take(0).Remaining)
	// Output: 750
}

// One limit that every core calls at a high rate.
func ExampleStriped() {
	packets := tokenbucket.Must(atomicbucket.NewStriped(tokenbucket.PerHour(1, 10_000)))
	var admitted atomic.Int64
	var workers sync.WaitGroup
	for range 4 {
		workers.Go(func() {
			for packets.Allow() {
				admitted.Add(1)
			}
		})
	}
	workers.Wait()
	fmt.Println(admitted.Load())
	// Output: 10000
}

// Each connection embeds its own bucket, in 8 bytes.
func ExamplePolicy() {
	type connection struct {
		messages atomicbucket.State
	}
	policy := tokenbucket.Must(atomicbucket.NewPolicy(tokenbucket.PerMinute(1, 2)))

	var first, second connection
	fmt.Println(policy.Allow(&first.messages), policy.Allow(&first.messages), policy.Allow(&first.messages))
	fmt.Println(policy.Allow(&second.messages))
	// Output:
	// true true false
	// true
}
