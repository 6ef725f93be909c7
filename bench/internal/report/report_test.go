package main

import (
	"encoding/xml"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const benchstatOutput = `,results.txt,
,sec/op,CI
Work/deny-10/impl=slow-peer-2,9e-08,1%
Work/deny-10/impl=tokenbucket-2,1e-08,3%
Work/deny-10/impl=tokenbucket-mutex-2,2e-08,3%
Work/deny-10/impl=tokenbucket-striped-2,-1e-09,?
Work/deny-10/impl=fast-peer-2,5e-08,∞
geomean,3e-08,

,results.txt,
,p99-sec,CI
Work/deny-10/impl=tokenbucket-2,2e-07,1%
Work/deny-10/impl=fast-peer-2,4e-07,1%
`

func parseWorkloads(t *testing.T, csv string) []workload {
	workloads, err := readWorkloads(strings.NewReader(csv))
	require.NoError(t, err)
	return workloads
}

// formatRows returns the rows of the table after its heading, without padding.
func formatRows(t *testing.T, comparisons []comparison) (rows []string) {
	var table strings.Builder
	require.NoError(t, writeTable(&table, comparisons))
	for line := range strings.Lines(table.String()) {
		rows = append(rows, strings.Join(strings.Fields(line), " "))
	}
	return rows[2:]
}

func TestTableComparesEachImplementationWithTheFastestPeer(t *testing.T) {
	assert.Equal(t, []string{
		"| Work/deny-10 | 2 | tokenbucket | 10.0 ±3% | | fast-peer | 50.0 | | 5.0x | | 200 (400) ns p99 |",
		"| Work/deny-10 | 2 | tokenbucket-mutex | 20.0 ±3% | | fast-peer | 50.0 | | 2.5x | | |",
		"| Work/deny-10 | 2 | tokenbucket-striped | -1.0 | | fast-peer | 50.0 | | | | |",
	}, formatRows(t, compareAll(parseWorkloads(t, benchstatOutput))))
}

func TestListedRowsUseTheirOwnBaselines(t *testing.T) {
	workloads := parseWorkloads(t, benchstatOutput)
	comparisons, err := compareListed(workloads, `# comment

Work/deny-10 tokenbucket-mutex slow-peer|tokenbucket at least 1x
Absent tokenbucket fast-peer`)
	require.NoError(t, err)
	assert.Equal(t, []string{
		"| Work/deny-10 | 2 | tokenbucket-mutex | 20.0 ±3% | | tokenbucket | 10.0 ±3% | | 0.50x | at least 1x | |",
		"| Absent | 0 | not measured | | | | | | | | |",
	}, formatRows(t, comparisons))

	_, err = compareListed(workloads, "Work/deny-10 tokenbucket")
	require.ErrorContains(t, err, "has 2 fields")
}

func TestChartShowsTheRunWithTheMostCores(t *testing.T) {
	csv, barCount := ",sec/op,CI\n", 0
	for _, group := range chartGroups {
		csv += fmt.Sprintf("%s/impl=a&b-8,7e-08,\n", group.workload)
		for _, bar := range group.bars {
			csv += fmt.Sprintf("%[1]s/impl=%[2]s-8,1e-08,\n%[1]s/impl=%[2]s,3e-08,\n", group.workload, bar.implementation)
			barCount++
		}
	}
	var chart strings.Builder
	require.NoError(t, writeChart(&chart, parseWorkloads(t, csv)))
	require.NoError(t, xml.Unmarshal([]byte(chart.String()), new(struct{})))
	assert.Equal(t, barCount, strings.Count(chart.String(), "7.0x"))
	require.ErrorContains(t, writeChart(io.Discard, parseWorkloads(t, benchstatOutput)), "has no result for a peer")
}

func TestHeadlineSetMeasuresEveryBarOfTheChart(t *testing.T) {
	rows, err := os.ReadFile("../../headline.txt")
	require.NoError(t, err)
	csv := ",sec/op,CI\n"
	for line := range strings.Lines(string(rows)) {
		if fields := strings.Fields(line); len(fields) > 2 && fields[0] != "#" {
			for name := range strings.SplitSeq(fields[1]+"|"+fields[2], "|") {
				csv += fmt.Sprintf("%s/impl=%s,1e-08,\n", fields[0], name)
			}
		}
	}
	require.NoError(t, writeChart(io.Discard, parseWorkloads(t, csv)))
}
