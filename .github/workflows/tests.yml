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
        target: [test, test-slow, test-examples, test-notebooks docs, test-wheel, test-newest, test-oldest]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
