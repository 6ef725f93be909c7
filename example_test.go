package tokenbucket_test

import (
	"fmt"

	"github.com/tokenbucket-go/tokenbucket"
)

func ExampleParseLimit() {
	for _, text := range []string{"100 per hour", "0.5/s", "1000/day, burst=50", "10/fortnight"} {
		if limit, err := tokenbucket.ParseLimit(text); err != nil {
			fmt.Println(err)
		} else {
			fmt.Println(limit)
		}
	}
	// Output:
	// 100/h burst 100
	// 1/2s burst 1
	// 1000/day burst 50
	// tokenbucket: cannot parse limit "10/fortnight": period "fortnight" has the unknown unit "fortnight" (a valid limit is "10/s burst 100")
}
