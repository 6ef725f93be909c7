package redisbucket

import (
	_ "embed"
	"encoding/binary"
	"fmt"
	"math"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket-go/tokenbucket"
)

// The script's request is one string of bytes and little-endian doubles:
//
//	marker TTL in milliseconds, or 0 if the last key is not a marker
//	for each operation:
//	    opcode, hasLimit, joinsNext (a byte each); cost (high, low)
//	    refill, period, burst, maxSpent (high, low)     if hasLimit
//	    two arguments                                   from opGetLimit on
//
// Its reply is one string too. For each operation, it has an outcome byte and three doubles:
//
//	outcomeApplied, outcomeDenied: spent (high, low), fraction; three results from opGetLimit on
//	outcomeUnreadable, outcomeError: the length of a message, 0, 0; the message

//go:embed bucket.lua
var bucketSource string

var bucketScript = newScript(bucketSource)

type script struct{ source, hash string }

func newScript(source string) *script { return &script{source, redis.NewScript(source).Hash()} }

const (
	formatVersion = 1

	// base splits a count in two for the script, whose doubles cannot hold 63 bits.
	base = 1 << 50

	doubleSize     = 8
	operationSize  = 3 + 2*doubleSize
	limitSize      = 5 * doubleSize
	replyEntrySize = 1 + 3*doubleSize
)

const (
	outcomeApplied    = 'A'
	outcomeDenied     = 'D'
	outcomeUnreadable = 'U' // the message is the value's first byte, if it has one
	outcomeError      = 'E' // the message is the server's error
)

// An opcode selects what the script does to a bucket. bucket.lua has the same numbers.
type opcode byte

const (
	// opAdjust subtracts cost from the balance unconditionally.
	opAdjust opcode = iota
	// opTake subtracts cost if the tokens are available, and is otherwise denied.
	opTake
	// opCheck has the outcome of opTake, and subtracts nothing.
	opCheck
	// opGetLimit writes nothing. Results: the stored refill, period and burst, or zeros.
	opGetLimit
	// opLease raises spent to at least the first argument, and takes up to cost tokens.
	// Result: the tokens taken.
	opLease
	// opPause raises spent to at least cost plus the tokens owed to waiters.
	// Arguments: the fraction that goes with cost, and the pause in microseconds.
	opPause
	// opReserve subtracts cost, and is denied if the wait exceeds the first argument, in microseconds.
	// Results: a ticket, which is zero if there is no wait. If denied: 1 if no wait would help.
	opReserve
	// opConfirm is denied until the reservation of cost tokens is due. Arguments: its ticket.
	// Results if denied: the tokens reserved behind it, and 1 if it is void.
	opConfirm
	// opCancel gives up the reservation of cost tokens. Arguments: its ticket.
	opCancel
)

func (code opcode) hasArguments() bool { return code >= opGetLimit }

func (code opcode) usesWaitRecord() bool { return code >= opPause }

// An operation is one step of the script on one bucket, and its result.
type operation struct {
	redisKey  string
	limit     *scriptLimit
	code      opcode
	cost      int64 // negative adds tokens
	arguments [2]int64
	result
}

type result struct {
	balance
	isDenied bool
	values   [3]int64
	err      error
}

// encodeRequests appends the keys of requests to args, and their operations to payload.
func encodeRequests(args []any, payload []byte, requests []*request) ([]any, []byte) {
	var lastLimit *scriptLimit
	for _, r := range requests {
		for i := range r.operations {
			op := &r.operations[i]
			args = append(args, op.redisKey)
			if op.code.usesWaitRecord() {
				args = append(args, getAuxiliaryKey(op.redisKey, "wait"))
			}
			joinsNext := i+1 < len(r.operations)
			hasLimit := op.limit != lastLimit || joinsNext
			payload = append(payload, byte(op.code), encodeBool(hasLimit), encodeBool(joinsNext))
			payload = appendDoubles(payload, op.cost/base, op.cost%base)
			if l := op.limit; hasLimit {
				payload = appendDoubles(payload, int64(l.refill), int64(l.period), l.burst, l.maxSpent/base, l.maxSpent%base)
				lastLimit = l
			}
			if op.code.hasArguments() {
				payload = appendDoubles(payload, op.arguments[:]...)
			}
		}
	}
	return args, payload
}

func encodeBool(value bool) byte {
	if value {
		return 1
	}
	return 0
}

func appendDoubles(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = binary.LittleEndian.AppendUint64(b, math.Float64bits(float64(n)))
	}
	return b
}

// readDouble returns the double at index in an entry of the reply.
func readDouble(entry string, index int) int64 {
	return int64(math.Float64frombits(binary.LittleEndian.Uint64([]byte(entry[1+index*doubleSize:][:doubleSize]))))
}

// decodeReply sets the result of every operation, to err if that is not nil.
func decodeReply(requests []*request, reply string, err error) {
	for _, r := range requests {
		for i := range r.operations {
			op := &r.operations[i]
			if err == nil {
				reply, err = op.decodeResult(reply)
			}
			if err != nil {
				op.result = result{err: err}
			}
		}
	}
}

// decodeResult sets op's result from the first entry of reply, and returns the other entries.
func (op *operation) decodeResult(reply string) (remainder string, err error) {
	if len(reply) >= replyEntrySize {
		switch outcome := reply[0]; outcome {
		case outcomeApplied, outcomeDenied:
			valueCount := int(encodeBool(op.code.hasArguments())) * len(op.values)
			if size := replyEntrySize + valueCount*doubleSize; size <= len(reply) {
				op.result = result{
					balance:  balance{readDouble(reply, 0)*base + readDouble(reply, 1), uint64(readDouble(reply, 2))},
					isDenied: outcome == outcomeDenied,
				}
				for i := range valueCount {
					op.values[i] = readDouble(reply, 3+i)
				}
				return reply[size:], nil
			}
		case outcomeUnreadable, outcomeError:
			if length, text := readDouble(reply, 0), reply[replyEntrySize:]; length >= 0 && length <= int64(len(text)) {
				op.result = result{err: newKeyError(op.redisKey, outcome, text[:length])}
				return text[length:], nil
			}
		}
	}
	return "", fmt.Errorf("unexpected reply %.40q", reply)
}

func newKeyError(redisKey string, outcome byte, message string) error {
	var cause string
	switch {
	case outcome == outcomeUnreadable && message != "" && message[0] != formatVersion:
		cause = fmt.Sprintf("has format version %d, and only %d is known", message[0], formatVersion)
	case outcome == outcomeUnreadable:
		cause = "holds a corrupt value"
	case strings.Contains(message, "WRONGTYPE"):
		cause = "does not hold a string"
	default:
		return fmt.Errorf("GET, SET or DEL of key %s failed: %s", redisKey, message)
	}
	return fmt.Errorf("%w: key %s %s", tokenbucket.ErrUnreadableBucket, redisKey, cause)
}

// explainScriptError names the Lua library that the server lacks, if that is the cause of err.
func explainScriptError(err error) error {
	for _, library := range []string{"cmsgpack", "struct"} {
		if strings.Contains(err.Error(), "'"+library+"'") {
			return fmt.Errorf("the server's Lua lacks the %s library (use a sharded.Store in unit tests): %w", library, err)
		}
	}
	return err
}
