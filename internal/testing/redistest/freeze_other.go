//go:build !unix

package redistest

// Freeze skips the test: it needs SIGSTOP.
func (s *Server) Freeze() (resume func()) {
	s.tb.Skip("freezing a server needs SIGSTOP")
	return nil
}
