"""TorchRL's samplers, postprocs and options, which look at the root alone."""

import warnings

import pytest
import torch
import torchrl.envs
from support import same
from support.collected import require_option
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage, MultiStep, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import GRUModule, set_recurrent_mode

from marl_envs import (
    AgentsAsBatch,
    Collector,
    EpisodeStats,
    InGroup,
    InputError,
    SerialEnv,
    TransformedEnv,
    make,
    split_lives,
)
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker, NormalizeReward, RecurrentState, StepCounter


@pytest.mark.parametrize("agents", [2, 3])
def test_a_replay_of_slices_starts_each_from_its_own_memory(agents):
    torch.manual_seed(0)
    choose = TensorDictModule(lambda x: x.argmax(-1), ["scores"], ["action"])
    memory = GRUModule(1, 2, in_key="observation", out_key="scores")
    policy = InGroup("agents", TensorDictSequential(memory, choose))
    env = CountingEnv([7, 9, 11], agents, lifetimes=[4, 5, 6][:agents], respawn=True)
    env = TransformedEnv(env, [InitTracker(), RecurrentState(policy)])
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(120, ndim=2),
        sampler=SliceSampler(slice_len=3, traj_key=("collector", "traj_ids")),
        batch_size=24,
    )
    buffer.extend(Collector(env, policy, frames_per_batch=120).next())
    sample = buffer.sample()
    for whole in True, False:
        with set_recurrent_mode(whole), torch.no_grad():
            again = policy(sample.clone())["agents", "scores"]
        torch.testing.assert_close(again, sample["agents", "scores"])


def test_multi_step_is_warned_of_and_is_right_for_agents_as_rows():
    def batch(wrap):
        env = CountingEnv([9], 2, lifetimes=[2, 4], respawn=True)
        env = wrap(env)
        return Collector(env, frames_per_batch=8 * env.batch_size.numel(), postproc=MultiStep(1, 3))

    with pytest.warns(UserWarning, match="MultiStep adds up the root's reward alone"):
        batch(lambda env: env)
    rewards = batch(AgentsAsBatch).next()["next", "reward"]
    assert rewards.flatten(0, 1)[..., 0].tolist() == [[2, 1] * 4, [3, 3, 2, 1] * 2]


def test_a_limit_that_cannot_reach_the_agents_is_warned_of():
    def agents_done(env, **options):
        batch = Collector(env, frames_per_batch=12, **options).next()
        return batch["next", "agents", "done"][0, :, 0, 0].int().tolist()

    def theirs():
        return torchrl.envs.SerialEnv(2, lambda: CountingEnv(99))

    with pytest.warns(UserWarning, match="in the root's flags alone"):
        agents_done(theirs(), max_frames_per_traj=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "max_frames_per_traj")
        ours = SerialEnv(2, lambda: CountingEnv(99))
        assert agents_done(ours, max_frames_per_traj=3) == [0, 0, 1] * 2
    assert agents_done(TransformedEnv(theirs(), StepCounter(3))) == [0, 0, 1] * 2


def test_a_run_with_policy_versions_resumes():
    def collector():
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(1, 2))
        scores = TensorDictModule(layers, [("agents", "observation")], ["scores"])
        choose = TensorDictModule(lambda x: x.argmax(-1), ["scores"], [("agents", "action")])
        env = TransformedEnv(CountingEnv([3, 5]), InitTracker())
        policy = TensorDictSequential(scores, choose)
        return Collector(env, policy, frames_per_batch=8, track_policy_version=True)

    old, new = collector(), collector()
    old.next()
    old.increment_version()
    state, expected = old.state_dict(), old.next()
    new.load_state_dict(state)
    assert same(new.next(), expected) and expected["next", "policy_version"].min() > 0


def test_an_empty_mask_in_torchrls_wrapper_changes_nothing():
    parts = torchrl.envs.Compose(StepCounter(5), NormalizeReward())
    env = torchrl.envs.TransformedEnv(CountingEnv([4, 9], 2), parts)
    data = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
    first = env.reset(data.clone().set("_reset", torch.zeros(2, 1, dtype=torch.bool)))
    assert first["step_count"].tolist() == [[1], [1]] and ("agents", "reward") not in first


@pytest.mark.parametrize("kind", [Collector, torchrl.collectors.Collector])
@pytest.mark.parametrize("wrap", [lambda env: env, torchrl.envs.TransformedEnv])
def test_compact_batches_keep_the_agents_endings(kind, wrap):
    require_option("compact_obs")
    envs = [CountingEnv([6], 2, lifetimes=[2, 6], respawn=True) for _ in range(2)]
    batch, whole = (
        kind(wrap(env), None, frames_per_batch=6, compact_obs=env is envs[0]).next() for env in envs
    )
    assert ("next", "agents", "observation") not in batch.keys(True)
    returns, right = (split_lives(x)["next", "reward"].sum((1, 2)).tolist() for x in (batch, whole))
    assert returns == right and returns[:2] == [2, 2]
    assert EpisodeStats(envs[0])(batch) == EpisodeStats(envs[1])(whole)
    with pytest.warns(UserWarning, match="where lives end"):
        split_lives(batch.exclude(("next", "agents", "done")))


@pytest.mark.parametrize("declared", [False, True])
def test_random_frames_do_not_hide_a_missing_action(declared):
    def collector(*groups):
        keys = [[(group, name) for group in groups] for name in ("observation", "action")]
        module = TensorDictModule(lambda *xs: tuple(x[..., :5].argmax(-1) for x in xs), *keys)
        policy = module if declared else lambda data: module(data)
        return Collector(
            make("mpe/simple_tag", 2), policy, frames_per_batch=4, init_random_frames=4
        )

    with pytest.warns(UserWarning, match=r"doesn't write \('adversary', 'action'\)"):
        collector("agent")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        collector("agent", "adversary")


def test_a_dict_of_policies_is_refused():
    with pytest.raises(InputError, match="TensorDictSequential"):
        Collector(CountingEnv([2]), {"agents": lambda data: data}, frames_per_batch=2)
