# Each target installs the tools that it lacks: see scripts/with-tools and docs/contributors/development.md.

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
RELEASE := $(TARGET)/release/witgate
DIST := $(TARGET)/dist
PAGE := host/cli/src/verbs/report/page
BIOME := --indent-style=space --line-width=120 $(PAGE) typescript-sdk host/cli/scaffold/typescript host/cli/scaffold/*/typescript

ARCH ?= $(subst x86_64,amd64,$(subst aarch64,arm64,$(shell uname -m)))

CONTROL_PLANE := etcd kube-apiserver kube-controller-manager kubectl helm
BUILD := scripts/with-tools rust --
RUN := scripts/with-tools rust $(CONTROL_PLANE) --
TEST := scripts/with-tools rust $(CONTROL_PLANE) opa helm3 helm4 bwrap wasmtime componentize-py npm docker-registry cosign oras geckodriver --
NODE := scripts/with-tools rust $(CONTROL_PLANE) kube-scheduler kube-proxy kubelet curl node --
LINT := scripts/with-tools rust fmt clippy shellcheck helm ruff mypy componentize-py biome tsc npm --

# Selecting the same packages everywhere selects the same features, so that nothing is built twice.
HOST := --locked --workspace
GUESTS := --locked --workspace --manifest-path engines/Cargo.toml --target-dir "$(TARGET)/guests"

.PHONY: help demo test test-node test-cases build static dist image cluster bench fuzz lint format generate
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F : '{ printf "make %-11s %s\n", $$1, $$2 }'

demo: ## Tour the main job on a local control plane
	$(RUN) cargo test $(HOST) --test demo

# Most end-to-end tests wait more than they compute.
test test-cases: export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 3)))

test: ## Run every test that needs no root, the demo included
	$(TEST) cargo test $(GUESTS) --no-fail-fast
	$(TEST) cargo test $(HOST) --no-fail-fast

test-node: export WITGATE_IMAGE := $(abspath $(IMAGE))
test-node: export WITGATE_RELEASE := $(abspath $(FROM))
test-node: ## As root, run the image on a real node: the test build, or the archive IMAGE=path
	@test "$$(id -u)" = 0 || { echo "make test-node needs root, to give the node a range of user IDs" >&2; exit 2; }
	@why=$$(unshare --user --map-root-user --net --mount --pid --fork --mount-proc true 2>&1) || \
	  { echo "this host cannot make the node's user, network, mount and PID namespaces: $$why" >&2; exit 2; }
	$(NODE) cargo test $(HOST) --test node -- $(if $(FROM),--include-ignored)

test-cases: export WITGATE_CASES := $(abspath $(or $(CASES),$(WITGATE_CASES)))
test-cases: ## Check against the reference cases in CASES=path
	@test -d "$$WITGATE_CASES" || { echo "usage: make test-cases CASES=path" >&2; exit 2; }
	$(TEST) cargo test $(GUESTS) --no-fail-fast --tests -- --ignored cases::
	$(TEST) cargo test $(HOST) --no-fail-fast --tests -- --ignored cases::

build: ## Build target/release/witgate
	$(BUILD) cargo build --locked --release -p witgate

static:
	$(foreach architecture,$(ARCH),scripts/static $(architecture) "$(TARGET)" &&) true

dist: static ## Put a statically linked binary and the packaged chart into target/dist
	scripts/with-tools helm -- helm package charts/witgate --destination "$(DIST)"

image: static ## Write the image as the OCI archive target/dist/witgate-image.tar, for ARCH='amd64 arm64' or this machine
	scripts/image $(foreach architecture,$(ARCH),"$(DIST)/$(architecture)/witgate") "$(DIST)/witgate-image.tar"

cluster: ## Run a local cluster with witgate until interrupted, and write a kubeconfig into DIR=path
	@test -n "$$DIR" || { echo "usage: make cluster DIR=path" >&2; exit 2; }
	$(RUN) cargo build --locked --release -p witgate -p witgate-tests --bin witgate --example cluster
	WITGATE_BIN="$(RELEASE)" exec $(RUN) "$(TARGET)/release/examples/cluster" "$$DIR"

bench: ## Run the benchmarks, or only the sections in BENCH='name ...'
	scripts/with-tools rust $(CONTROL_PLANE) opa -- cargo bench $(HOST) --bench speed -- $(BENCH)

fuzz: export WITGATE_FUZZ_SECONDS := $(or $(FUZZ_SECONDS),20)
fuzz: ## Run each fuzz target for FUZZ_SECONDS=20
	$(TEST) cargo test $(GUESTS) --no-fail-fast --tests -- fuzz::
	$(TEST) cargo test $(HOST) --no-fail-fast --tests -- fuzz::

lint: ## Check formatting, and lint with warnings denied
	$(LINT) cargo fmt --all --check
	$(LINT) cargo fmt --all --check --manifest-path engines/Cargo.toml
	$(LINT) shellcheck .ci/run scripts/*
	$(LINT) scripts/lint-python
	$(LINT) biome ci --error-on-warnings $(BIOME)
	$(LINT) tsc --project $(PAGE)
	$(LINT) scripts/lint-typescript
	$(LINT) helm lint --strict --quiet charts/witgate
	$(LINT) cargo clippy $(GUESTS) --all-targets -- -D warnings
	$(LINT) cargo clippy $(GUESTS) --target wasm32-unknown-unknown -- -D warnings
	$(LINT) cargo clippy $(HOST) --all-targets -- -D warnings
	$(LINT) cargo clippy $(HOST) --test node -- -D warnings

format: ## Format both workspaces, the TypeScript, and the page of `witgate report`
	$(LINT) biome format --write $(BIOME)
	$(LINT) cargo fmt --all
	$(LINT) cargo fmt --all --manifest-path engines/Cargo.toml

generate: ## Rewrite the chart's CRDs, the manual's references, Rego's capabilities and the table of Kubernetes' types
	BLESS=1 $(BUILD) cargo test $(GUESTS) --test engine generated
	BLESS=1 $(BUILD) cargo test $(HOST) --bins --test crds generated
	BLESS=1 $(TEST) cargo test $(HOST) --test admission mutation::types
