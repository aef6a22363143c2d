"""How a game of Hanabi is held in a row's variables."""

from __future__ import annotations

NONE = -1

COLOUR, RANK = 0, 1  # the two numbers of a card

# `last` has the last move: its kind; a card's slot, or a hint's target and the slots that it
# touched, as bits; the card's or the hint's COLOUR and RANK; and what a played card gained.
KIND, SLOT, TARGET, TOUCHED, SCORED, GAVE_TOKEN, MOVE_FIELDS = 2, 3, 4, 5, 6, 7, 8
PLAY, DISCARD, HINT = 0, 1, 2  # Add COLOUR or RANK to HINT.
