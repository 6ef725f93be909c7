// Package tokenbucket defines the limits, decisions and stores of a family of fast, exact
// rate limiters, and combines stores into tiers, multiple limits and fallbacks.
//
// A token bucket holds up to Burst tokens and refills at a constant rate. Each call takes
// tokens, and is denied if too few are available:
//
//	bucket := tokenbucket.Must(atomicbucket.New(tokenbucket.PerSecond(100, 20)))
//	if !bucket.Allow() {
//		// over the limit
//	}
//
// The limiters are in the subpackages:
//
//   - atomicbucket: one bucket in one atomic uint64
//   - sharded: a bucket per client
//   - redisbucket: a bucket per client, shared between processes
//   - httplimit: net/http middleware and transport
//   - iolimit: bandwidth limits for readers, writers and connections
//   - mutexbucket: the reference implementation, with a mutex
//
// # Guarantees
//
// Time is the limiter's own clock. docs/correctness.md has the edge cases and the test for each guarantee.
//
//  1. Never too many. In any period T a bucket admits at most Burst + rate × T tokens, with
//     any number of goroutines. Only Refund, Reset, a larger Burst and displacement at the cap on
//     clients add to that.
//  2. Never too few. A call is denied only if the tokens are missing or reserved, never
//     because of contention or a stale clock reading. A denial changes no balance.
//  3. Exact. A token is never late and at most 2 ns early, after any number of calls.
//     RetryAfter is the shortest wait after which the same call succeeds.
//  4. Any limit. Every [Limit] in the documented range works through 100 years of uptime or
//     idleness. Any other is refused with an error that names the cause.
//  5. Any n. A negative n is denied or ignored, and one above Burst is denied with a
//     RetryAfter of [Never]. Durations and debt saturate, and never overflow.
//  6. Time. The default clock is monotonic, and normally within 1 µs of the runtime's. A
//     limiter created in a [testing/synctest] bubble follows the bubble's time.
//  7. Lock-free. On a bucket, Allow, AllowN, Take and Tokens never wait for another goroutine
//     and do not allocate. In a map they wait only to add a client or for one shard's rebuild.
//  8. Clients are isolated. Different keys have different buckets, and a key's length does
//     not affect memory.
//  9. Eviction is lossless. Below the cap on clients only full buckets are evicted, which
//     changes no decision. Memory is released while the limiter is in use; there is no Close.
//  10. A new limit keeps the balance. SetLimit counts elapsed time at the old rate, and cuts
//     the balance to the new Burst. Burst 0 denies every call and leaves balances as they are.
//  11. Waiting is fair. Waiters are served in arrival order, and Allow cannot starve them.
//     A wait that cannot succeed fails immediately and takes nothing.
//  12. Redis keeps guarantees 1 to 5 and 10 across processes, on the server's clock, to 1 µs.
//     A call is charged at most once, and an error is never an admission.
//  13. Combined limits are all or nothing. A call that one limit denies takes nothing from the others.
//
// atomicbucket.Striped and Redis leases keep guarantee 1, and relax guarantee 2 by stated amounts.
package tokenbucket
