PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2

.PHONY: run test lint

run: .venv/installed
	$(BIN)/ropekit bench --quick

test: .venv/installed .vllm/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e '.[dev]'
	$(BIN)/pip install -q --no-deps timm  # Its torchvision would bring another torch. The tests do without.
	touch $@

# The plugin's tests run a real vLLM engine. vLLM pins another torch, so it stays out of .venv.
.vllm/installed: tests/requirements-vllm.txt | .venv/installed
	rm -rf .vllm
	$(BIN)/pip install -q --no-deps --target .vllm -r $<
	touch $@
