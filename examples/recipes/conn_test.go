package recipes_test

import (
	"net"
	"testing"

	"golang.org/x/net/nettest"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/iolimit"
)

// This test is here to keep golang.org/x/net out of the library's go.mod.
func TestThrottledConnKeepsTheConnContract(t *testing.T) {
	throttleConn := func(conn net.Conn) net.Conn {
		limit := tokenbucket.PerSecond(8<<20, 16<<10)
		return iolimit.NewConn(conn, tokenbucket.Must(atomicbucket.New(limit)), tokenbucket.Must(atomicbucket.New(limit)))
	}
	nettest.TestConn(t, func() (client, server net.Conn, stop func(), err error) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, nil, nil, err
		}
		defer listener.Close()
		if client, err = net.Dial("tcp", listener.Addr().String()); err != nil {
			return nil, nil, nil, err
		}
		if server, err = listener.Accept(); err != nil {
			return nil, nil, nil, err
		}
		client, server = throttleConn(client), throttleConn(server)
		return client, server, func() { client.Close(); server.Close() }, nil
	})
}
