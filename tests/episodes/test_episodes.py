"""Frozen rows, whole episodes and evaluation."""

import json
from itertools import islice

import pytest
import torch
import torchrl.envs
from support import BATCHES, TwoAgentEnv, Walk, counting, flat, go_right, same
from support.actors import actor
from support.game_env import Game
from support.named_env import Named
from support.plain_env import Plain
from support.tree_env import TreeEnv
from support.unlike_env import Unlike
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import (
    Categorical,
    Composite,
    LazyTensorStorage,
    ReplayBuffer,
    SliceSampler,
    Unbounded,
)
from torchrl.modules import GRUModule
from torchrl.objectives import ClipPPOLoss

from marl_envs import (
    AgentsAsBatch,
    CallOrderError,
    ContractError,
    FlatBatch,
    Group,
    InGroup,
    InputError,
    MultiAgentEnv,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    collect_episodes,
    evaluate,
    iter_episodes,
    make,
    split_lives,
    transforms,
)
from marl_envs.cli.main import main
from marl_envs.episodes.results import Estimate
from marl_envs.testing import CountingEnv

SEEN = ("agents", "observation")
every_batch = pytest.mark.parametrize("batch", [None, *BATCHES])


class ShortOrLong(MultiAgentEnv):
    """Episodes last `short` or 40 steps with equal chance."""

    def __init__(self, rows, short=2, early_death=False):
        super().__init__({"agents": Group(2, Unbounded(1), Categorical(2))}, rows)
        self.short, self.early_death = short, early_death
        self.length = torch.zeros(self.batch_size, dtype=torch.long)

    def on_reset(self, mask):
        self.length[mask] = torch.where(self.random.uniform() < 0.5, self.short, 40)[mask]

    def on_step(self, actions):
        dies = torch.tensor([self.early_death, False]).expand(*self.batch_size, 2)
        return {
            "agents": {"reward": 1, "terminated": dies},
            "terminated": self.steps >= self.length,
        }

    def observe(self):
        return {"agents": torch.stack([self.steps, self.length], -1)}


@pytest.mark.parametrize("batch", BATCHES)
def test_finished_rows_wait_and_their_workers_are_not_woken(batch, closing):
    env = closing(
        TransformedEnv(
            batch(3, TwoAgentEnv, [{"length": n} for n in (2, 3, 5)]), transforms.RewardSum()
        )
    )
    data = env.rollout(9, break_when_all_done=True)
    assert env.counter() == [2, 3, 5] and data["mask"].sum() == 10
    assert (
        flat(data[:, -1], "next", "episode_reward")
        == data["next", "reward"].sum((1, 2)).tolist()
        == [2, 3, 5]
    )


def test_rows_by_index():
    env = CountingEnv([[9, 9, 9], [9, 9, 9]])
    data = env.rand_action(env.reset())
    for rows in [1, 4], torch.tensor(4), slice(3, None), [-1], []:
        after = env.step_rows(data, rows)["next"]
    assert flat(after, *SEEN) == [0, 1, 0, 1, 3, 2] and "_step" not in data
    assert flat(env.reset_rows([1, 5]), *SEEN) == [0, 0, 0, 1, 3, 0]
    for rows in [6], [0.5], "all":
        with pytest.raises(InputError, match="flat indices from 0 to 5"):
            env.reset_rows(rows)


@every_batch
def test_three_padded_episodes(batch, closing):
    data = collect_episodes(closing(counting(batch, [2, 3, 5])), episodes=3)
    assert data.shape == (3, 5) and data.names[-1] == "time" and data["mask"].dtype == torch.bool
    assert (
        data["mask"].sum(1).tolist() == [2, 3, 5]
        and data["next", "done"].sum((1, 2)).tolist() == [1] * 3
    )
    assert data[("next", *SEEN)].flatten(1).tolist() == [
        [1, 2, 0, 0, 0],
        [1, 2, 3, 0, 0],
        [1, 2, 3, 4, 5],
    ]


@pytest.mark.parametrize("rows", [1, 16, 100])
@pytest.mark.parametrize(("short", "early_death"), [(2, False), (2, True), (1, False)])
def test_which_episodes_count_does_not_depend_on_their_lengths(rows, short, early_death):
    reference = ShortOrLong(37, short)
    reference.set_seed(3)
    lengths = reference.reset()[SEEN][:, 1, 0].long()
    assert 12 < (lengths == 40).sum() < 25
    data = collect_episodes(ShortOrLong(rows, short, early_death), episodes=37, seed=3)
    assert torch.equal(data["mask"].sum(1), lengths)
    result = evaluate(ShortOrLong(rows, short, early_death), episodes=37, seed=3)
    assert torch.equal(result.lengths, lengths)
    assert result.returns["agents"].tolist() == [
        [1 if early_death else n, n] for n in lengths.tolist()
    ]


@pytest.mark.parametrize(("rows", "episodes"), [(16, 16), (100, 10), (16, 50)])
def test_the_mean_length_is_unbiased_without_a_seed(rows, episodes):
    env = ShortOrLong(rows)
    env.set_seed(0)
    means = [evaluate(env, episodes=episodes).length.mean for _ in range(400 // episodes)]
    assert abs(sum(means) / len(means) - 21) < 3  # three standard errors


@pytest.mark.parametrize(
    ("min_steps", "lengths"),
    [(1, [2]), (2, [2, 3]), (8, [2, 3, 5]), (9, [2, 3, 5, 2]), (13, [2, 3, 5, 2, 3])],
)
def test_min_steps_starts_no_more_than_it_must(min_steps, lengths):
    """After two steps the batch has six, and two episodes with at least one more step each."""
    data = collect_episodes(CountingEnv([2, 3, 5]), min_steps=min_steps)
    assert data["mask"].sum(1).tolist() == lengths


def test_seeded_episodes_are_the_same_for_any_batch(closing):
    expected = collect_episodes(Walk(7), go_right, 7, seed=5)
    for env in Walk(), Walk((2, 2)), FlatBatch(ParallelEnv(2, lambda: Walk(5))), SerialEnv(3, Walk):
        assert same(collect_episodes(closing(env), go_right, 7, seed=5), expected)
    assert torch.equal(
        collect_episodes(Walk(2), None, 7, seed=5)["state"][:, 0], expected["state"][:, 0]
    )
    first, second = islice(iter_episodes(Walk(2), go_right, 3, seed=5), 2)
    assert torch.equal(
        torch.cat([first["state"][:, 0], second["state"][:, 0]]), expected["state"][:6, 0]
    )


@pytest.mark.parametrize("episodes", [1, 3, 4, 9])
def test_a_plain_env_that_cannot_freeze(episodes):
    data = collect_episodes(Plain(), episodes=episodes)
    assert data["mask"].sum(1).tolist() == [3, 4, 5, 7, 3, 4, 5, 3, 7][:episodes]
    for episode, mask in zip(data, data["mask"], strict=True):
        assert flat(episode[mask], "next", *SEEN)[::4] == list(range(1, int(mask.sum()) + 1))


def test_other_kinds_of_env():
    assert collect_episodes(TwoAgentEnv(4), episodes=3).shape == (3, 4)
    batch = torchrl.envs.SerialEnv(2, TwoAgentEnv, create_env_kwargs=[{"length": 2}, {"length": 5}])
    assert evaluate(batch, episodes=4).lengths.tolist() == [2, 5, 2, 5]
    no_root = collect_episodes(TreeEnv({("red",): 2, ("blue",): None}, (3,)), episodes=8)
    assert (no_root["red", "observation"][:, 0, :, 0] == 0).all()
    unlike = collect_episodes(Unlike([2, 3]), episodes=3)
    assert unlike["next", "pair"][..., 1]["observation"][..., 4].tolist() == [
        [1, 2, 0],
        [1, 2, 3],
        [1, 2, 0],
    ]
    text = collect_episodes(
        SerialEnv(2, Named, [{"length": 1}, {"length": 2}]), episodes=2, padded=False
    )
    assert list(text["next", "text"]) == ["1/1 é", "1/2 é", "2/2 é"]
    assert collect_episodes(make("vmas/simple_tag", 3, max_steps=2), episodes=4).shape == (4, 2)


def test_lives_and_turns_in_whole_episodes():
    data = collect_episodes(CountingEnv([6, 3], 2, lifetimes=[2, 9], respawn=True), episodes=2)
    assert split_lives(data)["mask"].sum(1).tolist() == [2, 2, 2, 6, 2, 1, 3]
    games = collect_episodes(Game([3, 4]), episodes=2)
    assert games["players", "action_mask"][0, 3].all()
    assert split_lives(games)["next", "reward"].sum((1, 2)).tolist() == [1, -1, -1, 1]


def test_each_batch_has_one_version_of_the_policy_and_its_outputs():
    gru = InGroup("agents", GRUModule(1, 3, in_key="observation", out_key="features"))
    env = TransformedEnv(
        CountingEnv([2, 3, 5]), [transforms.InitTracker(), transforms.RecurrentState(gru)]
    )
    version = 0

    def policy(td):
        return env.rand_action(gru(td)).set("version", torch.full(td.shape, version))

    for data in islice(iter_episodes(env, policy, episodes=4), 3):
        assert (data["version"][data["mask"]] == version).all()
        state = data["agents", "recurrent_state"]
        assert (state[:, 0] == 0).all() and torch.equal(
            state[:, 1].flatten(), data["agents", "features"][:, 0].flatten()
        )
        assert not state.requires_grad
        version += 1


def test_episodes_go_into_a_loss_and_a_buffer():
    policy, env = actor(), CountingEnv([2, 3, 5], 2)
    data = collect_episodes(env, policy, episodes=20, seed=0)
    assert data["agents", "action"][data["mask"]].unique().tolist() == [0, 1]
    critic = TensorDictModule(torch.nn.Linear(1, 1), [SEEN], [("agents", "value")])
    loss = ClipPPOLoss(policy, critic)
    loss.set_keys(**{x: ("agents", x) for x in ("reward", "done", "terminated", "value", "action")})
    loss.make_value_estimator(gamma=0.9, lmbda=0.9, time_dim=1)
    steps = loss.value_estimator(data)[data["mask"]]
    result = loss(steps)
    assert result["loss_objective"].isfinite() and result["kl_approx"].abs() < 1e-6

    steps = collect_episodes(env, policy, episodes=4, padded=False)
    assert flat(steps, "episode") == [0] * 2 + [1] * 3 + [2] * 5 + [3] * 2
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(12), sampler=SliceSampler(slice_len=2, traj_key="episode")
    )
    buffer.extend(steps)
    assert (buffer.sample(20)[SEEN][:, 0].view(10, 2).diff() == 1).all()


def test_the_figures_of_an_evaluation():
    env = CountingEnv([3, 9], 2, lifetimes=[2, 9], respawn=True, max_steps=5)
    result = evaluate(env, episodes=2)
    assert (result.episodes, result.length.mean, result.terminated, result.truncated) == (
        2,
        4,
        0.5,
        0.5,
    )
    group = result.groups["agents"]
    mortal, other = group.agents["agents_0"], group.agents["agents_1"]
    assert (mortal.length, mortal.lives, mortal.terminated, mortal.truncated) == (4, 2.5, 0.8, 0.2)
    assert (other.lives, other.terminated, group.lives, group.episode_return.mean) == (
        1,
        0.5,
        1.75,
        4,
    )
    assert group.episode_return.high == pytest.approx(4 + 12.706)
    assert (
        json.loads(json.dumps(result.to_dict()))["groups"]["agents"]["agents"]["agents_0"]["lives"]
        == 2.5
    )
    assert str(result).splitlines()[3].split() == [
        "agents_0",
        "4",
        "±",
        "13",
        "4",
        "2.5",
        "80%",
        "20%",
    ]
    assert evaluate(TwoAgentEnv(4), episodes=1).groups["agent"].episode_return == Estimate(
        4, None, None
    )


@pytest.mark.parametrize(("count", "t"), [(5, 2.776), (6, 2.571), (11, 2.228), (101, 1.984)])
def test_the_interval_is_students(count, t):
    samples = torch.arange(float(count))
    estimate = Estimate.of(samples)
    assert (estimate.high - estimate.mean) / (samples.std() / count**0.5) == pytest.approx(
        t, abs=1e-3
    )


def test_evaluation_is_deterministic_and_changes_no_normaliser(closing):
    def normalised():
        return TransformedEnv(CountingEnv([2, 3]), transforms.NormalizeObservation())

    policy, actions = actor(), []
    policy.register_forward_hook(
        lambda m, _, out: actions.append(
            (m.training, out["agents", "action"], out["agents", "logits"])
        )
    )
    env = closing(ParallelEnv(2, normalised))

    def count():
        return [x["agents/observation"]["count"].item() for x in env.transform.statistics]

    env.rollout(2)
    state = torch.get_rng_state()
    evaluate(env, policy, 40, seed=0)
    assert count() == [6, 6] and policy.training and torch.equal(state, torch.get_rng_state())
    assert all(
        not training and torch.equal(x, logits.argmax(-1)) for training, x, logits in actions
    )
    env.reset()
    assert count() == [8, 8]


def test_each_group_may_have_its_own_policy():
    def stand_still(td):
        return td.set(("agent", "action"), torch.zeros(*td.shape, 1, 2))

    env = make("vmas/simple_tag", 2, max_steps=3)
    data = collect_episodes(env, {"agent": stand_still}, 2)
    assert not data["agent", "action"].any() and data["adversary", "action"].all()
    assert evaluate(env, {"agent": stand_still}, 2).groups.keys() == {"adversary", "agent"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either episodes or min_steps"),
        ({"episodes": 2, "min_steps": 9}, "either episodes or min_steps"),
        ({"episodes": 0}, "episodes must be a whole number, 1 or more"),
        ({"episodes": 2.5}, "episodes must be"),
        ({"min_steps": -1}, "min_steps must be"),
        ({"episodes": 1, "seed": -1}, "seed must be"),
        ({"episodes": 1, "policy": 5}, "A policy takes and returns"),
        ({"episodes": 1, "policy": lambda td: torch.zeros(1)}, "must return a TensorDict"),
        ({"episodes": 1, "policy": {"agent": None}}, "Did you mean 'agents'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        collect_episodes(CountingEnv([2]), **arguments)


def test_what_cannot_be_collected_is_named():
    assert collect_episodes(CountingEnv([2, 7]), episodes=2, max_steps=7).shape == (2, 7)
    with pytest.raises(ContractError, match="Episode 1 has not ended after 7 steps"):
        evaluate(CountingEnv([2, 8]), episodes=2, max_steps=7)
    with pytest.raises(InputError, match="use split_lives"):
        evaluate(AgentsAsBatch(CountingEnv([2], 2)))
    with pytest.raises(InputError, match="episodes must be"):
        evaluate(CountingEnv([2]), episodes=0)


def test_an_input_from_before_an_evaluation_is_refused():
    env = CountingEnv([5, 7])
    data = env.reset()
    evaluate(env, episodes=2)
    with pytest.raises(CallOrderError, match="give a collector an env of its own"):
        env.rand_step(data)


def test_a_plain_env_with_a_loose_group_spec_that_pays_the_dead():
    env = Plain("pays the dead")
    for name in "full_observation_spec", "full_action_spec", "full_reward_spec", "full_done_spec":
        leaves = dict(getattr(env, name).items(True, True))
        leaves.pop(("agents", "alive"), None)
        setattr(env, name, Composite(leaves, shape=(4,)))
    result = evaluate(env, episodes=4)
    assert result.returns["agents"].tolist() == [[3, 6], [3, 10], [3, 15], [3, 28]]


def test_an_env_with_random_actions_of_its_own():
    assert 5 <= evaluate(torchrl.envs.TicTacToeEnv(), episodes=5).length.mean <= 9


def test_the_command_evaluates_and_saves(tmp_path, capsys):
    out = tmp_path / "runs" / "first try"

    def command(*more, scenario="simple_crypto"):
        line = f"run vmas/{scenario} --envs 2 --episodes 3 --max-steps 4 --seed 0 --json"
        return main([*line.split(), *map(str, more)])

    assert command() == command("--out", out) == 0
    plain, saving = map(json.loads, capsys.readouterr().out.splitlines())
    assert plain["groups"] == saving["groups"] and (plain["frames"], plain["episodes"]) == (12, 3)
    saved = TensorDict.load_memmap(out).clone()
    assert saved["mask"].shape == (3, 4)
    assert saved["next", "eve", "reward"].sum().item() / 3 == pytest.approx(
        plain["mean_return"]["eve"]
    )

    assert (
        command("--out", out, scenario="simple") == 2 and "Add --force" in capsys.readouterr().err
    )
    assert same(TensorDict.load_memmap(out), saved)
    assert command("--out", out, "--force", scenario="simple") == 0
    assert "eve" not in TensorDict.load_memmap(out) and [x.name for x in out.parent.iterdir()] == [
        out.name
    ]
    assert command("--out", tmp_path, "--force") == command("--frames", 9) == 2


def writing(env, values):
    """A policy that adds `values(step)` to random actions."""
    steps = iter(range(1000))
    return lambda data: env.rand_action(data).update(values(next(steps)))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("mask", lambda env, policy: collect_episodes(env, policy, 2)),
        ("episode", lambda env, policy: collect_episodes(env, policy, 2, padded=False)),
        ("mask", lambda env, policy: env.rollout(9, policy, break_when_all_done=True)),
    ],
)
def test_a_key_that_the_result_replaces_is_warned_of(name, call):
    env = CountingEnv([2, 4], 2)
    with pytest.warns(UserWarning, match=f"result's '{name}' replaces"):
        call(env, writing(env, lambda _: {name: torch.ones(2, 3)}))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_mask_of_the_last_rollout_is_replaced_in_silence():
    env = CountingEnv([3, 5], 2)
    last = env.step_mdp(env.rollout(1, break_when_all_done=True)[:, -1])
    rest = env.rollout(9, auto_reset=False, tensordict=last, break_when_all_done=True)
    assert "mask" in last and rest["mask"].sum(-1).tolist() == [2, 4]


@pytest.mark.parametrize("change", [1, 32])  # within a chunk of steps, and between two
def test_a_policys_output_that_changes_form_is_named(change):
    env = CountingEnv([40, 40], 2)
    grows = writing(env, lambda step: {"h": torch.ones(2, 1 + (step >= change))})
    with pytest.raises(RuntimeError, match="'h', which must have the same shape"):
        collect_episodes(env, grows, 2)
    late = writing(env, lambda step: {"h": torch.ones(2)} if step >= change else {})
    with pytest.raises(InputError, match="write 'h' on every step, or on none"):
        collect_episodes(env, late, 2)
