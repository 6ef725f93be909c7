// Package bench compares this module's limiters with each other:
//
//	go test -bench 'Bucket/admit' ./bench
//
// The module in bench/peers runs other libraries through the same workloads, and
// "make bench" prints the ratios.
package bench
