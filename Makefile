PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP) --constraint constraints.txt
# The oldest libraries have wheels only for the oldest Python.
LOWEST_PYTHON ?= python3.11
LOWEST ?= $(VENV)/lowest
BENCH ?= outputs/bench
DEVICE ?= cuda
# Or mamba, or conda.
CONDA ?= micromamba
LLAMA_CPP := $(abspath $(VENV))/llama.cpp
# Apart, since beside llama.cpp it would load that one's ggml, and crash.
OLLAMA := $(abspath $(VENV))/ollama
# Last, so that their other programs hide none of the system's.
WITH_ENGINES := PATH="$$PATH:$(OLLAMA)/bin:$(LLAMA_CPP)/bin"
# Each worker has a core, and takes whole runs of tests, so that few fixtures are built twice.
ONE_THREAD := OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1
PYTEST := pytest -q -n auto --dist worksteal

.PHONY: demo test test-all test-lowest test-gpu lint hooks benchmarks

demo: $(VENV)/.demo  ## Give SmolLM2-135M a Ukrainian tokenizer
	$(BIN)/tokengraft run workflows/demo.yaml

test: $(VENV)/.dev  ## Tiny models only
	$(ONE_THREAD) $(BIN)/$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev $(LLAMA_CPP)/bin/llama-tokenize $(OLLAMA)/bin/ollama  ## Also pretrained models, llama.cpp, Ollama, several processes, a clean install and the lowest versions
	$(WITH_ENGINES) $(ONE_THREAD) $(BIN)/$(PYTEST)
	$(MAKE) test-lowest

# With torch's plainest kernels too, so that a test which hinges on one CPU's rounding shows itself.
test-lowest: $(LOWEST)/constraints.txt  ## The quick tests, with every library at its declared lower bound
	ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=AVX2 MKL_CBWR=COMPATIBLE $(ONE_THREAD) $(LOWEST)/bin/$(PYTEST) -m "not slow"

test-gpu: $(VENV)/.demo  ## Every stage on CUDA against the CPU, kill and resume, and the memory estimate
	$(BIN)/python benchmarks/device.py --device $(DEVICE)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

hooks: $(VENV)/.dev  ## Lint before each commit
	$(BIN)/pre-commit install

# The demo's extra holds the Ukrainian text.
benchmarks: $(VENV)/.demo  ## Build the corpora in BENCH from their public sources, then measure every mode and method, which takes hours on a CPU
	$(BIN)/python benchmarks/prepare.py $(BENCH)
	$(BIN)/python benchmarks/quality.py $(BENCH)
	$(BIN)/python benchmarks/translation.py $(BENCH)
	$(BIN)/python benchmarks/results.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(LLAMA_CPP)/bin/llama-tokenize: | $(BIN)/python
	$(CONDA) create --yes --quiet --prefix $(LLAMA_CPP) --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'

$(OLLAMA)/bin/ollama: | $(BIN)/python
	$(CONDA) create --yes --quiet --prefix $(OLLAMA) --override-channels --channel conda-forge 'ollama=0.24.0=cpu*'

$(LOWEST)/constraints.txt: pyproject.toml
	$(LOWEST_PYTHON) -m venv $(LOWEST)
	sed -nE '/^dependencies/,/^dev =/ s/.*"([A-Za-z0-9_-]+)>=([0-9.]+).*/\1==\2/p' $< > $@.new
	$(LOWEST)/bin/python $(PIP) --constraint $@.new --editable ".[dev]"
	mv $@.new $@

# One stamp for each extra.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

.PRECIOUS: $(BIN)/python
