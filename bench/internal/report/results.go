package main

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// ownName is the prefix of the names of this module's implementations.
const ownName = "tokenbucket"

// A result holds the medians of one implementation on one workload, by unit.
type result struct {
	name     string
	interval string // the 95% confidence interval of the time
	metrics  map[string]float64
}

func (r result) getNanoseconds() float64 { return r.metrics["sec/op"] * 1e9 }
func (r result) isOwn() bool             { return strings.HasPrefix(r.name, ownName) }
func (r result) isPeer() bool            { return !r.isOwn() }

// A workload holds the results of one benchmark at one GOMAXPROCS.
type workload struct {
	name      string
	coreCount int
	results   []result
}

// findFastest returns the fastest result that matches, or the zero result.
func (w workload) findFastest(matches func(result) bool) result {
	var fastest result
	for _, r := range w.results {
		if matches(r) && (fastest.name == "" || r.getNanoseconds() < fastest.getNanoseconds()) {
			fastest = r
		}
	}
	return fastest
}

// findWorkload returns the named workload at the highest GOMAXPROCS, or one without results.
func findWorkload(workloads []workload, name string) workload {
	found := workload{name: name}
	for _, w := range workloads {
		if w.name == name && w.coreCount > found.coreCount {
			found = w
		}
	}
	return found
}

var benchmarkName = regexp.MustCompile(`^(.+?)(?:/impl=(.+?))?(?:-(\d+))?$`)

// readWorkloads parses benchstat's tables, one per unit: a heading, then a line per benchmark.
func readWorkloads(input io.Reader) ([]workload, error) {
	reader := csv.NewReader(input)
	reader.FieldsPerRecord = -1
	records, err := reader.ReadAll()
	if err != nil {
		return nil, err
	}
	var workloads []workload
	var unit string
	for _, record := range records {
		if len(record) != 3 || record[0] == "geomean" {
			continue
		}
		if record[0] == "" {
			unit = record[1]
			continue
		}
		value, err := strconv.ParseFloat(record[1], 64)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", record[0], err)
		}
		match := benchmarkName.FindStringSubmatch(record[0])
		name, implementation := match[1], cmp.Or(match[2], ownName)
		coreCount, _ := strconv.Atoi(cmp.Or(match[3], "1")) // package testing omits a suffix of 1
		w := findOrAppend(&workloads, workload{name: name, coreCount: coreCount},
			func(w workload) bool { return w.name == name && w.coreCount == coreCount })
		r := findOrAppend(&w.results, result{name: implementation, metrics: map[string]float64{}},
			func(r result) bool { return r.name == implementation })
		if r.metrics[unit] = value; unit == "sec/op" && strings.HasSuffix(record[2], "%") {
			r.interval = "±" + record[2]
		}
	}
	if len(workloads) == 0 {
		return nil, errors.New("the input contains no benchmark results")
	}
	return workloads, nil
}

func findOrAppend[T any](items *[]T, newItem T, matches func(T) bool) *T {
	i := slices.IndexFunc(*items, matches)
	if i < 0 {
		i, *items = len(*items), append(*items, newItem)
	}
	return &(*items)[i]
}
