name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: 2.13.0 }
          - { python: "3.15", torch: 2.15.0 }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install torch==${{ matrix.torch }} --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -e '.[test]'
        env:
          PREFLIGHT_REQUIRE_LIBRARIES: "1"
      - run: pytest -n auto

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -e '.[dev]' --extra-index-url https://download.pytorch.org/whl/cpu
      - run: ruff check . && ruff format --check .
      - run: mypy --strict preflight checks
      - run: lint-imports

  virtual-gpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --no-cache-dir -e '.[test-cuda]'
      - run: pytest -n auto -m cuda_torch --no-skips

  wheel:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: tools/build_wheel.sh
      - name: Measure from the wheel on RHEL 8's glibc, with no compiler
        run: |
          docker run --rm -v "$PWD/dist:/dist:ro" -v "$PWD/examples:/examples:ro" almalinux:8 bash -euc '
            dnf install -y -q python3.11-pip
            python3.11 -m pip install -q --no-cache-dir /dist/*.whl torch==2.14.1
            preflight measure --gpu 4090 -- python3.11 /examples/upscaler.py --batch-size 4'
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist
