// Fleet is one worker of a fleet that shares an upstream API's rate limit through Redis.
// Start any number of them, on any machines:
//
//	go run ./examples/fleet -url http://localhost:8080/search -cost 1 &
//	go run ./examples/fleet -url http://localhost:8080/export -cost 5 &
//
// Workers get their tokens in arrival order, so cheap requests cannot starve costly ones.
// When one of them gets a 429, all of them pause for its Retry-After.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/redisbucket"
)

const (
	requestTimeout = 30 * time.Second
	minPause       = time.Second // also for a 429 that has no Retry-After in seconds
	maxPause       = time.Hour
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := runWorker(ctx, os.Args[1:])
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func runWorker(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("fleet", flag.ExitOnError)
	redisAddr := flags.String("redis", "localhost:6379", "address of the Redis server")
	rawURL := flags.String("url", "", "URL to request; workers with the same host share the limit")
	cost := flags.Int("cost", 1, "tokens for each request")
	jobCount := flags.Int("jobs", 10, "number of successful requests to make")
	var limit tokenbucket.Limit
	flags.TextVar(&limit, "limit", tokenbucket.PerSecond(10, 10), "limit of the whole fleet")
	if err := flags.Parse(args); err != nil {
		return err
	}
	upstream, err := url.Parse(*rawURL)
	if err != nil || upstream.Host == "" {
		return fmt.Errorf("-url %q is not an absolute URL", *rawURL)
	}

	client := redis.NewClient(&redis.Options{Addr: *redisAddr})
	defer client.Close()
	store, err := redisbucket.New(client, "fleet", limit)
	if err != nil {
		return err
	}
	w := worker{store: store, url: upstream, cost: *cost}
	for job := range *jobCount {
		if err := w.runJob(ctx); err != nil {
			return fmt.Errorf("job %d: %w", job, err)
		}
		fmt.Println("finished job", job)
	}
	return nil
}

type worker struct {
	store tokenbucket.Store
	url   *url.URL
	cost  int
}

// runJob repeats one request until the upstream accepts it.
func (w worker) runJob(ctx context.Context) error {
	for {
		if err := tokenbucket.Wait(ctx, w.store, w.url.Host, w.cost); err != nil {
			return err
		}
		retryAfter, err := w.sendRequest(ctx)
		if err != nil || retryAfter == 0 {
			return err
		}
		if err := tokenbucket.Pause(ctx, w.store, w.url.Host, retryAfter); err != nil {
			return err
		}
		fmt.Println("paused the fleet for", retryAfter)
	}
}

// sendRequest returns a positive retryAfter if the response is a 429.
func (w worker) sendRequest(ctx context.Context) (retryAfter time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, w.url.String(), nil)
	if err != nil {
		return 0, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	switch {
	case response.StatusCode == http.StatusTooManyRequests:
		seconds, _ := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 32) // 0 if malformed
		return min(max(time.Duration(seconds)*time.Second, minPause), maxPause), nil
	case response.StatusCode >= http.StatusBadRequest:
		return 0, fmt.Errorf("the upstream responded with status %d", response.StatusCode)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return 0, err
}
