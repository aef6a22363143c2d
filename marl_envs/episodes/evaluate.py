"""`evaluate`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from tqdm import tqdm

from marl_envs.core.errors import InputError
from marl_envs.core.keys import (
    NEXT,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Key,
    TimeStep,
    nested_key,
    whole_number,
)
from marl_envs.core.layout import Layout
from marl_envs.core.masks import align, expand
from marl_envs.env.statistics import frozen_statistics
from marl_envs.episodes.play import (
    DEFAULT_MAX_STEPS,
    IDLE,
    Moment,
    Quota,
    as_ours,
    play,
    policies_in,
    policy_seeded,
)
from marl_envs.episodes.results import Estimate, Evaluation, Score


def evaluate(
    env: EnvBase,
    policy: Any = None,
    episodes: int = 100,
    seed: int | None = None,
    *,
    deterministic: bool = True,
    max_steps: int = DEFAULT_MAX_STEPS,
    progress: bool | None = None,
) -> Evaluation:
    """Reset `env`, and play exactly `episodes`, chosen without regard to their lengths.

    Normalisers stay as they are, and no trajectory is kept. `env`, `policy`, `seed` and
    `max_steps` are as for `collect_episodes`.

    Args:
        deterministic: take the policy's most likely action. If False, sample.
        progress: show a progress bar; by default, only on a terminal.
    """
    ours, quota = as_ours(env), Quota.of(whole_number("episodes", episodes, 1), None, max_steps)
    seed = None if seed is None else whole_number("seed", seed, 0)
    tally = Tally(ours._boundary.layout, episodes, progress)
    mode = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
    with (
        frozen_statistics(ours),
        _in_eval_mode(policy),
        policy_seeded(seed),
        set_exploration_type(mode),
    ):
        for _ in tally.watch(play(ours, policy, quota, seed)):
            pass
    return tally.result()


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
    """Sums for each episode and agent: return, steps alive, and lives by how they ended."""

    def __init__(self, layout: Layout, episodes: int, progress: bool | None) -> None:
        self._layout, self._episodes, self._progress = layout, episodes, progress
        self._rows = layout.batch_size.numel()
        rewards = [key for key in layout.rewards if key[-1] == REWARD] or list(layout.rewards)
        if not rewards:
            raise InputError("The env declares no reward, so there is nothing to evaluate.")
        # One more than there are episodes: the rows that don't count are added to the last.
        self._sums = {
            key: torch.zeros(
                episodes + 1, self._agent_shape(key).numel() // self._rows, 5, dtype=torch.float64
            )
            for key in rewards
        }
        self._endings = torch.zeros(episodes, 3, dtype=torch.float64)

    def watch(self, moments: Iterable[Moment]) -> Iterator[Moment]:
        hidden = None if self._progress is None else not self._progress
        with tqdm(total=self._episodes, unit=" episodes", disable=hidden) as bar:
            for moment in moments:
                self._add(moment)
                bar.update(int(moment.ended.sum()))
                yield moment

    def result(self) -> Evaluation:
        groups, returns = {}, {}
        for key, sums in self._sums.items():
            sums, path = sums[:-1], key[:-1] if key[-1] == REWARD else key
            name = "/".join(map(str, path)) or "agent"
            names = self._layout.group_map.get(nested_key(path), [])
            names = (
                names
                if len(names) == sums.shape[1]
                else [f"{name}_{i}" for i in range(sums.shape[1])]
            )
            agents = {own: _score(sums[:, i], {}) for i, own in enumerate(names)}
            groups[name], returns[name] = _score(sums.mean(1), agents), sums[..., 0].clone()
        lengths, terminated, truncated = self._endings.unbind(1)
        shares = terminated.mean().item(), truncated.mean().item()
        return Evaluation(
            self._episodes, Estimate.of(lengths), *shares, groups, returns, lengths.long()
        )

    def _add(self, moment: Moment) -> None:
        time_step, tree = moment.transition, self._layout.tree
        episode, ended = torch.from_numpy(moment.episode), torch.from_numpy(moment.ended)
        target = torch.where(episode == IDLE, self._episodes, episode)
        for key, sums in self._sums.items():
            sums.index_add_(0, target, self._per_agent(key, time_step).cpu())
            if len(moment.spoilt):
                sums[moment.spoilt] = 0
        if moment.ended.any():
            columns = [torch.from_numpy(moment.time + 1)]
            for name in TERMINATED, TRUNCATED:
                flags = [align(time_step[(NEXT, *x.path, name)], tree.row_shape) for x in tree.tops]
                columns.append(torch.stack(flags).any(0).flatten().cpu())
            self._endings[episode[ended]] = torch.stack(columns, 1)[ended].double()

    def _per_agent(self, key: Key, time_step: TimeStep) -> Tensor:
        shape, tree = self._agent_shape(key), self._layout.tree
        reward = time_step[(NEXT, *key)].double().reshape(*shape[:-1], -1).sum(-1, keepdim=True)
        level = tree.owner(key) or tree.tops[0]
        alive = expand(time_step[level.alive] if level.has_alive else ~time_step[level.done], shape)
        endings = (expand(time_step[(NEXT, *flag)], shape) & alive for flag in level.flags)
        return torch.cat([torch.where(alive, reward, 0), alive, *endings], -1).view(
            self._rows, -1, 5
        )

    def _agent_shape(self, key: Key) -> torch.Size:
        shape = self._layout.rewards[key].shape
        single = shape[-1:] == (1,) and len(shape) > len(self._layout.batch_size)
        return torch.Size(shape if single else (*self._layout.nodes[key[:-1]], 1))


def _score(sums: Tensor, agents: dict[str, Score]) -> Score:
    _, length, lives, terminated, truncated = sums.mean(0).tolist()
    shares = (count / lives if lives else 0.0 for count in (terminated, truncated))
    return Score(Estimate.of(sums[:, 0]), length, lives, next(shares), next(shares), agents)
