PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint site benchmark gpu

demo: $(VENV)/.installed
	$(BIN)/osrbench eval --method ggr

# On the CPU, whose results the tests expect bit for bit. The gpu target has the others.
test: $(VENV)/.installed-dev
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The manual comes first, because the site links to it only if it is there.
site: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict
	$(BIN)/osrbench leaderboard build

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

# In the current environment, so that it installs and downloads nothing. It needs pytest and hypothesis.
gpu:
	$(PYTHON) -m pytest -m gpu tests/training/test_gpu.py
	$(PYTHON) -m benchmarks steps augmentation loading birds

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --editable '.[dev]'
	touch $@
