PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that CI tests with. Any from 2.0.1 on works.
TORCH ?= torch==2.13.0

.PHONY: install demo test test-slow lint api benchmark

install: $(VENV)/installed

demo: install
	$(BIN)/ipu-t5 demo

test: $(VENV)/installed-for-development
	$(BIN)/python -m pytest -m "not slow" --numprocesses 2 --dist worksteal

test-slow: $(VENV)/installed-for-development
	$(BIN)/python -m pytest -m slow --numprocesses 2 --dist worksteal

lint: $(VENV)/installed-for-development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: $(VENV)/installed-for-development
	$(BIN)/python docs/write_api.py

benchmark: $(VENV)/installed-for-development
	$(BIN)/pip install --quiet ctranslate2
	$(BIN)/python benchmarks/train.py
	$(BIN)/python benchmarks/decode.py
	$(BIN)/python benchmarks/latency.py

# On Linux, PyPI's torch brings several GB of CUDA libraries. Without a GPU, take a CPU build: one that pip
# already knows of, or else the one on PyTorch's own index.
$(VENV)/has-torch:
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet '$(TORCH)'; \
	else \
		$(BIN)/pip install --quiet '$(TORCH)+cpu' 2>/dev/null \
		|| $(BIN)/pip install --quiet --retries 1 --index-url https://download.pytorch.org/whl/cpu '$(TORCH)' \
		|| $(BIN)/pip install --quiet '$(TORCH)'; \
	fi
	touch $@

$(VENV)/installed: $(VENV)/has-torch setup.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-for-development: $(VENV)/has-torch setup.cfg
	$(BIN)/pip install --quiet --editable '.[test,lint,benchmark]'
	touch $@ $(VENV)/installed
