package httplimit

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestWallClockFollowsAStepWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := newWallClock()
		clock.offset.Add(int64(-time.Hour)) // as if the system's clock had since stepped forward
		time.Sleep(time.Second + 1)
		assert.Equal(t, time.Now().Unix()+1, clock.getUnixSecondAfter(0))
	})
}
