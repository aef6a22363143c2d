"""Trainers in the shape of TorchRL's multi-agent examples, where only the env's line is ours."""

import pytest
import torch
import torchrl.envs
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, RewardSum, TransformedEnv, set_exploration_type
from torchrl.objectives.multiagent import QMixerLoss

from marl_envs import make

SEEN, VALUES = ("agents", "observation"), ("agents", "action_value")
CHOSEN = ("agents", "chosen_action_value")
FLAGS = {name: ("agents", name) for name in ("done", "terminated")}
ROWS, LIMIT = 2, 4


def balance(**options):
    env = make("vmas/balance", ROWS, seed=0, max_steps=LIMIT, n_agents=3, **options)
    return TransformedEnv(env, RewardSum([env.reward_key], [("agents", "episode_reward")]))


def network(env, outputs, extra_inputs=0, centralized=False):
    inputs = env.observation_spec[SEEN].shape[-1] + extra_inputs
    return modules.MultiAgentMLP(
        inputs, outputs, env.n_agents, centralized=centralized, share_params=True, depth=1
    )


def action_of(env):
    return env.full_action_spec_unbatched[env.action_key]


def gaussian_actor(env):
    spec, keys = action_of(env), [("agents", "loc"), ("agents", "scale")]
    net = nn.Sequential(network(env, 2 * spec.shape[-1]), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(net, [SEEN], keys),
        spec=env.full_action_spec_unbatched,
        in_keys=keys,
        out_keys=[env.action_key],
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        return_log_prob=True,
    )


def critic_of_actions(env):
    net = network(env, 1, action_of(env).shape[-1], centralized=True)
    return TensorDictModule(net, [SEEN, env.action_key], [("agents", "state_action_value")])


def q_networks(env):
    greedy = modules.QValueModule(
        action_value_key=VALUES,
        out_keys=[env.action_key, VALUES, CHOSEN],
        spec=env.full_action_spec_unbatched,
    )
    net = TensorDictModule(network(env, action_of(env).space.n), [SEEN], [VALUES])
    explore = modules.EGreedyModule(
        env.full_action_spec_unbatched, eps_init=0.5, action_key=env.action_key
    )
    return TensorDictSequential(net, greedy), explore


def mappo():
    env = balance(continuous_actions=True)
    actor = gaussian_actor(env)
    critic = modules.ValueOperator(network(env, 1, centralized=True), in_keys=[SEEN])
    loss = objectives.ClipPPOLoss(actor, critic, normalize_advantage=False)
    loss.set_keys(reward=env.reward_key, action=env.action_key, **FLAGS)
    loss.make_value_estimator(objectives.ValueEstimators.GAE, gamma=0.9, lmbda=0.9)
    return env, actor, loss


def maddpg():
    env = balance(continuous_actions=True)
    spec = action_of(env)
    net = TensorDictModule(network(env, spec.shape[-1]), [SEEN], [("agents", "param")])
    actor = modules.ProbabilisticActor(
        net,
        spec=env.full_action_spec_unbatched,
        in_keys=[("agents", "param")],
        out_keys=[env.action_key],
        distribution_class=modules.TanhDelta,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
    )
    noise = modules.AdditiveGaussianModule(spec=spec, action_key=env.action_key)
    loss = objectives.DDPGLoss(actor, critic_of_actions(env), delay_value=True)
    value = ("agents", "state_action_value")
    loss.set_keys(state_action_value=value, reward=env.reward_key, **FLAGS)
    return env, TensorDictSequential(actor, noise), loss


def iql():
    env = balance(continuous_actions=False)
    q, explore = q_networks(env)
    loss = objectives.DQNLoss(q, action_space="categorical", delay_value=True)
    keys = {"action_value": VALUES, "action": env.action_key, "value": CHOSEN}
    loss.set_keys(reward=env.reward_key, **keys, **FLAGS)
    return env, TensorDictSequential(q, explore), loss


def qmix():
    env = balance(continuous_actions=False)
    q, explore = q_networks(env)
    state = env.observation_spec_unbatched[SEEN].shape
    mixer = modules.QMixer(state, mixing_embed_dim=8, n_agents=env.n_agents, device="cpu")
    mixer = TensorDictModule(mixer, [CHOSEN, SEEN], ["chosen_action_value"])
    loss = QMixerLoss(q, mixer, action_space="categorical", delay_value=True)
    keys = {"action_value": VALUES, "action": env.action_key, "local_value": CHOSEN}
    loss.set_keys(global_value="chosen_action_value", **keys)
    return env, TensorDictSequential(q, explore), loss


def sac():
    env = balance(continuous_actions=True)
    actor, spec = gaussian_actor(env), env.full_action_spec_unbatched
    loss = objectives.SACLoss(actor, critic_of_actions(env), action_spec=spec)
    keys = {"state_action_value": ("agents", "state_action_value"), "action": env.action_key}
    loss.set_keys(reward=env.reward_key, **keys, **FLAGS)
    return env, actor, loss


def one_hot_sac():
    env = balance(continuous_actions=False, categorical_actions=False)
    choices = action_of(env).shape[-1]
    actor = modules.ProbabilisticActor(
        TensorDictModule(network(env, choices), [SEEN], [("agents", "logits")]),
        spec=env.full_action_spec_unbatched,
        in_keys=[("agents", "logits")],
        out_keys=[env.action_key],
        distribution_class=modules.OneHotCategorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(network(env, choices, centralized=True), [SEEN], [VALUES])
    loss = objectives.DiscreteSACLoss(actor, critic, num_actions=choices, action_space="one-hot")
    loss.set_keys(action_value=VALUES, action=env.action_key, reward=env.reward_key, **FLAGS)
    return env, actor, loss


def spread_done(batch):
    """What the examples did before TorchRL had a `DoneTransform`."""
    for name, key in FLAGS.items():
        wide = batch["next", name][..., None].expand_as(batch["next", "agents", "reward"])
        batch.set(("next", *key), wide)
    return batch


@pytest.mark.filterwarnings("ignore:The env passed to Collector is missing transforms")
@pytest.mark.parametrize("trainer", [mappo, maddpg, iql, qmix, sac, one_hot_sac])
def test_it_trains_and_is_filmed(trainer):
    env, policy, loss = trainer()
    kind = getattr(torchrl.envs, "DoneTransform", None)
    postproc = kind(reward_key=env.reward_key) if kind else spread_done
    collector = Collector(env, policy, frames_per_batch=12, total_frames=36, postproc=postproc)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(36), batch_size=8)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    targets = None if trainer is mappo else objectives.SoftUpdate(loss, eps=0.9)
    before, batches = [x.detach().clone() for x in policy.parameters()], []
    for batch in collector:
        batches.append(batch.clone())
        if trainer is mappo:
            with torch.no_grad():
                loss.value_estimator(batch, params=loss.critic_network_params)
        if trainer is qmix:
            batch["next", "reward"] = batch["next", env.reward_key].mean(-2)
        buffer.extend(batch.reshape(-1))
        total = sum(x for name, x in loss(buffer.sample()).items() if name.startswith("loss"))
        assert total.isfinite()
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        if targets:
            targets.step()
        collector.update_policy_weights_()
    assert any((old != new).any() for old, new in zip(before, policy.parameters(), strict=True))

    after = torch.cat(batches, 1)["next", "agents"]
    ends = torch.arange(1, 19) % LIMIT == 0
    assert (after["done"][..., 0] == ends[:, None]).all() and not after["terminated"].any()
    returns = after["reward"][:, :16].unflatten(1, (4, LIMIT)).sum(2)
    torch.testing.assert_close(after["episode_reward"][:, ends], returns)

    frames, env = [], trainer()[0]  # The collector has closed the first.
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        env.rollout(2, policy, lambda env, _: frames.append(env.render(mode="rgb_array")))
    assert frames[0].shape[-1] == 3 and frames[0].std() > 0
