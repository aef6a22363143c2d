"""`collect_episodes` and `iter_episodes`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType

from marl_envs.core.errors import InputError
from marl_envs.core.internals import entries, put_rows
from marl_envs.core.keys import MASK, NEXT, ROOT, Key, TimeStep, show, whole_number
from marl_envs.core.layout import Layout
from marl_envs.core.non_tensors import moved
from marl_envs.core.seeding import digest
from marl_envs.env.boundary import Boundary
from marl_envs.env.loop import warn_if_replaced
from marl_envs.env.packing import copied
from marl_envs.env.threads import acting, callers_exploration
from marl_envs.episodes.padding import finish_padding
from marl_envs.episodes.play import (
    DEFAULT_MAX_STEPS,
    IDLE,
    Moment,
    Quota,
    as_ours,
    play,
    policy_seeded,
)
from marl_envs.episodes.shapes import packer_for

_STEPS_A_CHUNK = 32


def collect_episodes(
    env: EnvBase,
    policy: Any = None,
    episodes: int | None = None,
    min_steps: int | None = None,
    seed: int | None = None,
    *,
    padded: bool = True,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> TensorDictBase:
    """Reset `env`, and play whole episodes. Each one that starts is finished and returned.

    Args:
        env: any `EnvBase`.
        policy: takes and returns a TensorDict. None acts at random, and so do the groups that a
            dict of policies by group leaves out.
        episodes: return exactly this many.
        min_steps: or, return at least this many steps in all.
        seed: gives episode `j` the same start for any policy and batch size, and seeds the policy's
            draws from torch. Unlike in `evaluate`, the env keeps this seed afterwards.
        padded: the result is `[episode, time]`, with a boolean "mask". If False it is `[step]`, one
            episode after another, with each step's "episode".
        max_steps: an episode that has not ended by then is an error.

    Example:
        >>> data = collect_episodes(marl_envs.make("games/connect_four", 16), episodes=100)
        >>> lengths = data["mask"].sum(-1)  # (100,)
    """
    batches = iter_episodes(
        env, policy, episodes, min_steps, seed, padded=padded, max_steps=max_steps
    )
    return next(batches)


def iter_episodes(
    env: EnvBase,
    policy: Any = None,
    episodes: int | None = None,
    min_steps: int | None = None,
    seed: int | None = None,
    *,
    padded: bool = True,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> Iterator[TensorDictBase]:
    """One `collect_episodes` after another, each with new starts, and the policy as it is then."""
    ours, quota = as_ours(env), Quota.of(episodes, min_steps, max_steps)
    seed = None if seed is None else whole_number("seed", seed, 0)

    def batches() -> Iterator[TensorDictBase]:
        played = 0
        while True:
            draws = None if seed is None else digest(seed, played) % 2**63
            with policy_seeded(draws), acting(callers_exploration() or ExplorationType.RANDOM):
                recording = _recorded(ours._boundary, play(ours, policy, quota, seed, played))
            played += len(recording.lengths)
            yield recording.result(padded)

    return batches()


def _recorded(boundary: Boundary, moments: Iterable[Moment]) -> Recording:
    before = boundary.engine.at_hand
    try:
        return Recording(boundary.layout, moments)
    except BaseException:
        if boundary.engine.at_hand is not before:
            boundary.mark_played_out()
        raise


class Recording:
    """The steps that count, gathered a few at a time so that the others don't pile up."""

    def __init__(self, layout: Layout, moments: Iterable[Moment]) -> None:
        self._layout = layout
        self._chunks: dict[Key, list[Tensor]] = {}
        self._places: list[Any] = []
        waiting: list[tuple[Moment, TimeStep]] = []  # each with a copy of its inputs
        idle = 0
        for moment in moments:
            idle = len(moment.episode) - moment.running + (idle if waiting else 0)
            waiting.append((moment, copied(moment.transition.inputs)))
            spoilt = len(moment.spoilt)
            if spoilt or len(waiting) == _STEPS_A_CHUNK or idle > 8 * len(moment.episode):
                self._keep(waiting)
            if spoilt:
                self._drop(moment.spoilt)
        self._keep(waiting)
        self._episode, self._time = torch.from_numpy(np.concatenate(self._places, 1)).to(
            layout.device
        )
        self.lengths = self._episode.bincount()

    def result(self, padded: bool) -> TensorDictBase:
        """Uses the recording up, one key at a time."""
        lengths, layout = self.lengths, self._layout
        longest = int(lengths.max())
        size = torch.Size((len(lengths), longest) if padded else (len(self._episode),))
        offsets = (
            torch.arange(len(lengths)).to(lengths) * longest
            if padded
            else lengths.cumsum(0) - lengths
        )
        targets = offsets[self._episode] + self._time
        time_step: TimeStep = {}
        while self._chunks:
            key = next(iter(self._chunks))
            steps = _joined(torch.cat, self._chunks.pop(key), key)
            time_step[key] = _placed(steps, targets, size.numel()).reshape(
                (*size, *steps.shape[1:])
            )
        data = packer_for(layout, size).pack(time_step)
        warn_if_replaced(data, MASK if padded else "episode")
        if padded:
            return finish_padding(data, lengths)
        return data.set("episode", torch.repeat_interleave(lengths)).refine_names("time")

    def _drop(self, episodes: Any) -> None:
        for at, places in enumerate(self._places):
            kept = np.flatnonzero(~np.isin(places[0], episodes))
            if len(kept) < places.shape[1]:
                self._places[at] = places[:, kept]
                for chunks in self._chunks.values():
                    chunks[at] = chunks[at][torch.from_numpy(kept)]

    def _keep(self, waiting: list[tuple[Moment, TimeStep]]) -> None:
        if not waiting:
            return
        moments, inputs = zip(*waiting, strict=True)
        places = np.concatenate([(x.episode, x.time) for x in moments], 1)
        counted = np.flatnonzero(places[0] != IDLE)
        index = None if len(counted) == places.shape[1] else torch.from_numpy(counted)
        self._places.append(places[:, counted])
        results = _by_key([x.transition.results for x in moments], (NEXT,))
        columns = {**_by_key(inputs, ROOT), **results}
        _require_same_keys(self._chunks or columns, columns, ROOT)
        rank = len(self._layout.batch_size)
        for key, values in columns.items():
            steps = _joined(torch.stack, values, key)
            steps = steps.reshape((places.shape[1], *steps.shape[1 + rank :]))
            self._chunks.setdefault(key, []).append(steps if index is None else steps[index])
        waiting.clear()


def _by_key(steps: Sequence[TimeStep], path: Key) -> dict[Key, list[Tensor]]:
    """Each key's values over time, under `path`."""
    for step in steps:
        _require_same_keys(steps[0], step, path)
    return {(*path, *key): [*map(itemgetter(key), steps)] for key in steps[0]}


def _joined(join: Callable[[list[Tensor]], Tensor], values: list[Tensor], key: Key) -> Tensor:
    try:
        return join(values)
    except RuntimeError as error:
        error.add_note(f"That is {show(key)}, which must have the same shape on every step.")
        raise


def _require_same_keys(one: dict[Key, Any], other: dict[Key, Any], path: Key) -> None:
    for key in one.keys() ^ other.keys():
        raise InputError(f"The policy must write {show((*path, *key))} on every step, or on none.")


def _placed(steps: Any, targets: Tensor, length: int) -> Any:
    size = (length, *steps.shape[1:])
    if isinstance(steps, Tensor):
        return put_rows(steps.new_zeros(size), targets.to(steps.device), steps)
    if is_non_tensor(steps):
        return moved(lambda numbers: _placed(numbers, targets, length), steps)
    if type(steps) is not TensorDict:  # a lazy stack or a tensorclass
        steps = torch.cat([steps[:1].apply(torch.zeros_like), steps])
        return steps[_placed(torch.arange(1, len(steps)), targets, length)]
    own = {name: _placed(value, targets, length) for name, value in entries(steps).items()}
    return steps.empty(batch_size=size, names=None).update(own)
