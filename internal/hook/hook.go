// Package hook names the steps of the lock-free protocols, so that tests built
// with the tokenbucket_hooks tag can count them or suspend a goroutine at one.
// In any other build, At compiles to nothing.
package hook

// A Step is a point that a goroutine has just reached.
type Step int

// The steps.
const (
	Loaded           Step = iota // a word is loaded, and the clock is not yet read
	Decided                      // the next word is computed and not yet stored
	LostCAS                      // another goroutine changed the word first
	Announced                    // the next limit of a map is published
	Sealed                       // a bucket's word, or one word of a table, is sealed
	EpochBuilt                   // the next epoch is computed and not yet published
	Rebuilt                      // a table's successors are built and not yet published
	Published                    // one of those successors is published
	Swept                        // Sweep has visited every table and not yet merged any
	EvictionSelected             // clients to evict are selected and not yet sealed
	CacheLocked                  // a cache of a Striped is locked, and its tokens are not yet stored
	StepCount                    // the number of steps
)
