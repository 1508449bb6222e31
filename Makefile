PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LINKED := fusion features classifiers cnn_plugin configs

.PHONY: demo test lint docs

demo: $(VENV)/.lean
	$(BIN)/emovote demo

test: lint docs
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/.dev $(LINKED:%=emovote/%)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p emovote

docs: $(VENV)/.dev $(LINKED:%=emovote/%)
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lean: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[torch,dask,serve,dev,docs]"
	touch $@ $(VENV)/.lean

# mypy and mkdocstrings cannot follow setuptools' package-dir, so they read the top-level directories through symlinks.
$(LINKED:%=emovote/%):
	ln -s ../$(@F) $@
