package bucketmap

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
)

// ShardSize keeps the tables of a large map within 32 KiB, so a rebuild takes microseconds.
const ShardSize = 740

// A slot holds no pointer, so the garbage collector does not scan it. Its fields are not
// atomic types, so that a table can be filled cheaply before it is shared. After that,
// hi and word are accessed atomically.
type slot struct {
	_    [0]atomic.Uint64 // aligns the slot on 32-bit machines
	hi   uint64           // zero in an empty slot, or tombstone
	lo   uint64
	word bucketstate.Word
}

// tombstone is the hi of a slot whose client was removed. No fingerprint is that low.
const tombstone = 1

// A client is the content of a slot, outside a table.
type client struct {
	key   Key
	word  bucketstate.Word
	scale *keyScale // nil unless the map is per-key
}

// A table is one shard: the clients whose fingerprints end in the low depth bits of suffix.
type table struct {
	slots     []slot // probed linearly; at least one is always empty
	epoch     *epoch
	keyScales []*keyScale // one for each slot; nil unless the map is per-key

	evictionWatermark atomic.Int64 // every full bucket evicted from here was full by this time
	fullAt            atomic.Int64 // no bucket here is full before this time; zero if unknown
	suffix            uint64
	depth             uint8

	retired       bool // a rebuild has replaced the table
	mu            sync.Mutex
	liveCount     int
	usedSlotCount int // including tombstones
	queues        queueTable
}

// newSlots returns slots for clientCount clients, and for half as many again before the next rebuild.
func newSlots(clientCount int, depth uint8) []slot {
	const smallMapDepth = 5
	n := clientCount*11/6 + 8
	if depth < smallMapDepth {
		// In a small map, short probes matter more than memory. Without the bound of
		// ShardSize, each split would produce larger tables.
		n = max(n, 3*min(clientCount, ShardSize)+8)
	}
	slots := slices.Grow([]slot(nil), n)
	return slots[:cap(slots)]
}

// exceedsLoadFactor reports whether one more slot would make t over 80% full.
func (t *table) exceedsLoadFactor() bool { return 5*(t.usedSlotCount+1) > 4*len(t.slots) }

// groupSize is the number of slots that matchSlot compares. Nine clients in ten are among them.
const groupSize = 4

// A probeGroup is the first slots of a key's probe sequence.
type probeGroup [groupSize]slot

func (t *table) getStartIndex(key Key) int {
	index, _ := bits.Mul64(key.Hi, uint64(len(t.slots)-groupSize+1))
	return int(index)
}

func (t *table) getProbeGroup(key Key) *probeGroup {
	return (*probeGroup)(t.slots[t.getStartIndex(key):])
}

// matchSlot returns the index of key's slot if it is in the group, and otherwise any index.
// Unlike findSlot it has no branch to mispredict, and its cache misses overlap.
func (g *probeGroup) matchSlot(key Key) int {
	return int((g[1].matchHi(key) + 2*g[2].matchHi(key) + 3*g[3].matchHi(key)) % groupSize)
}

// loadFirstSlot starts to load the slot that matchSlot does not read. Loading it only
// after the match could be a second cache miss, in sequence.
func (g *probeGroup) loadFirstSlot() { atomic.LoadUint64(&g[0].hi) }

// matchHi returns 1 if the slot has the Hi of key, and otherwise 0.
func (s *slot) matchHi(key Key) (matches uint) {
	if atomic.LoadUint64(&s.hi) == key.Hi {
		matches = 1
	}
	return matches
}

func (s *slot) holds(key Key) bool { return atomic.LoadUint64(&s.hi) == key.Hi && s.lo == key.Lo }

// findSlot returns the index of key's slot or, if key is unknown, of the empty slot that ends its probe.
func (t *table) findSlot(key Key) (index int, known bool) {
	for index = t.getStartIndex(key); ; {
		s := &t.slots[index]
		hi := atomic.LoadUint64(&s.hi)
		if known = hi == key.Hi && s.lo == key.Lo; known || hi == 0 {
			return index, known
		}
		if index++; index == len(t.slots) {
			index = 0
		}
	}
}

// findEmptySlot returns the first empty slot of the locked t from index on.
func (t *table) findEmptySlot(index int) int {
	for t.slots[index].hi != 0 {
		if index++; index == len(t.slots) {
			index = 0
		}
	}
	return index
}

// publishClient stores c in an empty slot of the locked t.
func (t *table) publishClient(index int, c client) {
	s := &t.slots[index]
	s.lo, s.word = c.key.Lo, c.word
	if c.scale != nil {
		t.keyScales[index] = c.scale
	}
	atomic.StoreUint64(&s.hi, c.key.Hi) // publishes lo, word and the scale to lock-free readers
	t.usedSlotCount++
	t.invalidateFullAt()
}

// isFull reports whether the word w of the slot at index is full at the time now.
// instant is now under the scale of w, unless the map is per-key.
func (t *table) isFull(index int, w bucketstate.Word, instant bucketstate.Instant, now int64) bool {
	if t.keyScales != nil {
		return t.keyScales[index].isFull(w, now)
	}
	return instant.Read(w).IsFull()
}
