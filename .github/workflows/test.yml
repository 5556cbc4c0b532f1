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
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        julia: ["1.10", "1.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: julia-actions/setup-julia@v2
        with:
          version: ${{ matrix.julia }}
      - run: make lint
      - run: make test-all
      - name: Install the Julia packages that the integrations need
        run: |
          {
            echo "JULIA_PROJECT=$PWD/julia/test/ecosystem"
            echo "JULIA_CONDAPKG_BACKEND=Null"
            echo "JULIA_PYTHONCALL_EXE=$PWD/.venv/bin/python"
          } >> "$GITHUB_ENV"
          PYTHON="$PWD/.venv/bin/python" JULIA_CONDAPKG_BACKEND=Null \
            julia --project=julia/test/ecosystem -e 'using Pkg; Pkg.instantiate()'
      - run: make test-ecosystem
