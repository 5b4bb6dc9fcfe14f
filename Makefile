PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Modules are compiled as they are first imported: compiling all of them takes half of the install's time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test libraries lint compile gpu clean

demo: $(READY)
	$(BIN)/python examples/gnn_demo.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

libraries: $(READY)
	$(BIN)/python -m pip install --quiet --no-compile -e '.[libraries]'
	$(BIN)/python -m pytest -q -m libraries

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

compile: $(READY)
	$(BIN)/python -m pytest -q -n auto --every-launch tests/ops/test_compiled_code.py

gpu: $(READY)
	PYTHON=$(BIN)/python benchmarks/gpu.sh

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -e '.[dev]'
	touch $@

clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache .hypothesis .import_linter_cache
