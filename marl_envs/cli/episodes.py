"""`marl-envs run --episodes`: whole episodes, evaluated and perhaps saved."""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from marl_envs.cli.timeline import Excerpt
from marl_envs.core.errors import InputError
from marl_envs.env.base import Env
from marl_envs.episodes.collect import Recording
from marl_envs.episodes.evaluate import Tally, evaluate
from marl_envs.episodes.play import DEFAULT_MAX_STEPS, Quota, play, policy_seeded


def run_episodes(env: Env, args: argparse.Namespace, summary: dict[str, Any]) -> None:
    limit = max(DEFAULT_MAX_STEPS, args.max_steps or 0)
    start = time.perf_counter()
    if args.out is None and args.timeline is None:
        result = evaluate(env, None, args.episodes, args.seed, max_steps=limit)
    else:
        layout, quota = env._boundary.layout, Quota.of(args.episodes, None, limit)
        tally = Tally(layout, args.episodes, progress=None)
        saving = _staged(args.out, args.force) if args.out else contextlib.nullcontext()
        with saving as folder, policy_seeded(args.seed):
            recording = Recording(layout, tally.watch(play(env, None, quota, args.seed)))
            episodes = recording.result(padded=True).cpu()
            if folder:
                episodes.memmap(folder)
        result = tally.result()
    seconds, frames = time.perf_counter() - start, int(result.lengths.sum())
    summary.update(
        frames=frames,
        seconds=seconds,
        frames_per_second=frames / seconds,
        mean_length=result.length.mean,
        mean_return={name: x.episode_return.mean for name, x in result.groups.items()},
        **result.to_dict(),
    )
    print(json.dumps(summary) if args.json else result)
    if args.timeline:
        excerpt = Excerpt(args.timeline, args.id, args.episodes, unit="episode")
        excerpt.add(episodes)
        excerpt.draw()


def check_target(target: Path, force: bool) -> None:
    if not (target.exists() or target.is_symlink()) or (
        target.is_dir() and not any(target.iterdir())
    ):
        return
    if not ((target / "meta.json").is_file() and (target / "mask.memmap").is_file()):
        raise InputError(f"{target} exists and holds no saved episodes. Choose another --out.")
    if not force:
        raise InputError(f"{target} holds episodes already. Add --force to replace them.")


@contextlib.contextmanager
def _staged(target: Path, force: bool) -> Iterator[Path]:
    """A folder to write into, which takes `target`'s place only once it is complete."""
    target = target.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            yield new
            check_target(target, force)
            try:
                if target.exists():
                    target.rename(old)
                new.rename(target)
            except BaseException:
                if old.exists() and not target.exists():
                    old.rename(target)
                raise
    except OSError as error:
        raise InputError(f"Can't save to {target}: {error.strerror or error}.") from error
