# Each target sets up .venv first, so a fresh machine needs only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-slow notebook lint docs bench

run: $(VENV)/.has-package
	$(BIN)/python -m xorjax.sweep --all $(ARGS)

test: $(VENV)/.has-extra-test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-extra-test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow $(ARGS)

notebook: $(VENV)/.has-extra-test
	NOTEBOOK_SOURCE= $(BIN)/python -m pytest tests/test_notebook.py $(ARGS)

lint: $(VENV)/.has-extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.has-package
	$(BIN)/python docs/generate_keys.py

bench: $(VENV)/.has-extra-torch
	$(BIN)/python -m benchmarks.device $(ARGS)

$(VENV)/.has-package: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "xorjax needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.has-extra-%: $(VENV)/.has-package
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
