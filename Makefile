PYTHON ?= python3
# torchft has no build for a later one. The variable lets pyenv find it, and is otherwise unused.
OLDEST_PYTHON ?= env PYENV_VERSION=3.13 python3.13
BIN := .venv/bin
OLDEST_BIN := .venv-3.13/bin

.PHONY: setup demo test test-torchft lint bench fuzz reference
.PHONY: check-wheel check-installs check-oldest check-tritons

setup: .venv/installed

# uv unpacks PyTorch's gigabytes several times faster than pip, and once for both environments.
.venv/installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --editable ".[dev]"
	touch $@

.venv-3.13/installed: .venv/installed
	$(OLDEST_PYTHON) -m venv --without-pip .venv-3.13
	$(BIN)/uv pip install --quiet --python .venv-3.13 --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/thinwire demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# What `make test` skips for want of torchft.
test-torchft: .venv-3.13/installed
	$(OLDEST_BIN)/pytest --numprocesses 2 -m torchft tests/elastic tests/gpu/test_elastic.py tests/test_docs.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `make bench ONLY="ddp loss"` runs some of them.
bench: setup
	$(BIN)/uv pip install --quiet --python .venv --editable ".[bench]"
	$(BIN)/python -m benchmarks $(ONLY)

# `make fuzz ARGS="packets --seed 1"` runs one fuzzer on other cases.
fuzz: setup
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

reference: .venv-3.13/installed
	PYTHONPATH=tests $(OLDEST_BIN)/python -m support.reference > docs/reference.md

check-tritons: .venv-3.13/installed
check-oldest: PYTHON = $(OLDEST_PYTHON)

# Each installs into fresh environments outside the checkout; see docs/install.md.
check-wheel check-installs check-oldest check-tritons:
	PYTHON="$(PYTHON)" tests/install/check $(@:check-%=%)
