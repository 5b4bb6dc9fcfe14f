PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Modules are compiled as they are first imported, and kept: compiling all of them would double the install's time.
unexport PYTHONDONTWRITEBYTECODE
unexport PYTHONPATH

INSTALL := $(BIN)/python .ci/install.py --quiet

.PHONY: install demo test thorough libraries lint compile gpu clean

demo: install
	$(BIN)/python examples/gnn_demo.py
	$(BIN)/python examples/any_hardware.py

# Tests the wheel as a user has it, from a folder outside the checkout. Plain `pytest` tests src/.
test: install
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && cd "$$folder" && \
	"$(CURDIR)/$(BIN)/python" -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder \
		--installed -o pythonpath=. $(ARGS) "$(CURDIR)/tests" "$(CURDIR)/benchmarks/tests"

thorough: install
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "thorough and not gpu"

libraries: install
	$(INSTALL) -r pyproject.toml --extra libraries
	$(BIN)/python -m pytest -q -m libraries

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

compile: $(READY)
	$(BIN)/python -m pytest -q -n auto --every-launch -m "" tests/ops/test_compiled_*.py

gpu: install
	PYTHON=$(BIN)/python benchmarks/gpu.sh

install: $(READY)
	rm -rf .venv/wheel
	$(BIN)/python -m hatchling build --target wheel --directory .venv/wheel
	$(INSTALL) --no-deps --reinstall .venv/wheel/*.whl

# All that samebits and its tests depend on.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile uv
	$(INSTALL) -r pyproject.toml --extra dev
	touch $@

clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache .hypothesis .import_linter_cache
