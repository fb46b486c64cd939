PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
PYTEST = -m pytest -q -n 2 --dist worksteal $(ARGS)

.PHONY: demo test test-all test-versions test-oldest test-newest test-large lint
.PHONY: bench bench-compile bench-interpreter bench-launch bench-growth bench-instructions
.PHONY: bench-choices bench-serving audit audit-versions bench-model gpu-visit bench-estimates sweep opinfo opinfo-captured fuzz fuzz-files

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python $(PYTEST)

# With every case of the tests that `make test` only samples.
test-all: $(READY)
	$(BIN)/python $(PYTEST) --all-cases

# The suite at both ends of the supported versions. Each environment takes about 6 GB.
test-versions:
	$(MAKE) --keep-going --jobs=1 test-oldest test-newest

.venvs/oldest: VERSIONS := "torch==2.11.*" "torchvision==0.26.*" "triton==3.6.*"
.venvs/newest: VERSIONS := --upgrade --upgrade-strategy eager
.PHONY: .venvs/oldest .venvs/newest
.venvs/oldest .venvs/newest:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --editable ".[dev]" $(VERSIONS)

test-oldest test-newest: test-%: .venvs/%
	.venvs/$*/bin/python -m triweld doctor
	.venvs/$*/bin/python $(PYTEST)

test-large: $(READY)
	$(BIN)/python -m pytest -q tests/codegen_triton/large_in_full.py $(ARGS)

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

bench-launch: $(READY)
	$(BIN)/python -m benchmarks.launch

bench-growth: $(READY)
	$(BIN)/python -m benchmarks.growth

bench-instructions: $(READY)
	$(BIN)/python -m benchmarks.instructions $(ARGS)

bench-estimates: $(READY)
	$(BIN)/python -m benchmarks.estimates $(ARGS)

bench-choices: $(READY)
	$(BIN)/python -m benchmarks.choices $(ARGS)

bench-serving: $(READY)
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-model: $(READY)
	$(BIN)/python -m benchmarks.time_model $(ARGS)

audit: $(READY)
	$(BIN)/python -m benchmarks.audit $(ARGS)

audit-versions: .venvs/oldest .venvs/newest
	.venvs/oldest/bin/python -m benchmarks.audit $(ARGS)
	.venvs/newest/bin/python -m benchmarks.audit $(ARGS)

gpu-visit: $(READY)
	$(BIN)/python -m benchmarks.gpu_visit $(ARGS)

sweep: $(READY)
	$(BIN)/python -m tests.sweep $(ARGS)

opinfo: $(READY)
	$(BIN)/python -m tests.opinfo $(ARGS)

opinfo-captured: $(READY)
	$(BIN)/python -m tests.opinfo --mode grad --captured $(ARGS)
	$(BIN)/python -m tests.opinfo --mode grad --captured --inputs edges $(ARGS)

fuzz: $(READY)
	$(BIN)/python -m tests.random_programs $(ARGS)

fuzz-files: $(READY)
	MUTATIONS=20000 $(BIN)/python -m pytest -q tests/graph/text/test_mutated_input.py $(ARGS)
