PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2
GPU_WORKERS ?= 16

OLDEST_TORCH := torch==2.10.0

.PHONY: run test test-gpu test-torch lint

run: .venv/installed
	$(BIN)/ropekit bench --quick

test: .venv/installed .vllm/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) --dist worksteal

# On one card, with the packages that $(PYTHON) has already. It installs and downloads nothing.
test-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("test-gpu: PyTorch finds no GPU")'
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
		TRITON_DISABLE_LINE_INFO=1 $(PYTHON) -m pytest -q -n $(GPU_WORKERS) --dist loadgroup --durations 10

# Each takes several GB, since PyPI's builds of torch bring CUDA. vLLM's tests need the torch of .venv.
test-torch: test-torch-oldest test-torch-newest

test-torch-%: .torch/%/installed
	OMP_NUM_THREADS=1 .torch/$*/bin/pytest -q -n $(WORKERS) --dist worksteal --ignore tests/integrations/test_vllm.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e '.[dev]'
	$(BIN)/pip install -q --no-deps timm  # Its torchvision would bring another torch. The tests do without.
	touch $@

.PRECIOUS: .torch/%/installed
.torch/%/installed: pyproject.toml
	$(PYTHON) -m venv .torch/$*
	.torch/$*/bin/pip install -q $(if $(filter oldest,$*),$(OLDEST_TORCH),--upgrade torch) -e '.[dev]'
	touch $@

# The plugin's tests run a real vLLM engine. vLLM pins another torch, so it stays out of .venv.
.vllm/installed: tests/requirements-vllm.txt | .venv/installed
	rm -rf .vllm
	$(BIN)/pip install -q --no-deps --target .vllm -r $<
	touch $@
