"""Learn from whole episodes with REINFORCE.

    python -m tutorials.reinforce

REINFORCE has no critic to stand in for the rest of a cut episode. `iter_episodes` finishes every
episode that it starts, and `split_lives` gives each agent's life a sequence of its own.
"""

from itertools import islice

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor

from marl_envs import InGroup, evaluate, iter_episodes, split_lives
from tutorials.write_an_env import Tightrope


def make_actor() -> ProbabilisticActor:
    """One walker's policy, with flat keys, as a life has them."""
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))
    module = TensorDictModule(network, ["observation"], ["logits"])
    return ProbabilisticActor(
        module, ["logits"], distribution_class=torch.distributions.Categorical
    )


def reinforce_loss(actor: ProbabilisticActor, lives: TensorDictBase) -> Tensor:
    """`lives` is `[life, time]`. The padding earns 0, so it adds nothing to a return."""
    rewards = lives["next", "reward"].squeeze(-1)
    returns = rewards.flip(-1).cumsum(-1).flip(-1)
    real = lives["mask"]
    baseline = returns.sum(0) / real.sum(0)  # the mean over the lives that got as far
    advantages, steps = (returns - baseline)[real], lives[real]
    return -(actor.get_dist(steps).log_prob(steps["action"]) * advantages).mean()


def main(updates: int = 30) -> tuple[dict, dict]:
    """Returns the evaluations of the random policy and of the trained one."""
    torch.manual_seed(0)
    actor = make_actor()
    policy = InGroup("walkers", actor)
    optimizer = torch.optim.Adam(actor.parameters(), lr=0.02)

    with Tightrope(64, max_steps=50, seed=0) as env:
        for update, episodes in enumerate(islice(iter_episodes(env, policy, 64), updates)):
            lives = split_lives(episodes, "walkers")
            optimizer.zero_grad()
            reinforce_loss(actor, lives).backward()
            optimizer.step()
            if update % 5 == 0:
                lengths = lives["mask"].sum(-1)
                print(
                    f"update {update:2}: {len(lives)} lives of {lengths.min()} to {lengths.max()} "
                    f"steps, {lengths.float().mean():.1f} on average"
                )
        random, trained = (evaluate(env, x, episodes=256, seed=1) for x in (None, policy))
    print(f"\nAt random, {random}\n\nTrained, {trained}")
    return random.to_dict(), trained.to_dict()


if __name__ == "__main__":
    main()
