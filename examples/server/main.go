// Server is a small API behind a rate limit: a bucket per address, and a tier
// for each known API key. The tiers come from a JSON file, read again on SIGHUP.
//
//	go run ./examples/server -tiers examples/server/tiers.json
//	curl -i -H 'X-API-Key: demo-pro' http://127.0.0.1:8080/
//
// With -redis, every server on that Redis shares the limits, and each falls back
// to local limits while Redis is unavailable.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "the `address` to listen on")
	tiersFile := flag.String("tiers", "", "a JSON `file` of tiers and API keys (default: none, so every client is an address)")
	redisAddr := flag.String("redis", "", "the `address` of a Redis or Valkey server (default: keep buckets in memory)")
	var perAddress tokenbucket.Limit
	flag.TextVar(&perAddress, "limit", tokenbucket.PerSecond(5, 20), "the `limit` for each address without a known API key")
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatalf("unexpected argument %q", flag.Arg(0))
	}
	if err := run(*listen, *tiersFile, *redisAddr, perAddress); err != nil {
		log.Fatal(err)
	}
}

func run(listen, tiersFile, redisAddr string, perAddress tokenbucket.Limit) error {
	plans, err := newPlans(tiersFile, perAddress, newStoreFactory(redisAddr))
	if err != nil {
		return err
	}
	limit := httplimit.Middleware(plans.tiers,
		httplimit.WithKey(plans.getAccount),
		httplimit.WithResultInContext(),
		httplimit.WithObserver(func(r *http.Request, result httplimit.Result) {
			if result.Err != nil && r.Context().Err() == nil {
				log.Print(result.Err)
			}
		}),
	)
	server := &http.Server{Handler: limit(http.HandlerFunc(handleHello)), ReadHeaderTimeout: 10 * time.Second}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	reload := make(chan os.Signal, 1)
	notifyOnHangup(reload)

	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return err
	}
	log.Printf("listening on http://%s (process %d)", listener.Addr(), os.Getpid())
	serveErrors := make(chan error, 1)
	go func() { serveErrors <- server.Serve(listener) }()
	for {
		select {
		case <-reload:
			if err := plans.reload(); err != nil {
				log.Printf("tiers unchanged: %v", err)
			} else {
				log.Print("tiers reloaded")
			}
		case <-ctx.Done():
			stop() // a second signal ends the process at once
			return server.Shutdown(context.Background())
		case err := <-serveErrors:
			return err
		}
	}
}

func handleHello(w http.ResponseWriter, r *http.Request) {
	result, _ := httplimit.FromContext(r.Context())
	fmt.Fprintf(w, "hello from the %s tier\n", result.Tier)
}
