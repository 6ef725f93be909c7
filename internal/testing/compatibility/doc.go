// Package compatibility tests the working tree against a released commit, which
// it reads from git. Run it with make compatibility.
package compatibility
