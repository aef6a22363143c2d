"""What an env's run shows that breaks no rule, but is seldom meant."""

from __future__ import annotations

import torch
from torch import Tensor

from marl_envs.authoring.env import MultiAgentEnv
from marl_envs.core.keys import TimeStep
from marl_envs.core.masks import Level
from marl_envs.env.render import without_transforms
from marl_envs.env.specs import groups_of
from marl_envs.snapshot.aliases import is_writable, overlapping
from marl_envs.snapshot.row_arrays import find_arrays
from marl_envs.testing.driver import Driver, Step

_MOST_ROWS = 8


def listed(rows: list[int]) -> str:
    more = f" and {len(rows) - _MOST_ROWS} more" if len(rows) > _MOST_ROWS else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_MOST_ROWS]))}{more}"


def never_ended(run: Driver, steps: list[Step]) -> list[int]:
    ended = torch.stack([run.ended(step.after) for step in steps]).any(0)
    return (~ended).nonzero().flatten().tolist()


def deserted(run: Driver, steps: list[Step]) -> str | None:
    """A warning, if rows take steps with nobody alive and nobody to come."""
    tree = run.layout.tree
    owners = [tree.owner(path) for path in groups_of(run.layout)]
    levels = [x for x in owners if x is not None and x.has_alive and x.parent is not None]
    if not levels or len(levels) < len(owners):
        return None
    returning = [level for level in levels if _come_back(run, level, steps)]

    def awaited(level: Level, time_step: TimeStep) -> Tensor:
        may_join = level.spawns or run.layout.births_in_step
        agents = time_step[level.alive] | (~time_step[level.done] & may_join)
        return run.by_row(agents).any(1) | (level in returning)

    empty = torch.stack(
        [~torch.stack([awaited(x, step.before) for x in levels]).any(0) for step in steps]
    )
    if not empty.any():
        return None
    rows, first = empty.any(0).nonzero().flatten().tolist(), int(empty.any(1).nonzero()[0]) + 1
    return (
        f"Nobody is alive, and nobody is to come, on {int(empty.sum())} steps of {listed(rows)}, "
        f"from step {first} on. End the episode there: pass ends_when='all', or set the root's "
        "'terminated'."
    )


def borrowed(run: Driver, twin: Driver) -> str | None:
    """A warning, if two envs keep their rows' state in the same memory."""
    envs = [without_transforms(x.env) for x in (run, twin)]
    if run.rows == 1 or not isinstance(envs[0], MultiAgentEnv):
        return None
    own, others = ([*find_arrays(env, env.batch_size)] for env in envs)
    groups = overlapping([array for _, array in own + others])
    shared = [own[x[0]] for x in groups if x[0] < len(own) <= x[-1]]
    names = sorted(".".join(map(str, path)) for path, array in shared if is_writable(array))
    if not names:
        return None
    return (
        f"Envs from this factory share the memory of {', '.join(names)}, so a load or copy_rows in "
        "one would change the others. Clone a constant or an argument before you keep it as state; "
        "or, if it never changes, name it in declare_state(settings=...)."
    )


def _come_back(run: Driver, level: Level, steps: list[Step]) -> bool:
    """Whether any dead agent of the level got a new life within an episode."""
    for step in steps:
        dead = step.before[level.done] | step.after[level.done]
        if (run.by_row(dead & step.first[level.alive]).any(1) & ~run.ended(step.after)).any():
            return True
    return False
