package repotest

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyRedisbucketImportsThirdPartyModules(t *testing.T) {
	list := exec.Command("go", "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}",
		".", "./atomicbucket", "./mutexbucket", "./sharded", "./httplimit", "./iolimit", "./cmd/...")
	list.Dir = "../../.."
	output, err := list.Output()
	require.NoError(t, err)
	modules := strings.Fields(string(output))
	require.NotEmpty(t, modules)
	assert.Subset(t, []string{"github.com/tokenbucket-go/tokenbucket", "golang.org/x/sync"}, modules)
}
