"""Draws a game of Hanabi. A card shows its rank as pips."""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.env.render import Image
from marl_envs.worlds.hanabi.cards import COLOUR, NONE, RANK
from marl_envs.worlds.render import Colour, box, canvas, disc

_COLOURS = [(0.9, 0.2, 0.2), (0.98, 0.85, 0.2), (0.25, 0.75, 0.3), (0.95, 0.95, 0.95)]
_COLOURS += [(0.3, 0.5, 0.95), (0.75, 0.4, 0.9), (1, 0.6, 0.2)]
_TABLE, _EMPTY, _GREY, _BLACK = (0.08, 0.1, 0.18), (0.16, 0.19, 0.3), (0.7, 0.7, 0.75), (0, 0, 0)
_LEFT, _WIDTH, _HEIGHT, _ACROSS, _DOWN = 32, 48, 60, 60, 96  # pixels


def picture(values: dict[str, Any]) -> Image:
    """From the top: deck, hint tokens and lives; fireworks above their discards; the hands.

    The marks under a card in a hand are the colours and the ranks that it may have.
    """
    hands, (colours, ranks) = values["hands"], values["discards"].shape
    width = _LEFT + max(colours, hands.shape[1], 5) * _ACROSS + 20
    top = 144 + 10 * ranks
    image = canvas(top + len(hands) * _DOWN, width, _TABLE)
    left = 1 - values["drawn"] / len(values["deck"])
    box(image, _LEFT, 10, width - 2 * _LEFT, 8, _EMPTY)
    box(image, _LEFT, 10, (width - 2 * _LEFT) * left, 8, _GREY)
    for y, name, colour in (32, "tokens", (0.4, 0.75, 1)), (50, "lives", (1, 0.35, 0.3)):
        for k in range(values[name]):
            disc(image, _LEFT + 7 + 18 * k, y, 7, colour)
    for c, height in enumerate(values["fireworks"]):
        x = _LEFT + c * _ACROSS
        _card(image, x, 66, np.multiply(_COLOURS[c], 1 if height else 0.35).tolist(), height)
        for rank, count in enumerate(values["discards"][c]):
            for copy in range(count):
                box(image, x + 12 * copy, 132 + 10 * rank, 10, 8, _COLOURS[c])
    for seat, hand in enumerate(hands):
        y = top + seat * _DOWN
        disc(image, _LEFT / 2, y + _HEIGHT / 2, 7, _GREY if seat == values["mover"] else _EMPTY)
        for slot, card in enumerate(hand[hand[:, COLOUR] != NONE]):
            x = _LEFT + slot * _ACROSS
            _card(image, x, y, _COLOURS[card[COLOUR]], card[RANK] + 1)
            known = values["knowledge"][seat, slot, : colours * ranks].reshape(colours, ranks)
            for aspect, shades in (COLOUR, _COLOURS[:colours]), (RANK, [_GREY] * ranks):
                for k, shade in enumerate(shades):
                    step, may_be = _WIDTH / len(shades), known.take(k, aspect).any()
                    at = y + _HEIGHT + 4 + 10 * aspect
                    box(image, x + k * step, at, step - 2, 7, shade if may_be else _EMPTY)
    return image


def _card(image: Image, x: float, y: float, colour: Colour, pips: int) -> None:
    box(image, x, y, _WIDTH, _HEIGHT, colour)
    for pip in range(pips):
        angle, spread = 2 * np.pi * pip / pips, 13 * (pips > 1)
        across, down = spread * np.sin(angle), -spread * np.cos(angle)
        disc(image, x + _WIDTH / 2 + across, y + _HEIGHT / 2 + down, 5, _BLACK)
