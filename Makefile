BIN     ?= bin
DIST    ?= dist
PREFIX  ?= /usr/local
ARCHES  ?= amd64 arm64
VERSION ?= $(shell install/packages/version.sh)
SEED    ?= 1

# How long `make fuzz` runs each target, and how many parts of 5,000 calls `make soak-model` runs.
FUZZTIME ?= 30s
PARTS    ?= 20

# The release whose speed and exported API later ones are held to.
RELEASED = e67ec0b

# For another machine: make build lite GOARCH=arm64
export CGO_ENABLED := 0
export GOARCH
# For every command alike, so that they share one build cache.
export GOFLAGS := $(GOFLAGS) -trimpath

# $(call compile,PACKAGE,TAGS,LINKER FLAGS)
compile = go build -tags urfave_cli_no_docs$(if $2,$(comma)$2) \
	-ldflags '-s -w -X stowage/driver/internal/commandline.Version=$(VERSION) $3' -o $@ $1
comma := ,

# The driver starts in its supervisor, which is written for these two architectures.
SUPERVISED = $(if $(filter amd64 arm64,$(shell GOARCH=$(GOARCH) go env GOARCH)),-E stowage/driver/internal/supervisor.entry)

# lint runs go vet, which takes minutes, so the tests do not.
# Tests are compiled as the user, and only those that mount are run as root.
SUDO          = $(if $(filter 0,$(shell id -u)),,sudo)
AS_ROOT       = -count=1 -vet=off -exec '$(SUDO) env "PATH=$(PATH)" CI=$(CI) STOWAGE_TEST_SEED=$(SEED) STOWAGE_TEST_SOAK=$(SOAK) STOWAGE_TEST_LOGS=$(STOWAGE_TEST_LOGS) STOWAGE_TEST_TOOLS=$(STOWAGE_TEST_TOOLS) STOWAGE_TEST_BIN=$(abspath $(BIN))'
list_tests    = $(shell go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{.TestImports}} {{.XTestImports}}{{end}}' ./... | grep $1 '\[.*stowage/tests/sandbox' | cut -d' ' -f1)
ROOT_TESTS    = $(call list_tests,)
UNIT_TESTS    = $(call list_tests,-v)

.PHONY: build lite install dist image push demo check api test test-programs e2e e2e-programs e2e-packages k8s-e2e k8s-e2e-programs soak soak-programs soak-nodes soak-model model-part soak-deps conformance bench bench-programs e2e-deps lint fuzz clean always

build: $(BIN)/stowage $(BIN)/stowage-kube
lite: $(BIN)/stowage-lite
test-programs: $(BIN)/stowage $(BIN)/stowage-lite $(BIN)/stowage-faults
e2e-programs: test-programs build $(BIN)/stowage-kube-faults $(BIN)/snapshot-controller
	go build -C tests/osdserver -o $(abspath $(BIN))/osdserver .
	go test -c -vet=off -tags guest -o $(BIN)/finder.test ./backends/internal/finder
	install -m 644 "$$(go list -m -f '{{.Dir}}' google.golang.org/api)/compute/v1/compute-api.json" $(BIN)
	GOARCH= go build -o $(BIN)/image ./install/image
	$(BIN)/image -bin $(BIN) -o $(BIN)/stowage.tar

e2e-packages:
	$(MAKE) dist ARCHES=$(shell go env GOHOSTARCH) DIST=$(BIN)/dist
	rm -rf $(BIN)/packages $(BIN)/installed && mv $(BIN)/dist/packages $(BIN) && rm -r $(BIN)/dist
	clone=$$(mktemp -d) && git clone --quiet . $$clone && $(MAKE) -C $$clone install SUDO= BIN=bin DESTDIR=$(abspath $(BIN))/installed; \
		status=$$?; rm -rf $$clone; exit $$status

$(BIN)/stowage: always
	$(call compile,.,,$(SUPERVISED))

$(BIN)/stowage-lite: always
	$(call compile,.,lite,$(SUPERVISED))

# It has no supervisor, so that a test finds the process that it started stopped.
$(BIN)/stowage-faults: always
	$(call compile,.,faults)

# It never opens storage itself, so it needs no vendor's SDK.
$(BIN)/stowage-kube: always
	$(call compile,./driver/kube,lite)
	ln -sf stowage-kube $(BIN)/kubectl-stowage

$(BIN)/stowage-kube-faults: always
	$(call compile,./driver/kube,lite$(comma)faults)

$(BIN)/snapshot-controller: always
	$(call compile,./tests/internal/cluster/snapshotcontroller)
	cat "$$(go list -m -f '{{.Dir}}' github.com/kubernetes-csi/external-snapshotter/client/v8)"/config/crd/snapshot.*.yaml >$(BIN)/snapshot-crds.yaml

$(BIN)/completion: always
	mkdir -p $@
	GOARCH= go run -tags urfave_cli_no_docs,lite . completion bash >$@/stowage
	GOARCH= go run -tags urfave_cli_no_docs,lite . completion zsh >$@/_stowage

install: build lite $(BIN)/completion
	$(SUDO) install -D -t '$(DESTDIR)$(PREFIX)/bin' $(BIN)/stowage $(BIN)/stowage-lite $(BIN)/stowage-kube
	$(SUDO) ln -sf stowage-kube '$(DESTDIR)$(PREFIX)/bin/kubectl-stowage'
	$(SUDO) install -D -m 644 -t '$(DESTDIR)$(PREFIX)/share/bash-completion/completions' $(BIN)/completion/stowage
	$(SUDO) install -D -m 644 -t '$(DESTDIR)$(PREFIX)/share/zsh/site-functions' $(BIN)/completion/_stowage

dist: $(BIN)/completion
	rm -rf $(DIST)/packages && mkdir -p $(DIST)/packages
	set -e; for arch in $(ARCHES); do \
		$(MAKE) build lite GOARCH=$$arch BIN=$(DIST)/$$arch; \
		install/packages/build.sh $(VERSION) $$arch $(DIST)/$$arch $(BIN)/completion $(DIST)/packages; \
	done
	cd $(DIST)/packages && sha256sum stowage* >SHA256SUMS

# With restic in it: make image RESTIC=FILE
image: build lite
	GOARCH= go run ./install/image -bin $(BIN) -restic '$(RESTIC)' -o $(DIST)/stowage.tar

push: build lite
	GOARCH= go run ./install/image -bin $(BIN) -restic '$(RESTIC)' -push '$(or $(IMAGE),$(error say where: make push IMAGE=REGISTRY/stowage:TAG))'

# This is often a first build, with an empty cache. So the compiler collects garbage less often,
# and leaves out the debugging information that the linker would drop.
demo: export GOGC = 400
demo: export GOFLAGS += -gcflags=all=-dwarf=false
demo: $(BIN)/stowage-lite
	$(SUDO) unshare --mount tests/demo.sh $(BIN)/stowage-lite

# What needs no root comes first. The tests that repeat calls by the hundred, or at every step, are left to `make test`.
check: KERNELFLAGS = -skip 'AtEveryStep|AtAnyWrite|NoDevice|FitTheModel|AnyTree|AnyFactor'
check test: test-programs api
	RAPID_SEED=$(SEED) RAPID_CHECKS=2000 go test -vet=off $(UNIT_TESTS)
	go test $(AS_ROOT) -timeout 30m -parallel 4 $(KERNELFLAGS) $(ROOT_TESTS)

api:
	tests/api/check.sh

# Packages start in the order given. The slowest come first, so that none is left to run alone at the end.
e2e: e2e-programs e2e-packages
	go test $(AS_ROOT) -tags e2e -timeout 40m -parallel 4 $(TESTFLAGS) $(addprefix ./tests/e2e/,storage . operating clouds csi sharedfs backup moving lvm ...)

# Without optimisation, Kubernetes' suite compiles in a fraction of the time.
k8s-e2e-programs: e2e-programs
	go test -C tests/k8ssuite -c -vet=off -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o $(abspath $(BIN))/k8ssuite.test .
	go build -C tests/k8ssuite -gcflags='all=-N -l -dwarf=false' -o $(abspath $(BIN))/ginkgo github.com/onsi/ginkgo/v2/ginkgo

k8s-e2e: k8s-e2e-programs
	go test $(AS_ROOT) -tags e2e,soak -timeout 6h -v ./tests/e2e/external $(TESTFLAGS)

soak: SOAK = 1
soak: e2e-programs soak-nodes soak-model
	go test $(AS_ROOT) -tags e2e,soak -timeout 3h -parallel 4 -run 'Model|AtEveryStep|PowerLoss|AnyTree|AtItsLimits|NBDInAGuest|RBDConformance' $(TESTFLAGS) ./tests/kernel ./tests/e2e/storage
	go test $(AS_ROOT) -tags e2e,soak -timeout 1h -parallel 4 $(TESTFLAGS) ./tests/e2e/moving
	go test $(AS_ROOT) -tags e2e,soak -timeout 12h -parallel 4 $(TESTFLAGS) ./tests/e2e/sharedfs
	go test $(AS_ROOT) -tags e2e,soak -timeout 12h -parallel 4 $(TESTFLAGS) ./tests/e2e/lvm
	go test $(AS_ROOT) -tags e2e,soak -timeout 1h -run 'KillingTheAgent|AdoptedWithTheirSecrets' $(TESTFLAGS) ./tests/e2e

# Each part has its own seed, counting from SEED.
soak-model: test-programs build
	set -e; for seed in $$(seq $(SEED) $$(($(SEED) + $(PARTS) - 1))); do $(MAKE) --no-print-directory model-part SEED=$$seed; done

model-part:
	go test $(AS_ROOT) -tags e2e -timeout 1h -parallel 4 -v ./tests/e2e/model -calls 5000

soak-programs: lite
	$(MAKE) lite GOARCH=arm64 BIN=$(BIN)/arm64

soak-nodes: soak-programs
	go test $(AS_ROOT) -tags e2e,soak -timeout 2h $(TESTFLAGS) ./tests/e2e/nodes

soak-deps: e2e-deps
	$(SUDO) env "PATH=$(PATH)" STOWAGE_TEST_TOOLS=$(STOWAGE_TEST_TOOLS) tests/e2e/nodes/deps.sh

# Against a real account, from one of its machines: make conformance POOL=FILE
conformance:
	go test -count=1 -vet=off -v -timeout 2h -tags account -exec '$(SUDO) unshare --mount' ./tests/account -pool '$(abspath $(POOL))'

bench-programs: test-programs $(BIN)/empty $(BIN)/released-stowage

$(BIN)/released-stowage:
	source=$$(mktemp -d) && git archive $(RELEASED) | tar -xC $$source && $(MAKE) -C $$source bin/stowage lite BIN=bin VERSION=$(RELEASED) && \
		cp $$source/bin/stowage-lite $@-lite && cp $$source/bin/stowage $@; status=$$?; rm -rf $$source; exit $$status

$(BIN)/empty: always
	$(call compile,./tests/e2e/speed/empty)

bench: e2e-programs bench-programs
	go test $(AS_ROOT) -tags e2e -timeout 60m -p 1 -run '^$$' -bench . -benchtime 1x $(TESTFLAGS) ./tests/e2e/...

e2e-deps:
	$(SUDO) env "PATH=$(PATH)" STOWAGE_TEST_TOOLS=$(STOWAGE_TEST_TOOLS) tests/deps.sh

# golangci-lint's cache holds the paths of the checkout that filled it, so another one would get that checkout's findings.
lint: export GOLANGCI_LINT_CACHE = $(abspath $(BIN))/lint-cache
lint:
	go vet -tags e2e,soak,faults,account,guest ./...
	golangci-lint run
	cd tests/osdserver && golangci-lint run --fast-only # the other linters would analyse a second Kubernetes
	cd tests/k8ssuite && golangci-lint fmt --diff # and any linter would download a third
	cd tests/osdserver/losetup && golangci-lint run
	shellcheck .ci/run $(shell git ls-files '*.sh')

# go test fuzzes one target at a time. By default it may spend a minute on shrinking each new input, and so try almost none.
fuzz:
	set -e; git grep --untracked -o '^func Fuzz\w*' -- '*_test.go' | while IFS=': ' read -r file _ target; do \
		go test -vet=off -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 100x "./$$(dirname $$file)" </dev/null; \
	done

clean:
	rm -rf $(BIN) $(DIST)
