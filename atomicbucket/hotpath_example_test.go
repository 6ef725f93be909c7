package atomicbucket_test

import (
	"fmt"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
)

var logLimit = tokenbucket.Must(atomicbucket.New(tokenbucket.PerMinute(10, 2))) // 10 a minute, in bursts of up to 2

func reportDrop(packet int) {
	if logLimit.Allow() { // one CAS: no lock, no allocation
		fmt.Println("dropped packet", packet)
	}
}

func ExampleBucket_Allow() {
	for packet := range 1000 {
		reportDrop(packet)
	}
	// Output:
	// dropped packet 0
	// dropped packet 1
}
