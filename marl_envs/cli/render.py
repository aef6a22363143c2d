"""`marl-envs render`: one row, played at random, as a GIF."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from ctypes.util import find_library
from dataclasses import replace
from typing import Any

from tqdm import trange

from marl_envs.cli.targets import Target
from marl_envs.core.errors import InputError
from marl_envs.viz.gif import Film


def render(target: Target, args: argparse.Namespace) -> None:
    film = Film(args.out, args.fps, args.size, args.force)
    _choose_drivers(target.id)
    # Torch takes seconds to import, so a mistake is reported before it.
    from marl_envs.episodes.play import policy_seeded

    with _drawing_env(target, args) as env, policy_seeded(args.seed):
        for frame in _frames(env, target.id, args.steps):
            film.add(frame)
    film.save()
    path = film.file.path
    print(f"{path}: {len(film)} frames, {path.stat().st_size / 1000:,.0f} KB")


def _choose_drivers(id: str) -> None:
    """Ones that need no display. They are read when the simulators are imported."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if id.startswith(("brax/", "envpool/")) and find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def _drawing_env(target: Target, args: argparse.Namespace) -> Any:
    settings = {"seed": args.seed, "max_steps": args.max_steps}
    if target.id.startswith(("gymnasium/", "pettingzoo/")):
        # Some load their images only if they are made for drawing; others take no such option.
        with suppress(InputError):
            options = {"render_mode": "rgb_array", **target.options}
            return replace(target, options=options).make(**settings)
    return target.make(**settings)


def _frames(env: Any, id: str, steps: int) -> Iterator[Any]:
    """Each episode is shown from its first state to its last."""
    from marl_envs.env.render import frame_of

    data, ended = env.reset(), True
    for _ in trange(steps, unit=" steps", disable=None, leave=False):
        if ended:
            yield frame_of(env, id)
        data = env.step(env.rand_action(data))
        yield frame_of(env, id)
        ended = any(data["next"][key].any() for key in env.done_keys)
        data = env.maybe_reset(env.step_mdp(data))
