// Report converts the CSV output of benchstat into a Markdown table of medians and
// ratios, or into the README's chart.
package main

import (
	"flag"
	"log"
	"os"
)

func main() {
	log.SetFlags(0)
	asChart := flag.Bool("chart", false, "write an SVG chart instead of a table")
	rowsPath := flag.String("rows", "", "list only the comparisons in this `file`, such as bench/headline.txt")
	flag.Parse()
	if err := writeReport(*asChart, *rowsPath); err != nil {
		log.Fatal(err)
	}
}

func writeReport(asChart bool, rowsPath string) error {
	workloads, err := readWorkloads(os.Stdin)
	switch {
	case err != nil:
		return err
	case asChart:
		return writeChart(os.Stdout, workloads)
	case rowsPath == "":
		return writeTable(os.Stdout, compareAll(workloads))
	}
	rows, err := os.ReadFile(rowsPath)
	if err != nil {
		return err
	}
	comparisons, err := compareListed(workloads, string(rows))
	if err != nil {
		return err
	}
	return writeTable(os.Stdout, comparisons)
}
