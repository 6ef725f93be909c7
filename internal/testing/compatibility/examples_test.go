package compatibility

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// An edit replaces text in a file of the release.
type edit struct{ path, oldText, newText string }

// upgradeSteps are the only differences allowed from the release's behavior.
// Each one needs an upgrade step in CHANGELOG.md.
var upgradeSteps = []edit{
	// Error texts name the parameter and its value.
	{
		"example_test.go",
		`cannot read limit "10/fortnight": "fortnight" is not a unit of time (a good one is`,
		`cannot parse limit "10/fortnight": period "fortnight" has the unknown unit "fortnight" (a valid limit is`,
	},
}

// userFilePatterns match the release's files that use only its public API, and their test fixture.
var userFilePatterns = []string{
	"*example_test.go", "*/example_test.go", "examples/demo/*", "examples/hello/*", "examples/server/*", "internal/redistest/*",
}

// createUserModule adds the release's Examples and example programs to its recipes
// module, and makes that module depend on the working tree. It returns the module's root.
func createUserModule(t *testing.T, releaseRoot, currentRoot string, edits []edit) string {
	for _, e := range edits {
		path := filepath.Join(releaseRoot, e.path)
		text := readFile(t, path)
		require.Contains(t, text, e.oldText, e.path)
		writeFile(t, path, strings.ReplaceAll(text, e.oldText, e.newText))
	}
	userRoot := filepath.Join(releaseRoot, "examples/recipes")
	for _, pattern := range userFilePatterns {
		for _, path := range findFiles(t, releaseRoot, pattern) {
			writeFile(t, filepath.Join(userRoot, "release", strings.TrimPrefix(path, releaseRoot)), readFile(t, path))
		}
	}
	sumPath := filepath.Join(userRoot, "go.sum")
	writeFile(t, sumPath, readFile(t, sumPath)+readFile(t, filepath.Join(currentRoot, "go.sum")))
	runCommand(t, userRoot, "go", "mod", "edit", "-replace", modulePath+"="+currentRoot)
	return userRoot
}

func findFiles(t *testing.T, root, pattern string) []string {
	paths, err := filepath.Glob(filepath.Join(root, pattern))
	require.NoError(t, err)
	require.NotEmpty(t, paths, pattern)
	return paths
}

func TestReleaseExamplesBehaveTheSame(t *testing.T) {
	releaseRoot, currentRoot := prepareTrees(t)
	t.Setenv("REDIS_ADDR", redistest.Start(t).Addr)
	helloAddr := findFreeAddr(t)
	userRoot := createUserModule(t, releaseRoot, currentRoot, append([]edit{
		// These edits only make the files run here.
		{"examples/server/server_test.go", "/internal/redistest", "/examples/recipes/release/internal/redistest"},
		{"examples/hello/main.go", "127.0.0.1:8080", helloAddr},
		{"redisbucket/example_test.go", "decision.Remaining)\n", "decision.Remaining)\n\t// Output: true 99\n"},
	}, upgradeSteps...))

	t.Run("Examples and example programs", func(t *testing.T) {
		output := runCommand(t, userRoot, "go", "test", "-mod=mod", "-count=1", "-v", "./...")
		for _, name := range []string{"ExampleParseLimit", "ExampleMiddleware", "TestShippedTiers"} {
			assert.Contains(t, output, "--- PASS: "+name)
		}
		assert.NotContains(t, output, "--- SKIP")
	})
	t.Run("hello", func(t *testing.T) {
		server := exec.CommandContext(t.Context(), buildProgram(t, userRoot, "-mod=mod", "./release/examples/hello"))
		require.NoError(t, server.Start())
		t.Cleanup(func() { _ = server.Wait() }) // the context kills it
		redistest.WaitUntil(t, "hello responds", func() bool {
			response, err := http.Get("http://" + helloAddr)
			if err != nil {
				return false
			}
			defer response.Body.Close()
			body, err := io.ReadAll(response.Body)
			require.NoError(t, err)
			assert.Equal(t, "hello\n", string(body))
			assert.Equal(t, "19", response.Header.Get("X-RateLimit-Remaining"))
			return true
		})
	})
}

func findFreeAddr(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// TestReleaseExamplesBehaveTheSame covers a doc snippet only if one of its files contains it.
func TestReleaseDocSnippetsAreInTheTestedFiles(t *testing.T) {
	releaseRoot, _ := prepareTrees(t)
	normalizeSpace := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	var sources strings.Builder
	for _, pattern := range append([]string{"examples/recipes/*.go"}, userFilePatterns...) {
		for _, path := range findFiles(t, releaseRoot, pattern) {
			sources.WriteString(normalizeSpace(readFile(t, path)))
		}
	}
	snippetPattern, snippetCount := regexp.MustCompile("(?s)```go\\s(.*?)```"), 0
	for _, path := range append(findFiles(t, releaseRoot, "*.md"), findFiles(t, releaseRoot, "docs/*.md")...) {
		for _, match := range snippetPattern.FindAllStringSubmatch(readFile(t, path), -1) {
			isTested := strings.Contains(sources.String(), normalizeSpace(match[1]))
			assert.True(t, isTested, "%s:\n%s", path, match[1])
			snippetCount++
		}
	}
	assert.Positive(t, snippetCount)
}

func TestBucketreplayPrintsTheSameReport(t *testing.T) {
	releaseRoot, currentRoot := prepareTrees(t)
	releaseProgram, currentProgram := buildProgram(t, releaseRoot, "./cmd/bucketreplay"), buildProgram(t, currentRoot, "./cmd/bucketreplay")

	var combined, caddy strings.Builder
	for i := range 3000 {
		requestTime := time.Unix(1773057600, 0).Add(time.Duration(i) * 37 * time.Millisecond)
		client := []string{"203.0.113.%d", "2001:db8::%d", "host-%d.example.net"}[i%3]
		client = fmt.Sprintf(client, i*i%23)
		fmt.Fprintf(&combined, "%s - - [%s] \"GET / HTTP/1.1\" 200 5 \"-\" \"curl\"\n", client, requestTime.Format("02/Jan/2006:15:04:05 -0700"))
		fmt.Fprintf(&caddy, `{"ts":%d,"request":{"client_ip":%q,"headers":{"X-Api-Key":["key-%d"]}}}`+"\n", requestTime.UnixMilli(), client, i%7)
	}
	directory := t.TempDir()
	writeFile(t, filepath.Join(directory, "combined.log"), combined.String())
	writeFile(t, filepath.Join(directory, "caddy.log"), caddy.String())
	for _, args := range [][]string{
		{"combined.log", "caddy.log"},
		{"-limit", "5/s burst 20", "-limit", "10 per minute", "-ipv6-bits", "128", "combined.log"},
		{"-json", "-limit", "1/s", "-client-field", "request.headers.X-Api-Key", "-time-field", "ts", "caddy.log"},
	} {
		assert.Equal(t, runCommand(t, directory, releaseProgram, args...), runCommand(t, directory, currentProgram, args...), args)
	}
}
