# `make bench` and `make test` set up .venv first. Pass options on with ARGS="...".
PYTHON ?= python3
BIN := .venv/bin
# One more than the cores, since many tests wait for child processes.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
SETUP := pyproject.toml requirements-dev.txt scripts/setup_venv.py
CUDA_SOURCES = $(shell find src -name '*.cu' -o -name '*.cuh')

# Tools run through Python, since one borrowed from another environment has no script in .venv.
CLANG_FORMAT := $(BIN)/python -c 'import clang_format; clang_format.clang_format()'
LINT_IMPORTS := $(BIN)/python -c 'import importlinter.cli as cli; cli.lint_imports_command()'

.PHONY: bench test quick lint format setup

bench: .venv/.installed
	$(BIN)/python -m warpsmith bench $(ARGS)

test: lint
	@# The tests start hundreds of processes, and the judge's write no bytecode of their own.
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n $(WORKERS) --maxprocesses 12 $(ARGS)

quick: setup
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -q -rfE -m "not slow and not gpu" $(ARGS)

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(CLANG_FORMAT) --dry-run --Werror $(CUDA_SOURCES) </dev/null
	$(BIN)/python -m mypy
	$(LINT_IMPORTS)

format: setup
	$(BIN)/python -m ruff check --fix-only .
	$(BIN)/python -m ruff format .
	$(CLANG_FORMAT) -i $(CUDA_SOURCES)

setup: .venv/.installed-dev

.venv/.installed: $(SETUP)
	$(PYTHON) scripts/setup_venv.py
	@touch $@

.venv/.installed-dev: $(SETUP)
	$(PYTHON) scripts/setup_venv.py --dev
	@touch $@ .venv/.installed
