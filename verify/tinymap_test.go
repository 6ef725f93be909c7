//go:build tokenbucket_hooks

package verify

import (
	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketmap"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
	"github.com/tokenbucket-go/tokenbucket/internal/decision"
)

const tinyShardSize = 2

// A tinyMap splits a table at its third client.
type tinyMap struct{ *bucketmap.Map }

func newTinyMap(limit tokenbucket.Limit, opts ...tokenbucket.Option) tinyMap {
	return tinyMap{bucketmap.New(bucketstate.Limit(limit), tokenbucket.Must(config.Apply(config.Clients, opts)), tinyShardSize)}
}

func (m tinyMap) AllowN(key bucketmap.Key, n int) bool {
	_, outcome := m.Map.Take(key, nil, n, bucketmap.ReadClock)
	return outcome == bucketstate.Granted
}

func (m tinyMap) Take(key bucketmap.Key, n int) tokenbucket.Decision {
	return decideOnMap(m.Map, key, nil, n)
}

func decideOnMap(m *bucketmap.Map, key bucketmap.Key, limit *bucketstate.Limit, n int) (d tokenbucket.Decision) {
	state, outcome := m.Take(key, limit, n, bucketmap.ReadClock)
	d.Allowed, d.Limit = outcome == bucketstate.Granted, tokenbucket.Limit(*state.Limit())
	d.Remaining, d.RetryAfter, d.ResetAfter = decision.Describe(state, outcome, n, m.Clock())
	return d
}

func (m tinyMap) Limit() tokenbucket.Limit { return tokenbucket.Limit(m.Map.Limit()) }

func (m tinyMap) SetLimit(limit tokenbucket.Limit) { m.Map.SetLimit(bucketstate.Limit(limit)) }

func (m tinyMap) Reset(key bucketmap.Key) { m.Map.Reset(key, nil) }

// getCollidingKey starts every probe in the last slot, and gives pairs of clients one hash.
func getCollidingKey(client int) bucketmap.Key {
	return bucketmap.Key{Hi: ^uint64(client / 2), Lo: uint64(client)}
}
