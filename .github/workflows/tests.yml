name: tests

on: [push, pull_request]

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    env:
      PYTHONUTF8: "1" # for the tests' own files; test_systems.py checks ours without it
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: The README's test command
        shell: bash
        run: |
          command=$(grep -m1 '^python3 .*pytest$' README.md | tr -d '\r')
          if [ "$RUNNER_OS" = Windows ]; then
            command=${command//.venv\/bin/.venv\/Scripts}
            command=${command/python3/python}
          fi
          bash -c "$command"
