PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

.PHONY: demo test test-slow lint docs wheel-check

demo: .venv/installed
	$(BIN)/snn-deploy demo

test: .venv/installed-dev
	$(PYTEST) --dist loadfile -m "not slow"

# These lie in a few files, so whole files would not balance the two workers.
test-slow: .venv/installed-dev
	$(PYTEST) --dist worksteal -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python docs/support.py
	$(BIN)/python docs/reference.py
	$(BIN)/python tests/manual/tutorial.py --update

wheel-check: .venv/installed-dev
	.ci/check-wheel

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; torch makes this take a few minutes"
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed tests/peers.txt tests/profiler/peers.txt
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps --requirement tests/peers.txt --requirement tests/profiler/peers.txt
	touch $@
