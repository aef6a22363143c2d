"""Hooks in which Numba alone would differ from Python. Each is compared with a plain call."""

import math
from math import ceil
from types import SimpleNamespace

import numpy as np
import pytest
from support.small_kernel import small

from marl_envs import ContractError
from marl_envs.testing import compile_for_cuda

START = {
    "x": np.zeros(8),
    "bytes": np.array([1, 3, 2], np.uint8),
    "order": np.array([1, 2, 0]),
    "grid": np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
    "flags": np.ones(3, bool),
    "place": np.array([1.0, 2, 3]),
}


def counts_to_a_byte(row):
    one, three, two = row.bytes[0], row.bytes[1], row.bytes[2]
    for i in range(three):
        for j in range(three):
            row.x[0] += abs(i - j)
            row.x[1] += i - j < 0
    for i in range(one, three + three, two):
        row.x[2] += -i
    total, best = row.bytes.sum(), one + one
    for i in range(three):
        total += i
        best = i
        row.x[4] += row.place[min(i, three - one)]
    row.x[5] = row.place[total % 3] + row.place[best]
    for i in range(three, -1, -1):
        row.x[3] += i - 9


class Shop:
    @staticmethod
    def item(row):
        return row.place[1:]

    @staticmethod
    def clip(values, most):
        return values.max() > most


def makes_ints_of_bytes(row):
    one, three = row.bytes[0], row.bytes[1]
    row.x[0] = one.item() - three.item()
    row.x[1] = row.bytes[:1].item() - (one + three).item()
    row.x[2] = math.floor(one) - ceil(three)
    row.x[3] = math.gcd(one, three) - math.gcd(three, three)
    row.x[4] = row.place[1].item() / 4 + math.floor(-row.place[0] / 2)
    row.x[5:7] = Shop.item(row)


def hashes(row):
    code = np.uint64(1) << np.uint64(62)
    for i in range(row.bytes[1]):
        code = (code ^ i) + np.uint64(12345)
        code += i
    row.order[0], row.order[1] = code, -(2.0**63)


def smooths(row):
    x = row.place[0] * 0.501
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    x = x * x * (3 - 2 * x)
    row.x[0] = math.floor(x * 10 + 1) + int(x * 100)


def move(row):
    row.place[:] += 10
    return row.place


def calls_within_an_expression(row):
    def inner():
        row.place[0] = -7
        return 1.0

    row.x[:3] = row.place * 2 + move(row)[0]
    row.x[3:6] = np.abs(-row.place) - np.abs(move(row))
    row.x[6:] = (row.place + 1)[:2] * 2 + inner()


def writes_to_its_own_index(row):
    order, grid = row.order, row.grid
    order[order] = np.arange(3)
    row.flags[row.flags[::-1]] = False
    grid[grid[0], 1:] = 2


def measures_reversed_views(row):
    row.x[0] = np.linalg.norm(row.place[1::-1] * 1.0) - np.linalg.norm(row.place[1::-1])
    row.x[1] = np.linalg.norm(np.flip(row.place[:1]))
    row.x[2] = np.linalg.norm(row.place[::-2], 1) + np.linalg.norm(row.place[:0][::-1])
    row.x[3] = round(np.linalg.norm(row.place[::-2]) ** 2)


def clips_integers_to_floats(row):
    row.x[:3] = np.clip(row.order, 0.5, 1.5) + row.order.clip(1.0, np.inf)
    row.x[3:6] = 1 / np.clip(row.order, a_max=None, a_min=0.125) + np.clip(row.flags, 0.25, 0.75)
    row.x[6:] = np.clip(row.grid.T, 0.5, 2.5)[0, :2] + np.clip(row.grid[:, 1], 2.5, 9).reshape(3)[0]
    step = np.clip(row.order, -1.0, 1.0)
    step *= 0.5
    row.place[:] = step + row.order.clip(0.5)
    bounds = 0.25, 2
    row.x[:3] += np.clip(row.order, *bounds) + row.order.clip(*bounds)
    row.x[:3] += row.order.clip(*bounds[:1]) + row.place.clip(*(row.x[:3],))
    row.order[:] = np.clip(row.order, 0, 1.5)
    row.grid[np.clip(row.order, 0, 1)[0]] = Shop.clip(row.order, 0.5) + Shop.clip(*(row.order, 1))


HIGH = 5.0


def clips_in_a_loop(row):
    whole = row.order.copy()
    for _ in range(2):
        whole = np.clip(np.clip(whole - 1, -np.inf, HIGH), 0.0, len(whole))
    row.x[:3] = whole
    row.x[3] = row.bytes[0].item() - row.bytes[1].item()


def indexes_by_a_difference_of_counters(row):
    for i in range(row.bytes[1]):
        for j in range(i + row.bytes[0]):
            row.x[min(i - j, j)] += 1


def looks_in_a_set(row):
    for i in range(4):
        row.x[i] = i / 2 in {1, 2}
        row.x[4 + i] = i / 2 not in {0, 1}


@pytest.mark.parametrize(
    "hook",
    [
        counts_to_a_byte,
        hashes,
        smooths,
        makes_ints_of_bytes,
        calls_within_an_expression,
        writes_to_its_own_index,
        looks_in_a_set,
        measures_reversed_views,
        clips_integers_to_floats,
        clips_in_a_loop,
        indexes_by_a_difference_of_counters,
    ],
)
def test_the_result_is_pythons(hook):
    env = small(hook, variables=START)
    env.step(env.rand_action(env.reset()))
    hook(expected := SimpleNamespace(**{name: x.copy() for name, x in START.items()}))
    for name, value in vars(expected).items():
        assert env.variables[name][0].tolist() == value.tolist(), name


def loses_a_number(row):
    way, distances = row.options.way, [0] * 3
    if way == 0:
        distances[1] = np.inf
    elif way == 1:
        distances[1] = row.place[0] * 1e30
    elif way == 2:
        row.order[:] = np.inf
    elif way == 3:
        row.bytes[0] = np.nan
    elif way == 4:
        row.order.fill(np.inf)
    elif way == 5:
        row.x[1] = int(row.place[0] * np.inf)
    elif way == 6:
        row.x[1] = round(row.place[0] * np.nan)
    elif way == 7:
        row.x[1] = math.floor(row.place[0] * -np.inf)
    row.x[0] = distances[1]


def test_a_number_that_an_integer_cannot_hold_raises():
    env = small(loses_a_number, variables=START, options={"way": 0})
    for way, words in enumerate(["list"] * 2 + ["infinite, NaN"] * 6):
        data = env.rand_action(env.reset(options={"way": way}))
        with pytest.raises((ValueError, OverflowError), match=words):
            env.step(data)


def clips_to_a_fraction(row):
    whole = row.order.copy()
    for _ in range(2):
        whole = np.clip(whole, 0.5, 2)
    row.x[:3] = whole


def indexes_below_zero(row):
    for i in range(row.bytes[1]):
        for j in range(row.bytes[1]):
            row.x[min(i - j, j)] += 1


@pytest.mark.parametrize(
    ("hook", "words"), [(clips_to_a_fraction, "a fraction"), (indexes_below_zero, "is negative")]
)
def test_a_result_that_must_keep_its_type_loses_no_value(hook, words):
    env = small(hook, variables=START)
    with pytest.raises((ValueError, OverflowError), match=words):
        env.step(env.rand_action(env.reset()))


def test_an_operation_in_place_that_needs_another_type_says_what_to_write():
    def in_place(row):
        row.bytes[:] -= 1

    def as_advised(row):
        row.bytes[:] = row.bytes - 1

    with pytest.raises(ContractError, match=r"a\[:\] = a - 1"):
        small(in_place, variables=START)
    env = small(as_advised, variables=START)
    env.step(env.rand_action(env.reset()))
    assert env.variables["bytes"][0].tolist() == [0, 2, 1]


def half():
    return 0.5


def test_a_call_in_an_expression_does_not_narrow_it():
    def averages(row):
        row.x[:3] = (row.bytes + row.bytes) * half()
        row.x[3:6] = (row.flags + row.flags) * half()

    env = small(averages, variables={**START, "bytes": np.array([200, 3, 130], np.uint8)})
    env.step(env.rand_action(env.reset()))
    assert env.variables["x"][0, :6].tolist() == [200, 3, 130, 1, 1, 1]


def writes_by_an_index(row):
    row.grid[row.order] = 0


def makes_a_list_after_a_draw(row):
    row.x[0] = row.random.choice(row.place)
    row.x[1:3] = [row.place[i] for i in range(2)]


def test_these_checks_allocate_nothing_and_the_line_that_does_is_named():
    for hook in counts_to_a_byte, writes_by_an_index:
        assert ".entry" in compile_for_cuda(small(hook, variables=START))
    with pytest.raises(ContractError, match=r"for i in range\(2\)\]\nThis line allocates"):
        compile_for_cuda(small(makes_a_list_after_a_draw, variables=START))


def test_an_options_default_may_have_any_strides():
    env = small(counts_to_a_byte, variables=START, options={"way": np.arange(3.0)[::-1]})
    env.reset()
    assert env.options["way"][0].tolist() == [2, 1, 0]
