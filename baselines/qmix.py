"""QMIX: each agent has action values, which a monotonic mixer joins into the team's.

python -m baselines.qmix lbf/8x8-2p-2f-coop [--seed N] [--device cuda]
"""

import copy
import os
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from baselines.command import command
from baselines.parts import FORBIDDEN, AgentLayer, pick
from baselines.runs import Learner, Run, setting
from baselines.team import Team, View, at_random
from marl_envs import InputError


@dataclass(frozen=True, kw_only=True)
class Settings(Run):
    frames: int = setting(400_000, "steps of single rows, in all", 1)
    steps: int = setting(4, "of each row, between updates", 1)
    gamma: float = setting(0.95, "the discount", 0, 1)
    memory: int = setting(200_000, "steps in the replay buffer", 1)
    updates: int = setting(8, "gradient steps for each batch", 1)
    batch: int = setting(512, "replayed steps in each", 1)
    learning_rate: float = setting(1e-3, "Adam's, at the start; it falls to 0")
    tau: float = setting(0.01, "how far the target networks move in a gradient step", 0, 1)
    epsilon: float = setting(0.05, "the chance of a random action, once it has fallen from 1", 0, 1)
    exploration: float = setting(0.3, "the share of the run in which it falls", 1e-6, 1)
    mixer_width: int = setting(32, "of the mixer's hidden layer", 1)


class Values(nn.Module):
    """The agents' shared network, and the mixer, whose weights are made from the global state."""

    def __init__(self, team: Team, settings: Settings) -> None:
        super().__init__()
        width, mixer = settings.width, settings.mixer_width
        self.agents = nn.Sequential(
            AgentLayer(team, width, settings.agent_ids),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, team.actions),
        )
        self.sizes = [team.agents * mixer, mixer, mixer, 1]
        self.hyper = nn.Sequential(
            nn.Linear(team.state_size, width), nn.ReLU(), nn.Linear(width, sum(self.sizes))
        )
        # The first values are near 0, so that they drown no small reward.
        for last in self.agents[-1], self.hyper[-1]:
            last.weight.data *= 0.1

    def forward(self, view: TensorDictBase, action: Tensor) -> Tensor:
        """The team's value. Agents that are dead, or wait for their turn, add nothing to it."""
        own = self.agents(view["observation"]).gather(-1, action[..., None])
        own = own.masked_fill(~view["acts"][..., None], 0)
        first, bias, second, base = self.hyper(view["state"]).split(self.sizes, -1)
        hidden = (own * first.abs().unflatten(-1, (own.shape[-2], -1))).sum(-2) + bias
        return (nn.functional.elu(hidden) * second.abs()).sum(-1, keepdim=True) + base

    def best(self, observation: Tensor, legal: Tensor) -> Tensor:
        return self.agents(observation).masked_fill(~legal, FORBIDDEN).argmax(-1)


class QMIX(Learner):
    """Train one group of an env with QMIX."""

    Settings = Settings

    def __init__(self, team: Team, settings: Settings) -> None:
        super().__init__(team, settings)
        self.values = Values(team, settings)
        self.target = copy.deepcopy(self.values).requires_grad_(False)
        self.to(settings.device)
        self.optimizer = torch.optim.Adam(self.values.parameters(), fused=True)
        self.replay: TensorDictBase | None = None
        self.stored = 0

    @property
    def epsilon(self) -> float:
        return max(self.settings.epsilon, 1 - self.progress / self.settings.exploration)

    def act(self, view: View, memory: None, greedy: bool = False):
        action = self.values.best(self.scale_observation(view["observation"]), view["legal"])
        if not greedy:
            explores = torch.rand_like(action, dtype=torch.float) < self.epsilon
            action = torch.where(explores, at_random(view)[0]["action"], action)
        return {"action": action}, None

    def remember(self, steps: TensorDictBase) -> None:
        size = self.settings.memory
        steps = steps.select("now", "after", "action", "reward", "terminated").reshape(-1)[-size:]
        if self.replay is None:
            each, room = steps.bytes() // len(steps), _half_the_memory(self.settings.device)
            if size * each > room:
                raise InputError(
                    f"The replay buffer would take {size * each / 2**30:,.1f} GiB, which is over "
                    f"half of the memory. Give --memory {room // each} or less."
                )
            self.replay = steps.new_zeros(size)
        places = (self.stored + torch.arange(len(steps), device=self.settings.device)) % size
        self.replay[places] = steps
        self.stored += len(steps)

    @torch.no_grad()
    def targets(self, steps: TensorDictBase) -> Tensor:
        """Double Q-learning. Only the episode's termination ends the team's return.

        A death doesn't, and a time limit goes on with the value of the true last observations.
        """
        after = self.scaled(steps["after"])
        future = self.target(after, self.values.best(after["observation"], after["legal"]))
        return steps["reward"] + self.settings.gamma * future.masked_fill(steps["terminated"], 0)

    def losses(self, steps: TensorDictBase) -> dict[str, Tensor]:
        value = self.values(self.scaled(steps["now"]), steps["action"])
        return {"loss": (value - self.targets(steps)).square().mean(), "value": value.mean()}

    def update(self, steps: TensorDictBase) -> dict[str, Tensor]:
        settings, online = self.settings, list(self.values.parameters())
        self.remember(steps)
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - self.progress)
        stored, shape = min(self.stored, settings.memory), (settings.updates, settings.batch)
        for chosen in torch.randint(stored, shape, device=settings.device):
            losses = self.losses(pick(self.replay, 0, chosen))
            self.optimizer.zero_grad()
            losses["loss"].backward()
            nn.utils.clip_grad_norm_(online, 10.0, foreach=True)
            self.optimizer.step()
            for target, own in zip(self.target.parameters(), online, strict=True):
                target.lerp_(own.detach(), settings.tau)
        return {**{name: x.detach() for name, x in losses.items()}, "epsilon": self.epsilon}


def _half_the_memory(device: str) -> int:
    if device.startswith("cuda"):
        return torch.cuda.get_device_properties(device).total_memory // 2
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


if __name__ == "__main__":
    command(QMIX)
