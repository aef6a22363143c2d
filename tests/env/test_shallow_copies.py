import copy
import gc
from functools import partial

import pytest

from marl_envs import ParallelEnv, SerialEnv, make
from marl_envs.core.errors import CallOrderError
from marl_envs.testing import CountingEnv

pytestmark = pytest.mark.filterwarnings("ignore:copy.copy")

ENVS = {
    "tensors": partial(CountingEnv, [3, 5]),
    "kernel": partial(make, "mpe/simple_spread", 2),
    "serial": partial(SerialEnv, 2, CountingEnv),
}


@pytest.mark.parametrize("dropped", [0, 1], ids=["original", "copy"])
@pytest.mark.parametrize("kind", ENVS)
def test_dropping_an_env_or_its_shallow_copy_leaves_the_other_open(kind, dropped):
    envs = [ENVS[kind]()]
    first = envs[0].reset()
    envs.append(copy.copy(envs[0]))
    del envs[dropped]
    gc.collect()
    assert (envs[0].current_input() == first).all()
    assert envs[0].rollout(2).shape == (2, 2)


def test_closing_a_shallow_copy_closes_the_env():
    env = CountingEnv()
    with pytest.warns(UserWarning, match="use copy.deepcopy"):
        copy.copy(env).close()
    with pytest.raises(CallOrderError, match="closed"):
        env.reset()


class Noting(CountingEnv):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def close(self, **kwargs):
        self.path.touch()
        super().close(**kwargs)


def test_workers_close_once_the_env_and_its_shallow_copy_are_both_dropped(tmp_path):
    twin = copy.copy(ParallelEnv(1, partial(Noting, tmp_path / "closed")))
    gc.collect()
    twin.reset()
    assert not (tmp_path / "closed").exists()
    del twin
    gc.collect()
    assert (tmp_path / "closed").exists()
