package fingerprint

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"reflect"
	"unsafe"
)

// A Layout lists the parts of a key type that == compares. Padding and blank
// fields are left out, and what a string points to is followed.
type Layout []part

type part struct {
	kind         partKind
	offset, size uintptr
}

type partKind uint8

const (
	plain partKind = iota // equal values have equal bytes
	text                  // the last kind that is hashed without conversion
	address
	float
)

// LayoutOf returns the layout of t, or an error if no fingerprint can identify its values.
func LayoutOf(t reflect.Type) (Layout, error) {
	var l Layout
	err := l.add(t, 0)
	return l, err
}

func (l *Layout) add(t reflect.Type, offset uintptr) error {
	switch t.Kind() {
	case reflect.Pointer, reflect.UnsafePointer, reflect.Chan, reflect.Interface:
		return fmt.Errorf("a fingerprint cannot identify a %v, which is a pointer, channel or interface", t)
	case reflect.String:
		*l = append(*l, part{kind: text, offset: offset})
	case reflect.Float32, reflect.Float64:
		*l = append(*l, part{float, offset, t.Size()})
	case reflect.Complex64, reflect.Complex128:
		half := t.Size() / 2
		*l = append(*l, part{float, offset, half}, part{float, offset + half, half})
	case reflect.Array:
		for i := range uintptr(t.Len()) {
			if err := l.add(t.Elem(), offset+i*t.Elem().Size()); err != nil {
				return err
			}
		}
	case reflect.Struct:
		return l.addStruct(t, offset)
	default:
		if last := len(*l) - 1; last >= 0 && (*l)[last].kind == plain && (*l)[last].offset+(*l)[last].size == offset {
			(*l)[last].size += t.Size()
		} else {
			*l = append(*l, part{plain, offset, t.Size()})
		}
	}
	return nil
}

func (l *Layout) addStruct(t reflect.Type, offset uintptr) error {
	if t.ConvertibleTo(reflect.TypeFor[netip.Addr]()) {
		*l = append(*l, part{kind: address, offset: offset})
		return nil
	}
	for field := range t.Fields() {
		if field.Name == "_" {
			continue
		}
		if err := l.add(field.Type, offset+field.Offset); err != nil {
			return err
		}
	}
	return nil
}

// Sum returns the fingerprint of the value at key, whose type has this layout.
func (l Layout) Sum(key unsafe.Pointer) Sum {
	if s, ok := l.AsString(key); ok {
		return String(s)
	}
	if len(l) == 1 {
		return l[0].sum(key)
	}
	return l.hashParts(key)
}

// AsString returns the bytes of a key that is one string or one run of plain
// bytes. It is inlined, so such a key can go straight to String.
func (l Layout) AsString(key unsafe.Pointer) (s string, ok bool) {
	if len(l) != 1 || l[0].kind > text {
		return "", false
	}
	return l[0].bytes(key), true
}

// hashParts hashes the parts' fingerprints, or the bytes of small plain ones.
// Each has a length fixed by the type, so the concatenation is unambiguous.
func (l Layout) hashParts(key unsafe.Pointer) Sum {
	b := make([]byte, 0, 8*size)
	for i := range l {
		p := &l[i]
		if len(b)+size > cap(b) {
			b = Bytes(b).appendTo(b[:0])
		}
		if p.kind == plain && p.size <= size {
			b = append(b, p.bytes(key)...)
		} else {
			b = p.sum(key).appendTo(b)
		}
	}
	return Bytes(b)
}

// bytes returns a plain or text part.
func (p *part) bytes(key unsafe.Pointer) string {
	at := unsafe.Add(key, p.offset)
	if p.kind == text {
		return *(*string)(at)
	}
	return unsafe.String((*byte)(at), p.size)
}

func (p *part) sum(key unsafe.Pointer) Sum {
	at := unsafe.Add(key, p.offset)
	switch {
	case p.kind <= text:
		return String(p.bytes(key))
	case p.kind == address:
		return hashAddr(*(*netip.Addr)(at))
	case p.size == 4:
		return hashFloat(float64(*(*float32)(at)))
	}
	return hashFloat(*(*float64)(at))
}

// hashFloat treats both zeros as one key, and all NaNs as one: a NaN must not be a new client on every call.
func hashFloat(f float64) Sum {
	switch {
	case f == 0:
		f = 0
	case math.IsNaN(f):
		f = math.NaN()
	}
	return Bytes(binary.LittleEndian.AppendUint64(make([]byte, 0, 8), math.Float64bits(f)))
}
