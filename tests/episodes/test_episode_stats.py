"""`EpisodeStats`, against figures worked out one step at a time."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torchrl.envs
from support import TwoAgentEnv, run
from support.faulty_envs import Count
from support.raid_env import Raid
from support.unlike_env import Unlike
from torchrl.collectors import Collector
from torchrl.data import Unbounded
from torchrl.record.loggers import CSVLogger

import marl_envs
from marl_envs import (
    EpisodeStats,
    InputError,
    ParallelEnv,
    ResetOptions,
    TransformedEnv,
    collect_episodes,
    make,
    transforms,
)
from marl_envs.testing import CountingEnv


def by_hand(data, group):
    """For each episode in `[row, time]`: the step that ended it, and its figures."""
    now, then = data[group], data["next", group]
    for row in range(len(data)):
        length = earned = alive = lives = cut = 0
        for time in range(data.shape[1]):
            living = now["alive"][row, time]
            length += 1
            earned += then["reward"][row, time].double().mean().item()
            alive += living.double().mean().item()
            lives += (living & then["done"][row, time]).double().mean().item()
            cut += (living & then["truncated"][row, time]).double().mean().item()
            if data["next", "done"][row, time]:
                truncated = data["next", "truncated"][row, time].item()
                yield time, (length, truncated, earned, alive, lives, cut)
                length = earned = alive = lives = cut = 0


def raid(size):
    return ResetOptions(Raid(size), {"length": lambda random: random.integers(1, 9)}, seed=0)


ENVS = {
    "deaths": (lambda: CountingEnv([2, 9, 5], 3, lifetimes=[1, 4, 9], max_steps=7), "agents"),
    "respawns": (
        lambda: CountingEnv([[4, 30], [1, 7]], 2, lifetimes=[3, 9], respawn=True),
        "agents",
    ),
    "one row": (lambda: CountingEnv(5, 2, lifetimes=[2, 9]), "agents"),
    "paid dead": (lambda: raid(3), "raiders"),
    "skirmish": (lambda: make("arena/skirmish", 3, seed=0, max_steps=17), "red"),
}


@pytest.mark.parametrize("kind", ENVS)
def test_episodes_are_followed_across_batches_of_any_length(kind):
    env, group = ENVS[kind][0](), ENVS[kind][1]
    data = env.rollout(40, break_when_any_done=False)
    episodes = list(by_hand(data.reshape(-1, 40), group))
    assert len(episodes) >= 6
    for length in 1, 3, 4, 40:
        stats = EpisodeStats(env)
        for start in range(0, 40, length):
            got = stats(data[..., start] if length == 1 else data[..., start : start + length])
            ended = [figures for time, figures in episodes if start <= time < start + length]
            if not ended:
                assert got == {"episodes": 0}
                continue
            *means, cut = np.mean(ended, 0)
            names = "length", "truncated", *(f"{group}/{x}" for x in ("return", "length", "lives"))
            assert got["episodes"] == len(ended)
            assert [got[name] for name in names] == pytest.approx(means)
            assert got[f"{group}/truncated"] == pytest.approx(cut / means[-1])


def test_a_logger_takes_the_teams_figures(tmp_path):
    env = Raid(2)
    env.set_reset_options({"length": [2, 3]})
    figures = EpisodeStats(env)(env.rollout(6, break_when_any_done=False))
    expected = {
        "episodes": 5,
        "length": 2.4,
        "raiders/return": 0.6,
        "raiders/raiders_0/return": 0.6,
        "guards[1]/return": 24,
        "team/return": 1.2,
        "info/won": 0.6,
        "info/place[1]": -2.4,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    CSVLogger("run", str(tmp_path)).log_metrics(figures, step=1)
    assert next(tmp_path.rglob("won.csv")).read_text().strip() == "1,0.6"


def batches(env, steps, count, **settings):
    rows = env.batch_size.numel()
    sizes = {"frames_per_batch": steps * rows, "total_frames": count * steps * rows}
    return Collector(env, env.rand_action, **sizes, **settings)


def lengths(stats, source):
    return [(x["episodes"], x.get("length")) for x in map(stats, source)]


@pytest.mark.filterwarnings("ignore:split_trajs=True")
def test_a_collectors_batches_may_be_flat_and_its_resets_are_seen():
    def env():
        return CountingEnv([3, 5], 2, lifetimes=[1, 9])

    expected = [(1, 3), (2, 4), (3, 11 / 3)]
    assert lengths(EpisodeStats(env()), batches(env(), 4, 3)) == expected
    flat = (x.reshape(-1) for x in batches(env(), 4, 3))
    assert lengths(EpisodeStats(env()), flat) == expected
    assert lengths(EpisodeStats(env()), batches(env(), 4, 3, split_trajs=True)) == expected
    restarting = batches(env(), 4, 3, reset_at_each_iter=True)
    assert lengths(EpisodeStats(env()), restarting) == [(1, 3)] * 3


def test_a_plain_env_whose_agent_is_always_done():
    stats = EpisodeStats(TwoAgentEnv(4))
    got = [stats(batch) for batch in batches(TwoAgentEnv(4), 3, 3)]
    assert [x.get("agent/return") for x in got] == [None, 4, 4]


def test_with_is_init_only_episodes_that_were_seen_whole_count():
    env = TransformedEnv(CountingEnv([3, 5]), transforms.InitTracker())
    stats, rollout = EpisodeStats(env), partial(env.rollout, break_when_any_done=False)
    assert lengths(stats, [rollout(7)[:, 1:]]) == [(1, 3)]
    assert lengths(stats, [rollout(5)]) == [(2, 4)]


def test_reset_forgets_the_episodes_under_way():
    env = CountingEnv([3, 5])
    stats = EpisodeStats(env)
    stats(env.rollout(2))
    stats.reset()
    assert lengths(stats, [env.rollout(3)]) == [(1, 3)]


def test_padding_and_rows_that_wait_are_no_steps():
    env = CountingEnv([2, 3, 7], 2)
    whole = [collect_episodes(env, episodes=6, padded=padded) for padded in (True, False)]
    assert lengths(EpisodeStats(env), whole) == [(6, 19 / 6)] * 2
    assert lengths(EpisodeStats(env), [env.rollout(9, break_when_all_done=True)]) == [(3, 4)]
    data = env.rand_action(env.reset())
    steps = [env.step_rows(data, rows) for rows in ([0], [1, 2], [0])]
    assert lengths(EpisodeStats(env), steps) == [(0, None), (0, None), (1, 2)]


def test_unlike_agents():
    env = Unlike([2, 3])
    data = env.rollout(6, break_when_any_done=False)
    earned = data["next", "pair"][..., 1]["reward"].sum().item()
    assert EpisodeStats(env)(data)["pair/pair_1/return"] == pytest.approx(earned / 5)


def test_a_faulted_episode_is_passed_over(closing):
    env = closing(ParallelEnv(2, lambda: Count(4), on_failure="restart", mp_start_method="fork"))
    env.arm(env.pid()[1], "raises", 3)
    steps = [transition for transition, _ in run(env, 8)]
    assert steps[2]["next", "faulted"].any()
    halves = torch.stack(steps[:2], 1), torch.stack(steps[2:], 1)
    assert lengths(EpisodeStats(env), halves) == [(0, None), (3, 4)]


def test_a_nan_spoils_only_its_own_episode():
    env = CountingEnv([2])
    data = env.rollout(4, break_when_any_done=False)
    data["next", "agents", "reward"][0, 0] = torch.nan
    stats = EpisodeStats(env)
    assert np.isnan(stats(data[:, :3])["agents/return"])
    assert stats(data[:, 3:])["agents/return"] == 2


def test_batches_that_cannot_be_read_are_refused():
    env = CountingEnv([2, 3])
    data, (collected,) = env.rollout(6, break_when_any_done=False), batches(env, 6, 1)
    for batch, message in (
        (data.reshape(-1), "before you reshape it"),
        (collected.transpose(0, 1), "not together"),
        (data.exclude("next"), 'with "next"'),
        (data.exclude(("next", "agents", "reward")), "has no .*'reward'"),
    ):
        with pytest.raises(InputError, match=message):
            EpisodeStats(env)(batch)


marked = pytest.mark.filterwarnings("ignore:A collector's set_truncated")


def deaths():
    return CountingEnv([3, 4, 9], 2, lifetimes=[1, 9], max_steps=6)


MARKED = {
    "deaths": deaths,
    "flat keys": lambda: make("gymnasium/CartPole-v1", 2, seed=0, max_steps=4),
    "in TorchRL's wrapper": lambda: torchrl.envs.TransformedEnv(deaths()),
    "a plain env in our wrapper": lambda: TransformedEnv(TwoAgentEnv(4)),
}


@marked
@pytest.mark.parametrize("collector", [Collector, marl_envs.Collector])
@pytest.mark.parametrize("kind", MARKED)
def test_set_truncated_changes_no_figure(kind, collector):
    def figures(set_truncated):
        torch.manual_seed(0)
        env = MARKED[kind]()
        size = 3 * env.batch_size.numel()
        source = collector(env, env.rand_action, frames_per_batch=size, set_truncated=set_truncated)
        stats, data = EpisodeStats(env), [source.next().clone() for _ in range(5)]
        assert all(x["next", "truncated"][..., -1, :].all() for x in data) == set_truncated
        return [stats(x) for x in data]

    expected = figures(False)
    assert figures(True) == expected and sum(x["episodes"] for x in expected) >= 3


@marked
def test_set_truncated_ends_the_episodes_that_the_collector_resets():
    env = deaths()
    source = batches(env, 4, 2, set_truncated=True, reset_at_each_iter=True)
    got = [(x["episodes"], x["length"], x["truncated"]) for x in map(EpisodeStats(env), source)]
    assert got == [(4, 3, 0.5)] * 2


@marked
def test_set_truncated_in_a_buffer_that_another_process_shares():
    env = deaths()
    source = iter(batches(env, 3, 4, set_truncated=True, return_same_td=True, use_buffers=True))
    theirs, stats = next(source).apply(torch.Tensor.share_memory_), EpisodeStats(env)
    got = [stats(theirs)] + [stats(theirs) for _ in source]
    assert [x["episodes"] for x in got] == [1, 3, 2, 3]


def test_set_truncated_on_a_plain_env_is_refused():
    env = TwoAgentEnv(4).add_truncated_keys()
    source = batches(env, 3, 2, set_truncated=True)
    first = source.next()
    with pytest.raises(InputError, match=r"give it marl_envs\.TransformedEnv"):
        EpisodeStats(env)(first)

    elsewhere = EpisodeStats(TwoAgentEnv(4).add_truncated_keys())
    with pytest.warns(UserWarning, match="Every row is truncated"):
        elsewhere(first)


def test_an_episode_that_goes_on_after_its_end_is_noticed():
    env = deaths()
    source = batches(env, 2, 2)
    first, second = source.next().clone(), source.next()
    for name in "done", "truncated":  # as a collector with no env of ours leaves them
        first["next", name][:, -1] = True
    stats = EpisodeStats(env)
    stats(first)
    with pytest.raises(InputError, match="goes on in this one"):
        stats(second)

    stats.reset()
    stats(batches(deaths(), 3, 1).next())
    with pytest.warns(UserWarning, match="from another collector"):
        stats(batches(deaths(), 3, 1).next())


@pytest.mark.parametrize("name", ["mask", "episode"])
def test_an_envs_own_entry_does_not_make_single_steps_pass_for_whole_episodes(name):
    primer = torchrl.envs.TensorDictPrimer({name: Unbounded(2)}, expand_specs=True)
    env = TransformedEnv(CountingEnv([3, 5, 7]), primer)
    figures = map(EpisodeStats(env), (step for step, _ in run(env, 7)))
    assert [x["length"] for x in figures if x["episodes"]] == [3, 5, 3, 7]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_rollouts_marks_are_endings_only_if_a_reset_follows(goes_on):
    env = TransformedEnv(CountingEnv([10, 10]), transforms.InitTracker())
    stats, data = EpisodeStats(env), env.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            batch = env.rollout(4, auto_reset=False, tensordict=data, set_truncated=True)
            stats(batch)
            data = env.current_input() if goes_on else env.step_mdp(batch[..., -1])
    assert ["count pieces of episodes" in str(x.message) for x in caught] == [True] * goes_on
