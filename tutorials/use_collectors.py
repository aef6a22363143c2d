"""Use TorchRL's collector and replay buffer, as they are, on workers and transforms.

python -m tutorials.use_collectors
"""

import torchrl.envs
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import EnvBase

import marl_envs
from marl_envs.transforms import RewardSum, StepCounter
from tutorials.partial_resets import LENGTHS, Patrol
from tutorials.write_an_env import Tightrope


def fill_a_buffer() -> tuple[TensorDictBase, TensorDictReplayBuffer]:
    """Returns the last batch, and a buffer with an item for each step of a living agent."""
    workers = marl_envs.ParallelEnv(2, lambda: Tightrope(4, max_steps=12, seed=0))
    env = marl_envs.TransformedEnv(workers, [StepCounter(), RewardSum()])
    collector = Collector(env, env.rand_action, frames_per_batch=160, total_frames=480)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(2000), batch_size=32)
    try:
        for batch in collector:
            walkers = batch["walkers"].clone().set("next", batch["next", "walkers"])
            living = walkers["alive"].squeeze(-1)
            buffer.extend(walkers[living])

            ended = batch["next", "done"].squeeze(-1)
            returns = walkers["next", "episode_reward"][ended]
            print(
                f"(workers, rows, time, agents) = {tuple(walkers.shape)}: {living.sum()} living "
                f"steps, {ended.sum()} episodes ended, mean return {returns.mean():.1f}"
            )
    finally:
        collector.shutdown()  # This closes the env, and so ends the workers.
    return batch, buffer


def trajectory_ids(env: EnvBase) -> list[list[int]]:
    """How a collector numbers eight steps of two rows. Samplers find episodes by these ids."""
    collector = Collector(env, env.rand_action, frames_per_batch=16, total_frames=16)
    try:
        return collector.next()["collector", "traj_ids"].tolist()
    finally:
        collector.shutdown()


def main() -> tuple[TensorDictBase, TensorDictReplayBuffer, dict[str, list[list[int]]]]:
    batch, buffer = fill_a_buffer()
    print(f"The buffer holds {len(buffer)} steps, and a sample has {len(buffer.sample())}.")

    # The collector starts a new id at any key of `done_spec`, so we declare agents' flags beside
    # the observations. They are at the same keys in the data.
    print("\nIds for episodes of 4 and 6 steps, in which one agent is done from step 2 on:")
    ids = {}
    for library in torchrl.envs, marl_envs:
        name = f"{library.__name__}.SerialEnv"
        ids[name] = trajectory_ids(library.SerialEnv(2, Patrol, create_env_kwargs=LENGTHS))
        print(f"{name:24}{ids[name]}")
    return batch, buffer, ids


if __name__ == "__main__":
    main()
