"""Write an env whose agents end at different times.

    python -m tutorials.write_an_env

You say what a reset and a step do, and who has died. The base class keeps the done keys of the
agents and of the episode, `alive`, the time limit and the seeds.
"""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv, check_env

WALKERS = 3


class Tightrope(MultiAgentEnv):
    """Walkers share a rope in the wind, and each one's lean shakes the others.

    Observation: `(2,)`, own lean and the rope's sway. Action: push left, don't, push right.
    Reward: 1 for each step survived. A walker falls at a lean beyond 1, and the episode ends when
    all have fallen.
    """

    def __init__(self, batch_size: int | tuple[int, ...] = (), **settings: Any) -> None:
        walkers = Group(WALKERS, observation=Unbounded(2), action=Categorical(3))
        super().__init__({"walkers": walkers}, batch_size, ends_when="all", **settings)
        # All of a row's state is in tensors that start with the batch's shape.
        self.lean = torch.zeros(*self.batch_size, WALKERS, device=self.device)
        self.sway = torch.zeros(*self.batch_size, 1, device=self.device)

    def on_reset(self, mask: Tensor) -> None:
        rows = mask.unsqueeze(-1)  # The other rows are in the middle of an episode.
        self.lean = torch.where(rows, self.random.uniform(-0.3, 0.3, shape=WALKERS), self.lean)
        self.sway = torch.where(rows, 0.0, self.sway)

    def on_step(self, actions: dict[str, Tensor]) -> dict[str, Any]:
        standing = self.alive["walkers"]
        wind = self.random.uniform(-0.1, 0.1, shape=WALKERS)
        push = 0.2 * (actions["walkers"] - 1)
        self.lean = torch.where(standing, 1.2 * self.lean + self.sway + wind + push, self.lean)
        self.sway = 0.03 * (self.lean * standing).sum(-1, keepdim=True)
        fallen = self.lean.abs() > 1
        return {"walkers": {"reward": ~fallen, "terminated": fallen}}

    def observe(self) -> dict[str, Tensor]:
        return {"walkers": torch.stack([self.lean, self.sway.expand_as(self.lean)], -1)}


def timeline(steps: TensorDictBase) -> dict[str, str]:
    """A letter for each step of one row: x terminated, t truncated, - going on, space absent."""

    def letters(present: Tensor, outcome: TensorDictBase) -> str:
        flags = torch.cat([present, outcome["terminated"], outcome["truncated"]], -1).tolist()
        return "".join(" " if not here else "x" if x else "t" if t else "-" for here, x, t in flags)

    # A step counts for an agent that is alive in its input, so the fatal step counts.
    alive, walkers = steps["walkers", "alive"], steps["next", "walkers"]
    lines = {f"walker {i}": letters(alive[:, i], walkers[:, i]) for i in range(WALKERS)}
    return lines | {"episode": letters(alive.any(-2), steps["next"])}


def main() -> dict[str, str]:
    print(check_env(lambda: Tightrope(4, max_steps=12)))

    torch.manual_seed(0)  # for the random actions; the env's own seed covers the rest
    with Tightrope(4, max_steps=12, seed=0) as env:
        lines = timeline(env.rollout(60, break_when_any_done=False)[0])
    print("\nOne row at random. x is a termination, t the time limit; a fall resets nobody.")
    for name, line in lines.items():
        print(f"{name:10}{line}")
    return lines


if __name__ == "__main__":
    main()
