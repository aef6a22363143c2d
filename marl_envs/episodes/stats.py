"""`EpisodeStats`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from marl_envs.core.errors import InputError
from marl_envs.core.keys import (
    FAULTED,
    IS_INIT,
    MASK,
    NEXT,
    OWN_FLAGS,
    ROOT,
    STEP,
    TimeStep,
    as_key,
)
from marl_envs.episodes.ledger import Array, Ledger, Steps
from marl_envs.episodes.play import ByEpisode, as_ours
from marl_envs.episodes.results import Evaluation, Score
from marl_envs.episodes.shapes import packer_for, require_time_last

if TYPE_CHECKING:
    from marl_envs.episodes.seats import Seats

_COLLECTOR = "collector"
_IDS, _REAL = (_COLLECTOR, "traj_ids"), (_COLLECTOR, MASK)
_OPEN_A_ROW = 256  # episodes under way that are remembered: many collectors may share one logger
_MARKED = "Leave set_truncated=True off the collector, or give it marl_envs.TransformedEnv(env)."


class EpisodeStats:
    """Call it with each collected batch, in order, for the means of the episodes that ended in it.

    Episodes are followed from batch to batch, and those that a worker's fault cut are left out.

        stats = EpisodeStats(env)
        for batch in collector:
            logger.log_metrics(stats(batch))  # {"episodes": 31, "red/return": 1.44, ...}

    Args:
        env: the env that the batches come from. It is not stepped, and needs no transform.
        seats: the `Seats` that plays, for figures by policy too.
    """

    def __init__(self, env: EnvBase, seats: Seats | None = None) -> None:
        if seats is not None and not isinstance(seats, ByEpisode):
            raise InputError(f"seats must be a Seats; got {type(seats).__name__}.")
        ours = as_ours(env)
        self._layout, self._seats = ours._boundary.layout, seats
        self._ledger = Ledger(self._layout, seated=seats is not None)
        # In other envs, TorchRL's collector gives a row a new id whenever an agent is done.
        self._trusts_ids = ours is env
        self._plain_env, self._is_first = None if self._trusts_ids else env, True
        self.reset()

    def reset(self) -> None:
        """Forget the episodes under way. Call it when you reset the env by hand."""
        self._open = np.zeros(0, np.int64)  # their ids, or rows; the oldest first
        self._open_sums = np.zeros((0, self._ledger.width))
        self._closed = np.zeros(0, np.int64)  # the ids that ended in the last batch
        self._may_be_marked = False  # whether all of that batch's rows ended as truncated

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The episodes under way. Save it beside the collector's state."""
        return {"ids": torch.tensor(self._open), "sums": torch.tensor(self._open_sums)}

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Go on from a `state_dict()`."""
        ids, sums = (state_dict[name].numpy(force=True).copy() for name in ("ids", "sums"))
        if sums.shape[1] != self._ledger.width:
            raise InputError(
                "That state is of an env with other agents or rewards. Load it into the "
                "EpisodeStats of an env like that one."
            )
        self.reset()
        self._open, self._open_sums = ids, sums

    def __call__(self, batch: TensorDictBase) -> dict[str, float]:
        """`batch` is `(*B, time)`, one step, or whole episodes. With no ending, "episodes" is 0."""
        if not isinstance(batch, TensorDictBase) or NEXT not in batch.keys():  # noqa: SIM118
            raise InputError(
                'EpisodeStats takes a TensorDict of transitions, with "next"; got '
                f"{type(batch).__name__}."
            )
        if not batch.numel():
            return {"episodes": 0}
        data = packer_for(self._layout, batch.shape).unpack(batch)
        for key in _IDS, _REAL:
            if (value := batch.get(key, None)) is not None:
                data[key] = value
        own_flags = batch.get(OWN_FLAGS, None)
        for key, value in () if own_flags is None else own_flags.items(True, True):
            data[NEXT, *as_key(key)] = value
        kept = self._real_steps(Steps(data, batch.numel()))
        steps = Steps(data, batch.numel(), kept)
        if not len(steps):
            return {"episodes": 0}
        owners, ended = self._owners(batch, data, steps, kept), self._ledger.ended(steps)
        first = self._first_steps(steps)
        self._check_endings(steps, owners, ended, first, is_unmarked=own_flags is not None)
        begins = np.ones(len(steps), bool)
        begins[1:] = ended[:-1] | (owners[1:] != owners[:-1])
        starts = np.flatnonzero(begins if first is None else begins | first)
        lasts = np.append(starts[1:], len(steps)) - 1
        sums = self._ledger.sums(steps, ended, starts)
        self._carry(sums, owners[starts], ended[lasts], None if first is None else first[starts])

        whole = ended[lasts] & ~np.isnan(sums[:, 0])
        if (NEXT, FAULTED) in steps:
            whole &= ~steps[NEXT, FAULTED][lasts, 0]
        if not whole.any():
            return {"episodes": 0}
        finals = self._ledger.finals(steps, lasts[whole])
        names = self._seats.names if self._seats else ()
        return _flat(self._ledger.evaluation(sums[whole], finals, names))

    def _real_steps(self, steps: Steps) -> Array | None:
        """Leaves out padding, frozen rows, and rows that wait for their reset. None for all."""
        real = ~reduce(and_, (steps.done(top).all(1) for top in self._layout.tree.tops))
        for key in (MASK,), (STEP,), _REAL:
            if key in steps and key not in self._layout.observations:
                counts = steps[key][:, 0]
                if key == (STEP,) and (NEXT, FAULTED) in steps:  # It ends even a frozen episode.
                    counts = counts | steps[NEXT, FAULTED][:, 0]
                real &= counts
        return None if real.all() else np.flatnonzero(real)

    def _check_endings(
        self, steps: Steps, owners: Array, ended: Array, first: Array | None, is_unmarked: bool
    ) -> None:
        """With `set_truncated`, a collector of an env that isn't ours overwrites the true flags."""
        lasts = np.flatnonzero(np.append(owners[1:] != owners[:-1], True))
        may_be_marked = not is_unmarked and bool(ended[lasts].all())
        if may_be_marked:
            cut = sum(steps.causes(top, lasts)[1].any(1) for top in self._layout.tree.tops)
            may_be_marked = int(np.count_nonzero(cut)) >= self._layout.batch_size.numel()
        if may_be_marked and (collector := getattr(self._plain_env, "collector", None)) is not None:
            if collector.set_truncated and not collector.reset_at_each_iter:
                raise InputError(f"The collector marks each batch's end as an ending. {_MARKED}")
            may_be_marked = False
        if _IDS not in steps:
            if self._may_be_marked and first is not None and not first[0]:
                warnings.warn(
                    "An episode that ended in the last batch goes on in this one, so these figures "
                    "count pieces of episodes. Leave set_truncated=True off the rollout.",
                    stacklevel=3,
                )
            self._may_be_marked = may_be_marked
            return
        ids = steps[_IDS][:, 0]
        if np.isin(self._closed, ids if first is None else ids[~first]).any():
            problem = "An episode that ended in the last batch goes on in this one."
            other = "If this batch is from another collector, call stats.reset() first."
            if self._may_be_marked:
                raise InputError(f"{problem} {_MARKED} {other}")
            if self._trusts_ids:
                warnings.warn(f"{problem} {other}", stacklevel=3)
        if may_be_marked and self._is_first and not self._trusts_ids:
            warnings.warn(
                "Every row is truncated at this batch's end. If the collector has set_truncated="
                f"True, these figures count pieces of episodes. {_MARKED}",
                stacklevel=3,
            )
        self._closed, self._may_be_marked, self._is_first = ids[ended], may_be_marked, False

    def _first_steps(self, steps: Steps) -> Array | None:
        known = (IS_INIT,) in steps and ROOT in self._layout.tree.levels
        return steps[IS_INIT,][:, 0] if known else None

    def _owners(
        self, batch: TensorDictBase, data: TimeStep, steps: Steps, kept: Array | None
    ) -> Array:
        """What ties each step to those before it: its episode's id, or else its row."""
        size = self._layout.batch_size
        if self._trusts_ids and _IDS in steps:
            return steps[_IDS][:, 0]
        try:
            names = batch.names
        except ValueError:  # A lazy stack's parts may differ in them.
            names = []
        require_time_last(names, "batch")
        is_step = batch.shape == size and "time" not in names
        marks = {("episode",)} if is_step else {(MASK,), ("episode",)}
        whole_episodes = (marks & data.keys()) - self._layout.observed.keys()
        if batch.ndim and (whole_episodes or batch.shape[:-1] == size):
            length = batch.shape[-1]
        elif batch.shape == size:
            length = 1
        else:
            raise InputError(
                f"The batch must have the env's batch size {tuple(size)}, and then time; got "
                f"{tuple(batch.shape)}. Pass it before you reshape it."
            )
        rows: Array = np.repeat(np.arange(batch.numel() // length), length)
        return rows if kept is None else rows[kept]

    def _carry(self, sums: Array, owners: Array, ended: Array, first: Array | None) -> None:
        """Add to `sums` what earlier batches had of their episodes, and keep those that go on."""
        changes = owners[1:] != owners[:-1]
        opening, closing = np.append(True, changes), np.append(changes, True)
        if len(np.unique(owners)) < np.count_nonzero(opening):
            raise InputError(
                "The steps of an episode are not together in this batch. Pass it before you "
                "shuffle it. Where several collectors each count from 0, use DistinctIds. With "
                "trajs_per_batch, leave set_truncated off."
            )
        lines = np.flatnonzero(opening if first is None else opening & ~first)
        _, found, earlier = np.intersect1d(
            owners[lines], self._open, assume_unique=True, return_indices=True
        )
        sums[lines[found]] += self._open_sums[earlier]
        if first is not None:  # The rest began before the first batch: their lengths are unknown.
            sums[np.delete(lines, found), 0] = np.nan
        others, going_on = ~np.isin(self._open, owners), closing & ~ended
        most = _OPEN_A_ROW * self._layout.batch_size.numel()
        self._open = np.concatenate([self._open[others], owners[going_on]])[-most:]
        self._open_sums = np.concatenate([self._open_sums[others], sums[going_on]])[-most:]


def _flat(result: Evaluation) -> dict[str, float]:
    figures: dict[str, Any] = {"episodes": result.episodes, "length": result.length.mean}
    figures.update(terminated=result.terminated, truncated=result.truncated)

    def add(prefix: str, score: Score) -> None:
        figures[f"{prefix}/return"] = score.episode_return.mean
        for name in "length", "lives", "terminated", "truncated":
            figures[f"{prefix}/{name}"] = getattr(score, name)

    for group, score in result.groups.items():
        add(group, score)
        for agent, own in score.agents.items() if len(score.agents) > 1 else ():
            figures[f"{group}/{agent}/return"] = own.episode_return.mean
    for policy, groups in result.policies.items():
        for group, score in groups.items():
            add(f"policy/{policy}/{group}", score)
    figures.update({f"info/{name}": value.mean for name, value in result.info.items()})
    return figures
