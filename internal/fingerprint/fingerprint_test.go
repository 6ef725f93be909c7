package fingerprint_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tokenbucket-go/tokenbucket/internal/fingerprint"
)

// The map picks a shard by Hi's low bits and a slot by its high bits.
func TestOrderlyKeysSpreadOverShardsAndSlots(t *testing.T) {
	const bins, mean = 256, 256
	for name, key := range map[string]func(i uint64) string{
		"decimal":   func(i uint64) string { return fmt.Sprint("user-", i) },
		"long":      func(i uint64) string { return fmt.Sprintf("%040d", i) },
		"longest":   func(i uint64) string { return fmt.Sprintf("%0100d", i) },
		"low bits":  func(i uint64) string { return string(binary.LittleEndian.AppendUint64(nil, i)) },
		"high bits": func(i uint64) string { return string(binary.BigEndian.AppendUint64(nil, i)) },
		"head only": func(i uint64) string { return string(binary.BigEndian.AppendUint64(nil, i)) + "constant" },
		"tail only": func(i uint64) string { return "constant" + string(binary.BigEndian.AppendUint64(nil, i)) },
	} {
		shards, slots := make([]int, bins), make([]int, bins)
		for i := range uint64(bins * mean) {
			hi := fingerprint.String(key(i)).Hi
			shards[hi%bins]++
			slots[hi>>56]++
		}
		assert.Less(t, slices.Max(shards), mean*3/2, name)
		assert.Less(t, slices.Max(slots), mean*3/2, name)
	}
}

// NH multiplies pairs of words, so these differences are the likeliest to cancel.
func TestRelatedKeysDifferInBothHalves(t *testing.T) {
	his, los, keys := map[uint64]bool{}, map[uint64]bool{}, map[string]bool{}
	for length := range 81 {
		for _, fill := range []byte{0, 0xff} {
			for first := range length {
				for second := first; second < length; second += 8 {
					for _, mask := range []byte{1, 0x80} {
						key := bytes.Repeat([]byte{fill}, length)
						key[first], key[second] = fill^mask, fill^mask
						sum := fingerprint.Bytes(key)
						his[sum.Hi], los[sum.Lo], keys[string(key)] = true, true, true
					}
				}
			}
		}
	}
	assert.Equal(t, [2]int{len(keys), len(keys)}, [2]int{len(his), len(los)})
}
