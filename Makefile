PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench gpu check-install

demo: .venv/base
	$(BIN)/marl-envs run mpe/simple_spread --envs 4096 --frames 4096000 --seed 0

test: .venv/installed
	$(BIN)/python -m pytest -n 2

# The benchmark worlds with more options, and assembled for CUDA.
test-slow: .venv/installed
	$(BIN)/python -m pytest -n 2 -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks

# Compares CUDA with the CPU, and then with JaxMARL. With no GPU, it says so and fails.
gpu: .venv/installed
	MARL_ENVS_TEST_DEVICE=cuda $(BIN)/python -m pytest tests/gpu
	$(BIN)/python -m benchmarks.gpu

# Slow: installs the wheel, the git URL and each extra into new environments. CHECKS picks some.
check-install:
	$(PYTHON) tests/check_install.py $(CHECKS)

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[numba]"
	touch $@

# The tools, and every simulator that the tests use. gymnax would hold Gymnasium at an old version,
# so it and JaxMARL come without their dependencies, which the `dev` extra names.
.venv/installed: .venv/base
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps jaxmarl gymnax
	touch $@
