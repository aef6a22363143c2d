"""Make an env fast: write one row with loops and ifs, and let Numba compile it over the batch.

    python -m tutorials.compile_an_env

This is the tightrope of `write_an_env` again. It needs the `numba` extra.
"""

import time
from typing import Any

import numpy as np
import torch
from torchrl.data import Categorical, Unbounded
from torchrl.envs import EnvBase

from marl_envs import Group, KernelEnv, make
from tutorials.write_an_env import WALKERS, Tightrope


class CompiledTightrope(KernelEnv):
    """With `debug=True` the hooks run as plain Python, where `print` and `breakpoint` work."""

    def __init__(self, batch_size: int | tuple[int, ...] = (), **settings: Any) -> None:
        super().__init__(
            {"walkers": Group(WALKERS, observation=Unbounded(2), action=Categorical(3))},
            batch_size,
            variables={"lean": np.zeros(WALKERS), "sway": 0.0},  # how each episode starts
            flags=[("walkers", "terminated")],
            **settings,
        )

    @staticmethod
    def on_reset(row: Any) -> None:
        for i in range(WALKERS):
            row.lean[i] = row.random.uniform(-0.3, 0.3)

    @staticmethod
    def on_step(row: Any) -> None:
        walkers, total_lean = row.walkers, 0.0
        for i in range(WALKERS):
            wind = row.random.uniform(-0.1, 0.1)  # Drawn for the fallen too, as the tensors do.
            if walkers.alive[i]:
                row.lean[i] = 1.2 * row.lean[i] + row.sway + wind + 0.2 * (walkers.action[i] - 1)
                total_lean += row.lean[i]
                if abs(row.lean[i]) > 1:
                    walkers.terminated[i] = True
                else:
                    walkers.reward[i] = 1
        row.sway = 0.03 * total_lean

    @staticmethod
    def observe(row: Any) -> None:
        for i in range(WALKERS):
            row.walkers.observation[i, 0] = row.lean[i]
            row.walkers.observation[i, 1] = row.sway


def largest_difference(first: EnvBase, second: EnvBase, steps: int = 40) -> float:
    """Between two envs' observations, rewards and flags, under the same actions."""
    played = first.rollout(steps, break_when_any_done=False)
    data, largest = second.reset(), 0.0
    for step in played.unbind(-1):
        data["walkers", "action"] = step["walkers", "action"]
        transition, data = second.step_and_maybe_reset(data)
        for key, value in step["next"].items(include_nested=True, leaves_only=True):
            difference = transition["next"][key].float() - value.float()
            largest = max(largest, difference.abs().max().item())
    return largest


def steps_a_second(env: EnvBase, steps: int = 50) -> float:
    """Of CPU time, resets included. The actions are drawn beforehand."""
    with env:
        actions = env.full_action_spec[env.action_key].rand((steps,))
        data, began = env.reset(), time.process_time()
        for action in actions:
            _, data = env.step_and_maybe_reset(data.set(env.action_key, action))
        return steps * env.batch_size.numel() / (time.process_time() - began)


def main(rows: int = 4096) -> tuple[float, dict[str, float]]:
    """Returns how far the two tightropes differ, and how many times faster compiled envs are."""
    with (
        Tightrope(64, max_steps=12, seed=0) as tensors,
        CompiledTightrope(64, max_steps=12, seed=0) as compiled,
    ):
        difference = largest_difference(tensors, compiled)
    print(f"With one seed, the two tightropes differ by at most {difference:.1g}.")

    # The gain grows with the work in a step. A tightrope has little, and a built-in world more.
    pairs = {
        "tightrope": (Tightrope(rows), CompiledTightrope(rows)),
        "simple_spread": (make("mpe/simple_spread_tensor", rows), make("mpe/simple_spread", rows)),
    }
    print(f"\nEnv-steps a second, at {rows:,} rows:\n{'tensors':>26}{'compiled':>12}")
    gains = {}
    for name, pair in pairs.items():
        before, after = map(steps_a_second, pair)
        gains[name] = after / before
        print(f"{name:14}{before:12,.0f}{after:12,.0f}{gains[name]:6.1f}x")
    return difference, gains


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
