"""Asynchronous steps, against the rows' models and against synchronous runs."""

import math
import multiprocessing
import pickle
import random
import signal
import threading
from functools import partial

import psutil
import pytest
import torch
import torchrl.envs
from support import BATCHES, TwoAgentEnv, Walk, counting, flat, run, same
from support.async_envs import Worded, steering
from support.faulty_envs import SEEN, Count
from support.lives_env import KINDS, Lives, LivesRow
from support.marks import half_slow
from support.stacks import Opaque, assert_rows, build, masks_for, random_stack
from torchrl.data import LazyTensorStorage, ReplayBuffer

import marl_envs
from marl_envs import (
    AgentsAsBatch,
    CallOrderError,
    ContractError,
    FlatBatch,
    InputError,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    WorkerError,
    transforms,
)
from marl_envs.testing import CountingEnv


def stack_with_workers(rng):
    """A random stack with a batch in it, and nothing outside that batch that blocks `send`."""
    while True:
        layers, limit = random_stack(rng, "memory", rng.choice(["serial", "parallel"]))
        outer = max(at for at, (kind, _) in enumerate(layers) if kind in ("serial", "parallel"))
        if all(kind != "opaque" for kind, _ in layers[outer:]):
            layers[outer] = layers[outer][0], rng.randint(2, 4)
            return layers, limit


@pytest.mark.parametrize("seed", half_slow(40))
def test_every_row_equals_its_model(seed, closing):
    rng = random.Random(seed)
    paths = rng.sample([("red",), ("army", "left", "scouts"), ("army", "guns")], rng.randint(1, 2))
    groups = {path: (rng.randint(1, 4), rng.choice(KINDS)) for path in paths}
    layers, limit = stack_with_workers(rng)
    leaf_size = rng.choice([(), (3,), (2, 3)])
    env = closing(build(lambda row: Lives(groups, leaf_size, row), math.prod(leaf_size), layers))
    models = [LivesRow(groups, row, limit) for row in range(env.batch_size.numel())]
    count, context = env.batch_size[0], (groups, leaf_size, layers)
    each = len(models) // count

    idle = dict(enumerate(env.reset().unbind(0)))
    for model in models:
        model.reset({((), 0)})
    while min(model.episodes for model in models) < 4:
        if idle and rng.random() < 0.1:
            chosen = [
                {((), 0)} if row // each in idle and rng.random() < 0.3 else set()
                for row in range(len(models))
            ]
            data = env.reset(masks_for(env, chosen, [()]))
            for model, own in zip(models, chosen, strict=True):
                model.reset(own)
            assert_rows(data, [model.shown() for model in models], context)
            idle = {worker: data[worker] for worker in idle}
        if idle:
            workers = rng.sample(sorted(idle), rng.randint(1, len(idle)))
            observed = list(env.full_observation_spec.keys(True, True)) + env.done_keys
            data = torch.stack([idle.pop(worker).select(*observed) for worker in workers])
            if rng.random() < 0.2:
                data["_step"] = torch.rand(data.shape) < 0.6
            env.send(env.rand_action(data), workers=workers)
        if rng.random() < 0.3:
            continue
        wanted = rng.choice([None, rng.randint(1, len(env.pending_workers))])
        transition, data, rows = env.recv(wanted)
        assert transition.shape == data.shape == rows.shape and wanted in (None, len(rows))
        own = [models[row] for row in rows.flatten()]
        actions = torch.cat([transition[(*x, "action")].reshape(len(own), -1) for x in paths], 1)
        active = transition.get("_step", torch.ones(len(own))).flatten().tolist()
        assert_rows(transition, [model.shown() for model in own], context)
        after = []
        for model, action, stepped in zip(own, actions.tolist(), active, strict=True):
            after.append(model.shown(model.step(action) if stepped else [0] * len(action)))
            if stepped:
                model.reset(model.to_reset())
        assert_rows(transition["next"], after, context)
        assert_rows(data, [model.shown() for model in own], context)
        idle.update(zip((rows.flatten()[::each] // each).tolist(), data.unbind(0), strict=True))


def assert_same_as_synchronous(make, policy_for=steering, steps=25):
    with make() as env:
        env.set_seed(3)
        policy, data, expected = policy_for(env), env.reset(), []
        for _ in range(steps):
            transition, data = env.step_and_maybe_reset(policy(data))
            expected.append((transition.clone(), data.clone()))
    assert torch.stack([x["next", "done"] for x, _ in expected]).sum(0).min() >= 3
    with make() as env:
        env.set_seed(3)
        env.send(policy(env.reset()))
        rng, taken = random.Random(0), torch.zeros(len(data), dtype=torch.int64)
        while taken.min() < steps:
            transition, data, rows = env.recv(rng.randint(1, 2))
            places = (rows.reshape(len(rows), -1)[:, 0] // env.batch_size[1:].numel()).tolist()
            for at, place in enumerate(places):
                if taken[place] < steps:
                    wanted = expected[taken[place]]
                    assert same(transition[at], wanted[0][place])
                    assert same(data[at], wanted[1][place])
            taken[places] += 1
            env.send(policy(data), rows)


class Tally(torchrl.envs.Transform):
    """Keeps per-row state outside buffers, and changes it on the way in and on the way out."""

    forwardable = True

    def __init__(self):
        super().__init__()
        self.calls = self.steps = torch.zeros(3, 2, 1, dtype=torch.int64)

    def _inv_call(self, data):
        self.calls = self.calls + 1
        return data.set(("walkers", "action"), (data["walkers", "action"] + self.calls) % 3)

    def _step(self, data, after):
        self.steps = self.steps + 1
        after["walkers", "reward"] += (self.steps + data["walkers", "action"])[..., None]
        return after


WRAPPERS = {
    "bare": lambda env: env,
    "flat": FlatBatch,
    "agents as batch": lambda env: TransformedEnv(AgentsAsBatch(env), transforms.RewardSum()),
    "padded": PaddedAgents,
    "limit": lambda env: TransformedEnv(
        FlatBatch(env), [transforms.StepCounter(3), transforms.LifeId(), transforms.FrameStack(2)]
    ),
    "torchrl": lambda env: TransformedEnv(
        env,
        [
            torchrl.envs.StepCounter(4),
            torchrl.envs.RewardSum(in_keys=[("walkers", "reward")]),
            torchrl.envs.CatFrames(2, dim=-1, in_keys=[("walkers", "observation")]),
        ],
    ),
    "a user's": lambda env: TransformedEnv(env, Tally()),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_trajectory_equals_its_synchronous_one(wrapper):
    assert_same_as_synchronous(
        lambda: WRAPPERS[wrapper](ParallelEnv(3, partial(Walk, 2, max_steps=7)))
    )


def test_a_recurrent_policy_keeps_each_rows_memory():
    gru = torchrl.modules.GRUModule(2, 4, in_key="observation", out_key="features")
    memory = marl_envs.InGroup("walkers", gru)

    @torch.no_grad()
    def policy(data):
        # Row by row, since the size of a batch can change the last bits of a product.
        data = torch.stack([memory(own.copy()) for own in data.unbind(0)])
        return data.set(("walkers", "action"), data["walkers", "features"].argmax(-1) % 3)

    def make():
        parts = [transforms.InitTracker(), transforms.RecurrentState(memory)]
        return TransformedEnv(SerialEnv(3, partial(Walk, 2, max_steps=5)), parts)

    assert_same_as_synchronous(make, lambda env: policy)


@pytest.mark.parametrize("batch", BATCHES)
def test_torchrls_envs_and_text(batch, closing):
    env = closing(batch(3, Worded, [{"length": n} for n in (2, 3, 5)]))
    env.send(env.rand_action(env.reset()))
    words = {0: [], 1: [], 2: []}
    while min(map(len, words.values())) < 6:
        transition, data, rows = env.recv(2)
        for at, row in enumerate(rows.tolist()):
            words[row].append((transition[at]["word"], transition[at]["next", "word"]))
        env.send(env.rand_action(data), rows)
    for own, n in zip(words.values(), (2, 3, 5), strict=True):
        assert own[:6] == [(f"{n}:{t % n}", f"{n}:{t % n + 1}") for t in range(6)]


class Gated(CountingEnv):
    def __init__(self, gate):
        super().__init__([3, 4])
        self.gate = gate

    def on_step(self, actions):
        self.gate.wait()
        return super().on_step(actions)


@pytest.fixture
def gated(closing):
    """Three workers, of which the middle one steps only once its gate is open."""
    gates = [multiprocessing.get_context("forkserver").Event() for _ in range(3)]
    gates[0].set()
    gates[2].set()
    return closing(ParallelEnv(3, Gated, [{"gate": gate} for gate in gates])), gates[1]


def test_a_slow_worker_holds_up_nobody(gated):
    env, gate = gated
    env = TransformedEnv(env, transforms.StepCounter(2))  # It resets rows in a trip of its own.
    env.send(env.rand_action(env.reset()))
    for step in range(6):
        transition, data, rows = env.recv(2)
        assert rows.tolist() == [[0, 1], [4, 5]]
        assert flat(transition, "next", *SEEN) == [step % 2 + 1] * 4
        env.send(env.rand_action(data), rows)
    gate.set()
    assert flat(env.recv(3)[0], "next", "step_count") == [1] * 6
    assert env.pending_workers == []


def test_ctrl_c_while_waiting_loses_nothing(gated):
    env, gate = gated
    env.send(env.rand_action(env.reset()))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.main_thread().ident
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGINT)).start()
            env.recv(3)
    finally:
        signal.signal(signal.SIGINT, previous)
    gate.set()
    assert flat(env.recv(3)[0], "next", *SEEN) == [1] * 6


@pytest.mark.parametrize("batch", BATCHES)
def test_the_longest_waiting_worker_comes_first(batch, closing):
    env = closing(counting(batch, [9] * 4))
    env.send(env.rand_action(env.reset()))
    order = []
    for _ in range(12):
        assert len(env.lengths) == 4  # By the time that they answer this, all have stepped.
        _, data, rows = env.recv(1)
        order += rows.tolist()
        env.send(env.rand_action(data), rows)
    assert order == [0, 1, 2, 3] * 3


def test_it_feeds_a_replay_buffer(closing):
    env = closing(ParallelEnv(3, CountingEnv, [{"lengths": [n, n + 1]} for n in (2, 4, 6)]))
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
    env.send(env.rand_action(env.reset()))
    while len(buffer) < 200:
        transition, data, rows = env.recv()
        env.send(env.rand_action(data), rows)
        buffer.extend(transition.set("row", rows).reshape(-1))
    stored = buffer[:]
    for row in range(6):
        seen = stored[stored["row"] == row]["next", "agents", "observation"].flatten().tolist()
        assert seen == [t % (row + 2) + 1 for t in range(len(seen))]


@pytest.mark.parametrize("lengths", [2, [2, 3], [[2], [3]]])
def test_an_env_with_no_workers_is_one_worker(lengths):
    env, twin = (TransformedEnv(CountingEnv(lengths), Opaque()) for _ in range(2))
    data, rows = env.reset(), None
    for expected, following in run(twin, 7):
        env.send(data.update(expected.select(("agents", "action"))), rows)
        with pytest.raises(CallOrderError, match="not received"):
            env.rand_step(data)
        transition, data, rows = env.recv()
        assert same(transition, expected) and same(data, following)
        assert rows.flatten().tolist() == list(range(env.batch_size.numel()))


def test_random_actions_for_some_workers_are_legal(closing):
    env = closing(marl_envs.make("games/connect_four", 6, 3))
    env.send(env.rand_action(env.reset()))
    for _ in range(60):
        _, data, rows = env.recv(2)
        (group,) = env.group_map
        agents = env.rand_action(data)[group]
        legal = agents["action_mask"].gather(-1, agents["action"][..., None])
        assert legal[agents["acting"]].all()
        env.send(data, rows)


def test_misuse_is_named_and_changes_nothing(closing):
    base = closing(ParallelEnv(3, lambda: CountingEnv([9, 9])))
    env = TransformedEnv(base, transforms.StepCounter())
    with pytest.raises(CallOrderError, match="has not been reset"):
        env.send(env.rand_action())
    data = env.rand_action(env.reset())
    snapshot = env.state_dict()
    with pytest.raises(CallOrderError, match=r"none of the env's 3 have a step pending"):
        env.recv()
    env.send(data[1], workers=1)
    wrong = data[:1].clone().set(("agents", "action"), torch.full((1, 2, 1), 7))
    for error, message, call in [
        (CallOrderError, r"Workers \[1\] were sent a step", lambda: env.send(data)),
        (CallOrderError, "1 of the env's 3 have", lambda: env.recv(2)),
        (CallOrderError, r"Can't step: workers \[1\]", lambda: env.step(data.clone())),
        (CallOrderError, "Can't step", lambda: env.step_and_maybe_reset(data.clone())),
        (CallOrderError, "Can't step", lambda: base.step(data.clone())),
        (CallOrderError, "Can't reset those rows", lambda: env.reset_rows([0, 3])),
        (CallOrderError, "Can't save", env.state_dict),
        (CallOrderError, "Can't load", lambda: env.load_state_dict(snapshot)),
        (CallOrderError, "outermost env", base.recv),
        (InputError, "num_workers", lambda: env.recv(0)),
        (InputError, "pass workers=", lambda: env.send(data[::2], [0, 2])),
        (InputError, "whole workers", lambda: env.send(data[:1], [1, 2])),
        (InputError, "distinct", lambda: env.send(data[:2], workers=[0, 0])),
        (InputError, "from 0 to 2", lambda: env.send(data[:1], workers=[3])),
        (InputError, r"batch size \(2, 2\)", lambda: env.send(data, workers=[0, 2])),
        (InputError, "from 0 to 1; got 7", lambda: env.send(wrong, workers=[0])),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.raises(InputError, match="pending steps in 'extra'"):
        env.send(data[0].clone().set("extra", torch.ones(2)), workers=0)
    assert env.pending_workers == [1] and env.recv()[2].tolist() == [[2, 3]]
    data = run(env, 1, env.current_input())[-1][1]
    assert flat(data, *SEEN) == flat(data, "step_count") == [1, 1, 2, 2, 1, 1]


@pytest.mark.parametrize("batch", BATCHES)
def test_a_full_reset_drops_pending_steps(batch, closing):
    env = closing(counting(batch, [3, 4]))
    env.send(env.rand_action(env.reset()))
    assert marl_envs.evaluate(env, episodes=2, seed=0).lengths.tolist() == [3, 4]
    env.send(env.rand_action(env.reset()))
    assert flat(env.rollout(2), "next", *SEEN) == [1, 2, 1, 2] and not env.pending_workers


def test_the_callers_tensors_are_its_own(closing):
    env = closing(TransformedEnv(counting(ParallelEnv, [9, 9]), transforms.PreviousAction()))
    data = env.reset().set(("agents", "action"), torch.ones(2, 1, dtype=torch.int64))
    env.send(data)
    data.zero_()
    transition, following, rows = env.recv(1)
    kept = transition.clone()
    assert flat(following, "agents", "previous_action") == flat(kept, "agents", "action") == [1]
    env.send(following.clone().zero_(), rows)
    env.recv(2)
    assert same(transition, kept)


@pytest.mark.parametrize("workers", [False, True])
def test_an_input_that_is_written_in_place_leaves_the_last_transition_alone(workers):
    env = counting(SerialEnv, [9, 9]) if workers else CountingEnv([9, 9])
    data, kept = env.rand_action(env.reset()).set("note", torch.zeros(2)), []
    for action in 0, 1, 1, 0:
        data["agents", "action"].fill_(action)
        data["note"].fill_(action)
        env.send(data)
        transition, data, _ = env.recv(2 if workers else 1)
        kept.append(transition)
    for key in ("agents", "action"), "note":
        assert [x[key].unique().item() for x in kept] == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("transform", "message"),
    [(Opaque, "past Opaque"), (partial(torchrl.envs.VecNormV2, [SEEN]), "NormalizeObservation")],
)
@pytest.mark.filterwarnings("ignore:.*VecNorm")
def test_transforms_that_would_be_wrong_are_refused(transform, message):
    env = TransformedEnv(counting(SerialEnv, [2, 3]), transform())
    data = env.rand_action(env.reset())
    with pytest.raises(InputError, match=message):
        env.send(data)
    assert env.step(data)["next", "done"].shape == (2, 1)


@pytest.mark.parametrize("name", ["send", "recv", "step_rows", "reset_rows", "save_snapshot"])
def test_torchrls_wrapper_does_not_skip_its_transforms(name):
    env = torchrl.envs.TransformedEnv(counting(SerialEnv, [2, 3]), torchrl.envs.InitTracker())
    with pytest.raises(InputError, match="skip its transforms"):
        getattr(env, name)()


def test_normalisers_count_each_step_once(closing):
    norm = transforms.NormalizeReward()
    env = closing(TransformedEnv(counting(SerialEnv, [2, 3, 5]), norm))
    env.send(env.rand_action(env.reset()))
    for _ in range(10):
        _, data, rows = env.recv(1)
        env.send(env.rand_action(data), rows)
    assert norm.statistics["agents/reward"]["count"] == 10


def faulty(fault, countdown=3, **options):
    batch = ParallelEnv(3, lambda: Count([5, 9]), **options)
    batch.arm(batch.pid()[1], fault, countdown)
    return TransformedEnv(batch, [transforms.StepCounter(), transforms.RewardSum()])


def test_after_an_exception_only_that_worker_needs_a_reset(closing):
    env = closing(faulty("raises", 1))
    data = env.rand_action(env.reset())
    env.send(data)
    with pytest.raises(WorkerError, match="Worker 1 raised ZeroDivisionError"):
        env.recv(3)
    with pytest.raises(CallOrderError, match="Reset all their rows"):
        env.send(data[1], workers=1)
    with pytest.raises(CallOrderError, match="Reset all their rows"):
        env.reset_rows([2])
    env.send(env.rand_action(env.reset_rows([2, 3]))[1], workers=1)
    after = env.recv(3)[0]["next"]
    assert flat(after, *SEEN) == flat(after, "step_count") == [1] * 6


@pytest.mark.parametrize("fault", ["raises", "exits", "hangs"])
def test_a_restart_touches_one_worker(fault, closing):
    env = closing(faulty(fault, on_failure="restart", timeout=2))
    env.send(env.rand_action(env.reset()))
    steps = {worker: [] for worker in range(3)}
    while len(steps[1]) < 6:
        transition, data, rows = env.recv()
        for own, first in zip(transition["next"][:, 1], rows[:, 0].tolist(), strict=True):
            steps[first // 2].append([own[key].item() for key in (SEEN, "step_count", "faulted")])
        env.send(env.rand_action(data), rows)
    assert steps[1][:6] == [[1, 1, 0], [2, 2, 0], [2, 2, 1], [1, 1, 0], [2, 2, 0], [3, 3, 0]]
    for own in steps[0], steps[2]:
        assert own == [[t % 9 + 1, t % 9 + 1, 0] for t in range(len(own))]
    env.recv(3)
    assert env.restarts == [0, 1, 0] and env.state_dict()


def test_a_hung_worker_is_found_while_the_others_keep_answering(closing):
    env = closing(faulty("hangs", timeout=1))
    env.send(env.rand_action(env.reset()))
    with pytest.raises(WorkerError, match="Worker 1 did not answer within timeout=1 s"):
        while True:
            _, data, rows = env.recv()
            env.send(env.rand_action(data), rows)


@pytest.mark.parametrize("seed", range(4))
def test_workers_killed_at_any_moment(seed, closing):
    """Idle, stepping or finished; with a limit outside, whose resets take a trip of their own."""
    rng, lengths = random.Random(seed), [3, 9]
    batch = closing(ParallelEnv(3, lambda: Count(lengths), on_failure="restart", max_restarts=99))
    env = TransformedEnv(batch, [transforms.StepCounter(4), transforms.RewardSum()])
    idle, ages = dict(enumerate(env.rand_action(env.reset()).unbind(0))), torch.zeros(3, 2)
    pids, faults = batch.pid(), 0
    for turn in range(150):
        if turn % 25 == 10:
            psutil.Process(rng.choice(pids)).kill()
        for worker in rng.sample(sorted(idle), rng.randint(0, len(idle))):
            env.send(idle.pop(worker), workers=worker)
        if not env.pending_workers:
            continue
        transition, data, rows = env.recv(rng.randint(1, len(env.pending_workers)))
        after, workers = transition["next"], rows[:, 0] // 2
        faulted = after["faulted"].squeeze(-1)
        age = ages[workers] + ~faulted
        ended = faulted | (age >= torch.tensor(lengths).clamp(max=4))
        ages[workers] = age * ~ended
        assert flat(after, "done") == ended.flatten().tolist()
        for key in SEEN, ("step_count",), ("agents", "episode_reward"):
            assert flat(after, *key) == age.flatten().tolist()
            assert flat(data, *key) == ages[workers].flatten().tolist()
        idle.update(zip(workers.tolist(), data.unbind(0), strict=True))
        if faulted.any():
            faults, pids = faults + int(faulted.sum()) // 2, batch.pid()
    assert faults == sum(batch.restarts) == 6


class Centred(torchrl.envs.Transform):
    mean, count = 0.0, 0

    def _apply_transform(self, reward):
        self.count += len(reward)
        self.mean += (reward - self.mean).sum().item() / self.count
        return reward - self.mean


class Smoothed(torchrl.envs.Transform):
    last = None

    def _apply_transform(self, reward):
        self.last = reward if self.last is None else 0.9 * self.last + 0.1 * reward
        return self.last


class Recent(torchrl.envs.Transform):
    seen = ()

    def _apply_transform(self, reward):
        self.seen = (*self.seen[-4:], reward)
        return sum(self.seen) / len(self.seen)


@pytest.mark.parametrize("kind", [Centred, Smoothed, Recent])
def test_state_that_would_take_in_waiting_rows_is_not_silent(kind):
    rewards = [("agents", "reward")]
    env = TransformedEnv(counting(SerialEnv, [7, 8, 9]), kind(rewards, rewards))
    env.send(env.rand_action(env.reset()))
    with pytest.raises(ContractError, match=f"{kind.__name__} has state.*inside the workers"):
        env.recv(1)
        env.recv(1)
    env = TransformedEnv(CountingEnv([7, 8, 9]), kind(rewards, rewards))
    with pytest.warns(UserWarning, match="rows that did not step"):
        env.step_rows(env.rand_action(env.reset()), [0])
        env.step_rows(env.rand_action(), [0])


def test_random_actions_never_guess_whose_bounds_apply():
    def shifted(low):
        env = TwoAgentEnv()
        env.action_spec = torchrl.data.Bounded(low, low + 1, (1,))
        return env

    env = SerialEnv(3, shifted, [{"low": low} for low in (0, 10, 20)])
    env.send(env.rand_action(env.reset()))
    earlier, latest = (env.recv(1)[1] for _ in range(2))
    assert 10 <= env.rand_action(latest)["action"] <= 11
    with pytest.raises(InputError, match="differ from worker to worker"):
        env.rand_action(earlier)


def test_a_copy_has_no_pending_steps(closing):
    env = closing(counting(ParallelEnv, [3, 4]))
    env.send(env.rand_action(env.reset()))
    assert closing(pickle.loads(pickle.dumps(env))).pending_workers == []
    assert env.pending_workers == [0, 1]
