"""Reads a kitchen from text, and says how its fixtures and items are numbered."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations_with_replacement
from numbers import Integral
from textwrap import dedent
from typing import Any, NamedTuple

import numpy as np

from marl_envs.core.errors import InputError

# Fixtures, in the order of their channels. Ingredient k has the pile `PILE + k`.
FLOOR, COUNTER, HATCH, POT, SIGN, BUTTON, PLATES, PILE = -1, 0, 1, 2, 3, 4, 5, 6

# An item is a sum of these two, and of `ingredient(k)` for each ingredient in it. 0 is no item.
PLATE, COOKED = 1, 2
POT_SIZE, COOK_TIME = 3, 20

# A cook faces up, down, right or left. An index into a tuple would compile to branches.
DOWN, ACROSS = np.array([-1, 1, 0, 0]), np.array([0, 0, 1, -1])

_SYMBOLS = {" ": FLOOR, "A": FLOOR, "W": COUNTER, "X": HATCH, "P": POT, "R": SIGN, "L": BUTTON}
_SYMBOLS |= {"B": PLATES, "O": PILE, **{str(k): PILE + k for k in range(10)}}
_LEGEND = (
    "W (counter), A (cook), P (pot), B (plates), X (serving hatch), 0 to 9 (ingredients), "
    "R (recipe sign), L (recipe button), or a space (floor)"
)


class Kitchen(NamedTuple):
    fixtures: Any  # (height, width)
    starts: Any  # each cook's y and x
    rooms: Any  # (height, width): cells have the same number if a cook can walk between them
    recipes: Any  # each one as an item
    ingredients: int


def ingredient(k: int) -> int:
    return 4 << 2 * k


def amount(item: int, k: int) -> int:
    """How many of ingredient `k` an item has."""
    return item >> 2 * k + 2 & 3


def read_kitchen(text: Any, recipes: Any = None) -> Kitchen:
    lines = _lines(text)
    symbols = np.array([list(line) for line in lines])
    fixtures = np.array([[_SYMBOLS[x] for x in line] for line in lines], np.int8)
    piles = sorted({int(x) - PILE for x in fixtures.flat if x >= PILE})
    needs = {
        "cook (A)": "A" in symbols,
        "pot (P)": POT in fixtures,
        "plates (B)": PLATES in fixtures,
        "serving hatch (X)": HATCH in fixtures,
        "ingredient (0 to 9)": bool(piles),
    }
    if missing := [name for name, found in needs.items() if not found]:
        raise InputError(f"The layout has no {' and no '.join(missing)}, so no soup can be served.")
    if recipes is None:
        recipes = list(combinations_with_replacement(piles, POT_SIZE))
        if len(recipes) > 1 and SIGN not in fixtures and BUTTON not in fixtures:
            raise InputError(
                "The layout has several ingredients, but nothing shows the cooks the recipe. Add "
                f"a sign (R) or a button (L), or give recipes, such as recipes={[[*recipes[1]]]}."
            )
    starts = np.argwhere(symbols == "A")
    return Kitchen(fixtures, starts, _rooms(fixtures), _items(recipes, piles), piles[-1] + 1)


def _lines(text: Any) -> list[str]:
    """The lines of a closed rectangle of known symbols, without their common indentation."""
    if not isinstance(text, str) or len(text.strip().splitlines()) < 3:
        raise InputError(
            f"layout must be a text of three or more lines, one for each row of the kitchen; got "
            f"{text!r}. For a file, give Path(name).read_text(), or in a shell "
            '--option "layout=$(cat name)".'
        )
    given = [line.rstrip() for line in text.removeprefix("\ufeff").splitlines()]
    used = [at for at, line in enumerate(given) if line]
    first, last = used[0], used[-1]
    lines = dedent("\n".join(given[first : last + 1])).split("\n")
    indent = len(given[first]) - len(lines[0])
    widths = [len(line) for line in lines]
    width = max(widths, key=widths.count)

    def refuse(y: int, fault: str) -> InputError:
        return InputError(f"Line {first + y + 1} of the layout, {lines[y]!r}, {fault}")

    for y, line in enumerate(lines):
        for x, symbol in enumerate(line):
            if symbol not in _SYMBOLS:
                raise refuse(y, f"has {symbol!r} in column {indent + x + 1}. Use {_LEGEND}.")
    for y, line in enumerate(lines):
        if len(line) != width:
            raise refuse(
                y,
                f"has {len(line)} cells, but line {first + widths.index(width) + 1} has {width}. "
                "Give all lines the same length and indentation, and fill them up with W.",
            )
        for x in range(width) if y in (0, len(lines) - 1) else (0, width - 1):
            if _SYMBOLS[line[x]] == FLOOR:
                raise refuse(y, f"is open to the outside in column {indent + x + 1}. Put W there.")
    return lines


def _items(recipes: Any, piles: list[int]) -> Any:
    def is_list(value: Any) -> bool:
        return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)

    def is_recipe(value: Any) -> bool:
        whole = is_list(value) and all(isinstance(k, Integral) for k in value)
        return whole and len(value) == POT_SIZE and set(value) <= set(piles)

    if not (is_list(recipes) and len(recipes) and all(map(is_recipe, recipes))):
        raise InputError(
            f"recipes must be a list of recipes, each with {POT_SIZE} of the layout's ingredients "
            f"{piles}, such as {[piles[:1] * POT_SIZE]}; got {recipes!r}."
        )
    return np.array([sum(ingredient(int(k)) for k in recipe) for recipe in recipes], np.int32)


def _rooms(fixtures: Any) -> Any:
    rooms = np.full(fixtures.shape, -1, np.int32)
    for number, cell in enumerate(np.argwhere(fixtures == FLOOR)):
        reached = [tuple(cell)]
        while reached:
            y, x = reached.pop()
            if fixtures[y, x] == FLOOR and rooms[y, x] < 0:
                rooms[y, x] = number
                reached += [(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)]
    return rooms
