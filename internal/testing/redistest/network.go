package redistest

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// A Network injects faults into a client's connections. Pass its Dial to go-redis as Dialer.
type Network struct {
	dropNextReply, discardScripts                 atomic.Bool
	scriptDelay, handshakeDelay, scriptWriteCount atomic.Int64
}

// DropNextReply lets the next script run, and then drops its connection in place of the reply.
func (n *Network) DropNextReply() { n.dropNextReply.Store(true) }

// DiscardScripts sets whether scripts are discarded, leaving their connections open and silent.
func (n *Network) DiscardScripts(on bool) { n.discardScripts.Store(on) }

// DelayScripts sets how long each write of scripts takes to reach the server.
func (n *Network) DelayScripts(delay time.Duration) { n.scriptDelay.Store(int64(delay)) }

// DelayHandshakes sets how long each other write, such as those of a handshake, takes to reach the server.
func (n *Network) DelayHandshakes(delay time.Duration) { n.handshakeDelay.Store(int64(delay)) }

// CountScriptWrites returns how many writes have contained scripts, which is a count of round trips.
func (n *Network) CountScriptWrites() int { return int(n.scriptWriteCount.Load()) }

// Dial connects to a server that the test started.
func (n *Network) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	return &faultyConn{Conn: conn, network: n}, nil
}

type faultyConn struct {
	net.Conn
	network   *Network
	dropReply atomic.Bool
}

func (c *faultyConn) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte("\r\neval")) {
		isDiscarded := c.network.discardScripts.Load()
		if c.network.scriptWriteCount.Add(1); isDiscarded {
			return len(p), nil
		}
		time.Sleep(time.Duration(c.network.scriptDelay.Load()))
		if c.network.dropNextReply.Swap(false) {
			c.dropReply.Store(true)
		}
	} else {
		time.Sleep(time.Duration(c.network.handshakeDelay.Load()))
	}
	return c.Conn.Write(p)
}

func (c *faultyConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 && c.dropReply.Load() {
		_ = c.Close()
		return 0, io.EOF
	}
	return n, err
}
