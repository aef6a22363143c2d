"""`marl-envs render`: one row, played at random, as a GIF."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from ctypes.util import find_library
from functools import partial
from typing import Any

from tqdm import trange

from marl_envs.core.errors import InputError
from marl_envs.extras import require
from marl_envs.registry import make
from marl_envs.viz.files import PictureFile
from marl_envs.viz.gif import write_gif


def render(args: argparse.Namespace) -> None:
    file = PictureFile(args.out, [".gif"], args.force)
    require("PIL.Image", "viz")
    _choose_drivers(args.id)
    # Torch takes seconds to import, so a mistake is reported before it.
    from marl_envs.episodes.play import policy_seeded

    with _drawing_env(args) as env, policy_seeded(args.seed):
        count = write_gif(_frames(env, args.id, args.steps), file, args.fps, args.size)
    print(f"{file.path}: {count} frames, {file.path.stat().st_size / 1000:,.0f} KB")


def _choose_drivers(id: str) -> None:
    """Ones that need no display. They are read when the simulators are imported."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if id.startswith(("brax/", "envpool/")) and find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def _drawing_env(args: argparse.Namespace) -> Any:
    build = partial(make, args.id, seed=args.seed, max_steps=args.max_steps)
    if args.id.startswith(("gymnasium/", "pettingzoo/")):
        # Some load their images only if they are made for drawing; others take no such option.
        with suppress(InputError):
            return build(render_mode="rgb_array")
    return build()


def _frames(env: Any, id: str, steps: int) -> Iterator[Any]:
    """Each episode is shown from its first state to its last."""
    data, ended = env.reset(), True
    for _ in trange(steps, unit=" steps", disable=None, leave=False):
        if ended:
            yield _frame(env, id)
        data = env.step(env.rand_action(data))
        yield _frame(env, id)
        ended = any(data["next"][key].any() for key in env.done_keys)
        data = env.maybe_reset(env.step_mdp(data))


def _frame(env: Any, id: str) -> Any:
    from marl_envs.adapters.render import as_rgb

    try:
        return as_rgb(id, env.render(0))
    except AttributeError as error:
        if error.name != "render":
            raise
        raise InputError(
            f"{id} can't draw. Give it a method render(self, row=0) that returns RGB bytes."
        ) from error
