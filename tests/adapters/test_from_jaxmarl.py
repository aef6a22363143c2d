"""`from_jaxmarl`, against each row stepped alone by JaxMARL's own `step_env`."""

import sys

import jax
import jaxmarl
import numpy as np
import pytest
import torch
from support import run, same
from support.by_hand import seeds
from support.jaxmarl_env import Race
from torchrl.envs.utils import check_env_specs

import marl_envs
from marl_envs import InputError, from_jaxmarl, make


@pytest.fixture(autouse=True, scope="module")
def _quick_compiles():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def by_agent(env, data):
    groups = env.group_map.items()
    return {name: data[group][at] for group, names in groups for at, name in enumerate(names)}


class Alone:
    """One row. Its keys follow from its seed as docs/simulators.md says."""

    def __init__(self, reset, step_env, seed):
        self._reset, self._step, self._episodes = reset, step_env, jax.random.PRNGKey(seed)
        self.reset()

    def reset(self):
        self._episodes, start, self._key = jax.random.split(self._episodes, 3)
        self.seen, self.state = self._reset(start)

    def step(self, actions):
        self._key, use = jax.random.split(self._key)
        self.seen, self.state, *results = self._step(use, self.state, actions)
        return results


def play(env, seed, steps):
    """Compares every row's data. Returns the transitions of those that moved, with their states."""
    source, moves = env.simulator, []
    functions = jax.jit(source.reset), jax.jit(source.step_env)
    singles = [Alone(*functions, own) for own in seeds(seed, len(env.reset()))]
    data = env.current_input()
    for _ in range(steps):
        active = torch.rand(env.batch_size) < 0.85
        transition, data = env.step_and_maybe_reset(env.rand_action(data).set("_step", active))
        for own, single, moved in zip(transition.unbind(0), singles, active, strict=True):
            now, after = by_agent(env, own), by_agent(env, own["next"])
            assert_sees(own, now, single)
            rewards, dones = dict.fromkeys([*now, "__all__"], 0), {"__all__": False}
            if moved:
                # The dead are given their first legal choice.
                chosen = {
                    k: x["action"] if x["alive"] else x["action_mask"].int().argmax()
                    for k, x in now.items()
                }
                before = single.state
                rewards, dones, _ = single.step({k: np.int32(x) for k, x in chosen.items()})
                moves.append((own, before, single.state))
                assert all(after[x]["done"] == bool(dones[x] | dones["__all__"]) for x in now)
            assert_sees(own["next"], after, single)
            assert all(abs(after[x]["reward"] - float(rewards[x])) < 1e-4 for x in now)
            if "reward" in own["next"]:
                assert own["next", "reward"] == float(rewards["__all__"])
            assert own["next", "done"] == bool(dones["__all__"])
            if dones["__all__"]:
                single.reset()
    return moves


def assert_sees(data, agents, single):
    for name, own in agents.items():
        np.testing.assert_allclose(own["observation"], single.seen[name], atol=1e-4)
    assert ("state" in data) == ("world_state" in single.seen)
    if "state" in data:
        np.testing.assert_allclose(data["state"], single.seen["world_state"], atol=1e-4)


def endings(moves):
    flags = ((x["next", "terminated"].item(), x["next", "truncated"].item()) for x, *_ in moves)
    return [own for own in flags if any(own)]


def test_deaths_limits_rewards_after_death_and_frozen_rows():
    env = from_jaxmarl(Race(), num_envs=3, seed=4)
    assert env.observation_spec["agent", "observation"].shape == (3, 3, 3)
    moves = play(env, 4, 30)
    for own, _, state in moves:
        after, step, ends = own["next"], int(state["step"]), np.array(state["ends"])
        # Nothing tells an ending on the limit's own step from the limit.
        assert after["terminated"] == (ends.max() == step < 5) and after["truncated"] == (step == 5)
        dead = ends <= (4 if step == 5 else step)
        assert after["agent", "terminated"][:, 0].tolist() == dead.tolist()
        assert after["agent", "reward"].eq(step).all() and own["agent", "action"].min() >= 2
    assert {*endings(moves)} == {(True, False), (False, True)} and len(endings(moves)) > 9
    assert any(not own["agent", "alive"].all() for own, *_ in moves)
    check_env_specs(env)


def test_a_function_tells_a_true_ending_on_the_limits_step():
    env = from_jaxmarl(
        Race(), num_envs=64, seed=0, terminated=lambda x: x["ends"].max() == x["step"]
    )
    after = env.rollout(5, break_when_any_done=False)["next"]
    step, last = after["agent", "observation"][..., 0, 0], after["state"].amax(-1)
    assert torch.equal(after["terminated"][..., 0], step == last)
    assert torch.equal(after["truncated"][..., 0], step == 5)
    assert (after["terminated"] & after["truncated"]).any()


def test_a_row_does_not_depend_on_the_batch_and_resets_come_in_parts():
    few, many = (from_jaxmarl(Race(), num_envs=n, seed=1, info_keys=["wind"]) for n in (3, 70))

    def rollout(env):
        idle = env.full_action_spec.zero()
        return env.rollout(14, lambda x: x.update(idle), break_when_any_done=False)

    data = rollout(many)
    assert same(rollout(few), data[:3])
    assert data["next", "done"].sum(0).max() > 32  # more than one call resets
    assert torch.equal(
        data["agent", "observation"][:, 1:, 0, 0] == 0, data["next", "done"][:, :-1, 0]
    )
    assert len(data["next", "info", "wind"].unique()) == 70 * 14


def test_shared_arrays_hold_what_copied_ones_do_and_writing_to_them_changes_nothing():
    # Only the large batch's observations are too many to copy.
    few, many = envs = [from_jaxmarl(Race(), num_envs=n, seed=2) for n in (3, 2**14)]
    inputs = [env.reset() for env in envs]
    for step in range(14):
        results = []
        for env, data in zip(envs, inputs, strict=True):
            data.update(env.full_action_spec.zero())
            if step % 3 == 2:
                data["_step"] = torch.arange(len(data)) != 1
            results.append(env.step_and_maybe_reset(data))
        (small, _), (large, _) = results
        assert same(small["next"], large["next"][:3])
        large["next", "agent", "observation"].fill_(-1)
        inputs = [data for _, data in results]
    assert same(few.current_input(), many.current_input()[:3])


def test_infos_are_the_agents_or_the_rows_and_a_reset_has_none():
    env = from_jaxmarl(Race(), num_envs=2, seed=0, max_steps=1, info_keys=["wind", "out"])
    data = env.rollout(1)[:, 0]
    after = data["next"]
    assert torch.equal(after["agent", "info", "out"][..., 0], after["state"] == 1)
    assert after["info_valid", "wind"].all() and after["agent", "info_valid", "out"].all()
    assert (
        after["truncated"].all()
        and not data["info_valid", "wind"].any()
        and not data["info", "wind"].any()
    )


def test_a_snapshot_goes_on_in_another_env_and_another_batch(tmp_path):
    def build(rows, seed, **options):
        return from_jaxmarl(Race(**options), num_envs=rows, seed=seed, info_keys=["wind"])

    def go_on(env):
        torch.manual_seed(0)
        return torch.stack([x.reshape(4) for x, _ in run(env, 9, env.current_input())])

    env, split = build(4, 0), marl_envs.SerialEnv(2, lambda: build(2, 9))
    run(env, 3)
    env.set_seed(5)  # It waits for each row's next reset.
    env.save_snapshot(tmp_path / "a.pt")
    split.load_snapshot(tmp_path / "a.pt")
    assert same(go_on(split), go_on(env))
    with pytest.raises(InputError, match="max_steps=5 there"):
        build(4, 0, max_steps=6).load_snapshot(tmp_path / "a.pt")


def test_unlike_particles_in_one_group_are_only_ever_truncated():
    groups = {"both": ["listener_0", "speaker_0"]}
    source = jaxmarl.make("MPE_simple_speaker_listener_v4", max_steps=2)
    moves = play(from_jaxmarl(source, num_envs=2, seed=0, group_map=groups), 0, 12)
    assert {*endings(moves)} == {(False, True)}
    # JaxMARL's own limit comes a step late.
    assert {int(x.step) for own, _, x in moves if own["next", "done"]} == {3}
    assert make("jaxmarl/MPE_simple_v3", max_steps=30).simulator.max_steps == 30


def test_smax_pays_the_dead_and_tells_a_defeat_from_the_limit():
    env = make("jaxmarl/HeuristicEnemySMAX", 8, seed=0, scenario="3m", max_steps=16)
    data = env.rollout(48, break_when_any_done=False)
    after = data["next"]
    # The world's state starts with ten numbers for each unit, of which the first is its health.
    alive = after["state"][..., :60:10] > 0
    assert torch.equal(
        after["terminated"][..., 0], ~(alive[..., :3].any(-1) & alive[..., 3:].any(-1))
    )
    assert after["ally", "terminated"][~alive[..., :3]].all() and after["terminated"].any()
    cut = (after["truncated"] & ~after["terminated"])[..., 0]
    assert cut.any() and torch.equal(after["ally", "truncated"][cut][..., 0], alive[cut][:, :3])
    dead = ~data["ally", "alive"][..., 0]
    assert (
        after["ally", "reward"][dead].any()
        and (data["ally", "action_mask"][dead].sum(-1) == 1).all()
    )


def test_only_the_prisoner_in_the_room_acts_and_only_telling_is_a_true_ending():
    data = make("jaxmarl/switch_riddle", 200, seed=1).rollout(12, break_when_any_done=False)
    acting = data["agent", "acting"][..., 0]
    assert torch.equal(acting, data["agent", "observation"][..., 0] == 1)
    terminated, truncated = (data["next", x].flatten() for x in ("terminated", "truncated"))
    assert torch.equal(terminated, data["agent", "action"][acting] == 2)
    assert (terminated & truncated).any() and (~terminated & truncated).any()


def test_hanabi_has_turns_masks_and_a_team_reward():
    env = make("jaxmarl/hanabi", 4, seed=0, num_colors=2, hand_size=2, max_life_tokens=1)
    data = env.rollout(20, break_when_any_done=False)
    # A player who waits may only pass, which is the last choice.
    assert torch.equal(data["agent", "acting"][..., 0], ~data["agent", "action_mask"][..., -1])
    assert torch.equal(data["next", "reward"], data["next", "agent", "reward"][..., 0, :])
    assert data["next", "terminated"].sum() > 3 and not data["next", "truncated"].any()


def test_its_import_prints_nothing_to_stdout_and_leaves_the_streams(capfd, monkeypatch):
    again = "jaxmarl", "jaxmarl.environments", "jaxmarl.environments.mabrax"
    for name in (*again, "jaxmarl.registration", "jaxmarl.environments.mabrax.mabrax_env"):
        monkeypatch.delitem(sys.modules, name)
    streams = sys.stdout, sys.stderr, sys.__stdout__
    with pytest.raises(InputError, match="has no env"):
        make("jaxmarl/none")
    assert (sys.stdout, sys.stderr, sys.__stdout__) == streams
    sys.__stdout__.flush()
    out, err = capfd.readouterr()
    assert not out and "submoduled" in err


def test_refusals_and_their_ways_out():
    from jaxmarl.wrappers.baselines import LogWrapper

    with pytest.raises(InputError, match="Pass the env inside it"):
        from_jaxmarl(LogWrapper(Race()))
    with pytest.raises(InputError, match=r"make\('jaxmarl/NAME'\)"):
        from_jaxmarl("hanabi")
    with pytest.raises(InputError, match="Did you mean 'MPE_simple_v3'"):
        make("jaxmarl/MPE_simple")
    with pytest.raises(InputError, match="Did you mean '2s3z'"):
        make("jaxmarl/SMAX", scenario="2s3")
    with pytest.raises(InputError, match="colour"):
        make("jaxmarl/hanabi", colour=1)
    with pytest.raises(InputError, match=r"no info 'wnd'\. Did you mean 'wind'"):
        from_jaxmarl(Race(), info_keys=["wnd"])


def test_a_state_that_starts_whole_and_gains_a_fraction_is_refused():
    class Drifts(Race):
        def step_env(self, key, state, actions):
            return super().step_env(key, {**state, "step": state["step"] - 0.5}, actions)

    with pytest.raises(marl_envs.ContractError, match=r"state\['step'\] is int32 after a reset"):
        from_jaxmarl(Drifts()).rollout(2)
