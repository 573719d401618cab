name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Let offline sandboxes mount in their namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  # These runners have no engine for Linux containers, and the emulator needs an offline sandbox.
  other-hosts:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - run: uv run fleet-rlm --help
      - run: uv run pytest --noconftest -o addopts= tests/project/test_other_hosts.py
      - name: Run code in an offline sandbox
        if: runner.os == 'macOS'
        run: uv run fleet-rlm daytona-smoke --provider offline --repo .
