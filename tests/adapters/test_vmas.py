"""The VMAS adapter, against VMAS itself and TorchRL's wrapper."""

import copy
import random

import numpy as np
import pytest
import torch
import vmas
from support import flat, run, same
from support.marks import slow_among
from torchrl.envs import MarlGroupMapType, VmasEnv, check_env_specs

from marl_envs import InputError, from_vmas, list_envs, make
from marl_envs.transforms import StepCounter

SCENARIOS = vmas.scenarios + vmas.mpe_scenarios + vmas.debug_scenarios


def agents_of(env, data, name):
    """Each agent's entry, in VMAS's order."""
    found = {
        agent: data[group][:, index][name]
        for group, agents in env.group_map.items()
        for index, agent in enumerate(agents)
    }
    return [found[agent.name] for agent in env.simulator.agents]


def test_every_scenario_is_listed():
    assert [x for x in list_envs() if x.startswith("vmas/")] == sorted(
        f"vmas/{x}" for x in SCENARIOS
    )
    assert len(SCENARIOS) == 41


@pytest.mark.parametrize("scenario", slow_among(SCENARIOS, "road_traffic", "sampling"))
def test_groups_and_specs_are_torchrls(scenario):
    env, peer = make(f"vmas/{scenario}", 2, max_steps=2), VmasEnv(scenario, num_envs=2)
    assert env.group_map == peer.group_map
    data, expected = env.rollout(3, break_when_any_done=False), peer.rollout(1)[:, 0]
    assert flat(data, "next", "done")[1::3] == [True, True] or data["next", "terminated"].any()
    for group, agents in env.group_map.items():
        for index in range(len(agents)):
            ours, theirs = data[:, 0]["next", group][:, index], expected["next", group][:, index]
            for key, value in theirs.items(True, True):
                assert (ours[key].shape, ours[key].dtype) == (value.shape, value.dtype)
            specs = (x.full_action_spec[group][:, index]["action"] for x in (env, peer))
            assert next(specs) == next(specs)


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ("navigation", {}),
        ("balance", {"continuous_actions": False}),
        ("simple_world_comm", {"continuous_actions": False, "multidiscrete_actions": True}),
        ("simple_speaker_listener", {"dict_spaces": True}),
        ("simple_crypto", {}),
        ("football", {"dict_obs": True, "ai_red_agents": False}),
    ],
)
def test_each_episode_is_what_vmas_gives_from_the_same_start(scenario, options):
    env = from_vmas(vmas.make_env(scenario, 3, max_steps=4, seed=0, **options))
    check_env_specs(env, return_contiguous=False, break_when_any_done=False)
    data = env.reset()
    env.simulator.steps += torch.arange(3)
    ends = torch.zeros(3)
    for _ in range(12):
        alone = copy.deepcopy(env.simulator)
        alone.dict_spaces, alone.terminated_truncated = False, True
        data = env.rand_action(data)
        seen, rewards, terminated, truncated, _ = alone.step(agents_of(env, data.clone(), "action"))
        transition, data = env.step_and_maybe_reset(data)
        after = transition["next"]
        for ours, theirs in zip(agents_of(env, after, "observation"), seen, strict=True):
            assert (ours == theirs).all()
        assert torch.equal(torch.cat(agents_of(env, after, "reward")).flatten(), torch.cat(rewards))
        assert (flat(after, "terminated"), flat(after, "truncated")) == (
            terminated.tolist(),
            truncated.tolist(),
        )
        ends += after["done"].squeeze(-1)
    assert ends.min() >= 3


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ("balance", {}),
        ("balance", {"multidiscrete_actions": True}),
        ("simple_speaker_listener", {"group_map": MarlGroupMapType.ALL_IN_ONE_GROUP}),
        ("simple_reference", {}),
    ],
)
def test_one_hot_actions_have_torchrls_specs_and_the_effect_of_their_indices(scenario, options):
    options = {"continuous_actions": False, **options}
    peer = VmasEnv(scenario, num_envs=3, categorical_actions=False, **options)
    hot, plain = (
        make(f"vmas/{scenario}", 3, seed=0, max_steps=2, categorical_actions=x, **options)
        for x in (False, True)
    )
    specs = [x["action"] for x in hot.full_action_spec["agents"].unbind(1)]
    assert specs == [x["action"] for x in peer.full_action_spec["agents"].unbind(1)]
    data, other = hot.reset(), plain.reset()
    for _ in range(5):
        data, other = hot.rand_action(data), plain.rand_action(other)
        for index, spec in enumerate(specs):
            chosen = spec.to_categorical(data["agents"][:, index]["action"])
            other["agents"][:, index]["action"].copy_(chosen)
        (one, data), (two, other) = (
            hot.step_and_maybe_reset(data),
            plain.step_and_maybe_reset(other),
        )
        assert same(one["next"], two["next"])


def test_what_torchrls_scripts_read_is_there_under_a_transform():
    ours, peer = make("vmas/simple_tag", 2, seed=0), VmasEnv("simple_tag", num_envs=2)
    env = ours.append_transform(StepCounter())
    for name in "n_agents", "agent_names", "num_envs", "continuous_actions", "categorical_actions":
        assert getattr(env, name) == getattr(peer, name)
    assert env.render(mode="rgb_array").any()
    env.reset()
    frame = env.render(mode="rgb_array", agent_index_focus=None)
    assert np.array_equal(frame, ours.render(0)) and np.array_equal(frame, ours.render("rgb_array"))
    assert np.array_equal(env.render(mode="rgb_array", env_index=1), ours.render(1))
    assert not np.array_equal(frame, ours.render(1))
    # The last agent is the green one.
    focused = env.render(agent_index_focus=3)
    assert focused[len(focused) // 2, len(focused) // 2].argmax() == 1
    with pytest.raises(InputError, match="opens no window"):
        env.render(mode="human")


def test_the_time_limit_is_a_truncation_for_every_agent():
    after = make("vmas/simple_spread", 2, max_steps=3).rollout(9)[:, -1]["next"]
    assert after["truncated"].all() and after["agents", "truncated"].all()
    assert not after["terminated"].any() and not after["agents", "terminated"].any()


def test_reward_is_called_once_an_agent_and_step():
    simulator, calls = vmas.make_env("navigation", 3, max_steps=2), []
    reward = simulator.scenario.reward
    simulator.scenario.reward = lambda agent: calls.append(agent.name) or reward(agent)
    run(from_vmas(simulator), 5)
    assert calls == [f"agent_{i}" for i in range(4)] * 5


@pytest.mark.parametrize("scenario", ["discovery", "het_mass", "navigation"])
def test_random_state_is_private(scenario):
    def rollout(env, disturb):
        actions = env.full_action_spec.zero()
        return env.rollout(7, lambda td: td.update(actions), disturb, break_when_any_done=False)

    def disturb(*_):
        make(f"vmas/{scenario}", 2, seed=5).reset()
        vmas.make_env(scenario, 2, seed=5)

    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    env = make(f"vmas/{scenario}", 3, seed=1, max_steps=2)
    expected = rollout(env, None)
    assert torch.equal(before[0], torch.get_rng_state()) and before[2] == random.getstate()
    assert np.array_equal(before[1], np.random.get_state()[1])
    assert same(rollout(make(f"vmas/{scenario}", 3, seed=1, max_steps=2), disturb), expected)
    env.set_seed(1)
    key = ("next", next(iter(env.group_map)), "observation")
    assert torch.equal(rollout(env, None)[key], expected[key])
    assert not torch.equal(
        rollout(make(f"vmas/{scenario}", 3, seed=2, max_steps=2), None)[key], expected[key]
    )


def test_from_vmas_follows_the_simulators_seed():
    starts = [
        from_vmas(vmas.make_env("navigation", 2, seed=s)).reset()["agents", "observation"]
        for s in (0, 1, 0)
    ]
    assert torch.equal(starts[0], starts[2]) and not torch.equal(starts[0], starts[1])


def test_workers_share_the_rows_and_no_starts(closing):
    env = closing(make("vmas/simple_crypto", 6, 2, seed=0, max_steps=2, dim_c=16))
    data = env.rollout(6, break_when_any_done=False)
    assert env.batch_size == (2, 3) and data["next", "done"].sum() == 18
    starts = data["alice", "observation"][..., 0, :][:, :, ::2]
    assert len(starts.flatten(0, 2).unique(dim=0)) == 18


def test_a_group_map_can_be_given():
    env = make("vmas/simple_tag", 2, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP)
    assert [x["observation"].shape[-1] for x in env.reset()["agents"].unbind(1)] == [16, 16, 16, 14]
    with pytest.raises(InputError, match="group_map must put each of"):
        make("vmas/simple_tag", group_map={"some": ["agent_0"]})


def test_actions_out_of_bounds_are_refused_or_clamped():
    strict, clamping = (make("vmas/simple", 2, seed=0, clamp_actions=x) for x in (False, True))
    data, _ = strict.reset(), clamping.reset()
    data["agents", "action"] = torch.full((2, 1, 2), 1.5)
    with pytest.raises(InputError, match=r"from -1 to 1; got 1\.5"):
        strict.step(data.clone())
    expected = clamping.step(data.clone())["next"]
    assert same(strict.step(data.set(("agents", "action"), torch.ones(2, 1, 2)))["next"], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: make("vmas/navigation", n_agent=3),
            "no option 'n_agent'. Did you mean 'n_agents'",
        ),
        (lambda: make("vmas/navigation", agents_with_same_goal=2), "cannot be collidables"),
        (lambda: from_vmas("navigation"), r"use make\('vmas/NAME'\)"),
        (lambda: from_vmas(vmas.make_env("simple", 1, grad_enabled=True)), "no gradients"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
