package bucketmap

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/config"
)

// A call may wait for a rebuild, whose work is in proportion to its table.
func TestNoTableOutgrowsTwoThousandClients(t *testing.T) {
	const clients = 200_000
	m := New(bucketstate.Limit{Refill: 1, Per: time.Hour, Burst: 5}, &config.Config{MaxClients: clients}, ShardSize)
	random := rand.New(rand.NewPCG(1, 0))
	largest := 0
	for range clients {
		key := Key{Hi: random.Uint64(), Lo: random.Uint64()}
		_, outcome := m.Take(key, nil, 1, ReadClock)
		require.Equal(t, bucketstate.Granted, outcome)
		largest = max(largest, m.getTable(key.Hi).liveCount)
	}
	assert.LessOrEqual(t, largest, 2000)
}
