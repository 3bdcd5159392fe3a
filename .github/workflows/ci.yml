name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # .ci/run installs Debian's chromium as root.
    container: python:3.15-bookworm
    timeout-minutes: 40
    env:
      # Kimi's and MiMo's files cannot be fetched here, so the tests that need them skip.
      TURNWRIGHT_TEST_STRICT: ""
    steps:
      - uses: actions/checkout@v5
      # scripts/test installs llama-server with micromamba.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          generate-run-shell: false
      - run: bash .ci/run
