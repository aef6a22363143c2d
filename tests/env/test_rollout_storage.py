"""`rollout` against a plain loop whose steps tensordict stacks."""

import pytest
import torch
from tensordict import LazyStackedTensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, InputError, MultiAgentEnv
from marl_envs.testing import CountingEnv

ACTION, SEEN = ("agents", "action"), ("agents", "observation")


class Unlike(MultiAgentEnv):
    def __init__(self):
        group = Group(2, [Unbounded(1), Unbounded(3)], Categorical(2))
        super().__init__({"agents": group}, 4, max_steps=3)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"agents": {"reward": 1.0}}

    def observe(self):
        steps = self.steps[:, None].float()
        return {"agents": {"observation": [steps, steps.expand(4, 3)]}}


ENVS = {
    "rows": lambda: CountingEnv([[2, 3, 5, 4], [3, 3, 2, 6]], 3, lifetimes=[1, 2, 9], respawn=True),
    "single": lambda: CountingEnv(3, 2),
    "unlike": Unlike,
}
EXTRAS = {
    "none": lambda data, count: {},
    "dtypes": lambda data, count: {
        "half": torch.full(data.shape, count, dtype=torch.bfloat16),
        ("deep", "strided"): (torch.arange(6.0).view(2, 3).T + count).expand(*data.shape, 3, 2),
        "empty": torch.zeros(*data.shape, 0),
    },
    "text": lambda data, count: {"note": f"step {count}"},
    "late": lambda data, count: {"late": torch.full(data.shape, count)} if count > 3 else {},
    "growing": lambda data, count: {"memory": torch.ones(*data.shape, 1 + count // 4)},
}


def policy_of(env, extras):
    counts = iter(range(99))

    def policy(td):
        count = next(counts)
        td.set(ACTION, env.full_action_spec[ACTION].zero() + count % 2)
        return td.update(extras(td, count))

    return policy


def same(one, other):
    assert type(one) is type(other)
    if isinstance(one, torch.Tensor):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    elif isinstance(one, LazyStackedTensorDict):
        for pair in zip(one.tensordicts, other.tensordicts, strict=True):
            same(*pair)
    elif hasattr(one, "keys"):
        assert one.batch_size == other.batch_size and set(one.keys()) == set(other.keys())
        for key in one.keys():  # noqa: SIM118
            same(one[key], other[key])
    else:
        assert one == other


@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("name", ENVS)
def test_it_is_the_stack_of_its_steps(name, extras):
    env = ENVS[name]()
    policy, data, steps = policy_of(env, EXTRAS[extras]), env.reset(), []
    for _ in range(10):
        step, data = env.step_and_maybe_reset(policy(data))
        steps.append(step)
    steps.append(env.step(policy(data)))
    result = env.rollout(11, policy_of(env, EXTRAS[extras]), break_when_any_done=False)
    same(result, LazyStackedTensorDict.maybe_dense_stack(steps, len(env.batch_size)))
    assert result.names[-1] == "time"


@pytest.mark.parametrize(
    "mode", [{"break_when_any_done": False}, {}, {"break_when_all_done": True}]
)
def test_gradients_reach_the_policy(mode):
    env, layer = CountingEnv([3, 3]), torch.nn.Linear(1, 1)
    value = TensorDictModule(layer, [SEEN], [("agents", "value")])
    data = env.rollout(3, lambda td: env.rand_action(value(td)), **mode)
    data["agents", "value"].sum().backward()
    assert layer.weight.grad.item() == 2 * (0 + 1 + 2)
    assert all(value.is_contiguous() for value in data.values(True, True))


def test_a_far_limit_costs_no_memory():
    assert CountingEnv([2, 5]).rollout(10**15, break_when_all_done=True).shape == (2, 5)


def test_torchrls_other_arguments_work():
    env = CountingEnv([2, 3])
    nonstop = {"break_when_any_done": False}
    data = env.rollout(4, callback=lambda env, step: step.set("x", step["next", "done"]), **nonstop)
    assert data[:, 1]["x"].flatten().tolist() == [True, False]
    out = env.rollout(4, **nonstop).zero_()
    assert env.rollout(4, out=out, return_contiguous=True, **nonstop) is out and out[SEEN].any()
    start = env.step_mdp(env.rand_step(env.reset()))
    later = env.rollout(3, auto_reset=False, tensordict=start, set_truncated=True, **nonstop)
    assert later[SEEN].flatten(1).tolist() == [[1, 0, 1], [1, 2, 0]]
    assert later["next", "truncated"].flatten(1).tolist() == [[False, False, True]] * 2
    script = [env.full_action_spec["agents"].zero() + count % 2 for count in range(3)]
    assert env.rollout(9, actions=script, **nonstop)[ACTION][0].flatten().tolist() == [0, 1, 0]
    module = TensorDictModule(torch.nn.Linear(1, 1), [SEEN], ["value"])
    policy = TensorDictModule(lambda x: x[..., 0].long() * 0, ["value"], [ACTION])
    data = env.rollout(2, TensorDictSequential(module, policy), auto_cast_to_device=True)
    assert data["value"].shape == (2, 2, 1, 1)
    with pytest.raises(InputError, match="max_steps"):
        env.rollout(0)


@pytest.mark.parametrize("key", ["agents", ("agents", "action")])
def test_given_actions_leave_the_groups_other_entries_in_place(key):
    env = CountingEnv([9, 9], 2)
    expected = env.rollout(3)
    actions = expected.select(("agents", "action"))[key].unbind(1)
    same(env.rollout(3, actions=actions), expected)


def test_a_row_that_had_ended_before_the_rollout_has_no_real_step():
    env = CountingEnv([2, 2])
    env.rollout(9)
    first = {"_reset": torch.tensor([[True], [False]])}
    data = env.rollout(9, tensordict=first, break_when_all_done=True)
    assert data["mask"].tolist() == [[True, True], [False, False]]
