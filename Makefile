PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-all lint benchmarks

demo: $(VENV)/.demo  ## Give SmolLM2-135M a Ukrainian tokenizer
	$(BIN)/tokengraft run workflows/demo.yaml

test: $(VENV)/.dev  ## Tiny models only
	$(BIN)/pytest -q -n auto -m "not slow"

test-all: $(VENV)/.dev  ## Also pretrained models, several processes and a clean install
	$(BIN)/pytest -q -n auto

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/.benchmarks  ## make benchmarks BENCH=folder
	$(BIN)/python benchmarks/quality.py $(BENCH)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

.PRECIOUS: $(BIN)/python
