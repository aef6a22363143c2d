"""Timelines: the events against a plain model and against resets known to be wrong; the chart."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict
from torchrl import envs as torchrl_envs
from torchrl.collectors import Collector
from torchrl.data import Categorical, Unbounded

import marl_envs
from marl_envs import (
    AgentsAsBatch,
    Group,
    InputError,
    MultiAgentEnv,
    TransformedEnv,
    collect_episodes,
    draw_timeline,
    make,
)
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker, LifeId, RewardSum, StepCounter
from marl_envs.viz.events import find_events

ENDINGS = "terminated", "truncated", "faulted"
WRONG = "unasked_restart", "missed_restart"


def places(mask):
    return {tuple(x) for x in np.argwhere(mask).tolist()}


def found(data):
    """Every event that `find_events` reports, by kind."""
    events = find_events(data)
    kinds = {name: places(getattr(events, name)) for name in (*ENDINGS, *WRONG)}
    for group, lives in events.groups.items():
        for name in "died", "respawned", "joined", "unasked_restart":
            kinds[f"{group} {name}"] = places(getattr(lives, name))
    return {name: own for name, own in kinds.items() if own}


def played(env, steps=12):
    return env.rollout(steps, break_when_any_done=False)


def tracked(env):
    return TransformedEnv(env, [InitTracker(), StepCounter(), RewardSum(), LifeId()])


def told_row(dice, row, log, steps=30, agents=3):
    """One row's transitions, one agent and one step at a time. What happens is noted in `log`."""
    told, state, seen, episode, ended, stepped = [], [], [], 0, True, False

    def view(done):
        flags = {"alive": [[x == "alive"] for x in state], "done": [[x == "dead"] for x in state]}
        return {"done": [done], "team": {"a": {"observation": [[x] for x in seen], **flags}}}

    for t in range(steps):
        if t and dice.random() < 0.15:  # frozen
            told.append({**view(ended), "mask": False, "next": {**told[-1]["next"]}})
            continue
        fault = dice.random() < 0.07 and stepped
        if fault:
            log["missed_restart" if ended else "unasked_restart"].add((row, t))
        episode += stepped and (ended or fault)
        log["episode"].add((row, t, episode))
        if ended != fault:
            state = ["alive", *(dice.choice(["alive", "absent"]) for _ in range(agents - 1))]
            seen = [dice.random() for _ in range(agents)]
        elif not ended:
            for i in range(1, agents):
                if state[i] == "alive" and dice.random() < 0.03:
                    log["team/a unasked_restart"].add((row, t, i))
                    seen[i] = dice.random()
                elif state[i] != "alive" and dice.random() < 0.3:
                    log["team/a respawned" if state[i] == "dead" else "team/a joined"].add(
                        (row, t, i)
                    )
                    state[i], seen[i] = "alive", dice.random()
        before = {**view(False), "mask": True, "is_init": [ended != fault]}
        ending = dice.choice([*ENDINGS, *[None] * 15])
        ended, stepped = ending is not None, True
        log[ending].add((row, t))
        for i in range(agents):
            seen[i] = dice.random()
            if i and state[i] == "alive" and not ended and dice.random() < 0.2:
                log["team/a died"].add((row, t, i))
                state[i] = "dead"
        flags = {name: [ending == name] for name in ENDINGS}
        flags["truncated"] = [ending in ("truncated", "faulted")]
        told.append({**before, "next": {**view(ended), **flags}})
    return torch.stack([TensorDict({"is_init": [False], **x}) for x in told])


@pytest.mark.parametrize("size", [(), (6,), (2, 3)])
def test_the_events_are_those_of_a_plain_model(size):
    kinds = set()
    for seed in range(3):
        dice, log = random.Random(seed), defaultdict(set)
        rows = [told_row(dice, row, log) for row in range(torch.Size(size).numel())]
        data = torch.stack(rows).reshape(*size, -1)
        events = find_events(data)
        assert {(*x, events.episode[x]) for x in places(events.stepped)} == log.pop("episode")
        del log[None]
        assert found(data) == log
        kinds |= log.keys()
    assert len(kinds) == 9 or not size


def test_deaths_respawns_and_endings_by_hand():
    env = CountingEnv([5, 9], 2, lifetimes=[2, 9], respawn=True, max_steps=6)
    assert found(played(tracked(env), 7)) == {
        "terminated": {(0, 4)},
        "truncated": {(1, 5)},
        "agents died": {(0, 1, 0), (0, 3, 0), (0, 6, 0), (1, 1, 0), (1, 3, 0)},
        "agents respawned": {(0, 2, 0), (0, 4, 0), (1, 2, 0), (1, 4, 0)},
    }


def test_a_batch_that_begins_among_the_dead_knows_a_respawn_from_a_late_join():
    env = make("arena/skirmish", 6, seed=0, n_agents=8, max_steps=60, reinforce_at=25, debug=True)
    data = played(tracked(env), 40)
    whole = found(data)
    assert whole["blue joined"] == {(row, 25, i) for row in range(6) for i in (2, 3)}
    assert whole.keys() == {"blue joined", "blue died", "red died", "red respawned"}
    row, step, agent = min(whole["red respawned"])
    cut = found(data[:, step - 1 :])
    assert (row, 1, agent) in cut["red respawned"] and "red joined" not in cut


class Unlike(MultiAgentEnv):
    def __init__(self):
        group = Group(2, [Unbounded(1), Unbounded(3)], Categorical(2))
        super().__init__({("team", "a"): group}, (2,), max_steps=4)
        self.age = torch.zeros(2, 1)

    def on_reset(self, mask):
        self.age[mask] = 0

    def on_step(self, actions):
        self.age += 1
        dies = self.age >= torch.tensor([9, 2])
        return {("team", "a"): {"reward": torch.ones(2, 2), "terminated": dies}}

    def observe(self):
        return {("team", "a"): [self.age, self.age.expand(2, 3)]}


def collected(env, steps=12):
    frames = steps * env.batch_size.numel()
    collector = Collector(env, env.rand_action, frames_per_batch=frames, total_frames=2 * frames)
    return list(collector)[1]


def respawning():
    return CountingEnv([[2, 3], [5, 7]], 2, lifetimes=[2, 9], respawn=True)


SOUND = {
    "no batch": lambda: played(CountingEnv(3)),
    "collector": lambda: collected(tracked(respawning())),
    "padded": lambda: collect_episodes(tracked(respawning()), episodes=5),
    "unpadded": lambda: collect_episodes(tracked(respawning()), episodes=5, padded=False),
    "frozen": lambda: tracked(respawning()).rollout(9, break_when_all_done=True),
    "lives": lambda: marl_envs.split_lives(played(tracked(respawning()))),
    "agents as rows": lambda: played(AgentsAsBatch(tracked(CountingEnv([4], 2, lifetimes=[2, 9])))),
    "agents as rows, with the episode's sums": lambda: played(
        AgentsAsBatch(TransformedEnv(respawning(), RewardSum(per="episode")))
    ),
    "in TorchRL's wrapper": lambda: played(
        torchrl_envs.TransformedEnv(respawning(), torchrl_envs.StepCounter())
    ),
    "unlike agents": lambda: played(tracked(Unlike())),
    "flat keys": lambda: played(make("gymnasium/CartPole-v1", 3, seed=0), 40),
    "a small world": lambda: played(make("gymnasium/FrozenLake-v1", 8, seed=0, max_steps=2)),
    "turns": lambda: played(make("pettingzoo/classic.tictactoe_v3", 2, seed=0), 20),
    "two groups": lambda: collected(tracked(make("vmas/simple_tag", 2, seed=0, max_steps=5))),
    "no alive key": lambda: played(
        torchrl_envs.VmasEnv("simple_tag", num_envs=2, max_steps=4, seed=0), 6
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_data_has_endings_and_no_wrong_reset(name):
    events = find_events(SOUND[name]())
    assert (events.terminated | events.truncated).any() and not events.wrong_resets.any()


def test_unlike_agents_are_watched_one_by_one():
    data = played(Unlike(), 4)
    data["team", "a"][..., 1]["observation"][1, 1, 2] = 7
    assert found(data) == {
        "truncated": {(0, 3), (1, 3)},
        "team/a died": {(0, 1, 1), (1, 1, 1)},
        "team/a unasked_restart": {(1, 1, 1)},
    }


def test_with_no_root_flag_any_leaf_ends_the_episode():
    data = played(CountingEnv([2, 3], 2), 4)
    flags = "done", "terminated", "truncated"
    assert found(data.exclude(*flags, *(("next", x) for x in flags))) == found(data)


def by_hand(env, steps, between):
    """`between` makes the next input from a step's number and the transition."""
    data, kept = env.reset(), []
    for t in range(steps):
        kept.append(env.step(env.rand_action(data)))
        data = between(t, env.step_mdp(kept[-1]))
    return torch.stack(kept, -1)


@pytest.mark.parametrize("wrap", [lambda env: env, tracked])
def test_a_reset_of_every_row_when_one_has_ended_is_seen(wrap):
    env = wrap(CountingEnv([2, 3, 5], 2))
    data = by_hand(env, 3, lambda t, data: env.reset() if data["done"].any() else data)
    assert found(data) == {"terminated": {(0, 1)}, "unasked_restart": {(1, 2), (2, 2)}}


def test_a_done_with_no_reset_is_seen():
    env = CountingEnv([2, 5])
    assert found(by_hand(env, 3, lambda t, data: data))["missed_restart"] == {(0, 2)}


@pytest.mark.parametrize(
    "key", ["step_count", "is_init", ("agents", "episode_reward"), ("agents", "life_id")]
)
def test_transform_state_that_survives_a_reset_is_seen(key):
    data = played(tracked(CountingEnv([2, 3, 5])), 4)
    data[key][0, 2] = data["next"][key][0, 1]
    assert found(data)["missed_restart"] == {(0, 2)}


def test_a_counter_that_is_wiped_by_another_rows_reset_is_seen():
    data = played(tracked(CountingEnv([2, 3, 5], 2)), 3)
    data["step_count"][:, 2] = 0
    assert found(data)["unasked_restart"] == {(1, 2), (2, 2)}


def test_a_lost_last_observation_is_seen_and_nan_is_no_change():
    data = played(make("gymnasium/CartPole-v1", 2, seed=0, max_steps=3), 5)
    data["next", "observation"][1, 2] = data["observation"][1, 3]
    data["next", "observation"][0, 0] = data["observation"][0, 1] = torch.nan
    assert found(data) == {"truncated": {(0, 2), (1, 2)}, "missed_restart": {(1, 3)}}


def marks(figure):
    return {x.get_label(): sorted(x.get_xdata().tolist()) for x in figure.axes[0].lines}


def labels(figure):
    return [int(x.get_text()) for x in figure.axes[0].get_yticklabels()]


def test_the_chart_marks_each_event_at_its_step(tmp_path):
    data = played(CountingEnv([5, 9], 2, lifetimes=[3, 9], respawn=True, max_steps=6), 6)
    figure = draw_timeline(data, tmp_path / "new" / "Chart.PNG", title="$a_$")
    assert marks(figure) == {
        "terminated": [5],
        "truncated": [6],
        "death": [3, 3],
        "respawn": [3.3, 3.3],
    }
    legend = [x.get_text() for x in figure.axes[0].get_legend().get_texts()]
    assert legend == ["episode", "agents", "terminated", "truncated", "death", "respawn"]
    assert [x.get_text() for x in figure.texts] == ["$a_$", "no wrong reset found"]
    assert Image.open(tmp_path / "new" / "Chart.PNG").format == "PNG"
    assert [x.name for x in (tmp_path / "new").iterdir()] == ["Chart.PNG"]


def test_of_many_rows_the_wrong_ones_are_shown_and_only_they_bring_red(tmp_path):
    def red_pixels(data):
        figure = draw_timeline(data, tmp_path / "chart")
        pixels = np.asarray(Image.open(tmp_path / "chart.png").convert("RGB"))
        assert len(pixels) < 1200
        return figure, ((pixels[..., 0] > 200) & (pixels[..., 1] < 50)).sum()

    data = played(CountingEnv(torch.full((2, 500), 4)), 6)
    figure, red = red_pixels(data)
    assert red == 0 and len(labels(figure)) == 32 and {0, 999} <= set(labels(figure))
    data["agents", "observation"][1, 277, 2] = 0
    figure, red = red_pixels(data)
    assert red > 50 and 777 in labels(figure) and marks(figure)["restart with no done"] == [2]
    assert figure.texts[1].get_text() == "1 wrong reset in 1 row"


def test_of_many_agents_the_eventful_are_shown():
    lifetimes = [9] * 99 + [2]
    figure = draw_timeline(played(CountingEnv([4], 100, lifetimes=lifetimes), 4))
    assert marks(figure)["death"] == [2] and figure.get_figheight() < 3


@pytest.mark.parametrize(
    ("rows", "shown"),
    [(1, [1]), ([2, 0], [2, 0]), (slice(1, None), [1, 2]), (torch.tensor([-1]), [2])],
)
def test_rows_can_be_chosen(rows, shown):
    assert labels(draw_timeline(played(CountingEnv([2, 3, 5]), 2), rows=rows)) == shown


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda data: [data], {}, "got list"),
        (lambda data: data.exclude("next"), {}, "no 'next'"),
        (lambda data: data[:, :0], {}, r"batch size \(3, 0\)"),
        (lambda data: data.permute(1, 0), {}, "last batch dimension"),
        (lambda data: data.select(("next", "agents", "reward")), {}, "needs done flags"),
        (lambda data: data, {"rows": 3}, "from 0 to 2"),
        (lambda data: data, {"rows": []}, "at least one"),
        (lambda data: data, {"rows": "all"}, "got 'all'"),
        (lambda data: data, {"path": "chart.gif"}, "must end in .png"),
        (lambda data: data, {"path": "."}, "names no file"),
        (lambda data: data, {"path": 5}, "name of a file"),
    ],
)
def test_bad_input_is_refused(change, settings, message):
    with pytest.raises(InputError, match=message):
        draw_timeline(change(played(CountingEnv([2, 3, 5]), 2)), **settings)


def test_a_root_observation_may_show_a_new_life():
    joined = torchrl_envs.FlattenObservation(-2, -1, [("agents", "observation")], ["observation"])
    env = TransformedEnv(CountingEnv([7, 9], 2, lifetimes=[2, 20], respawn=True), joined)
    events = find_events(env.rollout(25, break_when_any_done=False))
    assert not events.wrong_resets.any() and events.episode[:, -1].tolist() == [3, 2]


def test_a_new_id_is_a_wrong_reset_unless_an_agent_was_done():
    data = CountingEnv([9], 2, lifetimes=[3, 9]).rollout(6)
    data["collector", "traj_ids"] = torch.tensor([[0, 1, 1, 2, 3, 4]])
    assert find_events(data).wrong_resets.tolist() == [[False, True, *[False] * 4]]
