"""The collector's real CUDA graphs, against its eager loop on the same card."""

import pytest
import torch
from support import Walk
from support import capture_cases as cases
from support.collected import CAPTURED, sampling

from marl_envs import Collector


@pytest.fixture(autouse=True)
def _needs_cuda(device):
    if device.type != "cuda":
        pytest.skip("only CUDA has graphs")


@pytest.mark.parametrize("name", CAPTURED)
def test_batches_are_the_eager_ones(name, device):
    cases.batches_are_the_eager_ones(name, device)


def test_changes_between_batches_are_seen(device):
    cases.changes_between_batches_are_seen(device)


def test_attributes_are_as_eager_steps_leave_them(device):
    cases.attributes_are_as_eager_steps_leave_them(device)


def test_a_cache_of_weights_follows_them(device):
    cases.a_cache_of_weights_follows_them(device)


def test_a_tanh_normal_policy_is_captured(device):
    cases.a_tanh_normal_policy_is_captured(device)


@pytest.mark.parametrize("name", cases.CHANGES_OF_TENSORS)
def test_a_policy_may_change_its_inputs_tensors(name, device):
    cases.a_policy_may_change_its_inputs_tensors(name, device)


def test_a_sampling_policy_draws_anew(device):
    cases.a_sampling_policy_draws_anew(device)


@pytest.mark.parametrize("at", [2, 11, 14, 20])
@pytest.mark.parametrize("name", ["lives and transforms", "kernel"])
def test_a_bad_action_stops_all_rows_at_its_step(name, at, device):
    cases.a_bad_action_stops_all_rows_at_its_step(name, at, device)


@pytest.mark.parametrize("reason", cases.EAGER)
def test_what_cannot_be_captured_says_why_and_runs_eagerly(reason, device):
    cases.what_cannot_be_captured_says_why_and_runs_eagerly(reason, device)


def test_a_capture_that_fails_leaves_the_stream_and_the_generator_usable(device):
    env, stream = Walk(3, seed=1, device=device), torch.cuda.current_stream(device)

    def policy(data):
        torch.cuda.synchronize(device)  # No operation of torch's, so the audit doesn't see it.
        return sample(data)

    sample = sampling(env, "walkers")
    collector = Collector(env, policy, frames_per_batch=24)
    with pytest.warns(UserWarning, match="can't be captured"):
        actions = [collector.next()["walkers", "action"] for _ in range(2)]
    assert not torch.equal(*actions) and torch.cuda.current_stream(device) == stream
