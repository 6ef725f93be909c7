package sharded_test

import (
	"math"
	"net/netip"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

// assertDistinctBuckets checks that each key has a bucket of its own, and finds it again without allocating.
func assertDistinctBuckets[K comparable](t *testing.T, keys ...K) {
	t.Helper()
	l := newLimiter[K](t, "0/s burst 1")
	for _, key := range keys {
		assert.True(t, l.Allow(key), "%v shares a bucket", key)
	}
	for _, key := range keys {
		assert.False(t, l.Allow(key), "%v has two buckets", key)
	}
	assert.Zero(t, testing.AllocsPerRun(1, func() { l.Allow(keys[len(keys)-1]) }))
}

func assertSameBucket[K comparable](t *testing.T, a, b K) {
	t.Helper()
	l := newLimiter[K](t, "0/s burst 1")
	assert.Equal(t, []bool{true, false}, []bool{l.Allow(a), l.Allow(b)})
}

func TestStringKeyDependsOnLengthAndEveryByte(t *testing.T) {
	var keys []string
	for length := range 140 {
		zeros := strings.Repeat("\x00", length)
		keys = append(keys, zeros)
		for i := range length {
			keys = append(keys, zeros[:i]+"\x80"+zeros[i+1:])
		}
	}
	assertDistinctBuckets(t, keys...)
}

func TestKeysOfEveryKindAreDistinct(t *testing.T) {
	type pair struct{ a, b string }
	type mixed struct {
		id   uint8
		name string
		from netip.AddrPort
		blob [20]byte
	}
	type namedAddr netip.Addr
	addr := netip.MustParseAddr

	assertDistinctBuckets(t, 0, 1, -1, math.MaxInt)
	assertDistinctBuckets(t, false, true)
	assertDistinctBuckets(t, struct{}{})
	assertDistinctBuckets(t, 0, 1.5, math.Inf(1), math.NaN())
	assertDistinctBuckets[float32](t, 0, 1.5)
	assertDistinctBuckets(t, 1+2i, 2+1i, 1+1i)
	assertDistinctBuckets(t, [16]byte{}, [16]byte{15: 1}, [16]byte{1})
	assertDistinctBuckets(t, pair{"ab", "c"}, pair{"a", "bc"}, pair{"c", "ab"}, pair{"abc", ""}, pair{})
	assertDistinctBuckets(t, [30]string{}, [30]string{"x"}, [30]string{8: "x"}, [30]string{29: "x"})
	assertDistinctBuckets(t, netip.Addr{}, addr("0.0.0.0"), addr("::"), addr("1.2.3.4"), addr("::ffff:1.2.3.4"), addr("::1.2.3.4"),
		addr("1::"), addr("fe80::1"), addr("fe80::2%a"), addr("fe80::1%a"), addr("fe80::1%b"))
	assertDistinctBuckets(t, namedAddr(addr("::1")), namedAddr(addr("::2")))
	assertDistinctBuckets(t, netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("10.0.0.0/9"))
	assertDistinctBuckets(t, mixed{}, mixed{id: 1}, mixed{name: "\x01"}, mixed{blob: [20]byte{19: 1}},
		mixed{from: netip.MustParseAddrPort("[::1]:80")}, mixed{from: netip.MustParseAddrPort("[::1]:81")})
}

func TestEqualKeysShareABucket(t *testing.T) {
	assertSameBucket(t, 0, math.Copysign(0, -1))
	assertSameBucket(t, math.NaN(), -math.NaN())
	assertSameBucket(t, [2]string{"a", strings.Repeat("b", 99)}, [2]string{strings.Clone("a"), strings.Repeat("b", 99)})

	type padded struct {
		a uint8
		b uint32
	}
	nonzeroPadding := [2]uint32{0xFFFFFF00, 7}
	if key := *(*padded)(unsafe.Pointer(&nonzeroPadding)); assert.EqualValues(t, 7, key.b) {
		assertSameBucket(t, key, padded{key.a, 7})
	}
}

func TestZonedAddressKeepsItsBucketAcrossCollections(t *testing.T) {
	l := newLimiter[netip.Addr](t, "0/s burst 1")
	for round := range 3 {
		for zone := range 100 {
			require.Equal(t, round == 0, l.Allow(netip.MustParseAddr("fe80::1%eth"+strconv.Itoa(zone))))
		}
		runtime.GC()
	}
}

func TestCallerMayReuseAKeysBytes(t *testing.T) {
	l := newLimiter[string](t, "0/s burst 1")
	buffer := []byte("a key that is longer than sixteen bytes")
	require.True(t, l.Allow(unsafe.String(&buffer[0], len(buffer))))
	buffer[0] = 'A'
	assert.True(t, l.Allow(string(buffer)))
	assert.False(t, l.Allow("a key that is longer than sixteen bytes"))
}

func getNewError[K comparable]() error {
	_, err := sharded.New[K](tokenbucket.PerSecond(1, 1))
	return err
}

func TestUnhashableKeyTypesAreRejected(t *testing.T) {
	for _, err := range []error{getNewError[*int](), getNewError[chan int](), getNewError[error](), getNewError[time.Time](), getNewError[[2]*int]()} {
		require.ErrorContains(t, err, "cannot be a key")
	}
}
