"""`marl-envs run --episodes`: whole episodes, evaluated and perhaps saved."""

from __future__ import annotations

import argparse
import contextlib
import json
import time
from typing import Any

from marl_envs.cli.saved import staged, write
from marl_envs.cli.timeline import Excerpt
from marl_envs.env.base import Env
from marl_envs.episodes.collect import Recording
from marl_envs.episodes.evaluate import Tally, evaluate, evaluating
from marl_envs.episodes.play import DEFAULT_MAX_STEPS, Quota


def run_episodes(env: Env, args: argparse.Namespace, summary: dict[str, Any]) -> None:
    limit = max(DEFAULT_MAX_STEPS, args.max_steps or 0)
    start = time.perf_counter()
    if args.out is None and args.timeline is None:
        result = evaluate(env, None, args.episodes, args.seed, max_steps=limit)
    else:
        layout, quota = env._boundary.layout, Quota.shared(args.episodes, limit)
        tally = Tally(layout, args.episodes, progress=None)
        saving = staged(args.out, args.force) if args.out else contextlib.nullcontext()
        with saving as folder, evaluating(env, env, None, args.seed, True, None) as playing:
            recording = Recording(layout, tally.watch(playing(quota)))
            episodes = recording.result(padded=True).cpu()
            if folder:
                write(episodes, folder, args.out)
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
    print(json.dumps(summary) if args.json else result, file=args.output)
    if args.timeline:
        excerpt = Excerpt(args.timeline, summary["id"], args.episodes, unit="episode")
        excerpt.add(episodes)
        excerpt.draw()
