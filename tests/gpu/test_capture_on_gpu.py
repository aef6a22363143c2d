"""The collector's real CUDA graphs, against its eager loop on the same card."""

import pytest
from support import capture_cases as cases
from support.collected import CAPTURED


@pytest.fixture(autouse=True)
def _needs_cuda(device):
    if device.type != "cuda":
        pytest.skip("only CUDA has graphs")


@pytest.mark.parametrize("name", CAPTURED)
def test_batches_are_the_eager_ones(name, device):
    cases.batches_are_the_eager_ones(name, device)


def test_changes_between_batches_are_seen(device):
    cases.changes_between_batches_are_seen(device)


def test_a_sampling_policy_draws_anew(device):
    cases.a_sampling_policy_draws_anew(device)


@pytest.mark.parametrize("at", [2, 11, 14, 20])
@pytest.mark.parametrize("name", ["lives and transforms", "kernel"])
def test_a_bad_action_stops_all_rows_at_its_step(name, at, device):
    cases.a_bad_action_stops_all_rows_at_its_step(name, at, device)


@pytest.mark.parametrize("reason", cases.EAGER)
def test_what_cannot_be_captured_says_why_and_runs_eagerly(reason, device):
    cases.what_cannot_be_captured_says_why_and_runs_eagerly(reason, device)
