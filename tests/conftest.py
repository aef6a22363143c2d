import gc
import os
import warnings

import pytest
import torch

# Ray would otherwise start a cluster with its own defaults if a test called it with none running.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with warnings.catch_warnings():  # Importing Tianshou overrides the filters in pyproject.toml.
        return (yield)


def pytest_collection_finish():
    gc.freeze()  # Else every full collection walks the million objects of the imported libraries.


@pytest.fixture(autouse=True)
def _same_global_seed():
    torch.manual_seed(0)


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
