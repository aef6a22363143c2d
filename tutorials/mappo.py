"""Train one team with MAPPO, from TorchRL's own collector, modules and losses.

    python -m tutorials.mappo [mpe/simple_spread | vmas/navigation | arena/skirmish] [--seed N]

The agents share a policy that sees one agent's observation, and a critic that also sees the whole
world. Any other team acts at random. All that deaths and respawns ask of the trainer is in
`Learner.__init__`: read the agents' own flags, and mask with `alive`. It needs TorchRL 0.15.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import Categorical
from torchrl.envs import EnvBase
from torchrl.modules import MaskedCategorical, MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives.multiagent import MAPPOLoss
from torchrl.objectives.value import MultiAgentGAE

import marl_envs


@dataclass(frozen=True)
class Settings:
    group: str
    max_steps: int
    iterations: int
    rows: int = 256
    steps: int = 32  # of each row, in an iteration
    epochs: int = 3
    minibatches: int = 8
    learning_rate: float = 2e-3
    gamma: float = 0.95


TASKS = {
    "mpe/simple_spread": Settings(
        "agent", max_steps=25, iterations=150, epochs=2, learning_rate=3e-3, gamma=0.9
    ),
    "vmas/navigation": Settings("agents", max_steps=100, iterations=40),
    "arena/skirmish": Settings("red", max_steps=200, iterations=40, rows=128),
}


class AgentNetwork(nn.Module):
    """One MLP for all of a group's agents. With `world_size`, each also sees the whole world."""

    def __init__(self, env: EnvBase, group: str, outputs: int, world_size: int = 0) -> None:
        super().__init__()
        agents, *shape = env.observation_spec[group, "observation"].shape[env.ndim :]
        self.observation_dims = len(shape)
        inputs = torch.Size(shape).numel() + world_size
        self.mlp = MultiAgentMLP(
            inputs,
            outputs,
            agents,
            centralized=False,
            share_params=True,
            num_cells=[64, 64],
            activation_class=nn.ReLU,
        )

    def forward(self, observation: Tensor, world: Tensor | None = None) -> Tensor:
        inputs = observation.flatten(-self.observation_dims).float()
        if world is not None:
            world = world.flatten(inputs.ndim - 2).float().unsqueeze(-2)
            inputs = torch.cat([inputs, world.expand(*inputs.shape[:-1], -1)], -1)
        return self.mlp(inputs)


def make_actor(env: EnvBase, group: str) -> ProbabilisticActor:
    action = env.full_action_spec_unbatched[group, "action"]
    if isinstance(action, Categorical):
        network = AgentNetwork(env, group, action.n)
        outputs = {"logits": (group, "logits")}
        distribution, bounds = torch.distributions.Categorical, {}
    else:
        network = AgentNetwork(env, group, 2 * action.shape[-1])
        network = nn.Sequential(network, NormalParamExtractor())
        outputs = {"loc": (group, "loc"), "scale": (group, "scale")}
        distribution, bounds = TanhNormal, {"low": action.low, "high": action.high}
    module = TensorDictModule(network, [(group, "observation")], list(outputs.values()))
    if "action_mask" in env.observation_spec[group]:
        distribution, outputs = MaskedCategorical, {**outputs, "mask": (group, "action_mask")}
    return ProbabilisticActor(
        module,
        in_keys=outputs,
        out_keys=[(group, "action")],
        distribution_class=distribution,
        distribution_kwargs=bounds,
        return_log_prob=True,
    )


def make_critic(env: EnvBase, group: str) -> TensorDictModule:
    world = "state" if "state" in env.observation_spec else (group, "observation")
    world_size = env.observation_spec[world].shape[env.ndim :].numel()
    network = AgentNetwork(env, group, 1, world_size)
    return TensorDictModule(network, [(group, "observation"), world], [(group, "value")])


class Learner:
    """The networks, and how a batch changes them."""

    def __init__(self, env: EnvBase, settings: Settings) -> None:
        self.settings, group = settings, settings.group
        self.actor, critic = make_actor(env, group), make_critic(env, group)

        # The loss would normalise advantages over the dead too, so the estimator does it.
        self.loss = MAPPOLoss(self.actor, critic, normalize_advantage=False, functional=False)
        self.advantages = MultiAgentGAE(
            gamma=settings.gamma, lmbda=0.9, value_network=critic, average_gae=True
        )
        keys = {name: (group, name) for name in ("value", "value_target", "advantage", "reward")}
        self.loss.set_keys(
            **keys, action=(group, "action"), sample_log_prob=(group, "action_log_prob")
        )
        self.advantages.set_keys(**keys)

        if "alive" in env.observation_spec[group]:  # TorchRL's own envs have only the root's flags.
            # An advantage stops at the end of its life. After a time limit, which is done but not
            # terminated, it goes on with the value of the true last observation.
            self.advantages.set_keys(
                done=(group, "done"), terminated=(group, "terminated"), valid=(group, "alive")
            )
            self.loss.loss_mask_key = (group, "alive")
        self.optimizer = torch.optim.Adam(self.loss.parameters(), settings.learning_rate)

    def total_loss(self, steps: TensorDictBase) -> Tensor:
        losses = self.loss(steps)
        return losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]

    def update(self, batch: TensorDictBase) -> None:
        with torch.no_grad():
            self.advantages(batch)
        steps = batch.select(self.settings.group, "state", strict=False).reshape(-1)
        for _ in range(self.settings.epochs):
            for chosen in torch.randperm(len(steps)).chunk(self.settings.minibatches):
                self.optimizer.zero_grad()
                self.total_loss(steps[chosen]).backward()
                nn.utils.clip_grad_norm_(self.loss.parameters(), 1.0)
                self.optimizer.step()


def collect(
    env: EnvBase, actor: ProbabilisticActor, settings: Settings
) -> Iterator[TensorDictBase]:
    """Batches of shape `(rows, steps)`, each played by the actor as it is then. Closes `env`."""

    def against_random(tensordict: TensorDictBase) -> TensorDictBase:
        return actor(env.rand_action(tensordict))

    frames = settings.rows * settings.steps
    collector = Collector(
        env,
        against_random if len(env.group_map) > 1 else actor,
        frames_per_batch=frames,
        total_frames=frames * settings.iterations,
        auto_register_policy_transforms=False,  # The actor has no memory, so it needs none.
    )
    try:
        yield from collector
    finally:
        collector.shutdown()


def main(task: str, settings: Settings, seed: int = 0, episodes: int = 1000) -> tuple[dict, dict]:
    """Returns the evaluations of the random policy and of the trained one."""
    env = marl_envs.make(task, settings.rows, seed=seed, max_steps=settings.max_steps)
    torch.manual_seed(seed)
    learner = Learner(env, settings)
    for iteration, batch in enumerate(collect(env, learner.actor, settings), 1):
        learner.update(batch)
        if iteration % 10 == 0:
            team, outcome = batch[settings.group], batch["next", settings.group]
            reward = outcome["reward"][team["alive"]].mean()
            print(f"iteration {iteration}: a living agent earns {reward:.4f} a step")

    with marl_envs.make(task, episodes, max_steps=settings.max_steps) as env:
        random = marl_envs.evaluate(env, episodes=episodes, seed=1000)
        trained = marl_envs.evaluate(env, {settings.group: learner.actor}, episodes, seed=1000)
    print(f"\nAt random, {random}\n\nTrained, {trained}")
    return random.to_dict(), trained.to_dict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train one team with MAPPO.")
    parser.add_argument("task", nargs="?", choices=TASKS, default="mpe/simple_spread")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # A seed's result depends on the number of threads.
    main(arguments.task, TASKS[arguments.task], arguments.seed)
