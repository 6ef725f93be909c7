//go:build unix

package redisbucket

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

const childAddressVariable = "REDISBUCKET_TEST_CHILD_ADDRESS"

// runStoppedProcess takes from a drained bucket, and is stopped while that call is in flight.
func runStoppedProcess(t *testing.T, address string) {
	client := redis.NewClient(&redis.Options{Addr: address})
	s := newStore(t, client, "api", newQuota(1), WithTimeout(time.Second))
	fallback := newFallback(s, func(cause error) { t.Errorf("outage: %v", cause) })
	takeWithRetry(t, s, "k", 1)
	stopOnce := sync.OnceFunc(func() {
		resumed := make(chan os.Signal, 1)
		signal.Notify(resumed, syscall.SIGCONT)
		fmt.Println("in flight")
		<-resumed
	})
	client.AddHook(commandHook(func(redis.Cmder) { stopOnce() }))
	mustTake(t, fallback, "k", 1)
	for range 10 {
		assert.False(t, mustTake(t, fallback, "k", 1).Allowed)
		time.Sleep(50 * time.Millisecond)
	}
}

func TestStoppedProcessDeclaresNoOutage(t *testing.T) {
	if address := os.Getenv(childAddressVariable); address != "" {
		runStoppedProcess(t, address)
		return
	}
	t.Parallel()
	redistest.SkipIfShort(t)
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childAddressVariable+"="+redistest.Start(t).Addr)
	stdout, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	var output []string
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		if output = append(output, lines.Text()); lines.Text() == "in flight" {
			require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
			time.Sleep(1500 * time.Millisecond)
			require.NoError(t, child.Process.Signal(syscall.SIGCONT))
		}
	}
	require.NoError(t, child.Wait(), output)
	assert.Contains(t, output, "in flight")
}
