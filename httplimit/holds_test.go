package httplimit

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tokenbucket-go/tokenbucket"
)

func TestHoldTableReleasesExpiredEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var holds holdTable
		holds.extendHold("long", time.Hour)
		for i := range 1000 {
			holds.extendHold(strconv.Itoa(i), time.Second)
			time.Sleep(time.Second)
		}
		assert.Less(t, len(holds.expiries), 10)
		assert.Equal(t, time.Hour-1000*time.Second, holds.getRemaining("long"))
		time.Sleep(time.Hour)
		assert.Zero(t, holds.getRemaining("other"))
		assert.Nil(t, holds.expiries)
	})
}

func TestHoldTableAtTheCapEvictsShortHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var holds holdTable
		holds.extendHold("first", time.Hour)
		time.Sleep(time.Second)
		holds.extendHold("longest", tokenbucket.Never)
		for i := range maxHoldCount + 1000 {
			holds.extendHold(strconv.Itoa(i), time.Minute)
		}
		assert.Len(t, holds.expiries, maxHoldCount)
		assert.Greater(t, holds.getRemaining("longest"), time.Hour)
		assert.Equal(t, time.Minute, holds.getRemaining(strconv.Itoa(maxHoldCount+999)))
	})
}
