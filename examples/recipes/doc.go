// Package recipes shows how to use tokenbucket with chi, gin, echo, gRPC, CORS,
// Google Cloud and Prometheus. Each recipe is one file, meant to be copied and not imported.
package recipes
