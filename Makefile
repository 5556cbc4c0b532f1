PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One worker for each core, up to four: with its children, each may take 3 GB.
WORKERS ?= logical
PYTEST := $(BIN)/python -m pytest --numprocesses=$(WORKERS) --maxprocesses=4 --dist=worksteal
# The simulated device's tests have a run of their own. Either may select nothing, which is status 5.
BOTH = $(PYTEST) $(1) $(PYTEST_ARGS); a=$$?; $(PYTEST) $(1) --simulated $(PYTEST_ARGS); \
	case $$a$$? in 00|05|50) ;; *) exit 1;; esac

.PHONY: demo test test-all test-ecosystem test-gpu soak lint format api setup

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(call BOTH,-m "not slow")

test-all: setup
	$(call BOTH)

test-ecosystem: setup
	$(call BOTH,-m "ecosystem and not gpu" --no-skips)

# With no set-up, so that it also runs in a machine's own torch, with no network and no Julia.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m pytest -m gpu --need-gpu $(PYTEST_ARGS)

soak: setup
	$(BIN)/python -m pytest -s tests/governor/test_soak.py --full-soak $(PYTEST_ARGS)

JULIA_SOURCES := julia examples benchmarks

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools
	$(BIN)/fatou lint $(JULIA_SOURCES)
	$(BIN)/fatou format --check $(JULIA_SOURCES)

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/fatou format $(JULIA_SOURCES)

api: setup
	$(BIN)/python tools/api_page.py

setup: $(VENV)/installed
	$(BIN)/pybridge setup

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' || \
		{ echo "Python 3.11 to 3.14 is needed. Name one: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(VENV) || \
		{ echo "Install Python's venv module (Debian: python3-venv), then run make again."; exit 1; }
	$(BIN)/python -m pip install --editable ".[dev]" || \
		{ echo "pip failed; its reason is above. Mend that and run make again."; exit 1; }
	touch $@
