//go:build !linux

package redistest

import "syscall"

func getProcessAttributes() *syscall.SysProcAttr { return nil }
