"""A collector whose env, policy and storage are not all on one device, against one on the CPU."""

import pytest
import torch
import torchrl.collectors
import torchrl.envs
from stored.tensors import Unlike
from support import other_device
from support.collected import greedy, recurrent, spread, walk
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage, ReplayBuffer

from gpu.twins import assert_same
from marl_envs import Collector, Seats, TransformedEnv, transforms

CPU = torch.device("cpu")


def seats(device):
    env, learner = recurrent(device)
    env = TransformedEnv(env.base_env, transforms.InitTracker())
    return env, Seats(env, {"learner": learner, "plain": greedy(env, "walkers")})


CASES = {"walk": walk, "recurrent": recurrent, "seats": seats}
# Whether the env, the policy and the storage are on the device. The last may be left out.
PLACES = {
    "policy": (False, True),
    "env": (True, False),
    "policy and storage": (False, True, True),
    "env and policy": (True, True, False),
}
OPTIONS = [
    {"reset_at_each_iter": True},
    {"init_random_frames": 24},
    {"use_buffers": False},
    {"trajs_per_batch": 3},
    {"max_frames_per_traj": 3},
    {"return_same_td": True, "init_random_frames": 24},
]


def collector(case, devices, **options):
    env = CASES[case](devices[0])[0]
    policy = CASES[case](CPU)[1].to(devices[1])  # A device would draw other weights.
    options |= dict(zip(("policy_device", "storing_device"), devices[1:], strict=False))
    return Collector(env, policy, frames_per_batch=24, capture=False, **options)


def devices_of(places, device):
    return [device if there else CPU for there in PLACES[places]]


def assert_same_batches(mine, theirs, device, count=2):
    for _ in range(count):
        assert_same(mine.next(), theirs.next(), device, 1e-2)  # cuDNN multiplies in TF32.


@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("torchrls_loop", [False, True])
def test_a_run_with_resets_and_a_pause(torchrls_loop, case, places, device):
    devices = devices_of(places, device)
    mine, resumed, theirs = (
        collector(case, x, return_same_td=torchrls_loop) for x in (devices, devices, [CPU, CPU])
    )
    home = (*devices, devices[0])[2]
    assert_same_batches(mine, theirs, home)
    for each in mine, theirs:
        each.reset(index=[1])
    assert_same_batches(mine, theirs, home, 1)
    for each in mine, theirs:
        each.env.reset_rows([0])
    resumed.load_state_dict(mine.state_dict())
    assert_same_batches(resumed, theirs, home)


@pytest.mark.filterwarnings("ignore:.*traj_format")
@pytest.mark.parametrize("options", OPTIONS, ids=" and ".join)
@pytest.mark.parametrize("case", ["recurrent", "seats"])
def test_options(case, options, device):
    def run(devices):
        own = collector(case, devices, **options)
        torch.manual_seed(1)
        return torch.cat([own.next().clone().reshape(-1) for _ in range(3)])

    assert_same(run([CPU, device]), run([CPU, CPU]), CPU, 1e-2)


@pytest.mark.parametrize("extend", [True, False])
def test_a_replay_buffer(extend, device):
    def run(devices):
        buffer = ReplayBuffer(storage=LazyTensorStorage(100, device=devices[2]))
        own = collector("recurrent", devices, replay_buffer=buffer, extend_buffer=extend)
        own.next(), own.next()
        return buffer[:]

    assert_same(run([CPU, device, device]), run([CPU] * 3), device, 1e-2)


def test_a_policy_that_the_collector_moves_gets_new_weights(device):
    env, policy = walk()
    own = Collector(env, policy, frames_per_batch=24, policy_device=device)
    assert not (own.next()["walkers", "action"] == 2).all()
    policy.module.linear.weight.data.zero_()
    policy.module.linear.bias.data = torch.tensor([0.0, 0.0, 1.0])
    own.update_policy_weights_()
    assert (own.next()["walkers", "action"] == 2).all()


@pytest.mark.parametrize("torchrls_loop", [False, True])
def test_a_policy_that_moves_its_own_data(torchrls_loop, device):
    def run(place):
        env, policy = walk()
        policy.to(place)
        act = TensorDictModule(
            lambda x: policy.module(x.to(place)), policy.in_keys, policy.out_keys
        )
        return Collector(env, act, frames_per_batch=72, return_same_td=torchrls_loop).next()

    assert_same(run(device).cpu(), run(CPU), CPU)


@pytest.mark.parametrize("torchrls_loop", [False, True])
def test_what_a_policy_writes_over_an_observation_is_stored(torchrls_loop, device):
    (env, policy), seen = walk(), ("walkers", "observation")
    clamp = TensorDictModule(lambda x: x.clamp(max=0.5), [seen], [seen])
    both = TensorDictSequential(clamp, policy).to(device)
    settings = {"policy_device": device, "return_same_td": torchrls_loop}
    batch = Collector(env, both, frames_per_batch=72, **settings).next()
    assert batch[seen].max() == 0.5 < batch["next", *seen].max()


def test_unlike_agents(device):
    def run(place):
        env = Unlike(4, seed=1, max_steps=6)
        idle = env.full_action_spec.zero().to(place)
        settings = {"frames_per_batch": 32, "policy_device": place, "trust_policy": True}
        return Collector(env, lambda data: data.update(idle), **settings).next()

    assert_same(run(device), run(CPU), CPU)


def test_a_rollout_that_casts(device):
    def run(place):
        env, policy = recurrent(CPU)
        return env.rollout(
            14, policy.to(place), auto_cast_to_device=True, break_when_any_done=False
        )

    assert_same(run(device), run(CPU), CPU, 1e-2)


@pytest.mark.parametrize("wrap", [lambda env: env, torchrl.envs.TransformedEnv])
@pytest.mark.parametrize("build", [walk, spread])
def test_torchrls_collector_with_no_env_device(build, wrap, device):
    """It doesn't wait for the actions to reach the host."""

    def run(place):
        env, policy = build()
        own = torchrl.collectors.Collector(
            wrap(env), policy.to(place), frames_per_batch=90, policy_device=place
        )
        with other_device.as_cuda(place):
            return own.next().cpu()

    assert_same(run(device), run(CPU), CPU)
