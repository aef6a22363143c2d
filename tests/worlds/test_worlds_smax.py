"""`smax/...` against JaxMARL's, one step at a time."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jaxmarl.environments.smax import SMAX, map_name_to_scenario
from jaxmarl.environments.smax.heuristic_enemy import HeuristicPolicyState, create_heuristic_policy
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO, State
from numpy.testing import assert_allclose, assert_array_equal
from support.beside_jaxmarl import batched, keys, on_host, stacked, variables
from support.marks import slow
from support.same_distribution import assert_same_distribution

import marl_envs
from marl_envs import InputError
from marl_envs.testing import compile_for_cuda

STOP, ATTACK, TICK = 4, 5, 1 / 16
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0), (0, 0)], np.float32)
SELF_PLAY = {
    "use_self_play_reward": True,
    "won_battle_bonus": 2.5,
    "see_enemy_actions": False,
    "walls_cause_death": False,
    "map_width": 20,
    "map_height": 14,
}


def reference(name, **options):
    # It plays one step more than its limit.
    return SMAX(scenario=map_name_to_scenario(name), max_steps=99, **options)


def copied(peer, own, steps):
    """Our variables as the reference's state."""
    return State(
        unit_positions=own["position"],
        unit_alive=own["health"] > 0,
        unit_teams=np.broadcast_to(np.float32(peer.teams), own["health"].shape),
        unit_health=own["health"],
        unit_types=own["kind"],
        unit_weapon_cooldowns=own["cooldown"],
        prev_movement_actions=MOVES[np.minimum(own["order"], STOP)],
        prev_attack_actions=np.where(own["order"] >= ATTACK, own["order"], 0).astype(np.int32),
        step=steps,
        done=np.zeros(len(steps), bool),
    )


def foes_of(peer):
    """For each unit, the units that its attack actions stand for, padded with itself."""
    allies, units = peer.num_allies, peer.num_agents
    lists = [range(allies, units) if i < allies else range(allies)[::-1] for i in range(units)]
    return np.array([[*own, *[i] * (units - len(own))] for i, own in enumerate(lists)])


def choose(peer, state, random):
    """Orders for all units. By the row and the team, they fight, flee, idle or act at random."""
    rows, units = state.unit_alive.shape
    foes, every = foes_of(peer), np.arange(rows)[:, None, None]
    offsets = state.unit_positions[every, foes] - state.unit_positions[:, :, None]
    living = state.unit_alive[every, foes] & (foes != np.arange(units)[:, None])
    distances = np.where(living, np.linalg.norm(offsets, axis=-1), np.inf)
    in_reach = distances < np.array(peer.unit_type_attack_ranges)[state.unit_types][..., None]
    weakest = np.where(in_reach, state.unit_health[every, foes], np.inf).argmin(-1)
    nearest = np.take_along_axis(offsets, distances.argmin(-1)[..., None, None], 2)[:, :, 0]
    fight = np.where(in_reach.any(-1), ATTACK + weakest, (nearest @ MOVES[:4].T).argmax(-1))
    choices = ATTACK + np.where(peer.teams, peer.num_allies, peer.num_enemies)
    anything = random.integers(choices, size=(rows, units))  # Some of these are masked.
    teams = np.array(peer.teams, int)
    styles = np.array([(0, 0)] * 9 + [(1, 0), (0, 1), (1, 1), (2, 0), (2, 3), (3, 2), (3, 3)])
    orders = fight, anything, np.broadcast_to(3 - 2 * teams, fight.shape), STOP
    return np.choose(styles[np.arange(rows) % 16][:, teams], orders)


class Twin:
    """Takes each of our steps again in the reference, from our state and with our orders."""

    def __init__(self, peer, rows):
        self.peer, self.rows, self.delays, self.happened = peer, rows, [], Counter()
        self.teams = {
            "ally": peer.agents[: peer.num_allies],
            "enemy": peer.agents[peer.num_allies :],
        }
        self.step, self.view = batched(self._step), batched(self._view)

    def _step(self, key, state, orders):
        peer, actions = self.peer, dict(zip(self.peer.agents, orders, strict=True))
        _, after, rewards, done, _ = peer.step_env(key, state, actions)
        ticks = peer.step_env(key, state, actions, True)
        ticks = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), state, ticks)
        return after, stacked(rewards, peer.agents), stacked(done, peer.agents), ticks

    def _view(self, state):
        parts = {"observation": self.peer.get_obs(state)}
        parts["action_mask"] = self.peer.get_avail_actions(state)
        view = {
            (team, x): stacked(parts[x], own) for team, own in self.teams.items() for x in parts
        }
        return view | {("state",): self.peer.get_world_state(state)}

    def close_calls(self, positions):
        """The rows in which rounding could decide whether a unit is in reach or in sight."""
        apart = np.linalg.norm(positions[..., None, :] - positions[..., None, :, :], axis=-1)
        foes = apart[..., : self.peer.num_allies, self.peer.num_allies :]
        margins = foes[..., None] - [2, 5, 6], apart[..., None] - [8, 9, 10]
        return np.abs(np.hstack([x.reshape(self.rows, -1) for x in margins])).min(-1) < 2e-5

    def compare_view(self, data, state, sure):
        for key, theirs in self.view(state).items():
            if key[0] in data:
                assert_allclose(data[key][sure], np.array(theirs)[sure], atol=5e-4, err_msg=key)

    def compare_step(self, before, own, data):
        peer, allies = self.peer, self.peer.num_allies
        after, rewards, dead, ticks = on_host(
            self.step(keys(self.rows), before, np.int32(own["order"]))
        )
        sure = ~self.close_calls(ticks.unit_positions)
        alive = after.unit_alive & sure[:, None]
        assert_array_equal(own["health"][sure], after.unit_health[sure])
        assert_allclose(own["position"][alive], after.unit_positions[alive], atol=5e-4)

        # A shot's random delay is all that differs: check its size, and give it to the reference.
        shots = np.diff(ticks.unit_weapon_cooldowns, axis=1) > 0
        shot, waited = shots.any(1), (7 - shots.argmax(1)) * TICK
        usual = np.array(peer.unit_type_weapon_cooldowns)[after.unit_types]
        self.delays += (own["cooldown"] + waited - usual)[shot & alive].tolist()
        cooldowns = np.where(shot, own["cooldown"], after.unit_weapon_cooldowns)
        self.compare_view(data, after.replace(unit_weapon_cooldowns=cooldowns), sure)

        stands = after.unit_alive[:, :allies].any(-1), after.unit_alive[:, allies:].any(-1)
        won, lost, over = stands[0] & ~stands[1], stands[1] & ~stands[0], ~(stands[0] & stands[1])
        late = after.step == 100
        assert_array_equal(after.done, over | late)
        flags = {"terminated": over, "truncated": late}
        for key, theirs in {**flags, ("info", "won"): won, ("info", "lost"): lost}.items():
            assert_array_equal(data[key][sure, 0], theirs[sure])
        if "enemy" not in data:
            assert_allclose(data["reward"][sure], rewards[sure, :1], atol=1e-6)
        for team, units in ("ally", slice(allies)), ("enemy", slice(allies, None)):
            if team in data:
                ours = data[team][sure]
                assert_allclose(ours["reward"][..., 0], rewards[sure, units], atol=1e-6)
                ended = dead[:, units] | over[:, None]
                lived = before.unit_alive[:, units]
                assert_array_equal(ours["terminated"][..., 0], np.where(lived, ended, True)[sure])

        at_wall = (after.unit_positions <= 0) | (
            after.unit_positions >= (peer.map_width, peer.map_height)
        )
        moved = (after.unit_positions != before.unit_positions).any(-1)
        found = {
            "win": won,
            "loss": lost,
            "draw": over & ~won & ~lost,
            "time limit": late,
            "death at a wall": at_wall.any(-1) & before.unit_alive & dead,
            "life at a wall": at_wall.any(-1) & ~dead,
            "pushed": moved & (own["order"] >= STOP),
            "paid when dead": ~before.unit_alive & (rewards != 0),
            "attack out of reach": (own["order"] >= ATTACK) & ~shot & (own["cooldown"] < -TICK),
        }
        self.happened.update({name: int(x[sure].sum()) for name, x in found.items()})
        self.happened["compared"] += int(sure.sum())


def line_up(env):
    """Two like armies stand in pairs, and any shot kills. So those who fight, draw."""
    pairs = env.variables["health"].shape[1] // 2
    places = [(x, 3 + 6.5 * k) for x in (15, 16.5) for k in range(pairs)]
    env.variables["position"][:], env.variables["health"][:] = torch.tensor(places), 1


def play(env, peer, steps, prepare=lambda env: None):
    """Yields our variables and the reference's state before each step, and our results after."""
    rows, random = len(env.reset()), np.random.default_rng(0)
    data, clock, allies = env.current_input(), np.zeros(rows, np.int32), peer.num_allies
    prepare(env)
    for _ in range(steps):
        own = variables(env)
        state = copied(peer, own, clock)
        orders = torch.tensor(choose(peer, state, random))
        data["ally", "action"] = orders[:, :allies]
        if "enemy" in data:
            data["enemy", "action"] = orders[:, allies:]
        results, after = env.step(data)["next"], variables(env)
        given = np.s_[:, : None if "enemy" in data else allies]
        assert_array_equal(after["order"][given], np.where(state.unit_alive, orders, STOP)[given])
        yield data, state, after, results
        done = results["done"][:, 0]
        data, clock = env.reset({"_reset": done}), np.where(done, 0, clock + 1).astype(np.int32)


@pytest.mark.parametrize(
    ("name", "two_teams", "options", "absent"),
    [
        ("2s3z", False, {}, {"life at a wall"}),
        slow("smacv2_5_units", True, {}, {"life at a wall"}),
        slow("3s_vs_5z", True, SELF_PLAY, {"death at a wall", "draw"}),
    ],
    ids=["2s3z", "smacv2_5_units", "3s_vs_5z"],
)
def test_battles_match_step_for_step(name, two_teams, options, absent):
    rows, peer = 64, reference(name, **options)
    env = marl_envs.make(f"smax/{name}", rows, seed=0, scripted_enemy=not two_teams, **options)
    twin = Twin(peer, rows)
    for data, before, own, results in play(env, peer, 170):
        twin.compare_view(data, before, ~twin.close_calls(before.unit_positions))
        twin.compare_step(before, own, results)
    assert twin.happened["compared"] > 0.97 * rows * 170
    if peer.num_allies == peer.num_enemies:
        for _, *step in play(env, peer, 1, line_up):
            twin.compare_step(*step)
    assert {event for event, count in twin.happened.items() if count == 0} <= absent
    delays = np.sort(twin.delays)
    assert delays[0] > -TICK - 1e-5 and delays[-1] < 2 * TICK + 1e-5
    assert_allclose(delays, np.linspace(-TICK, 2 * TICK, len(delays)), atol=0.1 * TICK)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("2s3z", {}),
        slow("smacv2_5_units", {}),
        slow("3s_vs_5z", {"attack_mode": "random"}),
        slow("2s3z", {"enemy_shoots": False}),
    ],
    ids=str,
)
def test_the_script_chooses_as_the_references_does(name, options):
    """The reference chooses many times in each state, which shows the odds of each order."""
    rows, tries, peer = 32, 80, reference(name)
    env, twin = marl_envs.make(f"smax/{name}", rows, seed=0, **options), Twin(peer, rows)
    shoots, mode = options.get("enemy_shoots", True), options.get("attack_mode", "closest")
    policy = jax.vmap(jax.vmap(create_heuristic_policy(peer, 1, shoots, mode)), (None, 0, 0))
    shape = rows, peer.num_enemies
    decide = batched(policy, (0, None, None))
    draws = keys(tries * shape[1]).reshape(tries, shape[1], -1)
    goals, targets = np.zeros((*shape, 2), np.float32), np.full(shape, -1)
    happened, expected = Counter(), Counter()
    for _, before, own, _ in play(env, peer, 70):
        goals[before.step == 0], targets[before.step == 0] = 0, -1
        seen = twin.view(before)["enemy", "observation"]
        theirs, memory = on_host(decide(draws, HeuristicPolicyState(goals, targets), seen))
        orders = own["order"][:, peer.num_allies :]
        counted = before.unit_alive[:, peer.num_allies :]
        counted = counted & ~twin.close_calls(before.unit_positions)[:, None]
        odds = (theirs == orders).mean(0)
        assert odds[counted].min() > 0
        # Carry on from the memory of a try that chose as we did.
        goals = memory.default_target[0]
        targets = np.take_along_axis(
            memory.last_attacked_enemy, (theirs == orders).argmax(0)[None], 0
        )[0]
        free = counted & (odds < 1)
        happened.update(orders[free].tolist())
        expected.update(theirs[:, free].flatten().tolist())
        happened["attack"] += int((orders[counted] >= ATTACK).sum())
        happened["blind"] += int(
            (counted & ~(seen[..., 13 * (shape[1] - 1) : -10] != 0).any(-1)).sum()
        )
    assert (happened["attack"] > 500) == shoots and happened["blind"] > 500
    assert expected.total() > 300 * tries
    for order, count in expected.items():
        assert abs(happened[order] - count / tries) < 4 * (count / tries) ** 0.5, order


@pytest.mark.parametrize("name", ["2s3z", slow("smacv2_5_units")])
def test_starts_have_the_references_distribution(name):
    env, peer = marl_envs.make(f"smax/{name}", 6_000, seed=0), reference(name)
    env.reset()
    ours = copied(peer, variables(env), np.zeros(6_000))
    theirs = on_host(batched(lambda key: peer.reset(key)[1])(keys(6_000)))

    def features(state):
        places, kinds = state.unit_positions, state.unit_types.astype(int)
        assert_array_equal(state.unit_health, np.array(peer.unit_type_health)[kinds])
        assert_array_equal(kinds[:, :5], kinds[:, 5:])
        assert not (state.unit_weapon_cooldowns.any() or state.prev_movement_actions.any())
        found = {"kinds": kinds[:, :2] @ [6, 1], "last kind": kinds[:, 4]}
        for i in range(10):
            found |= {f"x {i}": places[:, i, 0] // 1, f"y {i}": places[:, i, 1] // 1}
            for j in range(i):
                gap = np.linalg.norm(places[:, i] - places[:, j], axis=-1)
                found[f"gap {i} {j}"] = np.log2(gap) // 0.5
        return [
            dict(zip(found, row, strict=True)) for row in np.array([*found.values()]).T.tolist()
        ]

    assert_same_distribution(features(ours), features(theirs))


@pytest.mark.parametrize("name", MAP_NAME_TO_SCENARIO)
def test_the_standard_armies_are_the_references(name):
    env, peer = marl_envs.make(f"smax/{name}", 2, seed=0, debug=True), reference(name)
    data, kinds = env.reset(), env.variables["kind"]
    assert data["ally", "observation"].shape == (2, peer.num_allies, peer.obs_size)
    assert data["ally", "action_mask"].shape[-1] == peer.num_ally_actions
    assert data["state"].shape == (2, peer.state_size)
    assert (kinds.numpy() == peer.scenario).all() != peer.smacv2_unit_type_generation


def two_teams(rows):
    return marl_envs.make("smax/3s_vs_5z", rows, scripted_enemy=False, debug=True, seed=0)


def test_each_of_two_teams_is_paid_for_the_others_losses():
    """The allies walk west into the wall, one after another."""
    env = two_teams(1)
    data = env.reset()
    env.variables["position"][0, :3] = torch.tensor([(1, 5), (3, 10), (5, 15)])
    actions = {
        ("ally", "action"): torch.full((1, 3), 3),
        ("enemy", "action"): torch.full((1, 5), 4),
    }
    after = env.rollout(9, lambda x: x.update(actions), auto_reset=False, tensordict=data)["next"][
        0
    ]
    assert_allclose(
        after["enemy", "reward"][..., 0], [[x] * 5 for x in (1 / 3, 1 / 3, 4 / 3)], 1e-6
    )
    assert after["ally", "terminated"][..., 0].sum(-1).tolist() == [1, 2, 3]
    assert after["info", "lost"].flatten().tolist() == [False, False, True]
    assert not (after["ally", "reward"].any() or after["info", "won"].any() or "reward" in after)


@pytest.mark.slow
def test_two_teams_keep_the_rules_and_compile_for_cuda():
    marl_envs.check_env(lambda: two_teams(5))
    assert "malloc" not in compile_for_cuda(two_teams(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack_mode": "nearest"}, "Unknown attack_mode 'nearest'.*closest"),
        ({"scripted_enemy": False, "enemy_shoots": False}, "no script, so leave out enemy_shoots"),
        ({"map_width": 4}, "12 or more"),
        ({"won_battle_bonus": "1"}, "finite number"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        marl_envs.make("smax/3m", **options)
