//go:build tokenbucket_hooks

package hook

import "sync/atomic"

var handler atomic.Pointer[func(Step)]

// Set makes every goroutine call f at each step, until restore is called.
func Set(f func(Step)) (restore func()) {
	previous := handler.Swap(&f)
	return func() { handler.Store(previous) }
}

// At reports a step to the function given to Set.
func At(step Step) {
	if f := handler.Load(); f != nil {
		(*f)(step)
	}
}
