package redisbucket

import (
	"context"
	"crypto/tls"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

// TestCluster shares one cluster between its steps, since one takes seconds to form.
func TestCluster(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	cluster := redistest.StartCluster(t, 3, clusterACL)
	client := cluster.NewClient(&redis.ClusterOptions{Username: "limiter", Password: "secret"})
	var network redistest.Network
	// A Dialer replaces the TLS handshake, so TLSConfig only turns the markers on.
	markerClient := cluster.NewClient(&redis.ClusterOptions{Dialer: network.Dial, TLSConfig: new(tls.Config)})
	getOwner := func(s *Store, key string) string {
		return tokenbucket.Must(client.MasterForKey(t.Context(), s.keys.getRedisKey(key))).Options().Addr
	}

	t.Run("BracesChooseNoSlot", func(t *testing.T) {
		s := newStore(t, client, "{api}", newQuota(1))
		for i := range 300 {
			mustTake(t, s, "{tag}"+strconv.Itoa(i), 1)
		}
		for _, node := range cluster.Nodes {
			assert.InDelta(t, 100, node.Client().DBSize(t.Context()).Val(), 30)
		}
	})

	t.Run("DocumentedACLIsSufficient", func(t *testing.T) { checkEveryCommand(t, client) })

	t.Run("CombinedLimitsAreAllOrNothing", func(t *testing.T) {
		checkAllOrNothing(t, client)
		checkAllOrNothing(t, tokenbucket.Must(cluster.Client().AutoPipeline()))
	})

	t.Run("CombinedLimitsCostTwoRoundTrips", func(t *testing.T) {
		claims := newClaims(t, markerClient, []int{9, 9, 9, 9, 1, 9, 9, 9, 9, 9})
		for _, expectedRuns := range []int{2 * len(claims), len(claims)} {
			countRuns := func() (total int) {
				for _, node := range cluster.Nodes {
					total += countCommands(t, node.Client(), "time")
				}
				return total
			}
			before := countRuns()
			mustTakeAll(t, claims...)
			assert.Equal(t, expectedRuns, countRuns()-before, "a check of each claim, and a take if all pass")
		}
	})

	t.Run("CallsOnOneKeyShareAScriptRun", func(t *testing.T) {
		s := newStore(t, client, "hot", newQuota(2))
		trip := roundTrip{transport: s.transport, ctx: t.Context()}
		requests := []*request{newTakeRequest(t.Context(), s, "a"), newTakeRequest(t.Context(), s, "b"), newTakeRequest(t.Context(), s, "a")}
		assert.Len(t, trip.newScriptCommands(requests, false), 2)
		for i, op := range takeInOneBatch(t, s, "a", "b", "a", "a") {
			assert.Equal(t, i == 3, op.isDenied)
		}
	})

	t.Run("ClosedIdleConnectionsFailNoCall", func(t *testing.T) { checkClosedIdleConnections(t, markerClient, cluster.Nodes...) })

	t.Run("LimitHoldsThroughScriptFlush", func(t *testing.T) {
		s := newStore(t, client, "flush", newQuota(2))
		assert.Equal(t, 200, takeFromEachKey(t, s, 200))
		require.NoError(t, cluster.Nodes[1].Client().ScriptFlush(t.Context()).Err())
		assert.Equal(t, 200, takeFromEachKey(t, s, 200))
		assert.Zero(t, takeFromEachKey(t, newStore(t, cluster.Client(), "flush", newQuota(2)), 200))
	})

	t.Run("FrozenNodeDelaysOnlyItsOwnKeys", func(t *testing.T) {
		s := newStore(t, client, "frozen", newQuota(1), WithTimeout(time.Hour))
		mustTake(t, s, "learns the slots", 0)
		frozen := cluster.Nodes[0]
		defer frozen.Freeze()()
		for i := range 60 {
			if key := strconv.Itoa(i); getOwner(s, key) != frozen.Addr {
				assert.True(t, mustTake(t, s, key, 1).Allowed)
			} else {
				ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
				_, err := s.Take(ctx, key, 1)
				cancel()
				require.ErrorIs(t, err, context.DeadlineExceeded)
			}
		}
	})

	t.Run("ReshardingFailsNoCall", func(t *testing.T) {
		tr, markerTraffic := startTraffic(t, client), startTraffic(t, markerClient)
		for i := range 4 {
			moving := []*traffic{tr, markerTraffic}[i%2]
			key, owner := moving.store.keys.getRedisKey(strconv.Itoa(i)), getOwner(moving.store, strconv.Itoa(i))
			for n, node := range cluster.Nodes {
				if node.Addr == owner {
					moveSlot(t, key, node, cluster.Nodes[(n+1)%3], moving.waitForProgress)
				}
			}
		}
		tr.stopAndVerify()
		markerTraffic.stopAndVerify()
		assert.Zero(t, tr.countFailures()+markerTraffic.countFailures())
	})
}

// moveSlot migrates key's slot, and calls afterStage after each stage.
func moveSlot(t *testing.T, key string, source, target *redistest.Server, afterStage func()) {
	ctx, from, to := t.Context(), source.Client(), target.Client()
	slot := from.ClusterKeySlot(ctx, key).Val()
	require.NoError(t, to.Do(ctx, "cluster", "setslot", slot, "importing", source.GetNodeID()).Err())
	require.NoError(t, from.Do(ctx, "cluster", "setslot", slot, "migrating", target.GetNodeID()).Err())
	afterStage()
	require.NoError(t, to.ScriptFlush(ctx).Err())
	host, port, _ := net.SplitHostPort(target.Addr)
	for _, key := range from.ClusterGetKeysInSlot(ctx, int(slot), 1000).Val() {
		require.NoError(t, from.Migrate(ctx, host, port, key, 0, redistest.Timeout).Err())
	}
	afterStage()
	// The source still answers ASK until it hears of this, which the target serves either way.
	require.NoError(t, to.Do(ctx, "cluster", "setslot", slot, "node", target.GetNodeID()).Err())
	require.NoError(t, from.Do(ctx, "cluster", "setslot", slot, "node", target.GetNodeID()).Err())
	afterStage()
}

func TestClusterFailover(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	cluster := redistest.StartCluster(t, 3)
	primary := cluster.Nodes[0]
	replica := cluster.AddReplica(primary)
	for _, node := range cluster.Nodes {
		require.NoError(t, node.Client().ConfigSet(t.Context(), "cluster-node-timeout", "1000").Err())
	}
	checkFailover(t, cluster.Client(), primary, replica)
}

func TestPlainClientOfAClusterNode(t *testing.T) {
	t.Parallel()
	redistest.SkipIfShort(t)
	node := redistest.StartCluster(t, 1).Nodes[0]
	checkAllOrNothing(t, node.Client())
	s := newStore(t, node.Client(), "api", newQuota(1))
	for _, c := range takeInOneBatch(t, s, "a", "b", "c") {
		assert.Equal(t, result{spent: 1}, c.result)
	}
}

func TestRingKeepsEachKeyOnItsShard(t *testing.T) {
	t.Parallel()
	a, b := redistest.Start(t), redistest.Start(t)
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Addr, "b": b.Addr}})
	defer ring.Close()
	s := newStore(t, ring, "api", newQuota(1))
	assert.Equal(t, 200, takeFromEachKey(t, s, 200))
	assert.Zero(t, takeFromEachKey(t, s, 200))
	assert.InDelta(t, 100, a.Client().DBSize(t.Context()).Val(), 30)
}
