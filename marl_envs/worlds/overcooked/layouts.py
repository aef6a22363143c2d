"""The standard kitchens, as Overcooked-AI and Overcooked V2 have them. Free of NumPy and torch."""

from __future__ import annotations

from typing import NamedTuple


class Standard(NamedTuple):
    text: str
    recipes: tuple[tuple[int, int, int], ...]
    cooks_reversed: bool = False  # The reference numbers them from the last `A` to the first.


_ONIONS, _EITHER = ((0, 0, 0),), ((0, 0, 0), (1, 1, 1))

LAYOUTS = {
    "cramped_room": Standard(
        """
        WWPWW
        0A A0
        W   W
        WBWXW
        """,
        _ONIONS,
        cooks_reversed=True,
    ),
    "asymm_advantages": Standard(
        """
        WWWWWWWWW
        0 WXW0W X
        W   P   W
        W A PA  W
        WWWBWBWWW
        """,
        _ONIONS,
    ),
    "coord_ring": Standard(
        """
        WWWPW
        W A P
        BAW W
        0   W
        W0XWW
        """,
        _ONIONS,
    ),
    "forced_coord": Standard(
        """
        WWWPW
        0 WAP
        0AW W
        B W W
        WWWXW
        """,
        _ONIONS,
    ),
    "counter_circuit": Standard(
        """
        WWWPPWWW
        W A    W
        B WWWW X
        W     AW
        WWW00WWW
        """,
        _ONIONS,
        cooks_reversed=True,
    ),
    "grounded_coord_simple": Standard(
        """
        WW2WWWWW
        W  WB  0
        R ALPA X
        W  WB  1
        WW2WWWWW
        """,
        _EITHER,
    ),
    "grounded_coord_ring": Standard(
        """
        WWW2R2WWW
        W       W
        W WWLWW W
        2 0   B 2
        RAXAP X R
        2 1   B 2
        W WWLWW W
        W       W
        WWW2R2WWW
        """,
        _EITHER,
    ),
    "test_time_simple": Standard(
        """
        WW2WWWWW
        W  WB  0
        R AWPA X
        W  WB  1
        WW2WWWWW
        """,
        _EITHER,
    ),
    "test_time_wide": Standard(
        """
        WWXBWW
        0 A  0
        1    1
        WPWPWW
        3 A  3
        W    W
        WWRWWW
        """,
        _EITHER,
    ),
    "demo_cook_simple": Standard(
        """
        WWWWWR2W0WW
        0      W  B
        W     APA X
        1      W  B
        WWWWWR2W1WW
        """,
        _EITHER,
    ),
    "demo_cook_wide": Standard(
        """
        WWWWBXBWWWW
        WWW0 A 1WWW
        WWWWWPWWWWW
        W    A    W
        0  W3R3W  0
        W1WWWWWWW1W
        """,
        _EITHER,
    ),
}
