#!/bin/sh
# Installs the last commit in a new module. First it runs the commands in the docs
# against a clone. Then it runs "go get" and "go install" from a git URL and from a
# module zip, which is how a published version is installed.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
module=github.com/tokenbucket-go/tokenbucket
version=v0.0.1

work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

git init --quiet --bare "$work/origin.git"
git -C "$work/origin.git" fetch --quiet --update-shallow "$root" "HEAD:refs/heads/main"
git -C "$work/origin.git" symbolic-ref HEAD refs/heads/main
git -C "$work/origin.git" tag "$version" main

# The git URL and zip installs take dependencies from the module cache.
go -C "$root" mod download
dependencies=file://$(go env GOMODCACHE)/cache/download
export GONOSUMDB='*' GOFLAGS=-modcacherw

create_module() {
	mkdir "$work/$1"
	cd "$work/$1"
	export GOBIN="$work/$1/bin"
	go mod init example.com/user 2>/dev/null
	cp "$root/examples/hello/main.go" .
}

run_bucketreplay() {
	echo '203.0.113.9 - - [02/Jan/2027:10:00:00 +0000] "GET / HTTP/1.1" 200 1' | "$GOBIN/bucketreplay" -limit 1/s >/dev/null
}

# Runs the install commands of the page $1, with the clone in place of /path/to/tokenbucket.
run_documented_commands() {
	grep -E "$install_pattern" "$clone/$1" | sed -E "s|/path/to/[a-z]+|$clone|" >"$work/commands"
	create_module "$(basename "$1")"
	sh -e "$work/commands"
	if grep -q '^go mod edit' "$work/commands"; then
		go build -o hello .
		# A package with dependencies needs only the same commands.
		cp "$root"/examples/server/*.go . && rm ./*_test.go
		sh -e "$work/commands"
		go build -o server .
	fi
	if grep -q '^go install' "$work/commands"; then
		run_bucketreplay
	fi
	echo "ok: the commands in $1"
}

install_version() {
	create_module "$1"
	export GOMODCACHE="$work/$1-cache"
	go get "$module@$version"
	go build -o hello .
	go install "$module/cmd/bucketreplay@$version"
	run_bucketreplay
	echo "ok: go get and go install from a $1"
}

clone=$work/clone
install_pattern='^go (mod edit|mod tidy|install)'
git clone --quiet "$work/origin.git" "$clone"
pages=$(git -C "$clone" grep -lE "$install_pattern" -- README.md docs)
for page in $pages; do
	(run_documented_commands "$page")
done

(
	export GOPROXY="$dependencies" GONOPROXY="$module" GIT_ALLOW_PROTOCOL=file:https
	export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$work/origin.git.insteadOf" GIT_CONFIG_VALUE_0="https://$module"
	install_version git-url
)

# The go command made a module zip from the git URL, laid out as a proxy serves it.
mkdir -p "$work/proxy/$module"
cp -R "$work/git-url-cache/cache/download/$module/@v" "$work/proxy/$module/"
(
	export GOPROXY="file://$work/proxy,$dependencies" GONOPROXY=none
	install_version zip
)
