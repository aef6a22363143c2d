"""What the players see, in the layout of DeepMind's Hanabi Learning Environment.

Each player counts seats from its own. A card is one of `colours * ranks` values, colour by colour.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.worlds.hanabi.cards import (
    COLOUR,
    GAVE_TOKEN,
    HINT,
    KIND,
    NONE,
    RANK,
    SCORED,
    SLOT,
    TARGET,
    TOUCHED,
)


def encoded_size(players: int, slots: int, colours: int, ranks: int, deck: int, tokens: int) -> int:
    cards = colours * ranks
    hands = (players - 1) * slots * cards + players
    board = deck - players * slots + cards + tokens
    last_move = 2 * players + 4 + colours + ranks + 2 * slots + cards + 2
    return hands + board + deck + last_move + players * slots * (cards + colours + ranks)


def encode(row: Any, observations: Any) -> None:
    """What all players see is worked out for the first seat, and copied to the others."""
    players, slots = row.hands.shape[:2]
    first, board = observations[row.seats[0]], (players - 1) * slots * row.discards.size + players
    knowledge, hand_size = len(first) - row.knowledge.size, row.knowledge[0].size
    last_move = _board(row, first, board)
    _knowledge(row, first[knowledge:])
    for me in range(1, players):
        out, turn = observations[row.seats[me]], me * hand_size
        _copy(first[board:last_move], out[board:])
        _copy(first[knowledge + turn :], out[knowledge:])
        _copy(first[knowledge : knowledge + turn], out[len(out) - turn :])
    for me in range(players):
        _hands(row, me, observations[row.seats[me]])
        if row.last[KIND] != NONE:
            _last_move(row, me, observations[row.seats[me], last_move:])


def _copy(source: Any, target: Any) -> None:
    for k in range(min(len(source), len(target))):
        target[k] = source[k]


def _hands(row: Any, me: int, out: Any) -> None:
    """The others' cards, and who is short of one."""
    (players, slots), cards, ranks = row.hands.shape[:2], row.discards.size, len(row.copies)
    for away in range(players):
        hand = row.hands[(me + away) % players]
        out[(players - 1) * slots * cards + away] = hand[-1, COLOUR] == NONE
        for slot in range(slots):
            if away > 0 and hand[slot, COLOUR] != NONE:
                card = int(hand[slot, COLOUR]) * ranks + int(hand[slot, RANK])
                out[((away - 1) * slots + slot) * cards + card] = 1


def _board(row: Any, out: Any, at: int) -> int:
    """The deck, the fireworks, the tokens and the discards. Returns where they end."""
    (players, slots), (colours, ranks) = row.hands.shape[:2], row.discards.shape
    at = _thermometer(len(row.deck) - row.drawn, len(row.deck) - players * slots, out, at)
    for colour in range(colours):
        for rank in range(ranks):
            out[at + rank] = row.fireworks[colour] == rank + 1
        at += ranks
    at = _thermometer(row.tokens, row.most_tokens, out, at)
    at = _thermometer(row.lives, row.most_lives, out, at)
    discards = out[at : at + len(row.deck)]
    assert len(discards) == len(row.deck)  # The compiler can then drop the checks in the loop.
    for k in range(len(row.deck)):
        discards[k] = row.discards.flat[np.uint64(row.sorted_deck[0, k])] > row.sorted_deck[1, k]
    return int(at + len(row.deck))


def _thermometer(number: int, most: int, out: Any, at: int) -> int:
    """Returns its end. It writes the zeros too, since a processor can't predict `number`."""
    for k in range(most):
        out[at + k] = k < number
    return at + most


def _last_move(row: Any, me: int, out: Any) -> None:
    (players, slots), (colours, ranks) = row.hands.shape[:2], row.discards.shape
    last = row.last
    kind, colour, rank = int(last[KIND]), int(last[COLOUR]), int(last[RANK])
    out[(row.mover - 1 - me) % players] = out[players + kind] = 1
    hint = 2 * players + 4
    touched = hint + colours + ranks
    card = touched + 2 * slots
    if kind >= HINT:
        out[players + 4 + (last[TARGET] - me) % players] = 1
        out[hint + (colour if kind == HINT + COLOUR else colours + rank)] = 1
        for slot in range(slots):
            out[touched + slot] = last[TOUCHED] >> slot & 1
    else:
        out[touched + slots + int(last[SLOT])] = out[card + colour * ranks + rank] = 1
        out[card + colours * ranks] = last[SCORED]
        out[card + colours * ranks + 1] = last[GAVE_TOKEN]


def _knowledge(row: Any, out: Any) -> None:
    (players, slots, size), (colours, ranks) = row.knowledge.shape, row.discards.shape
    if not row.weighted:
        for k in range(row.knowledge.size):
            out[k] = row.knowledge.flat[k]
        return
    for colour in range(colours):
        for rank in range(ranks):
            gone = row.discards[colour, rank] + int(rank < row.fireworks[colour])
            row.left[colour * ranks + rank] = row.copies[rank] - gone
    for seat in range(players):
        for slot in range(slots):
            start = (seat * slots + slot) * size
            _weigh(row.knowledge[seat, slot], row.left, out[start : start + size])


def _weigh(known: Any, left: Any, out: Any) -> None:
    """Arithmetic in 32 bits, and a check that the compiler can see, let it use vectors."""
    assert len(out) == len(known)
    total: Any = np.int32(0)
    for card in range(len(left)):
        total = np.int32(total + known[card] * left[card])
    share = np.float32(1) / np.float32(max(total, 1))
    for card in range(len(left)):
        out[card] = np.float32(known[card]) * np.float32(left[card]) * share
    for k in range(len(left), len(known)):
        out[k] = known[k]
