package main

import (
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
)

// A chartGroup is one workload in the chart, with a bar for each of bars and for the fastest peer.
type chartGroup struct {
	workload, title, subtitle string
	bars                      []chartBar
}

type chartBar struct{ implementation, label, color string }

const (
	mainColor      = "#0969da"
	variantColor   = "#1a7f37"
	referenceColor = "#9ec5f5"
	peerColor      = "#afb8c1"
)

var (
	bucketBar  = chartBar{ownName, "atomicbucket.Bucket", mainColor}
	mutexBar   = chartBar{ownName + "-mutex", "mutexbucket", referenceColor}
	stripedBar = chartBar{ownName + "-striped", "atomicbucket.Striped", variantColor}
	shardedBar = chartBar{ownName, "sharded Allow", mainColor}
	batchBar   = chartBar{ownName + "-batch", "sharded AllowBatch", variantColor}
)

var chartGroups = []chartGroup{
	{"Bucket/admit/g=1", "One limit, 1 goroutine", "tight loop", []chartBar{stripedBar, bucketBar, mutexBar}},
	{"Bucket/admit/g=2", "One limit, 2 goroutines", "tight loop", []chartBar{stripedBar, bucketBar, mutexBar}},
	{"Work/bucket/admit/200ns/g=2", "One limit, 2 goroutines", "added to 200 ns of work", []chartBar{stripedBar, bucketBar, mutexBar}},
	{"Clients/admit/1k/g=1", "1,000 clients", "1 goroutine", []chartBar{shardedBar}},
	{"Clients/admit/1M/g=1", "1,000,000 clients", "1 goroutine", []chartBar{batchBar, shardedBar}},
	{"Middleware/ipv4/admit/1k/g=1", "HTTP middleware", "1,000 clients", []chartBar{{ownName, "httplimit", mainColor}}},
}

// The chart's geometry, in pixels.
const (
	chartWidth   = 800
	barsLeft     = 210
	barsTop      = 62
	maxBarLength = 350
	barHeight    = 16
	barPitch     = 18
	groupGap     = 16
)

// writeChart draws chartGroups at the highest GOMAXPROCS measured. Each group has its own scale.
func writeChart(w io.Writer, workloads []workload) error {
	var body strings.Builder
	y, coreCount := barsTop, 0
	for _, group := range chartGroups {
		found := findWorkload(workloads, group.workload)
		peer := found.findFastest(result.isPeer)
		if peer.name == "" {
			return fmt.Errorf("workload %s has no result for a peer", group.workload)
		}
		bars := slices.Concat(group.bars, []chartBar{{peer.name, peer.name, peerColor}})
		results, maxTime := make([]result, len(bars)), 0.0
		for i, bar := range bars {
			if results[i] = found.findFastest(func(r result) bool { return r.name == bar.implementation }); results[i].name == "" {
				return fmt.Errorf("workload %s has no result for %s", group.workload, bar.implementation)
			}
			maxTime = max(maxTime, results[i].getNanoseconds())
		}

		middle := y + len(bars)*barPitch/2
		fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text>`, barsLeft-12, middle-4, group.title)
		fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end" fill="#59636e">%s</text>`+"\n", barsLeft-12, middle+12, group.subtitle)
		for i, bar := range bars {
			length, ratio := max(results[i].getNanoseconds()/maxTime*maxBarLength, 1), ""
			if results[i].isOwn() {
				ratio = formatRatio(results[i], peer)
			}
			fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%.1f" height="%d" rx="2" fill="%s"/>`, barsLeft, y, length, barHeight, bar.color)
			fmt.Fprintf(&body, `<text x="%.1f" y="%d">%s ns <tspan fill="#59636e">%s</tspan> <tspan font-weight="bold">%s</tspan></text>`+"\n",
				barsLeft+length+8, y+barHeight-3, formatNumber(results[i].getNanoseconds()), html.EscapeString(bar.label), ratio)
			y += barPitch
		}
		y, coreCount = y+groupGap, found.coreCount
	}
	_, err := fmt.Fprintf(w, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%%" height="100%%" rx="6" fill="#fff"/>
<text x="20" y="26" font-size="16" font-weight="bold">Time per call, and speedup over the fastest peer (gray)</text>
<text x="20" y="45" fill="#59636e">Medians on %d cores. Shorter is better. Each group has its own scale.</text>
%s</svg>
`, chartWidth, y, coreCount, body.String())
	return err
}
