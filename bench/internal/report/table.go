package main

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// A comparison is one row of the table.
type comparison struct {
	workload      workload
	own, baseline result
	target        string
}

// compareAll compares each of this module's results with the fastest peer on its workload.
func compareAll(workloads []workload) (comparisons []comparison) {
	for _, w := range workloads {
		for _, r := range w.results {
			if r.isOwn() {
				comparisons = append(comparisons, comparison{workload: w, own: r, baseline: w.findFastest(result.isPeer)})
			}
		}
	}
	return comparisons
}

// compareListed returns a comparison for each line of rows, in the format of bench/headline.txt.
func compareListed(workloads []workload, rows string) (comparisons []comparison, _ error) {
	for line := range strings.Lines(rows) {
		fields := strings.Fields(line)
		if len(fields) == 0 || strings.HasPrefix(line, "#") {
			continue
		}
		if len(fields) < 3 {
			return nil, fmt.Errorf("row %q has %d fields, expected at least 3", line, len(fields))
		}
		w := findWorkload(workloads, fields[0])
		findNamed := func(names string) result {
			return w.findFastest(func(r result) bool { return slices.Contains(strings.Split(names, "|"), r.name) })
		}
		comparisons = append(comparisons, comparison{w, findNamed(fields[1]), findNamed(fields[2]), strings.Join(fields[3:], " ")})
	}
	return comparisons, nil
}

// writeTable writes a Markdown table with aligned columns.
func writeTable(w io.Writer, comparisons []comparison) error {
	table := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	writeRow := func(cells ...string) { fmt.Fprintln(table, "|", strings.Join(cells, "\t| ")+"\t|") }
	heading := []string{"workload", "cores", "ours", "ns/op", "allocs", "baseline", "ns/op", "allocs", "ratio", "target", "other metrics (baseline's)"}
	writeRow(heading...)
	writeRow(slices.Repeat([]string{"---"}, len(heading))...)
	for _, c := range comparisons {
		name := c.own.name
		if name == "" {
			name = "not measured"
		}
		writeRow(c.workload.name, strconv.Itoa(c.workload.coreCount), name, formatTime(c.own), formatAllocations(c.own),
			c.baseline.name, formatTime(c.baseline), formatAllocations(c.baseline),
			formatRatio(c.own, c.baseline), c.target, formatOtherMetrics(c.own, c.baseline))
	}
	return table.Flush()
}

func formatTime(r result) string {
	if r.getNanoseconds() == 0 {
		return ""
	}
	return strings.TrimSpace(formatNumber(r.getNanoseconds()) + " " + r.interval)
}

func formatAllocations(r result) string {
	if n, ok := r.metrics["allocs/op"]; ok {
		return fmt.Sprintf("%.0f", n)
	}
	return ""
}

func formatOtherMetrics(own, baseline result) string {
	var cells []string
	for _, unit := range slices.Sorted(maps.Keys(own.metrics)) {
		if slices.Contains([]string{"sec/op", "B/op", "allocs/op", "B/s"}, unit) {
			continue
		}
		scale, label := 1.0, unit
		if name, isTime := strings.CutSuffix(unit, "-sec"); isTime {
			scale, label = 1e9, "ns "+name
		}
		cell := formatNumber(own.metrics[unit] * scale)
		if value, ok := baseline.metrics[unit]; ok {
			cell += " (" + formatNumber(value*scale) + ")"
		}
		cells = append(cells, cell+" "+label)
	}
	return strings.Join(cells, ", ")
}

// formatRatio returns the time of baseline over that of own, or "" unless both are
// positive. An added time is a difference, which noise can make negative.
func formatRatio(own, baseline result) string {
	if own.getNanoseconds() <= 0 || baseline.getNanoseconds() <= 0 {
		return ""
	}
	ratio := baseline.getNanoseconds() / own.getNanoseconds()
	if ratio < 2 {
		return fmt.Sprintf("%.2fx", ratio)
	}
	return formatNumber(ratio) + "x"
}

func formatNumber(x float64) string {
	if x < 100 {
		return fmt.Sprintf("%.1f", x)
	}
	return fmt.Sprintf("%.0f", x)
}
