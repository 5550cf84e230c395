name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # The manual shows the notebooks' outputs, so one job runs them for both.
        target:
          - test
          - test-slow
          - test-examples
          - test-notebooks docs
          - test-wheel
          - test-newest
          - test-oldest
          - accelerator ARGS=--brief
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # A compiled program is for one kind of processor. Nothing prunes the cache, so each month starts a new one.
      - id: cache
        run: echo "kind=$(date +%Y-%m)-$(grep -m1 ^flags /proc/cpuinfo | md5sum | cut -c1-8)" >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v5
        with:
          path: .jax_cache
          key: jax/${{ matrix.target }}/${{ steps.cache.outputs.kind }}/${{ github.sha }}
          restore-keys: jax/${{ matrix.target }}/${{ steps.cache.outputs.kind }}/
      - run: make ${{ matrix.target }}
