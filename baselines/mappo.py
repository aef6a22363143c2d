"""MAPPO: PPO with one policy for all agents, and a critic that sees the global state.

python -m baselines.mappo lbf/8x8-2p-2f-coop [--gru] [--seed N] [--device cuda]
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from baselines.command import command
from baselines.parts import FORBIDDEN, AgentLayer, clip_gradients, masked_mean, side_by_side
from baselines.runs import Learner, Run, setting
from baselines.team import Team, View

ADAM = {"eps": 1e-5, "fused": True}


@dataclass(frozen=True, kw_only=True)
class Settings(Run):
    team_reward: bool = setting(True, "learn from the team's reward, or each agent from its own")
    gru: bool = setting(False, "give the policy a memory")
    epochs: int = setting(3, "passes over each batch", 1)
    minibatches: int = setting(8, "in each pass", 1)
    learning_rate: float = setting(2e-3, "Adam's, at the start; it falls to 0")
    gae_lambda: float = setting(0.9, "how far an advantage looks ahead", 0, 1)
    clip: float = setting(0.2, "PPO's limit on the change of an action's probability")
    entropy: float = setting(0.01, "the weight of the bonus for entropy")


class Actor(nn.Module):
    def __init__(self, team: Team, settings: Settings) -> None:
        super().__init__()
        width, self.has_masks = settings.width, team.has_masks
        self.first = AgentLayer(team, width, settings.agent_ids)
        self.second = (nn.GRUCell if settings.gru else nn.Linear)(width, width)
        self.last = nn.Linear(width, team.actions)
        self.last.weight.data *= 0.01  # The first policy is nearly uniform.
        self.last.bias.data.zero_()

    def forward(self, observation: Tensor, legal: Tensor | None, memory=None, remembers=None):
        """Log-probabilities, and the last memory. Inputs are `[time, row, agent, ...]`."""
        hidden = self.first(observation).relu()
        if isinstance(self.second, nn.GRUCell):
            memory, outputs = torch.zeros_like(hidden[0]) if memory is None else memory, []
            for t, now in enumerate(hidden.unbind()):
                outputs.append(self.second(now.flatten(0, 1), memory.flatten(0, 1)).view_as(now))
                memory = outputs[t] if remembers is None else outputs[t] * remembers[t, ..., None]
            hidden = torch.stack(outputs)
        else:
            hidden = self.second(hidden.flatten(0, -2)).relu_().view_as(hidden)
        # With the actions first: a softmax over a short last dimension is several times slower.
        logits = torch.addmm(self.last.bias[:, None], self.last.weight, hidden.flatten(0, -2).T)
        logits = logits.view(-1, *hidden.shape[:-1])
        if self.has_masks and legal is not None:
            logits = logits.where(legal.movedim(-1, 0), FORBIDDEN)
        return logits.log_softmax(0).movedim(0, -1), memory


class Critic(nn.Module):
    """One value for the team; or one for each agent, from its observation too."""

    def __init__(self, team: Team, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        # The first layer is in two parts, so that the state's runs once for all agents.
        self.world = nn.Linear(team.state_size, width, bias=settings.team_reward)
        self.own = None if settings.team_reward else AgentLayer(team, width, settings.agent_ids)
        self.second, self.last = nn.Linear(width, width), nn.Linear(width, 1)

    def forward(self, view: View | TensorDictBase) -> Tensor:
        state, seen = view["state"], view["observation"]
        hidden = self.world(state).unsqueeze(-2)
        hidden = hidden.relu() if self.own is None else (hidden + self.own(seen)).relu_()
        # In place, and with no further dimensions, since autograd then makes no copies.
        hidden = self.second(hidden.flatten(0, -2)).relu_()
        return self.last(hidden).view(*state.shape[:-1], -1)


class MAPPO(Learner):
    """Train one group of an env with MAPPO."""

    Settings = Settings
    presets: ClassVar = {"overcooked": {"rows": 64, "steps": 128, "shaping": 1.0}}

    def __init__(self, team: Team, settings: Settings) -> None:
        super().__init__(team, settings)
        self.team_reward = settings.team_reward
        self.actor, self.critic = Actor(team, settings), Critic(team, settings)
        # The critic predicts standardised returns. These are running sums of 1, x and x * x.
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))
        self.to(settings.device)
        self.optimizer = torch.optim.Adam(self.parameters(), **ADAM)

    def act(self, view: View, memory: Tensor | None, greedy: bool = False):
        seen = self.scale_observation(view["observation"])
        (log_probs,), next_memory = self.actor(seen[None], view["legal"][None], memory)
        noise = 0 if greedy else torch.rand_like(log_probs).clamp_(min=1e-20).log_().neg_().log_()
        action = (log_probs - noise).max(-1).indices  # With Gumbel noise, that is a sample.
        chosen = {"action": action, "log_prob": log_probs.gather(-1, action[..., None])[..., 0]}
        if next_memory is not None:
            chosen["memory"] = torch.zeros_like(next_memory) if memory is None else memory
        return chosen, next_memory

    def return_scale(self) -> tuple[Tensor, Tensor]:
        _, mean, square = self.moments / self.moments[0].clamp(min=1e-9)
        return mean.float(), (square - mean**2).clamp(min=1e-4).sqrt().float()

    def value(self, view: TensorDictBase) -> Tensor:
        mean, deviation = self.return_scale()
        view = view.select("observation", "state")
        parts = view.chunk(min(-(-view.numel() // 1024), len(view)))  # These fit in the cache.
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        first, second = side_by_side(*(partial(list, map(self.critic, x)) for x in halves))
        return torch.cat(first + second) * deviation + mean

    @torch.no_grad()
    def estimate(self, steps: TensorDictBase) -> TensorDictBase:
        """What the losses need, with GAE's advantages and returns.

        Agents that wait for their turn have values too, so a reward on any step reaches the moves
        before it. At a time limit the return goes on with the value of the true last observation.
        """
        settings, now = self.settings, self.scaled(steps["now"])
        value = self.value(now)
        # The next step has the next value, except after a truncation and at the batch's end.
        future, cut = value.roll(-1, 0), steps["counts"] & steps["done"] & ~steps["terminated"]
        cut[-1] = True
        rows = cut.any(-1)
        last = steps["after"].select("observation", "state")[rows]
        future[cut] = self.value(self.scaled(last))[cut[rows]]
        future = future.masked_fill(steps["terminated"], 0)
        advantage = (steps["reward"] + settings.gamma * future - value).where(steps["counts"], 0)
        carries = settings.gamma * settings.gae_lambda * ~steps["done"]
        for t in reversed(range(len(steps) - 1)):
            advantage[t] += carries[t] * advantage[t + 1]
        kept = steps.select("action", "log_prob", "counts", "remembers", "memory", strict=False)
        return kept.update(now).update({"advantage": advantage, "return": advantage + value})

    def standardize(self, batch: TensorDictBase) -> None:
        advantage, acts = batch["advantage"].expand_as(batch["acts"]), batch["acts"]
        advantage = advantage - masked_mean(advantage, acts)
        batch["advantage"] = advantage / (masked_mean(advantage**2, acts).sqrt() + 1e-8)
        returns = batch["return"].double()
        moments = [masked_mean(returns**power, batch["counts"]) for power in range(3)]
        self.moments.lerp_(torch.stack(moments), 0.05)
        mean, deviation = self.return_scale()
        batch["return"] = (batch["return"] - mean) / deviation

    def policy_losses(self, batch: View) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and figures for the log. Only agents that acted count."""
        settings, acts, advantage = self.settings, batch.get("acts"), batch["advantage"]
        memory = (batch["memory"][0], batch["remembers"]) if settings.gru else ()
        log_probs, _ = self.actor(batch["observation"], batch.get("legal"), *memory)
        chosen = log_probs.gather(-1, batch["action"][..., None])[..., 0]
        change = chosen - batch["log_prob"]
        ratio = (change if acts is None else change.where(acts, 0)).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        loss = -masked_mean(torch.minimum(ratio * advantage, clipped * advantage), acts)
        entropy = -masked_mean((log_probs.exp() * log_probs).sum(-1), acts)
        return loss - settings.entropy * entropy, {"policy_loss": loss, "entropy": entropy}

    def value_losses(self, batch: View) -> tuple[Tensor, dict[str, Tensor]]:
        """Only the living count for their own values."""
        loss = masked_mean((self.critic(batch) - batch["return"]) ** 2, batch.get("counts"))
        return 0.5 * loss, {"value_loss": loss}

    def update(self, steps: TensorDictBase) -> dict[str, Tensor]:
        settings, batch = self.settings, self.estimate(steps)
        self.standardize(batch)
        if not settings.gru:  # With no memory, each step is a sequence of its own.
            batch = batch.exclude("remembers", "alive").reshape(1, -1)
        size, device = batch.shape[1], settings.device
        orders = [torch.randperm(size, device=device) for _ in range(settings.epochs)]
        minibatches = [chosen for x in orders for chosen in x.chunk(settings.minibatches)]
        # A mask that leaves nothing out would only cost time.
        batch = batch.exclude(*(x for x in ("acts", "counts", "legal") if batch[x].all()))
        for_actor = batch.exclude("state", "return", "counts")
        for_critic = batch.select("observation", "state", "return", "counts", strict=False)
        # The networks share nothing, so each can have a core.
        policy, value = side_by_side(
            partial(self.fit, self.actor, self.policy_losses, for_actor, minibatches),
            partial(self.fit, self.critic, self.value_losses, for_critic, minibatches),
        )
        return {"policy_loss": policy["policy_loss"], **value, "entropy": policy["entropy"]}

    def fit(self, network: nn.Module, losses: Callable, batch: TensorDictBase, minibatches: list):
        """One step of Adam for each tensor of indices. Returns the last figures."""
        parameters, columns = list(network.parameters()), dict(batch.items())
        rate = self.settings.learning_rate * (1 - self.progress)
        optimizer = torch.optim.Adam(parameters, rate, **ADAM)
        optimizer.state = self.optimizer.state  # which checkpoints keep
        for chosen in minibatches:
            loss, figures = losses({name: x.index_select(1, chosen) for name, x in columns.items()})
            optimizer.zero_grad()
            loss.backward()
            clip_gradients(parameters, 1.0)
            optimizer.step()
        return {name: x.detach() for name, x in figures.items()}


if __name__ == "__main__":
    command(MAPPO)
