package main

import (
	"time"

	"github.com/tokenbucket-go/tokenbucket/redisbucket"
)

// A build that names this file as well as main.go uses leases.
func init() { options = append(options, redisbucket.WithLeases(100*time.Millisecond)) }
