"""Cases that `make test-slow` runs, in place of `make test`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(cases, *quick):
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]


def slow_among(cases, *slow_ones):
    return slow_except(cases, *(case for case in cases if case not in slow_ones))


def half_slow(count):
    """So many seeds."""
    return slow_except(range(count), *range(count // 2))
