package bucketmap

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestQueueTableAgreesWithAMap(t *testing.T) {
	var queues queueTable
	expected := map[Key]*queue{}
	random := rand.New(rand.NewPCG(1, 0))
	for step := range 20_000 {
		key := Key{Hi: random.Uint64N(3), Lo: random.Uint64N(100)} // three keys share each Lo, and so a chain
		q := queues.findQueue(key)
		require.Same(t, expected[key], q)
		switch isGrowing := step/4000%2 == 0; {
		case q == nil && isGrowing:
			expected[key] = &queue{account: account{key: key}}
			queues.insertQueue(expected[key])
		case q != nil && (!isGrowing || step%2 == 0):
			queues.deleteQueue(q)
			delete(expected, key)
		}
		require.Equal(t, len(expected) == 0, queues.isEmpty())
		if step%100 == 0 {
			require.Len(t, slices.Collect(queues.iterateQueues()), len(expected))
		}
	}
}
