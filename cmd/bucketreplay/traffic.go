package main

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"hash/maphash"
	"iter"
	"math"
	"slices"
)

const (
	shardCount      = 256
	maxKeyCacheSize = 1 << 14
	chunkLength     = 2048
)

// A requestTable stores every request, because logs are not sorted by time.
//
// Clients are independent, so they are partitioned by hash into shards that are
// processed one at a time. Per-client state, including the limiter, then exists
// for only one shard at a time and fits in the CPU cache.
type requestTable struct {
	shards   [shardCount]shard
	seed     maphash.Seed
	ipv6Bits int

	requests         int
	clients          int // set by indexAndSort
	wholeSecondCount int // requests whose time has no fraction
	keyBytes         int // the length of keys in all shards
	first, last      int64
}

// A shard stores all requests of the clients that hash to it.
type shard struct {
	requests []request
	chunks   [][]request // full chunks, until indexAndSort; growing one slice would allocate more
	clients  []uint32    // each client's offset in keys, set by indexAndSort

	// keys stores length-prefixed keys. A keyCache miss appends a duplicate,
	// which uses less memory than an exact index of every client.
	keys     []byte
	keyCache []uint32 // offsets in keys, by hash
}

// A request takes 12 bytes, which an int64 would pad to 16.
type request struct {
	seconds, nanoseconds uint32
	client               uint32 // an offset in keys; after indexAndSort, an index in clients
}

// getUnixNano returns the request time in Unix nanoseconds.
func (r request) getUnixNano() int64 { return int64(r.seconds)*1e9 + int64(r.nanoseconds) }

func newRequestTable(ipv6Bits int) *requestTable {
	return &requestTable{seed: maphash.MakeSeed(), ipv6Bits: ipv6Bits, first: math.MaxInt64}
}

func (t *requestTable) add(key clientKey, unixNano int64) {
	hash := maphash.Bytes(t.seed, key)
	s := &t.shards[hash%shardCount]
	t.keyBytes -= len(s.keys)
	r := request{seconds: uint32(unixNano / 1e9), nanoseconds: uint32(unixNano % 1e9), client: s.internKey(key, hash/shardCount)}
	t.keyBytes += len(s.keys)
	if len(s.requests) == chunkLength {
		s.chunks, s.requests = append(s.chunks, s.requests), make([]request, 0, chunkLength)
	}
	s.requests = append(s.requests, r)

	t.requests++
	t.first, t.last = min(t.first, unixNano), max(t.last, unixNano)
	if r.nanoseconds == 0 {
		t.wholeSecondCount++
	}
}

// internKey returns an offset of key in keys, and appends key on a cache miss.
func (s *shard) internKey(key clientKey, hash uint64) uint32 {
	if size := len(s.keyCache); size <= len(s.keys)/4 && size < maxKeyCacheSize {
		s.keyCache = make([]uint32, max(4*size, 16))
	}
	offset := &s.keyCache[hash&uint64(len(s.keyCache)-1)]
	if len(s.keys) == 0 || !bytes.Equal(s.getKey(*offset), key) {
		*offset = uint32(len(s.keys))
		s.keys = append(binary.AppendUvarint(s.keys, uint64(len(key))), key...)
	}
	return *offset
}

func (s *shard) getKey(offset uint32) clientKey {
	length, size := binary.Uvarint(s.keys[offset:])
	return s.keys[offset:][size:][:length]
}

// indexAndSort assigns each client an index in its shard, and sorts each shard's requests by time.
func (t *requestTable) indexAndSort(progress *progressLine) {
	clientIndexes := map[string]uint32{}
	var offsets []uint32
	for s := range t.iterateShards(progress, "sorting") {
		s.requests, s.chunks = slices.Concat(append(s.chunks, s.requests)...), nil
		clear(clientIndexes)
		offsets = offsets[:0]
		for i, r := range s.requests {
			key := s.getKey(r.client)
			clientIndex, ok := clientIndexes[string(key)]
			if !ok {
				clientIndex = uint32(len(offsets))
				offsets = append(offsets, r.client)
				clientIndexes[string(key)] = clientIndex
			}
			s.requests[i].client = clientIndex
		}
		s.clients, s.keyCache = slices.Clone(offsets), nil
		t.clients += len(s.clients)
		slices.SortFunc(s.requests, func(a, b request) int { return cmp.Compare(a.getUnixNano(), b.getUnixNano()) })
	}
}

// iterateShards yields the non-empty shards, and reports the progress of task.
func (t *requestTable) iterateShards(progress *progressLine, task string) iter.Seq[*shard] {
	return func(yield func(*shard) bool) {
		doneCount := 0
		for i := range t.shards {
			s := &t.shards[i]
			progress.show("%s: %.0f%%", task, computePercent(doneCount, t.requests))
			if len(s.requests) > 0 && !yield(s) {
				return
			}
			doneCount += len(s.requests)
		}
	}
}
