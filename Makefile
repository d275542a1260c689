BIN     ?= bin
DIST    ?= dist
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
SEED    ?= 1

# For another machine: make build lite GOARCH=arm64
export CGO_ENABLED := 0
export GOARCH

# $(call compile,PACKAGE,TAGS)
compile = go build -trimpath -tags urfave_cli_no_docs$(if $2,$(comma)$2) \
	-ldflags '-s -w -X stowage/driver/cli.version=$(VERSION)' -o $@ $1
comma := ,

# Tests are compiled as the user, and only those that mount are run as root.
SUDO          = $(if $(filter 0,$(shell id -u)),,sudo)
AS_ROOT       = -count=1 -exec '$(SUDO) env "PATH=$(PATH)" CI=$(CI) STOWAGE_TEST_LOGS=$(STOWAGE_TEST_LOGS) STOWAGE_TEST_KUBERNETES=$(STOWAGE_TEST_KUBERNETES) STOWAGE_TEST_BIN=$(abspath $(BIN))'
list_tests    = $(shell go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{.TestImports}} {{.XTestImports}}{{end}}' ./... | grep $1 '\[.*stowage/tests/sandbox' | cut -d' ' -f1)
ROOT_TESTS    = $(call list_tests,)
UNIT_TESTS    = $(call list_tests,-v)

.PHONY: build lite demo test test-programs e2e e2e-deps lint fuzz clean always

build: $(BIN)/stowage
lite: $(BIN)/stowage-lite
test-programs: build lite $(BIN)/stowage-faults

$(BIN)/stowage: always
	$(call compile,.)

$(BIN)/stowage-lite: always
	$(call compile,.,lite)

$(BIN)/stowage-faults: always
	$(call compile,.,faults)

demo: build
	$(SUDO) unshare --mount tests/demo.sh $(BIN)/stowage

test: test-programs
	RAPID_SEED=$(SEED) RAPID_CHECKS=2000 go test $(UNIT_TESTS)
	go test $(AS_ROOT) $(ROOT_TESTS)

e2e: test-programs
	go test $(AS_ROOT) -tags e2e -timeout 25m -p 1 -parallel 4 $(TESTFLAGS) ./tests/e2e/...

e2e-deps:
	$(SUDO) env "PATH=$(PATH)" tests/deps.sh

lint:
	go vet -tags e2e,faults ./...
	golangci-lint run
	shellcheck .ci/run $(shell git ls-files '*.sh')

fuzz:
	go test -run '^$$' -fuzz FuzzKey -fuzztime 30s ./backends
	go test -run '^$$' -fuzz FuzzOptions -fuzztime 30s ./driver/flex

clean:
	rm -rf $(BIN) $(DIST)
