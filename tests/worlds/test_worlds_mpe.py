"""The particle worlds against `mpe2`, which plays each row alone from the same start."""

import inspect
from importlib import import_module

import numpy as np
import pytest
import torch

import marl_envs
from marl_envs import InputError

MODULES = {
    "simple_spread": "simple_spread_v4",
    "simple_tag": "simple_tag_v4",
    "simple_adversary": "simple_adversary_v3",
    "simple_push": "simple_push_v3",
    "simple_reference": "simple_reference_v3",
    "simple_speaker_listener": "simple_speaker_listener_v4",
}
SIGHTS = [
    {"num_agent_neighbors": 2, "num_landmark_neighbors": 1},
    {"num_agent_neighbors": 1, "num_landmark_neighbors": 5, "radius": 1.0},
    {"radius": 0.8},
    {"num_agent_neighbors": 1, "knn_mode": "masked"},
    {"num_landmark_neighbors": 1, "radius": 0.9, "knn_mode": "masked"},
    {"knn_mode": "masked"},
]
SIZES = {
    "simple_spread": {"N": 4},
    "simple_tag": {"num_good": 3, "num_adversaries": 2, "num_obstacles": 3},
    "simple_adversary": {"N": 3},
    "simple_push": {},
}


def peer_module(name):
    return import_module(f"mpe2.{MODULES[name]}")


def start_like(peer, env, row):
    """Reset `peer` until it has drawn the row's goals, and then put everything in its place."""
    values = {name: x[row].numpy() for name, x in env.variables.items()}
    world = peer.unwrapped.world

    def goals():
        held = (getattr(x, "_goal_b", getattr(x, "_goal_a", None)) for x in world.agents)
        return [world.landmarks.index(goal) for goal in held if goal is not None]

    wanted = np.ravel(values.get("goal", [])).tolist()
    peer.reset()
    while goals()[: len(wanted)] != wanted:
        peer.reset()
    for entity, place in zip(
        world.entities, [*values["position"], *values["landmarks"]], strict=True
    ):
        entity.state.p_pos = place.copy()


def chasing_actions(env, generator):
    """Random actions, of which half head for the middle, so that there are collisions."""
    first, actions = 0, {}
    for group, names in env.group_map.items():
        spec = env.full_action_spec[group, "action"]
        place = env.variables["position"][:, first : first + len(names)]
        first += len(names)
        axis = place.abs().argmax(-1)
        inwards = 1 + 2 * axis + (place.gather(-1, axis[..., None])[..., 0] < 0)
        chase = (torch.rand(axis.shape, generator=generator) < 0.5) & (group != "speaker")
        if spec.dtype.is_floating_point:  # Some are out of range, and so clipped by both.
            action = torch.rand(spec.shape, generator=generator) * 1.2 - 0.1
            action += chase[..., None] * (inwards[..., None] == torch.arange(spec.shape[-1]))
        else:
            action = torch.randint(spec.space.n, spec.shape, generator=generator)
            action = torch.where(chase, action // 5 * 5 + inwards, action)
        actions[group, "action"] = action
    return actions


def close(ours, theirs):
    assert ours.shape == np.shape(theirs) and np.abs(ours.numpy() - theirs).max() <= 1e-4


def compare(name, rows=3, steps=40, debug=False, stage=None, **options):
    """Returns how many contacts and early endings there were."""
    env = marl_envs.make(f"mpe/{name}", rows, seed=5, debug=debug, **options)
    peers = [peer_module(name).parallel_env(**options) for _ in range(rows)]
    agents = [(g, k, x) for g, names in env.group_map.items() for k, x in enumerate(names)]
    assert [agent for _, _, agent in agents] == peers[0].possible_agents
    for group, _, agent in agents:
        spec, space = env.full_action_spec[group, "action"], peers[0].action_space(agent)
        assert spec.shape[2:] == space.shape and (space.shape or spec.space.n == space.n)
    for row, peer in enumerate(peers):
        peer.reset(seed=row)
        if stage is not None:
            peer.unwrapped.set_curriculum_stage(stage)
            env.set_reset_options({"curriculum_stage": stage})

    def begin(row, data):
        start_like(peers[row], env, row)
        for group, k, agent in agents:
            close(data[group, "observation"][row, k], peers[row].unwrapped.observe(agent))

    data, generator = env.reset(), torch.Generator().manual_seed(0)
    for row in range(rows):
        begin(row, data)
    contacts = endings = 0
    for count in range(steps):
        if 0 < count < rows:  # The rows' episodes end on different steps.
            data = env.reset({"_reset": torch.arange(rows) == count})
            begin(count, data)
        step, data = env.step_and_maybe_reset(data.update(chasing_actions(env, generator)))
        for row, peer in enumerate(peers):
            given = {agent: step[group, "action"][row, k].numpy() for group, k, agent in agents}
            given = {agent: x.copy() if x.ndim else int(x) for agent, x in given.items()}
            seen, rewards, terminated, truncated, infos = peer.step(given)
            after = step["next"][row]
            close(after["state"], peer.state())
            for group, k, agent in agents:
                own = after[group][k]
                close(own["observation"], seen[agent])
                close(own["reward"], [rewards[agent]])
                assert own["terminated"] == terminated[agent]
                assert own["done"] == (terminated[agent] or truncated[agent]) == after["done"]
                if options.get("benchmark_data"):
                    close(own["info"], np.ravel(infos[agent]["benchmark_data"]))
            solid = [x for x in peer.unwrapped.world.entities if x.collide]
            contacts += sum(
                np.linalg.norm(a.state.p_pos - b.state.p_pos) < a.size + b.size
                for at, a in enumerate(solid)
                for b in solid[:at]
                if a.movable or b.movable
            )
            endings += bool(after["terminated"])
            if after["done"]:
                begin(row, data)
    return contacts, endings


@pytest.mark.parametrize("name", MODULES)
def test_the_defaults_match_through_whole_episodes(name):
    contacts, _ = compare(name, rows=5, steps=80)
    assert (contacts > 5) == (name in ("simple_spread", "simple_tag", "simple_push"))


@pytest.mark.parametrize("name", MODULES)
def test_continuous_actions_match(name):
    # Compiling takes seconds, so other options mostly run the same source as plain Python.
    compare(name, continuous_actions=True, max_cycles=12, debug=name != "simple_reference")


@pytest.mark.parametrize("sight", SIGHTS, ids=str)
@pytest.mark.parametrize("name", SIZES)
def test_limited_sight_matches(name, sight):
    debug = (name, sight) != ("simple_adversary", SIGHTS[1])
    compare(name, rows=2, steps=10, max_cycles=3, debug=debug, **SIZES[name], **sight)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("simple_spread", {"N": 5, "local_ratio": 0.2, "benchmark_data": True}),
        ("simple_spread", {"curriculum": True}),
        ("simple_spread", {"curriculum": True, "stage": 1}),
        ("simple_tag", {**SIZES["simple_tag"], "benchmark_data": True}),
        ("simple_tag", {"num_obstacles": 0, "curriculum": True}),
        ("simple_tag", {"curriculum": True, "stage": 1}),
        ("simple_adversary", {"N": 4, "benchmark_data": True}),
        ("simple_reference", {"local_ratio": 0.9}),
        ("simple_speaker_listener", {"benchmark_data": True}),
    ],
    ids=str,
)
def test_other_options_match(name, options, monkeypatch):
    # In mpe2 1.2 this property of the base class swallows every change of stage.
    monkeypatch.setattr("mpe2._mpe_utils.scenario.BaseScenario.curriculum_stage", 0)
    contacts, _ = compare(name, rows=2, steps=30, debug=True, **options)
    assert contacts or name not in ("simple_spread", "simple_tag")


@pytest.mark.parametrize(("name", "size"), [("simple_spread", {"N": 1}), ("simple_tag", {})])
def test_success_ends_an_episode_early(name, size):
    options = {"debug": bool(size), "terminate_on_success": True, **size}
    assert compare(name, rows=10, steps=60, **options)[1] > 0


@pytest.mark.parametrize("name", MODULES)
def test_every_option_of_mpe2_is_taken_with_its_default(name):
    parameters = inspect.signature(peer_module(name).raw_env).parameters
    defaults = {key: x.default for key, x in parameters.items()}
    del defaults["render_mode"], defaults["dynamic_rescaling"]
    plain, explicit = (marl_envs.make(f"mpe/{name}", 2, seed=0, **x) for x in ({}, defaults))
    assert (plain.reset() == explicit.reset()).all()


@pytest.mark.parametrize(("name", "extent"), [("simple_reference", 1.0), ("simple_tag", 0.9)])
def test_starts_are_spread_evenly(name, extent):
    env = marl_envs.make(f"mpe/{name}", 20_000, seed=1)
    env.reset()
    places = [env.variables["position"], env.variables["landmarks"] / extent]
    places = torch.cat(places, 1).flatten(1)
    assert 0.999 < places.abs().max() <= 1
    assert (places.T.cov() - torch.eye(places.shape[1]) / 3).abs().max() < 0.012
    if "goal" in env.variables:
        pairs = (env.variables["goal"] * torch.tensor([3, 1])).sum(-1).bincount() / 20_000
        assert len(pairs) == 9 and (pairs - 1 / 9).abs().max() < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"N": 1, "terminate_on_success": True},
        {"N": 4, "continuous_actions": True, "local_ratio": 0.3},
    ],
    ids=str,
)
def test_the_tensor_form_agrees_with_the_compiled_one(options):
    kernel = marl_envs.make("mpe/simple_spread", 7, seed=3, debug=bool(options), **options)
    tensor = marl_envs.make("mpe/simple_spread_tensor", 7, seed=3, **options)
    one, other, generator = kernel.reset(), tensor.reset(), torch.Generator().manual_seed(0)
    for _ in range(80):
        for name in "position", "velocity":  # Contacts would magnify float32's rounding.
            kernel.variables[name] = getattr(tensor, name)
        actions = chasing_actions(kernel, generator)
        ours, one = kernel.step_and_maybe_reset(one.update(actions))
        theirs, other = tensor.step_and_maybe_reset(other.update(actions))
        for a, b in (ours, theirs), (one, other):
            torch.testing.assert_close(a.to_dict(), b.to_dict(), rtol=0, atol=1e-4)


def test_the_tensor_form_keeps_to_its_device():
    env = marl_envs.make("mpe/simple_spread_tensor", 5, device="meta")
    env.on_reset(torch.ones(5, dtype=torch.bool, device="meta"))
    result = env.on_step({"agent": torch.zeros(5, 3, dtype=torch.int64, device="meta")})
    values = [result["agent"]["reward"], result["terminated"], *env.observe().values()]
    assert all(value.is_meta for value in values)


def test_max_steps_replaces_the_default_limit():
    data = marl_envs.make("mpe/simple_spread", 2, max_steps=40).rollout(99)
    assert data.shape == (2, 40) and data["next", "truncated"][:, -1].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 3}, "no option 'n'"),
        ({"local_ration": 1}, "Did you mean 'local_ratio'"),
        ({"N": 0}, "N must be"),
        ({"N": 10**6}, "GiB"),
        ({"local_ratio": 1.5}, "from 0 to 1"),
        ({"continuous_actions": "no"}, "True or False"),
        ({"radius": 0}, "positive"),
        ({"knn_mode": "mask"}, "Did you mean 'masked'"),
        ({"max_cycles": 5, "max_steps": 6}, "give one"),
        ({"render_mode": "rgb_array"}, r"env.render\(\)"),
        ({"device": "mps"}, "CPU"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        marl_envs.make("mpe/simple_spread", 2, **options)
