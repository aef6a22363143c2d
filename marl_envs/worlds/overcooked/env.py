"""`overcooked/...`: the rules of Overcooked V2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, Unbounded

from marl_envs.authoring.group import Group
from marl_envs.authoring.kernel.env import KernelEnv
from marl_envs.core.errors import InputError
from marl_envs.core.keys import whole_number
from marl_envs.env.render import Image
from marl_envs.worlds.options import finite, switch
from marl_envs.worlds.overcooked.kitchen import (
    ACROSS,
    BUTTON,
    COOK_TIME,
    COOKED,
    COUNTER,
    DOWN,
    FLOOR,
    HATCH,
    PILE,
    PLATE,
    PLATES,
    POT,
    POT_SIZE,
    amount,
    ingredient,
    read_kitchen,
)
from marl_envs.worlds.overcooked.layouts import LAYOUTS
from marl_envs.worlds.overcooked.picture import picture
from marl_envs.worlds.overcooked.sight import channels, ingredient_count, look, sight_constants
from marl_envs.worlds.render import one_row

INTERACT, ACTIONS = 5, 6
FACING = np.array([2, 1, 3, 0])  # after the actions right, down, left and up
BUTTON_TIME, TIME_LIMIT = 10, 400
SOUP_REWARD, BUTTON_COST = 20, 5
FOR_FILLING, FOR_STARTING, FOR_A_PLATE, FOR_A_SOUP = 3, 5, 3, 5  # the shaped rewards


class Overcooked(KernelEnv):
    """Cooks put three ingredients in a pot, take the soup on a plate, and serve it.

    Observation: `(height, width, 25 + 5 * ingredients)` uint8. The channels show oneself, the
        other cooks, the fixtures, the piles, loose items, the recipe and the pots' timers.
    Action: one of 6: right, down, left, up, stay, interact.
    Reward: 20 to every cook, and at the root, for a soup of the recipe.
        `("agent", "info", "shaped_reward")` has what each cook earned on the way to one.
    Ending: truncated after `max_steps`, 400 by default.
    State: the whole kitchen, with the channels of the first cook's observation.
    Options:
        layout: the name of a standard kitchen, or one as text.
        recipes: those to draw from, each a list of three ingredients' numbers.
        agent_view_size: cooks see only so many cells each way.
        random_agent_positions: cooks start anywhere in their rooms, and face any way.
        random_reset: as that, and with random items in hands, in pots and on counters.
        start_cooking_interaction: a pot starts when an empty hand touches it, not when it is full.
        negative_rewards: a soup that is not the recipe costs 20.
        sample_recipe_on_delivery: draw a new recipe after each right soup.
        indicate_successful_delivery: a last channel marks the hatches after a right soup.
        op_ingredient_permutations: these ingredients' channels are shuffled for each cook.
        shaping: adds so many times a cook's shaped reward to its own. Also a reset option.
    """

    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        layout: str = "cramped_room",
        recipes: Sequence[Sequence[int]] | None = None,
        agent_view_size: int | None = None,
        random_agent_positions: bool = False,
        random_reset: bool = False,
        start_cooking_interaction: bool = False,
        negative_rewards: bool = False,
        sample_recipe_on_delivery: bool = False,
        indicate_successful_delivery: bool = False,
        op_ingredient_permutations: Sequence[int] | None = None,
        shaping: float = 0.0,
        max_steps: int | None = None,
        **settings: Any,
    ) -> None:
        standard = LAYOUTS.get(layout) if isinstance(layout, str) else None
        text, usual, cooks_reversed = standard or (layout, None, False)
        kitchen = read_kitchen(text, usual if recipes is None else recipes)
        size, cooks, kinds = kitchen.fixtures.shape, len(kitchen.starts), kitchen.ingredients
        indicates = switch("indicate_successful_delivery", indicate_successful_delivery)
        sight = agent_view_size is not None and whole_number("agent_view_size", agent_view_size, 1)

        def grid(height: int, width: int) -> Any:
            shape = height, width, channels(kinds)[-1] + 1 + indicates
            return Bounded(0, COOK_TIME, shape, dtype=torch.uint8)

        seen = grid(2 * sight + 1, 2 * sight + 1) if sight else grid(*size)
        info = {"shaped_reward": Unbounded(1, dtype=torch.float32)}
        super().__init__(
            {"agent": Group(cooks, seen, Categorical(ACTIONS), info=info)},
            batch_size,
            variables={
                "place": kitchen.starts[:: -1 if cooks_reversed else 1].astype(np.int16),
                "facing": np.zeros(cooks, np.int8),
                "held": np.zeros(cooks, np.int32),
                "items": np.zeros(size, np.int32),  # on counters and in pots
                "timers": np.zeros(size, np.int8),  # the steps that pots and buttons still run
                "recipe": np.int32(0),
                "served": False,  # whether the last step served a right soup
                "shaped": np.zeros(cooks, np.float32),
                # The channel in which each cook sees each ingredient.
                "channel": np.tile(np.arange(kinds, dtype=np.int8), (cooks, 1)),
            },
            constants={
                "fixtures": kitchen.fixtures,
                "timed": np.argwhere(np.isin(kitchen.fixtures, (POT, BUTTON))).astype(np.int16),
                **sight_constants(kitchen, indicates),
                "rooms": kitchen.rooms,
                "recipes": kitchen.recipes,
                "sight": int(sight),
                "shuffled": _shuffled(op_ingredient_permutations, kinds),
                "random_places": switch("random_agent_positions", random_agent_positions),
                "random_items": switch("random_reset", random_reset),
                "by_hand": switch("start_cooking_interaction", start_cooking_interaction),
                "penalises": switch("negative_rewards", negative_rewards),
                "redraws": switch("sample_recipe_on_delivery", sample_recipe_on_delivery),
            },
            scratch={"target": np.zeros((cooks, 2), np.int16), "blocked": np.zeros(cooks, bool)},
            options={"shaping": finite("shaping", shaping)},
            state=grid(*size),
            reward=Unbounded(1, dtype=torch.float32),
            max_steps=TIME_LIMIT if max_steps is None else max_steps,
            **settings,
        )
        self._fixtures = kitchen.fixtures
        self.declare_state(ignored=["_fixtures"])  # only for pictures

    @staticmethod
    def on_reset(row: Any) -> None:
        if not math.isfinite(row.options.shaping):
            raise ValueError("The reset option shaping must be a finite number.")
        row.recipe = _any_recipe(row)
        _shuffle_channels(row)
        if row.random_places or row.random_items:
            _scatter_cooks(row)
        if row.random_items:
            _scatter_items(row)

    @staticmethod
    def on_step(row: Any) -> None:
        _walk(row)
        cooks, plates, reward = len(row.held), 0, 0
        for i in range(cooks):
            plates += int(row.held[i] == PLATE)
        row.served = False
        row.shaped[:] = 0
        for i in range(cooks):
            if row.agent.action[i] == INTERACT:
                reward += _interact(row, i, plates)
        row.reward[0] = reward
        for i in range(cooks):
            row.agent.reward[i] = reward + row.options.shaping * row.shaped[i]
        _run_timers(row)
        if row.served and row.redraws:
            row.recipe = _any_recipe(row)

    @staticmethod
    def observe(row: Any) -> None:
        look(row, row.agent.observation, row.state)
        for i in range(len(row.held)):
            row.agent.info.shaped_reward[i, 0] = row.shaped[i]

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as RGB bytes with 64 pixels to a cell."""
        return picture(self._fixtures, one_row(self, self.variables, row))


def _shuffled(chosen: Any, kinds: int) -> Any:
    """Whether each ingredient is among the chosen ones."""
    chosen = [] if chosen is None else chosen
    chosen = chosen.tolist() if isinstance(chosen, np.ndarray | torch.Tensor) else chosen
    if not isinstance(chosen, Sequence) or any(k not in range(kinds) for k in chosen):
        raise InputError(
            f"op_ingredient_permutations must be a list of some of the layout's ingredients, "
            f"{list(range(kinds))}; got {chosen!r}."
        )
    return np.isin(np.arange(kinds), chosen)


# Starts.


def _any_recipe(row: Any) -> Any:
    return row.recipes[row.random.integers(len(row.recipes))]


def _any_ingredient(row: Any) -> int:
    return ingredient(row.random.integers(ingredient_count(row)))


def _shuffle_channels(row: Any) -> None:
    """A Fisher-Yates shuffle that passes over the ingredients which stay."""
    for i in range(len(row.channel)):
        for k in range(len(row.shuffled)):
            if row.shuffled[k]:
                other = row.random.integers(k + 1)
                while not row.shuffled[other]:
                    other = row.random.integers(k + 1)
                row.channel[i, k], row.channel[i, other] = row.channel[i, other], row.channel[i, k]


def _scatter_cooks(row: Any) -> None:
    place, (height, width) = row.place, row.rooms.shape
    for i in range(len(place)):
        room, free = row.rooms[place[i, 0], place[i, 1]], False
        while not free:
            place[i, 0], place[i, 1] = divmod(row.random.integers(height * width), width)
            free = row.rooms[place[i, 0], place[i, 1]] == room
            for j in range(i):
                free &= not _same(place, i, place, j)
        row.facing[i] = row.random.integers(4)


def _scatter_items(row: Any) -> None:
    for i in range(len(row.held)):
        row.held[i] = _any_item(row, 0.15)
    for y in range(row.items.shape[0]):
        for x in range(row.items.shape[1]):
            if row.fixtures[y, x] == COUNTER:
                row.items[y, x] = _any_item(row, 0.1)
            elif row.fixtures[y, x] == POT:
                _fill_pot(row, y, x)


def _any_item(row: Any, soups: float) -> Any:
    luck = row.random.uniform()
    if luck < 0.6:
        return 0 if luck < 0.5 else PLATE
    return _any_ingredient(row) if luck < 1 - soups else _any_recipe(row) + COOKED + PLATE


def _fill_pot(row: Any, y: int, x: int) -> None:
    """40% are empty, 35% are being filled, 15% cook, and 10% are ready."""
    luck = row.random.uniform()
    if luck < 0.4:
        return
    for _ in range(1 + row.random.integers(POT_SIZE) if luck < 0.75 or row.by_hand else POT_SIZE):
        row.items[y, x] += _any_ingredient(row)
    if luck >= 0.9:
        row.items[y, x] += COOKED
    elif luck >= 0.75:
        row.timers[y, x] = 1 + row.random.integers(COOK_TIME)


# The step.


def _same(cells: Any, i: int, others: Any, j: int) -> Any:
    return (cells[i, 0] == others[j, 0]) & (cells[i, 1] == others[j, 1])


def _walk(row: Any) -> None:
    """Cooks who would meet or swap places stay, and so do those whom they then block."""
    place, target, cooks = row.place, row.target, len(row.place)
    for i in range(cooks):
        # With no branches, since a processor can't predict these.
        y, x, turns = place[i, 0], place[i, 1], row.agent.action[i] < len(FACING)
        way = FACING[row.agent.action[i] % len(FACING)]
        row.facing[i] += turns * (way - row.facing[i])
        goes = turns & (row.fixtures[y + DOWN[way], x + ACROSS[way]] == FLOOR)
        target[i, 0], target[i, 1] = y + goes * DOWN[way], x + goes * ACROSS[way]
    settled = False
    while not settled:
        settled = True
        for i in range(cooks):
            for j in range(i):
                swap = _same(target, i, place, j) & _same(target, j, place, i)
                if swap | _same(target, i, target, j):
                    row.blocked[i] = row.blocked[j] = True
        for i in range(cooks):
            if row.blocked[i] and not _same(target, i, place, i):
                target[i, 0], target[i, 1], settled = place[i, 0], place[i, 1], False
    for i in range(cooks):
        place[i, 0], place[i, 1] = target[i, 0], target[i, 1]


def _interact(row: Any, i: int, plates: int) -> int:
    """Returns what the team earns. The cooks held so many `plates` when the step began."""
    y, x = row.place[i, 0] + DOWN[row.facing[i]], row.place[i, 1] + ACROSS[row.facing[i]]
    fixture, held = int(row.fixtures[y, x]), row.held[i]
    if fixture == POT:
        _use_pot(row, i, y, x)
    elif fixture == COUNTER and (held == 0 or row.items[y, x] == 0):
        row.held[i], row.items[y, x] = row.items[y, x], held
    elif fixture == HATCH and held & COOKED:
        row.held[i] = 0
        if held == row.recipe + COOKED + PLATE:
            row.served = True
            return SOUP_REWARD
        return -SOUP_REWARD if row.penalises else 0
    elif held == 0 and fixture >= PILE:
        row.held[i] = ingredient(fixture - PILE)
    elif held == 0 and fixture == PLATES:
        row.held[i] = PLATE
        row.shaped[i] = FOR_A_PLATE if _needs_a_plate(row, plates) else 0
    elif held == 0 and fixture == BUTTON:
        row.timers[y, x] = BUTTON_TIME
        return -BUTTON_COST
    return 0


def _use_pot(row: Any, i: int, y: int, x: int) -> None:
    held, soup = row.held[i], row.items[y, x]
    if soup & COOKED and held == PLATE:
        row.held[i], row.items[y, x] = soup + PLATE, 0
        row.shaped[i] = FOR_A_SOUP if soup == row.recipe + COOKED else 0
    if soup & COOKED or row.timers[y, x] > 0:
        return
    count = 0
    for k in range(ingredient_count(row)):
        count += amount(soup, k)
    if held != 0 and not held & PLATE and count < POT_SIZE:
        row.held[i], row.items[y, x], count = 0, soup + held, count + 1
        bits = 3 * held  # those that count this ingredient
        row.shaped[i] = FOR_FILLING if soup & bits < row.recipe & bits else 0
    if row.by_hand and held == 0 and count > 0:
        row.timers[y, x] = COOK_TIME
        row.shaped[i] = FOR_STARTING if soup == row.recipe else 0
    elif not row.by_hand and count == POT_SIZE:
        row.timers[y, x] = COOK_TIME


def _needs_a_plate(row: Any, plates: int) -> bool:
    """Whether more pots are in use than plates are held, and no plate lies on a counter."""
    pots = 0
    for y in range(row.items.shape[0]):
        for x in range(row.items.shape[1]):
            if row.items[y, x] == PLATE:
                return False
            pots += int(row.fixtures[y, x] == POT and row.items[y, x] != 0)
    return plates < pots


def _run_timers(row: Any) -> None:
    for k in range(len(row.timed)):
        y, x = row.timed[k, 0], row.timed[k, 1]
        if row.timers[y, x] > 0:
            row.timers[y, x] -= 1
            if row.timers[y, x] == 0 and row.fixtures[y, x] == POT:
                row.items[y, x] += COOKED
