"""Subclasses that override a method: every loop and wrapper calls it, or says that it doesn't."""

import warnings

import pytest
import torch
import torchrl.collectors

from marl_envs import (
    Collector,
    FlatBatch,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    collect_episodes,
    make,
)
from marl_envs import transforms as t
from marl_envs.testing import CountingEnv

LENGTHS, LIMIT, STEPS = (2, 3, 7), 4, 12
SEEN, REWARD = ("agents", "observation"), ("agents", "reward")


class Shaped(CountingEnv):
    """A step pays 100 more, shows 0.5 more, and truncates at `LIMIT`."""

    def step(self, tensordict):
        after = super().step(tensordict)["next"]
        after[REWARD] *= 101
        cut = after[SEEN][..., 0, :] >= LIMIT
        after[SEEN] += 0.5
        after.update({name: after[name] | cut for name in ("done", "truncated")})
        return tensordict


class Starts(CountingEnv):
    """A reset shows 50 more, in every row."""

    def reset(self, tensordict=None, **kwargs):
        data = super().reset(tensordict, **kwargs)
        data[SEEN] += 50
        return data


class Both(Shaped, Starts):
    pass


def expected(kind, length):
    """One row's observations, next observations, rewards and endings, over many episodes."""
    shaped, start = issubclass(kind, Shaped), 50 * issubclass(kind, Starts)
    length = min(length, LIMIT) if shaped else length
    seen = [start, *(age + 0.5 * shaped for age in range(1, length + 1))]
    episode = [(seen[x], seen[x + 1], 101 if shaped else 1, x == length - 1) for x in range(length)]
    return episode * STEPS


def as_steps(data):
    keys = SEEN, ("next", *SEEN), ("next", *REWARD), ("next", "done")
    return list(zip(*(data[key].flatten().tolist() for key in keys), strict=True))


def by_hand(env):
    data, steps = env.reset(), []
    for _ in range(STEPS):
        steps.append(env.step(env.rand_action(data)).clone())
        data = env.maybe_reset(env.step_mdp(steps[-1]))
    return torch.stack(steps, -1)


def collected(kind):
    return lambda env: next(iter(kind(env, env.rand_action, frames_per_batch=3 * STEPS)))


WRAPPERS = {
    "bare": lambda new: new(),
    "transformed": lambda new: TransformedEnv(new(), t.InitTracker()),
    "flat": lambda new: FlatBatch(new()),
    "serial": lambda new: SerialEnv(1, new),
    "parallel": lambda new: ParallelEnv(1, new),
}
LOOPS = [
    by_hand,
    lambda env: env.rollout(STEPS, break_when_any_done=False),
    collected(Collector),
    collected(lambda *args, **kw: torchrl.collectors.Collector(*args, **kw, trust_policy=True)),
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", [Shaped, Starts, Both])
def test_every_loop_calls_an_overridden_step_and_reset(closing, kind, wrapper):
    env = closing(WRAPPERS[wrapper](lambda: kind(LENGTHS)))
    for data in env.rollout(9, break_when_all_done=True), collect_episodes(env, episodes=3):
        for row, length in zip(data.reshape(3, -1), LENGTHS, strict=True):
            steps = as_steps(row[row["mask"]])
            assert steps == expected(kind, length)[: len(steps)] and steps[-1][-1]
    for loop in LOOPS:
        for row, length in zip(loop(env).reshape(3, STEPS), LENGTHS, strict=True):
            assert as_steps(row) == expected(kind, length)[:STEPS]


@pytest.mark.parametrize("name", ["step", "reset"])
def test_an_override_that_changes_nothing_keeps_spawns_and_frozen_rows(name):
    plain, env = (make("arena/skirmish", 3, seed=0, max_steps=40) for _ in range(2))
    stock = getattr(env, name)
    setattr(env, name, lambda *args, **kwargs: stock(*args, **kwargs))
    data, own, spawns = plain.reset(), env.reset(), 0
    torch.manual_seed(0)
    for _ in range(130):
        chosen = plain.rand_action(data).select(*plain.action_keys)
        chosen["_step"] = torch.rand(3, 1) < 0.9
        wanted, data = plain.step_and_maybe_reset(data.update(chosen))
        got, own = env.step_and_maybe_reset(own.update(chosen))
        assert (got == wanted).all() and (own == data).all()
        spawns += int(got["next", "red", "spawning"].sum())
    assert spawns


def test_send_warns_that_it_skips_an_override():
    env = Shaped(LENGTHS)
    with pytest.warns(UserWarning, match="Shaped overrides step, which send skips"):
        env.send(env.rand_action(env.reset()))


@pytest.mark.parametrize("hook", ["_step", "_reset", "_call", "_inv_call", "_apply_transform"])
def test_a_hook_of_torchrls_on_our_transform_warns(hook):
    own = type("Own", (t.RewardSum,), {hook: lambda self, *args: args[-1]})
    with pytest.warns(UserWarning, match=f"Own overrides {hook}, which"):
        TransformedEnv(CountingEnv([3]), own()).reset()


@pytest.mark.parametrize("hook", ["_step", "_reset"])
@pytest.mark.parametrize(
    ("base", "arguments"),
    [(TransformedEnv, lambda: [CountingEnv([3])]), (SerialEnv, lambda: [2, CountingEnv])],
)
def test_a_hook_of_torchrls_on_our_wrapper_warns(base, arguments, hook):
    with warnings.catch_warnings(action="error"):
        type("Own", (base,), {})(*arguments()).reset()
    with pytest.warns(UserWarning, match=f"Own overrides {hook}, which"):
        type("Own", (base,), {hook: lambda self, data: data})(*arguments()).reset()


class Visits(t.AgentTransform):
    def __init__(self, rows):
        super().__init__()
        self.by_age, self.calls = torch.zeros(4), torch.zeros(rows)
        self.declare_state(per_row=["calls"])

    def on_step(self, agents, last):
        self.by_age += agents["observation"][agents["_step"]].long().bincount(minlength=4)
        self.calls += 1
        return {}


def test_a_transform_can_tell_who_stepped_and_keeps_its_frozen_rows():
    visits = Visits(4)
    env = TransformedEnv(CountingEnv([9] * 4, 2, lifetimes=[1, 9]), visits)
    data = env.reset()
    for rows in [0, 1, 2, 3], [0, 2], [0]:
        data = env.step_mdp(env.step_rows(env.rand_action(data), rows))
    assert visits.by_age.tolist() == [0, 8, 2, 1] and visits.calls.tolist() == [3, 1, 2, 1]


def test_a_transform_can_tell_which_workers_were_received():
    visits = Visits((2, 1))
    env = TransformedEnv(SerialEnv(2, lambda: CountingEnv([9])), visits)
    data = env.reset()[:1]
    for _ in range(3):
        env.send(env.rand_action(data), workers=[0])
        data = env.recv()[1]
    assert visits.by_age.tolist() == [0, 1, 1, 1] and visits.calls.flatten().tolist() == [3, 0]
