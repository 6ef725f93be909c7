package bucketmap

import (
	"iter"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/tokenbucket-go/tokenbucket/internal/hook"
)

// A directory is indexed by the low bits of a fingerprint, and its length is a power of
// two. A table of lower depth is in every entry whose index ends in its suffix.
type directory []atomic.Pointer[table]

func (m *Map) getTable(hash uint64) *table {
	d := *m.directory.Load()
	return d[hash&uint64(len(d)-1)].Load()
}

// lockTable locks and returns the current table for hash.
func (m *Map) lockTable(hash uint64) *table {
	for {
		t := m.getTable(hash)
		t.mu.Lock()
		if !t.retired {
			return t
		}
		t.mu.Unlock()
	}
}

// publishTables replaces the tables that served the suffixes of next.
func (m *Map) publishTables(next ...*table) {
	m.publishing.Lock()
	defer m.publishing.Unlock()
	for _, t := range next {
		d, stride := *m.directory.Load(), 1<<t.depth
		if len(d) < stride {
			doubled := slices.Concat(d, d)
			m.directory.Store(&doubled)
			d = doubled
		}
		for i := int(t.suffix); i < len(d); i += stride {
			d[i].Store(t) // publishes the filled table to all callers
		}
		hook.At(hook.Published)
	}
}

// shrinkDirectory drops the entries that merged tables no longer need.
func (m *Map) shrinkDirectory() {
	m.publishing.Lock()
	defer m.publishing.Unlock()
	d, depth := *m.directory.Load(), uint8(0)
	for i := range d {
		depth = max(depth, d[i].Load().depth)
	}
	if len(d) > 1<<depth {
		shrunk := slices.Clone(d[:1<<depth])
		m.directory.Store(&shrunk)
	}
}

// lockEachTable yields every table once, locked. The caller holds m.maintenance,
// so tables may split meanwhile but not merge.
func (m *Map) lockEachTable() iter.Seq[*table] {
	return func(yield func(*table) bool) {
		// With their bits reversed, the hashes of each table are one contiguous range.
		for position := uint64(0); ; {
			t := m.lockTable(bits.Reverse64(position))
			more := yield(t)
			t.mu.Unlock()
			if position += 1 << (64 - t.depth); position == 0 || !more {
				return
			}
		}
	}
}
