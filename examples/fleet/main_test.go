package main

import (
	"bufio"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// workerVariable makes the test binary run as a worker.
const workerVariable = "FLEET_TEST_WORKER"

func TestMain(m *testing.M) {
	if os.Getenv(workerVariable) != "" {
		main()
		return
	}
	m.Run()
}

// Every assertion is a lower bound on time, which a loaded machine cannot break.
func TestWorkerProcessesShareOneLimitAndOnePause(t *testing.T) {
	redistest.SkipIfShort(t)
	const (
		rate, burst, jobCount = 100, 5, 10
		rejectedIndex, pause  = 10, time.Second
	)
	costs := []int{1, 1, 2, 5}
	type request struct {
		time time.Time
		cost int
	}
	var (
		mu       sync.Mutex
		requests []request
		pausedAt time.Time
	)
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		cost, err := strconv.Atoi(r.FormValue("cost"))
		assert.NoError(t, err)
		mu.Lock()
		defer mu.Unlock()
		if len(requests) == rejectedIndex {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
		}
		requests = append(requests, request{time.Now(), cost})
	}))
	defer upstream.Close()

	server, start := redistest.Start(t), time.Now()
	var workers sync.WaitGroup
	for _, cost := range costs {
		command := exec.CommandContext(t.Context(), os.Args[0], "-redis", server.Addr, "-limit", "100/s burst 5",
			"-url", upstream.URL+"?cost="+strconv.Itoa(cost), "-cost", strconv.Itoa(cost), "-jobs", strconv.Itoa(jobCount))
		command.Env, command.Stderr = append(os.Environ(), workerVariable+"=1"), os.Stderr
		stdout, err := command.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, command.Start())
		workers.Go(func() {
			for lines := bufio.NewScanner(stdout); lines.Scan(); {
				if strings.HasPrefix(lines.Text(), "paused") {
					pausedAt = time.Now()
				}
			}
			assert.NoError(t, command.Wait())
		})
	}
	workers.Wait()

	mu.Lock()
	defer mu.Unlock()
	require.Len(t, requests, len(costs)*jobCount+1)
	require.NotZero(t, pausedAt)
	totalCost, countDuringPause := 0, 0
	for _, r := range requests {
		totalCost += r.cost
		assert.LessOrEqual(t, float64(totalCost), burst+rate*r.time.Sub(start).Seconds())
		if r.time.After(pausedAt) && r.time.Before(requests[rejectedIndex].time.Add(pause)) {
			countDuringPause++
		}
	}
	assert.Less(t, countDuringPause, len(costs), "at most one request of each other worker was already in flight")
}

func TestWorkerRejectsARelativeURL(t *testing.T) {
	require.EqualError(t, runWorker(t.Context(), []string{"-url", "search"}), `-url "search" is not an absolute URL`)
}
