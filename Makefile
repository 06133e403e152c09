PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-cluster lint

demo: $(VENV)/.installed
	$(BIN)/jfeat demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -m slow

test-cluster: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet s3fs
	$(BIN)/pytest -m slow -rsP tests/test_cluster.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]' $(PINS)
	touch $@ $(VENV)/.installed
