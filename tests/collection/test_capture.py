"""Capture with no GPU: a stand-in replays the step's operations, and none of its Python."""

import pytest
import torch
from support import capture_cases as cases
from support.collected import CAPTURED, assert_same_batch
from support.host_gpu import host_gpu
from support.host_graph import host_graphs


@pytest.fixture
def graphs():
    with host_gpu(), host_graphs() as graphs:
        yield graphs


@pytest.mark.parametrize("name", CAPTURED)
def test_batches_are_the_eager_ones(name, graphs):
    cases.batches_are_the_eager_ones(name, "cpu")
    # So the step has no sync, and its state keeps its addresses, from one batch to the next too.
    assert graphs.made == 1 and graphs.replays > 2 * cases.STEPS


def test_changes_between_batches_are_seen(graphs):
    cases.changes_between_batches_are_seen("cpu")
    assert graphs.replays > 3 * cases.STEPS


def test_a_sampling_policy_draws_anew(graphs):
    cases.a_sampling_policy_draws_anew("cpu")


@pytest.mark.parametrize("at", [2, 11, 14, 20])
@pytest.mark.parametrize("name", ["lives and transforms", "kernel"])
def test_a_bad_action_stops_all_rows_at_its_step(name, at, graphs):
    cases.a_bad_action_stops_all_rows_at_its_step(name, at, "cpu")


@pytest.mark.parametrize("reason", cases.EAGER)
def test_what_cannot_be_captured_says_why_and_runs_eagerly(reason, graphs):
    cases.what_cannot_be_captured_says_why_and_runs_eagerly(reason, "cpu")
    assert not graphs.made


@pytest.mark.parametrize("name", ["lives and transforms", "tensor world"])
def test_a_tensor_envs_step_compiles_as_one_graph(name):
    torch.compiler.reset()
    (env, policy), (twin, _) = CAPTURED[name](), CAPTURED[name]()
    step = torch.compile(env.step_and_maybe_reset, fullgraph=True, backend="eager")
    data, expected = env.reset(), twin.reset()
    with torch.no_grad():
        for _ in range(9):
            transition, data = step(policy(data))
            wanted, expected = twin.step_and_maybe_reset(policy(expected))
            assert_same_batch(transition, wanted)
        data.set(env.action_key, torch.full_like(policy(data)[env.action_key], 99))
        with pytest.raises(RuntimeError, match="outside its spec"):
            step(data)
