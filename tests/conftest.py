import gc
import os
import random
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

# Ray would otherwise start a cluster with its own defaults if a test called it with none running.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
# JAX then keeps its compiled code from run to run, as our kernels do. A size makes it take a lock.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / "build" / "jax")
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**30)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"

torch.set_num_threads(1)
gc.set_threshold(50_000)  # Most collections would find nothing.


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with warnings.catch_warnings():  # Importing Tianshou overrides the filters in pyproject.toml.
        return (yield)


def pytest_collection_finish():
    gc.freeze()  # Else every full collection walks the million objects of the imported libraries.


@pytest.fixture(autouse=True)
def _same_seeds(monkeypatch):
    """Envs with no seed still differ from each other, but not from one run to the next."""
    torch.manual_seed(0)
    source = SimpleNamespace(randbits=random.Random(0).getrandbits)
    monkeypatch.setattr("marl_envs.core.seeding.secrets", source)


@pytest.fixture
def closing():
    """Closes the envs that it is given when the test ends."""
    envs = []

    def keep(env):
        envs.append(env)
        return env

    yield keep
    for env in envs:
        env.close(raise_if_closed=False)


@pytest.fixture
def three_threads(monkeypatch):
    """Every call of a kernel is shared."""
    from marl_envs.authoring.kernel import cpu

    monkeypatch.setattr(cpu, "LEAST_SECONDS_A_THREAD", 1e-9)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
