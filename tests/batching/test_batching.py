"""`SerialEnv` and `ParallelEnv`, with real processes."""

import copy
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from support import BATCHES, TwoAgentEnv, Walk, flat, go_right, run, same
from support.async_envs import Worded
from support.faulty_envs import Count
from support.marks import slow
from support.named_env import Named
from torchrl.data import Categorical, Unbounded
from torchrl.envs import EnvCreator, check_env_specs

from marl_envs import (
    CallOrderError,
    ContractError,
    FlatBatch,
    Group,
    InputError,
    MultiAgentEnv,
    ParallelEnv,
    SerialEnv,
    WorkerError,
    evaluate,
    make,
)
from marl_envs.testing import CountingEnv

both = pytest.mark.parametrize("batch", BATCHES)


class Talker(TwoAgentEnv):
    def describe(self, prefix, *, suffix=""):
        return f"{prefix}{self.length}{suffix}"

    def about(self):
        return os.getpid(), torch.get_num_threads(), torch.rand(1).item()


@both
def test_attributes_and_methods_give_lists(batch, closing):
    env = closing(
        batch(num_workers=2, create_env_fn=Talker, create_env_kwargs=[{"length": 4}, {"length": 6}])
    )
    assert env.length == env.length() == list(env.length) == [4, 6]
    assert env.describe("L", suffix="!") == ["L4!", "L6!"]
    assert env.length.bit_length() == [3, 3]
    assert torch.tensor(env.length).tolist() == [4, 6]
    assert not hasattr(env, "missing") and env.num_workers == 2


@pytest.mark.parametrize("outer", BATCHES)
@pytest.mark.parametrize("inner", BATCHES)
def test_batches_nest_in_any_order(outer, inner, closing):
    def make(base):
        options = {"mp_start_method": "fork"} if inner is outer is ParallelEnv else {}
        return inner(3, [lambda n=n: Talker(base + n) for n in range(3)], **options)

    env = closing(outer(2, make, [{"base": 1}, {"base": 4}]))
    assert env.batch_size == (2, 3) and env.length == [[1, 2, 3], [4, 5, 6]]
    assert flat(run(env, 7)[-1][1], "observation") == [0, 1, 1, 3, 2, 1]


def test_workers_have_one_thread_and_their_own_global_random_state(closing):
    pids, threads, draws = zip(*closing(ParallelEnv(2, Talker)).about(), strict=True)
    assert len({*pids, os.getpid()}) == 3 and threads == (1, 1) and draws[0] != draws[1]
    assert closing(ParallelEnv(1, Talker, num_sub_threads=2)).about()[0][1] == 2


@both
def test_torchrls_options_and_factories_are_taken(batch, closing):
    options = {
        "use_buffers": True,
        "serial_for_single": True,
        "shared_memory": True,
        "device": "cpu",
    }
    env = closing(batch(2, EnvCreator(lambda: CountingEnv(3)), **options))
    env.start()
    assert env.rollout(9).shape == (2, 3)
    env.load_state_dict(env.state_dict())
    with pytest.raises(InputError, match="Did you mean 'use_buffers'"):
        batch(2, TwoAgentEnv, use_buffer=True)


@both
def test_plain_envs_get_distinct_seeds(batch, closing):
    env, seen = closing(batch(3, TwoAgentEnv)), []
    for seed in 7, 8, env.set_seed(7):
        env.set_seed(seed)
        seen += env.seed_given
    assert len(set(seen)) == 9 and seen[0] == 7


@both
def test_kwargs_are_copied_unless_they_are_shared_objects(batch, closing):
    def make(own, shared, counter):
        own += 1
        with counter.get_lock():
            counter.value += 1
            shared += 1
        return TwoAgentEnv(int(own))

    kwargs = {"own": torch.ones(()), "shared": torch.zeros(()).share_memory_()}
    kwargs["counter"] = multiprocessing.get_context("spawn").Value("i", 0)
    assert closing(batch(2, make, kwargs)).length == [2, 2]
    assert (kwargs["own"], kwargs["shared"], kwargs["counter"].value) == (1, 2, 2)


@both
def test_text_that_the_caller_changes_in_a_transition_stays_as_it_was_in_the_env(batch, closing):
    env = closing(batch(2, Worded, [{"length": 1}, {"length": 7}]))
    data = env.reset()
    for count in range(1, 5):
        transition, _ = env.step_and_maybe_reset(env.rand_action(data))
        words = transition["next"].get("word")
        words[1].data = "spoilt"
        words.clear_device_()  # as TorchRL's collectors do
        data = env.reset_rows([0])
        assert data["word"] == ["1:0", f"7:{count}"]


@both
def test_text_state_keys_and_unlike_bounds_pass_through(batch, closing):
    env = closing(batch(2, Named, [{"length": 2}, {"length": 3}]))
    transition, following = run(env, 2)[-1]
    assert list(transition["next", "text"]) == ["2/2 é", "2/3 é"]
    assert list(following["text"]) == ["0/2 é", "2/3 é"]
    assert flat(following, "total") == [10, 12]
    following["total"] = torch.tensor([[50.0], [60.0]])
    following["_step"] = torch.tensor([True, False])
    transition, _ = run(env, 1, following)[0]
    assert flat(transition, "next", "total") == [51, 12]
    assert list(transition["next", "text"]) == ["1/2 é", "2/3 é"]
    assert flat(env.reset(list_of_kwargs=[{"start": 1.0}, {}]), "total") == [1, 10]
    check_env_specs(env)


class Reuser(TwoAgentEnv):
    def _data(self, agent_1_done):
        self.buffer = getattr(self, "buffer", None) or [super()._data(agent_1_done)]
        return self.buffer[0].update_(super()._data(agent_1_done)).copy()


@both
def test_an_env_that_reuses_its_tensors_keeps_its_last_observation(batch, closing):
    pairs = run(closing(batch(1, Reuser, {"length": 2})), 4)
    assert [x["next", "observation"].item() for x, _ in pairs] == [1, 2, 1, 2]


class Faulty(TwoAgentEnv):
    def __init__(self, fault=None):
        super().__init__(9)
        self.fault = fault
        if fault == "constructor":
            raise KeyError("no such map")

    def _step(self, tensordict):
        data = super()._step(tensordict)
        if self.counter == 3:
            if self.fault == "raises":
                raise ZeroDivisionError("the physics broke")
            if self.fault == "exits":
                os._exit(3)
            if self.fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "shape":
                data["observation"] = torch.zeros(2)
            time.sleep({"stuck": 600, "slow": 0.5}.get(self.fault, 0))
        return data

    def pid(self):
        return os.getpid()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"(?s)Worker 1 raised ZeroDivisionError: the physics broke.*in _step"),
        ("exits", "Worker 1 died with exit code 3"),
        ("killed", "Worker 1 died of signal SIGKILL"),
        ("shape", r"Worker 1 .*'observation' must have shape \(1,\); got \(2,\)"),
    ],
)
def test_a_fault_raises_without_waiting_for_a_stuck_worker(fault, message):
    env = ParallelEnv(3, Faulty, [{"fault": "stuck"}, {"fault": fault}, {}])
    pids = env.pid()
    with pytest.raises(WorkerError, match=message) as raised:
        run(env, 3)
    assert raised.value.worker == 1
    assert fault != "raises" or isinstance(raised.value.__cause__, ZeroDivisionError)
    env.close()
    env.close()
    assert env.is_closed and not any(map(psutil.pid_exists, pids))
    with pytest.raises(AttributeError, match="closed, so its envs can't be asked for 'pid'"):
        env.pid()


def test_after_an_exception_a_step_is_refused_and_a_reset_recovers(closing):
    env = closing(ParallelEnv(2, Faulty, [{"fault": "slow"}, {"fault": "raises"}]))
    with pytest.raises(WorkerError):
        run(env, 3)
    assert env.counter() == [3, 3]
    with pytest.raises(CallOrderError, match=r"Call env\.reset"):
        env.rand_step()
    assert [flat(x, "observation") for _, x in run(env, 2)] == [[1, 1], [2, 2]]


def test_a_serial_batch_raises_the_original_error_with_the_index():
    with pytest.raises(ZeroDivisionError) as raised:
        run(SerialEnv(2, Faulty, [{}, {"fault": "raises"}]), 3)
    assert "env 1" in raised.value.__notes__[0]
    with pytest.raises(ContractError, match="must have shape"):
        run(SerialEnv(2, Faulty, [{}, {"fault": "shape"}]), 3)


def test_a_fault_at_the_start_leaves_no_worker():
    before = set(multiprocessing.active_children())
    with pytest.raises(WorkerError, match="Worker 1 raised KeyError"):
        ParallelEnv(2, Faulty, [{}, {"fault": "constructor"}])
    with pytest.raises(
        InputError, match=r"agree on \('agents', 'action'\): env 0 has shape \(1,\)"
    ):
        ParallelEnv(2, CountingEnv, [{"n_agents": 1}, {"n_agents": 2}])
    lock = threading.Lock()
    with pytest.raises(InputError, match="Create that object inside the factory"):
        ParallelEnv(2, lambda: lock and TwoAgentEnv())
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((0, TwoAgentEnv), "must be a whole number"),
        ((2, [TwoAgentEnv]), "a list of 2; got 1"),
        ((2, TwoAgentEnv, [{}] * 3), "a list of 2; got 3"),
        ((2, "cartpole"), "create_env_fn must be"),
        ((2, dict), "must be a torchrl.envs.EnvBase; got dict"),
        ((2, TwoAgentEnv()), "gave one twice"),
    ],
)
def test_bad_arguments_are_named(args, message):
    with pytest.raises(InputError, match=message):
        SerialEnv(*args)


def test_a_copy_of_a_parallel_env_has_its_own_workers_and_the_same_seed(closing):
    env = closing(ParallelEnv(2, lambda: Walk(2)))
    env.set_seed(3)
    assert same(*(x.rollout(5, go_right) for x in (closing(copy.deepcopy(env)), env)))


def test_an_env_from_a_module_that_was_loaded_by_its_path(tmp_path, monkeypatch, closing):
    path = tmp_path / "far_away.py"
    path.write_text("from marl_envs.testing import CountingEnv\nclass Far(CountingEnv): pass")
    spec = importlib.util.spec_from_file_location("far_away", path)
    monkeypatch.setitem(sys.modules, "far_away", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["far_away"])
    assert closing(ParallelEnv(1, sys.modules["far_away"].Far)).rollout(9).shape == (1, 5)


SCRIPT = """
import marl_envs
from marl_envs.testing import CountingEnv
print("started")
class Local(CountingEnv):
    pass
env = marl_envs.ParallelEnv(2, lambda: Local([2, 3]), mp_start_method={method!r})
print(env.rollout(6, break_when_any_done=False)["next", "done"].sum().item())
"""


@pytest.mark.parametrize("method", [None, slow("spawn")])
def test_a_script_with_no_main_guard_and_no_close_ends_quietly(method, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(method=method))
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "started\n10\n", "")


class Watches(TwoAgentEnv):
    def __init__(self, given):
        super().__init__(9)
        self.given = given

    def seen(self):
        return [self.given["net"].bias.item(), self.given["own"].item()]


def test_an_argument_that_holds_a_lock_is_not_copied():
    given = {"lock": multiprocessing.Lock(), "log": []}
    assert all(x is given for x in SerialEnv(2, Watches, {"given": given}).given)
    with pytest.warns(UserWarning, match="'given' can't be copied, so the envs share the tensors"):
        SerialEnv(2, Watches, {"given": {**given, "start": torch.zeros(1)}})


def test_a_pipes_end_inside_an_argument_is_not_copied():
    given = {"log": multiprocessing.Pipe()[0], "start": torch.zeros(1)}
    for own in SerialEnv(2, Watches, {"given": given}).given:
        assert own["log"] is given["log"] and own["start"] is not given["start"]


@both
def test_a_shared_tensor_inside_an_argument_stays_shared(batch, closing):
    given = {"net": torch.nn.Linear(1, 1).share_memory(), "own": torch.zeros(1)}
    env = closing(batch(2, Watches, {"given": given}))
    given["net"].bias.data.fill_(7), given["own"].fill_(7)
    assert env.seen() == [[7, 0]] * 2


def test_a_seeded_evaluation_of_a_slice_puts_its_streams_back():
    env, twin = (SerialEnv(3, lambda: Walk(2, max_steps=3, seed=0)) for _ in range(2))
    env.reset(), twin.reset()
    for index in range(3):
        evaluate(env[index], episodes=4, seed=7)
    assert same(env.reset(), twin.reset())


def test_a_batch_of_outside_simulators_goes_on_from_a_slices_evaluation():
    env = SerialEnv(2, lambda: make("gymnasium/CartPole-v1", 2, seed=0))
    env.reset()
    evaluate(env[:1], episodes=3, seed=3)
    data = env.rand_step(env.maybe_reset(env.current_input()))
    place, speed = data["observation"][..., :2].unbind(-1)
    assert torch.allclose(data["next", "observation"][..., 0], place + 0.02 * speed, atol=1e-6)


def test_draws_in_init_are_warned_of_where_they_repeat():
    def make():
        env = Walk(2, seed=0)
        env.random.uniform()
        return env

    with pytest.warns(UserWarning, match="draw them at a reset"):
        SerialEnv(2, make)


def test_a_copy_of_a_wrapped_batch_needs_a_reset(closing):
    env = closing(FlatBatch(ParallelEnv(2, lambda: Walk(2, seed=0), mp_start_method="fork")))
    data = env.rand_action(env.reset())
    other = closing(copy.deepcopy(env))
    with pytest.raises(CallOrderError, match="has not been reset"):
        other.step(data)
    assert other.rollout(2).shape == (4, 2)


def test_a_wrapper_says_when_its_batch_has_other_actions():
    class Chooses(MultiAgentEnv):
        def __init__(self, n):
            super().__init__({"a": Group(1, Unbounded(1), Categorical(n))})

        on_reset = on_step = lambda *_: None

        def observe(self):
            return {"a": 0}

    env = FlatBatch(batch := SerialEnv(2, Chooses, {"n": 2}))
    batch.update_kwargs({"n": 6})
    with pytest.warns(UserWarning, match="keeps the old one"):
        env.reset()


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="Only Linux has this policy.")
def test_workers_wait_for_a_core_and_the_caller_keeps_its_policy(closing):
    own = os.sched_getscheduler(0)
    env = closing(ParallelEnv(2, Count))
    env.reset()
    expected = os.SCHED_BATCH if own == os.SCHED_OTHER else own
    assert [os.sched_getscheduler(pid) for pid in env.pid()] == [expected] * 2
    assert os.sched_getscheduler(0) == own
