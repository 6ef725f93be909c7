package main

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tokenbucket-go/tokenbucket"
)

const benchmarkLines = 200_000

// BenchmarkReplay times all the work from a log's bytes to the report for one limit.
func BenchmarkReplay(b *testing.B) {
	entries := generatePageLoads(1, benchmarkLines, 10_000, time.Microsecond)
	for _, format := range formats {
		b.Run("format="+format.name, func(b *testing.B) { benchmarkLog(b, formatLog(format.line, entries)) })
	}
	b.Run("format=alb", func(b *testing.B) { benchmarkLog(b, formatLog(formatALB, entries)) })
	b.Run("format=combined_gzip", func(b *testing.B) { benchmarkLog(b, compressGzip(b, formatLog(formatCombined, entries))) })
	b.Run("format=caddy_gzip", func(b *testing.B) { benchmarkLog(b, compressGzip(b, formatLog(formatCaddy, entries))) })
	b.Run("format=combined_every_client_and_second_new", func(b *testing.B) {
		sparse := make([]logEntry, benchmarkLines)
		for i := range sparse {
			sparse[i] = logEntry{formatAddress(i), noon.Add(time.Duration(i) * time.Second)}
		}
		benchmarkLog(b, formatLog(formatCombined, sparse))
	})
}

func benchmarkLog(b *testing.B, log string) {
	cfg := config{files: []string{"-"}, limits: []tokenbucket.Limit{tokenbucket.PerSecond(5, 20)}, ipv6Bits: 64, maxRequests: benchmarkLines}
	b.SetBytes(int64(len(log)))
	b.ReportAllocs()
	for b.Loop() {
		rep, err := analyzeLogs(cfg, strings.NewReader(log), nil)
		require.NoError(b, err)
		require.Equal(b, benchmarkLines, rep.Requests)
	}
	b.ReportMetric(float64(b.N)*benchmarkLines/b.Elapsed().Seconds(), "lines/s")
}
