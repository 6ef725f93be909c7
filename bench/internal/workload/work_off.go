//go:build !work

package workload

// workPerCall is a constant, so that a build without the tag has no trace of the work.
const workPerCall = 0
