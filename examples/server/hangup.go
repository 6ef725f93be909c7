//go:build !js

package main

import (
	"os"
	"os/signal"
	"syscall"
)

func notifyOnHangup(c chan<- os.Signal) { signal.Notify(c, syscall.SIGHUP) }
