// Package verify holds the evidence that the lock-free code is right: linearizability
// checks, forced interleavings, properties and a soak test. It is a module of its
// own, so that its dependencies reach nobody else.
//
// Run it with -tags tokenbucket_hooks, as "make verify" does.
package verify
