"""Seeds that fix every episode, and reset options, through each way in."""

import datetime
import random
import threading
from fractions import Fraction
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from pettingzoo.utils import parallel_to_aec
from support import run
from support.by_hand import Count, mask, seeds
from support.pettingzoo_envs import Lives
from tianshou.env import DummyVectorEnv

import marl_envs as m
from marl_envs.transforms import StepCounter

pytestmark = pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning")


def keeps(env, seed):
    env.rng = np.random.default_rng(seed)
    return env.rng.random()


def in_place(env, seed):
    vars(env).setdefault("rng", random.Random()).seed(seed)
    return env.rng.random()


def globally(env, seed):
    np.random.seed(seed)
    return np.random.random()


def behaves(env, seed):
    if seed is not None or not hasattr(env, "rng"):
        env.rng = np.random.default_rng(seed)
    return env.rng.random()


DEALERS = [keeps, in_place, globally, lambda env, seed: np.random.default_rng(seed).random()]


class Cards(Count):
    """Shows the card that it dealt at the reset only on its first step, with its option."""

    def __init__(self, deal=behaves, hidden_state=False):
        super().__init__(2)
        self.deal, self.outside = deal, threading.Event() if hidden_state else None

    def reset(self, *, seed=None, options=None):
        self.card, self.stake = self.deal(self, seed), (options or {}).get("stakes", {}).get("a", 0)
        self.resets, self.seen[:] = self.resets + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.seen[:] = self.seen[0] + 1, self.card, self.stake
        return self._observe(), 0.0, self.seen[0] == 2, False, {}


class Table(Lives):
    def __init__(self, **settings):
        super().__init__((2,))
        self.cards = Cards(**settings)

    def observation_space(self, agent):
        return Cards.observation_space

    def reset(self, seed=None, options=None):
        super().reset()
        return {"unit_0": self.cards.reset(seed=seed, options=options)[0]}, {"unit_0": {}}

    def step(self, actions):
        return {"unit_0": self.cards.step(0)[0]}, *super().step(actions)[1:]


def vector(kind, mode):
    def build(own, **settings):
        return m.from_gymnasium(kind([partial(Cards, **own)] * 2, autoreset_mode=mode), **settings)

    return build


WAYS = {
    "single": lambda own, **x: m.from_gymnasium([partial(Cards, **own)] * 2, **x),
    "same step": vector(lambda *a, **k: VectorWrapper(SyncVectorEnv(*a, **k)), "SameStep"),
    "async": vector(partial(AsyncVectorEnv, context="fork"), "NextStep"),
    "tianshou": lambda own, **x: m.from_tianshou(DummyVectorEnv([partial(Cards, **own)] * 2), **x),
    "parallel": lambda own, **x: m.from_pettingzoo([partial(Table, **own)] * 2, **x),
    "turns": lambda own, **x: m.from_pettingzoo([lambda: parallel_to_aec(Table(**own))] * 2, **x),
}
ways = pytest.mark.parametrize("way", WAYS)


def episodes(env, count, data=None):
    """`(rows, episodes, 2)`: each episode's card and stake."""
    key = "unit", "observation"
    steps = [x["next"] for x, _ in run(env, 2 * count, data)[::2]]
    return torch.stack([x.get(key, x.get("observation", None)).reshape(-1, 3) for x in steps], 1)[
        ..., 1:
    ]


@pytest.mark.parametrize(
    ("way", "deal"), [*((x, keeps) for x in WAYS), *(("single", x) for x in DEALERS[1:])]
)
def test_a_seed_fixes_every_episode_of_an_env_that_reseeds_itself(way, deal, closing):
    one, two = (episodes(closing(WAYS[way]({"deal": deal}, seed=3)), 4)[..., 0] for _ in range(2))
    assert torch.equal(one, two) and len(one.unique()) == 8
    assert one[:, 0].tolist() == [np.float32(deal(Cards(), seed)) for seed in seeds(3, 2)]


def test_the_same_for_an_env_whose_trial_cannot_be_taken_back():
    settings = {"deal": keeps, "hidden_state": True}
    assert torch.equal(*(episodes(WAYS["parallel"](settings, seed=3), 3) for _ in range(2)))


@ways
@pytest.mark.parametrize("hidden_state", [False, True])
def test_any_other_env_goes_on_from_its_one_seed(way, hidden_state, closing):
    env = closing(WAYS[way]({"hidden_state": hidden_state}, seed=3))
    expected = [np.random.default_rng(seed).random(4) for seed in seeds(3, 2)]
    assert np.array_equal(episodes(env, 4)[..., 0], np.float32(expected))


def test_an_env_may_hold_an_object_whose_class_has_no_module(tmp_path):
    pointer = eval("type('Pointer', (), {'__slots__': ('at',)})", {})  # as Box2D's envs do
    assert not hasattr(pointer, "__module__")
    cards = Cards()
    cards.body = pointer()
    env = m.from_gymnasium([lambda: cards], seed=3)
    assert np.array_equal(episodes(env, 4)[0, :, 0], np.float32(np.random.default_rng(3).random(4)))
    with pytest.raises(m.InputError, match="body"):
        env.save_snapshot(tmp_path / "snapshot")


def test_the_trial_leaves_no_trace_and_can_be_overruled():
    env, state = WAYS["single"]({}, seed=3), np.random.get_state()[1].copy()
    cards = episodes(env, 3)
    assert [x.resets for x in env.simulator] == [4, 4]
    assert np.array_equal(state, np.random.get_state()[1])
    seeded = episodes(WAYS["single"]({}, seed=3, seed_each_episode=True), 3)
    assert torch.equal(seeded, episodes(WAYS["single"]({"deal": keeps}, seed=3), 3))
    assert torch.equal(seeded[:, 0], cards[:, 0]) and not torch.equal(seeded, cards)
    own = {"deal": keeps}
    free = [episodes(WAYS["single"](own, seed=3, seed_each_episode=False), 2) for _ in range(2)]
    assert not torch.equal(*free)


@pytest.mark.parametrize("held", [datetime.date.min, datetime.timedelta(1), Fraction(1, 2), np.add])
def test_a_value_that_cannot_change_lets_the_trial_be_taken_back(held):
    cards = Cards()
    cards.held = held
    m.from_gymnasium([lambda: cards], seed=3).reset()
    assert cards.resets == 1


class KeepsStake(Cards):
    stake = 0

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options=options or {"stakes": {"a": self.stake}})


@pytest.mark.parametrize("row", [0, 1])
def test_one_rows_options_reach_no_other_row_of_a_vector_env(row):
    source = SyncVectorEnv([KeepsStake] * 2)
    env, stakes = m.from_gymnasium(VectorWrapper(source), seed=0), np.full(2, None)
    stakes[row] = {"a": 7}
    found = episodes(env, 1, env.reset(options={"stakes": stakes}))[:, 0, 1]
    assert (found[row], found[1 - row]) == (7, 0)
    before = [x.resets for x in source.envs]
    env.reset()
    assert [x.resets - 1 for x in source.envs] == before


@ways
def test_options_reach_their_rows_and_last_across_autoresets(way, closing):
    env, options = closing(WAYS[way]({}, seed=0)), {"stakes": {"a": 5}}
    data = env.reset(options=options)
    options["stakes"]["a"] = 99
    assert episodes(env, 2, data)[..., 1].tolist() == [[5, 5]] * 2
    env.set_reset_options({"stakes": {"a": 7}}, mask(0, 1))
    assert episodes(env, 3, env.current_input())[..., 1].tolist() == [[5, 5, 5], [5, 7, 7]]
    assert episodes(env, 1)[..., 1].tolist() == [[5], [7]]
    data = env.reset({"_reset": mask(1, 0)}, options={"stakes": None})
    assert episodes(env, 2, data)[..., 1].tolist() == [[0, 0], [7, 7]]


def test_options_and_later_seeds_pass_workers_views_transforms_and_snapshots(closing):
    def build(seed):
        base = m.from_gymnasium(partial(Cards, keeps), num_envs=4, num_workers=2, seed=seed)
        return closing(m.TransformedEnv(m.FlatBatch(base), StepCounter()))

    env, other = build(0), build(1)
    each = np.array([{"a": x} for x in range(4)])
    episodes(env, 1, env.reset(options={"stakes": each}))
    other.load_state_dict(env.state_dict())
    later = episodes(other, 3, other.current_input())
    assert torch.equal(later, episodes(env, 3, env.current_input()))
    assert later[..., 1].tolist() == [[x] * 3 for x in range(4)]


def stakes_in_evaluation(env, count, seed, options):
    """By episode, in one list: rows play in step, and each episode has two steps."""

    def policy(data):
        shown = data.get(("unit", "observation"), data.get("observation", None)).reshape(-1, 3)
        seen.extend(shown[shown[:, 0] == 1, 2].tolist())
        return env.rand_action(data)

    seen = []
    m.evaluate(env, policy, count, seed, options=options)
    return seen


@ways
@pytest.mark.parametrize("seed", [None, 0])
def test_an_evaluations_options_hold_for_it_alone(way, seed, closing):
    env = closing(WAYS[way]({"hidden_state": True}, seed=0))
    assert stakes_in_evaluation(env, 6, seed, {"stakes": {"a": 5}}) == [5] * 6
    assert episodes(env, 2)[..., 1].tolist() == [[0, 0]] * 2
    env.set_reset_options({"stakes": {"a": 7}}, mask(0, 1))
    assert stakes_in_evaluation(env, 4, seed, {"stakes": {"a": 5}}) == [5] * 4
    assert episodes(env, 2)[..., 1].tolist() == [[0, 0], [7, 7]]


def test_an_evaluation_draws_a_simulators_options_for_each_episode(closing):
    class Noted(Cards):
        def reset(self, *, seed=None, options=None):
            assert not options or (type(options["n"]), options["pair"].shape) == (int, (2,))
            return super().reset(seed=seed, options={"stakes": {"a": (options or {}).get("n", 0)}})

    def stakes(env):
        samplers = {"n": lambda x: x.integers(1, 999), "pair": lambda x: x.uniform(shape=2)}
        drawn = stakes_in_evaluation(env, 6, 3, samplers)
        assert not episodes(env, 2)[..., 1].any()
        return drawn

    batch = m.FlatBatch(m.SerialEnv(3, lambda: m.from_gymnasium([Noted] * 2)))
    one, six = stakes(m.from_gymnasium([Noted])), stakes(batch)
    assert one == six and len(set(one)) == 6
    with pytest.raises(m.InputError, match=r"a value for every row, \(6,\)"):
        m.evaluate(batch, options={"n": lambda x: [1, 2]})


class Fragile(Cards):
    def step(self, action):
        assert action != 2
        return super().step(action)


def test_a_restarted_worker_has_the_options_of_a_loaded_snapshot(closing):
    def build():
        return closing(m.ParallelEnv(1, lambda: m.from_gymnasium([Fragile]), on_failure="restart"))

    env, other = build(), build()
    env.reset(options={"stakes": {"a": 3}})
    other.load_state_dict(env.state_dict())
    _, data = other.step_and_maybe_reset(other.current_input().set("action", torch.full((1, 1), 2)))
    assert other.step(data.set("action", torch.zeros(1, 1)))["next", "observation"][..., 2] == 3


def test_cartpoles_own_vector_env_takes_its_bounds():
    env = m.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2))
    env.set_reset_options({"low": 0.1, "high": 0.1}, mask(0, 1))
    assert env.reset()["observation"].eq(0.1).all(1).tolist() == [False, True]


def test_options_pass_through_the_exports():
    exported = m.to_sb3(WAYS["single"]({}))
    exported.set_options([{"stakes": {"a": 1}}, {"stakes": {"a": 2}}])
    exported.reset()
    assert exported.step(np.zeros(2, int))[0][:, 2].tolist() == [1, 2]
    exported = m.to_pettingzoo(m.from_gymnasium([Cards]))
    exported.reset(options={"stakes": {"a": 4}})
    assert exported.step({"agent_0": 0})[0]["agent_0"][2] == 4
