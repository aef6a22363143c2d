"""What cooks see. The kitchen is drawn once, and each cook gets a copy of its part."""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.authoring.kernel.env import KernelEnv
from marl_envs.worlds.overcooked.kitchen import (
    BUTTON,
    COOKED,
    FLOOR,
    HATCH,
    PILE,
    PLATE,
    POT,
    SIGN,
    Kitchen,
    amount,
    ingredient,
)

_HELD = 5  # A cook has a channel for its place and four for its facing, and then its item.


def channels(kinds: int) -> tuple[int, int, int, int, int]:
    """Where the blocks after one's own start: other cooks, fixtures, items, recipe, timer.

    An item has `2 + kinds` channels.
    """
    others = _HELD + 2 + kinds
    items = 2 * others + PILE + kinds
    return others, 2 * others, items, items + 2 + kinds, items + 2 * (2 + kinds)


def ingredient_count(row: Any) -> int:
    """From a shape, which the compiler knows, so that it unrolls the loops over ingredients."""
    return len(row.shuffled)


def sight_constants(kitchen: Kitchen, indicates: bool) -> dict[str, Any]:
    fixtures, (_, first, _, _, timer) = kitchen.fixtures, channels(kitchen.ingredients)
    empty = np.zeros((*fixtures.shape, timer + 1 + indicates), np.uint8)
    y, x = np.nonzero(fixtures != FLOOR)
    empty[y, x, first + fixtures[y, x]] = 1
    displays = np.isin(fixtures, (POT, SIGN, BUTTON, *[HATCH] * indicates))
    return {"empty_kitchen": empty, "displays": np.argwhere(displays).astype(np.int16)}


def look(row: Any, observations: Any, whole: Any) -> None:
    _draw_kitchen(row, whole)
    for i in range(len(observations)):
        out = observations[i]
        if row.sight:
            KernelEnv.crop(whole, row.place[i, 0], row.place[i, 1], out)
            _draw_cooks(row, i, row.place[i, 0] - row.sight, row.place[i, 1] - row.sight, out)
        else:
            out[:] = whole
            _draw_cooks(row, i, 0, 0, out)
        for k in range(ingredient_count(row) - 1):  # The last can't have moved alone.
            if row.channel[i, k] != k:
                _move_ingredients(row.channel[i], out)
                break
    _draw_cooks(row, 0, 0, 0, whole)


def _draw_kitchen(row: Any, out: Any) -> None:
    _, _, items, recipe, timer = channels(ingredient_count(row))
    out[:] = row.empty_kitchen
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):  # Empty cells too, since a processor can't predict which.
            _draw_item(row, row.items[y, x], out[y, x], items)
    for k in range(len(row.displays)):
        y, x = row.displays[k, 0], row.displays[k, 1]
        if row.fixtures[y, x] == POT:
            out[y, x, timer] = row.timers[y, x]
        elif row.fixtures[y, x] == HATCH:
            out[y, x, -1] = row.served
        elif row.fixtures[y, x] == SIGN or row.timers[y, x] > 0:
            _draw_item(row, row.recipe, out[y, x], recipe)


def _draw_cooks(row: Any, me: int, top: int, left: int, out: Any) -> None:
    """`out` has the part of the kitchen whose first cell is `(top, left)`."""
    for i in range(len(row.held)):
        y, x = row.place[i, 0] - top, row.place[i, 1] - left
        if 0 <= y < out.shape[0] and 0 <= x < out.shape[1]:
            cell, first = out[y, x], 0 if i == me else channels(ingredient_count(row))[0]
            cell[first] = cell[first + 1 + row.facing[i]] = 1
            _draw_item(row, row.held[i], cell, first + _HELD)


def _draw_item(row: Any, item: int, cell: Any, first: int) -> None:
    cell[first], cell[first + 1] = item & PLATE != 0, item & COOKED != 0
    for k in range(ingredient_count(row)):
        cell[first + 2 + k] = amount(item, k)


def _move_ingredients(channel: Any, out: Any) -> None:
    """Show each ingredient `k` in the channels of ingredient `channel[k]`."""
    others, fixtures, items, recipe, _ = channels(len(channel))
    for first in _HELD + 2, others + _HELD + 2, fixtures + PILE, items + 2, recipe + 2:
        for y in range(out.shape[0]):
            for x in range(out.shape[1]):
                amounts, item = out[y, x, first : first + len(channel)], 0
                for k in range(len(channel)):
                    item += int(amounts[k]) * ingredient(int(channel[k]))
                if item:
                    for k in range(len(channel)):
                        amounts[k] = amount(item, k)
