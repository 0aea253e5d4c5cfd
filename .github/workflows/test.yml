name: test
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-slow]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Install what the tests of figures need
        run: sudo apt-get update -qq && sudo apt-get install -qq --no-install-recommends fonts-noto-cjk poppler-utils
      - run: make ${{ matrix.target }}
