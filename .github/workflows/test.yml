# This workflow has not been run yet.
name: test

on: [push, pull_request]

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        versions: [oldest, newest]
        include:
          - {versions: oldest, python: "3.10", install: --constraint requirements/oldest.txt}
          - {versions: newest, python: "3.x", install: --upgrade}
    runs-on: ${{ matrix.os }}
    defaults:
      run: {shell: bash}
    env:
      PYTHONUTF8: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ${{ matrix.install }} --editable ".[plot]" --requirement requirements/quick.txt
      - run: python -m pytest --numprocesses 2 --quick
      # Renames, flushes and locks differ between the systems.
      - run: python -m pytest --numprocesses 2 tests/checkpoint/test_state_files.py

  everything:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test
        env:
          # PyPI's torch is built for CUDA, and on that the tests on the stand-in for a GPU are skipped.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
