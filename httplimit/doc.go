// Package httplimit applies a [tokenbucket.Store] to an HTTP handler or client.
//
// [Middleware] with no options gives each client address a bucket, reports it in
// the X-RateLimit headers, and responds with 429 when it is empty and 503 when the
// store fails. It trusts no request header until [WithTrustedProxies] names the
// proxies that set it. No client input is ever copied to a response.
//
// [ClientAddr] gives other code the address that the middleware uses.
//
// [Transport] paces outgoing requests, and obeys a server's Retry-After.
//
// An invalid option is a programming error: it panics when the middleware is
// created, never while it serves.
package httplimit
