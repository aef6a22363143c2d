"""`evaluate` is fair, reports each kind of reward, and leaves no trace."""

import json
import os
import random
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from support import TwoAgentEnv, Walk, counting, go_right, same
from support.faulty_envs import Count
from support.plain_env import Plain
from support.raid_env import Raid
from support.team_env import Team
from torchrl.data import Unbounded
from torchrl.envs import RenameTransform
from torchrl.envs import SerialEnv as TorchRLSerialEnv

from marl_envs import (
    ContractError,
    FlatBatch,
    InputError,
    ParallelEnv,
    ResetOptions,
    SerialEnv,
    TransformedEnv,
    collect_episodes,
    evaluate,
    from_gymnasium,
    make,
    transforms,
)
from marl_envs.testing import CountingEnv

Forked = partial(ParallelEnv, mp_start_method="fork")


@pytest.mark.parametrize("batch", [None, SerialEnv, Forked])
def test_unlike_rows_weigh_the_same(batch, closing):
    env = closing(counting(batch, [1, 10, 4]))
    assert evaluate(env, episodes=12).length.mean == 5
    assert evaluate(env, episodes=5, seed=0).lengths.tolist() == [1, 10, 4, 1, 10]


def test_rows_that_cannot_freeze_play_their_shares():
    assert evaluate(Plain(), episodes=10).lengths.tolist() == [3, 4, 5, 7] * 2 + [3, 4]


@pytest.mark.parametrize("size", [(2,), (2, 2), (1,), ()])
def test_each_kind_of_reward_is_reported_apart(size):
    lengths = {"length": lambda random: random.integers(2, 6)}
    result = evaluate(Raid(size), episodes=12, seed=0, options=lengths)
    steps = result.lengths.double()
    won = (steps % 2 == 0).double()
    assert 0 < won.mean() < 1
    assert {name: x.tolist() for name, x in result.returns.items()} == {
        "raiders": won[:, None].expand(-1, 2).tolist(),
        "guards[0]": steps[:, None].tolist(),
        "guards[1]": (10 * steps[:, None]).tolist(),
        "team": (steps[:, None] / 2).tolist(),
    }
    assert result.infos["won"].tolist() == won.tolist()
    assert result.infos["place[1]"].tolist() == (-steps).tolist()
    assert result.groups["raiders"].agents["raiders_0"].length == 1
    plain = json.loads(json.dumps(result.to_dict()))
    assert plain["info"]["won"]["mean"] == pytest.approx(won.mean().item())
    assert f"won at the last step: {result.info['won']}" in str(result).splitlines()


def test_by_default_the_dead_earn_nothing():
    result = evaluate(Raid(3, rewards_after_death=False), episodes=3)
    assert result.returns["raiders"].tolist() == [[0, 1]] * 3


def test_a_plain_envs_objectives_are_not_summed():
    class Two(TwoAgentEnv):
        def __init__(self):
            super().__init__(3)
            self.reward_spec = Unbounded(2)

        def _step(self, data):
            return super()._step(data).set("reward", torch.tensor([1.0, 10.0]))

    returns = evaluate(SerialEnv(2, Two), episodes=2).returns
    assert {k: x.tolist() for k, x in returns.items()} == {
        "agent[0]": [[3], [3]],
        "agent[1]": [[30], [30]],
    }


class Seeded(TwoAgentEnv):
    """Plain TorchRL. Its starts follow from a number that it keeps, or from a global generator."""

    def __init__(self, own):
        super().__init__(2)
        self.own, self.seed_given = own, 0

    def _set_seed(self, seed):
        self.seed_given, self.resets = seed, 0
        np.random.seed(seed)

    def _reset(self, data, **kwargs):
        source = np.random.default_rng([self.seed_given, self.resets]) if self.own else np.random
        return super()._reset(data).set("observation", torch.tensor([source.random()]))


def sampled():
    return ResetOptions(Raid(3), {"length": lambda random: random.integers(1, 9)})


ENVS = {
    "authored": lambda: Walk(3, max_steps=3),
    "wrapped": lambda: TransformedEnv(
        FlatBatch(SerialEnv(2, lambda: Walk(2))), transforms.StepCounter(3)
    ),
    "workers": lambda: Forked(2, lambda: Walk(2, max_steps=3)),
    "compiled": lambda: make("mpe/simple_spread", 3, max_steps=2),
    "sampled options": sampled,
    "vmas": lambda: make("vmas/simple", 3, max_steps=2),
    "gymnasium": lambda: make("gymnasium/CartPole-v1", 3, max_steps=2),
    "pettingzoo": lambda: make("pettingzoo/mpe2.simple_v3", 2, max_steps=2),
    "plain": lambda: Seeded(own=True),
    "plain, with global draws in workers": lambda: Forked(2, lambda: Seeded(own=False)),
}


@pytest.mark.parametrize("kind", ENVS)
def test_training_goes_on_as_if_there_had_been_no_evaluation(kind, closing):
    def train(evaluating):
        env, batches, results = closing(ENVS[kind]()), [], []
        env.set_seed(5)
        torch.manual_seed(1)
        for _ in range(3):
            results += [evaluate(env, episodes=4, seed=0)] if evaluating else []
            batches.append(collect_episodes(env, episodes=4))
        return batches, results

    (batches, results), (expected, _) = train(True), train(False)
    assert all(map(same, batches, expected)) and results[0] == results[1] == results[2]


def test_a_simulator_that_cannot_be_saved_never_repeats_its_starts():
    def pole():
        env = gymnasium.make("CartPole-v1", max_episode_steps=1)
        env.unwrapped.native = iter(())  # stands for state in C
        return env

    def starts(seed):
        env = from_gymnasium(pole, num_envs=2, seed=seed)
        with pytest.raises(InputError, match="can't be saved"):
            env.state_dict()
        for _ in range(3):
            evaluate(env, episodes=2, seed=0)
            yield from env.reset()["observation"][:, 0].tolist()

    assert list(starts(1)) == list(starts(1)) and len({*starts(1), *starts(2)}) == 12


def test_the_global_generators_are_seeded_and_put_back_also_after_an_error():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def policy(data):
        seen.append(draws())
        return go_right(data)

    seen, env, twin = [], Walk(2, seed=3), Walk(2, seed=3)
    seed()
    expected = [draws(), draws()]
    seed()
    for value in expected:
        with pytest.raises(ContractError, match="has not ended"):
            evaluate(env, policy, 2, seed=7, max_steps=1)
        assert draws() == value
    assert seen[0] == seen[1] != expected[0] and same(env.reset(), twin.reset())


@pytest.mark.parametrize("batch", [None, SerialEnv])
def test_an_env_can_be_reset_after_an_evaluations_first_reset_has_raised(batch):
    env = TransformedEnv(Count([2, 3]) if batch is None else batch(1, lambda: Count([2, 3])))
    env.arm(os.getpid(), "raises", 1, "on_reset")
    with pytest.raises(ZeroDivisionError):
        evaluate(env, None, 2, seed=0)
    assert evaluate(env, None, 2, seed=0).lengths.tolist() == [2, 3]


@pytest.mark.parametrize("seed", [None, 0])
def test_options_hold_for_the_evaluation_alone(seed, closing):
    env = closing(Forked(2, lambda: Raid(1)))
    env.set_reset_options({"length": [[3], [4]]})
    assert evaluate(env, None, 3, seed, options={"length": 5}).lengths.tolist() == [5] * 3
    by_row = evaluate(env, None, 4, seed, options={"length": [[1], [6]]})
    assert by_row.lengths.tolist() == [1, 6, 1, 6]
    assert evaluate(env, None, 2, seed).lengths.tolist() == [3, 4]
    assert evaluate(sampled(), None, 9, seed, options={"length": 5}).lengths.tolist() == [5] * 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"lenght": 3}}, "Did you mean 'length'"),
        ({"options": [3]}, "a dict by name"),
        ({"options": {"length": lambda random: 3}}, r"a value for every row, \(2,\)"),
        ({"policy": 5}, "A policy takes"),
        ({"gif": "a.mp4"}, "must end in .gif"),
        ({"episodes": 10**10}, "The limit is 10,000,000 episodes"),
    ],
)
def test_a_refused_evaluation_changes_nothing(arguments, message):
    env = Raid(2)
    data = env.reset()
    with pytest.raises(InputError, match=message):
        evaluate(env, seed=0, **arguments)
    assert env.rand_step(data)["next", "info", "place"].tolist() == [[1, -1]] * 2


class Shown(CountingEnv):
    def render(self, row=0):
        return np.full((8, 8, 3), 40 * int(self.count[row]), np.uint8)


def shades_in(path):
    with Image.open(path) as gif:
        return [x.convert("L").getpixel((0, 0)) for x in ImageSequence.Iterator(gif)]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_gif_of_torchrls_batch_shows_its_first_row(tmp_path, depth):
    def batch():
        return TorchRLSerialEnv(2, [partial(Shown, [3, 5]), partial(Shown, [2, 2])])

    evaluate(batch() if depth == 1 else TorchRLSerialEnv(2, batch), episodes=8, gif=tmp_path / "a")
    assert shades_in(tmp_path / "a.gif") == [0, 40, 80, 120]


def test_the_gif_shows_the_first_episode_and_changes_no_figure(tmp_path):
    result = evaluate(Shown([3, 5]), episodes=6, gif=tmp_path / "new" / "play")
    assert result == evaluate(Shown([3, 5]), episodes=6)
    assert shades_in(tmp_path / "new" / "play.gif") == [0, 40, 80, 120]
    with pytest.raises(InputError, match="CountingEnv can't draw"):
        evaluate(CountingEnv([2]), gif=tmp_path / "none.gif")
    assert not (tmp_path / "none.gif").exists()


def test_a_worker_that_died_while_idle_is_restarted_and_seeded(closing):
    class Wander(Walk):
        pid = Count.pid

    def bereft():
        env = closing(Forked(2, lambda: Wander(2), on_failure="restart"))
        env.reset()
        os.kill(env.pid()[1], signal.SIGKILL)
        return env

    assert evaluate(bereft(), go_right, 6, seed=1) == evaluate(Walk(6), go_right, 6, seed=1)
    assert evaluate(bereft(), go_right, 6).episodes == 6
    starts = [collect_episodes(x, go_right, 4, seed=1)["state"] for x in (bereft(), Walk(4))]
    assert torch.equal(*starts)


@pytest.mark.parametrize("style", ["buffer", "in place"])
def test_a_policy_may_write_to_its_tensors_again(style):
    key, buffer = ("agents", "action"), torch.zeros(2, 1, dtype=torch.int64)

    def policy(data):
        age = data["agents", "observation"][..., 0].long()
        if style == "in place":
            return data.set(key, age, inplace=True)
        return data.set(key, buffer.copy_(age)).set(("next", "note"), buffer)

    data = collect_episodes(CountingEnv([2, 4], num_actions=9), policy, 3, padded=False)
    assert data[key].flatten().tolist() == [0, 1, 0, 1, 2, 3, 0, 1]
    assert torch.equal(data.get(("next", "note"), data[key]), data[key])


def test_a_group_whose_reward_has_another_name_is_still_reported():
    renaming = RenameTransform([("red", "reward")], [("red", "pay")])
    result = evaluate(TransformedEnv(Team([3], blue=True), renaming), episodes=3)
    assert result.returns["red/pay"].tolist() == [[60, 63, 66]] * 3
    assert result.returns["team"].tolist() == [[600]] * 3
