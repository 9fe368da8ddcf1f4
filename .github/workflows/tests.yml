name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test
      - run: make test-sweeps
      - run: make test-kernels
        if: ${{ !cancelled() }}

  # tests/unsupported.py leaves out what a system cannot run, and tests of Triton skip where it is not installed.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, extras: "net,dev" } # Apple silicon
          - { runner: ubuntu-24.04-arm, extras: "net,dev" }
          - { runner: windows-2025, extras: dev } # hivemind has no build for Windows
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    env:
      OMP_WAIT_POLICY: passive # the test processes share the cores
    steps:
      - name: Keep line endings as they are
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          python -m venv .venv
          bin=.venv/bin
          [ "$RUNNER_OS" != Windows ] || bin=.venv/Scripts
          "$bin/python" -m pip install --no-cache-dir --constraint constraints.txt --editable ".[${{ matrix.extras }}]"
          echo "$GITHUB_WORKSPACE/$bin" >> "$GITHUB_PATH"
      - run: potluck doctor
      - run: python -m pytest -q -n 2 --dist loadgroup
