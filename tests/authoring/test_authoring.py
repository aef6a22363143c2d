"""`MultiAgentEnv` and `Group`."""

import math
import random

import numpy as np
import pytest
import torch
from support import BATCHES, Walk, flat, go_right, run, same
from support.authored_envs import Goals, Scripted
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import check_env_specs

from marl_envs import (
    ContractError,
    Group,
    InputError,
    MultiAgentEnv,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
)
from marl_envs.testing import CountingEnv
from marl_envs.transforms import StepCounter


def walk(env, steps=15, policy=go_right):
    return env.rollout(steps, policy, break_when_any_done=False)


@pytest.mark.parametrize("batch_size", [(), (1,), (4,), (2, 5), (2, 1, 4)])
def test_shapes_at_any_batch_rank(batch_size):
    env = Walk(batch_size)
    check_env_specs(env, break_when_any_done=False)
    data = walk(env, 7)
    assert data["walkers"].shape == (*batch_size, 7, 3)
    assert data["next", "walkers", "reward"].shape == (*batch_size, 7, 3, 1)
    assert data["next", "done"].shape == (*batch_size, 7, 1)
    assert env.group_map == {"walkers": ["walkers_0", "walkers_1", "walkers_2"]}


def test_a_row_depends_on_the_seed_and_its_flat_index_alone(closing):
    expected = walk(Walk(6, seed=7))
    assert expected["next", "done"].sum(1).min() >= 3
    assert same(walk(Walk(2, seed=7)), expected[:2])
    assert same(walk(Walk((), seed=7)), expected[0])
    for env in (
        Walk((3, 2)),
        SerialEnv(6, Walk),
        ParallelEnv(2, lambda: Walk(3)),
        SerialEnv(3, lambda: SerialEnv(2, lambda: Walk(1))),
    ):
        closing(env).set_seed(7)
        assert same(walk(env).reshape(6, -1), expected)


@pytest.mark.parametrize("batch", BATCHES)
def test_envs_made_with_one_seed_still_differ_within_a_batch(batch, closing):
    env = closing(batch(2, lambda: Walk(3, seed=7)))
    assert same(walk(env).reshape(6, -1), walk(Walk(6, seed=7)))
    env.set_seed(7, static_seed=True)
    data = walk(env)
    assert same(data[0], data[1])


def test_starts_are_all_new_and_neighbouring_seeds_share_none():
    starts = []
    for seed in 7, 8:
        env = Walk(4, seed=seed)
        starts += [env.reset()["state"] for _ in range(5)]
    assert len(torch.cat(starts).unique(dim=0)) == 40
    assert not torch.equal(Walk(4).reset()["state"], Walk(4).reset()["state"])


def test_two_policies_meet_the_same_starts_and_no_global_generator_is_used():
    def starts(policy):
        data = walk(Walk(3, seed=7), 120, policy)
        return [row["state"][1:][row["next", "done"][:-1, 0]][:3].tolist() for row in data]

    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    expected = starts(go_right)
    assert torch.equal(before[0], torch.get_rng_state()) and before[2] == random.getstate()
    assert np.array_equal(before[1], np.random.get_state()[1])
    assert starts(None) == expected and all(len(row) == 3 for row in expected)


def test_random_numbers_have_their_distributions_and_are_independent():
    env = Scripted(batch_size=20_000, seed=0)
    uniform, normal = env.random.uniform(2, 4, 5), env.random.normal(1, 3, (5,))
    counts = env.random.integers(-1, 3, 5).flatten().add(1).bincount()
    assert uniform.min() >= 2 and uniform.max() <= 4 and abs(uniform.mean() - 3) < 0.01
    assert abs(uniform.std() - 1 / math.sqrt(3)) < 0.01
    assert abs(normal.mean() - 1) < 0.04 and abs(normal.std() - 3) < 0.04
    assert abs((normal > 7).float().mean() - 0.02275) < 0.002
    assert len(counts) == 4 and (counts - 25_000).abs().max() < 600
    columns = torch.cat([uniform[1:], normal[1:], uniform[:-1]], 1)
    assert (torch.corrcoef(columns.T) - torch.eye(15)).abs().max() < 0.03


def test_a_retry_loop_on_its_own_stream_leaves_later_draws_alone():
    def reset(env, mask):
        env.value = torch.ones(env.batch_size)
        while (bad := env.value > 0.2).any():
            env.value = torch.where(bad, env.random.stream("retry").uniform(), env.value)
        env.later = env.random.uniform()

    few, many = (Scripted(reset=reset, batch_size=n, seed=1) for n in (1, 200))
    few.reset(), many.reset()
    assert (few.value[0], few.later[0]) == (many.value[0], many.later[0])


@pytest.mark.parametrize("batch", [None, *BATCHES])
def test_reset_options_last_and_change_at_the_next_reset(batch, closing):
    env = closing(batch(2, Goals, [{"lengths": 2}, {"lengths": 3}]) if batch else Goals([2, 3]))
    data = env.reset(options={"goal": [5, 9], "corner": [1, 2]})
    pairs = run(env, 7, data)
    assert [flat(x, "agents", "observation") for _, x in pairs] == [[5, 9]] * 7
    env.set_reset_options({"goal": 6}, mask=[True, False])
    [(transition, following)] = run(env, 1, pairs[-1][1])
    assert flat(transition, "next", "agents", "observation") == [5, 9]
    assert flat(following, "agents", "observation") == [6, 9]
    first = env.reset({"_reset": torch.tensor([False, True])}, options={"goal": 1})
    assert (
        flat(first, "agents", "observation") == flat(env.reset(), "agents", "observation") == [6, 1]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gaol": 1}, "Unknown reset option 'gaol'. Did you mean 'goal'"),
        ({"goal": [1, 2, 3]}, r"shape \(2,\); got \(3,\)"),
        ({"goal": 0.5}, "must hold torch.int64"),
    ],
)
def test_bad_reset_options_change_nothing(options, message):
    env = Goals([2, 3])
    with pytest.raises(InputError, match=message):
        env.reset(options={"corner": [1, 1], **options})
    env.reset()
    assert env.options["corner"].sum() == 0


def test_frozen_rows_keep_state_held_in_any_container():
    def step(env):
        env.plain += 1
        env.held["rebound"] = env.held["rebound"] + 1
        env.held["list"][0] += 1
        env.array += 1
        return {"red": {"reward": 1}}

    env = Scripted(step=step, batch_size=3)
    env.plain, env.array = torch.zeros(3, 2), np.zeros(3)
    env.view = env.plain[:, 0]
    env.held = {"rebound": torch.zeros(3), "list": [torch.zeros(3)]}
    data = env.rand_action(env.reset()).set("_step", torch.tensor([True, False, True]))
    assert flat(env.step(data), "next", "red", "reward") == [1, 1, 0, 0, 1, 1]
    env.rand_step()
    states = (
        env.view,
        env.plain[:, 1],
        env.held["rebound"],
        env.held["list"][0],
        env.array,
        env.steps,
    )
    assert [state.tolist() for state in states] == [[2, 1, 2]] * 6


def test_nested_groups_and_nested_specs():
    seen = {"eyes": Unbounded(4), "ears": {"left": Unbounded(1)}}
    groups = {
        ("team", "scouts"): Group(2, seen, {"move": Categorical(5), "aim": Bounded(1, 2, (3,))}),
        "boss": Group(1, Unbounded(2), Categorical(2), names=["king"], info={"mood": Unbounded(1)}),
    }

    def observe(env):
        scouts = {"eyes": torch.ones(5, 2, 4), "ears": {"left": np.ones((5, 2))}}
        return {
            ("team", "scouts"): {"observation": scouts},
            "boss": {"observation": torch.ones(5, 1, 2), "info": {"mood": 3}},
        }

    env = Scripted(groups, observe=observe)
    check_env_specs(env)
    data = env.rand_step(env.reset())
    assert env.group_map == {("team", "scouts"): ["scouts_0", "scouts_1"], "boss": ["king"]}
    assert torch.equal(
        env.actions["team", "scouts"]["aim"], data["team", "scouts", "action", "aim"]
    )
    assert flat(data, "next", "boss", "info", "mood") == [3] * 5


def test_the_author_may_write_to_actions_and_dead_agents_act_idle():
    def step(env):
        env.given = env.actions["red"].clone()
        env.actions["red"].fill_(0)
        return {"red": {"reward": 0, "terminated": torch.tensor([[True, False]])}}

    env = Scripted(step=step, batch_size=1)
    data = env.reset().set(("red", "action"), torch.ones(1, 2, dtype=torch.long))
    for expected in [1, 1], [0, 1]:
        transition, data = env.step_and_maybe_reset(data)
        assert env.given.tolist() == [expected] and flat(transition, "red", "action") == [1, 1]


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (
            {"observe": lambda _: {"red": torch.zeros(2, 3)}},
            r"observe .* \(5, 2, 3\); got \(2, 3\)",
        ),
        ({"observe": lambda _: {}}, r"\('red', 'observation'\) is missing"),
        ({"observe": lambda _: torch.zeros(5, 2, 3)}, "expected a dict; got Tensor"),
        ({"step": lambda _: {"red": {"reward": torch.zeros(5)}}}, r"\(5, 2, 1\); got \(5,\)"),
        ({"step": lambda _: {"red": {"rewards": 1}}}, "Did you mean .*'reward'"),
        ({"step": lambda _: {"red": {"reward": 1, "done": True}}}, "Return 'terminated' or"),
        ({"step": lambda _: {"red": torch.zeros(5, 2)}}, "must be a dict of"),
        ({"step": lambda _: {}}, r"\('red', 'reward'\) is missing"),
        (
            {
                "step": lambda e: (
                    {"red": {"reward": 1}} | ({"terminated": False} if e.steps[0] > 1 else {})
                )
            },
            "'terminated' on every step or on none",
        ),
    ],
)
def test_a_hooks_mistake_is_named(hooks, message):
    with pytest.raises(ContractError, match=message):
        Scripted(**hooks).rollout(3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Group(0, Unbounded(1), Categorical(2)), "n must be a whole number"),
        (lambda: Group(2, Unbounded(1), Categorical(2), names=["a", "a"]), "2 different names"),
        (lambda: Scripted({"red": Group(2, (3,), 5)}), "lists 1 specs|needs a spec"),
        (lambda: Scripted({"state": Group(2, Unbounded(1), Categorical(2))}), "rename the group"),
        (
            lambda: Scripted({"red": Group(2, Unbounded(1), Categorical(2), respawn=True)}),
            "on_spawn",
        ),
        (lambda: Scripted(ends_when="rde"), "Did you mean 'red'"),
        (lambda: Scripted(max_steps=0), "max_steps must be"),
        (lambda: Scripted(batch_size=0), "batch_size must be"),
        (lambda: Scripted(seed=-1), "seed must be"),
    ],
)
def test_a_bad_declaration_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_names_that_would_be_ignored_are_refused():
    with pytest.raises(TypeError, match="Write on_step instead"):
        type("Habit", (Walk,), {"_step": lambda self, data: data})
    with pytest.raises(AttributeError, match=r"keeps self\.alive for you"):
        Walk().alive = torch.ones(3)


@pytest.mark.parametrize("batch_size", [(), (1,), (2, 1)])
@pytest.mark.parametrize("action_shape", [(), (1,)])
def test_a_group_of_one_can_have_an_action_mask(batch_size, action_shape):
    class Solo(MultiAgentEnv):
        def __init__(self):
            group = Group(1, Unbounded(1), Categorical(5, action_shape), action_mask=True)
            super().__init__({"solo": group}, batch_size)

        def on_reset(self, mask):
            pass

        def on_step(self, actions):
            return {"solo": {"reward": torch.zeros(*batch_size, 1, 1)}}

        def observe(self):
            legal = (torch.arange(5) == 3).expand(*batch_size, 1, 5)
            return {"solo": {"observation": torch.zeros(*batch_size, 1, 1), "action_mask": legal}}

    assert (Solo().rollout(4)["solo", "action"] == 3).all()


def test_setting_another_limit_warns_and_the_advice_works():
    env = CountingEnv([9], max_steps=8)
    env.max_steps = 8  # as a subclass might, for its own use
    with pytest.warns(UserWarning, match="limit of 8.*StepCounter"):
        env.max_steps = 2
    limited = TransformedEnv(env, counter := StepCounter(6))
    for limit in 6, 2, 4:
        counter.max_steps = limit
        assert limited.rollout(20).shape == (1, limit)


@pytest.mark.parametrize("size", [(), (2,), (3,)])
def test_unlike_agents_may_share_a_dict_of_actions(size):
    class Mixed(MultiAgentEnv):
        def on_reset(self, mask):
            pass

        def on_step(self, actions):
            return {"g": {"reward": 10 * actions["g"]["turn"] + actions["g"]["go"]}}

        def observe(self):
            return {"g": [self.steps[..., None].expand(*size, n) for n in (1, 2)]}

    action = Composite(turn=Categorical(9), go=Categorical(9))
    env = Mixed({"g": Group(2, [Unbounded(1), Unbounded(2)], action)}, size, max_steps=3)
    data = env.reset()
    for step in range(7):
        transition, data = env.step_and_maybe_reset(env.rand_action(data))
        chosen, own = transition["g", "action"], transition["next", "g"]
        assert torch.equal(own["reward"][..., 0].long(), 10 * chosen["turn"] + chosen["go"])
        assert (data["g"][..., 1]["observation"] == (step + 1) % 3).all()
