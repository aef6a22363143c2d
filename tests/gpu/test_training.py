"""Collectors and learners with everything on the card."""

from functools import partial

import pytest
import torch
from support import Walk
from support.collected import greedy, spread
from torchrl.collectors import MultiSyncCollector

from baselines import mappo, qmix, runs
from gpu.twins import assert_same
from marl_envs import Collector

pytestmark = pytest.mark.filterwarnings("ignore:.*use_buffers")


def replayed(env, batch, device):
    """Step `env`, on the CPU, with a batch's actions, and compare all that it gives."""
    for step in batch.unbind(-1):
        data = env.current_input().update(step.select(*env.action_keys).cpu())
        expected = env.step_and_maybe_reset(data)[0]
        assert_same(step.select(*expected.keys(True, True)), expected, device)


def assert_ids_mark_episodes(batch):
    ids, ended = batch["collector", "traj_ids"], batch["next", "done"][:, :-1, 0]
    assert torch.equal(ids[:, 1:] != ids[:, :-1], ended) and ended.sum(1).min() >= 3
    assert len(ids.unique()) == len(ids) + ended.sum()


def test_the_policy_takes_over_from_random_frames(device):
    (env, policy), (cpu, _) = spread(device), spread()
    settings = {"capture": True} if device.type == "cuda" else {}
    collector = Collector(env, policy, frames_per_batch=35, init_random_frames=70, **settings)
    batch = torch.cat([collector.next() for _ in range(5)], 1)
    cpu.reset()
    replayed(cpu, batch, device)
    assert_ids_mark_episodes(batch)
    agrees = policy(batch.clone())["agent", "action"] == batch["agent", "action"]
    assert agrees[:, 14:].all() and agrees[:, :14].float().mean() < 0.5


@pytest.mark.filterwarnings("ignore:.*other processes share its ids")
def test_processes_on_one_card_share_their_ids(device):
    makers = [partial(Walk, 3, seed=seed, max_steps=5, device=device) for seed in (1, 2)]
    env = makers[0]()
    settings = {"frames_per_batch": 60, "collector_class": Collector, "cat_results": 0}
    collector = MultiSyncCollector(makers, greedy(env, next(iter(env.group_map))), **settings)
    try:
        assert_ids_mark_episodes(torch.cat([collector.next().clone() for _ in range(2)], 1))
    finally:
        collector.shutdown()


@pytest.mark.parametrize(
    ("kind", "own"), [(mappo.MAPPO, {}), (mappo.MAPPO, {"gru": True}), (qmix.QMIX, {})]
)
def test_a_baseline_learns_there_and_its_checkpoint_opens_on_the_cpu(kind, own, device, tmp_path):
    settings = kind.settings_for("mpe/simple_spread", device=str(device), frames=100_000, **own)
    with settings.make_env(settings.rows, 0) as env:
        learner = runs.start(kind, settings, env)
        before = learner.evaluate(learner.act, 500)["team_return"].mean().item()
        runs.train(learner, env, tmp_path)
    scores = [
        x.evaluate(partial(x.act, greedy=True), 500)["team_return"].mean().item()
        for x in (learner, runs.load(tmp_path, [kind]))
    ]
    assert scores[0] > before + 8 and scores[1] == pytest.approx(scores[0], abs=1)
