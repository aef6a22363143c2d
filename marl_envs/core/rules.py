"""The rules of specs/rules.md, one element at a time.

These functions use only `&`, `|` and comparisons. So they run unchanged on torch tensors, on NumPy
and JAX arrays, and on single flags inside a compiled kernel. A back end adds the loops, the
reductions over agents and the order of the phases, and no rule of its own.
"""

from __future__ import annotations

from typing import Any

# A bool, or an array of bools. Arguments broadcast against each other.
Flag = Any


def and_not(flag: Flag, other: Flag) -> Flag:
    """`flag & ~other` in one operation. Unlike `~`, it is also right for Python's bools."""
    return flag > other


# Flags (rule 6).


def is_done(terminated: Flag, truncated: Flag) -> Flag:
    return terminated | truncated


def implied_terminated(done: Flag, truncated: Flag) -> Flag:
    """For a source that has no `terminated`."""
    return and_not(done, truncated)


def implied_truncated(done: Flag, terminated: Flag) -> Flag:
    """An ending that is no termination."""
    return and_not(done, terminated)


def out_of_time(steps: Any, limit: Any) -> Flag:
    """Whether a time limit truncates, given the steps that include the present one."""
    return steps >= limit


# Lives (rule 7).


def end_flag(flag: Flag, alive: Flag, cause: Flag) -> Flag:
    """An agent's `terminated` or `truncated`. Only the living can end, and the dead keep theirs.

    The cause is what the env reported for the agent, or the flag of the level above.
    """
    return flag | (alive & cause)


def lives_on(alive: Flag, done: Flag) -> Flag:
    return and_not(alive, done)


def is_paid(alive: Flag, done: Flag, rewards_after_death: Flag) -> Flag:
    """Who keeps what the env pays. An agent that has yet to join never does."""
    return alive | (done & rewards_after_death)


def earns(alive: Flag, steps: Flag) -> Flag:
    """Who earns in a step: those alive, or paid, at its start, in a row that takes it."""
    return alive & steps


def acts(alive: Flag, acting: Flag) -> Flag:
    """Whose action has an effect, and is checked."""
    return alive & acting


def spawning(due: Flag, asked: Flag, alive: Flag, done: Flag, respawn: Flag) -> Flag:
    """Who starts a life at the next reset. Without `respawn`, only those who have had none."""
    return due | and_not(asked, alive | and_not(done, respawn))


def spawns(due: Flag, ended: Flag) -> Flag:
    """A life starts only in an episode that goes on."""
    return and_not(due, ended)


# The root's ending, from its agents (rule 2).


def keeps_episode_open(alive: Flag, due: Flag, done: Flag) -> Flag:
    """The living do, and so does an agent that is about to join for the first time."""
    return alive | and_not(due, done)


def derived_ending(ended: Flag, any_truncated: Flag) -> tuple[Flag, Flag]:
    """The root's `terminated` and `truncated`. It terminates only if all who decided it did."""
    return and_not(ended, any_truncated), ended & any_truncated


# Rows (rules 5 and 9).


def takes_step(step_mask: Flag, ended: Flag) -> Flag:
    """A frozen row keeps its state, and a row that has ended waits until it is reset."""
    return and_not(step_mask, ended)


def autoresets(step_mask: Flag, due: Flag) -> Flag:
    """An ended episode or a waiting life starts anew after a step, unless its row is frozen."""
    return step_mask & due
