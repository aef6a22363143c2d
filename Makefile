PYTHON ?= python3
BIN := .venv/bin
PACKAGES := import sysconfig; print(sysconfig.get_path('purelib'))
OLDEST_TESTS := tests/core tests/env tests/transforms tests/collection/test_collector.py \
	tests/exports/test_to_benchmarl.py
# The GPU tests that need a second device and not CUDA itself. "npu" is a stand-in for one.
STAND_IN_TESTS := tests/gpu/test_two_devices.py tests/gpu/test_stacks.py \
	-k "not kernel and not vmas and not workers"

.PHONY: demo test test-slow test-oldest lint bench gpu gpu-tests gpu-bench check-install

demo: .venv/base
	$(BIN)/marl-envs run mpe/simple_spread --envs 4096 --frames 4096000 --seed 0

test: .venv/installed
	$(BIN)/python -m pytest -n 2
	MARL_ENVS_TEST_DEVICE=npu $(BIN)/python -m pytest -n 2 $(STAND_IN_TESTS)

# Further scenarios and options, every world assembled for CUDA, and the tests that take long.
test-slow: .venv/installed
	$(BIN)/python -m pytest -n 2 -m slow

# The lowest TorchRL that the package takes, which is also the only one that BenchMARL takes.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -n 2 $(OLDEST_TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks --publish

# Compares CUDA with the CPU, and then with JaxMARL. With no GPU, it says so and fails.
gpu: .venv/installed
	$(MAKE) gpu-tests gpu-bench PYTHON=$(BIN)/python

# Its two halves install nothing, for a machine with no network whose Python has the packages.
gpu-tests:
	@$(PYTHON) -c "import torch; torch.cuda.is_available() or exit('These tests need an NVIDIA GPU.')"
	MARL_ENVS_TEST_DEVICE=cuda $(PYTHON) -m pytest -n auto --maxprocesses 8 tests/gpu

gpu-bench:
	$(PYTHON) -m benchmarks.gpu --publish
	$(PYTHON) -m benchmarks.gpu_collection --publish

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

# It sees the packages of .venv, so only what differs is installed, and torch is not.
.venv-oldest/installed: .venv/installed
	$(BIN)/python -m venv --without-pip .venv-oldest
	$(BIN)/python -c "$(PACKAGES)" > "$$(.venv-oldest/bin/python -c "$(PACKAGES)")/main.pth"
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[benchmarl]" "torchrl==0.11.*" "tensordict==0.11.*"
	touch $@
