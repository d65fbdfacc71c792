# `make demo` and `make test` each do their own set-up, in $(VENV). They need Python 3.11 or newer.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

# With a GPU: the newest torch, and a CUDA compiler for TileLang if the machine has none.
# Without: a release whose small CPU build pip prefers, from any index or folder that offers it.
ifneq ($(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),)
TORCH ?= torch>=2.11
COMPILER := $(if $(shell command -v nvcc),,'tilelang[nvcc]')
WORKERS ?= 0
else
TORCH ?= torch==2.13.0
# That build brings no Triton. Later releases take twice as long to compile our kernels.
TRITON := $(if $(filter Linux,$(shell uname)),'triton==3.6.*')
WORKERS ?= 2
endif

# The tests' tensors are small, so processes use the cores better than threads. A file stays in one process,
# which makes its fixtures once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile

# The oldest transformers that we support needs an older huggingface-hub, so the two get a folder.
# The newer hub's pytest plugin cannot load beside them.
OLDEST_TRANSFORMERS := transformers==5.17.0 'huggingface-hub>=1.5,<2'
OLDEST := $(VENV)/oldest-transformers

# vLLM pins much, so it gets an environment of its own. That also has the oldest TileLang that we support.
VLLM_RELEASE := vllm==0.36.0
VLLM := $(VENV)/vllm

# On that TileLang every kernel is traced, and the main ones of a served GQA model are compiled.
VLLM_TESTS := tests/vllm/test_server.py tests/vllm/test_models.py tests/vllm/test_plugin.py \
	tests/ops/test_launchers.py tests/test_kernels_compile.py \
	-k 'not sm_90a or block_attention or block_scores or codes or store or topk_filtered'

.PHONY: demo test test-vllm test-quick lint docs

demo: $(VENV)/.installed
	$(BIN)/sparse-attn demo

test: lint $(OLDEST)/.installed
	$(PYTEST)
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -p no:huggingface_hub tests/hf tests/evals tests/cli tests/distill
	$(MAKE) test-vllm

test-vllm: $(VLLM)/.installed
	OMP_NUM_THREADS=1 $(VLLM)/bin/python -m pytest --numprocesses $(WORKERS) --dist loadfile $(VLLM_TESTS)

test-quick: $(VENV)/.installed-dev
	$(PYTEST) --quick

docs: $(VENV)/.installed-dev
	$(BIN)/python tools/api_reference.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	@echo 'Installing $(TORCH) and sparse-attn into $(VENV); the first time takes a few minutes.'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) '$(TORCH)' $(COMPILER) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) $(TRITON) --editable '.[dev]'
	touch $@

$(OLDEST)/.installed: Makefile $(VENV)/.installed
	rm -rf $(OLDEST)
	$(INSTALL) --no-warn-conflicts --target $(OLDEST) $(OLDEST_TRANSFORMERS)
	touch $@

$(VLLM)/.installed: Makefile pyproject.toml tools/vllm_requirements.py
	$(PYTHON) -m venv --clear $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-deps $(VLLM_RELEASE)
	$(VLLM)/bin/python tools/vllm_requirements.py > $(VLLM)/requirements.txt
	$(VLLM)/bin/pip install --quiet --no-warn-conflicts --requirement $(VLLM)/requirements.txt \
		'$(TORCH)' 'triton==3.9.*' hypothesis pytest pytest-xdist --editable .
	touch $@
