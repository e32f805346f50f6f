PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: env demo test test-interop lint format generate fuzz benchmark

env: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: env
	$(BIN)/python docs/demo.py

test: env
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --quiet

test-interop: env
	$(BIN)/python -m pytest -m interop

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: env
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

generate: env
	$(BIN)/python -m docs.generate

SECONDS ?= 60
fuzz: env
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $(SECONDS)

benchmark: env
	$(BIN)/python -m benchmarks
