PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench

setup: .venv/installed

.venv/installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/thinwire demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `make bench ONLY="ddp loss"` runs some of them.
bench: setup
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[bench]"
	$(BIN)/python -m benchmarks $(ONLY)
