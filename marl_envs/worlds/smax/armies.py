"""The kinds of unit and the standard armies, with SMAX's figures. Free of NumPy and torch."""

from __future__ import annotations

from typing import NamedTuple


class Unit(NamedTuple):
    speed: float
    damage: float
    reach: float
    sight: float
    radius: float
    full_health: float
    reload: float  # seconds between shots


UNITS = {
    "marine": Unit(3.15, 9, 5, 9, 0.375, 45, 0.61),
    "marauder": Unit(2.25, 10, 6, 10, 0.5625, 125, 1.07),
    "stalker": Unit(4.13, 13, 6, 10, 0.625, 160, 1.87),
    "zealot": Unit(3.15, 8, 2, 9, 0.5, 150, 0.86),
    "zergling": Unit(4.13, 5, 2, 8, 0.375, 35, 0.5),
    "hydralisk": Unit(3.15, 12, 5, 9, 0.625, 80, 0.59),
}


class Armies(NamedTuple):
    allies: list[int]  # each one's place in UNITS
    enemies: list[int]
    drawn: bool = False  # Each episode draws its own army, and where the teams start.


_M, _S, _Z, _H = ([list(UNITS).index(x)] for x in ("marine", "stalker", "zealot", "hydralisk"))

ARMIES = {
    "2s3z": Armies(2 * _S + 3 * _Z, 2 * _S + 3 * _Z),
    "3s5z": Armies(3 * _S + 5 * _Z, 3 * _S + 5 * _Z),
    "3s5z_vs_3s6z": Armies(3 * _S + 5 * _Z, 3 * _S + 6 * _Z),
    "3s_vs_5z": Armies(3 * _S, 5 * _Z),
    "6h_vs_8z": Armies(6 * _H, 8 * _Z),
    **{f"{n}m": Armies(n * _M, n * _M) for n in (3, 8, 25)},
    **{f"{n}m_vs_{m}m": Armies(n * _M, m * _M) for n, m in ((5, 6), (10, 11), (27, 30))},
    **{f"smacv2_{n}_units": Armies(n * _M, n * _M, drawn=True) for n in (5, 10, 20)},
}
