PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test bench soak

demo: $(VENV)/installed-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

# For some workloads only: make bench ARGS="engine.tiny images"
bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/installed-test
	FEEDLINE_SOAK=500 $(BIN)/pytest -q tests/engine/test_soak.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
