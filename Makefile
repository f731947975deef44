PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# The two ends of what the package supports.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
ENGINE_TESTS = tests/engine tests/workers tests/system tests/releases

.PHONY: demo test test-versions test-windows bench soak

demo: $(VENV)/installed-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

test-versions: $(VENV)-oldest/installed $(VENV)-newest/installed
	$(VENV)-oldest/bin/pytest -q $(ENGINE_TESTS)
	$(VENV)-newest/bin/pytest -q $(ENGINE_TESTS)

# Needs wine and micromamba. On Windows itself: python -m pytest tests/windows
test-windows:
	tests/windows/python-under-wine -m pytest -q tests/windows

# For some workloads only: make bench ARGS="engine.tiny images"
bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/installed-test
	FEEDLINE_SOAK=500 $(BIN)/pytest -q tests/engine/test_soak.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time, with torch, that takes minutes."
	$(BIN)/pip install -c constraints.txt -e ".[$*]"
	touch $@

$(VENV)-oldest/installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -e ".[engine-test]" "torch==2.6.*" "numpy==1.26.*"
	touch $@

$(VENV)-newest/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --upgrade -e ".[engine-test]" torch numpy
	touch $@
