package verify

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var mutate = flag.Bool("mutate", false, "run the tests on each mutant; otherwise only check that each still applies")

// getSuites returns the arguments of the test runs that may kill a mutant in directory, fastest first.
func getSuites(directory string) [][]string {
	return [][]string{
		{"-C", "..", "./" + directory},
		{"-C", "..", "./atomicbucket", "./sharded"},
		{"-tags", "tokenbucket_hooks", "-skip", "Mutants|Soak", ".", "-rapid.seed", "1", "-rapid.nofailfile"},
	}
}

func TestMutants(t *testing.T) {
	for _, m := range mutants {
		t.Run(m.name, func(t *testing.T) {
			file, err := filepath.Abs(filepath.Join("..", m.file))
			require.NoError(t, err)
			source, err := os.ReadFile(file)
			require.NoError(t, err)
			require.Equal(t, 1, strings.Count(string(source), m.original), "the code has changed: update the mutant")
			if *mutate {
				requireKilled(t, filepath.Dir(m.file), writeOverlay(t, file, strings.Replace(string(source), m.original, m.mutated, 1)))
			}
		})
	}
}

// writeOverlay returns GOFLAGS that make the go command read source in place of file.
func writeOverlay(t *testing.T, file, source string) string {
	replacement, index := filepath.Join(t.TempDir(), "mutant.go"), filepath.Join(t.TempDir(), "overlay.json")
	encoded, err := json.Marshal(map[string]map[string]string{"Replace": {file: replacement}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(replacement, []byte(source), 0o600))
	require.NoError(t, os.WriteFile(index, encoded, 0o600))
	return "GOFLAGS=-vet=off -failfast -timeout=90s -overlay=" + index
}

var failure = regexp.MustCompile(`(?m)^(?:--- FAIL: .*\n(?: +--- FAIL: .*)?|panic: .*)`)

func requireKilled(t *testing.T, directory, goFlags string) {
	for _, suite := range getSuites(directory) {
		tests := exec.Command("go", append([]string{"test"}, suite...)...)
		tests.Env = append(os.Environ(), goFlags)
		if output, err := tests.CombinedOutput(); err != nil {
			require.Regexp(t, failure, string(output), "no test ran")
			t.Logf("killed by %s", strings.Fields(string(failure.Find(output))))
			return
		}
	}
	require.Fail(t, "the mutant survived")
}
