// Package callerror marks errors that concern one call, such as a failed limit
// lookup, so that a tokenbucket.Fallback does not count them as an outage.
package callerror

import "errors"

type marked struct{ error }

func (m marked) Unwrap() error { return m.error }

// Mark returns an error with the text of err that matches err and satisfies [Is].
func Mark(err error) error { return marked{err} }

// Is reports whether err, or an error that it wraps, came from [Mark].
func Is(err error) bool {
	_, ok := errors.AsType[marked](err)
	return ok
}
