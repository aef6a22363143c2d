"""Our collector's batches are TorchRL's, key for key."""

import gc
import inspect
import io
import multiprocessing
import pickle
import warnings
import weakref
from functools import partial

import pytest
import torch
import torchrl.collectors
import torchrl.envs
from support import TwoAgentEnv, Walk, flat
from support.collected import (
    CAPTURED,
    assert_same_batch,
    greedy,
    lives,
    require_option,
    sampling,
    spread,
    walk,
)
from support.unlike_env import Unlike
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

from marl_envs import AgentsAsBatch, Collector, InputError, ParallelEnv, SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import StepCounter

QUIET = "auto_register_policy_transforms"
KNOWN = inspect.signature(torchrl.collectors.Collector.__init__).parameters
ACTION = ("agents", "action")


def with_policy(env, group="walkers"):
    env.set_seed(1)
    return env, greedy(env, group)


class Doubling(Walk):
    def step_and_maybe_reset(self, data):
        transition, following = super().step_and_maybe_reset(data)
        transition["next", "walkers", "reward"] *= 2
        return transition, following


def ones(env):
    return env, lambda data: data.update(env.full_action_spec.zero().apply(lambda x: x + 1))


CASES = CAPTURED | {
    "workers": lambda: with_policy(ParallelEnv(2, lambda: Walk(2, max_steps=4))),
    "plain envs": lambda: ones(SerialEnv(3, TwoAgentEnv, [{"length": n} for n in (2, 3, 5)])),
    "TorchRL's transforms": lambda: with_policy(
        TransformedEnv(Walk(3), [torchrl.envs.StepCounter(3), torchrl.envs.RewardSum()])
    ),
    "agents as rows": lambda: ones(AgentsAsBatch(CountingEnv([3, 4], 2, lifetimes=[2, 9]))),
    "an overridden step": lambda: with_policy(Doubling(3, max_steps=4)),
    "unlike agents": lambda: (Unlike([2, 3, 5]), None),
    "TorchRL's env": lambda: ones(TwoAgentEnv()),
}


def batches(kind, case, steps=7, **options):
    env, policy = case()
    frames = steps * env.batch_size.numel()
    if kind is not Collector:
        options.update({QUIET: False} if QUIET in KNOWN else {})
        options.update({"trust_policy": True} if inspect.isfunction(policy) else {})
    collector = kind(env, policy, frames_per_batch=frames, total_frames=3 * frames, **options)
    torch.manual_seed(5)
    result = [batch if batch is None else batch.clone() for batch in collector]
    collector.shutdown()
    assert len(result) >= 3 or not options.get("extend_buffer", True)
    return result


def assert_as_torchrls(case, **options):
    pairs = (batches(kind, case, **options) for kind in (Collector, torchrl.collectors.Collector))
    for ours, theirs in zip(*pairs, strict=True):
        assert_same_batch(ours, theirs)


@pytest.mark.parametrize("name", CASES)
def test_batches_are_torchrls(name):
    if name == "unlike agents":
        kinds = Collector, torchrl.collectors.Collector
        ours, theirs = (batches(kind, CASES[name]) for kind in kinds)
        assert all((x == y).all() for x, y in zip(ours, theirs, strict=True))
    else:
        assert_as_torchrls(CASES[name])


@pytest.mark.parametrize("steps", [1, 5])
def test_a_kernel_writes_to_the_right_rows_and_times(steps):
    assert_as_torchrls(spread, steps=steps)


OPTIONS = [
    {"reset_at_each_iter": True},
    {"set_truncated": True},
    {"split_trajs": True},
    {"track_traj_ids": False},
    {"compact_obs": True},
    {"use_buffers": False},
    {"return_same_td": True},
    {"device": "cpu"},
    {"storing_device": "cpu"},
    {"init_random_frames": 28},
    {"trajs_per_batch": 3},
    {"postproc": lambda batch: batch.set("twice", 2 * batch["next", "agents", "reward"])},
]


@pytest.mark.filterwarnings("ignore:.*(set_truncated|split_trajs|traj_format)")
@pytest.mark.parametrize("options", OPTIONS, ids=lambda x: next(iter(x)))
def test_options_mean_what_they_mean_to_torchrl(options):
    require_option(*options)
    assert_as_torchrls(lives, **options)


def test_a_limit_of_the_collectors_own():
    assert_as_torchrls(walk, max_frames_per_traj=3)


def test_a_sampling_policy_and_one_that_returns_a_new_tensordict():
    def case(wrap):
        env = Walk(3, seed=1, max_steps=4)
        return env, wrap(sampling(env, "walkers"))

    assert_as_torchrls(lambda: case(lambda policy: policy))
    assert_as_torchrls(lambda: case(lambda policy: lambda data: policy(data.clone())))


@pytest.mark.parametrize("extend", [True, False])
def test_a_replay_buffer_gets_the_same(extend):
    buffers = []
    for kind in Collector, torchrl.collectors.Collector:
        buffers.append(ReplayBuffer(storage=LazyTensorStorage(100)))
        batches(kind, lives, replay_buffer=buffers[-1], extend_buffer=extend)
    assert len(buffers[0]) == (12 if extend else 21) and (buffers[0][:] == buffers[1][:]).all()


def test_new_weights_are_used():
    env, policy = walk()
    collector = Collector(env, policy, frames_per_batch=12)
    collector.next()
    weights = TensorDict.from_module(policy).data.clone().zero_()
    weights["module", "linear", "bias"][2] = 1
    collector.update_policy_weights_(weights)
    assert (collector.next()["walkers", "action"] == 2).all()


@pytest.mark.parametrize("form", [lambda module: module, torch.nn.Module.state_dict])
def test_new_weights_may_come_as_a_module_or_its_state(form):
    (env, policy), (_, other) = walk(), walk()
    collector = Collector(env, policy, frames_per_batch=12)
    for action in 2, 1:
        weights = TensorDict.from_module(other).data.zero_()
        weights["module", "linear", "bias"][action] = 1
        collector.update_policy_weights_(form(other))
        assert (collector.next()["walkers", "action"] == action).all()
    weights.zero_()
    other.extra = torch.nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        collector.update_policy_weights_(form(other))
    assert (collector.next()["walkers", "action"] == 1).all()


@pytest.mark.parametrize("form", [lambda x: x, partial(TensorDict.from_module, as_module=True)])
def test_new_weights_include_buffers_that_a_state_leaves_out(form):
    (env, policy), (_, other) = walk(), walk()
    for module, value in (policy, 0), (other, 7):
        module.register_buffer("noise", torch.tensor(value), persistent=False)
    Collector(env, policy, frames_per_batch=12).update_policy_weights_(form(other))
    assert policy.noise == 7


@pytest.mark.parametrize("rows", [3, 64], ids=["expanded", "for another batch size"])
def test_new_weights_pass_over_buffers_that_take_no_copy(rows):
    (env, policy), (_, other) = walk(), walk()
    for module, size in (policy, 3), (other, rows):
        module.register_buffer("places", torch.arange(4).expand(size, 4), persistent=False)
    TensorDict.from_module(other)["module", "linear", "bias"].data.fill_(9)
    Collector(env, policy, frames_per_batch=12).update_policy_weights_(other)
    assert (policy.module.linear.bias == 9).all() and policy.places.shape == (3, 4)


def test_new_weights_may_have_a_sparse_buffer():
    (env, policy), (_, other) = walk(), walk()
    for module, value in (policy, 1), (other, 7):
        module.register_buffer("edges", (torch.eye(2) * value).to_sparse(), persistent=False)
    Collector(env, policy, frames_per_batch=12).update_policy_weights_(other)
    assert policy.edges.sum() == 14


def counting_up(rows):
    buffer = torch.zeros(rows, 1, dtype=torch.int64)
    return lambda data: data.set(ACTION, buffer.add_(1).remainder_(5))


@pytest.mark.parametrize("options", [{}, {"return_same_td": True}])
def test_a_policy_that_reuses_its_buffer_is_recorded_by_value(options):
    env = CountingEnv([9, 9], num_actions=5)
    batch = Collector(env, counting_up(2), frames_per_batch=8, **options).next()
    assert flat(batch[0], *ACTION) == [2, 3, 4, 0]  # TorchRL has tried the policy once.


@pytest.mark.parametrize("until", ["any", "all", "never"])
def test_rollouts_record_by_value_too(until):
    breaks = {"break_when_any_done": until == "any", "break_when_all_done": until == "all"}
    data = CountingEnv([4, 4], num_actions=5).rollout(4, counting_up(2), **breaks)
    assert flat(data[1], *ACTION) == [1, 2, 3, 4]


def test_batches_share_no_memory_and_are_not_kept():
    env, policy = spread()
    batches = iter(Collector(env, policy, frames_per_batch=20))
    first = next(batches)
    copy = first.clone()
    next(batches).zero_()
    assert_same_batch(first, copy)
    assert all(value.is_contiguous() for value in first.values(True, True))
    last = weakref.ref(next(batches)["next", "agent", "observation"])
    gc.collect()
    assert last() is None


@pytest.mark.parametrize("name", ["lives and transforms", "recurrent", "kernel", "sampling"])
def test_a_run_resumes_bit_for_bit(name):
    def collector():
        env, policy = walk() if name == "sampling" else CASES[name]()
        policy = sampling(env, "walkers") if name == "sampling" else policy
        frames = 4 * env.batch_size.numel()
        return Collector(env, policy, frames_per_batch=frames, total_frames=4 * frames)

    first, file = collector(), io.BytesIO()
    first.next(), first.next()
    torch.save(first.state_dict(), file)
    expected = [first.next(), first.next()]
    second = collector()
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed = list(second)
    assert len(resumed) == 2 and all((x == y).all() for x, y in zip(resumed, expected, strict=True))
    assert second.state_dict()["frames"] == second.total_frames


def test_a_run_resumes_on_another_batch_shape_and_after_its_end():
    flat_env, shaped = Walk(4, seed=1, max_steps=5), SerialEnv(2, lambda: Walk(2, max_steps=5))
    policy, frames = greedy(shaped, "walkers"), {"frames_per_batch": 12, "total_frames": 24}
    first, second = (Collector(env, policy, **frames) for env in (shaped, flat_env))
    first.next()
    checkpoint, expected = first.state_dict(), first.next().reshape(4, 3)
    assert first.next() is None
    for collector in second, first:
        collector.load_state_dict(checkpoint)
        assert (collector.next().reshape(4, 3) == expected).all()


def test_a_dropped_batchs_memory_is_reused_and_a_kept_views_is_not():
    env = CountingEnv([3, 4] * 512, 4)
    collector, key = Collector(env, frames_per_batch=1024 * 10), ("next", "agents", "observation")
    kept = collector.rollout()[key][5].numpy()
    copy, addresses = kept.copy(), set()
    for _ in range(6):
        batch = collector.rollout()
        addresses |= {x.data_ptr() for x in batch.values(True, True) if x.nbytes >= 2**17}
    assert (kept == copy).all() and len(addresses) <= 2 * 4


def test_a_function_as_the_policy_resumes_too():
    first, second = (Collector(*ones(Walk(2)), frames_per_batch=6) for _ in range(2))
    first.next()
    second.load_state_dict(first.state_dict())
    assert_same_batch(second.next(), first.next())


def test_it_works_in_inference_mode():
    collector = Collector(*lives(), frames_per_batch=28)
    with torch.inference_mode():
        first = collector.next()
    expected = batches(torchrl.collectors.Collector, lives)
    assert_same_batch(first, expected[0])
    assert_same_batch(collector.next(), expected[1])


def test_only_a_policy_with_memory_is_warned_of_missing_transforms():
    require_option(QUIET)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        Collector(*walk(), frames_per_batch=6)
    with pytest.warns(FutureWarning, match="InitTracker"), pytest.raises(InputError):
        Collector(Walk(3), CASES["recurrent"]()[1], frames_per_batch=6)


def test_a_batch_of_no_frames_is_refused():
    with pytest.raises(InputError, match="frames_per_batch must be above 0"):
        Collector(*walk(), frames_per_batch=0)


def test_capture_is_refused_on_the_cpu_only_if_it_is_demanded():
    with pytest.raises(InputError, match=r"not on CUDA\. Pass capture=False"):
        Collector(*walk(), frames_per_batch=6, capture=True)
    with pytest.raises(InputError, match="capture must be"):
        Collector(*walk(), frames_per_batch=6, capture="yes")


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_env_outlives_its_collector_and_can_be_pickled(wrapped):
    env = CountingEnv([2, 3])
    env = TransformedEnv(env, StepCounter()) if wrapped else env
    for _ in Collector(env, frames_per_batch=4, total_frames=8):
        twin = pickle.loads(pickle.dumps(env))
    gc.collect()
    for own in env, twin:
        assert flat(own.rand_step(own.current_input()), "next", "agents", "observation") == [1, 2]


def test_a_dropped_collector_ends_the_workers_of_an_env_that_it_made():
    before = set(multiprocessing.active_children())
    make = partial(ParallelEnv, 2, partial(CountingEnv, [2, 3]), mp_start_method="fork")
    collector = Collector(make, frames_per_batch=4)
    workers = set(multiprocessing.active_children()) - before
    del collector
    gc.collect()
    assert len(workers) == 2 and workers.isdisjoint(multiprocessing.active_children())


@pytest.mark.parametrize("result", [None, torch.zeros(1)], ids=["nothing", "a tensor"])
def test_a_policy_that_returns_no_tensordict_is_told_so(result):
    with pytest.raises(InputError, match="must return a TensorDict"):
        Collector(walk()[0], lambda data: result, frames_per_batch=12)
