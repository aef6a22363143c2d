"""`env.render` with no display, for VMAS and the adapted simulators. See also test_worlds.py."""

import random
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import tianshou.env
import torch
from PIL import Image, ImageSequence
from support.faulty_envs import Count
from support.isaac_stand_in import Direct
from support.marks import slow_among
from support.painter import Painter

import marl_envs
from marl_envs import CallOrderError, ContractError, InputError, from_gymnasium, make
from marl_envs.adapters.envpool.opengl import require_opengl

SCENARIOS = [x for x in marl_envs.list_envs() if x.startswith("vmas/")]
cart_pole = partial(gymnasium.make, "CartPole-v1")


@pytest.fixture(autouse=True)
def _no_display(monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)


def is_picture(frame):
    is_rgb = frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3
    return is_rgb and (frame != frame[0, 0]).any()


def vector(mode, **options):
    envs = gymnasium.make_vec("CartPole-v1", 2, mode, **options)
    return from_gymnasium(envs, seed=0)


SOURCES = {
    "vmas": lambda: make("vmas/navigation", 2, seed=0, max_steps=4),
    "gymnasium": lambda: make("gymnasium/CartPole-v1", 2, seed=0, max_steps=4),
    "sync": lambda: vector("sync"),
    "async": lambda: vector("async", render_mode="rgb_array"),
    "native": lambda: vector("vector_entry_point"),
    "pettingzoo": lambda: make("pettingzoo/mpe2.simple_tag_v4", 2, seed=0, max_cycles=4),
    "turns": lambda: make("pettingzoo/classic.tictactoe_v3", 2, seed=0, render_mode="rgb_array"),
    "envpool": lambda: make("envpool/CartPole-v1", 2, seed=0),
    "tianshou": lambda: marl_envs.from_tianshou(
        tianshou.env.DummyVectorEnv([cart_pole] * 2), seed=0
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_frame_shows_its_row_as_it_moves_and_changes_no_trajectory(source, closing):
    drawn, plain = closing(SOURCES[source]()), closing(SOURCES[source]())
    with pytest.raises(CallOrderError, match="reset"):
        drawn.render()
    frames = []
    torch.manual_seed(0)
    data = drawn.rollout(
        6, callback=lambda *_: frames.append(drawn.render(1)), break_when_any_done=False
    )
    torch.manual_seed(0)
    assert (data == plain.rollout(6, break_when_any_done=False)).all()
    assert all(map(is_picture, frames)) and len({x.shape for x in frames}) == 1
    assert (frames[0] != frames[2]).any() and (drawn.render(0) != drawn.render(1)).any()
    for row in 2, -1, 0.5:
        with pytest.raises(InputError, match="row must be"):
            drawn.render(row)
    drawn.close()
    with pytest.raises(CallOrderError, match="closed"):
        drawn.render()


def same(first, second):
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, torch.Tensor):
        return first.shape == second.shape and ((first == second) | (first != first)).all()
    return first == second or first != first


@pytest.mark.filterwarnings("error:The frame lacks")
@pytest.mark.parametrize("id", slow_among(SCENARIOS, "vmas/road_traffic", "vmas/sampling"))
def test_every_vmas_scenario_shows_its_agents_and_keeps_its_state(id):
    env = make(id, 2, seed=0)
    env.reset()
    before = env.state_dict()
    frame = env.render(1)
    assert is_picture(frame) and same(before, env.state_dict())
    env.world.agents[0].state.pos[1] += 0.1
    assert (env.render(1) != frame).any()
    assert "pyglet.gl" not in sys.modules and "vmas.simulator.rendering" not in sys.modules


def own_scenario(extra_render=None):
    """Two rows, 224 pixels to a unit of length, with the origin at pixel (224, 224)."""
    make("vmas/simple")  # Imports VMAS quietly.
    import vmas
    from vmas.simulator import core

    class Scenario(vmas.simulator.scenario.BaseScenario):
        def make_world(self, batch_dim, device):
            self.viewer_zoom = 1
            world = core.World(batch_dim, device, x_semidim=0.9)
            world.add_agent(core.Agent("agent", core.Sphere(0.1), color=(0, 0, 1), alpha=1))
            world.add_landmark(core.Landmark("box", core.Box(0.6, 0.1), color=(1, 0, 0)))
            world.add_landmark(core.Landmark("line", core.Line(0.5), color=(0, 1, 0)))
            return world

        def reset_world_at(self, index):
            places = [-0.5, 0.0], [0.0, -0.5], [0.5, 0.5]
            for entity, place in zip(self.world.entities, places, strict=True):
                entity.set_pos(torch.tensor(place), index)
            self.world.landmarks[0].set_rot(torch.tensor([torch.pi / 4]), index)

        def observation(self, agent):
            return agent.state.pos

        def reward(self, agent):
            return agent.state.pos[:, 0]

    if extra_render:
        Scenario.extra_render = extra_render
    env = marl_envs.from_vmas(vmas.make_env(Scenario(), 2))
    env.reset()
    return env


def colour(frame, x, y):
    return (frame[round(224 - 224 * y), round(224 + 224 * x)] / 255).round(1).tolist()


def test_vmas_shapes_have_their_places_turns_and_colours():
    env = own_scenario()
    box, line = env.world.landmarks
    box.color = torch.tensor([[1.0, 0, 0], [1, 0, 1]])
    line.is_rendering[1] = False
    frame, white = env.render(0), [1, 1, 1]
    assert [colour(frame, x, 0.5) for x in (0.5, 0.58, 0.62)] == [[0, 0, 1], [0, 0, 1], white]
    assert [colour(frame, -0.5 + 0.15, y) for y in (0.15, 0, -0.15)] == [[1, 0, 0], white, white]
    assert [colour(frame, x, -0.5) for x in (-0.24, 0.24, 0.27)] == [[0, 1, 0], [0, 1, 0], white]
    assert colour(frame, 0.898, 0.95) != white == colour(frame, 0, 0.9)  # walls on two sides
    assert [colour(env.render(1), *x) for x in ((-0.5, 0), (0, -0.5))] == [[1, 0, 1], white]


def test_the_view_follows_a_far_agent_but_not_a_removed_landmark_or_nan():
    env = own_scenario()
    env.world.agents[0].state.pos[:] = torch.tensor([[5.0, 0], [torch.nan, 0]])
    assert (env.render(0) == (0, 0, 255)).all(2).any()
    assert colour(env.render(1), -0.5, 0) == [1, 0, 0]
    env = make("vmas/discovery", 1, seed=0)
    env.reset()
    near = env.render()
    env.world.landmarks[0].state.pos[:] = -500
    assert 0 < (env.render() != near).mean() < 0.02


def test_a_scenarios_own_extras_are_drawn_or_missed_aloud():
    def extra_render(self, env_index=0):
        from vmas.simulator import rendering

        patch = rendering.make_polygon([(0, 0), (0.2, 0), (0.2, 0.05), (0, 0.05)])
        patch.add_attr(rendering.Transform((0, 0.5), torch.pi / 2))
        patch.set_color(0, 0, 0, alpha=0.6)
        return [rendering.Viewer() if env_index else patch]

    env = own_scenario(extra_render)
    assert colour(env.render(0), -0.025, 0.65) == [0.4] * 3
    with pytest.warns(UserWarning, match="lacks what the scenario's extra_render draws.*Viewer"):
        assert is_picture(env.render(1))


def test_a_picture_drawn_with_random_numbers_changes_no_trajectory():
    def observations(callback):
        np.random.seed(0), random.seed(0), torch.manual_seed(0)
        env = from_gymnasium(Painter(lambda: np.zeros((2, 2, 3), np.uint8)), seed=0)
        return env.rollout(4, callback=callback)["observation"].tolist()

    assert observations(lambda env, _: env.render()) == observations(None)


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 1), (4, 5, 3), (4, 5, 4)])
def test_a_frame_is_rgb_and_the_callers(shape):
    own = np.full(shape, 7, np.uint8)
    env = from_gymnasium(Painter(lambda: own))
    env.reset()
    frame = env.render()
    own[:] = 0
    assert frame.shape == (4, 5, 3) and (frame == 7).all()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: from_gymnasium(Painter(None, modes=())), InputError, "has no 'rgb_array'"),
        (lambda: from_gymnasium(Painter(None, render_mode="ansi")), InputError, "Make it with"),
        (lambda: from_gymnasium(Painter(lambda: None)), InputError, "nothing. Try making it"),
        (lambda: from_gymnasium(Painter(lambda: 1 / 0)), InputError, "ZeroDivisionError"),
        (lambda: from_gymnasium(Painter(lambda: __import__("ink"))), InputError, "'ink'.*Install"),
        (lambda: from_gymnasium(Painter(lambda: np.ones((2, 2, 3)))), ContractError, "float64"),
        (lambda: vector("async"), InputError, "render_mode='rgb_array'"),
        (lambda: marl_envs.from_isaaclab(Direct()), InputError, r"env.simulator.render\(\)"),
    ],
)
def test_an_env_that_cannot_draw_says_what_to_do(build, error, message, closing):
    env = closing(build())
    env.reset()
    with pytest.raises(error, match=message):
        env.render()


def test_a_mujoco_pool_with_no_opengl_raises_and_lives_on(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1))
    require_opengl.cache_clear()
    env = make("envpool/InvertedPendulum-v4")
    data = env.reset()
    with pytest.raises(InputError, match="MUJOCO_GL=egl"):
        env.render()
    assert "next" in env.step(env.rand_action(data))


def test_a_flat_row_reaches_its_simulation_through_workers_and_views(closing):
    whole, split = (make("mpe/simple_spread", 6, workers, seed=0) for workers in (0, 2))
    agents = closing(marl_envs.TransformedEnv(marl_envs.AgentsAsBatch(split)))
    with pytest.raises(CallOrderError, match="has not been reset"):
        split.render()
    whole.reset()
    agents.reset()
    assert len({whole.render(row).tobytes() for row in range(6)}) == 6
    for row in range(6):
        assert (split.render(row) == whole.render(row)).all()
        assert (agents.render(3 * row + 2) == whole.render(row)).all()
    with pytest.raises(InputError, match="below 6"):
        split.render(6)


@pytest.mark.parametrize("id", ["gymnasium/CartPole-v1", "gymnasium/Pendulum-v1"])
def test_a_snapshot_taken_after_drawing_loads_into_an_env_that_never_drew(id):
    drawn, fresh = make(id, 2, seed=0), make(id, 2)
    drawn.rollout(3)
    frame = drawn.render(1)
    fresh.load_state_dict(drawn.state_dict())
    assert (fresh.render(1) == frame).all()


class Clock(Count):
    def render(self, row=0):
        return np.full((2, 2, 3), 40 * int(self.steps[row]), np.uint8)


def test_a_gif_shows_only_the_episode_that_replaced_a_broken_one(tmp_path):
    with marl_envs.ParallelEnv(2, partial(Clock, [4]), on_failure="restart") as env:
        env.arm(env.pid()[0], "exits", 3)
        marl_envs.evaluate(env, episodes=4, gif=tmp_path / "a.gif")
        assert env.restarts == [1, 0]
    frames = ImageSequence.Iterator(Image.open(tmp_path / "a.gif"))
    assert [x.convert("L").getpixel((0, 0)) for x in frames] == [0, 40, 80, 120, 160]


def test_a_row_may_be_a_tensor():
    env = Clock([1, 4])
    env.rollout(3, break_when_all_done=True)
    assert [env.render(row)[0, 0, 0] for row in torch.arange(2)] == [40, 120]
