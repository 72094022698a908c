name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux (lavapipe), os: ubuntu-latest, backend: vulkan, python: "3.11" }
          - { name: Windows (WARP), os: windows-latest, backend: dx12, python: "3.12" }
          - { name: macOS (Metal), os: macos-latest, backend: metal, python: "3.13" }
    env:
      CERA_WGPU_BACKEND: ${{ matrix.backend }}
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes mesa-vulkan-drivers libvulkan1
      - run: pip install --editable ".[dev,server]"
      - run: cera-wgpu info
      - run: pytest -n auto
      - run: python scripts/run_examples.py

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint test-install
