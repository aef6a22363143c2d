"""`lbf/...`, against the real `lbforaging`.

Each shape takes seconds to compile, so the unusual ones run with `debug=True`.
"""

from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from lbforaging.foraging import ForagingEnv
from support.same_distribution import assert_same_distribution

from marl_envs import InputError, make
from marl_envs.testing import compile_for_cuda

NONE, NORTH, SOUTH, WEST, EAST, LOAD = range(6)
WAYS = {NORTH: (-1, 0), SOUTH: (1, 0), WEST: (0, -1), EAST: (0, 1)}


def reference(size, players, foods, grid_observation=False, **options):
    defaults = {
        "min_player_level": 1,
        "max_player_level": 2,
        "min_food_level": 1,
        "max_food_level": None,
        "sight": max(size),
        "max_episode_steps": 50,
        "force_coop": False,
    }
    env = ForagingEnv(players, field_size=size, max_num_food=foods, **defaults | options)
    if grid_observation:  # Its constructor would fail: it gives their space the wrong shape.
        env._grid_observation, side = True, 2 * options["sight"] + 1
        env.observation_space = [gymnasium.spaces.Box(0, 255, (3, side, side))] * players
    return env


def registered(name):
    return gymnasium.make(f"Foraging-{name}-v3", disable_env_checker=True).unwrapped


def copy_start(env, row, real):
    real.field[:] = 0
    for y, x, level in env.variables["foods"][row].tolist():
        real.field[y, x] += level
    for player, (*place, level) in zip(
        real.players, env.variables["players"][row].tolist(), strict=True
    ):
        player.setup(tuple(place), level, real.field_size)
    real._food_spawned, real.current_step = real.field.sum(), 0
    real._gen_valid_moves()


def forager(real, rng, noise):
    """Everyone heads for the first food and loads it, or with chance `noise` does anything."""
    food, actions = np.argwhere(real.field)[0], []
    for player in real.players:
        offset = food - player.position
        nearer = [action for action, way in WAYS.items() if np.dot(way, offset) > 0]
        wish = LOAD if np.abs(offset).sum() == 1 else rng.choice(nearer)
        actions.append(int(rng.integers(6) if rng.random() < noise else wish))
    return actions


def assert_sees_the_same(data, real, seen):
    legal = [[x.value for x in real._valid_actions[player]] for player in real.players]
    assert data["observation"].tolist() == [x.tolist() for x in seen]
    assert data["state"].tolist() == np.ravel(seen).tolist()
    assert [mask.nonzero()[0].tolist() for mask in data["action_mask"]] == legal


def by_row(data):
    values = {name: x.numpy() for name, x in data["agent"].items()}
    values.update({name: data[name].numpy() for name in ("state", "terminated", "truncated")})
    return [{name: x[row] for name, x in values.items()} for row in range(len(data))]


def step_reference(real, actions, events):
    """Its observations and rewards, and whether it is done. Counts what happened."""
    before, foods = [x.position for x in real.players], np.count_nonzero(real.field)
    legal = [
        action in [x.value for x in real._valid_actions[player]]
        for player, action in zip(real.players, actions, strict=True)
    ]
    seen, rewards, done, _, _ = real.step(actions)
    after = [x.position for x in real.players]
    for i, action in enumerate(actions):
        events["illegal action"] += not legal[i]
        events["blocked move"] += legal[i] and action in WAYS and after[i] == before[i]
        events["failed load"] += legal[i] and action == LOAD and rewards[i] <= 0
        events["swap"] += any(
            before[i] == after[j] != after[i] == before[j] for j in range(len(actions))
        )
    lifted, paid = foods - np.count_nonzero(real.field), np.count_nonzero(np.greater(rewards, 0))
    events["shared cell"] += len(set(after)) < len(after)
    events["lone lift"] += paid == 1
    events["joint lift"] += paid > lifted
    events["two lifts at once"] += lifted > 1
    events["fine"] += min(rewards) < 0
    return seen, rewards, done


def play_both(env, build, steps):
    """Each row plays beside a reference of its own, which is given only the episodes' starts."""
    rng, rows, events = np.random.default_rng(0), env.batch_size[0], Counter()
    reals, data, starting = [build() for _ in range(rows)], env.reset(), [True] * rows
    for _ in range(steps):
        for row, (real, ours) in enumerate(zip(reals, by_row(data), strict=True)):
            if starting[row]:
                copy_start(env, row, real)
                assert_sees_the_same(ours, real, real._make_gym_obs())
        actions = [forager(real, rng, noise=row / (rows - 1)) for row, real in enumerate(reals)]
        step, data = env.step_and_maybe_reset(data.set(("agent", "action"), torch.tensor(actions)))
        for row, (real, ours) in enumerate(zip(reals, by_row(step["next"]), strict=True)):
            seen, rewards, starting[row] = step_reference(real, actions[row], events)
            assert_sees_the_same(ours, real, seen)
            assert np.abs(ours["reward"][:, 0] - rewards).max() < 1e-6
            cleared, late = not real.field.any(), real.current_step == 50
            assert (ours["terminated"], ours["truncated"]) == (cleared, late)
            assert starting[row] == (cleared or late)
            events.update({"cleared": cleared, "out of time": late})
    return {name for name, count in events.items() if count}


COMMON = {"illegal action", "blocked move", "failed load", "swap", "joint lift"}
COMMON |= {"cleared", "out of time"}


@pytest.mark.parametrize("name", ["8x8-2p-2f-coop", "2s-8x8-2p-2f-coop"])
def test_it_plays_as_lbforaging_does(name):
    assert play_both(make(f"lbf/{name}", 32, seed=0), lambda: registered(name), 160) >= COMMON


@pytest.mark.parametrize(
    ("id", "options", "theirs"),
    [
        ("lbf/2s-7x9-5p-3f-pen", {}, {"sight": 2, "penalty": 0.1}),
        ("lbf/9x7-5p-3f", {"normalize_reward": False, "max_player_level": 3, "penalty": 0.5}, {}),
    ],
)
def test_a_crowd_on_an_oblong_field(id, options, theirs):
    size = (7, 9) if "7x9" in id else (9, 7)

    def build():
        real = reference(size, 5, 3, **options, **theirs)
        # Its own space has rows and columns the wrong way round.
        real.observation_space = [gymnasium.spaces.Box(-1, 9, (24,))] * 5
        return real

    events = play_both(make(id, 10, seed=1, debug=True, **options), build, 70)
    assert events >= COMMON | {"shared cell", "lone lift", "fine"}


def test_two_foods_are_lifted_in_one_step():
    env, real = make("lbf/7x9-5p-3f", 1, debug=True), reference((7, 9), 5, 3)
    data = env.reset()
    players = [[1, 2, 1], [2, 1, 2], [3, 4, 2], [4, 3, 1], [6, 6, 1]]
    env.variables["players"][0] = torch.tensor(players)
    env.variables["foods"][0] = torch.tensor([[1, 1, 3], [3, 3, 2], [5, 6, 2]])
    env.variables["total_food"][0] = 7
    copy_start(env, 0, real)
    events, actions = Counter(), [LOAD, LOAD, LOAD, NONE, LOAD]
    seen, rewards, _ = step_reference(real, actions, events)
    (ours,) = by_row(env.step(data.set(("agent", "action"), torch.tensor([actions])))["next"])
    assert_sees_the_same(ours, real, seen)
    assert events["two lifts at once"] and ours["reward"][:, 0] == pytest.approx(rewards)


@pytest.mark.parametrize(
    "options",
    [
        {"grid_observation": True},
        {"grid_observation": True, "observe_agent_levels": False},
        {"observe_agent_levels": False, "min_food_level": 2, "max_food_level": 3},
    ],
    ids=str,
)
def test_other_observations(options):
    env = make("lbf/2s-6x6-3p-2f", 8, seed=2, debug=True, **options)
    events = play_both(env, lambda: reference((6, 6), 3, 2, sight=2, **options), 60)
    assert events >= {"cleared", "shared cell"}


@pytest.mark.slow
def test_the_grid_id_has_bytes_and_compiles_for_cuda():
    env = make("lbf/grid-2s-6x6-3p-2f", debug=True)
    seen = env.reset()["agent", "observation"]
    assert seen.shape == (1, 3, 3, 5, 5) and seen.dtype == torch.uint8
    assert ".entry check" in compile_for_cuda(env)


def start_features(players, foods):
    foods = [food for food in foods if food[2]]
    nearest = min((abs(y - players[0][0]) + abs(x - players[0][1]) for y, x, _ in foods), default=0)
    return {
        "first player": tuple(players[0][:2]),
        "last player": tuple(players[-1][:2]),
        "players' levels": tuple(level for *_, level in players),
        "distinct cells": len({(y, x) for y, x, _ in players + foods}),
        "first food": tuple(foods[0][:2]),
        "last food": tuple(foods[-1][:2]),
        "levels": (sum(level for *_, level in players), foods[0][2]),
        "total": sum(level for *_, level in foods),
        "distance": nearest,
    }


def our_starts(id, count, **options):
    env = make(id, count, seed=3, debug="2p-2f" not in id, **options)
    env.reset()
    return env.variables["players"].tolist(), env.variables["foods"].tolist()


@pytest.mark.parametrize(
    ("id", "arguments", "options"),
    [
        ("lbf/8x8-2p-2f-coop", ((8, 8), 2, 2), {"force_coop": True}),
        pytest.param("lbf/7x9-5p-3f", ((7, 9), 5, 3), {}, marks=pytest.mark.slow),
    ],
)
def test_starts_have_the_distribution_of_lbforagings(id, arguments, options):
    real, theirs = reference(*arguments, **options), []
    real._make_gym_obs = lambda: None
    for seed in range(3000):
        for player in real.players:
            player.position = None  # or it would keep others off that cell
        real.reset(seed=seed)
        foods = [[y, x, real.field[y, x]] for y, x in np.argwhere(real.field)]
        theirs.append(start_features([[*x.position, x.level] for x in real.players], foods))
    assert_same_distribution(list(map(start_features, *our_starts(id, 3000))), theirs)


def test_a_field_with_no_room_gets_less_food():
    _, foods = our_starts("lbf/4x4-2p-2f", 50)
    assert {sum(level > 0 for *_, level in own) for own in foods} == {1}


def test_the_papers_food_stops_one_level_short_unless_all_must_cooperate():
    def levels(id, **options):
        return {
            (sum(x[2] for x in players), food[2])
            for players, foods in zip(*our_starts(id, 500, **options), strict=True)
            for food in foods
        }

    everything = {(total, level) for total in (2, 3, 4) for level in range(1, total + 1)}
    heaviest = {(2, 2), (3, 3), (4, 4)}
    assert levels("lbf/8x8-2p-2f") == everything
    assert levels("lbf/8x8-2p-2f", paper_food_levels=True) == everything - heaviest
    assert levels("lbf/8x8-2p-2f-coop", paper_food_levels=True) == heaviest


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("lbf/8x8-2p-2f-cop", {}, "Did you mean 'lbf/8x8-2p-2f-coop'"),
        ("lbf/2x8-2p-2f", {}, "side of the field must be a whole number, 3 or more"),
        ("lbf/8x5000-2p-2f", {}, "1000 cells"),
        ("lbf/3x3-9p-1f", {}, "no room for food"),
        ("lbf/0s-8x8-2p-2f", {}, "sight must be"),
        ("lbf/8x8-2p-0f", {}, "max_num_food must be"),
        ("lbf/8x8-2p-2f", {"penalty": -1}, "penalty must be"),
        ("lbf/8x8-2p-2f", {"min_food_level": 3}, "too weak for any food above 2"),
        ("lbf/8x8-2p-2f", {"max_player_level": 200}, "allow 400"),
        ("lbf/8x8-2p-2f", {"min_player_level": 3}, "max_player_level must be"),
        ("lbf/8x8-2p-2f", {"sihgt": 2}, "Did you mean 'sight'"),
    ],
)
def test_bad_scenarios_are_refused(id, options, message):
    with pytest.raises(InputError, match=message):
        make(id, **options)


def test_an_option_that_the_id_sets_is_refused_as_such():
    with pytest.raises(InputError, match="choose another id"):
        make("lbf/8x8-2p-2f", max_num_food=3)


@pytest.mark.parametrize("gone", [0, 1])
def test_a_food_whose_level_is_set_to_0_is_gone(gone):
    env, foods = make("lbf/8x8-2p-2f", 1, seed=0), [[2, 2, 1], [5, 5, 2]]
    data = env.reset()
    env.variables["foods"][0] = torch.tensor(foods)
    env.variables["foods"][0, gone, 2] = 0
    y, x, _ = foods.pop(gone)
    env.variables["players"][0] = torch.tensor([[y - 2, x, 1], [y, x - 1, 1]])
    after = env.step(data.set(("agent", "action"), torch.tensor([[2, 4]])))["next"]
    own = [y - 1, x, 1, y, x, 1]  # The second has walked onto its cell.
    assert after["agent", "observation"][0, 0].tolist() == [*foods[0], -1, -1, 0, *own]
    assert after["agent", "action_mask"][0, 0].tolist() == [True] * 5 + [False]
    assert not after["done"]
