# Each target sets up its own environment in .venv.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-native

# Train a character model on the source of Python's standard library, and print a sample.
demo: .venv/.installed
	rm -rf runs/demo
	$(BIN)/sampan train language-model --steps 500 --out runs/demo \
		"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"/*.py
	$(BIN)/sampan generate runs/demo --prompt "def " --length 600 --temperature 0.7

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2

# What `make test` runs on NumPy or leaves out to save time, with every kernel built.
test-native: .venv/.installed-dev
	SAMPAN_TEST_NATIVE=1 $(BIN)/pytest -n 2

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed
