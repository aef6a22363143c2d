"""`RayEnv` on a real cluster on this machine, against `ParallelEnv`."""

import ipaddress
import os
import subprocess
import sys
import time
from functools import partial
from unittest import mock

import psutil
import pytest
import ray
import torch
from support import Walk, go_right, run, same
from support.async_envs import Worded, steering
from support.examples import ROOT, run_examples
from support.faulty_envs import SEEN, Armed
from torchrl.collectors import Collector
from torchrl.collectors.distributed import RayCollector

import marl_envs
from benchmarks.local_ray import add_node, local_ray
from marl_envs import (
    DistinctIds,
    InputError,
    ParallelEnv,
    RayEnv,
    TransformedEnv,
    WorkerError,
    transforms,
)
from marl_envs.batching.ray import chunks
from marl_envs.testing import CountingEnv

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight synchronization|not an nn.Module)")
ONWARDS = {"break_when_any_done": False}


class Placed(Armed, Walk):
    def node(self):
        return ray.get_runtime_context().get_node_id()


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def all_free():
    return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def cluster():
    with local_ray(cpus=2) as started:
        yield started


@pytest.fixture(scope="module")
def batches(cluster):
    """The same two workers under Ray and as processes. They reserve no CPU of the cluster."""
    factory = partial(Placed, 3, max_steps=6, options={"goal": 0.0})
    with RayEnv(2, factory, num_cpus=0) as remote, ParallelEnv(2, factory) as local:
        yield remote, local


@pytest.fixture
def pair(batches):
    def wrapped(batch):
        batch.set_seed(5)
        parts = [transforms.StepCounter(4), transforms.RewardSum(), transforms.FrameStack(2)]
        return TransformedEnv(batch, parts)

    return [wrapped(batch) for batch in batches]


def play(env):
    """Steps, frozen rows and partial resets, chosen by a generator of their own."""
    rng, policy = torch.Generator().manual_seed(0), steering(env)
    seen = [env.reset(options={"goal": torch.arange(6.0).view(2, 3)})]
    for step in range(40):
        data, mask = policy(seen[-1].clone()), torch.rand(2, 3, generator=rng) < 0.4
        if step % 7 == 6:
            seen.append(env.reset({"_reset": mask}))
        else:
            seen += env.step_and_maybe_reset(data.set("_step", mask) if step % 5 == 4 else data)
            seen[-1].pop("_step", None)
    return seen


def test_trajectories_are_bit_identical_to_local_ones(pair):
    remote, local = map(play, pair)
    assert all(same(one, other) for one, other in zip(remote, local, strict=True))
    assert sum(x["next", "done"] for x in remote if "next" in x).min() >= 3
    assert pair[0].options[1]["goal"].tolist() == [3, 4, 5]


def test_snapshots_go_both_ways(pair):
    for source, target in pair, pair[::-1]:
        run(source, 5)
        target.load_state_dict(source.state_dict())
        one, other = (
            env.rollout(9, go_right, auto_reset=False, tensordict=env.current_input(), **ONWARDS)
            for env in (source, target)
        )
        assert same(one, other)


def test_send_and_recv(pair):
    remote, local = pair
    expected, taken = local.rollout(12, go_right, **ONWARDS), [0, 0]
    remote.send(go_right(remote.reset()))
    while remote.pending_workers:
        transition, data, rows = remote.recv(1)
        worker = int(rows[0, 0]) // 3
        assert same(transition[0], expected[worker, :, taken[worker]])
        taken[worker] += 1
        if taken[worker] < 12:
            remote.send(go_right(data), rows)


def test_a_step_is_one_message_a_shard(batches):
    env, method = batches[0], ray.actor.ActorMethod
    data = env.reset()
    with mock.patch.object(method, "_remote", autospec=True, side_effect=method._remote) as calls:
        assert sum(x["next", "done"].sum() for x, _ in run(env, 10, data)) >= 6
    assert calls.call_count == 20


def test_the_cluster_keeps_to_this_machine(cluster, batches):
    started = [psutil.Process(x.pid) for _, x in cluster.head_node.live_processes()]
    family = [member for x in started for member in (x, *x.children(recursive=True))]
    assert set(batches[0].pid()) <= {x.pid for x in family}
    sockets = [own for x in family if not gone(x.pid) for own in x.net_connections()]
    ends = {ipaddress.ip_address(end.ip) for x in sockets for end in (x.laddr, x.raddr) if end}
    assert ends and all((getattr(end, "ipv4_mapped", None) or end).is_loopback for end in ends)


@pytest.mark.parametrize("size", [10, 97_990, 300_000, 2_000_000])
@pytest.mark.parametrize("count", [None, 1, 5])
def test_a_message_of_any_size_comes_together_again(size, count):
    content = [b"S", [torch.randint(256, (size,), dtype=torch.uint8).numpy(), None, True]]
    cut = chunks.cut(content, count or chunks.count_for(chunks.size_of(content)))
    message, (data, *rest) = chunks.joined(cut)
    assert (message, rest) == (b"S", [None, True]) and (data == content[1][0]).all()
    assert len(cut) == count if count else size > 10**6 or max(map(len, cut)) < 100 * 1024


def test_make_with_large_tensors_and_no_actor_left(cluster):
    def make(**options):
        return marl_envs.make("vmas/navigation", 512, 1, seed=1, max_steps=3, **options)

    actions = torch.rand(1, 512, 4, 2) * 2 - 1
    with make(backend="ray") as remote, make() as local:
        assert type(remote) is RayEnv and not all_free()
        one, other = (
            env.rollout(7, lambda x: x.set(("agents", "action"), actions), **ONWARDS)
            for env in (remote, local)
        )
    assert same(one, other)
    wait_until(all_free)


@pytest.mark.slow
def test_text_errors_and_a_hang(cluster, closing):
    class Fragile(Worded):
        def _step(self, tensordict):
            if tensordict["action"] == 1:
                raise KeyError("no such move")
            time.sleep(600 if self.counter == 2 else 0)
            return super()._step(tensordict)

        def pid(self):
            return os.getpid()

    env = closing(RayEnv(1, Fragile, {"length": 9}, timeout=3))
    (pid,), data = env.pid(), env.reset()
    with pytest.raises(WorkerError, match=r"(?s)Worker 0 raised KeyError.*In the worker.*_step"):
        env.step(data.set("action", torch.tensor([1])))
    rollout = env.rollout(2, lambda x: x.set("action", torch.tensor([0])))
    assert rollout[0].get(("next", "word")).tolist() == ["9:1", "9:2"]
    with pytest.raises(WorkerError, match="did not answer within timeout=3 s"):
        env.step(data.set("action", torch.tensor([0])))
    wait_until(lambda: gone(pid))


@pytest.mark.slow
def test_a_node_is_removed_in_the_middle_of_a_run(cluster, closing):
    doomed = add_node(cluster, 0, {"place": 1})
    spare = add_node(cluster, 0, {"place": 1})
    options = {"num_cpus": 0, "resources": {"place": 1}, "on_failure": "restart"}
    batch = closing(RayEnv(2, partial(Placed, 3), **options))
    env = TransformedEnv(batch, transforms.StepCounter())
    twin = TransformedEnv(marl_envs.SerialEnv(2, partial(Walk, 3)), transforms.StepCounter())
    lost = batch.node().index(doomed.node_id)
    for own in env, twin:
        own.set_seed(2)
    expected = twin.rollout(12, go_right, **ONWARDS)

    data, steps = env.reset(), []
    for step in range(12):
        if step == 4:
            pid = batch.pid()[lost]
            third = add_node(cluster, 0, {"place": 1})
            cluster.remove_node(doomed, allow_graceful=False)
            wait_until(partial(gone, pid))
        transition, data = env.step_and_maybe_reset(go_right(data))
        steps.append(transition)
    got = torch.stack(steps, -1)
    faulted = got["next", "faulted"].squeeze(-1)
    assert faulted[lost, :, 4].all() and faulted.sum() == 3
    assert got["next", "truncated"][lost, :, 4].all() and not got["step_count"][lost, :, 5].any()
    got = got.exclude("faulted", ("next", "faulted"))
    assert same(got[1 - lost], expected[1 - lost]) and same(got[lost, :, :4], expected[lost, :, :4])
    assert batch.restarts[lost] == sum(batch.restarts) == 1 and third.node_id in batch.node()

    pids = batch.pid()
    cluster.remove_node(spare)
    wait_until(lambda: any(map(gone, pids)))
    # Ray counts a node that was killed until its health checks have failed.
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)
    with pytest.raises(WorkerError, match=r"can't be restarted.*room for 1 of 2 workers"):
        run(env, 1, data)
    cluster.remove_node(third)


def test_asking_for_too_much_is_refused(cluster):
    for n, options, message in [
        (3, {}, r"room for 2 of 3 workers that need 1 CPU each.* have 2 CPU"),
        (1, {"num_gpus": 0.5}, "0.5 GPU each"),
        (1, {"resources": {"licence": 1}}, "0 licence"),
        (1, {"num_cpus": -1}, "CPU must be a number"),
        (1, {"num_cpu": 1}, "Did you mean 'num_cpus'"),
        (1, {"create_env_kwargs": {"lengths": torch.ones(2).share_memory_()}}, "shared tensor"),
    ]:
        with pytest.raises(InputError, match=message):
            RayEnv(n, CountingEnv, **options)
    with pytest.raises(InputError, match="needs workers"):
        marl_envs.make("vmas/simple", 2, backend="ray")

    group = ray.util.placement_group([{"CPU": 2}])
    wait_until(lambda: not ray.available_resources().get("CPU"))
    with pytest.raises(InputError, match="other work leaves only 0 CPU"):
        RayEnv(1, CountingEnv)
    ray.util.remove_placement_group(group)
    wait_until(all_free)


def test_with_no_cluster_none_is_started():
    with (
        mock.patch("ray.is_initialized", return_value=False),
        mock.patch("ray.init", side_effect=ConnectionError) as init,
        pytest.raises(InputError, match="no Ray cluster to join"),
    ):
        RayEnv(1, CountingEnv)
    init.assert_called_once_with(address="auto")


JOINS = """
import os, ray, marl_envs
from marl_envs.testing import CountingEnv
class Mine(CountingEnv):
    def pid(self):
        return os.getpid()
env = marl_envs.RayEnv(1, Mine)
data = env.reset()
print("pid", *env.pid())
ray.shutdown()
try:
    env.rand_step(data)
except marl_envs.WorkerError as error:
    print(error, ray.is_initialized())
"""


@pytest.mark.slow
def test_a_program_joins_the_cluster_and_leaves_nothing(cluster):
    settings = {**os.environ, "RAY_ADDRESS": cluster.address}
    output = subprocess.check_output([sys.executable, "-c", JOINS], env=settings, text=True)
    first, second = output.splitlines()[-2:]
    assert second == "Worker 0 went with Ray, which has been shut down [row 0] False"
    wait_until(lambda: gone(int(first.split()[1])) and all_free())


@pytest.mark.slow
def test_torchrls_ray_collector_gets_one_id_for_each_episode_and_life(cluster):
    def make_env(lengths):
        env = CountingEnv(lengths, 2, lifetimes=[2, 9], respawn=True)
        return TransformedEnv(env, transforms.LifeId())

    lengths = [[3, 5], [4, 7]]
    collector = RayCollector(
        [partial(make_env, own) for own in lengths],
        frames_per_batch=4 * 11,
        total_frames=4 * 22,
        sync=True,
        collector_kwargs=[{"postproc": DistinctIds(index, 2)} for index in range(2)],
        remote_configs={"num_cpus": 1},
        weight_sync_schemes={},  # The default one listens on every interface.
    )
    data = torch.cat(list(iter(collector)), -1)
    ids, lives = data["collector", "traj_ids"], data["agents", "life_id"]
    episodes = torch.arange(22) // torch.tensor(lengths)[..., None] * 4 + torch.arange(4).view(
        2, 2, 1
    )
    pairs = set(zip(ids.flatten().tolist(), episodes.flatten().tolist(), strict=True))
    assert len(pairs) == len(ids.unique()) == len(episodes.unique()) == 8 + 5 + 6 + 4
    assert len(lives.unique()) == (data[SEEN] == 0).sum()
    wait_until(all_free)


@pytest.mark.slow
def test_the_examples_in_the_docs(cluster, tmp_path):
    def quiet(*args, **kwargs):
        """Without the exchange of weights, which listens on every interface."""
        collector = RayCollector(*args, **kwargs, weight_sync_schemes={})
        collector.update_policy_weights_ = lambda: None
        return collector

    with mock.patch("ray.init"), mock.patch("torchrl.collectors.distributed.RayCollector", quiet):
        run_examples(ROOT / "docs" / "scaling.md", tmp_path, with_ray=True)
    wait_until(all_free)


def test_collectors_that_number_alike_are_pointed_out():
    with pytest.warns(UserWarning, match="DistinctIds"):
        Collector(CountingEnv([2, 3]), frames_per_batch=2, worker_idx=1)
    with pytest.raises(InputError, match="from 0 to 1"):
        DistinctIds(2, 2)
