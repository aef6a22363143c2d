"""A run's policy, for `evaluate`, `cross_play` and collectors."""

from pathlib import Path

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import ExplorationType, TensorDictPrimer, exploration_type

from baselines.mappo import MAPPO
from baselines.qmix import QMIX
from baselines.runs import load
from marl_envs import InputError


class Memory(nn.Module):
    """Tells `RecurrentState` what to carry."""

    def __init__(self, key: tuple[str, str], shape: tuple[int, int]) -> None:
        super().__init__()
        self.key, self.shape = key, shape

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return TensorDictPrimer(Composite({self.key: Unbounded(self.shape)}), expand_specs=True)


class Trained(TensorDictModuleBase):
    """Acts for the group that the run in `folder` has trained."""

    def __init__(self, folder: Path | str, device: str = "cpu") -> None:
        super().__init__()
        with torch.random.fork_rng([]):  # The networks start with random weights.
            self.learner = learner = load(folder, [MAPPO, QMIX], device)
        team, settings = learner.team, learner.settings
        names = ["observation", "alive", *["action_mask"] * team.has_masks]
        self.in_keys = [(team.group, name) for name in names]
        self.out_keys = [(team.group, "action")]
        self.memory = None
        if isinstance(learner, MAPPO) and settings.gru:
            self.memory = Memory((team.group, "memory"), (team.agents, settings.width))
            self.in_keys.append(self.memory.key)
            self.out_keys.append(("next", *self.memory.key))

    @torch.no_grad()
    def forward(self, data: TensorDictBase) -> TensorDictBase:
        self._check(data)
        rows, group = data.select(*self.in_keys).reshape(-1), self.learner.team.group
        greedy = exploration_type() not in (None, ExplorationType.RANDOM)
        memory = rows[self.memory.key] if self.memory else None
        chosen, memory = self.learner.act(self.learner.team.view(rows), memory, greedy)
        data[group, "action"] = chosen["action"].reshape(data[group].batch_size)
        if self.memory:
            after = data[group].empty().set("memory", memory.reshape(data[self.memory.key].shape))
            data.update({"next": data.empty().set(group, after)})
        return data

    def _check(self, data: TensorDictBase) -> None:
        team = self.learner.team
        seen, size = data.get(self.in_keys[0], None), data.batch_size.numel() * team.agents
        fits = seen is not None and data[team.group].batch_size.numel() == size
        if not fits or seen.numel() != size * team.observation_size:
            raise InputError(
                f"This run is of {self.learner.settings.env}, whose group {team.group!r} has "
                f"{team.agents} agents that each observe {team.observation_size} numbers. Give it "
                "whole rows of that env, with the run's options."
            )
        if self.memory and self.memory.key not in data.keys(True):
            raise InputError("This run has a GRU. Give the env transforms.RecurrentState(policy).")
