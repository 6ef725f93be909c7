#!/bin/sh
# Prints the path of a Redis or Valkey server for the tests, which read it from
# TOKENBUCKET_REDIS_SERVER.
#
# With an argument, it installs that server from conda-forge in .tools/, or fails.
# Without one, it uses that variable, then PATH, then Valkey from conda-forge. If none
# has a server it prints nothing, says what to install, and fails only if CI is set.
set -eu

case ${1:-} in
oldest-redis) package=redis-server version=6.2 ;;
redis) package=redis-server version=8.8.0 ;;
valkey | "") package=valkey-server version=9.1.0 ;;
*)
	echo "usage: $0 [oldest-redis | redis | valkey]" >&2
	exit 2
	;;
esac

if [ -z "${1:-}" ]; then
	if [ -n "${TOKENBUCKET_REDIS_SERVER:-}" ]; then
		echo "$TOKENBUCKET_REDIS_SERVER"
		exit
	fi
	if command -v redis-server || command -v valkey-server; then
		exit
	fi
fi

prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools/${package%-server}-$version
server=$prefix/bin/$package
if [ ! -x "$server" ] && command -v micromamba >/dev/null; then
	micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
		"$package=$version" >&2 || echo "micromamba could not install $package $version" >&2
fi
if [ -x "$server" ]; then
	echo "$server"
	exit
fi
echo "no server for the Redis tests: install micromamba, or set TOKENBUCKET_REDIS_SERVER to a redis-server or valkey-server" >&2
[ -z "${CI:-}${1:-}" ]
