GOLANGCI_LINT_VERSION := v2.16.0
GOLANGCI_LINT := .tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
BENCHSTAT_VERSION := v0.0.0-20260929162123-406019bb8b68
BENCHSTAT := .tools/benchstat-$(BENCHSTAT_VERSION)/benchstat

MODULES := . verify examples/recipes bench/peers
HOOKS := -tags tokenbucket_hooks

SETS ?= $(if $(BENCH),custom,headline)
SERVERS ?= oldest-redis redis valkey
RELEASE ?= a234a08
FUZZTIME ?= 2m
SOAKTIME ?= 10m
RESULTS = .results/$(if $(filter headline,$(SETS)$(ROWS)),headline,latest).txt
REPORT = $(BENCHSTAT) -format csv -table '' -ignore pkg $(RESULTS) 2>/dev/null | go run ./bench/internal/report

.PHONY: help demo test verify lint portability test-servers check-install compatibility fuzz soak mutants bench chart

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: ## show the limiters at work, in a few seconds
	@go run ./examples/demo

test: ## run the tests with the race detector, on a real Redis or Valkey if one can be had
	server=$$(scripts/redis-server.sh) && TOKENBUCKET_REDIS_SERVER=$$server go test -race ./...

verify: ## check linearizability, forced interleavings, properties and the recipes
	go test -C verify -race $(HOOKS) . -rapid.seed 1 -rapid.checks 300
	go test -C examples/recipes -race ./...

lint: $(GOLANGCI_LINT) ## run go vet and golangci-lint on every module
	set -e; for module in $(MODULES); do (cd $$module; go mod tidy -diff; go vet $(HOOKS) ./...; \
		$(CURDIR)/$(GOLANGCI_LINT) run --build-tags tokenbucket_hooks); done
	go vet ./...
	$(GOLANGCI_LINT) run --build-tags purego

portability: ## test with purego, on 386 and on arm64 (needs qemu-user); build for darwin, windows and wasm
	go test -short -tags purego ./...
	GOARCH=386 go test -short ./...
	GOARCH=386 go test -C verify $(HOOKS) . -rapid.seed 1
	GOARCH=arm64 go test -short -exec qemu-aarch64 ./...
	GOARCH=arm64 go test -C verify -exec qemu-aarch64 $(HOOKS) . -rapid.seed 1 -histories 50
	GOOS=darwin GOARCH=arm64 go vet ./...
	GOOS=windows go vet ./...
	GOOS=js GOARCH=wasm go vet ./...

test-servers: ## run the Redis tests on each of SERVERS, from conda-forge (needs micromamba)
	set -e; for name in $(SERVERS); do server=$$(scripts/redis-server.sh $$name); $$server --version; \
		TOKENBUCKET_REDIS_SERVER=$$server go test -count 1 ./redisbucket ./examples/server; done

check-install: ## run the install commands in the docs on the last commit, and go get it from a git URL and a module zip
	scripts/check-install.sh

compatibility: ## test against the examples and Redis values of commit RELEASE (needs the git history)
	server=$$(scripts/redis-server.sh) && TOKENBUCKET_REDIS_SERVER=$$server go test -count 1 ./internal/testing/compatibility -release $(RELEASE)

fuzz: ## run each fuzz target for FUZZTIME
	set -e; for package in $$(go list ./...); do for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz'); do \
		go test -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) $$package; done; done

soak: ## flood a map from 256 goroutines for SOAKTIME, while its limit changes
	go test -C verify -v -run TestSoak -timeout 0 . -soak $(SOAKTIME)

mutants: ## apply mutants one at a time, and require the tests to kill each
	server=$$(scripts/redis-server.sh) && TOKENBUCKET_REDIS_SERVER=$$server go test -C verify -v -run TestMutants -timeout 0 . -mutate

bench: $(BENCHSTAT) ## time the headline rows beside other libraries; or SETS=all, SETS=work, BENCH=Bucket/admit
	@mkdir -p $(dir $(RESULTS))
	scripts/bench.sh $(SETS) > $(RESULTS) || { tail -n 20 $(RESULTS); exit 1; }
	@$(REPORT) $(if $(filter headline,$(SETS)),-rows bench/headline.txt) $(if $(ROWS),| grep -v 'not measured')

chart: $(BENCHSTAT) ## redraw the README's chart from the last make bench of the headline rows
	$(REPORT) -chart > .results/chart.svg && mv .results/chart.svg docs/chart.svg

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

$(BENCHSTAT):
	GOBIN=$(CURDIR)/$(@D) go install golang.org/x/perf/cmd/benchstat@$(BENCHSTAT_VERSION)
