PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0

.PHONY: setup demo test lint bench fuzz reference check-wheel check-installs check-oldest check-tritons

setup: .venv/installed

.venv/installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/thinwire demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `make bench ONLY="ddp loss"` runs some of them.
bench: setup
	$(BIN)/pip install --quiet $(TORCH) --editable ".[bench]"
	$(BIN)/python -m benchmarks $(ONLY)

# `make fuzz ARGS="packets --seed 1"` runs one fuzzer on other cases.
fuzz: setup
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

reference: setup
	PYTHONPATH=tests $(BIN)/python -m support.reference > docs/reference.md

check-tritons: setup

# Each installs into fresh environments outside the checkout; see docs/install.md.
check-wheel check-installs check-oldest check-tritons:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/install/check $(@:check-%=%)
