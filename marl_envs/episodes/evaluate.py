"""`evaluate`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType
from tqdm import tqdm

from marl_envs.core.keys import whole_number
from marl_envs.core.layout import Layout
from marl_envs.core.masks import with_endings
from marl_envs.env.base import Env, title_of
from marl_envs.env.inputs import read_options
from marl_envs.env.render import frame_of
from marl_envs.env.statistics import frozen_statistics
from marl_envs.env.threads import acting
from marl_envs.episodes.ledger import Ledger, Steps
from marl_envs.episodes.options import Draws
from marl_envs.episodes.play import (
    DEFAULT_MAX_STEPS,
    IDLE,
    ByEpisode,
    Moment,
    Quota,
    actor,
    as_ours,
    play,
    policies_in,
)
from marl_envs.episodes.results import Evaluation
from marl_envs.episodes.streams import afterwards, seeded_for_now
from marl_envs.viz.gif import Film

_MOST_FRAMES = 1_000


def evaluate(
    env: EnvBase,
    policy: Any = None,
    episodes: int = 100,
    seed: int | None = None,
    *,
    deterministic: bool = True,
    max_steps: int = DEFAULT_MAX_STEPS,
    progress: bool | None = None,
    options: Mapping[str, Any] | None = None,
    gif: str | PathLike[str] | None = None,
) -> Evaluation:
    """Reset `env`, and play exactly `episodes`. Of `n` rows, row `j % n` plays episode `j`.

    Normalisers stay as they are, and no trajectory is kept. `env`, `policy` and `max_steps` are as
    for `collect_episodes`.

    Args:
        seed: as for `collect_episodes`. Afterwards the env's random streams and the global
            generators go on from where they were.
        deterministic: take the policy's most likely action. If False, sample.
        progress: show a progress bar; by default, only on a terminal.
        options: reset options for these episodes alone: values, or samplers as for `ResetOptions`.
        gif: a file to write, or to replace, with the first episode, up to 1,000 frames of it.

    Example:
        >>> result = evaluate(marl_envs.make("mpe/simple_spread", 50), episodes=200, seed=0)
        >>> returns = result.returns["agent"]  # (200, 3)
    """
    ours, quota = as_ours(env), Quota.shared(episodes, max_steps)
    seed = None if seed is None else whole_number("seed", seed, 0)
    film = None if gif is None else Film(gif)
    seats = policy.names if isinstance(policy, ByEpisode) else ()
    tally = Tally(ours._boundary.layout, episodes, progress, seats)
    with evaluating(env, ours, policy, seed, deterministic, options) as playing:
        if film is None:
            moments = playing(quota)
        else:
            start = partial(_start_filming, film, ours)
            moments = _filmed(playing(quota, on_reset=start), partial(_shoot, film, ours))
        for _ in tally.watch(moments):
            pass
    if film is not None:
        film.save()
    return tally.result()


@contextlib.contextmanager
def evaluating(
    env: EnvBase, ours: Env, policy: Any, seed: int | None, deterministic: bool, options: Any
) -> Iterator[partial[Iterator[Moment]]]:
    """Gives `play`, but for its quota. What the play changes is put back afterwards."""
    boundary = ours._boundary
    actor(ours, policy)  # Mistakes show before anything has changed.
    engine, layout, draws, on_start = boundary.engine, boundary.layout, None, None
    if options is not None and (options or not isinstance(options, Mapping)):
        own_seed = int(torch.randint(2**31, ())) if seed is None else seed
        draws = Draws(layout, options, own_seed)
        draws()

        def on_start(streams: Tensor) -> None:
            draws.clock.use_streams(own_seed, streams)
            engine.set_options(draws(), streams >= 0)

    mode = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
    with contextlib.ExitStack() as undone:
        boundary.require_open()
        undone.callback(boundary.mark_played_out)
        undone.enter_context(frozen_statistics(ours))
        if draws or (layout.options and seed is not None):
            # An outside simulator's option that was not set before is unset by None.
            unset = read_options(layout, dict.fromkeys(options)) if layout.any_options else {}
            before, every_row = unset | engine.next_options(), ~layout.step_mask_spec.zero()
            put_back = partial(engine.set_options, before, every_row)
            undone.enter_context(afterwards(put_back))
        undone.enter_context(seeded_for_now(env, seed))
        undone.enter_context(_in_eval_mode(policy))
        undone.enter_context(acting(mode))
        yield partial(play, ours, policy, seed=seed, on_start=on_start)


def _start_filming(film: Film, env: Env) -> None:
    film.clear()
    _shoot(film, env)


def _shoot(film: Film, env: Env) -> None:
    if len(film) < _MOST_FRAMES:
        film.add(frame_of(env, title_of(env)))


def _filmed(moments: Iterator[Moment], shoot: partial[None]) -> Iterator[Moment]:
    for moment in moments:
        if moment.episode[0] == 0:
            shoot()
        yield moment


@contextlib.contextmanager
def _in_eval_mode(policy: Any) -> Iterator[None]:
    roots = [part for part in policies_in(policy) if isinstance(part, nn.Module)]
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


class Tally:
    """Each episode's figures. `policies` are the names of a `Seats`, if one plays."""

    def __init__(
        self, layout: Layout, episodes: int, progress: bool | None, policies: Sequence[str] = ()
    ) -> None:
        self._progress, self._policies, self._tree = progress, policies, layout.tree
        levels = layout.tree.levels.values()
        self._flags = [*layout.flags, *(level.alive for level in levels if level.has_alive)]
        self.ledger = Ledger(layout, seated=bool(policies))
        self.sums = np.zeros((episodes, self.ledger.width))
        self._finals = np.zeros((episodes, self.ledger.final_width))

    def watch(self, moments: Iterable[Moment]) -> Iterator[Moment]:
        hidden = None if self._progress is None else not self._progress
        with tqdm(total=len(self.sums), unit=" episodes", disable=hidden) as bar:
            for moment in moments:
                self._add(moment)
                bar.update(int(moment.ended.sum()))
                yield moment

    def result(self) -> Evaluation:
        return self.ledger.evaluation(self.sums, self._finals, self._policies)

    def _add(self, moment: Moment) -> None:
        episode, counted = moment.episode, moment.episode != IDLE
        tree = self._tree
        before = with_endings(tree, moment.before) if tree.has_middle else moment.before
        steps = Steps(moment.transition.flat() | {x: before[x] for x in self._flags}, len(episode))
        self.sums[episode[counted]] += self.ledger.sums(steps, moment.ended)[counted]
        self.sums[moment.spoilt] = 0
        if len(last := np.flatnonzero(moment.ended)):
            self._finals[episode[last]] = self.ledger.finals(steps, last)
