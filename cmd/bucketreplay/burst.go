package main

import (
	"maps"
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
)

// minBurst is the minimum Burst, at one rate, that denies no client or at most 1% of clients.
type minBurst struct {
	NoDenials  int `json:"denying_nobody"`
	OnePercent int `json:"denying_one_percent"`
}

// findMinBurst computes each client's peak deficit: Burst minus the balance, in a
// bucket that may go negative. A Burst denies a client exactly when the peak exceeds it.
func findMinBurst(traffic *requestTable, rate tokenbucket.Limit, progress *progressLine) minBurst {
	deficits := computePeakHistogram(traffic, progress, func(sinceFull *requestWindow, unixNano int64) int {
		refilled := computeRefill(rate, unixNano-sinceFull.start)
		if refilled >= sinceFull.requests {
			*sinceFull, refilled = requestWindow{start: unixNano}, 0
		}
		sinceFull.requests++
		return sinceFull.requests - refilled
	})
	return minBurst{NoDenials: deficits.findThreshold(0), OnePercent: deficits.findThreshold(traffic.clients / 100)}
}

// computeRefill returns the whole tokens that rate adds in elapsed nanoseconds.
func computeRefill(rate tokenbucket.Limit, elapsed int64) int {
	hi, lo := bits.Mul64(uint64(rate.Refill), uint64(elapsed))
	if hi >= uint64(rate.Per) {
		return math.MaxInt
	}
	tokens, _ := bits.Div64(hi, lo, uint64(rate.Per))
	return int(min(tokens, math.MaxInt))
}

// proposeLimits returns up to three limits, slowest first, that each deny at most 1%
// of clients. Each rate is the 99th percentile of the clients' peak request counts
// in one period. It uses the longest periods that the log covers.
func proposeLimits(traffic *requestTable, progress *progressLine) []tokenbucket.Limit {
	var limits []tokenbucket.Limit
	for _, period := range []time.Duration{time.Hour, time.Minute, 10 * time.Second, time.Second} {
		if len(limits) == 3 || period > max(time.Duration(traffic.last-traffic.first), time.Second) {
			continue
		}
		peakCounts := computePeakHistogram(traffic, progress, func(window *requestWindow, unixNano int64) int {
			if unixNano-window.start >= int64(period) {
				*window = requestWindow{start: unixNano}
			}
			window.requests++
			return window.requests
		})
		limit := tokenbucket.Limit{Refill: roundUp(peakCounts.findThreshold(traffic.clients / 100)), Per: period}
		limit.Burst = roundUp(findMinBurst(traffic, limit, progress).OnePercent)
		limits = append(limits, limit)
	}
	return limits
}

// roundUp rounds n up to one significant digit, or to 15 or 25 times a power of ten.
func roundUp(n int) int {
	step := 1
	for n > 10*step {
		step *= 10
	}
	if step > 1 && n < 3*step {
		step /= 2
	}
	return (n + step - 1) / step * step
}

// A requestWindow counts one client's requests since start.
type requestWindow struct {
	start    int64
	requests int
}

// A histogram maps a value to the number of clients that have it.
type histogram map[int]int

// computePeakHistogram calls measure for each client's requests in time order, and
// returns the histogram of each client's maximum result.
func computePeakHistogram(traffic *requestTable, progress *progressLine, measure func(s *requestWindow, unixNano int64) int) histogram {
	result := histogram{}
	var clients []struct {
		requestWindow
		peak int
	}
	for s := range traffic.iterateShards(progress, "measuring bursts") {
		clients = resetSlice(clients, len(s.clients))
		for _, r := range s.requests {
			c := &clients[r.client]
			c.peak = max(c.peak, measure(&c.requestWindow, r.getUnixNano()))
		}
		for _, c := range clients {
			result[c.peak]++
		}
	}
	return result
}

// findThreshold returns the minimum value that at most clientCount clients exceed.
func (h histogram) findThreshold(clientCount int) int {
	for _, value := range slices.Backward(slices.Sorted(maps.Keys(h))) {
		if clientCount -= h[value]; clientCount < 0 {
			return value
		}
	}
	return 0
}
