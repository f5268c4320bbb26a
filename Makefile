# Every target sets up .venv by itself. ARGS goes to its command, as in: make demo ARGS="--tokens 1,64"

PYTHON ?= python3
VENV ?= .venv
TRITONS ?= 3.6.0 3.7.1 3.8.0 3.9.0
NIBBLEMOE_PEERS ?= .peers
export NIBBLEMOE_PEERS

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
ENVIRONMENT := $(VENV)/.installed
PEERS := $(NIBBLEMOE_PEERS)/.fetched

.PHONY: demo test lint peers benchmark compile-check

# One layer, checked and timed: on the GPU if there is one, else on the CPU.
demo: $(ENVIRONMENT)
	$(BIN)/nibblemoe bench $(ARGS)

test: $(ENVIRONMENT)
	$(BIN)/python -m pytest $(ARGS)

lint: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Marlin, Humming and triton_kernels, from their official wheels.
peers: $(PEERS)

# Needs a GPU, and for Humming the CUDA toolkit's headers. The tables and the plot are written even if a check fails.
benchmark: $(PEERS)
	rm -f build/benchmark.json
	$(BIN)/python -m benchmarks.run --output build/benchmark.json $(ARGS); status=$$?; \
	if [ -f build/benchmark.json ]; then \
	  $(BIN)/python -m benchmarks.report build/benchmark.json --markdown build/benchmark.md --plot build/benchmark.png \
	  || status=1; \
	fi; exit $$status

# Every shipped kernel configuration under each Triton, since spills and races depend on the compiler. Needs no GPU.
compile-check: $(TRITONS:%=.tritons/%/.installed)
	@status=0; for version in $(TRITONS); do \
	  echo "triton $$version"; \
	  PYTHONPATH=$(CURDIR)/.tritons/$$version $(BIN)/python -m tools.compile_check --all $(ARGS) || status=1; \
	done; exit $$status

$(ENVIRONMENT): requirements-dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --requirement requirements-dev.txt --editable .
	touch $@

$(PEERS): benchmarks/peers/__init__.py benchmarks/peers/fetch.py | $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.peers.fetch
	touch $@

.tritons/%/.installed: | $(ENVIRONMENT)
	$(PIP) --no-deps --upgrade --target .tritons/$* triton==$*
	touch $@
