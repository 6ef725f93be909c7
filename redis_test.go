package tokenbucket_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/testing/redistest"
	"github.com/tokenbucket-go/tokenbucket/redisbucket"
)

// A scriptCounter is a go-redis hook that counts script calls.
type scriptCounter struct{ count atomic.Int64 }

func (c *scriptCounter) countScripts(commands ...redis.Cmder) {
	for _, command := range commands {
		if strings.HasPrefix(command.Name(), "eval") {
			c.count.Add(1)
		}
	}
}

func (c *scriptCounter) DialHook(next redis.DialHook) redis.DialHook { return next }

func (c *scriptCounter) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, command redis.Cmder) error {
		c.countScripts(command)
		return next(ctx, command)
	}
}

func (c *scriptCounter) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, commands []redis.Cmder) error {
		c.countScripts(commands...)
		return next(ctx, commands)
	}
}

func newRedisStore(client *redis.Client, name string, limit tokenbucket.Limit) *redisbucket.Store {
	return tokenbucket.Must(redisbucket.New(client, name, limit, redisbucket.WithTimeout(redistest.Timeout)))
}

func TestNestedRedisLimitsCostOneScriptCall(t *testing.T) {
	client, counter := redistest.Start(t).Client(), new(scriptCounter)
	client.AddHook(counter)
	takeFrom(t, newRedisStore(client, "load the script", freeTier), 1)
	for outer := range layers {
		for inner := range layers {
			n, name := nesting{outer: outer, inner: inner}, outer+" of "+inner
			large := newRedisStore(client, name+" large", newQuota(100))
			both := tokenbucket.All(n.wrapStore(large), n.wrapStore(newRedisStore(client, name, newQuota(10))))
			for _, isAllowed := range []bool{true, false} {
				counter.count.Store(0)
				assert.Equal(t, isAllowed, takeFrom(t, both, 6).Allowed, name)
				assert.EqualValues(t, 1, counter.count.Load(), name)
			}
			assert.Equal(t, 94, takeFrom(t, large, 0).Remaining, name)
		}
	}
}

func TestBlockedTierOnRedisKeepsItsBalances(t *testing.T) {
	client := redistest.Start(t).Client()
	tiers := tokenbucket.Must(tokenbucket.NewTiers(tierLimits{"alice": newQuota(5)}, tierIsKey,
		func(tier string, limit tokenbucket.Limit) (*tokenbucket.Fallback, error) {
			return tokenbucket.NewFallback(newRedisStore(client, tier, limit), newMemoryStore(limit), nil), nil
		}))
	takeFrom(t, tiers, 3)
	require.NoError(t, tiers.Update(tierLimits{"alice": blockedTier}))
	assert.Equal(t, tokenbucket.Never, takeFrom(t, tiers, 1).RetryAfter)
	require.NoError(t, tiers.Update(tierLimits{"alice": newQuota(5)}))
	assert.Equal(t, 2, takeFrom(t, tiers, 0).Remaining)
}
