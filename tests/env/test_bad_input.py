"""Rule 12, input by input. After each refusal the env goes on like a twin that never saw it."""

import numpy as np
import pytest
import torch
import torchrl.envs
from support import TwoAgentEnv, flat, same
from support.tree_env import TreeEnv
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded

from marl_envs import (
    CallOrderError,
    ContractError,
    Group,
    InputError,
    MultiAgentEnv,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
)
from marl_envs.core.validation import ActionRule
from marl_envs.testing import CountingEnv
from marl_envs.transforms import RewardSum, StepCounter

PARTS = {
    "move": Categorical(4),
    "push": Bounded(-1, 1, (2,)),
    "pair": MultiCategorical([2, 5]),
    "hot": OneHot(3, dtype=torch.int64),
    "bits": Binary(2, dtype=torch.bool),
}


class Sums(MultiAgentEnv):
    """Observes the sum of every action so far, so that any step that got through would show."""

    def __init__(self, batch_size):
        super().__init__({"red": Group(4, Unbounded(1), PARTS)}, batch_size)
        self.total = torch.zeros(*self.batch_size, 4)

    def on_reset(self, mask):
        self.total[mask] = 0

    def on_step(self, actions):
        for part in actions["red"].values():
            self.total += part.reshape(*self.total.shape, -1).sum(-1) + 1
        return {
            "red": {
                "reward": self.total,
                "terminated": (torch.arange(4) == 3).expand_as(self.total),
            }
        }

    def observe(self):
        return {"red": self.total}


@pytest.fixture(scope="module", params=["alone", "serial", "parallel"])
def twins(request):
    def make():
        batch = {"serial": SerialEnv, "parallel": ParallelEnv}.get(request.param)
        env = batch(2, lambda: Sums(3)) if batch else Sums((2, 3))
        return TransformedEnv(env, [StepCounter(), RewardSum()])

    with make() as env, make() as twin:
        yield env, twin


def started(twins):
    """Both envs after one step, in which agent 3 has died, and a valid input for the next."""
    actions = twins[0].rand_action()
    for env in twins:
        data = env.step_and_maybe_reset(env.reset().update(actions))[1]
    return data


def poke(value, bad, at=(1, 2, 0)):
    value = value.to(torch.result_type(value, bad)).clone()
    value[at] = bad
    return value


def with_action(data, part, change):
    value = change(data["red", "action", part])
    data = data.exclude(("red", "action", part)).to_dict()
    if value is not None:
        data["red"]["action"][part] = value
    return data


BAD_ACTIONS = {
    "missing": ("move", lambda x: None, r"has no \('red', 'action', 'move'\): expected shape"),
    "too high": ("move", lambda x: poke(x, 4), r"from 0 to 3; got 4 at index \(1, 2, 0\)"),
    "negative": ("move", lambda x: poke(x, -1), "from 0 to 3; got -1"),
    "a fraction": ("move", lambda x: poke(x, 1.5), "must hold torch.int64; got .* 1.5"),
    "NaN for a choice": ("move", lambda x: poke(x, torch.nan), "must hold torch.int64; got .*nan"),
    "NaN": ("push", lambda x: poke(x, torch.nan), "must be finite; got nan"),
    "infinite": ("push", lambda x: poke(x, torch.inf), "must be finite; got inf"),
    "one agent short": ("move", lambda x: x[..., :3], r"shape \(2, 3, 4\); got \(2, 3, 3\)"),
    "one row for all": ("move", lambda x: x[0, 0], r"shape \(2, 3, 4\); got \(4,\)"),
    "broadcastable": ("push", lambda x: x[..., :1], r"shape \(2, 3, 4, 2\); got \(2, 3, 4, 1\)"),
    "axes swapped": ("move", lambda x: x.transpose(1, 2), r"got \(2, 4, 3\)"),
    "beyond one part's range": ("pair", lambda x: poke(x, 2), "from 0 to 1; got 2"),
    "two hot": ("hot", lambda x: poke(x, 1), r"one-hot; got \[1, 1, 1\]"),
    "none hot": ("hot", lambda x: poke(x, 0), r"one-hot; got \[0, 0, 0\]"),
    "not a bit": ("bits", lambda x: poke(x.long(), 2), "must hold torch.bool; got .* 2"),
    "text": ("move", lambda x: "left", "must be a tensor of shape"),
}


@pytest.mark.parametrize("method", ["step", "step_and_maybe_reset"])
@pytest.mark.parametrize("case", BAD_ACTIONS)
def test_a_bad_action_is_refused(twins, case, method):
    part, change, message = BAD_ACTIONS[case]
    data = started(twins)
    with pytest.raises(InputError, match=message) as raised:
        getattr(twins[0], method)(with_action(data, part, change))
    assert f"('red', 'action', '{part}')" in str(raised.value)
    assert same(*(env.step(data.clone()) for env in twins))


ROWS = torch.ones(2, 3, 1, dtype=torch.bool)
BAD_RESETS = {
    "numbers": ({"_reset": ROWS.long()}, "'_reset' must be a torch.bool mask .* got torch.int64"),
    "floats": ({"_reset": ROWS.float()}, "got torch.float32"),
    "per worker": ({"_reset": ROWS[:, 0]}, r"shape \(2, 3, 1\); got \(2, 1\)"),
    "per agent": ({"_reset": ROWS.expand(2, 3, 4)}, r"got \(2, 3, 4\)"),
    "per row in a group": ({("red", "_reset"): ROWS}, r"\('red', '_reset'\) must have shape"),
    "agents it can't reset": ({("red", "_reset"): ROWS.expand(2, 3, 4)}, "whole rows only"),
    "an unknown group": ({("rde", "_reset"): ROWS.expand(2, 3, 4)}, "is no mask of this env"),
    **{
        name: ({name: ROWS}, "the mask is named '_reset'")
        for name in ("reset", "_rest", "_Reset", "reset_mask", "__reset", "mask")
    },
    "misspelt in a group": ({("red", "reset"): ROWS.expand(2, 3, 4)}, "named '_reset'"),
}


@pytest.mark.parametrize("case", BAD_RESETS)
@pytest.mark.parametrize("as_tensordict", [False, True])
def test_a_bad_reset_mask_is_refused(twins, case, as_tensordict):
    masks, message = BAD_RESETS[case]
    data = started(twins)
    with pytest.raises(InputError, match=message):
        twins[0].reset(TensorDict(masks, [2]) if as_tensordict else masks)
    assert same(*(env.step(data.clone()) for env in twins))


@pytest.mark.parametrize("mask", [ROWS.long(), ROWS.expand(2, 3, 2)])
def test_a_bad_step_mask_is_refused(twins, mask):
    data = started(twins)
    with pytest.raises(InputError, match="'_step' must"):
        twins[0].step(data.clone().set("_step", mask))
    assert same(*(env.step(data.clone()) for env in twins))


def test_a_wrong_batch_size_or_type_is_refused(twins):
    data = started(twins)
    with pytest.raises(InputError, match=r"batch size \(2, 3\); got \(3,\)"):
        twins[0].step(data[0])
    with pytest.raises(InputError, match="must be a TensorDict; got Tensor"):
        twins[0].step(torch.zeros(2, 3, 4))
    with pytest.raises(InputError, match="takes no 'sede'"):
        twins[0].reset(sede=3)
    assert same(*(env.step(data.clone()) for env in twins))


ORDINARY = {
    "NumPy": ("push", lambda x: x.numpy()),
    "float64": ("push", lambda x: x.double()),
    "with a gradient": ("push", lambda x: x.clone().requires_grad_() * 1),
    "not contiguous": ("move", lambda x: x.transpose(0, 2).contiguous().transpose(0, 2)),
    "int32": ("move", lambda x: x.int()),
    "uint8": ("move", lambda x: x.to(torch.uint8)),
    "whole floats": ("move", lambda x: x.float()),
    "a last 1": ("move", lambda x: x[..., None]),
    "bool for one-hot": ("hot", lambda x: x.bool()),
    "rubbish for a dead agent": ("move", lambda x: poke(x, -1, (1, 2, 3))),
    "NaN for a dead agent": ("push", lambda x: poke(x, torch.nan, (1, 2, 3))),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_forms_are_accepted(twins, case):
    data = started(twins)
    got = twins[0].step(with_action(data, *ORDINARY[case]))["next"]
    assert same(got, twins[1].step(data)["next"])
    assert not got["red", "reward"].requires_grad


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x[..., None], torch.Tensor.numpy])
def test_ordinary_masks_are_accepted_and_left_alone(twins, form):
    started(twins)
    mask = torch.tensor([[True, False, False], [False, False, True]])
    given = TensorDict({"_reset": form(mask.clone())}, [2, 3])
    assert flat(twins[0].reset(given), "step_count") == [0, 1, 1, 1, 1, 0]
    assert list(given.keys()) == ["_reset"] and np.array_equal(given["_reset"], form(mask))


def test_a_plain_envs_actions_are_checked_before_any_worker_moves(closing):
    env = closing(ParallelEnv(2, TwoAgentEnv))
    with pytest.raises(InputError, match="'action' must be a whole number from 0 to 1; got 2"):
        env.step(env.reset().set("action", torch.tensor([1, 2])))
    assert env.counter() == [0, 0]


def test_calls_out_of_order_are_named():
    env = CountingEnv([2, 3])
    with pytest.raises(CallOrderError, match="has not been reset"):
        env.rand_step()
    with pytest.raises(CallOrderError, match="reset only some rows"):
        env.reset({"_reset": torch.tensor([True, False])})
    data = env.reset({"_reset": torch.tensor([True, True])})
    env.close()
    with pytest.raises(CallOrderError, match="closed"):
        env.rand_step(data)


def test_a_plain_env_that_ignores_an_agents_mask_is_caught():
    env = SerialEnv(2, TwoAgentEnv)
    env.reset()
    with pytest.raises(ContractError, match=r"ignores \('agent_2', '_reset'\)"):
        env.reset({("agent_2", "_reset"): torch.tensor([True, False])})
    with pytest.raises(CallOrderError, match="last call failed"):
        env.rand_step()


READS = {
    "not at all": lambda data: None,
    "its shape": lambda data: data["agent_2", "_reset"].shape,
    "a copy": lambda data: data["agent_2", "_reset"].clone(),
    "another": lambda data: data["agent_1", "_reset"].any(),
    "itself": lambda data: bool(data["agent_2", "_reset"]),
    "through a copy": lambda data: data.clone()["agent_2", "_reset"].any(),
    "as an index": lambda data: torch.ones(1, 2)[data["agent_2", "_reset"], :],
    "by keyword": lambda data: torch.ones(1).masked_fill(mask=data["agent_2", "_reset"], value=0),
    "in NumPy": lambda data: np.asarray(data["agent_2", "_reset"]),
    "its data": lambda data: data["agent_2", "_reset"].data.any(),
}


@pytest.mark.parametrize("how", READS)
def test_an_agents_mask_is_an_ordinary_tensor_whose_values_must_be_read(how):
    class Reader(TwoAgentEnv):
        def _reset(self, tensordict, **kwargs):
            if tensordict is not None:
                assert type(tensordict["agent_2", "_reset"]) is torch.Tensor
                READS[how](tensordict)
            return super()._reset(tensordict)

    env, mask = SerialEnv(1, Reader), {("agent_2", "_reset"): torch.tensor([True])}
    env.reset()
    if how in ("not at all", "its shape", "a copy", "another"):
        with pytest.raises(ContractError, match="can't reset single agents"):
            env.reset(mask)
    else:
        env.reset(mask)
        assert env.resets == [2]


def test_a_transform_that_reads_an_agents_mask_does_not_answer_for_the_env_inside():
    def summed(env, key):
        return torchrl.envs.TransformedEnv(
            env, torchrl.envs.RewardSum(["reward"], reset_keys=[key])
        )

    key, mask = ("a", "_reset"), torch.tensor([[True, False]])
    honours = TreeEnv({(): None, ("a",): 2})
    env = SerialEnv(1, lambda: summed(honours, "_reset"))
    env.reset()
    assert flat(env.reset({key: mask}), "a", "observation") == [0, 2, 0, 1]
    assert "_reset" not in vars(honours)
    key = "agent_2", "_reset"
    env = SerialEnv(1, lambda: summed(TwoAgentEnv(), key))
    env.reset()
    with pytest.raises(ContractError, match="TwoAgentEnv ignores"):
        env.reset({key: torch.tensor([True])})


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_the_quick_check_knows_both_ends_of_every_kind_of_whole_number(dtype):
    limits = torch.iinfo(dtype)
    for low, high in (0, 4), (0, limits.max), (1, 4), (limits.min, 0):
        rule = ActionRule(
            ("action",), Bounded(low, high, (3,), dtype=dtype), torch.device("cpu"), True
        )
        for value in limits.min, max(limits.min, -1), 0, 1, 4, 5, limits.max:
            every_other = torch.tensor([low, 9, value, 9, high, 9], dtype=dtype)[::2]
            assert rule.passes_quick_check(every_other) == (low <= value <= high)
