#!/bin/sh
# Runs the named sets of benchmarks, and prints their raw results.
#
#   COUNT      rounds (default 6, the fewest for which benchstat gives a 95% interval)
#   BENCHTIME  duration of one benchmark in one round (default 200ms)
#   BENCH      the -bench pattern of the set "custom"
#   ROWS       a regular expression that selects lines of bench/headline.txt
set -eu
cd "$(dirname "$0")/.."

all_sets='bucket work calls calls-with-work clients keys whole-map stores waiting http redis replay purego scaling footprint'
binaries=$(mktemp -d)
trap 'rm -rf "$binaries"' EXIT

# run_once BINARY PATTERN [FLAG...] builds the test binary on first use, and runs it.
run_once() {
	binary=$1 pattern=$2 prefix=Benchmark tags=
	shift 2
	[ -n "$pattern" ] || return 0
	case $binary in
	peers) directory=bench/peers ;;
	purego) directory=bench/peers tags=purego prefix=BenchmarkPurego ;;
	work) directory=bench/peers tags=work prefix=BenchmarkAdded ;;
	own) directory=bench ;;
	replay) directory=cmd/bucketreplay ;;
	esac
	[ -x "$binaries/$binary" ] || go test -C "$directory" -c -tags "$tags" -o "$binaries/$binary"
	status=0
	"$binaries/$binary" -test.run '^$' -test.bench "$pattern" -test.benchtime "${BENCHTIME:-200ms}" "$@" >"$binaries/output" || status=$?
	sed "s/^Benchmark/$prefix/" "$binaries/output"
	return $status
}

# get_headline_pattern PREFIX prints the -bench pattern of the rows whose prefix is "Purego", or "".
get_headline_pattern() {
	grep -E "${ROWS:-.}" bench/headline.txt | awk -v prefix="$1" '
		/^[A-Z]/ && sub(/^Purego/, "", $1) == (prefix == "Purego") {
			gsub("/", "$/^", $1)
			printf "%s^Benchmark%s$/^impl=(%s|%s)$", separator, $1, $2, $3
			separator = "|"
		}'
}

run_set() {
	case $1 in
	headline)
		run_once peers "$(get_headline_pattern '')"
		run_once purego "$(get_headline_pattern Purego)"
		;;
	custom) run_once peers "${BENCH:?the set custom requires BENCH}" ;;
	bucket) run_once peers '^Benchmark(Bucket|Latency|Sparse)$' ;;
	work) run_once peers '^BenchmarkWork$' ;;
	calls) run_once peers '^Benchmark(Call|ClientCall|New|Limit)$' ;;
	calls-with-work) run_once work '^Benchmark(Call|ClientCall|Store|Combined|Middleware|Transport)$|^BenchmarkLimitPerKey$//admit' ;;
	clients) run_once peers '^Benchmark(Clients|States)$' ;;
	keys) run_once peers '^BenchmarkKeys$' ;;
	whole-map) run_once peers '^Benchmark(AtCap|WholeMap)$' ;;
	stores) run_once peers '^Benchmark(Store|Combined|CombinedShapes|LimitPerKey)$' ;;
	waiting) run_once peers '^Benchmark(Queue|Pacing|Stream|Bandwidth)$' ;;
	http) run_once peers '^Benchmark(Middleware|Transport)' ;;
	redis) run_once peers '^BenchmarkRedis' ;;
	replay) run_once replay . ;;
	purego) run_once purego '^BenchmarkBucket$/^(admit|deny-10)$/^g=[12]$|^BenchmarkClients$/^admit$/^1k$/^g=[12]$' ;;
	scaling)
		core_count=1
		while [ "$core_count" -le "$(getconf _NPROCESSORS_ONLN)" ]; do
			run_once peers '^BenchmarkBucket$/^admit$/^g=64$|^BenchmarkClients$/^admit$/^1k$/^g=64$' -test.cpu "$core_count"
			core_count=$((core_count * 2))
		done
		;;
	footprint)
		run_once own '^BenchmarkFloor$'
		[ "$round" -gt 1 ] || run_once own '^Benchmark(RebuildPause|Memory)$'
		;;
	*)
		echo "unknown set \"$1\": expected all, headline, custom or one of: $all_sets" >&2
		exit 2
		;;
	esac
}

[ "$*" != all ] || set -- $all_sets
case "$* ${BENCH:-}" in
*headline* | *[Rr]edis*)
	TOKENBUCKET_REDIS_SERVER=$(scripts/redis-server.sh)
	export TOKENBUCKET_REDIS_SERVER
	;;
esac

# With -count, the runs of one implementation would be consecutive, and a period of
# interference would bias that implementation alone. Rounds interleave them.
for round in $(seq "${COUNT:-6}"); do
	echo "round $round of ${COUNT:-6}" >&2
	for set in "$@"; do
		run_set "$set"
	done
done
