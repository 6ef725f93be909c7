package redisbucket

import (
	"crypto/tls"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// checkClosedIdleConnections fills client's pools, has the servers close every
// connection, and checks that each later call succeeds and is charged once.
func checkClosedIdleConnections(t *testing.T, client redis.UniversalClient, servers ...*redistest.Server) {
	const keyCount, roundCount = 300, 4
	s := newStore(t, client, newUniqueName(), newQuota(10))
	for round := range roundCount {
		runConcurrently(t, 8, func(int) error {
			_ = client.Do(t.Context(), "blpop", "absent", 0.02) // occupies a connection, and finds nothing
			return nil
		})
		require.Equal(t, keyCount, takeFromEachKey(t, s, keyCount))
		for _, server := range servers {
			require.NoError(t, server.Client().ClientKillByFilter(t.Context(), "type", "normal").Err())
		}
		assert.Equal(t, 9-round, mustTake(t, s, "lone", 1).Remaining)
	}
	for _, op := range takeInOneBatch(t, s, "0", "1", "150", "299") {
		assert.Equal(t, roundCount+1, int(op.spent))
	}
}

func TestClosedIdleTLSConnectionsFailNoCall(t *testing.T) {
	t.Parallel()
	server, address, config := redistest.StartTLS(t)
	for _, protocol := range []int{2, 3} {
		checkClosedIdleConnections(t, server.NewClient(&redis.Options{Addr: address, TLSConfig: config, Protocol: protocol}), server)
	}
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": address}, TLSConfig: config})
	defer ring.Close()
	checkClosedIdleConnections(t, ring, server)
}

func TestRevokedRequestIsNotAppliedLater(t *testing.T) {
	t.Parallel()
	var network redistest.Network
	server := redistest.Start(t)
	// A Dialer replaces the TLS handshake, so TLSConfig only turns the markers on.
	client := server.NewClient(&redis.Options{Dialer: network.Dial, TLSConfig: new(tls.Config)})
	s := newStore(t, client, "api", newQuota(10))
	mustTake(t, s, "k", 1)
	var delayed *command
	var once sync.Once
	client.AddHook(commandHook(func(cmd redis.Cmder) { once.Do(func() { delayed = cmd.(*command) }) }))
	require.NoError(t, server.Client().ClientKillByFilter(t.Context(), "type", "normal").Err())
	require.Equal(t, 8, mustTake(t, s, "k", 1).Remaining)

	require.ErrorContains(t, server.Client().Do(t.Context(), delayed.Args()...).Err(), "revoked")
	assert.Equal(t, 8, mustTake(t, s, "k", 0).Remaining)
}

func TestAutoPipelinersWork(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	for _, client := range []redis.UniversalClient{tokenbucket.Must(server.Client().AutoPipeline()), tokenbucket.Must(server.Client().AsyncAutoPipeline())} {
		s := newStore(t, client, newUniqueName(), newQuota(1))
		assert.Equal(t, 200, takeFromEachKey(t, s, 200))
		assert.Zero(t, takeFromEachKey(t, s, 200))
		checkAllOrNothing(t, client)
	}
}

func TestErrorNamesWhatTheServerLacks(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "user notime on >secret ~* +@all -time", "user noset on >secret ~* +@all -set")
	for user, expected := range map[string]string{"notime": "must allow scripts to call TIME", "noset": "GET, SET or DEL of key"} {
		_, err := newStore(t, server.NewClient(&redis.Options{Username: user, Password: "secret"}), "api", newQuota(1)).Take(t.Context(), "k", 1)
		require.ErrorContains(t, err, expected)
	}

	// Shadowing the library gives the error of a server that lacks it.
	s := newStore(t, server.Client(), "api", newQuota(1))
	s.transport.script = newScript("local cmsgpack = nil " + bucketSource)
	_, err := s.Take(t.Context(), "k", 1)
	require.ErrorContains(t, err, "lacks the cmsgpack library")
}

func TestMalformedReplyIsAnError(t *testing.T) {
	t.Parallel()
	s := newStore(t, redistest.Start(t).Client(), "api", newQuota(1))
	for _, reply := range []string{"''", "'A'", "42", "{}", "struct.pack('<cddd', 'E', 99, 0, 0)", "'" + strings.Repeat("x", 100) + "'"} {
		s.transport.script = newScript("return " + reply)
		d, err := s.Take(t.Context(), "k", 1)
		require.Error(t, err, reply)
		assert.False(t, d.Allowed)
	}
}
