PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-long lint benchmark validate gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fieldflow run configs/quickstart.yaml

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m "not slow and not long"

test-long: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m "long and not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/pip install --quiet --editable ".[benchmark]"
	$(BIN)/python -m scripts.benchmark $(PARTS)

validate: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m slow
	$(BIN)/python scripts/validate.py

gpu-check: install
	$(BIN)/python scripts/gpu_check.py
