"""`to_rllib`, under RLlib's checker and env runner. Neither needs a Ray cluster."""

from collections import Counter, defaultdict

import pytest
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils.pre_checks.env import check_multiagent_environments
from ray.tune.registry import register_env
from support.exported import LIVES, SEED, Arena, Nested, choose, legal, native, place_of, transition
from support.team_env import Team, returns_by_name

from marl_envs import ContractError, make, to_rllib

SETTINGS = {
    **LIVES,
    "alone": {"lifetimes": [2], "respawn": True},
    "mayflies": {"lifetimes": [1, 1], "respawn": True},
    "gap": {"lifetimes": [1, 2], "joins_at": 3},
}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: pytest.fail("Ray was to start."))


def stored(episodes):
    """The transitions in RLlib's episodes, by place."""
    found = defaultdict(list)
    for episode in episodes:
        for name in sorted(episode.agent_episodes):
            own = episode.agent_episodes[name]
            seen, count = own.get_observations(), len(own)
            for t in range(count):
                flags = (x and t == count - 1 for x in (own.is_terminated, own.is_truncated))
                results = own.get_rewards(t), seen[t + 1], *flags
                found[place_of(name)].append(transition(seen[t], own.get_actions(t), *results))
    return dict(found)


def as_targets(transitions):
    """Where both flags are set, it is "terminated" that counts."""
    return {place: [(*x[:5], x[5] and not x[4]) for x in own] for place, own in transitions.items()}


def play(env, choose=choose):
    """One episode, kept by RLlib's own class."""
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *args: "shared")
    seen, infos = env.reset()
    episode.add_env_reset(observations=seen, infos=infos)
    while not episode.is_done:
        actions = {name: choose(seen[name]) for name in episode.get_agents_to_act()}
        seen, rewards, terminated, truncated, infos = env.step(actions)
        episode.add_env_step(
            seen, actions, rewards, infos, terminateds=terminated, truncateds=truncated
        )
        assert episode.is_done == (terminated["__all__"] or truncated["__all__"])
    return episode


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("length", [4, 5, 7])
def test_rllibs_episodes_hold_our_transitions(kind, length):
    env = to_rllib(Arena(length, **SETTINGS[kind]))
    found = stored([play(env) for _ in range(3)])
    expected = native(Arena(length, **SETTINGS[kind]), 3 * min(length, 5))
    assert as_targets(found) == as_targets(expected)
    check_multiagent_environments(env)


@pytest.mark.parametrize("kind", ["deaths", "respawns", "late", "alone"])
def test_the_env_runner_collects_our_transitions(kind):
    register_env("arena", lambda config: to_rllib(Arena(7, **SETTINGS[kind], seed=0)))
    config = (
        PPOConfig()
        .environment("arena")
        .env_runners(num_env_runners=0)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *args, **kwargs: "shared")
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .debugging(seed=SEED)
    )
    runner = MultiAgentEnvRunner(config)
    # In two parts, so that an episode is cut just as an agent respawns.
    found = stored([*runner.sample(num_timesteps=7), *runner.sample(num_timesteps=8)])
    runner.stop()

    twin, queues = Arena(7, **SETTINGS[kind]), {x: iter(own) for x, own in found.items()}
    data, actions = twin.reset(), []
    for _ in range(15):
        alive = data["red", "alive"].flatten().tolist()
        actions.append([next(queues[x])[1] if there else 0 for x, there in enumerate(alive)])
        data = twin.step_and_maybe_reset(data.set(("red", "action"), actions[-1]))[1]
    assert as_targets(found) == as_targets(native(Arena(7, **SETTINGS[kind]), 15, actions))


@pytest.mark.parametrize(
    ("length", "settings", "terminated", "truncated"),
    [
        (1, {}, True, False),
        (5, {}, True, True),
        (7, {}, False, True),
        (7, {"lifetimes": [5, 9]}, False, True),
        (2, {"lifetimes": [2, 2], "cut": [False, True]}, False, True),
    ],
)
def test_all_is_set_on_every_ending(length, settings, terminated, truncated):
    env = to_rllib(Arena(length, **settings))
    env.reset()
    steps = [env.step(dict.fromkeys(env.agents, 0)) for _ in range(min(length, 5))]
    flags = [(x[2]["__all__"], x[3]["__all__"]) for x in steps]
    assert flags == [(False, False)] * (len(steps) - 1) + [(terminated, truncated)]


@pytest.mark.parametrize("lifetimes", [[9, 9, 9], [1, 9, 9]])
def test_in_turns_only_the_mover_observes(lifetimes):
    env = to_rllib(Arena(7, lifetimes, turns=True))
    assert list(env.reset()[0]) == ["red_0"]
    episode = play(env)
    second = episode.agent_episodes["red_1"]
    moves = second.get_actions()
    assert [x[1] for x in second.get_observations()] == [1, 4, 5] and second.is_truncated
    assert second.get_rewards() == [3 * 71 + moves[0] / 8, 71 + moves[1] / 8]
    assert not second.is_terminated and len(episode.agent_episodes) == 3
    check_multiagent_environments(env)


@pytest.mark.parametrize("respawn", [False, True])
@pytest.mark.parametrize("length", [3, 6, 7])
def test_rllibs_episodes_hold_the_whole_pay_of_a_team(length, respawn):
    env = to_rllib(Team(length, respawn=respawn))
    for _ in range(3):
        lives = play(env, lambda seen: 1).agent_episodes
        returns = {name: sum(own.get_rewards()) for name, own in lives.items()}
        assert returns == returns_by_name(length, respawn)
        infos = lives["red_2"].get_infos()
        assert sum(x["team_reward"].item() for x in infos) == 50 * length * (length + 1)
        assert [x["won"].item() for x in infos] == [False] * (len(infos) - 1) + [True]


@pytest.mark.parametrize("respawn", [False, True])
def test_in_turns_the_dead_are_paid_while_they_wait(respawn):
    env, paid = to_rllib(Team(7, respawn=respawn, turns=True)), Counter()
    seen = env.reset()[0]
    while seen:
        seen, rewards, terminated, _, _ = env.step(dict.fromkeys(seen, 1))
        paid.update(rewards)
        seen = {} if terminated["__all__"] else seen.keys() - {x for x in seen if terminated[x]}
    assert paid == returns_by_name(7, respawn)
    # RLlib keeps what an agent earns from its first move on: here from steps 1, 2 and 3.
    lives = play(env, lambda seen: 1).agent_episodes
    kept = [sum(lives[f"red_{i}"].get_rewards()) for i in range(3)]
    assert kept == [paid["red_0"], paid["red_1"] - 11, paid["red_2"] - 12 - 22]


def test_masks_and_nested_spaces():
    env = to_rllib(Arena(7, masks=True))
    seen = env.reset()[0]["red_2"]
    assert seen in env.get_observation_space("red_2") and seen["observations"][0] == 72
    assert seen["action_mask"].tolist() == legal(0).tolist()
    check_multiagent_environments(to_rllib(Nested()))


def test_a_life_that_was_not_listed_is_refused():
    env = to_rllib(Arena(7, [2], respawn=True), lives=2)
    assert env.possible_agents == ["red_0", "red_0:2"]
    with pytest.raises(ContractError, match=r"'red_0:3' has begun.*lives="):
        play(env)


def test_rllibs_env_check_does_not_give_every_runner_the_same_starts():
    def start(seed):
        env = to_rllib(make("gymnasium/CartPole-v1", seed=seed))
        check_multiagent_environments(env)
        return env, env.reset()[0]["agent_0"].tolist()

    starts = [start(seed)[1] for seed in (None, None, 1, 1, 2)]
    assert len(set(map(tuple, starts))) == 4 and starts[2] == starts[3]
    env = start(None)[0]
    one, two = (env.reset(seed=42, options={})[0]["agent_0"].tolist() for _ in range(2))
    assert one == two
