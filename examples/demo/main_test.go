package main

import (
	"io"
	"os"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDemoShowsTheBurstAndTheClients(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
	os.Stdout = w
	synctest.Test(t, func(*testing.T) {
		showBurst()
		showClients()
	})
	require.NoError(t, w.Close())
	output, err := io.ReadAll(r)
	require.NoError(t, err)
	for _, line := range []string{
		"55 requests: 50 passed, 5 blocked", "10.0 tokens",
		"100 requests: 10 passed, 90 blocked", "10 requests: 10 passed, 0 blocked", "3 requests: 3 passed, 0 blocked",
	} {
		assert.Contains(t, string(output), line)
	}
}
