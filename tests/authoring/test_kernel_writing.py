"""What an author of kernels can use, and what is said when it goes wrong."""

import enum
import io
import itertools
import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch
from support.host_gpu import host_gpu
from support.small_kernel import line_marked, small
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    Unbounded,
)

from marl_envs import ContractError, Group, InputError, KernelEnv
from marl_envs.testing import compile_for_cuda

both_ways = pytest.mark.parametrize("debug", [False, True], ids=["compiled", "debug"])


def step(env):
    return env.step_and_maybe_reset(env.rand_action(env.reset()))[0]["next"]


def deals(row):
    row.random.shuffle(row.cards)
    row.random.shuffle(row.pairs)
    row.drawn[0] = row.random.integers(3)
    row.drawn[1] = row.random.choice(row.weights)
    row.drawn[2] = row.random.choice(row.legal)
    row.drawn[3] = row.random.integers(high=2) + row.random.choice((0.0, 1.0))


def dealer(size, debug=False):
    variables = {
        "cards": np.arange(3),
        "pairs": np.arange(8).reshape(4, 2),
        "drawn": np.zeros(4, int),
    }
    constants = {"weights": [1.0, 0.0, 3.0, 0.0], "legal": [False, True, True]}
    env = small(
        on_reset=deals, size=size, variables=variables, constants=constants, seed=1, debug=debug
    )
    env.reset()
    return env.variables


def test_shuffles_and_choices_are_fair_and_the_same_in_debug_mode():
    rows = 12_000
    values = dealer(rows)
    assert all(torch.equal(x, values[name][:20]) for name, x in dealer(20, debug=True).items())
    orders = Counter(map(tuple, values["cards"].tolist()))
    assert orders.keys() == set(itertools.permutations(range(3)))
    assert all(abs(count / rows - 1 / 6) < 0.012 for count in orders.values())
    pairs = values["pairs"]
    assert (pairs[..., 1] - pairs[..., 0] == 1).all() and len(pairs.unique(dim=0)) == 24
    shares = [[1 / 3] * 3, [0.25, 0, 0.75], [0, 0.5, 0.5], [0, 0.5, 0.5]]
    for drawn, expected in zip(values["drawn"].T, torch.tensor(shares), strict=True):
        assert ((drawn.bincount() / rows - expected).abs() <= 0.015 * (expected > 0)).all()


def chooses(row):
    row.n = row.random.choice(row.x)


@both_ways
def test_weights_that_allow_no_choice_raise(debug):
    env = small(chooses, debug=debug)
    for weights in [0, 0], [1, -1], [1, np.nan], [1, np.inf]:
        data = env.rand_action(env.reset())
        env.variables["x"][:] = torch.tensor(weights)
        with pytest.raises(ValueError, match=r"row\.random\.choice"):
            env.step(data)


def tally(row):
    row.marks[0] += 1
    row.total += 2
    return row.marks.sum() + row.total


def pays_tally(row):
    row.a.reward[0], row.a.reward[1] = tally(row), tally(row)


def shows_tally(row):
    row.a.observation[:] = tally(row)


@both_ways
@pytest.mark.parametrize("width", [2, 5000])
def test_scratch_starts_afresh_in_every_hook_and_is_no_state(debug, width):
    scratch = {"marks": np.ones(width, np.int32), "total": 0}
    env = small(pays_tally, shows_tally, scratch=scratch, debug=debug)
    after = env.rollout(3)["next", "a"]
    assert (after["reward"][..., 0] == torch.tensor([width + 3, width + 6])).all()
    assert (after["observation"] == width + 3).all() and env.variables.keys() == {"x", "n"}
    with pytest.raises(InputError, match=r"row\.x would mean two things"):
        small(scratch={"x": 0})


def crops(row):
    KernelEnv.crop(row.grid, row.at[0], row.at[1], row.a.observation.deep[0], -1, row.at[2])
    KernelEnv.crop(row.grid[..., 1], row.at[0], row.at[1], row.a.observation.flat[0])


@both_ways
def test_a_crop_is_a_turned_window_of_the_padded_grid(debug):
    grid = np.arange(1, 61).reshape(5, 6, 2)
    places = list(itertools.product(range(-3, 8), range(-1, 7), range(-1, 4)))
    group = Group(1, {"deep": Unbounded((3, 5, 2)), "flat": Unbounded((3, 3))}, Categorical(2))
    variables = {"at": np.zeros(3, np.int8)}
    settings = {"variables": variables, "constants": {"grid": grid}, "debug": debug}
    env = small(observe=crops, size=len(places), groups={"a": group}, **settings)
    data = env.rand_action(env.reset())
    env.variables["at"][:] = torch.tensor(places)
    seen = env.step(data)["next", "a", "observation"]
    padded = np.pad(grid, [(5, 5), (5, 5), (0, 0)], constant_values=-1)
    for row, (y, x, turns) in enumerate(places):
        window = padded[y + 3 : y + 8, x + 3 : x + 8]
        assert seen["deep"][row, 0].tolist() == np.rot90(window, turns)[1:4].tolist()
        assert seen["flat"][row, 0].tolist() == window[1:4, 1:4, 1].clip(0).tolist()


def moves_slices(row):
    grids, line = row.grids, row.line
    grids[0, 1:] = grids[0, :-1]
    grids[1, :-1, 1:] = grids[1, 1:, :-1]
    grids[2] = grids[2].T
    grids[3, ::-1] = grids[3]
    grids[4] = line[:4]
    grids[5, :, 1:3] = grids[0, :, :1]
    grids[6, 0] = grids[6, :, 1]
    grids[7, 2, :2] = 0.5, row.steps * 1.5
    grids[8, ..., 1] += grids[8, ..., 0]
    grids[9, :0] = grids[1, :0]
    line[::-1][1:] = line[::-1][:-1]
    line[-1:] = line[:1]
    grids.reshape(20, 2, 4)[17, 1] = grids[1].min(), grids[1].max(), grids[1].mean(), 0.0
    grids.flat[-1] = grids.flat[17]
    grids[2, 0] = grids[3].ravel()[3:7]
    if row.steps == 3:
        grids[2, 1] = grids[3].T.reshape(16)[:4]


@pytest.mark.parametrize("cuda", [False, True])
def test_slices_are_copied_as_numpy_does(cuda):
    variables = {"grids": np.arange(160.0).reshape(10, 4, 4), "line": np.arange(7, dtype=np.int8)}
    with host_gpu(cuda):
        ours, numpys = (small(moves_slices, variables=variables, debug=x) for x in (False, True))
    for env in ours, numpys:
        env.rollout(2)
    assert all(torch.equal(x, numpys.variables[name]) for name, x in ours.variables.items())
    with pytest.raises(NotImplementedError, match="incompatible shape"):  # NumPy would copy.
        ours.rollout(3)


def strays(row):
    way, grid, at = row.options.way, row.grid, row.at
    if way == 0:
        grid.flat[4] = 1
    elif way == 1:
        grid[0, 0] = grid.flat[-5]
    elif way == 2:
        grid[at] = 1
    elif way == 3:
        grid[0, 0] = grid[at].sum()
    elif way == 4:
        grid[0][row.mask] = 1
    elif way == 5:
        grid[0, 0] = grid[0][row.mask].sum()
    elif way == 6:
        grid[2, :] = grid[0]
    elif way == 7:
        grid[0] = at
    elif way == 8:
        grid.ravel()[4] = 1
    elif way == 9:
        grid[0, 0] = np.take(grid, 4)
    elif way == 10:
        grid[0, 0] = grid[0][:0].max()
    elif way == 11:
        grid[0, 0] = grid[at[2], :].sum()
    elif way == 12:
        grid[0, 0] = (1, 2)[at[2]]
    elif way == 13:
        grid[at[2]] = 1


@both_ways
def test_no_way_of_indexing_reaches_another_row(debug):
    constants = {"at": [0, 1, 2], "mask": [False, False, True, True, True]}
    settings = {"variables": {"grid": np.zeros((2, 2))}, "constants": constants}
    env = small(strays, options={"way": -1}, debug=debug, **settings)
    for way in range(14):
        data = env.rand_action(env.reset(options={"way": [-1, way, -1]}))
        with pytest.raises((IndexError, ValueError)) as caught:
            env.step(data)
        assert caught.value.__notes__ == ["Raised in row 1 of Small."], way
        assert not env.variables["grid"][[0, 2]].any(), way


def overruns(row):
    row.x[row.steps + 1] = 1  # here


def test_a_compiled_index_error_has_the_authors_line():
    with pytest.raises(IndexError) as caught:
        step(small(overruns))
    place = caught.traceback[-1]
    assert f'"{place.path}", line {place.lineno + 1}' == line_marked(overruns)


class Shop(KernelEnv):
    PRICE = 3

    def __init__(self, **settings):
        group = Group(1, {"self": Unbounded(1), "ndim": Unbounded(1)}, Categorical(2))
        super().__init__({"a": group}, 2, constants={"view": 5, "size": 1}, **settings)

    @staticmethod
    def on_reset(row):
        pass

    @staticmethod
    def on_step(row):
        row.a.reward[0] = Shop.cost(row, 2) + is_even(row.steps + 3)

    @staticmethod
    def observe(row):
        row.a.observation.self[0], row.a.observation.ndim[0] = row.view, row.size

    @staticmethod
    def cost(row, count):
        return count * Shop.PRICE


class Dearer(Shop):
    @staticmethod
    def on_step(row):
        Shop.on_step(row)
        row.a.reward[0] += Dearer.cost(row, 10)


def is_even(n):
    if n == 0:
        return True
    return is_odd(n - 1)


def is_odd(n):
    if n == 0:
        return False
    return is_even(n - 1)


@both_ways
def test_static_helpers_and_awkward_names_work(debug, monkeypatch):
    after = step(Dearer(debug=debug))["a"]
    assert after["reward"].eq(37).all() and after["observation", "self"].eq(5).all()
    monkeypatch.setattr(Shop, "PRICE", 4)
    assert step(Dearer(debug=debug))["a", "reward"].eq(49).all()


class Cell(enum.IntEnum):
    FOOD = 1


def compares_an_enum(row):
    row.n = (row.x == Cell.FOOD).sum()  # here


def uses_a_dict(row):
    row.n = {"a": 1, 2: 2.0}[row.n]  # here


def imports(row):
    import math  # here

    row.n = math.floor(row.c)


def uses_an_unknown_name(row):
    row.n = nowhere  # noqa: F821  # here


def shuffles_an_action(row):
    row.random.shuffle(row.a.action)  # here


def asks_for_a_missing_helper(row):
    row.n = Shop.costs(row, 1)  # here


def uses_a_tensor(row):
    row.x[0] = torch.ones(1)[0]  # here


def draws_two(row):
    row.x[0] = row.random.uniform(0, 1, 2)  # here


def clips_a_number(row):
    row.x[0] = np.clip(row.x[1], 0, 1)  # here


def fills_a_diagonal(row):
    np.fill_diagonal(row.a.action.reshape(2, 1), 1)  # here


def writes_flat(row):
    row.a.action.flat[0] += 1  # here


def cleans_in_place(row):
    np.nan_to_num(row.a.action, copy=False)  # here


def masks_a_grid(row):
    row.x.reshape(1, -1)[row.x.reshape(1, -1) > 4] = 0  # here


def yields(row):
    yield row.n  # here


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (compares_an_enum, r"\.value"),
        (uses_a_dict, "dict|Dict|cast"),
        (imports, "IMPORT_NAME"),
        (uses_an_unknown_name, "nowhere"),
        (shuffles_an_action, "read-only"),
        (fills_a_diagonal, "read-only"),
        (writes_flat, "read-only"),
        (cleans_in_place, "read-only"),
        (asks_for_a_missing_helper, "Did you mean 'cost'"),
        (uses_a_tensor, "ones"),
        (draws_two, "one number at a time"),
        (clips_a_number, r"min\(max"),
        (masks_a_grid, r"np\.where"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*unsafe cast from int64 to unicode_type")
def test_every_failure_to_compile_has_its_line(hook, message):
    with pytest.raises(ContractError, match=message) as caught:
        small(hook)
    assert line_marked(hook) in str(caught.value)


def looks_for_a_target(row):
    for i in range(len(row.x)):
        if row.x[i] > 0:
            found = i
    row.n = found


def takes(row):
    grid, at = row.x.reshape(1, 2), np.array([row.n])
    if row.x[0] == 0:
        row.x[1] = np.take(grid, at, axis=1)[0, 0]
    elif row.x[0] == 1:
        row.x[1] = grid.take(row.n, 1)[0]
    else:
        row.x[1] = np.take_along_axis(row.x, at, 0)[0]


def draws_too_widely(row):
    row.n = row.random.integers(-(2**62), 2**62 + row.n)


@both_ways
def test_a_local_with_no_value_is_an_error(debug):
    env = small(looks_for_a_target, debug=debug)
    data = env.rand_action(env.reset())
    env.variables["x"][:] = torch.tensor([[1, 0], [1, 1], [0, 1]])
    env.step(data)
    assert env.variables["n"].tolist() == [0, 1, 1]
    env.variables["x"][1] = 0
    with pytest.raises(UnboundLocalError, match="'found'"):
        env.step(data)
    compile_for_cuda(small(looks_for_a_target))


@both_ways
def test_taking_along_an_axis_stays_in_the_row(debug):
    env = small(takes, debug=debug)
    for way, index in itertools.product(range(3), [-3, -2, 0, 2]):
        data = env.rand_action(env.reset())
        env.variables["x"][:, 0], env.variables["n"][:] = way, index
        with nullcontext() if index in (-2, 0) else pytest.raises(IndexError):
            env.step(data)
            assert env.variables["x"][:, 1].tolist() == [way] * 3


@both_ways
def test_a_range_of_integers_that_would_overflow_is_an_error(debug):
    with pytest.raises(ValueError, match="high - low"):
        step(small(draws_too_widely, debug=debug))


def test_a_generator_is_no_hook():
    with pytest.raises(ContractError, match="returns nothing"):
        step(small(yields))


ACTIONS = {
    "pick": (Categorical(3), [-1, 3]),
    "several": (MultiCategorical([2, 5]), [[2, 0], [0, 5]]),
    "hot": (OneHot(3), [[0, 0, 0], [1, 1, 0]]),
    "spans": (MultiOneHot([2, 2], dtype=torch.int64), [[1, 1, 0, 0], [2, -1, 0, 1]]),
    "bits": (Binary(2), [[0, 2]]),
    "floats": (Categorical(3, dtype=torch.float32), [0.5, np.nan]),
    "push": (Bounded(1, 2, (2, 2)), [[[1, 1], [1, np.inf]], [[np.nan, 1], [1, 1]]]),
}


def repeats_actions(row):
    row.x[0], row.x[1] = row.a.action.push[0, 1, 1], row.a.action.push[1, 1, 1]


def first_acts(row):
    row.a.acting[0] = True


@both_ways
def test_the_kernel_checks_every_kind_of_action_that_counts(debug):
    group = Group(2, Unbounded(1), {name: x[0] for name, x in ACTIONS.items()}, takes_turns=True)
    env = small(repeats_actions, first_acts, groups={"a": group}, debug=debug)
    sound = env.rand_action(env.reset())
    sound["a", "action", "push"][:] = 7
    for name, (_, values) in ACTIONS.items():
        for value in values:
            data, steps = sound.clone(), env.steps
            data["a", "action", name][2, 1] = torch.tensor(value)  # It is not this agent's turn.
            env.step_and_maybe_reset(data)
            data["a", "action", name][1, 0] = torch.tensor(value)
            with pytest.raises(InputError, match=rf"{name}.* at index \(1, 0"):
                env.step_and_maybe_reset(data)
            env.step_and_maybe_reset(data.set("_step", torch.tensor([True, False, True])))
            assert (env.steps - steps).tolist() == [2, 1, 2]
    assert env.variables["x"].tolist() == [[2, 1]] * 3  # clamped, and the nearest to 0


def test_a_terminal_is_told_what_is_compiling(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    for _ in range(2):
        small(variables={"unlike_any_other": 0})
    assert terminal.getvalue().count("Compiling Small for the CPU ...") == 1


SCRIPT = """
import gc, os, pathlib, sys, turtle, numba.core.event
from support.small_kernel import small

def pays(row):
    print("paid", turtle.SPEED)
    row.a.reward[0] = turtle.speed() + turtle.SPEED

def report():
    sys.stdout.flush()
    if os.fork():
        return os.wait()
    with numba.core.event.install_recorder("numba:run_pass") as passes:
        env = small(pays, size=1)
    gc.collect()
    print(env.rollout(1)["next", "a", "reward"].sum().item(), bool(passes.buffer))
    sys.stdout.flush()
    os._exit(0)

report()
report()
for file in pathlib.Path("cache").iterdir():
    whole = file.read_bytes()
    file.write_bytes(whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:])
report()
turtle.SPEED = 2
report()
os.environ["NUMBA_CACHE_DIR"] = "main.py"
report()
"""


@pytest.mark.slow
def test_the_cache_survives_damage_and_a_module_with_a_standard_name(tmp_path):
    (tmp_path / "turtle.py").write_text("SPEED = 1\ndef speed():\n    return 10 * SPEED\n")
    (tmp_path / "main.py").write_text(SCRIPT)
    path = os.pathsep.join(
        [os.path.dirname(os.path.dirname(__file__)), os.environ.get("PYTHONPATH", "")]
    )
    settings = {**os.environ, "NUMBA_CACHE_DIR": "cache", "PYTHONPATH": path}
    command = [sys.executable, "-B", "main.py"]
    output = subprocess.check_output(command, cwd=tmp_path, env=settings, text=True, timeout=600)
    lines = output.splitlines()
    assert lines[1::2] == ["11.0 True", "11.0 False", "11.0 True", "22.0 True", "22.0 True"]
    assert lines[::2] == ["paid 1"] * 3 + ["paid 2"] * 2


def picks(row):
    grid, (y, x) = row.grid, (row.options.y, row.options.x)
    grid[0, 0] = grid[y, x] + grid.T[np.int8(x), y] + grid[:, ::2][y, -1]
    grid[y, np.uint8(x % 3)] += 100


@pytest.mark.parametrize("y", range(-3, 3))
def test_each_part_of_an_index_wraps_once_and_is_checked_by_itself(y):
    start = np.arange(1.0, 7).reshape(2, 3)
    env = small(picks, variables={"grid": start}, options={"y": 0, "x": 0})
    for x in range(-4, 4):
        data = env.rand_action(env.reset(options={"y": y, "x": x}))
        if y not in range(-2, 2) or x not in range(-3, 3):
            with pytest.raises(IndexError):
                env.step(data)
            continue
        env.step(data)
        expected = start.copy()
        expected[0, 0] = 2 * start[y, x] + start[y, 2]
        expected[y, x] += 100
        assert (env.variables["grid"].numpy() == expected).all()


def overlaps(row):
    way, x, m = row.options.way, row.x, row.m
    if way == 0:
        m[:] -= m[0]
    elif way == 1:
        x[1:] += x[:-1]
    elif way == 2:
        m += m.T
    elif way == 3:
        x *= x[::-1]
    elif way == 4:
        x += x
        m[:, 0] /= m[:, 1]
    elif way == 5:
        np.subtract(x[:-1], x[1:], x[1:])
    elif way == 6:
        np.multiply(m[::-1], m.T, m)
    elif way == 7:
        x -= x[:1]
    elif way == 8:
        x[row.order] = x


def sums_in_place(row):
    x = row.x
    x[1:] += x[:-1]


def test_an_operand_that_overlaps_its_result_is_read_first_as_in_numpy():
    start = {"x": np.array([3.0, 1, 4, 2]), "m": np.arange(1.0, 10).reshape(3, 3) ** 2 % 11}
    order = np.array([1, 2, 3, 0])
    env = small(overlaps, variables=start, constants={"order": order}, options={"way": 0})
    for way in range(9):
        env.step(env.rand_action(env.reset(options={"way": way})))
        plain = {name: x.copy() for name, x in start.items()}
        if way == 8:
            plain["x"][order] = start["x"]
        else:
            overlaps(SimpleNamespace(**plain, options=SimpleNamespace(way=way)))
        for name, expected in plain.items():
            assert (env.variables[name].numpy() == expected).all(), way
    assert ".entry" in compile_for_cuda(small(sums_in_place, variables=start))


def masks(row):
    way, grid, two, three = row.options.way, row.grid, row.two, row.three
    if way == 0:
        grid[two] += 1
        grid[..., three] += 2
        grid[1, three] = grid[:, three].sum()
    elif way == 1:
        grid[0][two] = 1
    elif way == 2:
        grid[0, 0] = grid[:, two].sum()
    elif way == 3:
        grid[..., two] = 1
    elif way == 4:
        grid[0, 0] = grid[three].sum()
    elif way == 5:
        line = grid[0]
        line += grid[:, 0]
    elif way == 6:
        line = grid[:, 0]
        line += grid[0]
    elif way == 7:
        grid[0, 0] = (grid[0] + grid[:, 0]).sum()
    elif way == 8:
        np.add(grid[0], grid[:, 0], grid[1])
    elif way == 9:
        grid[0, 0] = np.where(two, grid[0], grid[1]).sum()
    elif way == 10:
        grid[0][three] = grid[1]


@both_ways
def test_a_mask_or_an_operand_of_the_wrong_length_raises(debug):
    constants = {"two": [True, False], "three": [True, True, False]}
    settings = {"variables": {"grid": np.zeros((2, 3))}, "constants": constants}
    env = small(masks, options={"way": 0}, debug=debug, **settings)
    step(env)
    assert env.variables["grid"][0].tolist() == [[3, 3, 1], [10, 10, 0]]
    for way in range(1, 11):
        data = env.rand_action(env.reset(options={"way": way}))
        with pytest.raises((IndexError, ValueError)):
            env.step(data)
            pytest.fail(f"way {way}")


def subtracts(row):
    row.x[0] = int(row.bytes[0]) - int(row.bytes[1])
    row.x[1] = int(-2.7) + int(row.bytes[0] > 0) + int(np.int8(-3))
    row.x[2] = abs(int(np.uint32(row.bytes[0])) - int(np.uint16(row.bytes[1])))
    row.x[3] = int(row.bytes[:1].sum()) - int(row.bytes[0] + row.bytes[1])


@both_ways
def test_int_gives_a_signed_number(debug):
    variables = {"x": np.zeros(4), "bytes": np.array([1, 200], np.uint8)}
    step(env := small(subtracts, variables=variables, debug=debug))
    assert env.variables["x"][0].tolist() == [-199, -4, 199, -200]


@both_ways
def test_int_of_any_arithmetic_on_bytes_is_signed(debug):
    def computes(row):
        a = row.bytes
        row.x[0] = int(a[0] // a[0]) - int(a[2] // a[0])
        row.x[1] = int(a[0] & a[1]) - int(a[0] | a[2])
        row.x[2] = int(a[2] % a[1]) - int(a[2] << a[0])
        total = a[0]
        total += a[1]
        row.x[3] = int(min(total, a[1] * a[2])) - int(max(total, a.prod()))

    variables = {"x": np.zeros(4), "bytes": np.array([1, 2, 9], np.uint8)}
    step(env := small(computes, variables=variables, debug=debug))
    assert env.variables["x"][0].tolist() == [-8, -9, -17, -15]


@both_ways
def test_int_keeps_every_bit_of_a_uint64(debug):
    def draws_bits(row):
        bits = np.array([np.uint64(3) << np.uint64(62), np.uint64(1)])
        row.x[0] = int(bits[0]) / 2.0**64
        row.x[1] = int(max((bits[0], bits[1]))) / 2.0**64 + int(np.sum(bits) ^ bits[1]) / 2.0**64
        row.x[2] = int(bits[0] * bits[1]) / 2.0**64 + int(np.sum(bits)) / 2.0**64

    step(env := small(draws_bits, variables={"x": np.zeros(3)}, debug=debug))
    assert env.variables["x"][0].tolist() == [0.75, 1.5, 1.5]


def pays_into_a_list(row):
    pay = [0] * 2
    pay[0] += 2 - row.n / 2
    row.x[0], row.n = pay[0], row.n + 1


def test_a_list_of_whole_numbers_drops_no_fraction():
    step(env := small(pays_into_a_list))
    assert env.variables["x"][0, 0] == 2
    with pytest.raises(ValueError, match=r"\[0.0\] \* n"):
        env.step(env.rand_action(env.current_input()))


def halves(row):
    row.x[0] = 2.0**-row.n + (-1) ** -row.n
    row.x[1] = pow(2, 1 - row.n) if row.c else 2 ** (1 - row.n)
    row.n += 1


@pytest.mark.parametrize("by_call", [False, True])
def test_a_negative_power_of_a_whole_number_is_not_rounded_to_zero(by_call):
    env = small(halves, constants={"c": by_call})
    data = env.reset()
    for expected in [2, 2], [-0.5, 1]:
        _, data = env.step_and_maybe_reset(env.rand_action(data))
        assert env.variables["x"][0].tolist() == expected
    with pytest.raises(ValueError, match="negative power"):
        env.step(env.rand_action(data))
    compile_for_cuda(env)


@numba.njit
def adds_to_scratch(row):
    row.spare[0] += 1
    row.a.reward[0] = row.spare[0]


@pytest.mark.filterwarnings("ignore:First-class function")
def test_scratch_starts_afresh_for_a_helper_in_a_table():
    rules = (adds_to_scratch,)
    env = small(lambda row: rules[0](row), scratch={"spare": np.full(200, 10.0)})
    assert env.rollout(3)["next", "a", "reward"][:, :, 0].unique().tolist() == [11]


def test_an_enums_values_count_for_the_cache_whatever_its_repr():
    def paid(value):
        class Pay(enum.IntEnum):
            COIN = value

            def __repr__(self):
                return self.name

        def pays(row):
            row.a.reward[0] = Pay.COIN.value

        return step(small(pays))["a", "reward"][0, 0].item()

    assert [paid(1), paid(5)] == [1, 5]


def starts_alone(row):
    row.a.alive[1] = False


def calls_the_other(row):
    row.a.reward[:] = 1
    row.a.spawn[1] = row.steps == 2
    row.a.terminated[:] = row.steps == 5


def tells_the_time(row):
    row.a.observation[:, 0] = row.steps


@both_ways
@pytest.mark.parametrize("until_done", [True, False])
def test_a_late_joiner_needs_no_on_spawn(debug, until_done):
    env = small(
        calls_the_other,
        tells_the_time,
        on_reset=starts_alone,
        groups={"a": Group(2, Unbounded(1), Categorical(3), joins_late=True)},
        flags=[("a", "spawn"), ("a", "terminated")],
        debug=debug,
    )
    data = env.rollout(15, break_when_any_done=until_done)[0]
    episodes = 1 if until_done else 3
    assert data["next", "a", "reward"][:, 1, 0].tolist() == [0, 0, 1, 1, 1] * episodes
    assert data["a", "observation"][:, :, 0].T.tolist() == [[0, 1, 2, 3, 4] * episodes] * 2
