PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-crowded mutants lint bench

demo: $(VENV)/core-installed
	$(BIN)/python examples/crash_and_resume.py

test: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n 2

test-crowded: .venv-crowded/installed
	.venv-crowded/bin/python -m pytest -n 2 tests/crowded tests/behaviour tests/functions tests/test_docs.py

mutants: $(VENV)/dev-installed
	$(BIN)/python -m tests.mutants

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev-installed .venv-peers/installed
	$(BIN)/python -m benchmarks.compare --peers .venv-peers/bin/python
	$(BIN)/python -m benchmarks.scale

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-crowded/installed: pyproject.toml
	$(PYTHON) -m venv .venv-crowded
	.venv-crowded/bin/python -m pip install --quiet --editable '.[crowded]'
	touch $@
