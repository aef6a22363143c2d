"""Users' own VMAS scenarios, scenarios that are changed after `make`, and threads."""

import copy
import threading

import pytest
import torch
import vmas
from support import run, same
from support.marks import slow_among

from marl_envs import from_vmas, make
from marl_envs.adapters.vmas.catalogue import scenario_files

Spread = type(vmas.make_env("simple_spread", 1).scenario)


class Ages(Spread):
    """It keeps an `(agents, rows)` table, and draws one mass at every reset."""

    def make_world(self, batch_dim, device, **options):
        self.age, self.rest = torch.zeros(3, batch_dim), torch.zeros(batch_dim, 3)
        return super().make_world(batch_dim, device, **options)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        rows = slice(None) if env_index is None else env_index
        self.age[:, rows] = self.rest[rows] = 0
        self.mass = self.world.agents[0].mass = 1 + torch.rand(()).item()

    def post_step(self):
        self.age, self.rest = self.age + 1, self.rest - 1

    def observation(self, agent):
        at = self.world.agents.index(agent)
        return torch.stack([self.age[at], -self.rest[:, at]], -1)


@pytest.mark.parametrize("rows", [3, 4])
def test_a_scenario_of_ones_own_may_keep_its_rows_in_any_dimension(rows):
    env = from_vmas(vmas.make_env(Ages(), rows))
    run(env, 2)
    env.reset_rows(1)
    assert env.world.agents[0].mass == env.scenario.mass
    for _ in range(2):
        env.step_rows(env.rand_action(), [0, 1])
    seen = env.rand_step()["next", "agents", "observation"]
    assert seen.flatten(1).tolist() == [[age] * 6 for age in [5, 3, 3, 3][:rows]]


def test_the_joints_of_its_other_rows_stay():
    class Own(type(vmas.make_env("buzz_wire", 1).scenario)):
        pass

    disturbed, calm = (from_vmas(vmas.make_env(Own(), 2), seed=0) for _ in range(2))
    actions = calm.rand_action()
    for env in disturbed, calm:
        env.reset()
        env.step(actions.clone())
    disturbed.reset_rows(0)
    assert same(*(x.step(actions.clone())["next"][1] for x in (disturbed, calm)))


def far_start(scenario):
    reset = type(scenario).reset_world_at

    def start(self, env_index=None):
        reset(self, env_index)
        self.world.agents[0].set_pos(torch.tensor([7.0, 7.0]), env_index)

    return start


CHANGES = {
    "a sensor": lambda x: setattr(x.world.agents[0].sensors[0], "_max_range", 5.0),
    "a tensor in place": lambda x: x.world.agents[0].sensors[0]._angles.add_(1),
    "a shape": lambda x: setattr(x.world.agents[1].shape, "_radius", 0.4),
    "a goal": lambda x: setattr(x.world.agents[0], "goal", x.world.agents[1]),
    "a method": lambda x: setattr(x, "reset_world_at", far_start(x).__get__(x)),
    "its class": lambda x: setattr(type(x), "reset_world_at", far_start(x)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_scenario_is_reset_as_vmas_resets_it(change):
    env = make("vmas/navigation", 3, seed=0)
    run(env, 1)
    env.reset_rows(0)
    CHANGES[change](env.scenario)
    env.rand_step()
    twin, stream = copy.deepcopy(env.scenario), copy.deepcopy(env._boundary.engine._resets)
    with stream:
        twin.env_reset_world_at(1)
    expected = torch.stack([twin.observation(agent)[1] for agent in twin.world.agents])
    assert torch.equal(env.reset_rows(1)["agents", "observation"][1], expected)


def test_a_copy_of_an_env_goes_on_alike_and_notices_changes_of_its_own():
    env = make("vmas/navigation", 3, seed=0)
    run(env, 1)
    twin = copy.deepcopy(env)
    assert same(env.reset_rows(0), twin.reset_rows(0))
    for each in env, twin:
        CHANGES["a sensor"](each.scenario)
    assert same(env.reset_rows(1), twin.reset_rows(1)) and twin._boundary.engine._watch is None


def test_a_changed_tensor_is_not_wiped_and_a_snapshot_knows_of_the_change():
    env, other = (make("vmas/give_way", 2, seed=seed, max_steps=2) for seed in (0, 1))
    run(env, 1)
    gravity = env.world.agents[0].gravity = torch.ones(2, 2)
    other.load_state_dict(env.state_dict())
    actions = env.rand_action()
    for _ in range(4):
        assert same(*(x.step_and_maybe_reset(actions.clone())[1] for x in (env, other)))
    assert gravity.eq(1).all() and other._boundary.engine._watch is None


@pytest.mark.filterwarnings("ignore:Force limits")
@pytest.mark.parametrize("scenario", slow_among(scenario_files(), "road_traffic", "sampling"))
def test_settings_do_not_depend_on_the_seed_and_playing_changes_nothing(scenario):
    env, other = (make(f"vmas/{scenario}", 2, seed=seed, max_steps=2) for seed in (0, 1))
    engine = env._boundary.engine
    run(env, 1)
    env.reset_rows(0)
    env.rand_step()
    # Neither is a change.
    env.world.agents[0].set_pos(torch.zeros(2), 0)
    env.scenario.note = "mine"
    assert engine.state().settings == other._boundary.engine.state().settings
    assert engine._watch is not None


def test_threads_disturb_neither_each_others_envs_nor_the_global_generator():
    def play(env, found):
        data = env.reset()
        for _ in range(6):
            data = env.step_and_maybe_reset(data.update(env.full_action_spec.zero()))[1]
            found.append(data["agents", "observation"])

    def pairs():
        return [(make("vmas/discovery", 2, seed=x, max_steps=2), []) for x in (0, 1)]

    alone, together, draws = pairs(), pairs(), []
    for pair in alone:
        play(*pair)
    threads = [threading.Thread(target=play, args=pair) for pair in together]
    torch.manual_seed(5)
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):  # as a policy would
        draws.append(torch.rand(()))
        threads[0].join(0.001)
    assert all(torch.equal(torch.stack(x[1]), torch.stack(y[1])) for x, y in zip(alone, together))  # noqa: B905
    torch.manual_seed(5)
    assert draws and all(x == torch.rand(()) for x in draws)
