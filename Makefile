PYTHON ?= python3
BIN := .venv/bin
TRAINERS := trl skyrl verl
INSTALL := -m pip install --quiet --no-compile --constraint constraints.txt
PARALLEL_PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo install-all test test-all test-system test-real-engines test-trainers test-compatibility chaos lint bench

demo: .venv/runtime-installed
	$(BIN)/rollout demo

install-all: .venv/dev-installed .venv-openenv/installed $(TRAINERS:%=.venv-%/installed)

test: .venv/dev-installed
	$(PARALLEL_PYTEST) tests/unit tests/integration -m "not external" $(ARGS)

test-all: test test-system test-real-engines test-trainers test-compatibility

test-system: .venv/dev-installed .venv-openenv/installed
	$(PARALLEL_PYTEST) tests/unit tests/integration tests/system -m "(external or system) and not real_engine" $(ARGS)

# These run in one process, so that they share one vLLM.
test-real-engines: .venv/dev-installed
	$(BIN)/pytest tests/integration tests/real_engines -m real_engine $(ARGS)

test-trainers: .venv/dev-installed $(TRAINERS:%=.venv-%/installed)
	for name in $(TRAINERS); do \
	  ROLLOUT_TEST_SERVICE_PYTHON=$(CURDIR)/$(BIN)/python .venv-$$name/bin/pytest tests/trainers/test_$$name*.py $(ARGS) || exit; \
	done

test-compatibility: .venv/dev-installed
	tests/compatibility/run

chaos: .venv/dev-installed
	$(BIN)/python -m benchmarks.chaos $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks.standard $(ARGS)
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.agent

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable '.[local]'
	touch $@

# The tests use trl's templates and trainers, peft's adapters and mistral-common's vocabulary, but not their dependencies.
.venv/dev-installed: .venv/runtime-installed
	$(BIN)/python $(INSTALL) --editable '.[dev]'
	$(BIN)/python $(INSTALL) --no-deps trl peft mistral-common
	touch $@

# openenv and mcp 2 cannot be installed together.
.venv-openenv/installed:
	$(PYTHON) -m venv .venv-openenv
	.venv-openenv/bin/python -m pip install --quiet --no-compile openenv==0.10.0
	touch $@

# Each trainer has its own virtual environment, with the client but without the service.
$(TRAINERS:%=.venv-%/installed): .venv-%/installed: tests/trainers/install
	PYTHON=$(PYTHON) tests/trainers/install $*
	touch $@
