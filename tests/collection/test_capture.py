"""Capture with no GPU: a stand-in replays the step's operations, and none of its Python."""

import pytest
import torch
from support import Walk
from support import capture_cases as cases
from support.collected import CAPTURED, assert_same_batch
from support.host_gpu import HostDriver, host_gpu
from support.host_graph import host_graphs
from support.small_kernel import small

from marl_envs import Collector, ContractError, TransformedEnv
from marl_envs.transforms import AgentTransform, NormalizeObservation, StepCounter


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


@pytest.mark.parametrize(
    "case",
    [
        cases.attributes_are_as_eager_steps_leave_them,
        cases.a_cache_of_weights_follows_them,
        cases.a_tanh_normal_policy_is_captured,
    ],
)
def test_one_graph_serves_all_batches(case, graphs):
    case("cpu")
    assert graphs.made == 1 and graphs.replays > cases.STEPS


@pytest.mark.parametrize("steps", [2, 3, 12])
def test_a_reset_before_each_batch_needs_no_new_graph(steps, graphs):
    captured, eager = (
        Collector(
            *CAPTURED["tensors"](), frames_per_batch=6 * steps, reset_at_each_iter=True, capture=x
        )
        for x in (True, False)
    )
    for _ in range(12):
        cases.assert_next_alike(captured, eager)
    assert graphs.made == (steps > 2)


@pytest.mark.parametrize("name", cases.CHANGES_OF_TENSORS)
def test_a_policy_may_change_its_inputs_tensors(name, graphs):
    cases.a_policy_may_change_its_inputs_tensors(name, "cpu")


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


def sync():
    if HostDriver.graph is not None:
        raise RuntimeError("not permitted when stream is capturing")


def assert_goes_on_eagerly(case):
    both = list(cases.collectors(case, "auto"))
    with pytest.warns(UserWarning, match="not permitted"):
        for _ in range(3):
            cases.assert_next_alike(*both)


@pytest.mark.parametrize("name", ["lives and transforms", "kernel"])
def test_a_capture_that_fails_inside_the_env_goes_on_eagerly(name, graphs):
    class Syncs(AgentTransform):
        def on_step(self, agents, last):
            sync()
            return {}

    def case():
        env, policy = CAPTURED[name]()
        return TransformedEnv(env, Syncs()), policy

    assert_goes_on_eagerly(case)


def test_a_capture_that_fails_in_a_hook_beneath_a_transform_goes_on_eagerly(graphs):
    class Syncs(Walk):
        def observe(self):
            sync()
            return super().observe()

    def case():
        return cases.plain(TransformedEnv(Syncs(3, seed=1), StepCounter(4)))

    assert_goes_on_eagerly(case)


def test_a_capture_that_fails_with_half_a_change_made_raises(graphs):
    class Delays(Walk):
        def on_step(self, actions):
            self.queue.append(self.position + 0)
            sync()
            self.position = self.queue.pop(0)
            return super().on_step(actions)

    env, policy = cases.plain(Delays(3, seed=1))
    env.queue = [torch.zeros(3, 3)]
    with pytest.raises(ContractError, match=r"Delays.queue.1 changed.*capture=False"):
        Collector(env, policy, frames_per_batch=36).rollout()


def test_what_a_trainer_keeps_beside_its_policy_needs_no_new_graph(graphs):
    class Trainer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            env, self.policy = cases.plain(Walk(3, seed=1))
            self.collector = Collector(env, self.act, frames_per_batch=36, capture=True)

        def act(self, data):
            return self.policy(data)

    trainer = Trainer()
    for _ in range(5):
        trainer.score = trainer.collector.next()["next", "walkers", "reward"].mean()
    assert graphs.made == 1 and graphs.replays > 45


def trapped(row):
    if row.a.action[0] == 2:
        raise KeyError("trap")


def test_a_batch_with_a_bad_action_and_a_hooks_error_leaves_the_next_sound(graphs):
    env, calls = TransformedEnv(small(trapped), StepCounter(5)), torch.zeros((), dtype=torch.long)

    def policy(data):
        calls.add_(1)
        action = 9 * (calls == 17) + 2 * (calls == 19)
        return data.set(("a", "action"), action.expand(3, 2).clone())

    collector = Collector(env, policy, frames_per_batch=3 * cases.STEPS, capture=True)
    with pytest.raises(KeyError, match="trap"):
        for _ in range(3):
            collector.rollout()
    collector.reset()
    assert not collector.rollout()["a", "action"].any()


def test_text_is_kept_and_a_single_row_may_have_a_sliced_output(graphs):
    with pytest.warns(UserWarning, match="writes text"):
        batch = next(cases.collectors(lambda: cases.talking(Walk(3)), "auto")).rollout()
    assert batch["says"] == [["hello"] * cases.STEPS] * 3

    def case():
        env, policy = cases.plain(Walk(1, seed=1, max_steps=5))
        return env, lambda data: policy(data).set("x", data["walkers", "logits"][:, 0, 0])

    cases.assert_next_alike(*cases.collectors(case))


def test_a_normalisers_saved_statistics_stay_as_they_were(graphs):
    normaliser = NormalizeObservation()
    collector = next(cases.collectors(lambda: cases.plain(TransformedEnv(Walk(3), normaliser))))
    collector.rollout()
    (saved,) = normaliser.get_extra_state().values()
    count = saved["count"].clone()
    collector.rollout()
    assert graphs.replays and torch.equal(saved["count"], count)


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
