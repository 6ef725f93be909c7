package repotest

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var repository = os.DirFS("../../..")

// readFiles returns the text of each file whose name has the suffix.
func readFiles(t *testing.T, suffix string) map[string]string {
	texts := map[string]string{}
	require.NoError(t, fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if err == nil && strings.HasSuffix(name, suffix) {
			var text []byte
			text, err = fs.ReadFile(repository, name)
			texts[name] = string(text)
		}
		return err
	}))
	require.NotEmpty(t, texts)
	return texts
}

func collapseWhitespace(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestCodeInTheDocsIsQuotedFromCompiledFiles(t *testing.T) {
	var sources []string
	for _, text := range readFiles(t, ".go") {
		sources = append(sources, collapseWhitespace(text))
	}
	goBlock := regexp.MustCompile("(?s)```go\\s(.*?)```")
	for name, text := range readFiles(t, ".md") {
		for _, block := range goBlock.FindAllStringSubmatch(text, -1) {
			isQuoted := slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, collapseWhitespace(block[1])) })
			assert.True(t, isQuoted, "%s has code that no Go file has:\n%s", name, block[1])
		}
	}
}

func TestDocsNameOnlyFilesAndTestsThatExist(t *testing.T) {
	var source strings.Builder
	for _, text := range readFiles(t, ".go") {
		source.WriteString(text)
	}
	link, testName := regexp.MustCompile(`\]\(([^):#]+)[^):]*\)`), regexp.MustCompile("`((?:Test|Fuzz|Benchmark)[A-Z]\\w+)`")
	code := regexp.MustCompile("(?s)```.*?```|`[^`]*`") // a call such as New[string](limit) is not a link
	for name, text := range readFiles(t, ".md") {
		for _, target := range link.FindAllStringSubmatch(code.ReplaceAllString(text, ""), -1) {
			_, err := fs.Stat(repository, path.Join(path.Dir(name), target[1]))
			require.NoError(t, err, name)
		}
		for _, test := range testName.FindAllStringSubmatch(text, -1) {
			exists := strings.Contains(source.String(), "func "+test[1]+"(")
			assert.True(t, exists, "%s names the undefined function %s", name, test[1])
		}
	}
}
