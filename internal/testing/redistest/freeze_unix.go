//go:build unix

package redistest

import (
	"context"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
)

// Freeze stops the process until resume is called. Its connections stay open and silent.
func (s *Server) Freeze() (resume func()) {
	s.tb.Helper()
	client := closeOnCleanup(s.tb, redis.NewClient(&redis.Options{Addr: s.Addr, ReadTimeout: 20 * time.Millisecond, MaxRetries: -1}))
	require.NoError(s.tb, s.process.Signal(syscall.SIGSTOP))
	WaitUntil(s.tb, "the server is silent", func() bool { return client.Ping(context.Background()).Err() != nil })
	return func() { require.NoError(s.tb, s.process.Signal(syscall.SIGCONT)) }
}
