package main

import (
	"slices"
	"strings"
	"time"
)

const (
	maxSteps = 60
	day      = 24 * time.Hour
)

// A timeline divides the log's time into equal steps, one for each column of a chart.
type timeline struct {
	Start       time.Time `json:"start"`
	StepSeconds int64     `json:"step_seconds"`
	Requests    []int     `json:"requests"`
}

func newTimeline(traffic *requestTable) timeline {
	step := roundStep(time.Duration(traffic.last-traffic.first)/(maxSteps-1) + 1)
	t := timeline{Start: time.Unix(0, traffic.first).UTC().Truncate(step), StepSeconds: int64(step / time.Second)}
	t.Requests = make([]int, t.getIndex(traffic.last)+1)
	for s := range traffic.iterateShards(nil, "") {
		for _, r := range s.requests {
			t.Requests[t.getIndex(r.getUnixNano())]++
		}
	}
	return t
}

func (t *timeline) getIndex(unixNano int64) int64 {
	return (unixNano/int64(time.Second) - t.Start.Unix()) / t.StepSeconds
}

// roundStep rounds minimum up to a round divisor of a day, or to whole days.
func roundStep(minimum time.Duration) time.Duration {
	for _, unit := range []time.Duration{time.Second, time.Minute, time.Hour} {
		for _, count := range []time.Duration{1, 2, 3, 4, 6, 10, 12, 15, 20, 30} {
			if step := count * unit; step >= minimum && day%step == 0 {
				return step
			}
		}
	}
	return (minimum + day - 1) / day * day
}

// renderChart returns one bar per count, scaled to the maximum. Only zero is blank.
func renderChart(counts []int) string {
	bars := []rune(" ▁▂▃▄▅▆▇█")
	maxCount := int64(max(slices.Max(counts), 1))
	var row []rune
	for _, count := range counts {
		row = append(row, bars[(int64(count)*int64(len(bars)-1)+maxCount-1)/maxCount])
	}
	return "|" + string(row) + "|"
}

// formatStep returns the step duration, such as "3h" or "10m".
func (t *timeline) formatStep() string {
	text := (time.Duration(t.StepSeconds) * time.Second).String()
	return strings.NewReplacer("h0m0s", "h", "m0s", "m").Replace(text)
}
