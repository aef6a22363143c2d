"""The tutorials do what they say, and short forms of the learning benchmark really learn."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import marl_envs
from benchmarks import learning, learning_report, learning_runs
from marl_envs.testing import CountingEnv
from tutorials import (
    bring_your_own,
    compile_an_env,
    mappo,
    partial_resets,
    reinforce,
    self_play,
    use_collectors,
    write_an_env,
)

FOLDER = Path(mappo.__file__).parent


def test_the_index_lists_every_tutorial_and_each_is_tested_here():
    scripts = {path.stem for path in FOLDER.glob("[!_]*.py")}
    index = (FOLDER / "README.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\]\((\w+)\.py\)", index)) == scripts
    assert all(f"{name}.main(" in Path(__file__).read_text(encoding="utf-8") for name in scripts)


def test_a_walker_stays_out_from_its_fall_until_the_episode_ends():
    *walkers, episode = write_an_env.main().values()
    episodes = [match.span() for match in re.finditer(r"-*[xt]", episode)]
    assert {episode[end - 1] for _, end in episodes} == {"x", "t"}
    for start, end in episodes:
        lives = [line[start:end] for line in walkers]
        assert all(re.fullmatch(r"-*(x *|t)", life) for life in lives)
        assert (episode[end - 1] == "x") == all("x" in life for life in lives)
    assert any(" " in line for line in walkers)


def test_the_compiled_env_is_the_same_env():
    difference, _ = compile_an_env.main()
    assert difference < 1e-4


def test_the_comparison_of_two_envs_sees_a_difference(closing):
    envs = (closing(write_an_env.Tightrope(4, seed=seed)) for seed in (0, 1))
    assert compile_an_env.largest_difference(*envs) > 0.1


def test_only_the_faulty_wrapper_resets_more_than_was_asked():
    ages, runs = partial_resets.main()
    assert list(ages.values()) == [
        [[3, 3], [3, 3], [3, 3]],
        [[3, 3], [3, 3], [3, 3]],
        [[3, 3], [0, 0], [3, 3]],
        [[3, 3], [0, 0], [0, 3]],
    ]
    short, long = "0 1 2 3|0 1 2 3|0 1", "0 1 2 3 4 5|0 1 2 3"
    assert runs.pop("the faulty wrapper") == [short, "0 1 2 3 0 1 2 3 0 1"]
    assert list(runs.values()) == [[short, long]] * 3


def test_a_collector_fills_a_buffer_with_the_living_and_numbers_episodes():
    batch, buffer, ids = use_collectors.main()
    assert batch["walkers"].shape == (2, 4, 20, 3) and not batch["walkers", "alive"].all()
    stored = buffer[:]
    assert 480 < len(stored) < 3 * 480 and stored["alive"].all()
    assert torch.equal(stored["next", "reward"] == 0, stored["next", "terminated"])
    assert ids["marl_envs.SerialEnv"] == [[0, 0, 0, 0, 2, 2, 2, 2], [1, 1, 1, 1, 1, 1, 3, 3]]
    assert len(set(ids["torchrl.envs.SerialEnv"][1][:6])) > 1  # within one episode


def test_adapted_envs_keep_last_observations_and_each_agents_return():
    poles, candles = bring_your_own.main()
    fell = poles["next", "terminated"][:, :-1, 0]
    assert fell.sum() > 8 and (poles["next", "reward"] == 1).all()
    assert poles["next", "observation"][:, :-1][fell][:, 2].abs().rad2deg().min() > 12
    assert poles["observation"][:, 1:][fell].abs().max() <= 0.05
    scores = candles["groups"]["candle"]["agents"].values()
    assert [score["episode_return"]["mean"] for score in scores] == [4, 8, 12]


def team_return(evaluation, group):
    return evaluation["groups"][group]["episode_return"]


def test_reinforce_learns_to_stay_on_the_rope():
    random, trained = (team_return(result, "walkers") for result in reinforce.main(updates=16))
    assert random["high"] < 10 and trained["low"] > 45


def test_self_play_beats_its_first_self(tmp_path):
    table = self_play.main(generations=2, updates=4, picture=tmp_path / "table.png")
    assert table.table["self 2"]["self 0"].low > 0 and (tmp_path / "table.png").exists()
    assert table.ratings["self 2"] > table.ratings["self 0"]


SHORT = {
    "mpe/simple_spread": {"iterations": 10},
    "vmas/navigation": {"iterations": 8, "rows": 256, "steps": 12, "max_steps": 24},
    "arena/skirmish": {"iterations": 5, "rows": 32, "max_steps": 50},
}


@pytest.mark.parametrize("task", ["vmas/navigation", "arena/skirmish"])
def test_a_short_mappo_run_beats_the_random_policy(task):
    settings = replace(mappo.TASKS[task], **SHORT[task])
    random, trained = (team_return(x, settings.group) for x in mappo.main(task, settings, 0, 128))
    assert trained["low"] > random["high"]


def shorten(monkeypatch, task, **changes):
    monkeypatch.setitem(mappo.TASKS, task, replace(mappo.TASKS[task], **changes))


def run_benchmark(folder, *words):
    places = ["--results", str(folder), "--picture", str(folder / "curves.png")]
    return learning.main([*words, "--seeds", "0", *places])


def test_the_benchmark_learns_simple_spread_and_mpe2_agrees(monkeypatch, tmp_path, capsys):
    task = "mpe/simple_spread"
    shorten(monkeypatch, task, **SHORT[task])
    assert run_benchmark(tmp_path, "curves", "--tasks", task, "--episodes", "150") == 0
    (run,) = learning.load(tmp_path, "curves")
    assert run["trained"]["low"] > run["random"]["high"] < run["mpe2"]["low"]
    assert [point["frames"] for point in run["curve"]] == [8192 * i for i in range(11)]
    printed = capsys.readouterr().out

    assert run_benchmark(tmp_path, "report") == 0
    assert capsys.readouterr().out == printed
    with Image.open(tmp_path / "curves.png") as picture:
        assert (31, 119, 180) in [colour for _, colour in picture.convert("RGB").getcolors(10**5)]

    # Either claim alone fails the command.
    (path,) = tmp_path.glob("*.json")
    for spoilt in {"random": run["trained"]}, {"mpe2": run["random"]}:
        path.write_text(json.dumps(run | spoilt), encoding="utf-8")
        assert run_benchmark(tmp_path, "report") == 1
        assert "MISSED" in capsys.readouterr().out


@pytest.mark.parametrize("task", learning_runs.PEERS)
def test_a_timed_run_is_the_run_of_the_curve_and_the_peer_runs_too(task, monkeypatch, tmp_path):
    shorten(monkeypatch, task, iterations=2, rows=8, steps=4, max_steps=3, minibatches=1)
    run_benchmark(tmp_path, "curves", "timing", "--tasks", task, "--episodes", "8")
    (run,), (times,) = (learning.load(tmp_path, part) for part in ("curves", "timing"))
    assert times["ours"]["trained"] == run["trained"]  # Evaluating on the way changes nothing.
    assert all(0 < times[env]["collecting"] < times[env]["total"] for env in ("ours", "peer"))
    assert "`VmasEnv`" in learning_report.times_table([times])


@pytest.mark.parametrize("words", [["report"], ["curve"], ["--episodes", "1"]])
def test_the_benchmark_refuses_what_it_cannot_do(words, tmp_path):
    with pytest.raises(SystemExit) as refusal:
        run_benchmark(tmp_path, *words)
    assert refusal.value.code


def untrained(env, group, steps):
    settings = mappo.Settings(group, 0, iterations=1, rows=env.batch_size[0], steps=steps)
    learner = mappo.Learner(env, settings)
    (batch,) = mappo.collect(env, learner.actor, settings)
    return learner, batch


@pytest.fixture(scope="module")
def skirmish():
    torch.manual_seed(0)
    return untrained(marl_envs.make("arena/skirmish", 8, seed=0, max_steps=60), "red", 130)


@pytest.fixture
def respawning_at_once():
    """Here no absent step lies between two lives, so only the agents' flags can part them."""
    env = CountingEnv([99, 99], n_agents=2, lifetimes=[3, 99], respawn=True, max_steps=7)
    return untrained(env, "agents", 16)


def gradient(learner, batch):
    with torch.no_grad():
        batch = learner.advantages(batch.clone())
    loss = learner.total_loss(batch.reshape(-1))
    parts = torch.autograd.grad(loss, list(learner.loss.parameters()))
    return torch.cat([part.flatten() for part in parts])


def scrambled(batch, agents):
    batch = batch.clone()
    batch["red", "action_mask"][agents] = True
    batch["red", "action"][agents] = 3
    batch["red", "action_log_prob"][agents] = -2.0
    batch["red", "observation"][agents] = 7
    batch["next", "red", "observation"][agents] = 9
    batch["next", "red", "reward"][agents] = 100.0
    return batch


def test_dead_agents_data_changes_no_gradient_and_living_agents_data_does(skirmish):
    learner, batch = skirmish
    dead = ~batch["red", "alive"].squeeze(-1)
    assert dead.sum() > 100
    expected = gradient(learner, batch)
    assert torch.equal(gradient(learner, scrambled(batch, dead)), expected)

    one_living = torch.zeros_like(dead)
    one_living[0, 0, 0] = True
    assert not torch.allclose(gradient(learner, scrambled(batch, one_living)), expected)


def test_more_dead_agents_dilute_no_gradient(skirmish):
    learner, batch = skirmish
    graveyard = batch.clone()
    graveyard["red", "alive"][:] = False
    both = torch.cat([batch, graveyard])
    torch.testing.assert_close(gradient(learner, both), gradient(learner, batch))


@pytest.mark.parametrize("world", ["skirmish", "respawning_at_once"])
def test_advantages_stop_with_a_life_and_bootstrap_at_a_time_limit(world, request):
    learner, batch = request.getfixturevalue(world)
    with torch.no_grad():
        batch = learner.advantages(batch.clone())
    group, gamma = learner.settings.group, learner.settings.gamma
    now, then = batch[group], batch["next", group]
    died = now["alive"] & then["terminated"]
    timed_out = now["alive"] & then["truncated"] & ~died
    assert died.any() and timed_out.any() and then["value"][timed_out].all()

    target = now["value_target"]
    torch.testing.assert_close(target[died], then["reward"][died])
    one_step = then["reward"] + gamma * then["value"]
    torch.testing.assert_close(target[timed_out], one_step[timed_out])

    for advantages, alive in zip(now["advantage"].unbind(-2), now["alive"].unbind(-2), strict=True):
        assert advantages[alive].mean().item() == pytest.approx(0, abs=1e-4)
        assert advantages[alive].std().item() == pytest.approx(1, abs=1e-4)
