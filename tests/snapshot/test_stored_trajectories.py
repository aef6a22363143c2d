"""The seeds of the first release give the same trajectories."""

import pytest
from stored.tape import Player, read
from stored.trajectories import ARCHIVE, CASES, TOLERANCE, play
from support.marks import slow


# A name with a comma is of a world with other options, for which it is compiled anew.
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        slow(name, mode) if "," in name and mode == "compiled" else (name, mode)
        for name, case in CASES.items()
        for mode in case.modes
    ],
)
def test_a_compiled_env_plays_as_it_did(name, mode):
    tape = Player(read(ARCHIVE, f"{name}/{mode}.pt"), TOLERANCE)
    play(CASES[name], CASES[name].build(debug=mode == "debug"), tape)
    tape.require_finished()
