PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint bench bench-compile bench-interpreter opinfo fuzz fuzz-files

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-compile: $(READY)
	$(BIN)/python -m benchmarks.compile_time

bench-interpreter: $(READY)
	$(BIN)/python -m benchmarks.interpreter

opinfo: $(READY)
	$(BIN)/python -m tests.opinfo $(ARGS)

fuzz: $(READY)
	$(BIN)/python -m tests.random_programs $(ARGS)

fuzz-files: $(READY)
	MUTATIONS=20000 $(BIN)/python -m pytest -q tests/graph/test_mutated_input.py $(ARGS)
