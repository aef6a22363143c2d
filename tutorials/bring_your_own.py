"""Batch a Gymnasium or a PettingZoo env that you already have, with no change to it.

    python -m tutorials.bring_your_own

It needs the `pettingzoo` extra. Hand over a function that makes the env; `num_workers=2` would
spread the rows over processes.
"""

from typing import Any

import gymnasium
import numpy as np
import pettingzoo
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDictBase

from marl_envs import evaluate, from_gymnasium, from_pettingzoo


def cart_pole() -> TensorDictBase:
    with from_gymnasium(lambda: gymnasium.make("CartPole-v1"), num_envs=8, seed=0) as env:
        data = env.rollout(100, break_when_any_done=False)

    # The step that ends an episode keeps its real last observation, with the pole fallen. The
    # very next step is the first of the new episode.
    fell = data["next", "terminated"][:, :-1, 0]
    last = data["next", "observation"][:, :-1][fell][:, 2].rad2deg().abs()
    first = data["observation"][:, 1:][fell][:, 2].rad2deg().abs()
    print(
        f"CartPole fell {fell.sum()} times. The pole is at {last.min():.1f} degrees or more in the "
        f"last observations,\nand at {first.max():.1f} or less on the steps after them.\n"
    )
    return data


class Candles(pettingzoo.ParallelEnv):
    """Each candle burns 1 or 2 of its wax a step, earns as much, and leaves when it has none."""

    def __init__(self) -> None:
        self.metadata = {"name": "candles"}
        self.possible_agents = ["candle_0", "candle_1", "candle_2"]
        self.wax: dict[str, int] = {}

    def observation_space(self, agent: str) -> Box:
        return Box(0, 12, (1,))

    def action_space(self, agent: str) -> Discrete:
        return Discrete(2)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.agents = list(self.possible_agents)
        self.wax = dict(zip(self.agents, (4, 8, 12), strict=True))
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        burnt = {agent: min(1 + actions[agent], self.wax[agent]) for agent in self.agents}
        self.wax = {agent: self.wax[agent] - burnt[agent] for agent in self.agents}
        out = {agent: wax == 0 for agent, wax in self.wax.items()}
        self.agents = [agent for agent in self.agents if not out[agent]]
        return self.observe(), burnt, out, dict.fromkeys(out, False), {agent: {} for agent in out}

    def observe(self) -> dict[str, np.ndarray]:
        return {agent: np.array([wax], np.float32) for agent, wax in self.wax.items()}


def candles() -> dict[str, Any]:
    with from_pettingzoo(Candles, num_envs=8, seed=0) as env:
        # PettingZoo drops an agent from its dicts. Here it keeps its place, and is not alive.
        row = env.rollout(12, break_when_any_done=False)[0]["candle"]
        for place, name in enumerate(env.group_map["candle"]):
            wax, alive = row["observation"][:, place, 0], row["alive"][:, place, 0]
            cells = (f"{x:3.0f}" if here else "  ." for x, here in zip(wax, alive, strict=True))
            print(name, "".join(cells))
        result = evaluate(env, episodes=50, seed=0)
    print(f"\n{result}")
    return result.to_dict()


def main() -> tuple[TensorDictBase, dict[str, Any]]:
    return cart_pole(), candles()


if __name__ == "__main__":
    main()
