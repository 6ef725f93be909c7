package redistest

import (
	"context"
	"net"
	"strconv"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
)

const slotCount = 16384

// A Cluster is primaries that share the slots evenly, in order.
type Cluster struct {
	Nodes []*Server

	tb     testing.TB
	config []string
}

// StartCluster starts a cluster of size primaries, each with any further lines of configuration.
func StartCluster(tb testing.TB, size int, config ...string) *Cluster {
	tb.Helper()
	c := &Cluster{tb: tb, config: config}
	for i := range size {
		node := c.addNode()
		require.NoError(tb, node.Client().ClusterAddSlotsRange(tb.Context(), i*slotCount/size, (i+1)*slotCount/size-1).Err())
	}
	c.waitForSlots()
	return c
}

func (c *Cluster) waitForSlots() {
	c.tb.Helper()
	c.waitForAllNodes("every node knows every slot", func(ctx context.Context, node *redis.Client) bool {
		info := node.ClusterInfo(ctx).Val()
		return strings.Contains(info, "cluster_state:ok") && strings.Contains(info, "cluster_slots_ok:"+strconv.Itoa(slotCount))
	})
}

// addNode starts a node and sends CLUSTER MEET for it to the others.
func (c *Cluster) addNode() *Server {
	c.tb.Helper()
	node := startServer(c.tb, nil, func() []string {
		return append([]string{
			"cluster-enabled yes", "cluster-announce-ip " + host,
			"cluster-require-full-coverage no", "cluster-replica-validity-factor 0", "repl-diskless-sync-delay 0",
		}, c.config...)
	})
	_, port, _ := net.SplitHostPort(node.Addr)
	require.NoError(c.tb, node.Client().Do(c.tb.Context(), "cluster", "set-config-epoch", len(c.Nodes)+1).Err())
	for _, other := range c.Nodes {
		require.NoError(c.tb, other.Client().Do(c.tb.Context(), "cluster", "meet", host, port).Err())
	}
	c.Nodes = append(c.Nodes, node)
	return node
}

func (c *Cluster) waitForAllNodes(description string, condition func(context.Context, *redis.Client) bool) {
	c.tb.Helper()
	for _, node := range c.Nodes {
		client := node.Client()
		WaitUntil(c.tb, description, func() bool { return condition(c.tb.Context(), client) })
	}
}

// AddReplica adds a node that replicates primary, and waits until it has caught up.
func (c *Cluster) AddReplica(primary *Server) *Server {
	c.tb.Helper()
	replica, id := c.addNode(), primary.GetNodeID()
	client := replica.Client()
	WaitUntil(c.tb, "the replica knows its primary", func() bool { return client.ClusterReplicate(c.tb.Context(), id).Err() == nil })
	c.waitForAllNodes("every node knows the replica", func(ctx context.Context, node *redis.Client) bool {
		nodes := node.ClusterNodes(ctx).Val()
		return strings.Contains(nodes, "slave "+id) && strings.Count(nodes, " connected") == len(c.Nodes)
	})
	c.waitForSlots() // a replica that does not yet know its primary's slots never replaces it
	WaitForReplication(primary, replica)
	return replica
}

// GetNodeID returns the name of s in its cluster.
func (s *Server) GetNodeID() string {
	s.tb.Helper()
	id, err := s.Client().Do(s.tb.Context(), "cluster", "myid").Text()
	require.NoError(s.tb, err)
	return id
}

// Client returns a new client of c, on go-redis's default options.
func (c *Cluster) Client() *redis.ClusterClient { return c.NewClient(new(redis.ClusterOptions)) }

// NewClient returns a new client of c. It sets options.Addrs.
func (c *Cluster) NewClient(options *redis.ClusterOptions) *redis.ClusterClient {
	for _, node := range c.Nodes {
		options.Addrs = append(options.Addrs, node.Addr)
	}
	return closeOnCleanup(c.tb, redis.NewClusterClient(options))
}
