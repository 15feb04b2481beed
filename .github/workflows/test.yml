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

  everything:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test
