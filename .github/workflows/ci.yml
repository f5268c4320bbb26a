# The runners have no GPU, so the GPU tests are skipped here. CONTRIBUTING.md says when to run them by hand.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run
          - make test-transformers
          - make test-vllm
          - make test-families
          - make test-adapters
          - make test-interpreter
          - make test-architectures
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}

  # Every tile of every kernel is too slow for each change. test-architectures compiles one of each kernel.
  compile-check:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        triton: [3.6.0, 3.7.1, 3.8.0, 3.9.0] # the Makefile's TRITONS
        arch: [80, 86, 89, 90, 100, 120]
    # This pair has the one known spill, which docs/architecture.md describes.
    continue-on-error: ${{ matrix.triton == '3.9.0' && matrix.arch == 100 }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make compile-check TRITONS=${{ matrix.triton }} ARGS="--arch ${{ matrix.arch }}"
