PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench check-install

demo: .venv/base
	$(BIN)/marl-envs run vmas/navigation --envs 128 --workers 2 --frames 51200 --max-steps 100 --seed 0

test: .venv/installed
	$(BIN)/python -m pytest -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks

# Slow: installs the wheel, the git URL and each extra into new environments. CHECKS picks some.
check-install:
	$(PYTHON) tests/check_install.py $(CHECKS)

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

# The tools, and every simulator that the tests use.
.venv/installed: .venv/base
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
