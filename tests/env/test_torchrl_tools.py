"""TorchRL's collectors, wrappers, buffers and losses, as they are, on our envs."""

import inspect
import warnings
from functools import partial

import pytest
import torch
import torchrl.envs
from support import BATCHES, FLAGS, TwoAgentEnv, Walk, counting, flat, go_right, run, same
from support.actors import SEEN, actor
from support.marks import slow
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from torchrl.envs import check_env_specs
from torchrl.modules import GRUModule
from torchrl.objectives.value import GAE

from marl_envs import ParallelEnv, SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import Compose, InitTracker, RewardSum, StepCounter

every_batch = pytest.mark.parametrize("batch", [None, *BATCHES])
EARLY_DEATH = {"n_agents": 3, "lifetimes": [1, 2, 99]}


def collect(env, policy, steps, **kwargs):
    frames = steps * env.batch_size.numel()
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=frames, **kwargs)
    [data] = [batch.clone() for batch in collector]
    collector.shutdown()
    return data


def assert_one_id_an_episode(data, lengths):
    ids = data["collector", "traj_ids"].reshape(len(lengths), -1)
    runs = [row.unique_consecutive(return_counts=True)[1].tolist() for row in ids]
    steps = ids.shape[1]
    assert runs == [[n] * (steps // n) + [steps % n] * bool(steps % n) for n in lengths]
    assert len(ids.unique()) == sum(map(len, runs))


@every_batch
@pytest.mark.parametrize("transformed", [False, True])
def test_check_env_specs(batch, transformed, closing):
    env = counting(batch, [4, 5], **EARLY_DEATH)
    if transformed:
        env = TransformedEnv(env, [InitTracker(), StepCounter(4), torchrl.envs.RewardSum()])
    check_env_specs(closing(env), break_when_any_done="both")


@every_batch
def test_one_episode_has_one_trajectory_id(batch):
    data = collect(counting(batch, [3, 4, 6], **EARLY_DEATH), actor(), 18)
    assert_one_id_an_episode(data, [3, 4, 6])
    assert data["agents"].shape == (3, 18, 3)
    assert flat(data[0, :6], "agents", "alive") == [1, 1, 1, 0, 1, 1, 0, 0, 1] * 2


@every_batch
def test_max_frames_per_traj_reaches_the_agents_flags(batch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*marl_envs.*")
        data = collect(counting(batch, [3, 9], **EARLY_DEATH), actor(), 12, max_frames_per_traj=4)
    assert_one_id_an_episode(data, [3, 4])
    for step in 3, 7, 11:
        last = data[1, step]["next", "agents"]
        assert flat(last, "truncated") == [False, False, True]
        assert flat(last, "terminated") == [True, True, False]
        assert flat(last, "done") == [True] * 3
    assert flat(data[1], "next", *SEEN)[2::3] == [1, 2, 3, 4] * 3


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("limit", "lengths"), [(None, [4, 6]), (5, [4, 5])])
def test_a_plain_env_in_our_batch_has_one_id_an_episode(batch, limit, lengths):
    env = batch(2, TwoAgentEnv, [{"length": 4}, {"length": 6}])
    data = collect(env, actor(("observation",), "action"), 18, max_frames_per_traj=limit)
    assert_one_id_an_episode(data, lengths)
    assert data["next", "agent_1", "done"].all()


@pytest.mark.skipif(
    "traj_format" not in inspect.signature(Collector.__init__).parameters,
    reason="this TorchRL's collector can't pad trajectories",
)
@every_batch
def test_trajs_per_batch_gives_whole_episodes(batch):
    env = counting(batch, [3, 5], **EARLY_DEATH)
    collector = Collector(
        env, actor(), frames_per_batch=4, total_frames=60, trajs_per_batch=4, traj_format="padded"
    )
    lengths = []
    for data in collector:
        for episode, mask in zip(data, data["collector", "mask"], strict=True):
            steps = int(mask.sum())
            assert flat(episode[mask], *SEEN)[2::3] == list(range(steps))
            assert flat(episode[mask], "next", "done") == [False] * (steps - 1) + [True]
            lengths.append(steps)
    collector.shutdown()
    assert set(lengths) == {3, 5} and len(lengths) >= 12


def on_workers():
    return TransformedEnv(counting(ParallelEnv, [3, 4], **EARLY_DEATH), RewardSum())


def in_process():
    return TransformedEnv(counting(None, [3, 4], **EARLY_DEATH), RewardSum())


@pytest.mark.parametrize("kind", [MultiSyncCollector, slow(MultiAsyncCollector)])
def test_collectors_in_other_processes(kind):
    ready_made = on_workers()
    makers = [in_process, on_workers if kind is MultiSyncCollector else ready_made]
    frames = 48 if kind is MultiSyncCollector else 24
    collector = kind(makers, actor(), frames_per_batch=frames, total_frames=96)
    try:
        batches = [batch.clone().reshape(-1, 2, 12) for batch in collector]
    finally:
        collector.shutdown()
        ready_made.close()
    assert len(torch.cat(batches)) == 4
    for data in torch.cat(batches):
        assert_one_id_an_episode(data, [3, 4])
        assert flat(data[1], "next", "agents", "episode_reward")[9::12] == [1, 1, 1]
        assert flat(data[1], "next", "agents", "episode_reward")[11::12] == [4, 4, 4]


@pytest.mark.skipif(
    "select_reset_only" not in inspect.getsource(Collector.reset),
    reason="this TorchRL's collector resets every row, whatever the index",
)
def test_a_collectors_reset_by_index():
    collector = Collector(CountingEnv([9, 9, 9]), actor(), frames_per_batch=6, total_frames=12)
    batches = iter(collector)
    next(batches)
    collector.reset(index=1)
    assert flat(next(batches)[:, 0], *SEEN) == [2, 0, 2]
    collector.shutdown()


@every_batch
def test_rollout_in_each_break_mode(batch, closing):
    env = closing(counting(batch, [3, 4, 6], **EARLY_DEATH))
    with torch.no_grad():
        first = env.rollout(20, actor())
        whole = env.rollout(20, actor(), break_when_all_done=True)
        endless = env.rollout(13, actor(), break_when_any_done=False)
    assert first.shape == (3, 3) and first.names[-1] == "time"
    assert whole.shape == (3, 6)
    assert whole["mask"].sum(1).tolist() == [3, 4, 6]
    assert whole["next", "agents", "reward"].sum(1).squeeze(-1).tolist() == [
        [1, 2, n] for n in (3, 4, 6)
    ]
    assert flat(endless[1], "next", *SEEN)[2::3] == [1, 2, 3, 4] * 3 + [1]


def test_a_plain_function_is_a_tensordict_policy_whatever_its_argument_is_called():
    data = Walk(2).rollout(2, lambda anything: go_right(anything), break_when_any_done=False)
    assert (data["walkers", "action"] == 2).all()


def test_rollouts_can_be_chained_and_cut():
    env = CountingEnv([3, 4], **EARLY_DEATH)
    first = env.rollout(3, break_when_any_done=False)
    data = env.step_mdp(first[:, -1])
    second = env.rollout(
        2, auto_reset=False, tensordict=data, break_when_any_done=False, set_truncated=True
    )
    assert second[SEEN][..., 2, 0].tolist() == [[0, 1], [3, 0]]
    assert flat(second, "next", "truncated") == [False, True, False, True]
    assert flat(second[:, -1], "next", "agents", "truncated") == [0, 0, 1, 0, 1, 1]


def test_a_replay_buffer_samples_within_episodes():
    data = collect(CountingEnv([3, 4], **EARLY_DEATH), actor(), 24)
    sampler = SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"))
    buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler, batch_size=30)
    buffer.extend(data.reshape(-1))
    ages = buffer.sample()[SEEN][:, 2].view(10, 3)
    assert (ages.diff() == 1).all()


@pytest.mark.parametrize(
    ("settings", "target"), [({"lengths": [9], "max_steps": 4}, 3.0), ({"lengths": [4]}, 1.0)]
)
def test_gae_bootstraps_at_a_truncation_only(settings, target):
    data = collect(CountingEnv(n_agents=2, **settings), actor(), 12)
    value = TensorDictModule(nn.Identity(), [SEEN], [("agents", "value")])
    gae = GAE(gamma=0.5, lmbda=0.0, value_network=value, time_dim=1)
    gae.set_keys(**{key: ("agents", key) for key in ("reward", "done", "terminated", "value")})
    assert gae(data)["value_target"][0, 3::4].flatten().tolist() == [target] * 6


def test_a_recurrent_policys_state_is_carried_and_cleared(closing):
    gru = GRUModule(1, 3, in_key="observation", out_key="features")
    head = TensorDictModule(lambda x: x[..., 0].gt(0).long(), ["features"], ["action"])
    policy = TensorDictSequential(gru, head)

    def wrapped(env):
        return TransformedEnv(env, [InitTracker(), gru.make_tensordict_primer()])

    lengths = [{"length": 2}, {"length": 3}]
    outside = wrapped(SerialEnv(2, TwoAgentEnv, lengths))
    inside = ParallelEnv(2, lambda length: wrapped(TwoAgentEnv(length)), lengths)
    with torch.no_grad():
        outputs, _ = gru.gru(torch.arange(3.0).view(1, 3, 1))
        for env in closing(outside), closing(inside):
            data = env.rollout(9, policy, break_when_any_done=False)
            assert torch.allclose(data["features"][1], outputs[0].repeat(3, 1), atol=1e-6)
            assert (data["recurrent_state"][data["is_init"].squeeze(-1)] == 0).all()


@pytest.mark.parametrize("outer", ["TransformedEnv", "SerialEnv", "ParallelEnv"])
def test_torchrls_wrappers_around_ours_give_the_same_data(outer, closing):
    def inner(seed):
        return TransformedEnv(Walk(3, seed=seed, max_steps=3), [InitTracker(), RewardSum()])

    if outer == "TransformedEnv":
        env = torchrl.envs.TransformedEnv(inner(0))
    else:
        options = {"mp_start_method": "fork"} if outer == "ParallelEnv" else {}
        env = getattr(torchrl.envs, outer)(2, [partial(inner, 0), partial(inner, 1)], **options)
    data = closing(env).rollout(12, go_right, break_when_any_done=False)
    for seed, got in enumerate(data.reshape(-1, 3, 12)):
        assert same(got, inner(seed).rollout(12, go_right, break_when_any_done=False))
    assert data["next", "done"].sum(-2).min() >= 3


def test_our_transforms_work_in_torchrls_transformed_env():
    def parts():
        return Compose(InitTracker(), StepCounter(3), RewardSum())

    kinds = TransformedEnv, torchrl.envs.TransformedEnv
    with warnings.catch_warnings(action="ignore"):
        envs = [kind(Walk(4, seed=0), parts()) for kind in kinds]
        assert same(*(env.rollout(12, go_right, break_when_any_done=False) for env in envs))
        check_env_specs(envs[1])


def test_torchrls_step_limit_around_ours_is_mended_or_announced():
    env = torchrl.envs.TransformedEnv(CountingEnv([9], 2), torchrl.envs.StepCounter(2))
    with pytest.warns(UserWarning, match="not after a plain step"):
        transition, _ = run(env, 2)[-1]
    assert [flat(transition, "next", "agents", name) for name in FLAGS] == [[1, 1], [0, 0], [1, 1]]


def test_a_collectors_set_truncated_is_announced():
    with pytest.warns(UserWarning, match="at the root only"):
        collect(CountingEnv([9]), actor(), 2, set_truncated=True)


def test_torchrls_batch_inside_ours(closing):
    inner = torchrl.envs.SerialEnv(2, [partial(TwoAgentEnv, 4), partial(TwoAgentEnv, 6)])
    env = closing(TransformedEnv(inner, StepCounter()))
    transition, following = run(env, 6)[-1]
    assert flat(transition, "next", "step_count") == [2, 6]
    assert flat(following, "step_count") == list(inner.counter) == [2, 0]
