PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
NBVAL := $(PYTEST) --nbval-lax --nbval-current-env --nbval-cell-timeout 120
CORE := $(sort $(wildcard notebooks/0*.ipynb notebooks/10_*.ipynb))
LATER := $(filter-out $(CORE),$(sort $(wildcard notebooks/*.ipynb)))

.PHONY: setup lab demo test test-slow test-hub lint notebooks exercises slides cluster cluster-down

# pip compiles every package but an editable one. Where Python writes no bytecode, as in many containers,
# each kernel and node server would compile the kit again.
setup: .venv/.ready
	@$(BIN)/python -m compileall -q hpcai_kit

.venv/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=/path/to/python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

lab: setup
	$(BIN)/hpcai lab

demo: setup
	$(BIN)/hpcai demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow and not hub"
	$(NBVAL) $(CORE)

test-slow: setup
	$(PYTEST) -m slow
	$(NBVAL) $(LATER)

# A real JupyterHub on the practice cluster. It needs root.
test-hub: setup
	$(BIN)/pytest tests/hub

# Refresh the outputs that notebooks/ keep.
notebooks: setup
	$(BIN)/python -m hpcai_kit.course.refresh

# Make exercises/ from solutions/.
exercises: setup
	$(BIN)/python -m hpcai_kit.course.exercises

slides: setup
	$(BIN)/python -m hpcai_kit.course.slides

cluster:
	tests/cluster/up.sh .cluster

cluster-down:
	tests/cluster/down.sh .cluster
