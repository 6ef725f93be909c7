package sharded_test

import (
	"fmt"
	"net/netip"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func Example() {
	limiter := tokenbucket.Must(sharded.New[string](tokenbucket.PerMinute(5, 2)))
	for _, user := range []string{"a", "a", "a", "b"} {
		fmt.Println(user, limiter.Allow(user))
	}
	// Output:
	// a true
	// a true
	// a false
	// b true
}

// A login guard counts attempts by account and address, and resets the count on success.
func ExampleWithDenyWhenFull() {
	type attempt struct {
		account string
		from    netip.Addr
	}
	guard := tokenbucket.Must(sharded.New[attempt](tokenbucket.PerHour(5, 1), sharded.WithDenyWhenFull()))

	key := attempt{"admin", netip.MustParseAddr("203.0.113.9")}
	fmt.Println(guard.Allow(key), guard.Allow(key))
	guard.Reset(key)
	fmt.Println(guard.Allow(key))
	// Output:
	// true false
	// true
}
