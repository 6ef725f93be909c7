// Bucketreplay shows what a rate limit would have done to the traffic in an access log.
//
// Usage:
//
//	bucketreplay [flags] [file ...]
//
// It gives each client a bucket, takes one token a request on the log's own
// clock, and prints for each -limit the requests and clients denied, the clients
// hit hardest, and the least Burst that denies nobody at that rate. With no
// -limit it proposes some from the traffic.
//
//	bucketreplay -limit '5/s burst 20' -limit '10/s burst 100' access.log*
//
// It reads Common and Combined Log Format, JSON lines, W3C extended logs and the
// logs of AWS load balancers, HAProxy and Envoy, with or without a syslog or
// container prefix, plain or gzipped, in any order. -pattern describes any other
// format. The file "-", or no file, is standard input. Run it with -help for the flags.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime/debug"
	"strings"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

const usage = `Usage: bucketreplay [flags] [file ...]

Shows what a limit per client would have done to the traffic in access logs:
Common, Combined, JSON lines, W3C, AWS load balancers, HAProxy or Envoy,
plain or gzipped, in any order. The file "-", or no file, is standard input.

  bucketreplay access.log*
  bucketreplay -limit '5/s burst 20' -limit '10/s burst 100' access.log

Flags:
`

type config struct {
	limits      []tokenbucket.Limit
	files       []string
	clientField string
	timeField   string
	pattern     *regexp.Regexp
	ipv6Bits    int
	maxRequests int
	json        bool
}

func main() {
	// The heap is large but has few pointers, so frequent collection is cheap and lowers peak memory.
	debug.SetGCPercent(15)
	os.Exit(run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// run returns the exit status: 1 if the logs could not be replayed, 2 for bad usage.
func run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	cfg, err := parseArgs(args, stdin, stdout)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	}
	if err != nil {
		fmt.Fprintf(stderr, "bucketreplay: %s\nRun bucketreplay -help for usage.\n", escapeControls(err.Error()))
		return 2
	}
	progress := newProgressLine(stderr)
	rep, err := analyzeLogs(cfg, stdin, progress)
	progress.clear()
	if err == nil {
		err = writeReport(stdout, rep, cfg.json)
	}
	if err != nil {
		fmt.Fprintln(stderr, "bucketreplay:", escapeControls(err.Error()))
		return 1
	}
	return 0
}

func parseArgs(args []string, stdin io.Reader, help io.Writer) (config, error) {
	var cfg config
	flags := flag.NewFlagSet("bucketreplay", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.Func("limit", "a `limit` to try, such as '10/s burst 100'; may be repeated (default: propose some)", func(text string) error {
		limit, err := tokenbucket.ParseLimit(text)
		cfg.limits = append(cfg.limits, limit)
		return err
	})
	flags.StringVar(&cfg.clientField, "client-field", "", "the `field` that holds the client: a JSON path, a W3C name, or in other formats a number from 1")
	flags.StringVar(&cfg.timeField, "time-field", "", "the `field` that holds the time, in the same form")
	flags.Func("pattern", "a `regexp` for any other format, with the groups (?P<client>...) and (?P<time>...)", func(text string) (err error) {
		cfg.pattern, err = regexp.Compile(text)
		if err == nil && (cfg.pattern.SubexpIndex("client") < 0 || cfg.pattern.SubexpIndex("time") < 0) {
			err = errors.New("it must have the groups (?P<client>...) and (?P<time>...)")
		}
		return err
	})
	flags.IntVar(&cfg.maxRequests, "max-requests", defaultMaxRequests, "the maximum `count` of requests to load, at 12 bytes each")
	flags.IntVar(&cfg.ipv6Bits, "ipv6-bits", httplimit.DefaultIPv6Bits, "the prefix `length` that makes one IPv6 client")
	flags.BoolVar(&cfg.json, "json", false, "print the report as JSON")

	// Parse stops at the first file, and flags may follow files.
	err := flags.Parse(args)
	for err == nil && flags.NArg() > 0 {
		cfg.files = append(cfg.files, flags.Arg(0))
		err = flags.Parse(flags.Args()[1:])
	}
	input, isFile := stdin.(*os.File)
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(help, usage)
		flags.SetOutput(help)
		flags.PrintDefaults()
	case err != nil:
	case cfg.ipv6Bits < 0 || cfg.ipv6Bits > 128:
		err = fmt.Errorf("-ipv6-bits is %d, and must be from 0 to 128", cfg.ipv6Bits)
	case cfg.maxRequests < 1:
		err = fmt.Errorf("-max-requests is %d, and must be positive", cfg.maxRequests)
	case cfg.pattern != nil && cfg.clientField+cfg.timeField != "":
		err = errors.New("-pattern cannot be combined with -client-field or -time-field")
	case len(cfg.files) == 0 && isFile && isTerminal(input):
		err = errors.New("name an access log, or pipe one in")
	case len(cfg.files) == 0:
		cfg.files = []string{"-"}
	}
	return cfg, err
}

func analyzeLogs(cfg config, stdin io.Reader, progress *progressLine) (*report, error) {
	logs := newReader(cfg, stdin, progress)
	for _, file := range cfg.files {
		if err := logs.readFile(file); err != nil {
			return nil, err
		}
	}
	traffic := logs.traffic
	if traffic.requests == 0 {
		return nil, fmt.Errorf("%s: no readable line: it is empty", strings.Join(logs.emptyFiles, ", "))
	}
	traffic.indexAndSort(progress)
	rep := newReport(logs)
	if rep.Proposed = len(cfg.limits) == 0; rep.Proposed {
		cfg.limits = proposeLimits(traffic, progress)
	}
	for _, limit := range cfg.limits {
		result, err := replayLimit(traffic, limit, rep.Timeline, progress)
		if err != nil {
			return nil, err
		}
		rep.Limits = append(rep.Limits, result)
	}
	return rep, nil
}

func writeReport(w io.Writer, rep *report, asJSON bool) error {
	if !asJSON {
		_, err := io.WriteString(w, rep.formatText())
		return err
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(rep)
}
