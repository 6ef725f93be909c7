package peers

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/puzpuzpuz/xsync/v4"
	golimiter "github.com/sethvargo/go-limiter"
	"golang.org/x/time/rate"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/bench/internal/workload"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func newStore(limit tokenbucket.Limit) tokenbucket.Store {
	return tokenbucket.Must(sharded.NewStore(limit))
}

func takeOne(store tokenbucket.Store, key string) bool {
	decision, err := store.Take(context.Background(), key, 1)
	return decision.Allowed && err == nil
}

// timeStores times limiters on a number of clients that fits the CPU's caches, and on one that does not.
func timeStores(b *testing.B, name string, scenario workload.Scenario, makeKey func(int) string, limiters ...workload.Keyed[string]) {
	scenario.Name = name + "/" + scenario.Name
	workload.TimeKnownClients(b, limiters, workload.NewUniformKeys("1k", 1e3, makeKey), scenario, workload.GoroutineCounts...)
	workload.TimeKnownClients(b, limiters, workload.NewUniformKeys("250k", 250_000, makeKey), scenario, 1)
}

// BenchmarkStore times calls through the Store interface, in memory.
func BenchmarkStore(b *testing.B) {
	ctx, cancel := context.WithCancel(b.Context())
	defer cancel()
	timeAdmitted := func(name string, own workload.Keyed[string], peers ...workload.Keyed[string]) {
		timeStores(b, name, workload.Admit, workload.FormatIPv4, append([]workload.Keyed[string]{own}, peers...)...)
	}
	timeAdmitted("Take", newKeyedCall(ownName, newStore, takeOne), keyedPeers...)
	timeAdmitted("Fallback", newKeyedCall(ownName, func(limit tokenbucket.Limit) tokenbucket.Store {
		return tokenbucket.NewFallback(newStore(limit), newStore(limit), nil)
	}, takeOne), keyedPeers...)
	timeAdmitted("Wait",
		newKeyedCall(ownName, newStore, func(s tokenbucket.Store, key string) bool { return tokenbucket.Wait(ctx, s, key, 1) == nil }),
		newKeyedCall(xsyncName, newXRateMap[string], func(m xRateMap[string], key string) bool { return m.getLimiter(key).Wait(ctx) == nil }))
	timeAdmitted("Pause",
		newKeyedCall(ownName, newStore, func(s tokenbucket.Store, key string) bool { return tokenbucket.Pause(ctx, s, key, time.Minute) == nil }),
		newKeyedCall(xsyncName, newXRateMap[string], func(m xRateMap[string], key string) bool {
			now, limiter := time.Now(), m.getLimiter(key) // x/time/rate has no Pause: reserve the surplus
			surplus := limiter.TokensAt(now) - 1 + float64(limiter.Limit())*time.Minute.Seconds()
			return surplus < 1 || limiter.ReserveN(now, min(int(surplus), m.limit.Burst)).OK()
		}))
	timeAdmitted("ChargeRefund",
		newKeyedCall(ownName, newStore, func(s tokenbucket.Store, key string) bool {
			return s.Charge(ctx, key, 2) == nil && s.Refund(ctx, key, 1) == nil
		}),
		newKeyedCall(xsyncName, newXRateMap[string], func(m xRateMap[string], key string) bool { return chargeAndRefundXRate(m.getLimiter(key)) }))
}

// generousLimit is combined with a scenario's limit, and always has the tokens.
var generousLimit = tokenbucket.Every(time.Second, 2e9)

// allowBothXRate takes a token of key in both maps or in neither, at one reading of the clock.
func allowBothXRate(firstMap, secondMap xRateMap[string], key string) bool {
	now, first := time.Now(), firstMap.getLimiter(key)
	if !first.AllowN(now, 1) {
		return false
	}
	allowed := secondMap.getLimiter(key).AllowN(now, 1)
	if !allowed {
		first.AllowN(now, -1)
	}
	return allowed
}

// BenchmarkCombined applies two limits, all or nothing. The first always has the tokens, and
// the second has the scenario's limit. A peer refunds the first if the second denies.
func BenchmarkCombined(b *testing.B) {
	peers := []workload.Keyed[string]{
		workload.NewKeyed(xsyncName, func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
			firstMap, secondMap := newXRateMap[string](generousLimit), newXRateMap[string](limit)
			return func(key string) bool { return allowBothXRate(firstMap, secondMap, key) }
		}),
		workload.NewKeyed(goLimiter.Name, func(b *testing.B, limit tokenbucket.Limit) func(string) bool {
			first, second := newGoLimiter(b, generousLimit), newGoLimiter(b, limit)
			return func(key string) bool {
				if !allowGoLimiter(first, key) {
					return false
				}
				allowed := allowGoLimiter(second, key)
				if !allowed {
					_ = first.Burst(context.Background(), key, 1)
				}
				return allowed
			}
		}),
	}
	timeCall := func(name string, newAllow func(first, second tokenbucket.Store) func(string) bool) {
		own := workload.NewKeyed(ownName, func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
			return newAllow(newStore(generousLimit), newStore(limit))
		})
		for _, scenario := range []workload.Scenario{workload.Admit, workload.Deny} {
			timeStores(b, name, scenario, workload.FormatIPv4, append([]workload.Keyed[string]{own}, peers...)...)
		}
	}
	timeCall("All", func(first, second tokenbucket.Store) func(string) bool {
		all := tokenbucket.All(first, second)
		return func(key string) bool { return takeOne(all, key) }
	})
	timeCall("TakeAll", func(first, second tokenbucket.Store) func(string) bool {
		return func(key string) bool {
			decision, _, err := tokenbucket.TakeAll(context.Background(),
				tokenbucket.Claim{Store: first, Key: key, N: 1}, tokenbucket.Claim{Store: second, Key: key, N: 1})
			return decision.Allowed && err == nil
		}
	})
	timeCall("TakeEach", func(first, second tokenbucket.Store) func(string) bool {
		return func(key string) bool {
			var decisions [2]tokenbucket.Decision
			claims := []tokenbucket.Claim{{Store: first, Key: key, N: 1}, {Store: second, Key: key, N: 1}}
			tightest, err := tokenbucket.TakeEach(context.Background(), claims, decisions[:])
			return decisions[tightest].Allowed && err == nil
		}
	})
}

// BenchmarkCombinedShapes times other numbers and kinds of stores, all of which have the tokens.
func BenchmarkCombinedShapes(b *testing.B) {
	timeShape := func(name string, count int, newAllow func([]tokenbucket.Store) func(string) bool) {
		timeStores(b, name, workload.Admit, formatAccount,
			workload.NewKeyed(ownName, func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
				stores := make([]tokenbucket.Store, count)
				for i := range stores {
					stores[i] = newStore(tokenbucket.Every(limit.Per, limit.Burst+i))
				}
				return newAllow(stores)
			}),
			workload.NewKeyed(xsyncName, func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
				limiters := make([]xRateMap[string], count)
				for i := range limiters {
					limiters[i] = newXRateMap[string](limit)
				}
				return func(key string) bool {
					now := time.Now()
					return !slices.ContainsFunc(limiters, func(m xRateMap[string]) bool { return !m.getLimiter(key).AllowN(now, 1) })
				}
			}))
	}
	bindAll := func(stores []tokenbucket.Store) func(string) bool {
		all := tokenbucket.All(stores[0], stores[1:]...)
		return func(key string) bool { return takeOne(all, key) }
	}
	timeShape("All-of-12", 12, bindAll)
	timeShape("All-with-custom-store", 2, func(stores []tokenbucket.Store) func(string) bool {
		return bindAll([]tokenbucket.Store{&struct{ tokenbucket.Store }{stores[0]}, stores[1]})
	})
	timeShape("claim-on-All", 3, func(stores []tokenbucket.Store) func(string) bool {
		all := tokenbucket.All(stores[0], stores[1])
		return func(key string) bool {
			decision, _, err := tokenbucket.TakeAll(context.Background(),
				tokenbucket.Claim{Store: all, Key: key, N: 1}, tokenbucket.Claim{Store: stores[2], Key: key, N: 1})
			return decision.Allowed && err == nil
		}
	})
}

var tierNames = []string{"free", "pro", "enterprise"}

// formatAccount returns a key that starts with its tier, so that no lookup of the application's is timed.
func formatAccount(client int) string {
	return fmt.Sprintf("%s-%016x", tierNames[client%len(tierNames)], uint64(client)*0x9e3779b97f4a7c15)
}

func getTier(account string) string { return account[:strings.IndexByte(account, '-')] }

// mapTiers calls build for each tier, with a multiple of the rate of limit.
func mapTiers[T any](limit tokenbucket.Limit, build func(tokenbucket.Limit) T) map[string]T {
	tiers := map[string]T{}
	for i, tier := range tierNames {
		tiers[tier] = build(tokenbucket.Limit{Refill: limit.Refill * (i + 1), Per: limit.Per, Burst: limit.Burst})
	}
	return tiers
}

func newTiers(limit tokenbucket.Limit) tokenbucket.Store {
	return tokenbucket.Must(tokenbucket.NewTiers(mapTiers(limit, func(limit tokenbucket.Limit) tokenbucket.Limit { return limit }),
		func(_ context.Context, account string) (string, error) { return getTier(account), nil },
		func(_ string, limit tokenbucket.Limit) (*sharded.Store, error) { return sharded.NewStore(limit) }))
}

const planCount = 5000

// formatCustomer returns a key that starts with the index of its plan.
func formatCustomer(client int) string {
	return fmt.Sprintf("%04d-%016x", client%planCount, uint64(client)*0x9e3779b97f4a7c15)
}

// newPlanLookup returns a LimitFunc that gives each plan a different rate and Burst, close to those of base.
func newPlanLookup(base tokenbucket.Limit) tokenbucket.LimitFunc {
	return func(_ context.Context, customer string) (tokenbucket.Limit, error) {
		plan, err := strconv.Atoi(customer[:4])
		return tokenbucket.Limit{Refill: base.Refill, Per: base.Per + time.Duration(plan)*time.Millisecond, Burst: base.Burst + plan}, err
	}
}

func newPerKeyStore(base tokenbucket.Limit) tokenbucket.Store {
	return tokenbucket.Must(sharded.NewPerKeyStore(newPlanLookup(base)))
}

// xsyncPerKey looks up the limit on each call, and applies it if it has changed.
var xsyncPerKey = workload.NewKeyed(xsyncName, func(_ *testing.B, base tokenbucket.Limit) func(string) bool {
	type entry struct {
		limit   tokenbucket.Limit
		limiter *rate.Limiter
	}
	entries, getLimit := xsync.NewMap[string, entry](), newPlanLookup(base)
	return func(key string) bool {
		limit, err := getLimit(context.Background(), key)
		e, ok := entries.Load(key)
		if !ok {
			e, _ = entries.LoadOrStore(key, entry{limit, newXRate(limit)})
		}
		if e.limit != limit {
			e.limiter.SetLimit(getRate(limit))
			e.limiter.SetBurst(limit.Burst)
			entries.Store(key, entry{limit, e.limiter})
		}
		return err == nil && e.limiter.Allow()
	}
})

var customerKeys = workload.NewUniformKeys("5k", planCount, formatCustomer)

// BenchmarkLimitPerKey times stores that look up each key's limit. For tiers, a peer is a fixed map of limiters.
func BenchmarkLimitPerKey(b *testing.B) {
	timeStores(b, "Tiers", workload.Admit, formatAccount,
		newKeyedCall(ownName, newTiers, takeOne),
		workload.NewKeyed(xsyncName, func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
			tiers := mapTiers(limit, newXRateMap[string])
			return func(key string) bool { return tiers[getTier(key)].getLimiter(key).Allow() }
		}),
		workload.NewKeyed(goLimiter.Name, func(b *testing.B, limit tokenbucket.Limit) func(string) bool {
			tiers := mapTiers(limit, func(limit tokenbucket.Limit) golimiter.Store { return newGoLimiter(b, limit) })
			return func(key string) bool { return allowGoLimiter(tiers[getTier(key)], key) }
		}))
	timeStores(b, "All-of-Tiers", workload.Admit, formatAccount,
		newKeyedCall(ownName, func(limit tokenbucket.Limit) tokenbucket.Store {
			return tokenbucket.All(newTiers(limit), newStore(generousLimit))
		}, takeOne),
		workload.NewKeyed(xsyncName, func(_ *testing.B, limit tokenbucket.Limit) func(string) bool {
			tiers, second := mapTiers(limit, newXRateMap[string]), newXRateMap[string](generousLimit)
			return func(key string) bool { return allowBothXRate(tiers[getTier(key)], second, key) }
		}))
	b.Run("PerKeyStore", func(b *testing.B) {
		limiters := []workload.Keyed[string]{newKeyedCall(ownName, newPerKeyStore, takeOne), xsyncPerKey}
		manyCustomers := workload.NewUniformKeys("250k", 250_000, formatCustomer)
		workload.TimeKnownClients(b, limiters, customerKeys, workload.Admit, workload.GoroutineCounts...)
		workload.TimeKnownClients(b, limiters, manyCustomers, workload.Admit, 1)
		workload.TimeNewClients(b, limiters, manyCustomers, 1)
	})
}
