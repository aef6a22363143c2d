"""`hanabi/...`: the rules of Hanabi."""

from __future__ import annotations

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
from marl_envs.worlds.hanabi.cards import (
    COLOUR,
    DISCARD,
    GAVE_TOKEN,
    HINT,
    KIND,
    MOVE_FIELDS,
    NONE,
    PLAY,
    RANK,
    SCORED,
    SLOT,
    TARGET,
    TOUCHED,
)
from marl_envs.worlds.hanabi.encoding import encode, encoded_size
from marl_envs.worlds.hanabi.picture import picture
from marl_envs.worlds.options import switch
from marl_envs.worlds.render import one_row

MOST = 7  # colours, ranks, and cards in a hand


class Hanabi(KernelEnv):
    """Players take turns to play a card, discard one, or give a hint.

    Observation: `(658,)` uint8 for two players of the full game: the others' hands, the board, the
        discards, the last move, and what each player knows of each card.
    Action: one of 21: discard a card, play a card, hint a colour, hint a rank, wait.
        `action_mask` has the legal ones; for all but the mover, that is only to wait.
    Reward: the change in the score, to every player and at the root. A loss takes it back to 0.
    Ending: terminated when the fireworks are complete, or each player has had a turn after the
        last card was drawn. The game is lost with the last life, or by an illegal move.
    State: none.
    Options:
        num_agents: from 2 to 5.
        num_colors, num_ranks, max_info_tokens, max_life_tokens: the size of the game.
        hand_size: by default 5 for up to three players, and 4 for more.
        num_cards_of_rank: by default 3 of the lowest rank, 1 of the highest, and 2 of the others.
        shuffle_player_order: seat the agents anew for each game.
        weighted_knowledge: weight each card that a card may be by the copies left, as JaxMARL
            does. The observation is then float32.
    """

    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        num_agents: int = 2,
        num_colors: int = 5,
        num_ranks: int = 5,
        hand_size: int | None = None,
        max_info_tokens: int = 8,
        max_life_tokens: int = 3,
        num_cards_of_rank: Sequence[int] | None = None,
        shuffle_player_order: bool = False,
        weighted_knowledge: bool = False,
        **settings: Any,
    ) -> None:
        players = _count("num_agents", num_agents, 2, 5)
        colours, ranks = _count("num_colors", num_colors), _count("num_ranks", num_ranks)
        slots = _count("hand_size", 5 - players // 4 if hand_size is None else hand_size)
        tokens = whole_number("max_info_tokens", max_info_tokens, 1)
        lives = whole_number("max_life_tokens", max_life_tokens, 1)
        copies = _copies(num_cards_of_rank, ranks)
        deck = [(c, r) for c in range(colours) for r in range(ranks) for _ in range(copies[r])]
        if len(deck) <= players * slots:
            raise InputError(
                f"A deck of {len(deck)} cards is too small for {players} hands of {slots}. Lower "
                "num_agents or hand_size."
            )
        weighted = switch("weighted_knowledge", weighted_knowledge)
        size = encoded_size(players, slots, colours, ranks, len(deck), tokens + lives)
        seen = Bounded(0, 1, (size,), dtype=torch.float32 if weighted else torch.uint8)
        moves = 2 * slots + (players - 1) * (colours + ranks) + 1
        numbered = [(card, k) for card, n in enumerate(copies * colours) for k in range(n)]
        unknown = np.repeat(np.array([1, 0], np.uint8), [colours * ranks, colours + ranks])
        super().__init__(
            {"agent": Group(players, seen, Categorical(moves), takes_turns=True, action_mask=True)},
            batch_size,
            variables={
                "deck": np.array(deck, np.int8),
                "drawn": players * slots,
                "hands": np.zeros((players, slots, 2), np.int8),  # oldest card first
                # For each card in a hand: the cards that it may be, and then the colour and the
                # rank that hints have named.
                "knowledge": np.tile(unknown, (players, slots, 1)),
                "fireworks": np.zeros(colours, np.int8),
                "discards": np.zeros((colours, ranks), np.int8),
                "tokens": tokens,
                "lives": lives,
                "last": np.full(MOVE_FIELDS, NONE, np.int8),
                "seats": np.arange(players, dtype=np.int8),  # the agent in each
                "mover": 0,  # a seat
                "turns_left": players + 1,  # counts down from the move that draws the last card
            },
            constants={
                "copies": copies,
                # Each card of a sorted deck, and which copy of its kind it is.
                "sorted_deck": np.array([*zip(*numbered, strict=True)], np.int16),
                "most_tokens": tokens,
                "most_lives": lives,
                "shuffles_seats": switch("shuffle_player_order", shuffle_player_order),
                "weighted": weighted,
            },
            scratch={"legal": np.zeros(moves, bool), "left": np.zeros(colours * ranks, np.int32)},
            flags=["terminated"],
            reward=Unbounded(1, dtype=torch.float32),
            **settings,
        )

    @staticmethod
    def on_reset(row: Any) -> None:
        row.random.shuffle(row.deck)
        if row.shuffles_seats:
            row.random.shuffle(row.seats)
        players, slots = row.hands.shape[:2]
        for card in range(players * slots):
            for aspect in range(2):
                row.hands[card // slots, card % slots, aspect] = row.deck[card, aspect]

    @staticmethod
    def on_step(row: Any) -> None:
        players, slots = row.hands.shape[:2]
        action, before = row.agent.action[row.seats[row.mover]], _score(row)
        row.last[:] = NONE
        _mark_legal(row, row.legal)
        if not row.legal[action]:
            row.lives = 0
        elif action < 2 * slots:
            _give_up_card(row, DISCARD if action < slots else PLAY, action % slots)
        else:
            _hint(row, action)
        row.mover = (row.mover + 1) % players
        row.turns_left -= int(row.drawn == len(row.deck))
        score = _score(row)
        row.agent.reward[:] = row.reward[0] = score - before
        row.terminated = row.lives == 0 or row.turns_left == 0 or score == row.discards.size

    @staticmethod
    def observe(row: Any) -> None:
        encode(row, row.agent.observation)
        mover, masks = row.seats[row.mover], row.agent.action_mask
        row.agent.acting[mover] = True
        for i in range(len(masks)):
            # A mover can be without a card only when the game is over.
            masks[i, -1] = i != mover or row.hands[row.mover, 0, COLOUR] == NONE
        _mark_legal(row, masks[mover])

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as RGB bytes."""
        return picture(one_row(self, self.variables, row))


def _count(name: str, value: Any, least: int = 1, most: int = MOST) -> int:
    if whole_number(name, value, least) > most:
        raise InputError(f"{name} must be from {least} to {most}; got {value}.")
    return int(value)


def _copies(given: Any, ranks: int) -> list[int]:
    if given is None:
        return [3 if rank == 0 else 1 if rank == ranks - 1 else 2 for rank in range(ranks)]
    if not isinstance(given, Sequence | np.ndarray) or len(given) != ranks:
        raise InputError(
            f"num_cards_of_rank must list a number for each of the {ranks} ranks; got {given!r}."
        )
    return [_count("Each of num_cards_of_rank", x, most=100) for x in given]


def _score(row: Any) -> int:
    score = 0
    for colour in range(len(row.fireworks)):
        score += int(row.fireworks[colour])
    return score if row.lives > 0 else 0


def _read_hint(row: Any, action: int) -> tuple[int, int, int]:
    """The seat that a hint is for; COLOUR or RANK; and which one."""
    (players, slots), (colours, ranks) = row.hands.shape[:2], row.discards.shape
    hint, colour_hints = action - 2 * slots, (players - 1) * colours
    if hint < colour_hints:
        return (row.mover + 1 + hint // colours) % players, COLOUR, hint % colours
    hint -= colour_hints
    return (row.mover + 1 + hint // ranks) % players, RANK, hint % ranks


def _mark_legal(row: Any, legal: Any) -> None:
    """The mover's moves. A hint needs a token, and must touch a card."""
    (players, slots), (colours, ranks) = row.hands.shape[:2], row.discards.shape
    colour_hints, rank_hints = 2 * slots, 2 * slots + (players - 1) * colours
    for slot in range(slots):
        held = row.hands[row.mover, slot, COLOUR] != NONE
        legal[slot], legal[slots + slot] = held and row.tokens < row.most_tokens, held
    for other in range(players - 1 if row.tokens > 0 else 0):
        hand = row.hands[(row.mover + 1 + other) % players]
        for slot in range(slots):
            if hand[slot, COLOUR] != NONE:
                legal[colour_hints + other * colours + int(hand[slot, COLOUR])] = True
                legal[rank_hints + other * ranks + int(hand[slot, RANK])] = True


def _give_up_card(row: Any, kind: int, slot: int) -> None:
    hand, last = row.hands[row.mover], row.last
    colour, rank = hand[slot, COLOUR], hand[slot, RANK]
    scores = kind == PLAY and rank == row.fireworks[colour]
    completes = scores and rank == row.discards.shape[1] - 1 and row.tokens < row.most_tokens
    if scores:
        row.fireworks[colour] += 1
    else:
        row.discards[colour, rank] += 1
        row.lives -= int(kind == PLAY)
    row.tokens += int(kind == DISCARD or completes)
    last[KIND], last[SLOT], last[COLOUR], last[RANK] = kind, slot, colour, rank
    last[SCORED], last[GAVE_TOKEN] = scores, completes
    _replace_card(row, hand, row.knowledge[row.mover], slot)


def _replace_card(row: Any, hand: Any, knowledge: Any, slot: int) -> None:
    """The newer cards move up, and the last slot gets one from the deck, if there is any."""
    drawn = row.drawn < len(row.deck)
    for newer in range(slot + 1, len(hand)):
        for aspect in range(2):
            hand[newer - 1, aspect] = hand[newer, aspect]
        for k in range(knowledge.shape[1]):
            knowledge[newer - 1, k] = knowledge[newer, k]
    for aspect in range(2):
        hand[-1, aspect] = row.deck[row.drawn, aspect] if drawn else NONE
    for k in range(knowledge.shape[1]):
        knowledge[-1, k] = drawn and k < row.discards.size
    row.drawn += int(drawn)


def _hint(row: Any, action: int) -> None:
    seat, aspect, value = _read_hint(row, action)
    (colours, ranks), last, touched = row.discards.shape, row.last, 0
    for slot in range(row.hands.shape[1]):
        known, fits = row.knowledge[seat, slot], row.hands[seat, slot, aspect] == value
        for colour in range(colours):
            for rank in range(ranks):
                known[colour * ranks + rank] &= ((rank if aspect else colour) == value) == fits
        known[colours * ranks + aspect * colours + value] |= fits
        touched |= int(fits) << slot
    row.tokens -= 1
    last[KIND], last[TARGET], last[TOUCHED], last[aspect] = HINT + aspect, seat, touched, value
