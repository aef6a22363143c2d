"""`marl-envs run`: random experience through transforms and a `Collector`."""

from __future__ import annotations

import argparse
import json
import math
import time
from typing import Any

import torch
from tqdm import tqdm

from marl_envs.cli.episodes import run_episodes
from marl_envs.cli.targets import Target
from marl_envs.cli.timeline import Excerpt
from marl_envs.collection.collector import Collector
from marl_envs.core.errors import InputError, suggest
from marl_envs.env.base import Env
from marl_envs.episodes.stats import EpisodeStats
from marl_envs.transforms import InitTracker, RewardSum, StepCounter
from marl_envs.transforms.env import TransformedEnv

_DEFAULT_ENVS, _DEFAULT_FRAMES = 32, 10_000
_MOST_FRAMES_A_BATCH = 16_384


def run(target: Target, args: argparse.Namespace) -> None:
    workers = max(args.workers, 1)
    rows = args.envs or math.ceil(_DEFAULT_ENVS / workers) * workers
    if args.seed is not None:
        torch.manual_seed(args.seed)
    device = None if args.device is None else _present(args.device)
    base = target.make(
        rows, num_workers=args.workers, seed=args.seed, max_steps=args.max_steps, device=device
    )
    rows = base.batch_size.numel()  # A user's factory may make several at once.
    with TransformedEnv(base, _transforms(base)) as env:
        summary = {"id": target.id, "envs": rows, "workers": args.workers}
        summary["device"] = str(env.device or "cpu")
        if args.episodes:
            run_episodes(env, args, summary)
            return
        steps = math.ceil((args.frames or _DEFAULT_FRAMES) / rows)
        excerpt = args.timeline and Excerpt(args.timeline, target.id, rows)
        summary.update(_collect(env, steps, args.json, excerpt))
    print(json.dumps(summary) if args.json else _report(summary), file=args.output)
    if excerpt:
        excerpt.draw()


def _transforms(env: Env) -> list[Any]:
    """Those that a user's env doesn't have already."""
    names = {key[-1] for key in env._boundary.layout.observations}
    wanted = {
        "is_init": InitTracker(),
        "step_count": StepCounter(),
        "episode_reward": RewardSum(per="episode"),
    }
    return [transform for name, transform in wanted.items() if name not in names]


def _present(name: str) -> torch.device:
    known = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        numbers = range(torch.accelerator.device_count())
        known += [accelerator.type, *(f"{accelerator.type}:{number}" for number in numbers)]
    if name in known:
        return torch.device(name)
    hint = suggest(name, known)
    if name.startswith("cuda") and "cuda" not in known:
        lacks = "sees no GPU" if torch.version.cuda else "is a build without CUDA"
        hint = f"torch {torch.__version__} {lacks}; leave --device out to run on the CPU."
    raise InputError(f"There is no device {name!r} here. {hint}")


def _collect(
    env: TransformedEnv, steps: int, quiet: bool, excerpt: Excerpt | None
) -> dict[str, Any]:
    rows = env.batch_size.numel()
    # The collector runs whole batches only, so their length must divide the steps.
    longest = max(1, min(25, _MOST_FRAMES_A_BATCH // rows))
    length = max(n for n in range(1, longest + 1) if steps % n == 0)
    collector = Collector(
        env, env.rand_action, frames_per_batch=length * rows, total_frames=steps * rows
    )
    frames, episodes, stats = 0, 0, EpisodeStats(env)
    totals = dict.fromkeys(["length", *(f"{group}/return" for group in stats._ledger.groups)], 0.0)
    start = time.perf_counter()
    with tqdm(total=steps * rows, unit=" frames", disable=None if quiet else False) as progress:
        for batch in collector:
            frames += batch.numel()
            figures = stats(batch)
            episodes += int(figures["episodes"])
            for name in totals.keys() & figures.keys():
                totals[name] += figures[name] * figures["episodes"]
            if excerpt:
                excerpt.add(batch)
            progress.update(batch.numel())
    seconds = time.perf_counter() - start
    collector.shutdown()
    means = {name: total / episodes if episodes else None for name, total in totals.items()}
    return {
        "frames": frames,
        "episodes": episodes,
        "seconds": seconds,
        "frames_per_second": frames / seconds,
        "mean_length": means.pop("length"),
        "mean_return": {name.removesuffix("/return"): mean for name, mean in means.items()},
    }


def _report(summary: dict[str, Any]) -> str:
    where = f"on {summary['workers']} workers" if summary["workers"] else "in this process"
    if summary["device"] != "cpu":
        where += f", on {summary['device']}"
    lines = {
        "frames": f"{summary['frames']:,} in {summary['seconds']:.1f} s",
        "frames per second": f"{summary['frames_per_second']:,.0f}",
        "episodes": f"{summary['episodes']:,}",
    }
    if summary["episodes"]:
        lines["mean length"] = f"{summary['mean_length']:.1f}"
        lines.update({f"mean return, {k}": f"{x:.3f}" for k, x in summary["mean_return"].items()})
    else:
        lines["episodes"] += " (none ended: set --max-steps, or raise --frames)"
    width = max(map(len, lines))
    table = [f"  {name:<{width}}  {value}" for name, value in lines.items()]
    return "\n".join([f"{summary['id']}: {summary['envs']} envs {where}", *table])
