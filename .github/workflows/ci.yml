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
  ubuntu:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, python: "3.11" }
          - { runner: ubuntu-24.04, python: "3.14" }
          - { runner: ubuntu-24.04-arm, python: "3.13" }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Allow the user namespaces that bubblewrap needs
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      # In a sandbox, root has no power over the runner's home folder.
      - name: Copy the checkout for root
        run: sudo cp --recursive . /srv/checkout
      - name: Check and test
        run: sudo --set-home env PYTHON="$(command -v python)" /srv/checkout/.ci/run --allow-skips

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: ./dev check
      - run: ./dev example
      # Tests in the other folders may take Linux for granted.
      - run: >-
          ./dev test tests/model tests/protocol tests/cli/test_gate.py
          tests/session/test_attempt.py tests/session/test_fixtures.py tests/session/test_gathering_hooks.py
