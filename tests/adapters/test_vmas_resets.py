"""Partial resets and frozen rows in every VMAS scenario."""

import copy

import pytest
import torch
import vmas
from support import run, same
from support.marks import slow_among
from torch.overrides import TorchFunctionMode

from marl_envs import from_vmas, make
from marl_envs.adapters.vmas.agents import sense
from marl_envs.adapters.vmas.catalogue import RESET_IN_BATCHES, scenario_files
from marl_envs.snapshot.row_arrays import find_arrays, locate, replace_array

MASK = torch.tensor([False, True, False])


def steps(env, actions):
    return [env.step(action.clone())["next"] for action in actions]


@pytest.mark.parametrize("scenario", slow_among(scenario_files(), "road_traffic", "sampling"))
def test_other_rows_go_on_as_if_there_had_been_no_reset(scenario):
    # How many numbers football's scripted team draws depends on the state of every row.
    options = {"ai_red_agents": False} if scenario == "football" else {}
    disturbed, calm = (make(f"vmas/{scenario}", 3, seed=0, **options) for _ in range(2))
    actions = [calm.rand_action() for _ in range(4)]
    for env in disturbed, calm:
        env.reset()
        before = steps(env, actions[:2])[-1]
    first = disturbed.reset({"_reset": MASK})
    assert same(first[~MASK], before.exclude(*calm.reward_keys)[~MASK])
    assert disturbed.simulator.steps.tolist() == [2, 0, 2]
    for got, expected in zip(steps(disturbed, actions[2:]), steps(calm, actions[2:]), strict=True):
        assert same(got[~MASK], expected[~MASK])


@pytest.mark.parametrize("scenario", slow_among(scenario_files(), "road_traffic", "sampling"))
def test_a_frozen_row_keeps_its_world(scenario):
    env = make(f"vmas/{scenario}", 3, seed=0)
    data = run(env, 1)[-1][1]
    counts = env.simulator.steps.clone()
    before = [copy.deepcopy(entity.state) for entity in env.world.entities]
    after = env.step(env.rand_action(data).set("_step", ~MASK))["next"]
    assert all(after[key][1].abs().sum() == 0 for key in env.reward_keys)
    assert (env.simulator.steps - counts).tolist() == [1, 0, 1]
    for entity, state in zip(env.world.entities, before, strict=True):
        assert all(
            torch.equal(getattr(entity.state, x)[1], getattr(state, x)[1])
            for x in ("pos", "vel", "rot")
        )


class Draws(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(word in func.__name__ for word in ("rand", "uniform", "normal", "multinomial")):
            self.shapes.append(result.shape)
        return result


def draws_for_each_row(scenario):
    world = vmas.make_env(scenario, 37).scenario
    with Draws() as draws:
        world.env_reset_world_at(None)
    source = scenario_files()[scenario].read_text()
    return all(shape[0] == 37 for shape in draws.shapes) and "np.random" not in source


@pytest.mark.parametrize("scenario", sorted(RESET_IN_BATCHES))
def test_a_batched_scenario_draws_nothing_for_the_whole_batch(scenario):
    assert draws_for_each_row(scenario)


@pytest.mark.parametrize("scenario", ["passage", "give_way", "simple_adversary", "het_mass"])
def test_that_check_tells_the_others_apart(scenario):
    assert not draws_for_each_row(scenario)


# Sizes that the scenarios' constant tables have too, and one that they don't.
@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("scenario", sorted(RESET_IN_BATCHES))
def test_a_row_from_the_spare_plays_as_it_would_have_in_the_spare(scenario, rows):
    """The spare is a world that VMAS itself has reset whole; its row 0 goes to the last row."""
    env = make(f"vmas/{scenario}", rows, seed=0)
    run(env, 2)
    resetter = env._boundary.engine._resetter
    resetter.forget()
    first = env.reset({"_reset": torch.arange(rows) == rows - 1})
    alone = vmas.make_env(scenario, rows)
    for path, array in find_arrays(resetter._spare, ()):
        if found := locate(alone.scenario, path, array):
            replace_array(*found, copy.deepcopy(array))
    names = [agent.name for agent in alone.agents]

    def last_row(data, key):
        groups = env.group_map.items()
        own = {x: data[group][-1, i][key] for group, agents in groups for i, x in enumerate(agents)}
        return [own[name] for name in names]

    def assert_close(ours, theirs):
        for one, other in zip(ours, theirs, strict=True):
            torch.testing.assert_close(
                one.flatten(), other[0].flatten().float(), atol=1e-5, rtol=1e-4
            )

    assert_close(last_row(first, "observation"), sense(alone.scenario)[0])
    for _ in range(3):
        data = env.rand_step()
        observations, rewards, _, _ = alone.step(
            [x.expand(rows, -1) for x in last_row(data, "action")]
        )
        assert_close(last_row(data["next"], "reward"), rewards)
        if scenario == "discovery" and any(x[0] > 0 for x in rewards):
            break  # A covered target moves to a random place.
        assert_close(last_row(data["next"], "observation"), observations)


def test_a_partial_reset_is_one_call_and_an_empty_one_is_none(monkeypatch):
    env, calls = make("vmas/simple_spread", 4096, seed=0), []
    before = env.reset()
    reset = type(env.world).reset
    monkeypatch.setattr(type(env.world), "reset", lambda *a: calls.append(a[1]) or reset(*a))
    mask = torch.arange(4096) % 2 == 0
    env.reset({"_reset": mask & False})
    assert calls == []
    first = env.reset({"_reset": mask})
    assert calls == [None] and same(first[~mask], before[~mask])
    starts = torch.cat([first["agents", "observation"][mask], before["agents", "observation"]])
    assert len(starts.unique(dim=0)) == 2048 + 4096


def test_a_changed_setting_reaches_the_next_start():
    env = make("vmas/navigation", 8, seed=0)
    env.reset()
    env.reset({"_reset": torch.arange(8) == 0})
    env.scenario.world_spawning_x = 100
    first = env.reset({"_reset": torch.arange(8) == 1})
    assert first["agents", "observation"][1, :, 0].abs().max() > 1


def test_a_scenario_of_ones_own_is_reset_row_by_row():
    shipped = type(vmas.make_env("simple", 1).scenario)

    class Own(shipped):
        calls = ()

        def reset_world_at(self, env_index=None):
            self.calls += (env_index,)
            super().reset_world_at(env_index)

    env = from_vmas(vmas.make_env(Own(), 3))
    env.reset()
    env.reset({"_reset": ~MASK})
    assert env.scenario.calls == (None, None, 0, 2)


def test_state_that_equals_the_spares_by_chance_is_still_replaced():
    env = make("vmas/simple", 2, seed=0)
    env.reset(), env.reset_rows([1])
    resetter = env._boundary.engine._resetter
    own, spare = (x.world.landmarks[0].state for x in (env.scenario, resetter._spare))
    own.pos = spare.pos.clone()
    env.reset_rows([0])  # It takes the spare's second row.
    assert torch.equal(own.pos[0], spare.pos[1])


def test_values_that_rows_were_given_before_the_wrapping_stay_with_them():
    simulator, masses = vmas.make_env("simple_spread", 4), torch.arange(1.0, 5).view(4, 1)
    simulator.agents[0].mass = masses.clone()
    env, starts = from_vmas(simulator, seed=0), []
    env.reset()
    for row in 3, 2, 3, 1, 3:
        data = env.reset({"_reset": torch.arange(4) == row})
        starts.append(data["agents", "observation"][row, 0, 0].item())
        assert torch.equal(simulator.agents[0].mass, masses)
    assert len(set(starts)) == 5
