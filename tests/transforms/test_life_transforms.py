"""The transforms that know about lives. The property test has frame stacks and counters too."""

import pytest
import torch
import torchrl.envs
from support import TwoAgentEnv, Walk, counting, flat, run
from support.life_transforms import Oldest, everything
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from marl_envs import (
    ContractError,
    InGroup,
    InputError,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    check_env,
    make,
    split_lives,
)
from marl_envs import transforms as t
from marl_envs.testing import CountingEnv

SEEN = ("agents", "observation")
RESPAWNING = {"n_agents": 2, "lifetimes": [2, 9], "respawn": True}


def test_sums_and_counts_per_life_and_per_episode():
    parts = [
        t.RewardSum(),
        t.RewardSum(out_keys=[("agents", "total")], per="episode"),
        t.StepCounter(),
    ]
    after = TransformedEnv(CountingEnv(5, **RESPAWNING), parts).rollout(
        7, break_when_any_done=False
    )["next"]
    assert (
        flat(after, "agents", "episode_reward")[::2]
        == flat(after, "agents", "step_count")[::2]
        == [1, 2, 1, 2, 1, 1, 2]
    )
    assert flat(after, "agents", "total")[::2] == flat(after, "step_count") == [1, 2, 3, 4, 5, 1, 2]


def test_a_new_episode_has_no_previous_action():
    env = TransformedEnv(CountingEnv([2, 5], num_actions=8), t.PreviousAction())
    data, action = env.reset(), torch.full((2, 1), 7)
    for _ in range(2):
        transition, data = env.step_and_maybe_reset(data.set(("agents", "action"), action))
    action.zero_()
    assert flat(data, "agents", "previous_action") == [0, 7]
    assert flat(env.reset({"_reset": [True, False]}), "agents", "previous_action") == [0, 7]
    assert flat(transition, "next", "agents", "previous_action") == [7, 7]


def test_agent_ids():
    assert (
        flat(TransformedEnv(CountingEnv([2, 2], 3), t.AgentId()).reset(), "agents", "agent_id")
        == [0, 1, 2] * 2
    )
    env = TransformedEnv(make("vmas/simple_tag", 2), t.AgentId(one_hot=True, groups="adversary"))
    data = env.rollout(2)["next"]
    assert (
        torch.equal(data["adversary", "agent_id"][1, 1], torch.eye(3))
        and "agent_id" not in data["agent"]
    )
    with pytest.raises(InputError, match="Did you mean 'adversary'"):
        TransformedEnv(make("vmas/simple_tag"), t.AgentId(groups="adversaries")).reset()


def test_observation_statistics_come_from_living_agents_in_stepping_rows():
    norm = t.NormalizeObservation(clip=None)
    raw, env = Walk(5, seed=0), TransformedEnv(Walk(5, seed=0), norm)
    seen, data = raw.reset(), env.reset()
    samples = [seen["walkers", "observation"].flatten(0, 1)]
    for _ in range(40):
        given = raw.rand_action().set("_step", torch.rand(5) < 0.7)
        counted = seen["walkers", "alive"][..., 0] & given["_step"][:, None]
        (transition, seen), (_, data) = (x.step_and_maybe_reset(given.clone()) for x in (raw, env))
        samples.append(transition["next", "walkers", "observation"][counted])
        samples.append(
            seen["walkers", "observation"][
                transition["next", "done"][:, 0] & given["_step"]
            ].flatten(0, 1)
        )
    samples, statistics = torch.cat(samples).double(), norm.statistics["walkers/observation"]
    assert statistics["count"].tolist() == [len(samples)] * 2 and len(samples) < 400
    torch.testing.assert_close(statistics["mean"], samples.mean(0))
    torch.testing.assert_close(statistics["variance"], samples.var(0, correction=0))

    frozen = t.NormalizeObservation(clip=None).freeze()
    frozen.load_state_dict(norm.state_dict())
    got, unscaled = TransformedEnv(Walk(5, seed=1), frozen).reset(), Walk(5, seed=1).reset()
    expected = (unscaled["walkers", "observation"] - samples.mean(0)) / samples.std(0, correction=0)
    torch.testing.assert_close(got["walkers", "observation"], expected.float())
    assert frozen.statistics["walkers/observation"]["count"][0] == len(samples)
    assert data["walkers", "observation"].isfinite().all()


def test_the_discounted_return_restarts_and_its_variance_is_kept():
    norm = t.NormalizeReward(gamma=0.5, clip=None)
    env = TransformedEnv(CountingEnv(9, 2, lifetimes=[9, 1], max_steps=2), norm)
    rewards = env.rollout(4, break_when_any_done=False)["next", "agents", "reward"]
    # The first agent's return reads 1, 1.5, 1, 1.5; the second lives for one step an episode.
    samples, statistics = torch.tensor([1, 1, 1.5, 1, 1, 1.5]), norm.statistics["agents/reward"]
    assert statistics["count"] == 6
    assert statistics["variance"].item() == pytest.approx(samples.var(correction=0).item())
    assert rewards[3].flatten().tolist() == pytest.approx([1 / samples.std(correction=0).item(), 0])


@pytest.mark.parametrize(
    ("transform", "both_alive", "one_alive"),
    [
        (t.TeamReward(), [2, 2], [0, 3]),
        (t.TeamReward(0.5), [1.5, 2.5], [0, 3]),
        (t.TeamReward(reduce="sum"), [4, 4], [0, 3]),
    ],
)
def test_only_the_living_share_a_reward(transform, both_alive, one_alive):
    class Unequal(CountingEnv):
        def on_step(self, actions):
            result = super().on_step(actions)
            result["agents"]["reward"] = torch.tensor([[1.0, 3.0]] * 3)
            return result

    data = TransformedEnv(Unequal([2] * 3, 2, lifetimes=[1, 9]), transform).rollout(2)
    assert flat(data[2], "next", "agents", "reward") == both_alive + one_alive


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
@pytest.mark.parametrize("where", ["outside", "in the workers"])
def test_recurrent_modules_in_a_group_start_afresh_with_each_life(kind, where):
    rnn = kind(1, 4, in_key="observation", out_key="features")
    head = TensorDictModule(
        lambda x: x[..., 0].gt(0).long(), [("agents", "features")], [("agents", "action")]
    )
    policy = TensorDictSequential(InGroup("agents", rnn), head)

    def wrapped(env):
        return TransformedEnv(env, [t.InitTracker(), t.RecurrentState(policy)])

    def leaf():
        return CountingEnv([5, 7, 4], **RESPAWNING)

    env = (
        wrapped(SerialEnv(2, leaf))
        if where == "outside"
        else ParallelEnv(2, lambda: wrapped(leaf()))
    )
    collector = Collector(env, policy, frames_per_batch=6 * 21, total_frames=6 * 21)
    [data] = [batch.clone() for batch in collector]
    collector.shutdown()
    lives = split_lives(data)
    with torch.no_grad():
        alone, _ = (rnn.gru if kind is GRUModule else rnn.lstm)(lives["observation"])
        torch.testing.assert_close(lives["features"][lives["mask"]], alone[lives["mask"]])
        with set_recurrent_mode(True):
            trained = policy(data[..., 3:].exclude(("agents", "features")))
    torch.testing.assert_close(trained["agents", "features"], data[..., 3:]["agents", "features"])
    state = rnn.in_keys[1]
    assert (lives[state][:, 0] == 0).all() and lives[state][:, 1].abs().sum() > 0


def test_a_recurrent_policy_without_its_state_is_refused():
    policy = InGroup("agents", GRUModule(1, 4, in_key="observation", out_key="features"))
    with pytest.raises(InputError, match=r"RecurrentState\(policy\)"):
        policy(TransformedEnv(CountingEnv([2]), t.InitTracker()).reset())


@pytest.mark.parametrize("respawn", [False, True])
def test_a_users_transform_needs_no_masks(respawn):
    env = TransformedEnv(
        counting(SerialEnv, [5], n_agents=2, lifetimes=[2, 9], respawn=respawn), Oldest()
    )
    after = env.rollout(7, break_when_any_done=False)["next", "agents"]
    assert flat(after, "sum")[::2] == ([1, 3, 1, 3, 1, 1, 3] if respawn else [1, 3, 3, 3, 3, 1, 3])
    assert flat(after, "sum")[1::2] == [1, 3, 6, 10, 15, 1, 3] and "_sum" not in after
    assert flat(after, "reward")[::2] == ([-2] * 7 if respawn else [-2, -2, 0, 0, 0, -2, -2])


def test_a_users_transform_must_start_what_it_keeps():
    class Forgetful(t.AgentTransform):
        def on_step(self, agents, last):
            return {"extra": agents["reward"]}

    with pytest.raises(ContractError, match="Give it a start in on_reset"):
        run(TransformedEnv(CountingEnv(), Forgetful()), 1)


@pytest.mark.parametrize(
    "base",
    [
        lambda: Walk((2, 2)),
        lambda: CountingEnv([3, 5, 9], **RESPAWNING),
        lambda: make(
            "vmas/simple_speaker_listener",
            3,
            seed=0,
            group_map={"all": ["speaker_0", "listener_0"]},
        ),
    ],
)
def test_all_together_pass_both_checkers(base):
    env = TransformedEnv(base(), [*everything(), t.TeamReward()])
    # With a lazy stack, TorchRL's checker counts on three steps.
    check_env_specs(env, return_contiguous=False, break_when_any_done=False)
    assert "seeds" in check_env(lambda: TransformedEnv(base(), everything())).passed


def test_an_env_with_flat_keys_is_one_group():
    data = run(TransformedEnv(SerialEnv(2, TwoAgentEnv), [t.FrameStack(2), t.PreviousAction()]), 3)[
        -1
    ][1]
    assert flat(data, "observation") == [2, 3] * 2 and torch.equal(
        data["previous_action"], data["action"]
    )


def test_a_transforms_last_reward_is_its_rows_own():
    class Carries(t.AgentTransform):
        def on_step(self, agents, last):
            return {"reward": agents["reward"] + last["reward"]}

    env = CountingEnv([9, 3], 2, lifetimes=[9, 2], respawn=True)
    paid = TransformedEnv(env, Carries()).rollout(5, break_when_any_done=False)["next", "agents"]
    assert paid["reward"][0, :, :, 0].T.tolist() == [[1, 2, 3, 4, 5], [1, 2, 1, 2, 1]]
    assert paid["reward"][1, :, :, 0].T.tolist() == [[1, 2, 3, 1, 2], [1, 2, 1, 1, 2]]


def test_ours_restart_with_lives_inside_torchrls_wrapper():
    env = CountingEnv([9], 2, lifetimes=[2, 9], respawn=True)
    parts = torchrl.envs.Compose(t.InitTracker(), t.RewardSum(), t.LifeId())
    data = torchrl.envs.TransformedEnv(env, parts).rollout(8)[0]
    assert data["agents", "is_init"][:, 0, 0].tolist() == [1, 0, 0, 1, 0, 0, 1, 0]
    assert data["next", "agents", "episode_reward"][:, 0, 0].tolist() == [1, 2, 0, 1, 2, 0, 1, 2]
    assert [len(x.unique()) for x in data["agents", "life_id"].unbind(1)] == [3, 1]


def test_a_normaliser_may_join_torchrls_wrapper_in_mid_episode():
    env = torchrl.envs.TransformedEnv(CountingEnv([9], 2, lifetimes=[2, 9], respawn=True))
    data = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
    env.append_transform(t.NormalizeObservation())
    assert flat(env.step(env.rand_action(data)), "next", "agents", "observation") == [0, 0]


@pytest.mark.parametrize("wrap", [TransformedEnv, torchrl.envs.TransformedEnv])
@pytest.mark.parametrize("batched", [False, True])
def test_a_step_counters_limit_can_be_set_and_lifted_later(wrap, batched):
    counter = t.StepCounter()
    env = wrap(
        SerialEnv(2, CountingEnv, {"lengths": 99}) if batched else CountingEnv([99] * 2), counter
    )
    data, counts = env.reset(), []
    for limit in [None, 3, 3, 3, 3, 3, 3, None, None, None]:
        counter.max_steps = limit
        transition, data = env.step_and_maybe_reset(env.rand_action(data))
        counts.append(transition["next", "agents", "observation"][1].flatten()[0].item())
    assert counts == [1, 2, 3, 1, 2, 3, 1, 2, 3, 4]


def test_a_limit_that_was_set_later_holds_rows_and_goes_into_a_snapshot():
    def make():
        counter = t.StepCounter()
        env = TransformedEnv(SerialEnv(2, CountingEnv, {"lengths": 99}), counter)
        env.reset()
        counter.max_steps = 2
        return env

    env, resumed = make(), make()
    data = env.rand_action(env.reset())
    for rows in [0], [0, 1], [0, 1]:
        after = env.step_rows(data, rows)["next"]
    assert flat(after, "step_count") == [2, 2] and flat(after, "done") == [True, True]
    assert flat(env.reset_rows([1]), "done") == [True, False]
    resumed.load_state_dict(env.state_dict())
    transition, data = resumed.step_and_maybe_reset(resumed.rand_action(resumed.current_input()))
    assert flat(transition["next"], "step_count") == [2, 1] and flat(data, "step_count") == [0, 1]
    resumed = make()
    env.step_and_maybe_reset(env.rand_action(env.reset()))
    resumed.load_state_dict(env.state_dict())
    data = resumed.step_and_maybe_reset(resumed.rand_action(resumed.current_input()))[1]
    assert flat(data, "step_count") == [0, 0]
