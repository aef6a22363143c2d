"""What threads share: the exploration type, and the global generators."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from weakref import ref

from torchrl.envs import ExplorationType, exploration_type, set_exploration_type

from marl_envs.env.internals import threads_own_exploration

# Older versions of tensordict have one type for the whole process.
HAS_TYPE_BY_THREAD = "thread_local" in signature(set_exploration_type).parameters

_ACTORS: set[ref[threading.Thread]] = set()  # those that have run a policy in one of our loops
_SET_BY_MAIN: list[ExplorationType] = []


@contextmanager
def acting(exploration: ExplorationType) -> Iterator[None]:
    """For a loop in which this thread runs a policy."""
    _ACTORS.add(ref(threading.current_thread(), _ACTORS.discard))
    with ExitStack() as stack:
        # With no other actor, it is for the whole process too: a policy may have threads.
        if not (HAS_TYPE_BY_THREAD and others_draw()):
            _SET_BY_MAIN.append(exploration)
            stack.callback(_SET_BY_MAIN.pop)
            stack.enter_context(set_exploration_type(exploration))
        if HAS_TYPE_BY_THREAD:
            stack.enter_context(set_exploration_type(exploration, thread_local=True))
        yield


def callers_exploration() -> ExplorationType | None:
    """The exploration type, unless it is that of a loop in the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    if HAS_TYPE_BY_THREAD and _SET_BY_MAIN and not is_main:
        return threads_own_exploration()
    return exploration_type()


def others_draw() -> bool:
    """Whether another thread is likely to use the global generators: the main one, or an actor."""
    own, main = threading.current_thread(), threading.main_thread()
    return own is not main or any(x is not own and ref(x) in _ACTORS for x in threading.enumerate())
