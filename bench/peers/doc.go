// Package peers times this module beside other Go rate limiters, on the same workloads.
// Each peer is called in the fastest form that gives the same answers.
//
// A name gives the workload, the goroutine count and the implementation, and -bench
// selects by any of them:
//
//	go test -C bench/peers -bench 'Work/bucket/admit/200ns/g=2/impl=(tokenbucket|x-time-rate)$'
package peers
