# `make bench` and `make test` set up .venv first. Pass options on with ARGS="...".
PYTHON ?= python3
BIN := .venv/bin
SETUP := pyproject.toml requirements-dev.txt scripts/setup_venv.py
CUDA_SOURCES = $(shell find src -name '*.cu' -o -name '*.cuh')

.PHONY: bench test lint format setup

bench: .venv/.installed
	$(BIN)/python -m warpsmith bench $(ARGS)

test: lint
	$(BIN)/python -m pytest $(ARGS)

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES) </dev/null
	$(BIN)/python -m mypy
	$(BIN)/python -c 'from importlinter.cli import lint_imports_command as lint; lint()'

format: setup
	$(BIN)/python -m ruff check --fix-only .
	$(BIN)/python -m ruff format .
	$(BIN)/clang-format -i $(CUDA_SOURCES)

setup: .venv/.installed-dev

.venv/.installed: $(SETUP)
	$(PYTHON) scripts/setup_venv.py
	@touch $@

.venv/.installed-dev: $(SETUP)
	$(PYTHON) scripts/setup_venv.py --dev
	@touch $@ .venv/.installed
