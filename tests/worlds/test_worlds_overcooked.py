"""`overcooked/...` against JaxMARL's Overcooked V2, step for step."""

import textwrap
from collections import Counter

import jax
import numpy as np
import pytest
import torch
from jaxmarl.environments.overcooked_v2.common import StaticObject
from jaxmarl.environments.overcooked_v2.layouts import Layout, overcooked_v2_layouts
from jaxmarl.environments.overcooked_v2.overcooked import OvercookedV2
from numpy.testing import assert_array_equal
from support.beside_jaxmarl import batched, blank, keys, on_host, stacked, variables, where
from support.marks import slow
from support.same_distribution import assert_same_distribution

import marl_envs
from marl_envs import InputError
from marl_envs.worlds.overcooked.kitchen import read_kitchen
from marl_envs.worlds.overcooked.layouts import LAYOUTS

STEPS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0), (0, 0), (0, 0)])  # of each action
FACES, INTERACT = (2, 1, 3, 0), 5
CROWDED = """
WPW0WRWW
1A A WAB
WA L P X
2  A W 0
WBWXWWWW
"""
RECIPES = [[0, 0, 1], [2, 2, 2], [0, 1, 2]]
EVERY_OPTION = {
    "random_reset": True,
    "start_cooking_interaction": True,
    "negative_rewards": True,
    "indicate_successful_delivery": True,
    "op_ingredient_permutations": [0, 2],
}
GROUNDED = {
    "agent_view_size": 2,
    "negative_rewards": True,
    "sample_recipe_on_delivery": True,
    "random_agent_positions": True,
}


def both(name, rows, **options):
    if name == "custom":
        peer = OvercookedV2(Layout.from_string(CROWDED, RECIPES), **options)
        options |= {"layout": CROWDED, "recipes": RECIPES}
    else:
        peer = OvercookedV2(name, **options)
    return marl_envs.make(f"overcooked/{name}", rows, seed=0, **options), peer


class Cooks:
    """Each cook walks to a fixture that is of some use, and uses it. Some actions are random."""

    def __init__(self, fixtures):
        self.fixtures, self.goals, self.random = fixtures, {}, np.random.default_rng(0)
        self.distances = {
            tuple(x): self._distances(tuple(x)) for x in np.argwhere(fixtures != StaticObject.EMPTY)
        }

    def _distances(self, goal):
        found, queue = {goal: 0}, [goal]
        for cell in queue:
            for y, x in STEPS[:4] + cell:
                inside = 0 <= y < self.fixtures.shape[0] and 0 <= x < self.fixtures.shape[1]
                if inside and self.fixtures[y, x] == StaticObject.EMPTY and (y, x) not in found:
                    found[y, x] = found[cell] + 1
                    queue.append((y, x))
        return found

    def _use(self, cell, held, grid, recipe):
        fixture, item, timer = grid[cell]
        if fixture == StaticObject.POT:
            return 30 * (bool(item) if held < 2 else not (held & 1 or item & 2 or timer))
        if held:
            return 30 * (fixture == StaticObject.GOAL and held & 2) + 0.3
        if fixture >= StaticObject.INGREDIENT_PILE_BASE:
            return 20 if recipe & 3 * StaticObject.get_ingredient(fixture) else 3
        return 8 if fixture == StaticObject.PLATE_PILE or item else 0.5

    def act(self, who, place, facing, held, grid, recipe):
        if self.random.random() < 0.2:
            return self.random.integers(6)
        if place not in self.distances.get(self.goals.get(who), ()):
            cells = [cell for cell, reached in self.distances.items() if place in reached]
            weights = np.array([self._use(cell, held, grid, recipe) for cell in cells])
            self.goals[who] = cells[self.random.choice(len(cells), p=weights / weights.sum())]
        ways = [self.distances[self.goals[who]].get(tuple(x), 99) for x in STEPS[:4] + place]
        if min(ways) == 0 and facing == FACES[np.argmin(ways)]:
            del self.goals[who]
            return INTERACT
        return np.argmin(ways)

    def __call__(self, state):
        cooks = state.agents
        actions = np.zeros_like(cooks.dir, np.int64)
        for at in np.ndindex(actions.shape):
            own = (cooks.pos.y[at], cooks.pos.x[at]), cooks.dir[at], cooks.inventory[at]
            actions[at] = self.act(at, *own, state.grid[at[0]], state.recipe[at[0]])
        return actions


def copied(env, like):
    """Our state as the reference's, at the start of an episode."""
    own = variables(env)
    place = like.agents.pos.replace(y=own["place"][..., 0], x=own["place"][..., 1])
    shuffles = like.ingredient_permutations is not None
    return like.replace(
        agents=like.agents.replace(pos=place, dir=own["facing"], inventory=own["held"]),
        grid=np.stack([like.grid[..., 0], own["items"], own["timers"]], -1),
        recipe=own["recipe"],
        step=0 * like.step,
        done=0 * like.done,
        new_correct_delivery=own["served"],
        ingredient_permutations=own["channel"].argsort(-1) if shuffles else None,
    )


def events(before, actions, after, rewards, shaped):
    """What happened in a step, by the reference's data."""
    old, new = (np.stack([x.agents.pos.y, x.agents.pos.x], -1) for x in (before, after))
    held, holds, rows = (
        before.agents.inventory,
        after.agents.inventory,
        np.arange(len(old))[:, None],
    )
    wanted = old + STEPS[actions]
    walks = (actions < 4) & (before.grid[rows, wanted[..., 0], wanted[..., 1], 0] == 0)
    stopped = walks & (old == new).all(-1)
    enters = (wanted[:, :, None] == old[:, None]).all(-1) & walks[..., None]
    swaps = (enters & enters.transpose(0, 2, 1)).any(-1)
    faced = old + STEPS[np.argsort(FACES)[before.agents.dir]]
    fixture = before.grid[rows, faced[..., 0], faced[..., 1], 0]
    found = {
        "soup": rewards == 20,
        "wrong soup": rewards == -20,
        "button": rewards == -5,
        "filled": (shaped == 3) & (holds == 0),
        "filled wrongly": (shaped == 0) & (fixture == StaticObject.POT) & (held > holds),
        "needed plate": (shaped == 3) & (holds == 1),
        "needless plate": (shaped == 0) & (held == 0) & (holds == 1),
        "started": (shaped == 5) & (holds == 0),
        "dished": (shaped == 5) & (holds > 0),
        "put down": (fixture == StaticObject.WALL) & (held > holds),
        "picked up": (fixture == StaticObject.WALL) & (held < holds),
        "met": stopped & ~enters.any(-1),
        "swap": swaps,
        "queued": stopped & ~swaps & (enters & stopped[:, None]).any(-1),
        "followed": ~stopped & enters.any(-1),
        "new recipe": before.recipe != after.recipe,
        "time limit": after.done,
    }
    return {name: int(x.sum()) for name, x in found.items()}


@pytest.mark.parametrize(
    ("name", "options", "absent"),
    [
        ("cramped_room", {}, "wrong soup, button, filled wrongly, started, queued, new recipe"),
        slow("grounded_coord_simple", GROUNDED, "started, met, swap, queued, followed"),
        slow("custom", EVERY_OPTION, "new recipe"),
    ],
    ids=["cramped_room", "grounded_coord_simple", "custom"],
)
def test_episodes_match_step_for_step(name, options, absent):
    rows, random, happened = 24, np.random.default_rng(1), Counter()
    env, peer = both(name, rows, **options)
    see = batched(lambda state: stacked(peer.get_obs(state), peer.agents))

    @batched
    def step(key, state, actions):
        _, state, rewards, done, info = peer.step_env(key, state, dict(zip(peer.agents, actions)))  # noqa: B905
        shaped = stacked(info["shaped_reward"], peer.agents)
        return state, stacked(rewards, peer.agents), shaped, done["__all__"]

    @batched
    def whole(state):
        if state.ingredient_permutations is not None:
            state = state.replace(ingredient_permutations=state.ingredient_permutations.sort())
        return peer.get_obs_default(state)[0]

    data, cooks = env.reset(), Cooks(peer.layout.static_objects)
    state = blank(jax.vmap(peer.reset), rows)
    state.grid[..., 0] = peer.layout.static_objects
    starts, draws = np.ones(rows, bool), keys(rows)
    for _ in range(430 if name == "cramped_room" else 830):
        if starts.any():
            state = where(starts, copied(env, state), state)
            assert_array_equal(data["agent", "observation"], see(state))
            assert not data["agent", "info", "shaped_reward"][starts].any()
        actions = cooks(state)
        ours = env.step(data.set(("agent", "action"), torch.tensor(actions)))["next"]
        after, rewards, shaped, done = on_host(step(draws, state, actions))
        if peer.sample_recipe_on_delivery:
            after.recipe[after.new_correct_delivery] = variables(env)["recipe"][rewards[:, 0] > 0]
        assert_array_equal(ours["agent", "observation"], see(after))
        assert_array_equal(ours["state"], whole(after))
        assert_array_equal(ours["agent", "reward"][..., 0], rewards)
        assert_array_equal(ours["agent", "info", "shaped_reward"][..., 0], shaped)
        assert_array_equal(ours["reward"], rewards[:, :1])
        assert_array_equal(ours["truncated"][:, 0], done)
        assert not ours["terminated"].any()
        happened.update(events(state, actions, after, rewards, shaped))
        state, starts = after, done | (random.random(rows) < 0.002)
        data = env.reset({"_reset": torch.tensor(starts)})
    assert {event for event, count in happened.items() if count < 5} == set(absent.split(", "))


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_standard_kitchens_are_the_references(name):
    env, layout = marl_envs.make(f"overcooked/{name}", 24, debug=True), overcooked_v2_layouts[name]
    state, kinds = env.reset()["state"][0].numpy(), layout.num_ingredients
    assert state.shape == (layout.height, layout.width, 25 + 5 * kinds)
    fixtures = state[..., 14 + 2 * kinds : 20 + 3 * kinds] @ [1, 4, 5, 6, 7, *range(9, 10 + kinds)]
    assert_array_equal(fixtures, layout.static_objects)
    assert env.variables["place"][0].tolist() == [[y, x] for x, y in layout.agent_positions]
    assert not env.variables["facing"].any()
    recipes = {sum(4 << 2 * k for k in recipe) for recipe in layout.possible_recipes}
    assert set(env.variables["recipe"].tolist()) == recipes


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cramped_room", {"random_agent_positions": True}),
        slow("grounded_coord_simple", GROUNDED),
        slow("custom", EVERY_OPTION),
        slow("custom", EVERY_OPTION | {"start_cooking_interaction": False}),
    ],
    ids=["places", "places in rooms", "items", "items in pots that start themselves"],
)
def test_starts_have_the_references_distribution(name, options):
    env, peer = both(name, 4_000, **options)
    env.reset()
    theirs = on_host(batched(lambda key: peer.reset(key)[1])(keys(4_000)))

    def features(state):
        cooks, items = state.agents, state.grid[..., 1:].reshape(4_000, -1, 2)
        places = cooks.pos.y * peer.width + cooks.pos.x
        assert (np.diff(np.sort(places)) > 0).all()
        found = {"recipe": state.recipe, "gap": places[:, 0] - places[:, 1]}
        for i in range(peer.num_agents):
            found |= {f"place {i}": places[:, i], f"facing {i}": cooks.dir[:, i]}
            found[f"held {i}"] = cooks.inventory[:, i]
        if state.ingredient_permutations is not None:
            found["channels"] = state.ingredient_permutations[:, :2].reshape(-1, 6) @ 3 ** np.r_[:6]
        for cell in range(items.shape[1]):
            found |= {f"item {cell}": items[:, cell, 0], f"timer {cell}": items[:, cell, 1]}
        return [
            dict(zip(found, row, strict=True)) for row in np.array([*found.values()]).T.tolist()
        ]

    assert_same_distribution(features(copied(env, theirs)), features(theirs))


def test_a_full_pot_of_a_random_start_cooks_once_it_is_touched():
    env = marl_envs.make("overcooked/cramped_room")
    data = env.reset()
    env.variables["place"][0, 0] = torch.tensor([1, 2])
    env.variables["items"][0, 0, 2] = 12
    timers = []
    for action in 4, INTERACT, 4:
        data["agent", "action"] = torch.tensor([[action, 4]])
        _, data = env.step_and_maybe_reset(data)
        timers.append(int(data["state"][0, 0, 2, -1]))
    assert timers == [0, 19, 18]


def test_a_reset_refuses_shaping_that_is_no_number():
    env = marl_envs.make("overcooked/cramped_room", 2)
    with pytest.raises(ValueError, match="shaping must be a finite"):
        env.reset(options={"shaping": float("nan")})
    env.reset(options={"shaping": 0.5})
    assert env.rand_step()["next", "agent", "reward"].isfinite().all()


def test_shaping_adds_the_shaped_reward_and_can_be_faded():
    plain, shaped = (marl_envs.make("overcooked/cramped_room", 64, shaping=x) for x in (0, 0.5))
    for weight in 0.5, 0.125:
        results = []
        for env in plain, shaped:
            torch.manual_seed(0)
            results.append(env.rollout(60)["next"])
        extra = results[0]["agent", "info", "shaped_reward"]
        own = [x["agent", "reward"] for x in results]
        assert extra.any() and (own[1] == own[0] + weight * extra).all()
        assert (results[0]["reward"] == results[1]["reward"]).all()
        shaped.set_reset_options({"shaping": 0.125})


SMALL = "WWPWW\n0A A0\nW   W\nWBWXW\n"


@pytest.mark.parametrize(
    "text",
    [
        SMALL.strip(),
        SMALL.replace("0", "O"),
        "\ufeff" + SMALL.replace("\n", "\r\n"),
        SMALL.replace("\n", " \t\n"),
        f"\n\n{textwrap.indent(SMALL, '    ')}\n  ",
        textwrap.indent(SMALL, "\t"),
    ],
    ids=repr,
)
def test_a_layout_may_be_typed_in_several_ways(text):
    for ours, usual in zip(read_kitchen(text), read_kitchen(SMALL), strict=True):
        assert_array_equal(ours, usual)


def test_the_default_recipes_are_all_that_can_be_cooked():
    recipes = Layout.from_string(CROWDED).possible_recipes
    expected = sorted(sum(4 << 2 * k for k in recipe) for recipe in recipes)
    assert sorted(read_kitchen(CROWDED).recipes) == expected and len(expected) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "layout must be a text.*got None"),
        ({"layout": "kitchen.txt"}, "read_text"),
        ({"layout": "\n" + SMALL.replace("W   W", "W w W")}, "Line 4 .* 'w' in column 3"),
        ({"layout": SMALL.replace("W   W", "W\tW")}, r"Line 3 .* '\\t' in column 2"),
        ({"layout": SMALL.replace("WWPWW", "WWPW")}, "Line 1 .* 4 cells, but line 2 has 5"),
        ({"layout": SMALL.replace("W   W", "\nW   W")}, "Line 3 .* 0 cells"),
        ({"layout": SMALL.replace("W   W", "    W")}, "Line 3 .* open .* column 1"),
        ({"layout": SMALL.replace("WBWXW", "WBAXW")}, "Line 4 .* open .* column 3"),
        ({"layout": SMALL.replace("A", " ").replace("P", "W")}, r"no cook \(A\) and no pot"),
        ({"layout": SMALL.replace("A0", "A1")}, "nothing shows the cooks the recipe"),
        ({"layout": SMALL, "recipes": [[0, 0, 1]]}, r"layout's ingredients \[0\]"),
        ({"layout": SMALL, "recipes": [0, 0, 0]}, r"such as \[\[0, 0, 0\]\]"),
        ({"layout": SMALL, "recipes": []}, "list of recipes"),
        ({"layout": SMALL, "op_ingredient_permutations": [0, 1]}, r"ingredients, \[0\]"),
        ({"layout": SMALL, "op_ingredient_permutations": np.arange(2)}, r"; got \[0, 1\]"),
        ({"layout": SMALL, "agent_view_size": 0}, "1 or more"),
        ({"layout": SMALL, "shaping": float("nan")}, "finite"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        marl_envs.make("overcooked/custom", **options)
