"""`cross_play`, against pairings that are played one at a time."""

import json
import warnings
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from support import Walk, same
from support.bidding import Bidding, bid
from support.raid_env import Raid

from marl_envs import InputError, cross_play, evaluate, make
from marl_envs.episodes.pairings import CrossPlay
from marl_envs.testing import CountingEnv

BIDS = {"low": 0, "mid": 1, "high": 3}
POLICIES = {name: bid(value) for name, value in BIDS.items()}


@pytest.mark.parametrize("size", [(), (2,), (3, 3), (27,), (40,)])
def test_each_pairing_is_played_on_both_sides_from_the_same_starts(size):
    def alone(one, other):
        def policy(data):
            return data.set(("players", "action"), torch.tensor([[one, other]] * 3))

        return evaluate(Bidding(3), policy, 3, seed=5).returns["players"]

    result = cross_play(Bidding(size), POLICIES, 3, seed=5)
    for (i, one), (j, other) in product(enumerate(BIDS), repeat=2):
        first, second = alone(BIDS[one], BIDS[other]), alone(BIDS[other], BIDS[one])
        assert torch.equal(result.returns[i, j], first)
        paired, cell = (first[:, 0] + second[:, 1]) / 2, result.table[one][other]
        assert cell.mean == pytest.approx(paired.mean())
        assert cell.high - cell.mean == pytest.approx(4.303 * paired.std() / 3**0.5)
    assert [x.mean for x in result.scores["mid"].values()] == [1, 0.5, 0]
    assert result.ratings["low"] < result.ratings["mid"] < result.ratings["high"]


def test_a_table_of_eight_is_one_batch_and_leaves_no_trace():
    def counted(value):
        return lambda data: calls.append(value) or bid(value)(data)

    calls, (env, twin) = [], (Bidding(64 * 5, seed=1) for _ in range(2))
    cross_play(env, {str(x): counted(x) for x in range(8)}, 5)
    assert len(calls) <= 8 * 4 and same(env.reset(), twin.reset())  # No episode has over 4 steps.


def test_a_simulator_that_draws_for_its_whole_batch_still_has_the_same_starts():
    def still(data):
        for group in "adversary", "agent":
            data[group, "action"] = torch.zeros(*data[group].shape, 2)
        return data

    env = make("vmas/simple_adversary", 12, max_steps=1)
    returns = cross_play(env, {"a": still, "b": still}, 3).returns
    assert (returns == returns[0, 0]).all() and len(returns[0, 0, :, 0].unique()) == 3


def test_sides_of_several_agents_and_a_choice_of_objective():
    env = Bidding(4, {"players": 3})
    sides = ["players_0", "players_2"], "players_1"
    returns = cross_play(env, POLICIES, 2, sides=sides).returns
    lengths = evaluate(env, None, 2, seed=0).lengths
    gain = returns[2, 1] - returns[0, 0]
    assert gain.flatten().tolist() == pytest.approx(
        (lengths[:, None] * torch.tensor([6, 2])).flatten().tolist()
    )
    with pytest.warns(UserWarning, match="2 agents have no objective 1"):
        result = cross_play(Raid(2), {"a": None}, 1, objective=1, options={"length": 3})
    assert result.returns[0, 0, 0, 1] == 30
    with warnings.catch_warnings(action="error"):
        cross_play(Raid(2), {"a": None}, 1, objective=0)


def games(chances, count=1000):
    """Returns in which policy `i` wins exactly `chances[i][j]` of its games against `j`."""
    won = np.where(np.arange(count) < np.round(count * np.array(chances))[..., None], 1.0, -1.0)
    return np.stack([won, -won], -1)


def test_ratings_are_the_elo_that_explains_the_results():
    elo = np.array([-300, 50, 250])
    chances = 1 / (1 + 10 ** ((elo - elo[:, None]) / 400))
    ratings = CrossPlay.of([*"abc"], games(chances)).ratings
    assert list(ratings.values()) == pytest.approx(elo, abs=2)
    circle = CrossPlay.of([*"abc"], games([[0.5, 1, 0], [0, 0.5, 1], [1, 0, 0.5]]))
    assert list(circle.ratings.values()) == pytest.approx([0, 0, 0], abs=1e-6)
    unbeaten = CrossPlay.of([*"ab"], games([[0.5, 1], [0, 0.5]], 10)).ratings
    assert unbeaten["a"] - unbeaten["b"] == pytest.approx(400 * np.log10(20.5 / 0.5))


def test_the_table_prints_and_draws(tmp_path):
    result = CrossPlay.of(["$new_$", "old"], games([[0.5, 0.75], [0.25, 0.5]], 4))
    assert str(result).splitlines()[1].split() == [
        "$new_$",
        "0",
        "±",
        "0",
        "0.5",
        "±",
        "0.92",
        "+83",
    ]
    assert json.loads(json.dumps(result.to_dict()))["table"]["old"]["$new_$"]["mean"] == -0.5
    axes = result.draw(tmp_path / "table").axes[0]
    assert axes.images[0].get_array().tolist() == [[0, 0.5], [-0.5, 0]]
    assert [x.get_text() for x in axes.get_yticklabels()] == result.names
    with Image.open(tmp_path / "table.png") as picture:
        assert picture.format == "PNG"
    single = CrossPlay.of(["only"], games([[1]], 1)).draw()
    assert [x.get_text() for x in single.axes[0].texts] == ["0"]


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (lambda: CountingEnv([2]), {}, "has one agent"),
        (lambda: Walk(2), {}, r"such as sides=\(\['walkers_0'\]"),
        (lambda: Walk(2), {"sides": ("walkers", "walkers_0")}, "each agent once"),
        (lambda: Raid(2), {}, "from objective=0 to 1"),
        (lambda: Bidding(2), {"episodes": 10**7}, "The limit is"),
    ],
)
def test_mistakes_are_named(env, arguments, message):
    with pytest.raises(InputError, match=message):
        cross_play(env(), {"a": None, "b": None}, **arguments)
