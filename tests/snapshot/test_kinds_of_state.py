"""State in the forms that ordinary Python gives it. Each run is compared with one that went on."""

import random
import warnings
from collections import Counter, defaultdict
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchrl.envs
from torchrl.data import Categorical, Unbounded

from marl_envs import Collector, Group, InputError, MultiAgentEnv, Seats, TransformedEnv, evaluate
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker


class Shows(MultiAgentEnv):
    """Observes what `number` returns, which is asked once a step."""

    def __init__(self, rows=3):
        super().__init__({"agent": Group(1, Unbounded(1), Categorical(2))}, rows, max_steps=3)
        self.x = torch.zeros(rows)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        self.x = torch.zeros_like(self.x) + self.number()
        return {"agent": {"reward": 0}}

    def observe(self):
        return {"agent": self.x[:, None, None]}


class Counts(Shows):
    def __init__(self, rows=3):
        super().__init__(rows)
        self.visits, self.made_later = Counter(), {}

    def number(self):
        self.visits["cell"] += 1
        self.made_later.setdefault("counter", Counter())["cell"] += 10
        self.made_later.setdefault("table", defaultdict(int))[self.visits["cell"] % 8] += 100
        return sum(sum(own.values()) for own in (self.visits, *self.made_later.values()))


class Cached(Shows):
    def __init__(self, rows=3):
        super().__init__(rows)
        self.level = 0

    @cached_property
    def prize(self):
        return 10 * self.level

    def on_reset(self, mask):
        self.level += 1
        vars(self).pop("prize", None)

    def number(self):
        return self.prize


class Spawns(Shows):
    def __init__(self, rows=3):
        super().__init__(rows)
        self.rng = np.random.default_rng(range(3))

    def number(self):
        return self.rng.spawn(1)[0].random() + self.rng.random()


def seen(env, steps):
    data = env.rollout(steps, tensordict=env.current_input(), auto_reset=False, **ROLL)
    return data["next", "agent", "observation"].flatten().tolist()


ROLL = {"break_when_any_done": False}


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("kind", [Counts, Cached, Spawns])
def test_a_run_goes_on_as_it_did(kind, fresh, tmp_path):
    env = kind()
    env.rollout(3, **ROLL)
    env.reset()
    env.save_snapshot(tmp_path / "run.pt")
    expected = seen(env, 8)
    resumed = kind() if fresh else env
    for _ in range(2):
        resumed.load_snapshot(tmp_path / "run.pt")
        assert seen(resumed, 8) == expected and len(set(expected)) > 2


def test_a_seeded_evaluation_puts_an_envs_own_generators_back():
    class Draws(Shows):
        def __init__(self):
            super().__init__()
            self.rngs = {"numpy": np.random.default_rng(0), "torch": torch.Generator()}
            self.stateless = random.SystemRandom()

        def number(self):
            own = self.rngs["numpy"].random() + self.rngs["numpy"].spawn(1)[0].random()
            return own + torch.rand(1, generator=self.rngs["torch"])

    class Noise(torchrl.envs.Transform):
        def __init__(self):
            super().__init__([("agent", "observation")], [("agent", "observation")])
            self.rng = random.Random(0)

        def _apply_transform(self, value):
            return value + self.rng.random()

    env, twin = (TransformedEnv(Draws(), Noise()) for _ in range(2))
    evaluate(env, episodes=6, seed=1)
    for own in env, twin:
        own.reset()
    assert seen(env, 4) == seen(twin, 4)


@pytest.mark.parametrize("item", [float, lambda x: np.full(3, x), lambda x: {"at": np.full(2, x)}])
def test_copy_rows_warns_of_a_list_by_row_until_it_is_declared(item):
    env = CountingEnv([9] * 3)
    env.places, env.names = [item(x) for x in range(3)], ["a", "b", "c"]
    env.reset()
    with pytest.warns(UserWarning, match="CountingEnv.places has as many items") as caught:
        env.copy_rows(0, [1])
    assert len(caught) == 1
    env.declare_state(shared=["places"])
    with warnings.catch_warnings(action="error"):
        env.copy_rows(0, [1])


@pytest.mark.parametrize("copied_first", [False, True])
def test_a_load_undoes_only_the_later_copies_of_seats(copied_first):
    def always(choice):
        return lambda data: data.set(("agents", "action"), torch.full((len(data), 1), choice))

    env = CountingEnv([20] * 8).append_transform(InitTracker())
    collector = Collector(env, Seats(env, {"a": always(0), "b": always(1)}), frames_per_batch=8)
    expected = collector.next()["agents", "action"].flatten().tolist()
    other = expected.index(1 - expected[0])
    if copied_first:
        env.copy_rows(other, [0])
        expected[0] = expected[other]
    saved = env.state_dict()
    env.copy_rows(other, list(range(8)))
    env.load_state_dict(saved)
    assert collector.next()["agents", "action"].flatten().tolist() == expected


def test_an_env_inside_an_env_is_saved_in_part_with_a_warning():
    env = Cached()
    env.inner = CountingEnv([5] * 3)
    env.reset()
    with pytest.warns(UserWarning, match="inner. is a marl_envs env inside another"):
        env.state_dict()
    env.declare_state(ignored=["inner"])
    with warnings.catch_warnings(action="error"):
        env.state_dict()


def test_numpys_text_is_saved():
    saved, env = Cached(), Cached()
    saved.suit, env.suit = np.str_("spades"), np.str_("")
    env.load_state_dict(saved.state_dict())
    assert env.suit == "spades" and type(env.suit) is np.str_


class Learns(CountingEnv):
    """Trains a network on every step, whose layers are `width` wide."""

    def __init__(self, rows, width):
        super().__init__([9] * rows)
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(1, width), torch.nn.BatchNorm1d(width), torch.nn.RNN(width, width)
        )
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.1)
        self.declare_state(shared=["optimizer"])

    def on_step(self, actions):
        self.optimizer.zero_grad()
        (self.net(torch.tensor([[1.0], [2.0], [4.0]]))[0] - 1).pow(3).sum().backward()
        self.optimizer.step()
        return super().on_step(actions)

    def learned(self):
        moments = [x["exp_avg"] for x in self.optimizer.state.values()]
        return [x.tolist() for x in (*self.net.state_dict().values(), *moments)]


def test_a_network_as_wide_as_the_batch_belongs_to_no_row():
    env, other = Learns(3, width=3), Learns(2, width=3)
    for own in env, other:
        own.reset()
        for _ in range(3):
            own.step_rows(own.rand_action(own.current_input()), [0])
    env.copy_rows(0, [1, 2])
    assert env.learned() == other.learned() and env.count.flatten().tolist() == [3, 3, 3]


def test_a_parameter_of_the_envs_own_is_frozen_by_row():
    class Descends(CountingEnv):
        def on_step(self, actions):
            self.place.data += 1
            return super().on_step(actions)

    env = Descends([9] * 3)
    env.place = torch.nn.Parameter(torch.zeros(3))
    env.step_rows(env.rand_action(env.reset()), [0])
    assert env.place.tolist() == [1, 0, 0]


@pytest.mark.parametrize("kind", [InitTracker, torchrl.envs.InitTracker])
def test_a_transform_may_keep_the_env_that_it_wraps(kind):
    inner, transform = CountingEnv([5] * 3), kind()
    transform.kept = [inner]
    env = TransformedEnv(inner, transform)
    env.rollout(2)
    with warnings.catch_warnings(action="error"):
        env.state_dict()


class Settings(SimpleNamespace):
    pass


class OneSlot:
    __slots__ = "__dict__", "count"


class Holds(Shows):
    def __init__(self, kind):
        super().__init__()
        self.holder = kind()
        self.holder.count = 0

    def number(self):
        self.holder.count += 1
        return self.holder.count


@pytest.mark.parametrize("kind", [SimpleNamespace, Settings])
def test_a_namespace_is_saved(kind):
    env, resumed = Holds(kind), Holds(kind)
    env.rollout(2)
    resumed.load_state_dict(env.state_dict())
    assert resumed.holder.count == 2


def test_a_slot_beside_a_dict_is_not_overlooked():
    env = Holds(OneSlot)
    env.reset()
    with pytest.raises(InputError, match="holder is a OneSlot"):
        env.state_dict()
