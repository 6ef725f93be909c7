package compatibility

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const modulePath = "github.com/tokenbucket-go/tokenbucket"

var releaseCommit = flag.String("release", "", "the git `commit` to test compatibility with")

// prepareTrees returns the root of a temporary copy of the release, and of the working tree.
func prepareTrees(t *testing.T) (releaseRoot, currentRoot string) {
	if *releaseCommit == "" {
		t.Skip("-release is not set: run make compatibility")
	}
	currentRoot, err := filepath.Abs("../../..")
	require.NoError(t, err)
	releaseRoot, archivePath := t.TempDir(), filepath.Join(t.TempDir(), "release.tar")
	runCommand(t, currentRoot, "git", "archive", "--output", archivePath, *releaseCommit)
	runCommand(t, releaseRoot, "tar", "-xf", archivePath)
	return releaseRoot, currentRoot
}

// runCommand requires the command to succeed in directory, and returns its standard output.
func runCommand(t *testing.T, directory, name string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir, cmd.Stderr = directory, &stderr
	stdout, err := cmd.Output()
	require.NoError(t, err, "%s\n%s%s", cmd, stdout, &stderr)
	return string(stdout)
}

// buildProgram builds the package or files in args, in the module at root, and returns the executable's path.
func buildProgram(t *testing.T, root string, args ...string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "program")
	runCommand(t, root, "go", append([]string{"build", "-o", path}, args...)...)
	return path
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}
