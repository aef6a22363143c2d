"""Reset options that are drawn for each episode, and shown in the data."""

from functools import partial

import pytest
import torch
import torchrl.envs
from support import run, same
from support.raid_env import Raid
from torchrl.data import Categorical, Unbounded

from marl_envs import (
    FlatBatch,
    Group,
    InputError,
    KernelEnv,
    ParallelEnv,
    ResetOptions,
    SerialEnv,
    TransformedEnv,
    check_env,
    collect_episodes,
    evaluate,
    transforms,
)
from marl_envs.testing import CountingEnv

LENGTHS = {"length": lambda random: random.integers(1, 6)}
Forked = partial(ParallelEnv, mp_start_method="fork")


class Timer(KernelEnv):
    def __init__(self, rows):
        groups = {"guards": Group(1, Unbounded(1), Categorical(2))}
        super().__init__(groups, rows, options={"length": 2}, flags=["terminated"], debug=True)

    @staticmethod
    def on_reset(row):
        pass

    @staticmethod
    def on_step(row):
        row.terminated = row.steps >= row.options.length

    @staticmethod
    def observe(row):
        row.guards.observation[0, 0] = row.options.length


def shown(env, steps=20):
    """Each row's options, step by step, once they are found to be those that the env plays."""
    data = env.rollout(steps, break_when_any_done=False).reshape(-1, steps)
    for part in data, data["next"]:
        assert torch.equal(
            part["options", "length"], part["guards", "observation"][..., 0, 0].long()
        )
    return data["options", "length"]


def test_a_rows_draws_are_the_same_in_any_kind_of_batch(closing):
    def lengths(env):
        closing(env).set_seed(3)
        return shown(env)

    expected = lengths(ResetOptions(Raid(4), LENGTHS))
    assert expected.unique().tolist() == [1, 2, 3, 4, 5] and len(expected.unique(dim=0)) == 4
    assert all(len(row.unique()) > 1 for row in expected)
    for env in (
        ResetOptions(Timer(4), LENGTHS),
        ResetOptions(Forked(2, lambda: Raid(2)), LENGTHS),
        FlatBatch(SerialEnv(2, lambda: ResetOptions(Raid(2), LENGTHS))),
        TransformedEnv(ResetOptions(Raid((2, 2)), LENGTHS), transforms.StepCounter(9)),
    ):
        assert torch.equal(lengths(env), expected)
    assert torch.equal(shown(ResetOptions(Raid(4), LENGTHS, seed=3)), expected)
    cut = TransformedEnv(ResetOptions(Raid(4), LENGTHS, seed=3), transforms.StepCounter(2))
    assert not torch.equal(shown(cut), expected)


def test_a_seeded_episode_has_one_draw_for_any_rows_and_in_an_evaluation():
    expected = evaluate(Raid(5), episodes=9, seed=2, options=LENGTHS).lengths
    for rows in 1, 4:
        data = collect_episodes(ResetOptions(Raid(rows), LENGTHS), episodes=9, seed=2)
        assert torch.equal(data["options", "length"][:, 0], expected)
        assert torch.equal(data["mask"].sum(1), expected)


def test_values_that_are_set_are_shown_and_displace_one_draw():
    inner = Raid(2)
    env = ResetOptions(inner)
    data = env.reset(options={"length": [1, 3]})
    inner.set_reset_options({"length": 2})
    firsts = [x["options", "length"].tolist() for _, x in run(env, 3, data)]
    assert firsts == [[2, 3], [2, 3], [2, 2]]

    env = ResetOptions(Raid(2), LENGTHS)
    data = env.reset(options={"length": 6})
    lengths = [x["options", "length"] for _, x in run(env, 6, data)]
    assert (lengths[4] == 6).all() and (lengths[5] < 6).all()


def test_asynchronous_steps_show_what_is_played(closing):
    env = closing(ResetOptions(Forked(2, lambda: Raid(2)), LENGTHS, seed=0))
    env.send(env.rand_action(env.reset()))
    expected = shown(ResetOptions(Raid(4), LENGTHS, seed=0), 30)
    steps = torch.zeros(4, dtype=torch.int64)
    for _ in range(30):
        transition, data, rows = env.recv(1)
        played = transition["next", "guards", "observation"].flatten().long()
        assert torch.equal(transition["next", "options", "length"].flatten(), played)
        assert torch.equal(played, expected[rows.flatten(), steps[rows.flatten()]])
        steps[rows] += 1
        env.send(env.rand_action(data), rows)


def test_a_snapshot_has_the_draws():
    env, resumed = (ResetOptions(Raid(3), LENGTHS, seed=seed) for seed in (0, 1))
    run(env, 4)
    resumed.load_state_dict(env.state_dict())
    pairs = []
    for each in env, resumed:
        torch.manual_seed(0)
        pairs.append(torch.stack([x for x, _ in run(each, 12, each.current_input())]))
    assert same(*pairs)


def test_it_keeps_the_rules():
    assert check_env(lambda: ResetOptions(Raid(3), LENGTHS))


@pytest.mark.parametrize(
    ("env", "samplers", "message"),
    [
        (lambda: CountingEnv([2]), None, "has no reset options"),
        (lambda: Raid(2), {"lenght": LENGTHS["length"]}, "Did you mean 'length'"),
        (lambda: Raid(2), {"length": 3}, "must be a function"),
        (lambda: Raid(2), {"length": lambda random: 3}, "a value for every row"),
        (lambda: Raid(2), {"length": lambda random: random.uniform()}, "must hold torch.int64"),
        (lambda: ResetOptions(Raid(2)), None, "would overwrite 'options'"),
    ],
)
def test_mistakes_are_named(env, samplers, message):
    with pytest.raises(InputError, match=message):
        ResetOptions(env(), samplers)


def test_a_load_warns_if_an_option_is_no_longer_drawn():
    def drawing(names):
        env = CountingEnv([1, 1], options={"a": 0, "b": 0})
        return ResetOptions(env, dict.fromkeys(names, LENGTHS["length"]), seed=0)

    (old := drawing("ab")).rollout(3, break_when_any_done=False)
    with pytest.warns(UserWarning, match="drew the reset option 'b', and this one doesn't"):
        (new := drawing("a")).load_state_dict(old.state_dict())
    new.set_reset_options({"b": 0})
    assert not new.rollout(4, break_when_any_done=False)["options", "b"].any()
    old.load_state_dict(new.state_dict())
    drawn = old.rollout(
        4, auto_reset=False, tensordict=old.current_input(), break_when_any_done=False
    )
    assert (drawn["options", "b"] > 0).tolist() == [[False, True, True, True]] * 2


def test_so_it_does_if_only_a_later_part_of_the_snapshot_drew_it():
    def drawing(rows, names):
        env = CountingEnv([1] * rows, options={"a": 0, "b": 0})
        return ResetOptions(env, dict.fromkeys(names, LENGTHS["length"]), seed=0)

    (old := SerialEnv(2, [partial(drawing, 2, names) for names in ("a", "ab")])).reset()
    with pytest.warns(UserWarning, match="drew the reset option 'b'"):
        SerialEnv(1, partial(drawing, 4, "a")).load_state_dict(old.state_dict())


def test_torchrls_wrapper_is_named_as_what_hides_the_options():
    with pytest.raises(InputError, match="TorchRL's own wrappers"):
        evaluate(torchrl.envs.TransformedEnv(Raid(2)), None, 2, options={"length": 3})
