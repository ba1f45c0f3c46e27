PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that CI tests with. Any from 2.0.1 on works.
TORCH ?= torch==2.13.0
# With --no-compile, Python compiles a module when it is first imported, and most installed modules never are.
COMPILE ?= --compile
INSTALL := install --quiet $(COMPILE)
DEVELOPMENT := --editable '.[test,lint,benchmark]'
BUILD_INPUTS := setup.cfg setup.py $(wildcard requirements/* ipu_t5/nn/kernels/csrc/*.[ch])

.PHONY: install install-dev demo test test-slow lint api benchmark gpu-check

install: $(VENV)/installed

install-dev: $(VENV)/installed-for-development

demo: install
	$(BIN)/ipu-t5 demo

test: install-dev
	$(BIN)/python -m pytest -m "not slow" --numprocesses 2 --dist worksteal

test-slow: install-dev
	$(BIN)/python -m pytest -m slow --numprocesses 2 --dist worksteal

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

api: install-dev
	$(BIN)/python docs/write_api.py

benchmark: install-dev
	$(BIN)/pip install --quiet ctranslate2
	$(BIN)/python benchmarks/train.py
	$(BIN)/python benchmarks/decode.py
	$(BIN)/python benchmarks/drafts.py --model_dir runs/disfl_qa
	$(BIN)/python benchmarks/latency.py

# It installs nothing, since a machine with a GPU often has its own torch and no network.
gpu-check:
	$(if $(wildcard $(VENV)/installed-for-development),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(OPTIONS)

# On Linux, PyPI's torch brings several GB of CUDA libraries. Without a GPU, take a CPU build: one that pip
# already knows of, or else the one on PyTorch's own index.
$(VENV)/has-torch:
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip $(INSTALL) '$(TORCH)'; \
	else \
		$(BIN)/pip $(INSTALL) '$(TORCH)+cpu' 2>/dev/null \
		|| $(BIN)/pip $(INSTALL) --retries 1 --index-url https://download.pytorch.org/whl/cpu '$(TORCH)' \
		|| $(BIN)/pip $(INSTALL) '$(TORCH)'; \
	fi
	touch $@

$(VENV)/installed: $(VENV)/has-torch $(BUILD_INPUTS)
	$(BIN)/pip $(INSTALL) --editable .
	touch $@

# uv is much quicker than pip, but doesn't read pip's settings. So it is told pip's index, and pip takes over if it fails.
$(VENV)/installed-for-development: $(VENV)/has-torch $(BUILD_INPUTS)
	$(BIN)/pip $(INSTALL) uv
	index=$${PIP_INDEX_URL:-$$($(BIN)/pip config get global.index-url 2>/dev/null)}; \
	$(BIN)/uv pip $(INSTALL) --python $(BIN)/python --reinstall-package ipu_t5 \
	$${index:+--default-index "$$index"} $(DEVELOPMENT) \
	|| $(BIN)/pip $(INSTALL) $(DEVELOPMENT)
	touch $@ $(VENV)/installed
