import pytest
import torch

torch.set_num_threads(1)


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
