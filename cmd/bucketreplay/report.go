package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A report is the command's output. Its strings contain no control characters.
type report struct {
	Requests          int             `json:"requests"`
	Clients           int             `json:"clients"`
	First             time.Time       `json:"first"`
	Last              time.Time       `json:"last"`
	Unreadable        unreadableLines `json:"unreadable"`
	EmptyFiles        []string        `json:"empty_files,omitempty"`
	LikelyClientField string          `json:"likely_client_field,omitempty"`
	CoarseTimestamps  bool            `json:"coarse_timestamps"`
	Timeline          timeline        `json:"timeline"`
	Proposed          bool            `json:"proposed"`
	Limits            []limitResult   `json:"limits"`
}

func newReport(logs *reader) *report {
	traffic := logs.traffic
	return &report{
		Requests:          traffic.requests,
		Clients:           traffic.clients,
		First:             time.Unix(0, traffic.first).UTC(),
		Last:              time.Unix(0, traffic.last).UTC(),
		Unreadable:        logs.unreadable,
		EmptyFiles:        logs.emptyFiles,
		LikelyClientField: logs.proxies.findClientField(),
		// Some sub-second timestamps have a zero fraction by chance.
		CoarseTimestamps: traffic.wholeSecondCount > traffic.requests/10,
		Timeline:         newTimeline(traffic),
	}
}

func (r *report) formatText() string {
	var out strings.Builder
	printf := func(format string, args ...any) { fmt.Fprintf(&out, format, args...) }

	printf("%s from %s, %s to %s UTC\n", formatCount(r.Requests, "request"), formatCount(r.Clients, "client"),
		r.First.Format(time.DateTime), r.Last.Format(time.DateTime))
	printf("  %s peak %s in %s\n", renderChart(r.Timeline.Requests), formatThousands(slices.Max(r.Timeline.Requests)), r.Timeline.formatStep())
	if line := r.Unreadable.First; line != nil {
		printf("\nSkipped %s. The first is %s:%d: %s\n  %s\n",
			formatCount(r.Unreadable.Lines, "unreadable line"), line.File, line.Line, line.Cause, line.Text)
	}
	if len(r.EmptyFiles) > 0 {
		printf("\nSkipped %s. The first is %s\n", formatCount(len(r.EmptyFiles), "empty file"), r.EmptyFiles[0])
	}
	if field := r.LikelyClientField; field != "" {
		if strings.ContainsAny(field, "()") {
			field = "'" + field + "'"
		}
		printf("\nThe clients in this report look like proxies: field %s holds other addresses, as X-Forwarded-For\n"+
			"does. If your own proxy sets that field, run again with -client-field %[1]s\n", field)
	}
	if r.CoarseTimestamps {
		printf("\nThe log has one-second timestamps, so the results are coarse: a second's requests\n" +
			"arrive at once, and a least Burst may be off by one second's refill.\n")
	}
	if r.Proposed {
		printf("\nProposed from the traffic, each to deny at most 1%% of clients. Try others with -limit.\n")
	}
	for _, o := range r.Limits {
		printf("\n%s\n", o.Limit)
		printf("  requests denied  %s of %s (%s)\n", formatThousands(o.RequestsDenied), formatThousands(r.Requests), formatPercent(o.RequestsDenied, r.Requests))
		printf("  clients denied   %s of %s (%s)\n", formatThousands(o.ClientsDenied), formatThousands(r.Clients), formatPercent(o.ClientsDenied, r.Clients))
		if minimum := o.MinBurst; minimum.NoDenials > 0 {
			printf("  least Burst      %d denies nobody, %d denies at most 1%% of clients\n", minimum.NoDenials, minimum.OnePercent)
		}
		label, width := "hit hardest", 0
		for _, denied := range o.MostDenied {
			width = max(width, len(denied.Client))
		}
		for _, denied := range o.MostDenied {
			printf("  %-15s  %-*s  %s of %s denied\n", label, width, denied.Client, formatThousands(denied.Denied), formatThousands(denied.Requests))
			label = ""
		}
		if o.RequestsDenied > 0 {
			printf("  %s peak %s denied\n", renderChart(o.DeniedOverTime), formatThousands(slices.Max(o.DeniedOverTime)))
		}
	}
	return out.String()
}

func computePercent(count, total int) float64 { return 100 * float64(count) / float64(total) }

// formatPercent never rounds a non-zero count to 0%, or a count below total to 100%.
func formatPercent(count, total int) string {
	switch p := computePercent(count, total); {
	case count > 0 && p < 0.1:
		return "<0.1%"
	case count < total && p > 99.9:
		return ">99.9%"
	default:
		return fmt.Sprintf("%.1f%%", p)
	}
}

func formatCount(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return formatThousands(n) + " " + noun
}

func formatThousands(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", formatThousands(n/1000), n%1000)
}
