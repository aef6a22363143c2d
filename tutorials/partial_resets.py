"""Reset some rows or some agents, and see the bug that resets too many.

    python -m tutorials.partial_resets

Every env here observes the steps since its last reset, so a reset shows as a 0.
"""

import torch
import torchrl.envs
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from marl_envs import SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker


def reset_by_hand() -> dict[str, list]:
    """The ages of two agents in each of three rows, after each of some calls."""
    with CountingEnv([9, 9, 9], n_agents=2) as env:
        data = env.reset()
        for _ in range(3):
            _, data = env.step_and_maybe_reset(env.rand_action(data))
        one_agent = torch.tensor([[False, False], [False, False], [True, False]])
        results = {
            "three steps": data,
            "reset no row": env.reset({"_reset": torch.tensor([False, False, False])}),
            "reset row 1": env.reset({"_reset": torch.tensor([False, True, False])}),
            "reset one agent of row 2": env.reset({("agents", "_reset"): one_agent}),
        }
    return {call: x["agents", "observation"][..., 0].int().tolist() for call, x in results.items()}


class Patrol(EnvBase):
    """A plain TorchRL env. Its scout is done from step 2 on, and the episode at step `length`."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length, self.clock = length, 0
        self.observation_spec = Composite(observation=Unbounded(1, dtype=torch.int64))
        self.action_spec, self.reward_spec = Categorical(2), Unbounded(1)
        flag = Binary(1, dtype=torch.bool)
        self.done_spec = Composite(done=flag, scout=Composite(done=flag.clone()))

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDict:
        self.clock = 0
        return self._report()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        self.clock += 1
        return self._report().set("reward", torch.ones(1))

    def _set_seed(self, seed: int | None) -> None:
        """Nothing here is random."""

    def _report(self) -> TensorDict:
        clock = torch.tensor([self.clock])
        return TensorDict(observation=clock, done=clock >= self.length, scout={"done": clock >= 2})


LENGTHS = [{"length": 4}, {"length": 6}]


class FaultyTransformedEnv(TransformedEnv):
    """The bug: it works out a reset mask of its own, from every done key that it can find."""

    def step_and_maybe_reset(self, data: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        data = self.step(data)
        outcome = data["next"]
        if not outcome["done"].any():
            return data, self.step_mdp(data)
        return data, self.reset({"_reset": outcome["done"] | outcome["scout", "done"]})


def clocks(env: EnvBase, steps: int = 10) -> list[str]:
    """What each row observes before each step, with a bar where it was told that it had ended."""
    lines, data = ["", ""], env.reset()
    for _ in range(steps):
        transition, data = env.step_and_maybe_reset(env.rand_action(data))
        for row, step in enumerate(transition):
            lines[row] += f"{step['observation'].item()}{'|' if step['next', 'done'] else ' '}"
    env.close()
    return [line.rstrip() for line in lines]


def reset_under_a_transform() -> dict[str, list[str]]:
    def batch() -> EnvBase:
        return SerialEnv(2, Patrol, LENGTHS)  # `ParallelEnv` gives the same.

    stock = torchrl.envs.SerialEnv(2, Patrol, create_env_kwargs=LENGTHS)
    return {
        "no transform": clocks(batch()),
        "the faulty wrapper": clocks(FaultyTransformedEnv(batch(), InitTracker())),
        "our wrapper": clocks(TransformedEnv(batch(), InitTracker())),
        "TorchRL's own": clocks(torchrl.envs.TransformedEnv(stock, torchrl.envs.InitTracker())),
    }


def main() -> tuple[dict[str, list], dict[str, list[str]]]:
    ages, runs = reset_by_hand(), reset_under_a_transform()
    for call, rows in ages.items():
        print(f"{call:26}{rows}")

    print(f"\n{'':20}{'episodes of 4':24}episodes of 6")
    for name, (short, long) in runs.items():
        print(f"{name:20}{short:24}{long}")
    print(
        "\nThe faulty wrapper restarts the second row whenever the first one ends. No flag says so,"
        "\nso a learner would join unrelated episodes, and would never see the end of one."
    )
    return ages, runs


if __name__ == "__main__":
    main()
