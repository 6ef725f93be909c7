//go:build unix

package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// The tests start their own binary again, as the server.
const serverModeVariable = "EXAMPLE_SERVER_PROCESS"

func TestMain(m *testing.M) {
	if os.Getenv(serverModeVariable) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// slowPlans refills too slowly for a test to see it.
const slowPlans = `{
	"tiers": {"free": "1/day burst 3", "pro": "10/day burst 7", "enterprise": "100/day burst 12"},
	"keys": {"f": "free", "p": "pro", "e": "enterprise"}
}`

func writePlans(t *testing.T, path, content string) string {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

type process struct {
	t   *testing.T
	cmd *exec.Cmd
	log chan string
	url string
}

func startServer(t *testing.T, args ...string) *process {
	t.Helper()
	p := &process{t: t, log: make(chan string, 1000)}
	p.cmd = exec.CommandContext(t.Context(), os.Args[0], append([]string{"-listen", "127.0.0.1:0"}, args...)...)
	p.cmd.Env = append(os.Environ(), serverModeVariable+"=1", "GORACE=atexit_sleep_ms=0")
	stderr, err := p.cmd.StderrPipe()
	require.NoError(t, err)
	if err := p.cmd.Start(); errors.Is(err, syscall.ENOEXEC) {
		t.Skip("an emulated test binary cannot start itself")
	} else {
		require.NoError(t, err)
	}
	t.Cleanup(func() { _ = p.cmd.Wait() })
	go func() {
		defer close(p.log)
		for lines := bufio.NewScanner(stderr); lines.Scan(); {
			p.log <- lines.Text()
		}
	}()
	p.url = strings.Fields(p.waitForLog("listening on "))[0]
	return p
}

// waitForLog returns what follows text in the next line that has it.
func (p *process) waitForLog(text string) string {
	p.t.Helper()
	var seen []string
	for {
		select {
		case line, open := <-p.log:
			require.True(p.t, open, "the server ended without logging %q: %q", text, seen)
			if _, rest, found := strings.Cut(line, text); found {
				return rest
			}
			seen = append(seen, line)
		case <-time.After(redistest.Timeout):
			require.FailNow(p.t, "timeout", "it did not log %q: %q", text, seen)
		}
	}
}

func (p *process) signal(s syscall.Signal) {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(s))
}

func (p *process) stop() {
	p.t.Helper()
	p.signal(syscall.SIGTERM)
	require.NoError(p.t, p.cmd.Wait())
}

// get returns the status, the remaining tokens and the Burst, as in "200 2/3", and the body.
func (p *process) get(apiKey string) (outcome, body string) {
	p.t.Helper()
	request, err := http.NewRequest(http.MethodGet, p.url, nil)
	require.NoError(p.t, err)
	request.Header.Set("X-API-Key", apiKey)
	response, err := http.DefaultClient.Do(request)
	require.NoError(p.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(p.t, err)
	header := response.Header
	return fmt.Sprintf("%d %s/%s", response.StatusCode, header.Get("X-RateLimit-Remaining"), header.Get("X-RateLimit-Limit")), string(text)
}

func (p *process) assertResponse(apiKey, expected string) {
	p.t.Helper()
	actual, _ := p.get(apiKey)
	assert.Equal(p.t, expected, actual, "with the API key %q", apiKey)
}

func TestShippedTiers(t *testing.T) {
	server := startServer(t, "-tiers", "tiers.json")
	server.assertResponse("", "200 19/20")
	server.assertResponse("demo-free", "200 9/10")
	server.assertResponse("demo-enterprise", "200 999/1000")
	server.assertResponse("demo-suspended", "429 0/0")
	outcome, body := server.get("demo-pro")
	assert.Equal(t, "200 99/100", outcome)
	assert.Equal(t, "hello from the pro tier\n", body)
	server.stop()
}

func TestUnknownKeysShareTheAddressBucket(t *testing.T) {
	server := startServer(t, "-limit", "2/day")
	server.assertResponse("one", "200 1/2")
	server.assertResponse("two", "200 0/2")
	server.assertResponse("", "429 0/2")
}

func TestReloadKeepsBalancesAndRefusesBadFiles(t *testing.T) {
	path := writePlans(t, filepath.Join(t.TempDir(), "tiers.json"), slowPlans)
	server := startServer(t, "-tiers", path)
	server.assertResponse("f", "200 2/3")

	for cause, content := range map[string]string{
		"unexpected EOF":      slowPlans[:40],
		"must have both":      `{"tiers": {"free": "1/s"}, "kyes": {}}`,
		`unknown tier "gold"`: `{"tiers": {"free": "1/s"}, "keys": {"f": "gold"}}`,
		`"fast"`:              `{"tiers": {"free": "fast"}, "keys": {}}`,
		`"pro"`:               `{"tiers": {"free": "1/s", "pro": null}, "keys": {}}`,
		"key is empty":        `{"tiers": {"free": "1/s"}, "keys": {"": "free"}}`,
		"set by -limit":       `{"tiers": {"anonymous": "1/s"}, "keys": {}}`,
	} {
		writePlans(t, path, content)
		server.signal(syscall.SIGHUP)
		assert.Contains(t, server.waitForLog("tiers unchanged"), cause)
	}
	server.assertResponse("f", "200 1/3")

	writePlans(t, path, `{"tiers": {"free": "1/day burst 50", "gold": "9/day"}, "keys": {"f": "free", "p": "gold"}}`)
	server.signal(syscall.SIGHUP)
	server.waitForLog("tiers reloaded")
	server.assertResponse("f", "200 0/50")
	server.assertResponse("p", "200 8/9")
	server.assertResponse("e", "200 19/20")
}

func TestDuplicateNameIsAnError(t *testing.T) {
	for name, content := range map[string]string{
		"free":  `{"tiers": {"free": "1/s", "free": "9/s"}, "keys": {}}`,
		"f":     `{"tiers": {"free": "1/s", "pro": "9/s"}, "keys": {"f": "free", "f": "pro"}}`,
		"Tiers": `{"tiers": {"free": "1/s"}, "Tiers": {"pro": "9/s"}, "keys": {}}`,
	} {
		_, err := parsePlans([]byte(content))
		assert.ErrorContains(t, err, fmt.Sprintf("duplicate object member name %q", name))
	}
}

func TestByteOrderMarkLoadsOrNamesTheEncoding(t *testing.T) {
	file, err := parsePlans([]byte("\ufeff" + slowPlans))
	require.NoError(t, err)
	assert.Equal(t, "pro", file.Keys["p"])

	_, err = parsePlans([]byte("\xff\xfe{\x00}\x00"))
	assert.ErrorContains(t, err, "not valid UTF-8")
}

func TestTwoProcessesShareLimitsThatSurviveRestart(t *testing.T) {
	args := []string{
		"-redis", redistest.Start(t).Addr,
		"-limit", "5/day",
		"-tiers", writePlans(t, filepath.Join(t.TempDir(), "tiers.json"), slowPlans),
	}
	bursts := map[string]int{"": 5, "f": 3, "p": 7, "e": 12}

	servers := [2]*process{startServer(t, args...), startServer(t, args...)}
	for apiKey, burst := range bursts {
		for i := range burst {
			servers[i%2].assertResponse(apiKey, fmt.Sprintf("200 %d/%d", burst-1-i, burst))
		}
	}
	assertDrained := func() {
		for _, server := range servers {
			for apiKey, burst := range bursts {
				server.assertResponse(apiKey, fmt.Sprint("429 0/", burst))
			}
		}
	}
	assertDrained()

	servers[0].stop()
	servers[1].stop()
	servers = [2]*process{startServer(t, args...), startServer(t, args...)}
	assertDrained()
}

func TestLocalLimitHoldsWhileRedisIsUnavailable(t *testing.T) {
	redistest.SkipIfShort(t)
	redis := redistest.Start(t)
	server := startServer(t, "-redis", redis.Addr, "-limit", "2/day")
	server.assertResponse("", "200 1/2")

	redis.Kill()
	server.assertResponse("", "200 1/2")
	server.waitForLog("limited locally")
	server.assertResponse("", "200 0/2")
	server.assertResponse("", "429 0/2")

	redis.Restart()
	redistest.WaitUntil(t, "the return to Redis", func() bool {
		outcome, _ := server.get("")
		return outcome == "200 1/2"
	})
	server.waitForLog("back on Redis")
}
