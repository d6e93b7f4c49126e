PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ARGS ?= +experiment=flan_nf4

.DEFAULT_GOAL := help
.PHONY: help install run ui test test-slow lint

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(VENV)/.installed ## Create .venv and install the tested versions

# torch goes first, so that no other package chooses its build.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

run: install ## Compare FLAN-T5 small in NF4 and FP32, or run ARGS="..."
	$(BIN)/python -m runner $(ARGS)

ui: install ## Browse the results in MLflow
	$(BIN)/python -m runner ui

test: install ## Run the quick tests
	$(BIN)/python -m pytest -n 2 -m 'not slow'

test-slow: install ## Run the tests that need Chromium, a second environment or a long compile
	$(BIN)/python -m pytest -n 2 -m slow

lint: install ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
