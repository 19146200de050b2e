name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # The command needs a glibc as late as that of the Linux that builds it.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - if: runner.os == 'Linux'
        run: scripts/build-wheels "$(uname -m)"
      - if: runner.os != 'Linux'
        run: pip install "maturin>=1.9,<2" && maturin build --release --locked --strip --out dist
      - name: Build the command, and train the digits with it
        run: |
          cargo install --locked --path crates/cli --root command
          command/bin/anfora train examples/digits/model.anf --data examples/digits/digits.csv \
            --epochs 20 --lr 0.003 --holdout 0.2 --out runs/digits
          # An artifact's files lose their permissions, but those in an archive keep them.
          cp LICENSE-* command/bin
          tar -czf "dist/anfora-$RUNNER_OS-$RUNNER_ARCH.tar.gz" -C command/bin .
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist
      # The GPU's tests need NVRTC, and run in the other workflow.
      - run: cargo test --locked --no-fail-fast --workspace --exclude anfora-cuda --exclude anfora-bench --exclude anfora-fuzz --exclude anfora-python

  test:
    needs: build
    # One system's failure does not keep the others' wheels from being tested.
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, windows-2025]
        versions:
          - { python: "3.10", torch: "2.11" }
          - { python: "3.15", torch: "2.16" }
        include:
          - { os: ubuntu-22.04, versions: { python: "3.12", torch: "2.16" } }
          - { os: ubuntu-22.04, versions: { python: "3.13", torch: "2.16" } }
          - { os: ubuntu-22.04, versions: { python: "3.14", torch: "2.11" } }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions.python }}
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist
      - run: PYTHON=python scripts/test-wheel dist/*.whl ${{ matrix.versions.torch }}

  package:
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo package --locked
      - name: Build a program against the installed C library
        run: |
          scripts/install-c "$RUNNER_TEMP/prefix"
          PKG_CONFIG_PATH="$RUNNER_TEMP/prefix/lib/pkgconfig" pkg-config --cflags --libs anfora |
            xargs cc -o "$RUNNER_TEMP/train" crates/capi/examples/train.c
