package redisbucket

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// migrationRetryInterval is the delay before a run that met a slot migration is sent again.
	migrationRetryInterval = 10 * time.Millisecond
	// markerMargin is how long a marker outlives the timeout of its run.
	markerMargin = time.Second
)

// A command is one attempt to run the script, or to revoke such an attempt.
//
// A closed connection does not tell whether the script ran. So, where idle connections
// may be closed undetected, the script first creates a unique marker key, and does
// nothing if that exists. After a closed connection the client tries to create the same
// marker. If it succeeds, the attempt has not run and never will, and can be repeated.
type command struct {
	*redis.StringCmd
	requests  []*request
	payload   payload
	hasSource bool   // EVAL, and not EVALSHA
	marker    string // empty if there is none
	// connectionErr is set if this command revokes an attempt that failed with that error.
	connectionErr error
}

// NoRetry stops go-redis from resending the command when its reply is lost,
// which would charge its requests twice.
func (*command) NoRetry() bool { return true }

// A payload is the argument that go-redis marshals once it has a connection.
type payload struct {
	data       []byte
	deadline   time.Time
	wasWritten atomic.Bool
}

// MarshalBinary returns an empty request after the deadline, so that a call that timed
// out during a slow dial or handshake is not charged.
func (p *payload) MarshalBinary() ([]byte, error) {
	if time.Until(p.deadline) <= 0 {
		return nil, nil
	}
	p.wasWritten.Store(true)
	return p.data, nil
}

// A roundTrip is the state of one batch in transit.
type roundTrip struct {
	*transport
	ctx      context.Context
	deadline time.Time
	timeout  time.Duration
}

// sendRequests sets the result of every operation. It may return after ctx ends,
// since by default go-redis does not apply a context to its sockets.
func (t *transport) sendRequests(ctx context.Context, q *queue, requests []*request) {
	trip := roundTrip{transport: t, ctx: ctx, timeout: q.timeout}
	trip.deadline, _ = ctx.Deadline()
	t.loadSlots(ctx, requests[0].operations[0].redisKey)

	// Sending the source first saves the round trip that NOSCRIPT would cost.
	commands := trip.newScriptCommands(requests, !q.isScriptLoaded.Load())
	for len(commands) > 0 {
		trip.processCommands(commands)
		var retries []*command
		isMigrating := false
		for _, c := range commands {
			if c.hasSource && c.Err() == nil {
				q.isScriptLoaded.Store(true)
			}
			isMigrating = isMigrating || t.isMigrationError(c.Err()) && c.marker == ""
			retries = append(retries, trip.finishCommand(c)...)
		}
		if commands = retries; isMigrating {
			select {
			case <-time.After(migrationRetryInterval):
			case <-ctx.Done():
			}
		}
	}
}

// newScriptCommands returns the fewest script runs that the servers accept for requests.
func (t *roundTrip) newScriptCommands(requests []*request, sendSource bool) []*command {
	if len(requests) == 1 || !t.isSharded.Load() {
		return []*command{t.newScriptCommand(requests, sendSource, t.usesMarkers)}
	}
	groups := make([][]*request, 0, len(requests))
	indexByKey := make(map[string]int, len(requests))
	for i, r := range requests {
		if len(r.operations) == 1 {
			if index, ok := indexByKey[r.operations[0].redisKey]; ok {
				groups[index] = append(groups[index], r)
				continue
			}
			indexByKey[r.operations[0].redisKey] = len(groups)
		}
		groups = append(groups, requests[i:i+1:i+1])
	}
	commands := make([]*command, len(groups))
	for i, group := range groups {
		commands[i] = t.newScriptCommand(group, sendSource && i == 0, t.usesMarkers)
	}
	return commands
}

func (t *roundTrip) newScriptCommand(requests []*request, hasSource, hasMarker bool) *command {
	c := &command{requests: requests, hasSource: hasSource}
	var markerTTL int64
	if hasMarker {
		c.marker, markerTTL = getAuxiliaryKey(requests[0].operations[0].redisKey, rand.Text()), t.getMarkerTTL()
	}
	const prefixLength = 3 // the verb, the script and the key count
	args := append(make([]any, 0, prefixLength+len(requests)+2), "evalsha", t.script.hash, 0)
	if hasSource {
		args[0], args[1] = "eval", t.script.source
	}
	data := appendDoubles(make([]byte, 0, doubleSize+limitSize+operationSize*len(requests)), markerTTL)
	if args, data = encodeRequests(args, data, requests); hasMarker {
		args = append(args, c.marker)
	}
	args[2] = len(args) - prefixLength
	c.payload.data, c.payload.deadline = data, t.deadline
	c.StringCmd = redis.NewStringCmd(t.ctx, append(args, &c.payload)...)
	return c
}

func (t *roundTrip) newRevokeCommand(failed *command, connectionErr error) *command {
	c := &command{requests: failed.requests, marker: failed.marker, connectionErr: connectionErr}
	c.payload.deadline = t.deadline
	c.StringCmd = redis.NewStringCmd(t.ctx, "set", c.marker, &c.payload, "nx", "px", strconv.FormatInt(t.getMarkerTTL(), 10))
	return c
}

func (t *roundTrip) getMarkerTTL() int64 {
	return t.timeout.Milliseconds() + markerMargin.Milliseconds()
}

// processCommands sends commands in one round trip, and leaves any error on each.
func (t *roundTrip) processCommands(commands []*command) {
	if len(commands) == 1 {
		// An asynchronous client returns nil at once, and a write to the command would race with it.
		if err := t.client.Process(t.ctx, commands[0]); err != nil {
			commands[0].SetErr(err)
		}
		return
	}
	pipeline := t.client.Pipeline()
	for _, c := range commands {
		_ = pipeline.Process(t.ctx, c) // only appends
	}
	_, _ = pipeline.Exec(t.ctx)
}

// finishCommand sets the results of c's requests, or returns the commands that replace c.
// A request is resent only if the script is certain not to have run.
func (t *roundTrip) finishCommand(c *command) []*command {
	reply, err := c.Result()
	switch {
	case err == nil && reply != "" && c.connectionErr == nil:
		decodeReply(c.requests, reply, nil)
		return nil
	case time.Until(t.deadline) <= 0:
		err = timeoutError(t.timeout)
	case c.marker != "" && c.payload.wasWritten.Load() && isClosedConnection(err):
		return []*command{t.newRevokeCommand(c, err)}
	case c.connectionErr != nil && err == nil:
		return []*command{t.newScriptCommand(c.requests, false, true)}
	case c.connectionErr != nil:
		err = c.connectionErr
	case redis.HasErrorPrefix(err, "NOSCRIPT") && !c.hasSource:
		return []*command{t.newScriptCommand(c.requests, true, c.marker != "")}
	case t.isMigrationError(err): // a slot in migration refuses several keys unless all exist, so omit the marker
		return []*command{t.newScriptCommand(c.requests, c.hasSource, false)}
	case isCrossSlot(err): // one address, with a cluster behind it
		t.isSharded.Store(true)
		if commands := t.newScriptCommands(c.requests, c.hasSource); len(commands) > 1 {
			return commands
		}
	case err != nil:
		err = explainScriptError(err)
	}
	t.reloadSlots()
	decodeReply(c.requests, reply, err)
	return nil
}

// isMigrationError reports whether a slot migration kept a command from running. A cluster
// client returns ASK once its own retries after TRYAGAIN have used up its redirects.
func (t *transport) isMigrationError(err error) bool {
	if err == nil {
		return false
	}
	_, isAsk := redis.IsAskError(err)
	return redis.IsTryAgainError(err) || isAsk && t.cluster != nil
}

func isCrossSlot(err error) bool { return redis.HasErrorPrefix(err, "CROSSSLOT") }

func isClosedConnection(err error) bool {
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		return !opErr.Timeout()
	}
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}
