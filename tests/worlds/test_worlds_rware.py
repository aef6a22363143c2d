"""`rware/...`, against the real `rware`.

Each shape takes seconds to compile, so the unusual ones run with `debug=True`.
"""

from collections import Counter, deque
from functools import cache

import gymnasium
import numpy as np
import pytest
import torch
from rware.warehouse import Direction, RewardType
from support.same_distribution import assert_same_distribution

from marl_envs import InputError, make

NONE, FORWARD, LEFT, RIGHT, TOGGLE = range(5)
WAYS = (-1, 0), (1, 0), (0, -1), (0, 1)  # by direction
CLOCKWISE = [0, 3, 1, 2]
SHELF, REQUESTED = 1, 2
CROWDED = """
    x.xx.
    x....
    .Gg.x
"""


def reference(name, reward_type="individual", **options):
    kind = RewardType[reward_type.upper()]
    id = f"rware-{name}-v2"
    real = gymnasium.make(id, disable_env_checker=True, reward_type=kind, **options).unwrapped
    real.reset(seed=0)
    return real


def shelves_of(env, margin=1):
    """Without the margin, which is as wide as a robot sees."""
    return env.variables["shelves"][:, margin : -margin or None, margin : -margin or None]


def by_row(values):
    arrays = {name: x.numpy().copy() for name, x in values.items()}
    return [dict(zip(arrays, own, strict=True)) for own in zip(*arrays.values(), strict=True)]


def states_of(env, margin=1):
    return by_row({**env.variables, "shelves": shelves_of(env, margin)})


def results_of(data):
    return by_row({**data["agent"], **data.select("state", "terminated", "truncated", "done")})


def copy_state(state, real, steps):
    for shelf, (y, x) in zip(real.shelfs, np.argwhere(state["shelves"]).tolist(), strict=True):
        shelf.y, shelf.x = y, x
    at = {(shelf.y, shelf.x): shelf for shelf in real.shelfs}
    real.request_queue = [
        shelf for cell, shelf in at.items() if state["shelves"][cell] == REQUESTED
    ]
    for i, agent in enumerate(real.agents):
        agent.y, agent.x = state["place"][i].tolist()
        agent.dir, agent.has_delivered = Direction(state["direction"][i]), state["delivered"][i]
        agent.carrying_shelf = at[agent.y, agent.x] if state["loaded"][i] else None
    real._cur_steps, real._cur_inactive_steps = steps, int(state["idle_steps"])
    real._recalc_grid()


class OurRequests:
    """Stands in for the reference's generator, and requests the shelves that ours did."""

    def __init__(self, shelves):
        self.shelves = shelves

    def choice(self, candidates):
        ours = [shelf for shelf in candidates if self.shelves[shelf.y, shelf.x] == REQUESTED]
        return ours[0] if ours else candidates[0]


@cache
def ways_to(wanted, blocked, size):
    """For each cell that leads to a wanted one, the direction of a shortest way."""
    ways, frontier = dict.fromkeys(wanted), deque(sorted(wanted))
    while frontier:
        cell = frontier.popleft()
        for way, (down, across) in enumerate(WAYS):
            y, x = other = cell[0] - down, cell[1] - across
            if 0 <= y < size[0] and 0 <= x < size[1] and other not in ways and other not in blocked:
                ways[other] = way
                frontier.append(other)
    return ways


def courier(real, agent):
    """Fetches a requested shelf, delivers it and puts it down."""
    load, here = agent.carrying_shelf, (agent.y, agent.x)
    carried = [x.carrying_shelf for x in real.agents]
    shelves = real.shelfs if load else real.request_queue
    standing = frozenset((x.y, x.x) for x in shelves if x not in carried)
    if load is None:
        wanted = standing
    elif load in real.request_queue:
        wanted = frozenset((y, x) for x, y in real.goals)
    else:
        wanted = frozenset(map(tuple, np.argwhere(real.highways == 0).tolist())) - standing
    if here in wanted:
        return TOGGLE
    way = ways_to(wanted, standing if load else (), tuple(real.grid_size)).get(here)
    if way is None:
        return NONE
    turns = (CLOCKWISE.index(way) - CLOCKWISE.index(agent.dir.value)) % 4
    return (FORWARD, RIGHT, RIGHT, LEFT)[turns]


def traffic(real, actions):
    """What the robots' wishes amount to, read from the reference before it steps."""
    robots, events, targets = {(x.y, x.x): x for x in real.agents}, set(), {}
    for (here, agent), action in zip(robots.items(), actions, strict=True):
        if action == TOGGLE and agent.carrying_shelf:
            events.add("unload on a highway" if real.highways[here] else "unload")
        if action != FORWARD:
            continue
        y, x = cell = tuple(np.add(here, WAYS[agent.dir.value]).tolist())
        if not (0 <= y < real.grid_size[0] and 0 <= x < real.grid_size[1]):
            events.add("wall")
        elif agent.carrying_shelf and cell in robots and robots[cell].carrying_shelf:
            events.add("load behind a load")
            targets[here] = cell
        elif agent.carrying_shelf and real.grid[1, y, x]:
            events.add("load stopped by a shelf")
        else:
            targets[here] = cell

    def longest_lines(cell):
        behind = [longest_lines(x) for x, target in targets.items() if target == cell]
        longest = max((length for length, _ in behind), default=0)
        if len({length for length, _ in behind}) > 1:
            events.add("unequal lines")
        return longest + 1, sum(count for length, count in behind if length == longest) or 1

    for cell in set(targets.values()) - set(robots):
        length, count = longest_lines(cell)
        events |= {"tie"} if count > 1 else {"line"} if length > 2 else set()
    for start in targets:
        path = [start]
        while path[-1] in targets and targets[path[-1]] not in path:
            path.append(targets[path[-1]])
        if path[-1] not in targets:
            events |= {"wait behind a robot"} if path[-1] in robots else set()
        elif targets[path[-1]] == start:
            events.add("swap" if len(path) == 2 else "ring")
        else:
            events.add("wait behind a ring or a swap")
    return events


def assert_sees_the_same(data, seen):
    assert data["observation"].tolist() == [x.tolist() for x in seen]
    assert data["state"].tolist() == np.ravel(seen).tolist()


def assert_same_step(ours, before, after, real, actions):
    """Steps the reference, compares, and returns what happened."""
    events, real.np_random = traffic(real, actions), OurRequests(after["shelves"])
    seen, rewards, done, _, _ = real.step(actions)
    assert not ours["terminated"]
    places = np.array([(x.y, x.x) for x in real.agents])
    if "tie" in events and (places != after["place"]).any():
        moved = [(x != before["place"]).any(1).sum() for x in (places, after["place"])]
        assert moved[0] == moved[1]
        copy_state(after, real, real._cur_steps)
        return {"tie broken otherwise"}
    # The first goal's delivery may request the shelf on the second, which is then delivered too.
    cells = [tuple(after["place"][i]) for i in np.flatnonzero(after["loaded"])]
    on_goals = all((y, x) in cells for x, y in real.goals)
    if on_goals and 0 < sum(rewards) < ours["reward"].sum():
        copy_state(after, real, real._cur_steps)
        return {"request delivered at once"}
    assert_sees_the_same(ours, seen)
    assert ours["reward"][:, 0].tolist() == rewards and ours["truncated"] == done
    for kind, shelves in (SHELF, real.shelfs), (REQUESTED, real.request_queue):
        assert sorted([x.y, x.x] for x in shelves) == np.argwhere(after["shelves"] >= kind).tolist()
    return events | {f"paid {sum(rewards):g}"}


def play_both(env, build, steps, noise):
    """Each row plays beside a reference of its own. A robot acts at random with chance `noise`."""
    rng, rows, events = np.random.default_rng(0), env.batch_size[0], Counter()
    reals, data, starting = [build() for _ in range(rows)], env.reset(), [True] * rows
    margin, whims = reals[0].sensor_range, [NONE, FORWARD, FORWARD, FORWARD, LEFT, RIGHT, TOGGLE]

    def choose(real, agent):
        return whims[rng.integers(7)] if rng.random() < noise else courier(real, agent)

    for _ in range(steps):
        before = states_of(env, margin)
        for row in np.flatnonzero(starting):
            copy_state(before[row], reals[row], 0)
            seen = list(map(reals[row]._make_obs, reals[row].agents))
            assert_sees_the_same(results_of(data)[row], seen)
        actions = [[choose(real, agent) for agent in real.agents] for real in reals]
        step = env.step(data.set(("agent", "action"), torch.tensor(actions)))
        results, after = results_of(step["next"]), states_of(env, margin)
        for row, real in enumerate(reals):
            events.update(
                assert_same_step(results[row], before[row], after[row], real, actions[row])
            )
            starting[row] = results[row]["done"].item()
            events.update(["time limit" if real._cur_steps == 500 else "idle"] * starting[row])
        data = env.maybe_reset(env.step_mdp(step))
    return events


COMMON = {"wall", "line", "swap", "tie", "unload", "unload on a highway", "wait behind a robot"}
COMMON |= {"load stopped by a shelf", "load behind a load"}


def test_it_plays_as_rware_does():
    env = make("rware/tiny-4ag", 16, seed=0)
    events = play_both(env, lambda: reference("tiny-4ag"), 510, noise=0.25)
    assert events.keys() >= COMMON | {"unequal lines"} and events["time limit"] == 16
    assert events["paid 1"] > 100 and events["tie broken otherwise"] < 100


@pytest.mark.parametrize(
    ("reward_type", "payments"),
    [("global", {"paid 8"}), ("two_stage", {"paid 0.5", "paid 1"})],
)
def test_a_crowd_in_a_layout_of_ones_own(reward_type, payments):
    options = {"layout": CROWDED, "request_queue_size": 3, "max_inactivity_steps": 40}
    options["reward_type"] = reward_type
    env = make("rware/tiny-8ag", 5, seed=1, debug=True, **options)
    events = play_both(env, lambda: reference("tiny-8ag", **options), 140, noise=0.5)
    assert events.keys() >= COMMON | payments | {"idle", "unequal lines"}
    assert events["tie broken otherwise"] < 70


def staged(rows, robots, shelves):
    """The crowded layout, with each robot's y, x, direction and load, and the shelves as given."""
    env = make("rware/tiny-8ag", rows, seed=2, debug=True, layout=CROWDED, request_queue_size=3)
    data, values, robots = env.reset(), env.variables, torch.tensor(robots)
    values["place"][:], values["direction"][:] = robots[:, :2], robots[:, 2]
    values["loaded"][:], shelves_of(env)[:] = robots[:, 3], torch.tensor(shelves)
    return env, data


def step_staged(env, data, actions):
    """Each row's events, after one step beside the reference."""
    real, events = reference("tiny-8ag", layout=CROWDED, request_queue_size=3), []
    before, rows = states_of(env)[0], len(data)
    after = env.step(data.set(("agent", "action"), torch.tensor([actions] * rows)))["next"]
    for ours, state in zip(results_of(after), states_of(env), strict=True):
        copy_state(before, real, 0)
        events.append(assert_same_step(ours, before, state, real, actions))
    return after, events


def test_a_ring_turns_with_its_loads_and_those_behind_it_wait():
    ring = [[0, 1, 3, 0], [0, 2, 1, 1], [1, 2, 2, 1], [1, 1, 0, 0]]
    others = [[1, 3, 2, 0], [1, 4, 2, 0], [2, 0, 0, 0], [2, 4, 1, 0]]
    env, data = staged(1, ring + others, [[2, 0, 2, 0, 0], [1, 0, 1, 0, 0], [0, 0, 0, 0, 2]])
    _, (events,) = step_staged(env, data, [FORWARD] * 8)
    assert events >= {"ring", "wait behind a ring or a swap"}
    assert env.variables["place"][0, :5].tolist() == [[0, 2], [1, 2], [1, 1], [0, 1], [1, 3]]


def test_the_lower_index_wins_a_tie():
    others = [[0, x, 0, 0] for x in range(5)] + [[2, 0, 0, 0]]
    for pair in [[1, 1, 3, 0], [1, 3, 2, 0]], [[1, 3, 2, 0], [1, 1, 3, 0]]:
        env, data = staged(1, others + pair, [[2, 0, 2, 2, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]])
        step_staged(env, data, [FORWARD] * 8)
        assert env.variables["place"][0, 6:].tolist() == [[1, 2], pair[1][:2]]


@pytest.mark.parametrize("second", [SHELF, REQUESTED])
def test_both_goals_in_one_step_and_the_chances_of_new_requests(second):
    robots = [[1, 1, 1, 1], [1, 2, 1, 1], [1, 4, 0, 0]] + [[0, x, 0, 0] for x in range(5)]
    shelves = [[2, 0, 3 - second, 1, 0], [0, 2, second, 0, 0], [0, 0, 0, 0, 0]]
    env, data = staged(200, robots, shelves)
    after, _ = step_staged(env, data, [FORWARD] * 2 + [NONE] * 6)
    real, theirs = reference("tiny-8ag", layout=CROWDED, request_queue_size=3), []
    start = states_of(staged(1, robots, shelves)[0])[0]
    for _ in range(200):
        copy_state(start, real, 0)
        rewards = real.step([FORWARD] * 2 + [NONE] * 6)[1]
        theirs.append(
            {"all": str((rewards[1].item(), sorted([x.y, x.x] for x in real.request_queue)))}
        )
    ours = [
        {"all": str((reward.item(), (cells == REQUESTED).nonzero().tolist()))}
        for reward, cells in zip(after["agent", "reward"][:, 1], shelves_of(env), strict=True)
    ]
    assert {x["all"] for x in ours} == {x["all"] for x in theirs}
    assert_same_distribution(ours, theirs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("small-2ag-easy", {"sensor_range": 2}),
        ("medium-3ag-hard", {"normalised_coordinates": True}),
        ("large-5ag", {"column_height": 3, "sensor_range": 0}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*precision lowered")  # of the reference's own space
def test_other_sizes_and_observations(name, options):
    env = make(f"rware/{name}", 2, seed=3, debug=True, **options)
    assert play_both(env, lambda: reference(name, **options), 120, noise=0.1)["paid 1"]


def start_features(places, directions, requests):
    return {
        "first robot": tuple(places[0]),
        "last robot": tuple(places[-1]),
        "distinct cells": len(set(map(tuple, places))),
        "directions": (directions[0], directions[-1]),
        "requests": len(requests),
        "first request": tuple(min(requests)),
        "last request": tuple(max(requests)),
    }


def test_starts_have_the_distribution_of_rwares():
    env, real, ours, theirs = make("rware/tiny-4ag", 3000, seed=4), reference("tiny-4ag"), [], []
    env.reset()
    real._make_obs = lambda agent: None
    for row, state in enumerate(states_of(env)):
        requests = np.argwhere(state["shelves"] == REQUESTED).tolist()
        ours.append(start_features(state["place"].tolist(), state["direction"].tolist(), requests))
        real.reset(seed=row)
        places, requests = ([(x.y, x.x) for x in own] for own in (real.agents, real.request_queue))
        theirs.append(start_features(places, [x.dir.value for x in real.agents], requests))
    assert_same_distribution(ours, theirs)
    assert not env.variables["loaded"].any()
    assert ((shelves_of(env) == 0).numpy() == real.highways).all()


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("rware/tiny-4ag-v2", {}, "Did you mean 'rware/tiny-4ag'"),
        ("rware/tiny-1ag-hard", {}, "request_queue_size must be a whole number, 1 or more"),
        ("rware/tiny-16ag-easy", {}, "below the number of shelves, 32"),
        ("rware/tiny-111ag", {}, "room for 110 robots"),
        ("rware/tiny-2ag", {"reward_type": "two-stage"}, "Did you mean 'two_stage'"),
        ("rware/tiny-2ag", {"column_height": 300}, "256 cells"),
        ("rware/tiny-2ag", {"layout": "xxx\n.g"}, "Line 2 of the layout has 2 cells"),
        ("rware/tiny-2ag", {"layout": "\ufeff\r\nxxx\r\n.g#"}, "Line 3 of the layout has '#'"),
        ("rware/tiny-2ag", {"layout": "xxx\n..."}, "needs a goal"),
        ("rware/tiny-2ag", {"layout": ["xxx", ".g."]}, "must be text"),
    ],
)
def test_bad_scenarios_are_refused(id, options, message):
    with pytest.raises(InputError, match=message):
        make(id, **options)
