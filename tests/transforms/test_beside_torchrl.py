"""Where TorchRL's transforms meet rows, lives and each other, and where its own step stands in."""

import copy
import pickle
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torchrl.envs as theirs
from support import FLAGS, counting, flat, run, same
from support.scene_env import Scene
from torchrl.collectors import Collector
from torchrl.envs import Compose, check_env_specs
from torchrl.record import PixelRenderTransform
from torchrl.testing import mocking_classes as mocks

import marl_envs
from marl_envs import FlatBatch, InputError, SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import RewardSum, StepCounter

ACTION, SEEN = ("agents", "action"), ("agents", "observation")
DYING = {"n_agents": 3, "lifetimes": [1, 2, 99]}


def newer(name):
    if not hasattr(theirs.transforms, name):
        pytest.skip(f"this TorchRL has no {name}")
    return getattr(theirs.transforms, name)


def nonstop(env, steps, policy=None):
    return env.rollout(steps, policy, break_when_any_done=False)


# Skipped steps.


def skipping():
    return theirs.ConditionalSkip(lambda data: data[ACTION][..., 0] == 0)


def scripted(actions):
    remaining = iter(actions)
    return lambda td: td.set(ACTION, next(remaining)[..., None])


@pytest.mark.parametrize("batch", [None, SerialEnv])
@pytest.mark.parametrize("counter", [StepCounter, theirs.StepCounter])
@pytest.mark.parametrize("place", ["before", "after", "outside", "past a frame skip"])
def test_no_transform_counts_a_skipped_step(place, counter, batch):
    env, parts = counting(batch, [2, 9, 9]), [counter(3), RewardSum()]
    env = {
        "before": lambda: TransformedEnv(env, [*parts, skipping()]),
        "after": lambda: TransformedEnv(env, [skipping(), *parts]),
        "outside": lambda: TransformedEnv(TransformedEnv(env, skipping()), parts),
        "past a frame skip": lambda: TransformedEnv(
            env, [skipping(), theirs.FrameSkipTransform(1), *parts]
        ),
    }[place]()
    takes = torch.rand(24, 3) < 0.6
    takes[5] = False
    after = nonstop(env, 24, scripted(takes.long()))["next"]
    for row, length in enumerate([2, 3, 3]):
        counts, count = [], 0
        for taken in takes[:, row].tolist():
            counts.append(count := count % length + taken)
        assert flat(after[row], "step_count") == flat(after[row], *SEEN) == counts
        assert flat(after[row], "agents", "episode_reward") == counts
        assert flat(after[row], "agents", "reward") == takes[:, row].tolist()
        assert flat(after[row], "done") == [count == length for count in counts]


def test_a_frame_skip_counts_if_any_of_its_repeats_was_taken():
    skip = theirs.ConditionalSkip(lambda data: data[SEEN][..., 0, 0] >= torch.tensor([0, 1, 9]))
    env = TransformedEnv(CountingEnv([9] * 3), [skip, theirs.FrameSkipTransform(2), StepCounter()])
    after = env.rand_step(env.reset())["next"]
    assert flat(after, *SEEN) == [0, 1, 2] and flat(after, "step_count") == [0, 1, 1]


# The root's flags, spread over the agents.


def spread(batch):
    for name in "done", "terminated":
        wide = batch["next", name][..., None].expand_as(batch["next", "agents", "reward"])
        batch.set(("next", "agents", name), wide)
    return batch


def agents_flags(data):
    return data["next", "agents"].select(*FLAGS, "alive")


def dying(**options):
    return CountingEnv([3, 4, 9], **DYING, **{"max_steps": 5, **options})


@pytest.mark.parametrize("respawn", [False, True])
def test_done_transform_keeps_deaths(respawn):
    done = newer("DoneTransform")(reward_key=("agents", "reward"))
    env = TransformedEnv(dying(max_steps=None, respawn=respawn), [theirs.StepCounter(5), done])
    got, expected = nonstop(env, 15), nonstop(dying(respawn=respawn), 15)
    assert same(agents_flags(got), agents_flags(expected))
    assert same(got["agents"].select(*FLAGS), expected["agents"].select(*FLAGS))


def test_a_function_that_wipes_the_agents_flags_leaves_the_dead_theirs():
    def wipe(data):
        return data.update({"agents": data["agents"].select(*FLAGS).apply(torch.zeros_like)})

    got = nonstop(TransformedEnv(CountingEnv([3, 4], **DYING), wipe), 12)["next", "agents"]
    assert same(got[..., :2], nonstop(CountingEnv([3, 4], **DYING), 12)["next", "agents"][..., :2])


def batches(env, **options):
    collector = Collector(env, frames_per_batch=12, total_frames=48, **options)
    return torch.cat([batch.clone() for batch in collector], 1)


def test_done_transform_in_torchrls_wrapper_keeps_deaths_or_warns():
    def wrapped():
        return theirs.TransformedEnv(
            dying(), newer("DoneTransform")(reward_key=("agents", "reward"))
        )

    assert same(agents_flags(batches(wrapped())), agents_flags(batches(dying())))
    with pytest.warns(UserWarning, match="erases their deaths"):
        wrapped().rollout(2)


@pytest.mark.parametrize("wrapper", [None, TransformedEnv, theirs.TransformedEnv])
@pytest.mark.parametrize("n_agents", [1, 3])
def test_a_postproc_may_put_views_in_place_of_the_agents_flags(wrapper, n_agents):
    def make():
        env = CountingEnv([3, 4, 9], n_agents, lifetimes=[2] * n_agents, respawn=True, max_steps=5)
        return wrapper(env, theirs.RewardSum()) if wrapper else env

    got, expected = batches(make(), postproc=spread), spread(batches(make()))
    assert same(got["next"], expected["next"])


@pytest.mark.filterwarnings("ignore:split_trajs=True")
@pytest.mark.parametrize("split_trajs", [False, True])
def test_done_transform_as_a_postproc_keeps_deaths(split_trajs):
    def collected(postproc):
        env, options = dying(), {"frames_per_batch": 12, "total_frames": 48}
        collector = Collector(env, postproc=postproc, split_trajs=split_trajs, **options)
        return [agents_flags(batch).clone() for batch in collector]

    done = newer("DoneTransform")(reward_key=("agents", "reward"))
    assert all(map(same, collected(done), collected(None)))


def test_an_endless_collector_takes_a_step_limit():
    env = CountingEnv([9, 2], **DYING)
    batch = next(iter(Collector(env, frames_per_batch=12, max_frames_per_traj=3)))
    assert flat(batch["next", "agents"][0, :, 2], "truncated") == [0, 0, 1] * 2


# Entries with no spec.


def doubled(data):
    return data.set("double", data[SEEN].sum(-2) * 2)


@pytest.mark.parametrize("break_when_any_done", [False, True])
@pytest.mark.parametrize("then", [StepCounter, theirs.StepCounter, theirs.FrameSkipTransform])
def test_a_key_that_a_function_adds_is_in_every_input(then, break_when_any_done):
    env = TransformedEnv(CountingEnv([3, 4]), [doubled, then()])
    data = env.rollout(12, break_when_any_done=break_when_any_done)
    for part in data, data["next"]:
        assert torch.equal(part["double"], part[SEEN].sum(-2) * 2)
    assert flat(env.reset_rows([1]), "double") == [2 * env.age[0].item(), 0]


def test_a_key_that_only_resets_give_lasts_and_one_that_only_steps_give_stays_under_next():
    class Chatty(Scene):
        def _reset(self, tensordict=None):
            data = super()._reset(tensordict)
            return data.set("episode", self.episode.clone())

        def _step(self, tensordict):
            return super()._step(tensordict).set("note", self.time.clone())

    data = nonstop(TransformedEnv(Chatty([2, 3])), 7)
    assert data["episode"][..., 0].tolist() == [[1, 1, 2, 2, 3, 3, 4], [1, 1, 1, 2, 2, 2, 3]]
    assert "note" not in data and "episode" not in data["next"]


# Pictures.


class Drawn(CountingEnv):
    def render(self, row=0):
        shade = 10 * self.lengths.flatten()[row] + self.count.flatten()[row]
        return np.full((4, 4, 3), int(shade), np.uint8)


@pytest.mark.parametrize(
    ("wrapper", "make"),
    [
        (TransformedEnv, lambda: Drawn([2, 3, 4])),
        (theirs.TransformedEnv, lambda: Drawn([2, 3, 4])),
        (TransformedEnv, lambda: SerialEnv(3, Drawn, [{"lengths": [n]} for n in (2, 3, 4)])),
        (TransformedEnv, lambda: FlatBatch(TransformedEnv(Drawn([[2, 3, 4]]), StepCounter()))),
    ],
)
def test_each_row_gets_its_own_picture(wrapper, make):
    env = wrapper(make(), PixelRenderTransform(preproc=lambda x: x[::2], mode="rgb_array"))
    data = nonstop(env, 9).reshape(3, 9)
    assert data["pixels"].shape == (3, 9, 2, 4, 3)
    for part in data, data["next"]:
        expected = part[SEEN][..., 0, 0] + torch.tensor([[20], [30], [40]])
        assert torch.equal(part["pixels"][..., 0, 0, 0].float(), expected)
    assert env.render(mode="rgb_array").shape == (4, 4, 3)


def test_envs_that_are_not_ours_render_as_in_torchrls_batch():
    rows = SerialEnv(2, lambda n: TransformedEnv(Scene(n)), [{"n": 2}, {"n": 3}])
    data = nonstop(TransformedEnv(rows, PixelRenderTransform("picture")), 7)
    assert torch.equal(data["next", "picture"], data["next", "pixels"])


def test_render_refuses_a_window():
    with pytest.raises(InputError, match="mode='rgb_array'; got 'human'"):
        Drawn().render(mode="human")


# Done keys.


@pytest.mark.parametrize("name", ["over", ("nested", "over")])
def test_a_copy_of_a_done_key_is_one(name):
    env = TransformedEnv(Scene([2, 3]), theirs.RenameTransform(["done"], [name], create_copy=True))
    assert name in env.done_keys
    for outer in env, theirs.TransformedEnv(env), TransformedEnv(env, StepCounter()):
        after = nonstop(outer, 6)["next"]
        assert flat(after, name) == flat(after, "terminated") == [0, 1] * 3 + [0, 0, 1] * 2
    check_env_specs(env)


def test_a_done_key_of_another_name_yields_to_the_roots_done():
    def played(kind):
        limit = theirs.StepCounter(3, truncated_key="late", update_done=False)
        return nonstop(kind(Scene([2, 5]), limit), 9)["next"].select("step_count", "late", *FLAGS)

    assert same(played(TransformedEnv), played(theirs.TransformedEnv))


def test_excluding_the_causes_does_not_turn_a_limit_into_a_termination():
    exclude = theirs.ExcludeTransform("terminated", "truncated")
    after = nonstop(TransformedEnv(CountingEnv([2, 9], max_steps=3), exclude), 6)["next"]
    assert flat(after, "terminated") == [0, 1] * 3 + [0] * 6
    assert flat(after, "truncated") == [0] * 6 + [0, 0, 1] * 2


def test_agents_with_flags_of_their_own_are_stacked_into_a_group():
    if not hasattr(mocks.MultiAgentCountingEnv(2), "env_done_key"):
        pytest.skip("this TorchRL's env has no flag at the root")

    def played(kind):
        keys = [("agents", "agent_0"), ("agents", "agent_1")]
        stack = theirs.Stack(keys, "team", in_key_inv="team", out_keys_inv=keys)
        torch.manual_seed(0)
        return nonstop(kind(mocks.MultiAgentCountingEnv(2, max_steps=2), stack), 9)["next"]

    ours, home = played(TransformedEnv), played(theirs.TransformedEnv)
    assert same(ours.select(*home.keys(True, True)), home) and home["env_done"].sum() == 3


# What only TorchRL's step can run.

UNFIT = {
    "a renamed done": lambda: (Scene([2, 3]), theirs.RenameTransform(["done"], ["over"])),
    "no done": lambda: (Scene([2, 3]), theirs.ExcludeTransform("done")),
    "no flags": lambda: (Scene(9), theirs.SelectTransform("observation", keep_dones=False)),
    "changing shapes": lambda: (mocks.EnvWithDynamicSpec(3), theirs.StepCounter()),
    "a history": lambda: (mocks.CountingEnv(2), mocks.HistoryTransform()),
    "a batch size": lambda: (
        CountingEnv([7, 9], **DYING),
        theirs.BatchSizeTransform(reshape_fn=lambda x: x.reshape(1, 2)),
    ),
    "a wrapper's deltas": lambda: (
        theirs.TransformedEnv(Scene([2, 3]), newer("NextObservationDelta")(["other"])),
        theirs.StepCounter(),
    ),
}


@pytest.mark.parametrize("name", UNFIT)
def test_torchrls_step_stands_in(name):
    def played(kind):
        torch.manual_seed(0)
        env = kind(*UNFIT[name](), auto_unwrap=False)
        step = env.step(env.rand_action(env.reset()))
        return env, [step, *nonstop(env, 7).unbind(-1)]

    (env, ours), (home, expected) = played(TransformedEnv), played(theirs.TransformedEnv)
    tensors = [[step.filter_non_tensor_data() for step in x] for x in (ours, expected)]
    assert all(map(same, *tensors))
    assert (env.done_keys, env.batch_size) == (home.done_keys, home.batch_size)
    assert set(env.fake_tensordict().keys(True)) == set(home.fake_tensordict().keys(True))
    assert "TorchRL's step runs it" in repr(env)


@pytest.mark.parametrize("batched", [False, True])
def test_multi_action_stops_each_row_at_its_ending(batched):
    rows = SerialEnv(3, Scene, [{"lengths": n} for n in (2, 3, 9)]) if batched else Scene([2, 3, 9])
    env = TransformedEnv(rows, [StepCounter(), theirs.MultiAction(stack_rewards=False)])
    after = env.step(env.reset().set("action", torch.ones(3, 4, 2)))["next"]
    assert flat(after, "step_count") == (after["precise"] * 3).flatten().tolist() == [2, 3, 4]


def test_our_collector_takes_an_env_that_torchrls_step_runs():
    env = TransformedEnv(Scene([2, 3]), [theirs.StepCounter(), theirs.ExcludeTransform("done")])
    collector = marl_envs.Collector(env, frames_per_batch=8, total_frames=16)
    with pytest.warns(UserWarning, match="a resumed run starts new episodes"):
        collector.state_dict()
    assert flat(next(iter(collector)), "step_count") == [0, 1, 0, 1, 0, 1, 2, 0]


def test_a_transform_that_is_not_ready_is_not_handed_over():
    env = TransformedEnv(Scene([2, 3]), theirs.ObservationNorm(in_keys=["image"]))
    with pytest.raises(RuntimeError):
        env.reset()
    env.transform.init_stats(4, reduce_dim=(0, 1), cat_dim=1)
    assert same(env.reset(), env.current_input())


def test_torchrls_wrapper_draws_actions_that_a_transform_has_changed():
    rename = theirs.RenameTransform([], [], [ACTION], [("agents", "move")])
    assert theirs.TransformedEnv(CountingEnv([9]), rename).rollout(3)["agents", "move"].numel() == 3


def test_a_stand_in_refuses_our_own_calls_and_goes_with_its_cause(tmp_path):
    env = TransformedEnv(Scene([2, 3]), [theirs.StepCounter(), theirs.ExcludeTransform("done")])
    env.load_state_dict(env.state_dict())
    for call in env.current_input, lambda: env.save_snapshot(tmp_path / "a"):
        with pytest.raises(InputError, match=r"removes 'done'.*runs as TorchRL's TransformedEnv"):
            call()
    for twin in copy.deepcopy(env), pickle.loads(pickle.dumps(env)), TransformedEnv(env):
        assert flat(nonstop(twin, 4), "step_count") == [0, 1, 0, 1, 0, 1, 2, 0]
    del env.transform[1]
    assert same(env.reset(), env.current_input()) and "done" in env.done_keys


def test_an_env_that_takes_its_batch_size_from_its_input():
    def played(kind):
        env = kind(theirs.PendulumEnv(seed=0), theirs.StepCounter())
        first = env.reset(env.gen_params(batch_size=[3]))
        policy = lambda td: td.set("action", torch.ones(3, 1))  # noqa: E731
        return env.rollout(4, policy, auto_reset=False, tensordict=first)

    ours = played(TransformedEnv)
    assert ours.shape == (3, 4) and same(ours, played(theirs.TransformedEnv))


# The constructor's options.


@pytest.mark.parametrize("cache_specs", [True, False])
def test_specs_follow_a_transforms_settings_unless_they_are_cached(cache_specs):
    def shapes(kind):
        grow = theirs.UnsqueezeTransform(-1, in_keys=["other"])
        env = kind(Scene([2, 3]), Compose(theirs.StepCounter(), grow), cache_specs)
        data = env.reset()
        for _ in range(2):  # Reading them disturbs no episode.
            before = env.observation_spec["other"].shape
            data = env.step_and_maybe_reset(env.rand_action(data))[1]
        assert flat(data, "step_count") == [0, 2]
        grow.in_keys = grow.out_keys = ["precise"]
        after = env.observation_spec["other"].shape
        return before, after, cache_specs or nonstop(env, 3)["precise"].shape

    assert shapes(TransformedEnv) == shapes(theirs.TransformedEnv)


def test_auto_unwrap_takes_over_the_inner_transforms():
    inner = TransformedEnv(base := CountingEnv([2, 3]), StepCounter())
    env = TransformedEnv(inner, RewardSum(), auto_unwrap=True)
    assert env.base_env is base and list(map(type, env.transform)) == [StepCounter, RewardSum]
    data = run(env, 5)[-1][1]
    assert flat(data, "step_count") == flat(data, "agents", "episode_reward") == [1, 2]


@pytest.mark.parametrize("view", [lambda env: env, marl_envs.AgentsAsBatch, marl_envs.PaddedAgents])
def test_a_frame_skip_in_a_turn_based_game_gets_a_warning(view):
    game = partial(marl_envs.make, "games/connect_four", 2)
    with pytest.warns(UserWarning, match="take turns"):
        TransformedEnv(view(game()), theirs.FrameSkipTransform(2)).reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        TransformedEnv(view(game()), theirs.FrameSkipTransform(1)).reset()
