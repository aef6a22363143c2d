from functools import partial
from importlib import import_module
from pathlib import Path

import mpe2
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec
from support.by_hand import assert_same, mask, seeds
from support.pettingzoo_envs import LIVES, Lives
from torchrl.envs.utils import check_env_specs

from marl_envs import ContractError, InputError, TransformedEnv, from_pettingzoo, make
from marl_envs.transforms import InitTracker, RewardSum
from tutorials.bring_your_own import Candles

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
MPE = sorted(file.stem for file in Path(mpe2.__file__).parent.glob("*_v[0-9]*.py"))


def by_agent(env, data):
    """One row's groups, taken apart."""
    groups = env.group_map.items()
    return {name: data[group][at] for group, names in groups for at, name in enumerate(names)}


def assert_sees(own, observation):
    if isinstance(observation, dict) and "action_mask" in observation:
        assert_same(own["action_mask"], observation["action_mask"].astype(bool))
        observation = observation["observation"]
    assert_same(own["observation"], observation)


def assert_result(own, reward, terminated, truncated):
    assert own["reward"].item() == np.float32(reward)
    assert [own[x].item() for x in ("terminated", "truncated")] == [terminated, truncated]


def play(env, singles, row_seeds, steps, check):
    """`check` follows one row through a step, with its single env, and returns if that ended."""
    latest = [x.reset(seed=seed) for x, seed in zip(singles, row_seeds, strict=True)]
    data, lengths = env.reset(), [[0] for _ in singles]
    for _ in range(steps):
        active = torch.rand(env.batch_size) < 0.85
        transition, data = env.step_and_maybe_reset(env.rand_action(data).set("_step", active))
        rows = [transition] if not env.batch_size else transition.unbind(0)
        rows = [x for part in rows for x in (part.unbind(0) if part.ndim else [part])]
        for row, (own, single) in enumerate(zip(rows, singles, strict=True)):
            now, after = by_agent(env, own), by_agent(env, own["next"])
            assert {x for x in now if now[x]["alive"]} == set(single.agents)
            if "state" in own:
                assert_same(own["state"], single.state())
            moves = active.flatten()[row]
            for name in now.keys() - (single.agents if moves else []):
                assert after[name]["reward"] == 0
            if moves:
                latest[row] = check(single, latest[row], now, after)
                lengths[row][-1] += 1
            assert own["next", "done"].item() == (not single.agents)
            if not single.agents:
                latest[row] = single.reset()
                lengths[row].append(0)
    assert min(map(len, lengths)) > 3
    return [own[:-1] for own in lengths]


def parallel_step(single, latest, now, after):
    for name in single.agents:
        assert_sees(now[name], latest[0][name])
    actions = {name: now[name]["action"].numpy()[()] for name in single.agents}
    seen, rewards, terminations, truncations, _ = single.step(actions)
    for name in actions:
        assert_sees(after[name], seen[name])
        assert_result(after[name], rewards[name], terminations[name], truncations[name])
    return (seen,)


def one_move(single, latest, now, after):
    mover = single.agent_selection
    assert [name for name in now if now[name]["acting"]] == [mover]
    for name in single.agents:
        assert_sees(now[name], single.observe(name))
    before = list(single.agents)
    single.step(now[mover]["action"].numpy()[()])
    for name in before:
        flags = single.terminations[name], single.truncations[name]
        assert_result(after[name], single.rewards[name], *flags)
        if any(flags):
            assert_sees(after[name], single.observe(name))
            assert not after[name]["acting"]
    while single.agents and any(single.last(observe=False)[2:4]):
        single.step(None)


@pytest.mark.parametrize("name", MPE)
@pytest.mark.parametrize("continuous", [False, True])
def test_all_of_mpe2(name, continuous):
    module = import_module(f"mpe2.{name}")
    factories = [
        partial(module.parallel_env, max_cycles=n, continuous_actions=continuous) for n in (1, 2)
    ]
    env = from_pettingzoo(factories, seed=1)
    assert "state" in env.observation_spec
    lengths = play(env, [factory() for factory in factories], seeds(1, 2), 11, parallel_step)
    assert [set(own) for own in lengths] == [{1}, {2}]


@pytest.mark.parametrize("replaced", ["state", "observe"])
def test_the_state_is_right_when_a_method_is_replaced_on_one_of_mpe2s_wrappers(replaced):
    game = import_module("mpe2.simple_tag_v4").parallel_env()
    holder = game if replaced == "state" else game.aec_env
    stock = getattr(holder, replaced)
    setattr(holder, replaced, lambda *agent: stock(*agent) + 100)
    env = from_pettingzoo(game)
    state = env.step(env.rand_action(env.reset()))["next", "state"]
    np.testing.assert_allclose(state.numpy(), game.state())


def test_the_state_of_a_wrapped_mpe2_env_is_not_taken_from_its_observations():
    class Doubled(pettingzoo.utils.BaseParallelWrapper):
        def step(self, actions):
            seen, *rest = super().step(actions)
            return {name: 2 * x for name, x in seen.items()}, *rest

    env = from_pettingzoo(Doubled(import_module("mpe2.simple_spread_v4").parallel_env()))
    after = env.rollout(2)["next"]
    assert torch.equal(after["state"] * 2, after["agent", "observation"].flatten(1))


def test_groups_by_name_or_as_given_with_unlike_agents_in_workers(closing):
    env = make("pettingzoo/mpe2.simple_tag_v4", 5)
    assert env.group_map == {
        "adversary": ["adversary_0", "adversary_1", "adversary_2"],
        "agent": ["agent_0"],
    }
    assert env.reset()["adversary", "observation"].shape[:2] == (5, 3)
    groups = {"mixed": ["agent_0", "adversary_1"], "rest": ["adversary_2", "adversary_0"]}
    factory = partial(import_module("mpe2.simple_tag_v4").parallel_env, max_cycles=2)
    env = closing(from_pettingzoo(factory, num_envs=6, num_workers=2, seed=3, group_map=groups))
    assert env.group_map == groups and env.batch_size == (2, 3)
    play(env, [factory() for _ in range(6)], seeds(3, 6), 13, parallel_step)


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        ("sisl.pursuit_v6", {"max_cycles": 3, "n_pursuers": 3, "n_evaders": 4}, 15),
        ("classic.rps_v2", {"max_cycles": 3}, 15),
        ("classic.tictactoe_v3", {}, 40),
        ("classic.connect_four_v3", {}, 110),
    ],
)
def test_games(name, options, steps):
    env, module = make(f"pettingzoo/{name}", 3, seed=2, **options), f"pettingzoo.{name}"
    parallel = getattr(import_module(module), "parallel_env", None)
    singles = [(parallel or import_module(module).env)(**options) for _ in range(3)]
    play(env, singles, seeds(2, 3), steps, parallel_step if parallel else one_move)
    check_env_specs(env)


def test_knights_archers_zombies_in_which_agents_die_one_by_one():
    module = import_module("pettingzoo.butterfly.knights_archers_zombies_v11")
    factory = partial(module.parallel_env, spawn_delay=1, max_zombies=30, num_archers=1)
    sizes = set()

    def step(single, *args):
        sizes.add(len(single.agents))
        return parallel_step(single, *args)

    (lengths,) = play(from_pettingzoo(factory(), seed=0), [factory()], [0], 520, step)
    assert len(sizes) > 1 and len(set(lengths)) > 1


def test_mpe2_turn_by_turn():
    factory = partial(import_module("mpe2.simple_speaker_listener_v4").env, max_cycles=2)
    env = from_pettingzoo(factory, num_envs=3, seed=0)
    assert play(env, [factory() for _ in range(3)], seeds(0, 3), 22, one_move)[0][:3] == [4] * 3


def test_a_loss_reaches_the_player_who_is_waiting_and_only_the_movers_action_counts():
    env = from_pettingzoo(import_module("pettingzoo.classic.tictactoe_v3").env())
    data, rewards = env.reset(), []
    for square in 0, 3, 1, 4, 2:
        data["player", "action"] = torch.where(data["player", "acting"][:, 0], square, 99)
        transition, data = env.step_and_maybe_reset(data)
        rewards.append(transition["next", "player", "reward"].flatten().tolist())
    assert rewards == [[0, 0]] * 4 + [[1, -1]]
    assert transition["next", "player", "terminated"].all() and transition["next", "terminated"]


def test_deaths_late_joiners_and_mixed_endings():
    env = from_pettingzoo(LIVES)
    lengths = play(env, [factory() for factory in LIVES], [0] * 4, 26, parallel_step)
    assert [set(own) for own in lengths] == [{5}, {4}, {6}, {3}]
    check_env_specs(env)


def test_the_same_turn_by_turn():
    factories = [lambda factory=factory: parallel_to_aec(factory()) for factory in LIVES]
    play(from_pettingzoo(factories), [factory() for factory in factories], [0] * 4, 55, one_move)


def test_flags_returns_and_resets_of_lives():
    base = from_pettingzoo(LIVES, info_keys=["time"])
    env = TransformedEnv(base, [InitTracker(), RewardSum()])
    before = base.simulator[0].resets
    data = env.rollout(7, break_when_any_done=False)
    after = data["next"]
    assert base.simulator[0].resets - before == 2
    assert after["unit", "alive"][0, 1:4, :, 0].tolist() == [[True, False, True]] * 3
    assert after["unit", "terminated"][0, :5, 1, 0].tolist() == [False] + [True] * 4
    assert after["unit", "episode_reward"][1, 3, :, 0].tolist() == [2, 4, 4]
    assert data["unit", "alive"][1, :4].sum() == 10
    endings = [
        [after[x][row, 4 - row].item() for x in ("terminated", "truncated")] for row in (0, 1)
    ]
    assert endings == [[True, False], [False, True]]
    assert data["unit", "alive"][2, :, 2, 0].tolist() == [False] * 2 + [True] * 4 + [False]
    assert data["unit", "is_init"][2, 2, :, 0].tolist() == [False, False, True]
    assert after["unit", "info", "time"][0, :5, 0, 0].tolist() == [1, 2, 3, 4, 5]
    assert after["state"][0, 4].tolist() == [[5] * 3] * 2


@pytest.mark.parametrize("action", [spaces.Discrete(4), spaces.MultiDiscrete([4, 3])])
def test_masks_in_infos_guide_random_actions(action):
    env = from_pettingzoo(partial(Lives, (9, 9), action=action), num_envs=40, return_state=False)
    data = env.rollout(2)
    actions = data["unit", "action"].reshape(40, 2, 2, -1)
    assert [actions[:, time, :, 0].unique().tolist() for time in (0, 1)] == [[1], [1, 3]]
    assert set(actions[..., 1:].flatten().tolist()) <= {0, 1} and "state" not in data


def test_a_mask_for_one_part_of_an_action_inside_an_observation_of_several_parts():
    class Parts(Lives):
        def observation_space(self, agent):
            legal = spaces.Dict(move=spaces.MultiBinary(4))
            return spaces.Dict(action_mask=legal, at=spaces.Box(0, 99, (2,)), on=spaces.Discrete(2))

        def _observe(self, actions):
            assert all(x in self.action and x["move"] == 3 for x in actions.values())
            seen, infos = super()._observe({})
            more = {"on": 1, "action_mask": {"move": np.int8([0, 1, 0, 0])}}
            return {name: {"at": x, **more} for name, x in seen.items()}, infos

    action = spaces.Dict(move=spaces.Discrete(4, start=2), aim=spaces.Box(0, 1, (3,)))
    data = from_pettingzoo(partial(Parts, action=action), num_envs=2).rollout(2)["unit"]
    assert set(data["observation"].keys()) == {"at", "on"}
    assert data["action", "move"].unique().tolist() == [1]


def test_a_time_limit_reaches_only_the_living():
    env = make("pettingzoo/test_from_pettingzoo", max_steps=3)
    after = env.rollout(9)[0, -1]["next"]
    assert after["unit", "truncated"].flatten().tolist() == [True, False, True]
    assert after["truncated"] and not after["terminated"]


parallel_env = Lives  # Makes this module an env that an id can name.


def test_agents_cannot_be_reset_alone():
    env = from_pettingzoo(Lives())
    env.reset()
    with pytest.raises(InputError, match="whole rows only"):
        env.reset({"unit": {"_reset": mask(1, 0, 0)}})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda env, seen: env.agents.remove("unit_2"), "'unit_2' left env.agents"),
        (lambda env, seen: env.agents.append("ghost"), "'ghost' that is not in"),
        (lambda env, seen: seen.pop("unit_0"), "no observation for 'unit_0'"),
    ],
)
def test_an_env_that_breaks_the_api_is_caught(fault, message):
    class Faulty(Lives):
        def step(self, actions):
            results = super().step(actions)
            fault(self, results[0])
            return results

    with pytest.raises(ContractError, match=message):
        from_pettingzoo(Faulty()).rollout(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_pettingzoo(Lives(())), "no possible_agents"),
        (lambda: from_pettingzoo(Lives(action=spaces.Text(3))), "space Text"),
        (lambda: from_pettingzoo(Lives(), group_map={"a": ["unit_0"]}), "each of"),
        (lambda: from_pettingzoo(Lives((1,)), group_map={"state": ["unit_0"]}), "named 'state'"),
        (lambda: from_pettingzoo([Lives, lambda: parallel_to_aec(Lives())]), "all ParallelEnv"),
        (lambda: from_pettingzoo([Lives, partial(Lives, (1,))]), "same spaces"),
        (lambda: make("pettingzoo/mpe2.simple_tag_v3"), "Did you mean 'mpe2.simple_tag_v4'"),
        (lambda: make("pettingzoo/tictactoe_v3"), "Did you mean 'classic.tictactoe_v3'"),
        (lambda: make("pettingzoo/mpe2.simple_v3", colour=1), "colour"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_an_env_needs_no_metadata():
    def bare():
        env = Candles()
        del env.metadata
        return env

    data = from_pettingzoo(bare, num_envs=2).rollout(20)
    assert "state" not in data and data["next", "candle", "reward"][:, :, 0].sum() == 2 * 4
