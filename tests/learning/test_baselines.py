"""MAPPO and QMIX: their targets against values worked out by hand, and short runs that learn."""

import copy
import csv
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import pytest
import torch
from torchrl.data import Binary, Categorical, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type

import marl_envs
from baselines import plot, references, runs
from baselines.command import command
from baselines.mappo import MAPPO
from baselines.qmix import QMIX
from baselines.references import play_in_reference
from baselines.team import Player, Team, at_random
from baselines.trained import Trained
from marl_envs import Group, InputError, MultiAgentEnv

LENGTHS, LIMIT, STEPS = (3, 4, 9, 5), 5, 17  # One row is truncated, and one ends both ways.


class March(MultiAgentEnv):
    """Agent 0 of three dies on step 2, and then observes `junk`. Step `t` pays `t + i` to `i`."""

    def __init__(self, junk=0.0, turns=False):
        group = Group(3, Unbounded(1), Categorical(4), takes_turns=turns, action_mask=True)
        super().__init__({"team": group}, len(LENGTHS), max_steps=LIMIT)
        self.junk, self.turns = junk, turns

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        t, i = self.steps[:, None], torch.arange(3)
        team = {"reward": t + i, "terminated": (t == 2) & (i == 0)}
        return {"team": team, "terminated": self.steps == torch.tensor(LENGTHS)}

    def observe(self):
        t, i = self.steps[:, None], torch.arange(3)
        dead = (t >= 2) & (i == 0)
        legal = ~dead[..., None] & (torch.arange(4) != t[..., None] % 4)
        team = {"observation": torch.where(dead, self.junk, 10 * t + i + 1), "action_mask": legal}
        return {"team": team | ({"acting": t % 2 + 1 == i} if self.turns else {})}


def seen_at(t):
    """What the learners should see after `t` steps of an episode."""
    return [0 if t >= 2 and i == 0 else 10 * t + i + 1 for i in range(3)]


def pay_at(t):
    return [0 if t > 2 and i == 0 else t + i for i in range(3)]


def clock(row):
    """For each step of a row: its number in the episode, whether it terminates, and if it ends."""
    length = min(LENGTHS[row], LIMIT)
    numbers = [step % length + 1 for step in range(STEPS)]
    return [(t, t == LENGTHS[row], t == length) for t in numbers]


def played(kind, env, **settings):
    torch.manual_seed(0)
    learner = kind(Team(env), kind.Settings(env="", **settings))
    return learner, Player(env, learner.team, learner.team_reward).play(learner.act, STEPS)


@pytest.mark.parametrize("team_reward", [True, False])
def test_mappos_advantages_at_deaths_and_time_limits(team_reward):
    learner, steps = played(MAPPO, March(junk=99), team_reward=team_reward, gamma=0.8)
    learner.value = lambda x: x["state"].sum(-1, True) if team_reward else x["state"]
    found = learner.estimate(steps)["advantage"]
    join = (lambda x: [sum(x)]) if team_reward else list
    for row in range(len(LENGTHS)):
        for i in range(found.shape[-1]):
            mortal, expected, later = i == 0 and not team_reward, [], 0
            for t, terminated, done in reversed(clock(row)):
                dies = mortal and t == 2
                future = 0 if terminated or dies else join(seen_at(t))[i]
                error = join(pay_at(t))[i] + 0.8 * future - join(seen_at(t - 1))[i]
                later = 0 if mortal and t > 2 else error + 0.8 * 0.9 * later * (not (done or dies))
                expected.insert(0, later)
            assert found[:, row, i].tolist() == pytest.approx(expected, abs=1e-4)


def test_qmixs_targets_at_deaths_and_time_limits():
    learner, steps = played(QMIX, March(junk=99), gamma=0.8)
    learner.target.forward = lambda x, _: (x["observation"][..., 0] * x["acts"]).sum(-1, True)
    found = learner.targets(steps)[..., 0]
    for row in range(len(LENGTHS)):
        expected = [sum(pay_at(t)) + 0.8 * sum(seen_at(t)) * (not x) for t, x, _ in clock(row)]
        assert found[:, row].tolist() == pytest.approx(expected)


KINDS = [(MAPPO, {}), (MAPPO, {"team_reward": False}), (MAPPO, {"gru": True}), (QMIX, {})]


@pytest.mark.parametrize(("kind", "settings"), KINDS, ids=str)
def test_what_the_dead_see_and_what_the_idle_do_changes_no_weight(kind, settings):
    def weights(junk=0.0, meddle=lambda steps: None):
        learner, steps = played(kind, March(junk, turns=True), **settings)
        legal = steps["now", "legal"].gather(-1, steps["action"][..., None])[..., 0]
        assert legal[steps["now", "alive"]].all()
        meddle(steps)
        learner.update(steps)
        return torch.cat([x.flatten() for x in learner.parameters()])

    def change_actions(steps, acts):
        steps["action"] = (steps["action"] + (steps["now", "acts"] == acts)) % 4

    usual = weights()
    assert torch.equal(weights(junk=float("nan")), usual)
    assert torch.equal(weights(meddle=partial(change_actions, acts=False)), usual)
    assert not torch.equal(weights(meddle=partial(change_actions, acts=True)), usual)


@pytest.mark.parametrize("gru", [False, True])
def test_mappos_two_threads_learn_what_one_adam_does_on_the_sum_of_the_losses(gru):
    learner, steps = played(MAPPO, March(), gru=gru, minibatches=2)
    model, _ = played(MAPPO, March(), gru=gru, minibatches=2)
    adam = torch.optim.Adam(model.parameters(), 2e-3, eps=1e-5)
    for seed in range(3):
        torch.manual_seed(seed)
        learner.update(steps)
        model.standardize(batch := model.estimate(steps))
        batch = batch if gru else batch.reshape(1, -1)
        torch.manual_seed(seed)
        for chosen in (x for _ in range(3) for x in torch.randperm(batch.shape[1]).chunk(2)):
            part = batch[:, chosen]
            adam.zero_grad()
            (model.policy_losses(part)[0] + model.value_losses(part)[0]).backward()
            for network in model.actor, model.critic:
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            adam.step()
    torch.testing.assert_close(learner.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    saved, expected = (x.state_dict()["state"] for x in (learner.optimizer, adam))
    torch.testing.assert_close(saved, expected, atol=1e-3, rtol=1e-3)


def test_the_gru_replays_what_it_played_across_batches_episodes_and_deaths():
    env = March()
    learner = MAPPO(Team(env), MAPPO.Settings(env="", gru=True))
    learner.actor.last.weight.data *= 100
    player = Player(env, learner.team, True)
    for _ in range(3):
        batch = learner.estimate(player.play(learner.act, 7))
        inputs = batch["observation"], batch["legal"], batch["memory"][0], batch["remembers"]
        again = learner.actor(*inputs)[0].gather(-1, batch["action"][..., None])[..., 0]
        torch.testing.assert_close(again, batch["log_prob"])
        starts = batch["observation"][..., 1, 0] == 2
        assert not batch["memory"][starts].any() and batch["memory"][~starts][:, 1].all()


def test_an_evaluation_counts_one_episode_of_each_row():
    env = March()
    episodes = Player(env, Team(env), True).first_episodes(at_random)
    assert episodes["length"].tolist() == [3, 4, 5, 5]
    returns = [sum(sum(pay_at(t + 1)) for t in range(length)) for length in (3, 4, 5, 5)]
    assert episodes["team_return"].tolist() == returns


class Gambit(MultiAgentEnv):
    """The team wins on step 3 if agent 0 chose to die on step 1, and agent 1 then names the cue.

    Staying alive pays agent 0 a little. With `forgets`, the cue is shown only at the start.
    """

    def __init__(self, batch_size, seed=None, device=None, forgets=False):
        group, info = Group(2, Unbounded(2), Categorical(2)), {"won": Binary(1, dtype=torch.bool)}
        super().__init__({"team": group}, batch_size, seed=seed, device=device, info=info)
        self.forgets, self.cue = forgets, torch.zeros(self.batch_size, dtype=torch.long)
        self.won = self.cue.bool()

    def on_reset(self, mask):
        self.cue = torch.where(mask, torch.randint_like(self.cue, 2), self.cue)
        self.won = self.won & ~mask

    def on_step(self, actions):
        first, last = actions["team"].unbind(-1)
        alive, dies = self.alive["team"][:, 0], (self.steps == 1) & (first == 1)
        self.won = (self.steps == 3) & ~alive & (last == self.cue)
        reward = torch.stack([0.05 * (alive & ~dies), self.won], -1)
        team = {"reward": reward, "terminated": torch.stack([dies, dies & False], -1)}
        return {"team": team, "terminated": self.steps == 3}

    def observe(self):
        cue = (2 * self.cue - 1) * ((self.steps == 0) | (not self.forgets))
        seen = torch.stack([self.steps, cue], -1)[:, None].expand(-1, 2, -1)
        return {"team": seen, "info": {"won": self.won}}


marl_envs.register("test/gambit", Gambit)
QUICK = {"rows": 64, "steps": 6, "frames": 6_000, "width": 16}


def trained(kind, id, **settings):
    settings = kind.settings_for(id, **settings)
    with settings.make_env(settings.rows, settings.seed) as env:
        learner = runs.start(kind, settings, env)
        assert list(runs.iterations(learner, env))
    return learner


@pytest.mark.parametrize(
    ("kind", "settings", "wins"),
    [
        (MAPPO, {}, 1),
        (MAPPO, {"team_reward": False}, 0),
        (MAPPO, {"options": {"forgets": True}}, 0.5),
        (MAPPO, {"options": {"forgets": True}, "gru": True}, 1),
        (QMIX, {"batch": 64, "tau": 0.2}, 1),
    ],
    ids=str,
)
def test_a_sacrifice_needs_the_teams_reward_and_a_cue_a_memory(kind, settings, wins):
    few = {"minibatches": 2} if kind is MAPPO else {}
    learner = trained(kind, "test/gambit", learning_rate=0.02, **QUICK, **few, **settings)
    won = learner.evaluate(partial(learner.act, greedy=True), 400)["won"]
    assert won.mean() == pytest.approx(wins, abs=0.1)


def run(kind, *words, **settings):
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in settings.items()]
    command(kind, [*map(str, words), "--episodes=8", *flags])


def log_of(folder):
    return list(csv.DictReader((folder / "log.csv").read_text().splitlines()))


@pytest.mark.parametrize("kind", [MAPPO, QMIX])
@pytest.mark.parametrize(("stop", "saved"), [(SystemExit(130), 48), (KeyboardInterrupt, 72)])
def test_a_run_that_is_killed_or_interrupted_goes_on_from_its_checkpoint(
    kind, stop, saved, tmp_path, monkeypatch, capsys
):
    update = kind.update

    def interrupted(self, steps):
        if self.frames == 48:  # The third line is logged, and saved only by Ctrl-C.
            monkeypatch.setattr(runs, "SECONDS_A_CHECKPOINT", 1e9)
        if self.frames == 72:
            raise stop
        return update(self, steps)

    monkeypatch.setattr(runs, "SECONDS_A_CHECKPOINT", -1)
    monkeypatch.setattr(kind, "update", interrupted)
    with pytest.raises(SystemExit, match="130"):
        run(kind, "test/gambit", out=tmp_path, rows=4, steps=6, frames=120)
    before = log_of(tmp_path)
    assert len(before) == 3 and runs.load(tmp_path, [kind]).frames == saved
    monkeypatch.undo()
    run(kind, resume=tmp_path)
    after = log_of(tmp_path)
    assert after[:2] == before[:2] and [int(x["frames"]) for x in after] == [24, 48, 72, 96, 120]
    assert {(x["episodes"], x["length"]) for x in after} == {("8", "3.0")}
    report = capsys.readouterr().out.partition("After 120 frames")[2]
    run(kind, resume=tmp_path)
    assert "exploring" in report and capsys.readouterr().out.endswith(report)


def test_a_run_stops_at_its_target_and_saves_the_policy_that_reached_it(tmp_path):
    run(MAPPO, "test/gambit", out=tmp_path, target=0.8, learning_rate=0.02, minibatches=2, **QUICK)
    log, learner = log_of(tmp_path), runs.load(tmp_path, [MAPPO, QMIX])
    assert learner.frames == int(log[-1]["frames"]) < QUICK["frames"] - 384
    run(MAPPO, resume=tmp_path)
    assert log_of(tmp_path) == log and runs.load(tmp_path, [MAPPO]).frames == learner.frames
    assert float(log[0]["won"]) < 0.5 and learner.evaluate(learner.act, 200)["won"].mean() > 0.8


def test_a_target_is_not_reached_by_the_quick_successes_that_end_first():
    class Lottery(MultiAgentEnv):
        """Half of the episodes pay 1 on their first step, and the others last for ten."""

        def __init__(self):
            group = Group(1, Unbounded(1), Categorical(2))
            super().__init__({"team": group}, 2_000, max_steps=10, seed=0)

        def on_reset(self, mask):
            pass

        def on_step(self, actions):
            wins = (self.steps == 1) & (self.random.uniform() < 0.5)
            return {"team": {"reward": wins[:, None]}, "terminated": wins}

        def observe(self):
            return {"team": 0.0}

    player, recent = Player(env := Lottery(), Team(env), True), runs.RecentScores()
    means = torch.tensor([recent.mean_after(player.play(at_random, 3)) for _ in range(15)])
    assert means[:3].isnan().all() and (means[3:] - 0.5).abs().max() < 0.08


def test_a_resumed_run_that_stops_in_its_first_update_keeps_its_log(tmp_path, monkeypatch):
    def stopped_at(frames):
        def update(self, steps):
            if self.frames == frames:
                raise KeyboardInterrupt
            return {}

        monkeypatch.setattr(MAPPO, "update", update)
        return pytest.raises(SystemExit, match="130")

    with stopped_at(0):
        run(MAPPO, "test/gambit", out=tmp_path, rows=4, steps=6, frames=120)
    assert not len(plot.curve(tmp_path, 4)[1])
    for _ in range(2):
        with stopped_at(48):
            run(MAPPO, resume=tmp_path)
        assert [x["frames"] for x in log_of(tmp_path)] == ["24", "48"]


def test_a_curve_weighs_each_episode_alike(tmp_path, monkeypatch):
    run(MAPPO, "test/gambit", out=tmp_path, rows=2, frames=1)
    lines = ["frames,episodes,team_return", "1,1,4", "2,3,8", "3,0,nan", "4,0,nan", "5,2,9"]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    monkeypatch.setattr(plot, "POINTS", 3)
    assert plot.curve(tmp_path, 2)[1].tolist() == [[2, 7], [5, 9]]
    assert plot.curve(tmp_path, 5)[1].tolist() == [[5, 46 / 6]]  # Four are too few for five rows.
    plot.draw(tmp_path / "curves.png", [tmp_path])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminated_run_is_saved_and_a_finished_one_keeps_its_scores(
    tmp_path, monkeypatch, capsys
):
    update, before = MAPPO.update, signal.getsignal(signal.SIGTERM)

    def terminated(self, steps):
        if self.frames == 48:
            assert callable(signal.getsignal(signal.SIGTERM))  # Else it would end the tests.
            signal.raise_signal(signal.SIGTERM)
        return update(self, steps)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(MAPPO, "update", terminated)
        run(MAPPO, "test/gambit", out=tmp_path, rows=4, steps=6, frames=72)
    assert runs.load(tmp_path, [MAPPO]).frames == 48
    assert signal.getsignal(signal.SIGTERM) == before
    run(MAPPO, resume=tmp_path)
    scores = (tmp_path / "evaluation.txt").read_text(encoding="utf-8")
    assert "greedy: " in scores and scores in capsys.readouterr().out


@pytest.mark.parametrize("name", ["8x8-2p-2f-coop", "2s-10x10-3p-3f"])
def test_the_reference_is_lbforagings_registered_env(name):
    real = gymnasium.make(f"lbforaging:Foraging-{name}-v3", disable_env_checker=True).unwrapped
    seen, _ = next(references.lbf(name, 9))
    for seed, own in enumerate(seen):  # A start depends on the last one, so each is a first.
        assert (own == copy.deepcopy(real).reset(seed=seed)[0]).all()
    assert next(references.lbf("15x15-3p-5f", 2))[0].shape == (2, 3, 24)  # It has no such id.


def test_a_run_in_another_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, MAPPO, "test/gambit", out=tmp_path, rows=2, frames=1).result()
    assert runs.load(tmp_path, [MAPPO]).finished


def test_mistakes_in_a_command(tmp_path, capsys, monkeypatch):
    run(MAPPO, "test/gambit", "--option=forgets=false", out=tmp_path, rows=2, frames=1)
    assert runs.load(tmp_path, [MAPPO]).settings.options == {"forgets": False}
    monkeypatch.setattr("baselines.team.MOST_STEPS", 2)
    monkeypatch.chdir(tmp_path)
    for kind, words, message in [
        (MAPPO, [], "Give an env's id"),
        (MAPPO, ["lbf/8x8-2p-2f-cop"], "Did you mean"),
        (MAPPO, ["test/gambit", "--rows=0"], "rows must be 1 or more"),
        (MAPPO, ["test/gambit", "--gamma=nan"], "from 0 to 1"),
        (MAPPO, ["test/gambit", "--option=forgets"], "NAME=VALUE"),
        (MAPPO, ["test/gambit", "--group=blue"], "no group 'blue'"),
        (MAPPO, ["test/gambit", "--shaping=1"], "no shaped_reward"),
        (MAPPO, ["overcooked/cramped_room", "--option=shaping=1.0"], "Use --shaping"),
        (MAPPO, ["test/gambit", "--option=seed=2"], "by --seed"),
        (MAPPO, ["gymnasium/CartPole-v1", "--rows=2"], "a group of agents"),
        (QMIX, ["games/connect_four"], "--no-team-reward"),
        (QMIX, ["test/gambit", f"--memory={10**12}"], "Give --memory"),
        (MAPPO, ["--resume", tmp_path], "has not ended after 2 steps"),
        (MAPPO, ["test/gambit", "--device=gpu"], "--device"),
        (MAPPO, ["test/gambit", "--out", tmp_path], "has a run already"),
        (MAPPO, ["--resume", tmp_path, "--seed=1"], "keeps its settings"),
        (MAPPO, ["--resume", tmp_path / "none"], "Give the folder of a run"),
        (QMIX, ["--resume", tmp_path], "run of MAPPO, not of QMIX"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            run(kind, *words)
        assert message in capsys.readouterr().err
    with pytest.raises(InputError, match="must be of lbf"):
        play_in_reference(runs.load(tmp_path, [MAPPO]), 2)


def test_a_short_run_learns_what_holds_in_the_reference():
    learner = trained(MAPPO, "lbf/8x8-2p-2f-coop", frames=130_000)
    samples = learner.evaluate(learner.act, 1_000), play_in_reference(learner, 100)
    (ours, margin), (theirs, other) = (runs.mean_and_margin(x["team_return"]) for x in samples)
    assert learner.evaluate(at_random, 200)["team_return"].mean() < 0.05
    assert ours > 0.2 and abs(ours - theirs) < 1.5 * (margin + other)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(QMIX, {"batch": 64, "tau": 0.2}), (MAPPO, {"minibatches": 2, "gru": True})],
    ids=["QMIX", "a GRU"],
)
def test_a_saved_run_is_a_policy_for_the_librarys_tools(kind, settings, tmp_path):
    options = {"forgets": "gru" in settings}
    learner = trained(kind, "test/gambit", learning_rate=0.02, options=options, **QUICK, **settings)
    learner.save(tmp_path)
    draws = torch.get_rng_state()
    policy = Trained(tmp_path)
    assert torch.equal(draws, torch.get_rng_state())
    for other in March(), marl_envs.make("games/connect_four"):
        with pytest.raises(InputError, match="run is of test/gambit"):
            other.rollout(1, policy)
    for env in marl_envs.SerialEnv(2, partial(Gambit, 2, **options)), Gambit(3, **options):
        if options["forgets"]:
            with pytest.raises(InputError, match="RecurrentState"):
                env.rollout(1, policy)
            env = marl_envs.TransformedEnv(env, marl_envs.transforms.RecurrentState(policy))
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            steps = env.rollout(30, policy, break_when_any_done=False)
        assert steps["next", "info", "won"][..., 2::3, :].all()
    league = marl_envs.TransformedEnv(Gambit(3, **options), marl_envs.transforms.InitTracker())
    seats = marl_envs.Seats(league, {"one": policy, "other": Trained(tmp_path)})
    for place, player in (env, policy), (league, seats):
        score = marl_envs.evaluate(place, player, 40, seed=0).groups["team"]
        assert score.episode_return.mean == 0.5  # The winner's 1, and nothing for the dead.
