//go:build work

package workload

// workPerCall is the private work that precedes each call of CountAllowed and CountAllowedKeys.
const workPerCall = 200 // nanoseconds
