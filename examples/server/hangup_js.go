package main

import "os"

// notifyOnHangup does nothing, since JavaScript has no SIGHUP.
func notifyOnHangup(chan<- os.Signal) {}
