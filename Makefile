PYTHON ?= $(shell command -v python3.14 || command -v python3)
VENV ?= .venv

.PHONY: run test lint reference

run: $(VENV)/core
	$(VENV)/bin/oofkit run titanic

test: $(VENV)/dev
	$(VENV)/bin/pytest -n 2

lint: $(VENV)/dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

reference: $(VENV)/dev
	$(VENV)/bin/python docs/reference.py > docs/reference.md

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/core
