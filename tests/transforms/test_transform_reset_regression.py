"""A transform on a batch must not turn an agent's done into a reset.

The old fault: a wrapper ORed every done key into the root, so that when one worker's episode ended
at step 4, the other, whose agent_1 is always done, was reset too.
"""

import pytest
import torchrl.envs
from support import TwoAgentEnv

from marl_envs import ParallelEnv, TransformedEnv, transforms


class CountedParallelEnv(ParallelEnv):
    calls = 0

    def step_and_maybe_reset(self, tensordict):
        self.calls += 1
        return super().step_and_maybe_reset(tensordict)


class LeavesIntoRoot(TransformedEnv):
    """The faulty wrapper."""

    def step_and_maybe_reset(self, tensordict):
        transition = self.step(tensordict)
        following = self.step_mdp(transition)
        if following["done"].any():
            leaves = following["agent_1", "done"] | following["agent_2", "done"]
            following = self.reset(following.set("_reset", following["done"] | leaves))
        return transition, following


def six_steps(wrap, batch=CountedParallelEnv):
    with batch(2, TwoAgentEnv, create_env_kwargs=[{"length": 4}, {"length": 6}]) as workers:
        env = wrap(workers)
        data, root_dones = env.reset(), 0
        for _ in range(6):
            transition, data = env.step_and_maybe_reset(env.rand_action(data))
            root_dones += int(transition["next", "done"].sum())
        return root_dones, workers.counter(), workers.resets(), getattr(workers, "calls", None)


WRAPPERS = {
    "bare": lambda env: env,
    "no transform": TransformedEnv,
    "our InitTracker": lambda env: TransformedEnv(env, transforms.InitTracker()),
    "TorchRL's InitTracker": lambda env: TransformedEnv(env, torchrl.envs.InitTracker()),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_each_worker_is_reset_at_its_own_end_in_the_forwarded_call(name):
    assert six_steps(WRAPPERS[name]) == (2, [2, 0], [2, 2], 6)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_same_when_the_batch_is_not_subclassed(name):
    assert six_steps(WRAPPERS[name], ParallelEnv)[:3] == (2, [2, 0], [2, 2])


def test_it_fails_on_a_wrapper_that_ors_leaf_dones_into_the_root():
    root_dones, counters, _, calls = six_steps(
        lambda e: LeavesIntoRoot(e, transforms.InitTracker())
    )
    assert (root_dones, counters, calls) == (1, [2, 2], 0)
