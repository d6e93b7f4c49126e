PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ARGS ?= +experiment=flan_nf4
DEVICE ?= cuda

# Why an interpreter will not do, or nothing.
problem = $(shell $(1) runner/support.py 2>/dev/null || \
	echo "'$(1)' is no Python 3.11 to 3.13. Name one, as in: make run PYTHON=python3.12")
check_python = $(if $(call problem,$(1)),$(error $(call problem,$(1))))
# Keeps an environment that works. It stops before anything is made or downloaded.
create_venv = $(if $(call problem,$(1)/bin/python),$(call check_python,$(PYTHON))\
	$(PYTHON) -m venv --clear $(1) || { rm -rf $(1); exit 1; })
# test-cuda installs nothing. It takes PYTHON if that is given, or if there is no .venv.
HAS_VENV := $(and $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/.installed))
CUDA_PYTHON := $(if $(HAS_VENV),$(BIN)/python,$(PYTHON))

# The two ONNX Runtime packages overwrite each other's files, so one has to go first.
define use_gpu_runtime
if nvidia-smi -L 2>/dev/null | grep -q GPU; then \
	$(1)/pip uninstall -y onnxruntime onnxruntime-gpu && $(1)/pip install onnxruntime-gpu; fi
endef

# CTranslate2's wheel is built for CUDA 12, whichever version torch brings.
define add_cublas_12
if nvidia-smi -L 2>/dev/null | grep -q GPU; then $(1)/pip install nvidia-cublas-cu12; fi
endef

CONDA := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
export PATH := $(PATH):$(CURDIR)/.venv-llama/bin

.DEFAULT_GOAL := help
.PHONY: help install optimum peer engines llama guidellm reference run ui test test-slow test-cuda test-lowest lint

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(VENV)/.installed ## Create .venv and install the tested versions

# torch goes first, so that no other package chooses its build. pip makes no bytecode of an editable
# package, and under PYTHONDONTWRITEBYTECODE every worker would compile it again.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(call create_venv,$(VENV))
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/pip install -c constraints.txt -e '.[ctranslate2,dev,openvino,ray,submitit]'
	$(call use_gpu_runtime,$(BIN))
	$(call add_cublas_12,$(BIN))
	$(BIN)/python -m compileall -q runner
	touch $@

optimum: .venv-optimum/.installed ## Build the second environment that optimization=optimum needs

.venv-optimum/.installed: pyproject.toml constraints.txt constraints-optimum.txt
	$(call create_venv,.venv-optimum)
	.venv-optimum/bin/pip install -c constraints.txt torch
	.venv-optimum/bin/pip install -c constraints-optimum.txt -e '.[optimum]'
	$(call use_gpu_runtime,.venv-optimum/bin)
	touch $@

peer: .venv-peer/.installed ## Build the environment of optimum-benchmark, for benchmarks/peer.py

.venv-peer/.installed: constraints.txt constraints-optimum.txt
	$(call create_venv,.venv-peer)
	.venv-peer/bin/pip install -c constraints.txt torch
	.venv-peer/bin/pip install -c constraints-optimum.txt optimum-benchmark==0.6.0
	touch $@

engines: .venv-engines/.installed ## Build the environment of the engines in benchmarks/peers.py

# OpenVINO GenAI needs exactly the openvino of its own version.
.venv-engines/.installed: constraints.txt
	$(call create_venv,.venv-engines)
	grep -v ^openvino constraints.txt > .venv-engines/constraints.txt
	.venv-engines/bin/pip install -c .venv-engines/constraints.txt torch
	.venv-engines/bin/pip install -c .venv-engines/constraints.txt ctranslate2 gguf onnx-ir \
		onnxruntime-genai openvino-genai sentencepiece transformers
	touch $@

llama: .venv-llama/.installed ## Install conda-forge's llama-server for the CPU, in .venv-llama/bin

.venv-llama/.installed:
	$(if $(CONDA),,$(error llama-server comes from conda-forge. Install micromamba, mamba or conda))
	rm -rf .venv-llama
	$(CONDA) create -y -q -p $(CURDIR)/.venv-llama --override-channels -c conda-forge 'llama.cpp=*=cpu*'
	touch $@

guidellm: .venv-guidellm/.installed ## Build the environment of guidellm, for benchmarks/load_peer.py

.venv-guidellm/.installed: constraints.txt
	$(call create_venv,.venv-guidellm)
	.venv-guidellm/bin/pip install -c constraints.txt torch
	.venv-guidellm/bin/pip install guidellm==0.8.1
	touch $@

reference: install ## Measure the results in reference/ again, on this machine
	$(BIN)/python -m benchmarks.reference

run: install ## Compare FLAN-T5 small in NF4 and FP32, or run ARGS="..."
	$(BIN)/python -m runner $(ARGS)

ui: install ## Browse the results in MLflow
	$(BIN)/python -m runner ui

test: install ## Run the quick tests
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow'

test-slow: install optimum llama ## Run the tests that need Chromium, llama-server, a second environment, a compile or many processes
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

test-cuda: ## Run the CUDA tests and a job of each kind, offline. DEVICE=cpu rehearses it
	@$(call check_python,$(CUDA_PYTHON))$(CUDA_PYTHON) tests/run_cuda.py $(DEVICE)

test-lowest: .venv-lowest/.installed ## Run the main job on the lower bounds in pyproject.toml
	.venv-lowest/bin/python -m pytest -v tests/lowest_bounds.py

.venv-lowest/.installed: pyproject.toml
	$(call create_venv,.venv-lowest)
	sed -nE 's/.*"([a-z][a-z0-9-]*)>=([0-9.]+).*/\1==\2/p' $< > .venv-lowest/bounds.txt
	.venv-lowest/bin/pip install -c .venv-lowest/bounds.txt torch
	.venv-lowest/bin/pip install -c .venv-lowest/bounds.txt -e '.[ctranslate2]' pytest
	touch $@

lint: install ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
