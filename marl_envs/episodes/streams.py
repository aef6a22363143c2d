"""Puts random streams back after a seeded evaluation, wherever in an env they are."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torchrl.envs
from torchrl.envs import EnvBase

from marl_envs.authoring.env import AuthoredEnv
from marl_envs.batching.envs import BatchEnv, SomeEnvs
from marl_envs.core.engine import Engine
from marl_envs.core.errors import InputError
from marl_envs.core.seeding import Seeding, digest
from marl_envs.env.base import Env
from marl_envs.env.link import engine_of
from marl_envs.env.modes import outside_inference
from marl_envs.episodes.options import ResetOptions
from marl_envs.episodes.play import policy_seeded
from marl_envs.snapshot.layers import load_layers, save_layers
from marl_envs.snapshot.objects import (
    GENERATORS,
    STATE,
    generator_state,
    seed_sequence,
    set_generator,
)
from marl_envs.snapshot.row_arrays import walk
from marl_envs.views.flat_batch import View

Undo = Callable[[], object]

# By env, in the process that has it. An attribute would be taken for a part of the env's state.
_UNDO: WeakKeyDictionary[EnvBase, list[Undo]] = WeakKeyDictionary()
_EVALUATIONS: WeakKeyDictionary[EnvBase, int] = WeakKeyDictionary()


@contextlib.contextmanager
def seeded_for_now(env: EnvBase, seed: int | None) -> Iterator[None]:
    """No gradients; and with a seed, global generators that start from it.

    Afterwards they and the env's streams go on from where they were. A stream that can't be put
    back gets a new seed, so that what follows never repeats what followed the last evaluation.
    """
    if seed is None:
        with torch.no_grad():
            yield
        return
    _EVALUATIONS[env] = count = _EVALUATIONS.get(env, 0) + 1
    fresh = digest(torch.get_rng_state().numpy().tobytes(), count) % 2**31

    def release() -> None:
        try:
            env.set_seed(fresh)
        finally:
            _release(env)

    _hold(env)
    with policy_seeded(seed), afterwards(release):
        random.seed(seed)
        np.random.seed(digest(seed) % 2**32)
        yield


@contextlib.contextmanager
def afterwards(undo: Undo) -> Iterator[None]:
    """`undo` also follows an error, which it doesn't hide if the env is too broken for it."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):
            undo()
        raise
    undo()


@outside_inference
def _hold(env: EnvBase, rewinds: bool = True) -> None:
    """Called on the whole env, and on each env of a batch in the process that has it."""
    _UNDO[env] = [_global_generators(), *_streams(env, rewinds)]


@outside_inference
def _release(env: EnvBase) -> None:
    with contextlib.ExitStack() as steps:
        for undo in _UNDO.pop(env, ()):  # A worker that was restarted meanwhile has none.
            steps.callback(undo)


def _global_generators() -> Undo:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]

    def undo() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        torch.cuda.set_rng_state_all(cuda)

    return undo


def _streams(env: EnvBase, rewinds: bool) -> Iterator[Undo]:
    """A slice's batch goes on from where the evaluation ends, so no simulator `rewinds` there."""
    if isinstance(env, AuthoredEnv | ResetOptions):
        yield _clock(env._boundary.engine)
    if isinstance(env, AuthoredEnv):
        yield from _generators_in(env)
    if isinstance(env, torchrl.envs.TransformedEnv):
        yield from _generators_in(env.transform)
    if isinstance(env, View | torchrl.envs.TransformedEnv):
        yield from _streams(env.base_env, rewinds)
    elif isinstance(env, BatchEnv | SomeEnvs):
        recovery = env._selection()[0]._batch.recovery
        yield partial(recovery.return_to, list(recovery.seedings), list(recovery.restarts))
        env._for_each_inner(partial(_hold, rewinds=rewinds and isinstance(env, BatchEnv)))
        yield partial(env._for_each_inner, _release)
    elif not isinstance(env, AuthoredEnv):
        yield _simulator(env._boundary.engine if isinstance(env, Env) else engine_of(env), rewinds)


def _generators_in(holder: object) -> Iterator[Undo]:
    for *_, own in walk(holder, lambda part: isinstance(part, EnvBase), STATE):
        if isinstance(own, GENERATORS) and not isinstance(own, random.SystemRandom):
            yield partial(set_generator, own, generator_state(own), seed_sequence(own))


def _clock(engine: Engine) -> Undo:
    clock = engine.state().rows["clock"]
    streams = {name: clock[name].clone() for name in ("keys", "episodes")}

    def undo() -> None:
        now = engine.state()
        engine.load_state({**now.rows, "clock": {**now.rows["clock"], **streams}}, now.objects)

    return undo


def _simulator(engine: Engine, rewinds: bool) -> Undo:
    """An outside simulator doesn't say where its streams are, so all of its state is put back."""
    own = engine.seeding

    def move_on() -> None:
        if own.seed is not None:
            engine.seed(Seeding(digest(own.seed, "evaluated") % 2**31, own.first_row))

    if not rewinds:
        return move_on
    try:
        saved = save_layers(engine)
    except InputError:
        return move_on

    def undo() -> None:
        try:
            load_layers(engine, saved)
        except InputError:  # It has since made something that can't be saved, such as a window.
            move_on()

    return undo
