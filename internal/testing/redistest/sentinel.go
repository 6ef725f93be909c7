package redistest

import (
	"strconv"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
)

const primaryName = "buckets"

// A SentinelSet is a primary, its replica, and a sentinel that promotes the replica
// soon after the primary dies.
type SentinelSet struct {
	Primary, Replica, Sentinel *Server
}

// StartSentinelSet starts the three servers, and waits until a failover would work.
func StartSentinelSet(tb testing.TB) *SentinelSet {
	tb.Helper()
	primary := Start(tb, "repl-diskless-sync-delay 0")
	hostAndPort := strings.Replace(primary.Addr, ":", " ", 1)
	replica := Start(tb, "replicaof "+hostAndPort)
	WaitForReplication(primary, replica)
	sentinel := startServer(tb, []string{"--sentinel"}, func() []string {
		return []string{
			"sentinel monitor " + primaryName + " " + hostAndPort + " 1",
			"sentinel down-after-milliseconds " + primaryName + " 1000",
			"sentinel failover-timeout " + primaryName + " 2000",
		}
	})
	client := redis.NewSentinelClient(&redis.Options{Addr: sentinel.Addr})
	defer client.Close()
	WaitUntil(tb, "the sentinel knows the replica", func() bool {
		replicas := client.Replicas(tb.Context(), primaryName).Val()
		return len(replicas) == 1 && replicas[0]["master-link-status"] == "ok"
	})
	return &SentinelSet{primary, replica, sentinel}
}

// Client returns a new client that follows the primary, on go-redis's default options.
func (s *SentinelSet) Client() *redis.Client {
	options := &redis.FailoverOptions{MasterName: primaryName, SentinelAddrs: []string{s.Sentinel.Addr}}
	return closeOnCleanup(s.Sentinel.tb, redis.NewFailoverClient(options))
}

// WaitForReplication waits until replica has everything that primary has now.
func WaitForReplication(primary, replica *Server) {
	tb := primary.tb
	tb.Helper()
	getReplicationState := func(client *redis.Client) (offset int, linked bool) {
		info := client.InfoMap(tb.Context(), "replication")
		offset, _ = strconv.Atoi(info.Item("Replication", "master_repl_offset"))
		return offset, info.Item("Replication", "master_link_status") == "up"
	}
	source, follower := primary.Client(), replica.Client()
	WaitUntil(tb, "the replica is linked", func() bool { _, linked := getReplicationState(follower); return linked })
	expectedOffset, _ := getReplicationState(source)
	WaitUntil(tb, "the replica has caught up", func() bool { offset, _ := getReplicationState(follower); return offset >= expectedOffset })
}
