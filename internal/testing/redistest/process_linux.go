package redistest

import "syscall"

// getProcessAttributes makes the kernel kill a server even when its test panics or times out.
func getProcessAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
