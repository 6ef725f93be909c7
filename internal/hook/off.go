//go:build !tokenbucket_hooks

package hook

// At does nothing in this build.
func At(Step) {}
