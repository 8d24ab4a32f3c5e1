# Each target sets up .venv first, so a fresh machine needs only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker has one core, on which idle threads of NumPy would spin.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

# Without its bytecode, every process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-release notebook lint docs bench

run: $(VENV)/.has-package
	$(BIN)/python -m xorjax.sweep --all $(ARGS)

test: $(VENV)/.has-extra-test
	$(PYTEST) -m "not slow and not release" $(ARGS)

test-slow: $(VENV)/.has-extra-test
	$(PYTEST) -m "slow and not release" $(ARGS)

test-release: $(VENV)/.has-extra-test
	$(PYTEST) -m release --ignore tests/manual/test_notebook.py $(ARGS)
	.ci/together ".ci/versions colab --whole" ".ci/versions newest --whole"

notebook: $(VENV)/.has-extra-test
	$(BIN)/python -m pytest tests/manual/test_notebook.py -k top_to_bottom $(ARGS)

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
