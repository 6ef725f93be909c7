// Package redistest starts real Redis or Valkey servers on loopback for tests, and
// injects faults. Every process that it starts is killed when the test ends.
package redistest

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
)

const (
	serverVariable = "TOKENBUCKET_REDIS_SERVER"
	host           = "127.0.0.1"

	// Timeout bounds the wait for an expected event. It is long enough for a loaded machine.
	Timeout = 30 * time.Second
)

// A Server is one server process.
type Server struct {
	Addr string

	tb      testing.TB
	dir     string
	args    []string
	process *os.Process
	exited  chan struct{}
}

// Start starts a server, with any further lines of configuration. It saves nothing
// unless they say so. If no server is installed the test is skipped, or fails if
// the variable CI is set.
func Start(tb testing.TB, config ...string) *Server {
	tb.Helper()
	return startServer(tb, nil, func() []string { return config })
}

// startServer calls config for each attempt, since a port can be lost to another process.
func startServer(tb testing.TB, flags []string, config func() []string) *Server {
	tb.Helper()
	program := findProgram(tb)
	s := &Server{tb: tb, dir: tb.TempDir()}
	tb.Cleanup(s.Kill)
	file := filepath.Join(s.dir, "server.conf")
	s.args = append([]string{program, file}, flags...)
	var err error
	for range 5 {
		port := allocatePort()
		s.Addr = net.JoinHostPort(host, port)
		lines := append([]string{"bind " + host, "port " + port, `save ""`}, config()...)
		require.NoError(tb, os.WriteFile(file, []byte(strings.Join(lines, "\n")+"\n"), 0o600))
		if err = s.startProcess(); err == nil {
			break
		}
	}
	require.NoError(tb, err)
	return s
}

func findProgram(tb testing.TB) string {
	tb.Helper()
	if name := os.Getenv(serverVariable); name != "" {
		path, err := exec.LookPath(name)
		require.NoError(tb, err, serverVariable)
		return path
	}
	redisPath, _ := exec.LookPath("redis-server")
	valkeyPath, _ := exec.LookPath("valkey-server")
	path := cmp.Or(redisPath, valkeyPath)
	if path == "" {
		const message = "install redis-server or valkey-server, or set " + serverVariable + " to the path of one"
		if os.Getenv("CI") != "" {
			tb.Fatal(message)
		}
		tb.Skip(message)
	}
	return path
}

// Ports lie below those that the system hands out, so that a killed server finds
// its own free when it restarts. A cluster node also listens on its port + 10000.
const firstPort, portCount = 10000, 10000

var (
	portOrigin = rand.Uint32N(portCount)
	portsUsed  atomic.Uint32
)

func allocatePort() string {
	return strconv.Itoa(int(firstPort + (portOrigin+portsUsed.Add(1))%portCount))
}

// startProcess reads the log to learn that the server is up. A dial could reach
// another process that has the port.
func (s *Server) startProcess() error {
	log, err := os.Create(filepath.Join(s.dir, "server.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(s.args[0], s.args[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = s.dir, log, log, getProcessAttributes()
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	s.process, s.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait() // the exit status is always "killed"
		close(exited)
	}()
	for timeout := time.After(Timeout); ; {
		text, err := os.ReadFile(log.Name())
		if err != nil || bytes.Contains(text, []byte("Ready to accept")) || bytes.Contains(text, []byte("+monitor")) {
			return err
		}
		select {
		case <-time.After(5 * time.Millisecond):
			continue
		case <-exited:
		case <-timeout:
			s.Kill()
		}
		text, _ = os.ReadFile(log.Name())
		return fmt.Errorf("%s did not start:\n%s", s.args[0], text)
	}
}

// Client returns a new client of s, on go-redis's default options.
func (s *Server) Client() *redis.Client { return s.NewClient(new(redis.Options)) }

// NewClient returns a new client of s. It sets options.Addr, unless that is set.
func (s *Server) NewClient(options *redis.Options) *redis.Client {
	options.Addr = cmp.Or(options.Addr, s.Addr)
	return closeOnCleanup(s.tb, redis.NewClient(options))
}

func closeOnCleanup[C redis.UniversalClient](tb testing.TB, client C) C {
	tb.Cleanup(func() { _ = client.Close() })
	return client
}

// Kill sends SIGKILL, so the server saves nothing and closes no connection cleanly.
func (s *Server) Kill() {
	if s.process != nil {
		_ = s.process.Kill() // it may have ended already
		<-s.exited
	}
}

// Restart kills the server if it runs, and starts it on the same address and files.
func (s *Server) Restart() {
	s.tb.Helper()
	s.Kill()
	require.NoError(s.tb, s.startProcess())
}

// WaitUntil waits until condition reports true, and fails the test after [Timeout].
func WaitUntil(tb testing.TB, description string, condition func() bool) {
	tb.Helper()
	for startedAt := time.Now(); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Since(startedAt) > Timeout {
			tb.Fatalf("timed out waiting until %s", description)
		}
	}
}

// SkipIfShort skips a test of faults or of several servers under -short.
func SkipIfShort(tb testing.TB) {
	tb.Helper()
	if testing.Short() {
		tb.Skip("slow: run without -short")
	}
}
