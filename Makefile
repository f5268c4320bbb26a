# Every target but benchmark-vllm sets up its environment by itself.
# ARGS goes to its command, as in: make demo ARGS="--tokens 1,64"

PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
WORKERS ?= 2
TRITONS ?= 3.6.0 3.7.1 3.8.0 3.9.0
NIBBLEMOE_PEERS ?= .peers
export NIBBLEMOE_PEERS
QUESTION ?= What is the capital of France?
export QUESTION

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
PIP := $(BIN)/python $(INSTALL)
# The workers share the cores, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
# The oldest transformers' huggingface_hub lacks the pytest plug-in that the one in .venv declares.
OLDEST_PYTEST := PYTHONPATH=$(CURDIR)/.transformers $(PYTEST) -p no:huggingface_hub
WHOLE_MODELS := tests/integrations/transformers tests/released/test_models.py tests/cli/test_generate.py tests/cli/test_chat.py
WHOLE_MODELS += tests/published/test_models.py tests/calibration/test_job.py
TRAINING := tests/integrations/transformers/lora tests/layers/test_backward.py tests/cli/test_training.py
ON_ARM := $(foreach name,bits block memory,tests/kernels/cpu/test_$(name).py) tests/layers/test_int8.py
ENVIRONMENT := $(VENV)/.installed
PEERS := $(NIBBLEMOE_PEERS)/.fetched
LLAMA_CPP := $(NIBBLEMOE_PEERS)/llama.cpp/.built
FLASHINFER := $(NIBBLEMOE_PEERS)/flashinfer_moe.so

.PHONY: demo answer test test-transformers test-families test-interpreter test-architectures test-vllm test-lm-eval lint peers compile-check
.PHONY: benchmark benchmark-ops benchmark-model benchmark-shards benchmark-cpu benchmark-serve benchmark-calibrate
.PHONY: benchmark-train benchmark-offload benchmark-vllm test-adapters test-arm llama-cpp flashinfer

# One layer, checked and timed: on the GPU if there is one, else on the CPU.
demo: $(ENVIRONMENT)
	$(BIN)/nibblemoe bench $(ARGS)

# A real model's answer. The first run downloads 2.7 GB; its experts are rounded to NVFP4 once, into build/.
answer: build/granite-nvfp4/config.json $(ENVIRONMENT)
	$(BIN)/nibblemoe generate build/granite-nvfp4 "$$QUESTION" $(ARGS)

build/granite-nvfp4/config.json: | $(ENVIRONMENT)
	mkdir -p build
	$(BIN)/nibblemoe quantize ibm-granite/granite-3.1-1b-a400m-instruct $(@D)

# WORKERS=0 runs the tests in one process.
test: $(ENVIRONMENT)
	$(PYTEST) $(ARGS)

# The tests of whole models again, under the oldest transformers that the package accepts.
test-transformers: .transformers/.installed
	$(OLDEST_PYTEST) $(WHOLE_MODELS) $(ARGS)

# Every family of both versions of transformers, where the two targets above take a few.
test-families: .transformers/.installed
	NIBBLEMOE_FAMILIES=all $(PYTEST) tests/integrations/transformers tests/calibration/test_families.py $(ARGS)
	NIBBLEMOE_FAMILIES=all $(OLDEST_PYTEST) tests/integrations/transformers tests/calibration/test_families.py $(ARGS)

# Adapters on every family of both versions of transformers, the backward pass under Inductor, and their benchmark.
test-adapters: .transformers/.installed
	NIBBLEMOE_ADAPTERS=all $(PYTEST) $(TRAINING) $(ARGS)
	NIBBLEMOE_ADAPTERS=all $(OLDEST_PYTEST) $(TRAINING) $(ARGS)

# The GPU's decoders in Triton's interpreter, where `test` takes a few cases. Needs no GPU.
test-interpreter: $(ENVIRONMENT)
	TRITON_INTERPRET=1 $(PYTEST) $(foreach name,fused generate choice,tests/integrations/transformers/test_$(name).py) $(ARGS)

# One of each GPU kernel, compiled for all six architectures, where `test` takes two. Needs no GPU.
test-architectures: $(ENVIRONMENT)
	NIBBLEMOE_ARCHITECTURES=all $(BIN)/python -m pytest tests/tools/test_compile_check.py $(ARGS)

# The CPU's kernels on ARM, with NEON in qemu-user. Needs Linux, qemu-aarch64 and micromamba.
# Left out: tests that compile another instruction set, or start a process.
test-arm: .arm/.installed
	PYTHONPATH=$(CURDIR)/.arm/packages:$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])') \
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 NIBBLEMOE_CPU_KERNEL=neon NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES= \
	qemu-aarch64 -cpu neoverse-n1 -L .arm/aarch64-conda-linux-gnu/sysroot \
	-E LD_LIBRARY_PATH=$(CURDIR)/.arm/lib \
	.arm/bin/python -m pytest $(ON_ARM) -k "not (avx or portable or wide or pytorch or scratch or outside or shared)" $(ARGS)

# The plug-in against vLLM's own classes, on the CPU. Run it whenever the plug-in or the layer's API changes.
test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest tests/integrations/vllm/real $(ARGS)

# `nibblemoe run` with the real lm-eval, on a small local task.
test-lm-eval: .lm-eval/.installed
	PATH="$(CURDIR)/.lm-eval/bin:$$PATH" PYTHONPATH=$(CURDIR)/.lm-eval $(BIN)/python -m pytest tests/cli/real $(ARGS)

lint: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Marlin, Humming and triton_kernels, from their official wheels.
peers: $(PEERS)

# FlashInfer's layer for Hopper, which `make benchmark ARGS="flashinfer flashinfer-fp8"` times. Needs nvcc, and no GPU.
flashinfer: $(FLASHINFER)

# llama.cpp for this processor, and Granite as its files. Needs CMake and a C++ compiler, and takes 5 GB.
llama-cpp: $(LLAMA_CPP)

# Needs a GPU, and for Humming the CUDA toolkit's headers. The tables and the plot are written even if a check fails.
benchmark: $(PEERS)
	rm -f build/benchmark.json
	$(BIN)/python -m benchmarks.run --output build/benchmark.json $(ARGS); status=$$?; \
	if [ -f build/benchmark.json ]; then \
	  $(BIN)/python -m benchmarks.report build/benchmark.json --markdown build/benchmark.md --plot build/benchmark.png \
	  || status=1; \
	fi; exit $$status

# These need a GPU too.
benchmark-ops: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.ops $(ARGS)

benchmark-model: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.model $(ARGS)

benchmark-offload: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.offload $(ARGS)

# In your own environment, which has both vLLM and nibblemoe installed: set PYTHON to its interpreter.
benchmark-vllm:
	$(PYTHON) -m benchmarks.engines $(ARGS)

benchmark-shards: $(ENVIRONMENT)
	mkdir -p build
	$(BIN)/python -m benchmarks.shards measure build/shards.json
	$(BIN)/python -m benchmarks.shards estimate build/shards.json $(ARGS)

# ARGS is layer, scaling or large; or with a checkpoint bf16 or busy, or after `make llama-cpp` decode, quality or sizes.
benchmark-cpu: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.cpu $(or $(ARGS),layer)

# One stream from `nibblemoe serve` against `model.generate`, on the GPU if there is one.
benchmark-serve: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.serve $(ARGS)

# Layers of Qwen3-30B's shape, on the GPU if there is one.
benchmark-calibrate: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.calibrate $(ARGS)

# LoRA on Qwen3-30B's shape: a layer, a training step and decoding. ARGS=--tiny runs on a CPU.
benchmark-train: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.train $(ARGS)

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

# Only torch brings its own dependencies: those that vLLM declares come to several gigabytes, and few are imported.
$(VLLM_VENV)/.installed: requirements-vllm.txt pyproject.toml
	test -x $(VLLM_VENV)/bin/pip || $(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python $(INSTALL) --no-compile --no-warn-conflicts $$(grep ^torch== requirements-vllm.txt)
	$(VLLM_VENV)/bin/python $(INSTALL) --no-compile --no-deps --requirement requirements-vllm.txt --editable .
	touch $@

.transformers/.installed: requirements-transformers.txt | $(ENVIRONMENT)
	rm -rf .transformers
	$(PIP) --no-deps --target .transformers --requirement requirements-transformers.txt
	touch $@

.lm-eval/.installed: requirements-lm-eval.txt | $(ENVIRONMENT)
	rm -rf .lm-eval
	$(PIP) --no-deps --no-compile --target .lm-eval --requirement requirements-lm-eval.txt
	touch $@

# Pure Python comes from .venv. PyPI's later builds of torch for ARM need CUDA's libraries.
.arm/.installed: requirements-dev.txt | $(ENVIRONMENT)
	rm -rf .arm
	micromamba create --quiet --yes --no-pyc --prefix $(CURDIR)/.arm --platform linux-aarch64 --channel conda-forge \
	  sysroot_linux-aarch64 libstdcxx python=$$($(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")')
	$(PIP) --no-deps --target .arm/packages --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
	  torch==2.10.0 $$($(BIN)/python -m pip freeze | grep -E '^(llvmlite|numba|numpy|safetensors)==')
	touch $@

$(LLAMA_CPP): benchmarks/cpu/build_llama.py | $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.cpu.build_llama
	touch $@

$(FLASHINFER): benchmarks/peers/build_flashinfer.py | $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.peers.build_flashinfer

$(PEERS): benchmarks/peers/__init__.py benchmarks/peers/fetch.py | $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.peers.fetch
	touch $@

.tritons/%/.installed: | $(ENVIRONMENT)
	$(PIP) --no-deps --upgrade --target .tritons/$* triton==$*
	touch $@
