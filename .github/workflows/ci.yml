name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The runners have no GPU. Both jobs compile the kernels, and neither runs them.
  build:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: checks
            command: .ci/run
          - name: wheel
            command: make wheel && make wheel-check
    steps:
      - name: Install what a checkout needs
        run: apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
      - run: ${{ matrix.command }}
      - if: matrix.name == 'wheel'
        uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error
