"""`KernelEnv` against a `MultiAgentEnv` with the same rules, and its own guards."""

import copy
import enum
import logging
import math
import pickle
import random
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import numba
import numpy as np
import pytest
import torch
from support.host_gpu import host_gpu
from support.small_kernel import small
from torchrl.data import Bounded, Categorical, Unbounded

from marl_envs import (
    CallOrderError,
    ContractError,
    Group,
    InputError,
    KernelEnv,
    MultiAgentEnv,
    TransformedEnv,
)
from marl_envs.authoring.kernel import threads

GROUPS = {
    ("team", "red"): Group(
        3,
        {"age": Unbounded(1), "luck": Unbounded(2)},
        {"pick": Categorical(4), "push": Bounded(-1, 1, (2,))},
        respawn=True,
    ),
    "blue": Group(2, Unbounded(1), Categorical(3), joins_late=True, takes_turns=True),
}
SETTINGS = {"state": Unbounded(2), "max_steps": 9, "options": {"bonus": 0.5}, "seed": 7}


class Compiled(KernelEnv):
    """Red agents die at random and respawn. The second blue agent joins on step 2."""

    def __init__(self, size, debug=False):
        variables = {"age": np.zeros(3), "luck": np.zeros(3), "length": 0, "total": 0}
        flags = ["terminated", ("team", "red", "terminated"), ("blue", "spawn")]
        constants = {"risk": [0.1, 0.3, 0.5]}
        super().__init__(
            GROUPS,
            size,
            variables=variables,
            constants=constants,
            flags=flags,
            debug=debug,
            **SETTINGS,
        )

    @staticmethod
    def on_reset(row):
        row.length = row.random.integers(2, 13)
        row.blue.alive[1] = False

    @staticmethod
    def on_spawn(row):
        for i in range(3):
            luck = row.random.uniform()
            if row.team.red.spawn[i]:
                row.age[i], row.luck[i] = 0, luck

    @staticmethod
    def on_step(row):
        red = row.team.red
        for i in range(3):
            row.age[i] += 1
            red.reward[i] = red.action.pick[i] + red.action.push[i, 1] + row.options.bonus
            red.terminated[i] = row.random.uniform() < row.risk[i]
        row.total += row.blue.action.sum()
        row.blue.reward[:] = row.total
        row.blue.spawn[1] = row.steps == 2
        row.terminated = row.steps >= row.length

    @staticmethod
    def observe(row):
        seen = row.team.red.observation
        seen.age[:, 0] = row.age
        seen.luck[:, 1] = row.luck
        row.blue.observation[:, 0] = row.total
        row.blue.acting[row.steps % 2] = True
        row.state[0], row.state[1] = row.length, row.team.red.alive.sum()


class Tensors(MultiAgentEnv):
    def __init__(self, size):
        super().__init__(GROUPS, size, **SETTINGS)
        self.age, self.luck = torch.zeros(*size, 3), torch.zeros(*size, 3)
        self.length, self.total = torch.zeros(size), torch.zeros(size)

    def on_reset(self, mask):
        self.length = torch.where(mask, self.random.integers(2, 13), self.length)
        self.total = self.total * ~mask
        self.age, self.luck = self.age * ~mask[..., None], self.luck * ~mask[..., None]
        return {"blue": {"alive": torch.tensor([True, False]).expand(*mask.shape, 2)}}

    def on_spawn(self, group, mask):
        if group != "blue":
            self.age = self.age * ~mask
            self.luck = torch.where(mask, self.random.uniform(shape=3), self.luck)

    def on_step(self, actions):
        red = actions["team", "red"]
        self.age = self.age + 1
        self.total = self.total + actions["blue"].sum(-1)
        return {
            ("team", "red"): {
                "reward": red["pick"]
                + red["push"][..., 1].clamp(-1, 1)
                + self.options["bonus"][..., None],
                "terminated": self.random.uniform(shape=3) < torch.tensor([0.1, 0.3, 0.5]),
            },
            "blue": {
                "reward": torch.stack([self.total] * 2, -1),
                "spawn": (self.steps == 2)[..., None] & torch.tensor([False, True]),
            },
            "terminated": self.steps >= self.length,
        }

    def observe(self):
        luck = torch.stack([self.luck * 0, self.luck], -1)
        return {
            ("team", "red"): {"observation": {"age": self.age, "luck": luck}},
            "blue": {
                "observation": torch.stack([self.total] * 2, -1),
                "acting": self.steps[..., None] % 2 == torch.arange(2),
            },
            "state": torch.stack([self.length, self.alive["team", "red"].sum(-1)], -1),
        }


def same(one, other):
    torch.testing.assert_close(one.to_dict(), other.to_dict())


def spoil(*results):
    """The caller may do as it likes with what it was given."""
    for data in results:
        for key, value in data.items(True, True):
            if "action" not in key:  # The next input shares the caller's own actions.
                value.fill_(1)


@pytest.mark.parametrize(
    ("size", "backend"),
    [((4, 5), "cpu"), ((), "cpu"), ((6000,), "cpu"), ((2, 4), "debug"), ((37,), "cuda")],
    ids=str,
)
@pytest.mark.parametrize("wrap", [lambda env: env, TransformedEnv], ids=["bare", "wrapped"])
def test_it_does_what_a_tensor_env_does(size, backend, wrap):
    torch.manual_seed(0)
    with host_gpu(backend == "cuda"):
        ours, theirs = wrap(Compiled(size, backend == "debug")), Tensors(size)
    same(ours.reset(), theirs.reset())
    endings = 0
    for count in range(50):
        given = theirs.full_action_spec.rand()
        given["team", "red", "action", "push"] *= 3
        if count % 3 == 2:
            given["_step"] = torch.rand(size) < 0.6
        if count % 5 == 4:
            step, expected = ours.step(given.clone()), theirs.step(given.clone())
            if count % 10 == 9:  # Rows that have ended wait, and are reset after the next step.
                same(step, expected)
                continue
            first, wanted = (env.maybe_reset(expected["next"].clone()) for env in (ours, theirs))
        else:
            step, first = ours.step_and_maybe_reset(given.clone())
            expected, wanted = theirs.step_and_maybe_reset(given.clone())
        same(step, expected)
        spoil(step)
        same(first, wanted)
        spoil(first)
        endings += expected["next", "done"].long()
        if count % 11 == 10:
            masks = {
                "_reset": torch.rand(size) < 0.3,
                ("team", "red", "_reset"): torch.rand(*size, 3) < 0.3,
            }
            options = {"bonus": torch.rand(size)}
            same(ours.reset(masks, options=options), theirs.reset(masks, options=options))
    assert endings.min() >= 2 and endings.max() >= 3


def run(env, steps=20):
    torch.manual_seed(0)
    return env.rollout(steps, break_when_any_done=False)


def test_threads_change_no_result(request):
    expected = run(Compiled((37,)))
    request.getfixturevalue("three_threads")
    threads._pool.cache_clear()
    assert (run(Compiled((37,))) == expected).all()
    assert len(threads._pool().threads) == 2


def counts_or_raises(row):
    row.n += 1
    if row.x[0] > 0:
        raise ValueError("marked")


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 29, 30, 101])
def test_threads_step_each_row_once_and_name_the_first_that_raises(three_threads, rows):
    env = small(counts_or_raises, size=rows)
    for first in range(rows):
        env.rollout(3)
        assert env.variables["n"].tolist() == [3] * rows
        data = env.rand_action(env.current_input())
        env.variables["x"][first::2] = 1
        with pytest.raises(ValueError, match="marked") as caught:
            env.step(data)
        assert caught.value.__notes__ == [f"Raised in row {first} of Small."]


def test_a_replaced_variable_is_checked_and_used():
    env = Compiled((4,))
    data = env.rand_action(env.reset())
    env.variables["age"] = torch.zeros(4, 2)
    with pytest.raises(InputError, match=r"variable 'age' must have shape \(4, 3\)"):
        env.step(data)
    env.variables["age"] = torch.arange(4.0)[:, None].expand(4, 3)  # float32, and not contiguous
    ages = env.step(data)["next", "team", "red", "observation", "age"]
    assert ages.squeeze(-1).tolist() == [[age] * 3 for age in (1, 2, 3, 4)]
    env.variables["agee"] = env.variables["age"]
    with pytest.raises(InputError, match="must keep the names"):
        env.step(data)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_its_own_way(clone):
    env = Compiled((4,))
    run(env, 3)
    twin = clone(env)
    held = dict(twin.variables)
    assert (run(env) == run(twin)).all()
    assert all(torch.equal(x, held[name]) for name, x in env.variables.items())
    assert all(x.data_ptr() != held[name].data_ptr() for name, x in env.variables.items())


def test_sending_an_env_to_another_process_leaves_the_sender_as_it_was():
    env, twin = Compiled((4,)), Compiled((4,))
    run(env, 3), run(twin, 3)
    sent = ForkingPickler.loads(ForkingPickler.dumps(env))
    assert not any(x.is_shared() for x in env._lives.clock.state().values())
    for name, value in ForkingPickler.loads(ForkingPickler.dumps(env)).variables.items():
        value.fill_(1)
        assert torch.equal(env.variables[name], twin.variables[name])
    expected = run(twin)
    assert (run(env) == expected).all() and (run(sent) == expected).all()
    assert torch.equal(env.steps, twin.steps)


def test_a_bad_action_reaches_no_kernel():
    env = Compiled((4,))
    data = env.rand_action(env.reset())
    data["team", "red", "action", "pick"][2, 1] = 4
    with pytest.raises(InputError, match="from 0 to 3"):
        env.step(data)
    assert not env.variables["age"].any()
    data["team", "red", "action", "pick"][2, 1] = 0
    data["blue", "action"] = torch.tensor([[1, 10**9]] * 4)  # The second agent is absent.
    assert (env.step(data)["next", "blue", "observation"] == 1).all()


def draw(row):
    row.a.reward[0] = row.random.normal(2.0, std=3.0)
    row.a.reward[1] = row.random.normal()


def test_normal_draws_are_normal_and_the_same_in_debug_mode():
    values = small(draw, size=5000, seed=0).rollout(8)["next", "a", "reward"]
    assert (small(draw, seed=0, debug=True).rollout(8)["next", "a", "reward"] == values[:3]).all()
    standard = (values.view(-1, 2) - torch.tensor([2, 0])) / torch.tensor([3, 1])
    assert (standard.T.cov() - torch.eye(2)).abs().max() < 0.03
    for limit in -2, -1, 0, 0.5, 2:
        assert abs((standard < limit).float().mean() - (1 + math.erf(limit / 2**0.5)) / 2) < 0.006


TABLE = np.array([1.0, 10.0, 100.0])


class Move(enum.IntEnum):
    LAST = 2


def factorial(n):
    if n < 2:
        return 1
    return n * factorial(n - 1)


@numba.njit
def scaled(row, value, by=2):
    return row.c * value * by


def varied(row):
    squares = np.array([TABLE[k] ** 2 for k in range(Move.LAST)])
    row.a.reward[:] = np.sqrt(squares) + scaled(row, factorial(row.steps + 2))


@pytest.mark.parametrize("debug", [False, True])
def test_hooks_may_use_numpy_recursion_and_compiled_helpers(debug):
    rewards = small(varied, debug=debug).rollout(2)["next", "a", "reward"]
    assert rewards[1].flatten().tolist() == [13, 22, 49, 58]


def logs(row):
    logging.getLogger("kernel").warning("step %d", row.steps)


def test_debug_mode_runs_any_python(caplog):
    small(logs, size=1, debug=True).rollout(2)
    assert caplog.messages == ["step 1", "step 2"]


def misspelt(row):
    row.a.rewards[0] = 1  # here


def undeclared(row):
    row.terminated = True  # here


def changes_a_constant(row):
    row.c = 2.0  # here


def changes_an_action(row):
    row.a.action[0] = 1  # here


def rebinds(row):
    row.x = row.x + 1  # here


def loses_a_fraction(row):
    row.n += 0.5  # here


def changes_a_variable(row):
    row.n += 1  # here


def unsupported(x):
    y = x + 1
    return y + "text"  # here


def calls_unsupported(row):
    row.n = unsupported(row.n)


def numpy_generator(row):
    row.x[0] = np.random.rand()  # here


def python_generator(row):
    row.x[0] = random.random()  # here


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("on_step", misspelt, "Did you mean 'reward'"),
        ("on_step", undeclared, "flags= lists 'terminated'"),
        ("on_step", changes_a_constant, "row.c is read-only"),
        ("on_step", changes_an_action, "read-only"),
        ("on_step", rebinds, r"row.x\[:\] ="),
        ("on_step", loses_a_fraction, "cut this float short"),
        ("observe", changes_a_variable, "row.n is read-only"),
        ("on_step", calls_unsupported, "add"),
        ("on_step", numpy_generator, "Use row.random"),
        ("on_step", python_generator, "Use row.random"),
    ],
)
def test_a_mistake_is_shown_at_the_authors_line(hook, function, message):
    with pytest.raises(ContractError, match=message) as caught:
        small(**{hook: function})
    with open(__file__) as file:
        lines = list(enumerate(file, 1))
    start = (unsupported if function is calls_unsupported else function).__code__.co_firstlineno
    line = next(number for number, text in lines[start:] if "# here" in text)
    assert f'"{__file__}", line {line}' in str(caught.value) and len(str(caught.value)) < 700
    if function is not calls_unsupported:
        with pytest.raises((AttributeError, ValueError, ContractError), match=message):
            small(**{hook: function}, debug=True).rollout(1)


def overruns(row):
    row.x[row.steps] = 1


def returns(row):
    return 1.0


@pytest.mark.parametrize("debug", [False, True])
def test_an_index_past_the_end_raises_and_spares_the_next_row(debug):
    env = small(overruns, debug=debug)
    with pytest.raises(IndexError):
        env.rollout(2)
    assert env.variables["x"].tolist() == [[0, 1]] * 3
    with pytest.raises(CallOrderError):
        env.step(env.rand_action())


@pytest.mark.parametrize("debug", [False, True])
def test_a_returned_result_is_not_dropped_silently(debug):
    with pytest.raises(ContractError, match="returns nothing"):
        small(returns, debug=debug).rollout(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 10**12}, r"need about [\d,.]+ GiB.* Use at most [\d,]+ rows"),
        ({"variables": {"x": "text"}}, "variable 'x' must be a number"),
        ({"variables": {"steps": 0}}, "row.steps would mean two things"),
        ({"variables": {"c": 0}}, "row.c would mean two things"),
        ({"variables": {"my x": 0}}, "Python name"),
        ({"flags": [("a", "spawn")]}, r"can't list \('a', 'spawn'\)"),
        (
            {"groups": {"a": Group(2, [Unbounded(1), Unbounded(2)], Categorical(2))}},
            "group of each",
        ),
        ({"groups": {"a": Group(2, Unbounded(1), Categorical(2), respawn=True)}}, "on_spawn"),
        ({"on_step": lambda self, row: None}, "@staticmethod"),
    ],
)
def test_a_bad_declaration_is_refused(settings, message):
    with pytest.raises((InputError, ContractError), match=message):
        small(debug=True, **settings)


def test_without_numba_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(ImportError, match=r"pip install .*\[numba\]"):
        small()
    assert small(debug=True).rollout(2).shape == (3, 2)


SCRIPT = """
import os, sys, torch, numba.core.event
from torchrl.data import Categorical, Unbounded
import prices
from marl_envs import Group, KernelEnv, ParallelEnv
from marl_envs.authoring.kernel import cpu

class Shop(KernelEnv):
    def __init__(self):
        super().__init__({"a": Group(1, Unbounded(1), Categorical(2))}, 4)
    def on_reset(row): pass
    def observe(row): pass
    def on_step(row): row.a.reward[0] = prices.price()
    on_reset, observe, on_step = map(staticmethod, (on_reset, observe, on_step))

def report():
    with numba.core.event.install_recorder("numba:run_pass") as passes:
        reward = Shop().rollout(3)["next", "a", "reward"].mean().item()
    print(reward, bool(passes.buffer))

report()
prices.TAX = 10
report()
if sys.argv[1:]:
    exec("def price(): return 5 + TAX", vars(prices))
    report()
    cpu.LEAST_SECONDS_A_THREAD = 1e-9
    torch.set_num_threads(2)
    Shop().rollout(3)
    def threaded():
        torch.set_num_threads(2)
        return Shop()
    with ParallelEnv(2, threaded, mp_start_method="fork") as env:
        print(env.rollout(3)["next", "a", "reward"].mean().item())
"""


@pytest.mark.slow
def test_the_disk_cache_serves_other_processes_and_never_stale_code(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "shop.py").write_text(SCRIPT)
    (tmp_path / "prices.py").write_text("TAX = 1\ndef price():\n    return 2 + TAX\n")

    def output(*arguments):
        command = [sys.executable, "-B", "shop.py", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120).splitlines()

    assert output() == ["3.0 True", "12.0 True"]
    # The second process goes on to change the helper, and to fork after its threads have run.
    assert output("more") == ["3.0 False", "12.0 False", "15.0 True", "15.0"]


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("size", [4, 300_000])
def test_an_array_outside_the_hooks_is_read_once(debug, size):
    def paying(table):
        pair = table[::2], 0

        def on_step(row):
            row.a.reward[0], row.a.reward[1] = table[2], pair[0][1]

        return small(on_step, debug=debug)

    tables = np.ones(size), np.ones(size)
    envs = [paying(table) for table in tables]  # They share their compiled code.
    tables[0][2] = 5
    envs.append(paying(tables[0]))
    rewards = [env.rollout(1)["next", "a", "reward"].unique().tolist() for env in envs]
    assert rewards == [[1], [1], [5]]
