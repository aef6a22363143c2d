"""The seeds of the first release give the same trajectories."""

import pytest
from stored.tape import Player, read
from stored.trajectories import ARCHIVE, CASES, TOLERANCE, play


@pytest.mark.parametrize(("name", "mode"), [(x, mode) for x in CASES for mode in CASES[x].modes])
def test_a_compiled_env_plays_as_it_did(name, mode):
    tape = Player(read(ARCHIVE, f"{name}/{mode}.pt"), TOLERANCE)
    play(CASES[name], CASES[name].build(debug=mode == "debug"), tape)
    tape.require_finished()
