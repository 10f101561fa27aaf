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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # PyTorch's CUDA build and the toolchains outgrow what a runner has free.
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # No GPU here: the kernels run on the emulator.
      - run: make test
        env:
          PIP_NO_CACHE_DIR: "1"
      # The tests compile only what they run. This compiles the other kernels, and puts each through the gates.
      - run: make wheel
      # From the same cubins.
      - run: sudo apt-get update && sudo apt-get install --yes gcc-aarch64-linux-gnu
      - run: make wheel PLATFORM=aarch64
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: build/dist/tilewright-*.whl
          if-no-files-found: error
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-aarch64
          path: build/dist/aarch64/tilewright-*.whl
          if-no-files-found: error
