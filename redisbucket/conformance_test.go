package redisbucket

import (
	"sync"
	"testing"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/conformance"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/exact"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
)

func TestStoresConform(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	tolerance := exact.Tolerance{Tick: time.Microsecond, Early: time.Microsecond, RoundsDown: true, KeepsLargestBurst: true}

	// Stores on one clock share a transport, so that their claims are combined in one script call.
	var transports sync.Map
	getTransport := func(clock *exact.Clock) *transport {
		shared, _ := transports.LoadOrStore(clock, newManualTransport(client, clock))
		return shared.(*transport)
	}

	t.Run("Store", func(t *testing.T) {
		conformance.RunStore(t, conformance.StoreSubject{
			New: func(_ *testing.T, limit tokenbucket.Limit, clock *exact.Clock) (conformance.Store, error) {
				s, err := New(client, newUniqueName(), limit, WithTimeout(redistest.Timeout))
				if err == nil {
					s.transport = getTransport(clock)
				}
				return s, err
			},
			Tolerance: tolerance,
		})
	})
	t.Run("PerKeyStore", func(t *testing.T) {
		conformance.RunPerKeyStore(t, conformance.PerKeySubject{
			New: func(_ *testing.T, getLimit tokenbucket.LimitFunc, clock *exact.Clock) (tokenbucket.Store, error) {
				s, err := NewPerKey(client, newUniqueName(), getLimit, WithTimeout(redistest.Timeout))
				if err == nil {
					s.transport = getTransport(clock)
				}
				return s, err
			},
			Tolerance: tolerance,
		})
	})
}
