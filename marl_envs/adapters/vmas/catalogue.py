"""The scenarios that VMAS ships, read from its files: importing it takes seconds."""

from __future__ import annotations

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from marl_envs.core.errors import InputError, suggest
from marl_envs.extras import MissingExtraError

# The scenarios whose full reset treats every row alike and on its own, and leaves all of a row's
# state in tensors that start with the batch dimension. The tests show it for each.
# The others draw one value for the whole batch, or keep state elsewhere.
RESET_IN_BATCHES = frozenset(
    """
    balance buzz_wire circle_trajectory diff_drive discovery dispersion dropout drone flocking goal
    joint_passage_size kinematic_bicycle line_trajectory multi_give_way navigation pollock
    reverse_transport simple simple_crypto simple_spread simple_tag simple_world_comm transport
    vel_control waterfall wheel
    """.split()  # noqa: SIM905
)

_ONE_GOAL = "the scenario has one goal for all rows, which only a reset of all of them draws"
# Where one row can tell what the others have been doing.
ROWS_INTERACT = {
    "football": "the scripted team's random draws depend on the state of every row",
    "het_mass": "the scenario has one mass for all rows, which only a reset of all of them draws",
    "simple_adversary": _ONE_GOAL,
    "simple_push": _ONE_GOAL,
    "simple_reference": _ONE_GOAL,
    "simple_speaker_listener": _ONE_GOAL,
}

WITHOUT_PYGLET = "pip install gym six && pip install --no-deps 'vmas>=1.5.2,<1.6'"

SIMULATOR_OPTIONS = (
    "continuous_actions",
    "multidiscrete_actions",
    "categorical_actions",
    "clamp_actions",
    "group_map",
)


@cache
def scenario_files() -> dict[str, Path]:
    package = find_spec("vmas")
    if package is None or package.origin is None:
        return {}
    files = (Path(package.origin).parent / "scenarios").rglob("[!_]*.py")
    return {file.stem: file.resolve() for file in sorted(files, key=lambda file: file.stem)}


def require_vmas() -> None:
    """It is missing where pip was told to leave out our dependencies, as beside Isaac Lab."""
    if not scenario_files():
        raise MissingExtraError(
            "This needs vmas, which is not installed. Install it without its old pyglet, which "
            f"marl_envs doesn't use: {WITHOUT_PYGLET}"
        )


def check_options(scenario: str, names: list[str]) -> None:
    """VMAS only warns of an option that it doesn't know."""
    source = scenario_files()[scenario].read_text(encoding="utf-8")
    known = [*SIMULATOR_OPTIONS, *re.findall(r"""kwargs\.(?:pop|get)\(\s*["'](\w+)""", source)]
    for name in names:
        if name not in known:
            raise InputError(f"vmas/{scenario} has no option {name!r}. {suggest(name, known)}")
