"""A transform that renames or drops a key which others go by causes no silent change."""

from pathlib import Path

import pytest
import tensordict
import torch
from support import flat, same
from torchrl.data import Categorical, Unbounded
from torchrl.envs import (
    ActionMask,
    CatTensors,
    ExcludeTransform,
    FrameSkipTransform,
    RenameTransform,
    SelectTransform,
)

from marl_envs import (
    AgentsAsBatch,
    Collector,
    EpisodeStats,
    Group,
    MultiAgentEnv,
    TransformedEnv,
    collect_episodes,
    evaluate,
)
from marl_envs.testing import CountingEnv
from marl_envs.transforms import (
    FrameStack,
    NormalizeReward,
    PreviousAction,
    StepCounter,
    TeamReward,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATA = Path(__file__).parents[1] / "data"


class Teams(MultiAgentEnv):
    seen = Unbounded(1)

    def __init__(self):
        group = Group(2, self.seen, Categorical(3), action_mask=True)
        super().__init__({"red": group, "blue": group}, 3, max_steps=4)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {name: {"reward": 1.0} for name in ("red", "blue")}

    def observe(self):
        own = {"observation": 0.0, "action_mask": (torch.arange(3) == 1).expand(3, 2, 3)}
        return {"red": own, "blue": own}


def renamed(name):
    keys = [("red", name)], [("red", "other")]
    return RenameTransform([], [], *keys) if name == "action" else RenameTransform(*keys)


@pytest.mark.parametrize(
    ("transform", "is_late"),  # Where TorchRL's step stands in, a new life comes one step late.
    [
        (lambda: ExcludeTransform(("agents", "truncated")), False),
        (lambda: RenameTransform([("agents", "terminated")], [("agents", "over")]), False),
        (lambda: SelectTransform(*(("agents", x) for x in ("done", "alive", "spawning"))), False),
        (lambda: SelectTransform(("agents", "done"), ("agents", "alive")), True),
    ],
)
def test_agents_still_respawn(transform, is_late):
    def make():
        return TransformedEnv(CountingEnv([7], 2, lifetimes=[2, 9], respawn=True), transform())

    rewards = [1, 1, 0, 1, 1, 0, 1] if is_late else [1] * 7
    batch = Collector(make(), frames_per_batch=7).next()
    for data in make().rollout(7), collect_episodes(make(), episodes=1), batch:
        assert flat(data["next", "agents"][0, :, 0], "reward") == rewards
        assert flat(data["agents"][0, :, 0], "alive") == rewards
    assert evaluate(make(), episodes=1).returns["agents"].flatten().tolist() == [sum(rewards), 7]
    assert EpisodeStats(make())(batch)["agents/return"] == (sum(rewards) + 7) / 2


def test_so_do_unlike_agents():
    class Unlike(MultiAgentEnv):
        def __init__(self):
            group = Group(2, [Unbounded(1), Unbounded(2)], Categorical(2), respawn=True)
            super().__init__({"agents": group}, 2, max_steps=3)

        def on_reset(self, mask):
            pass

        def on_spawn(self, group, mask):
            pass

        def on_step(self, actions):
            return {"agents": {"reward": 1.0, "truncated": torch.tensor([[True, False]] * 2)}}

        def observe(self):
            return {"agents": [torch.zeros(2, 1), torch.zeros(2, 2)]}

    data = TransformedEnv(Unlike(), ExcludeTransform(("agents", "truncated"))).rollout(3)
    assert data["agents", "alive"].all()
    assert flat(data["next", "agents"][0], "truncated") == [True, False] * 2 + [True, True]


def test_a_stored_snapshot_that_lacks_the_flag_goes_on():
    def make():
        env = CountingEnv([7, 9], 2, lifetimes=[2, 9], respawn=True)
        rename = RenameTransform([("agents", "terminated")], [("agents", "over")])
        return TransformedEnv(env, [rename, FrameSkipTransform(2), StepCounter()])

    env, unbroken = make(), make()
    first = env.load_snapshot(DATA / "dropped_flag_v1.pt")
    got = env.rollout(5, auto_reset=False, tensordict=first, break_when_any_done=False)
    expected = unbroken.rollout(7, break_when_any_done=False)[:, 2:]
    uncompared = ("agents", "step_count"), ("agents", "observation")  # It had missed a respawn.
    assert same(*(data["next"].exclude(*uncompared) for data in (got, expected)))


def test_also_behind_a_view():
    env = CountingEnv([7, 9], 2, lifetimes=[2, 9], respawn=True)
    env = AgentsAsBatch(TransformedEnv(env, ExcludeTransform(("agents", "truncated"))))
    first = env.load_snapshot(DATA / "dropped_flag_in_view_v1.pt")
    assert flat(env.step(env.rand_action(first))["next"], "observation")[1::2] == [2, 2]


@pytest.mark.skipif(
    tensordict.__version__.startswith("0.11."),
    reason="there, CatTensors raises if it writes over the parent of its keys",
)
def test_joining_an_observations_parts_gets_no_warning():
    class Parts(Teams):
        seen = {"x": Unbounded(1), "y": Unbounded(2)}  # noqa: RUF012

        def observe(self):
            own = {**super().observe()["red"], "observation": {"x": 0.0, "y": 1.0}}
            return {"red": own, "blue": own}

    joining = CatTensors([("red", "observation", x) for x in "xy"], ("red", "observation"))
    first = TransformedEnv(Parts(), [joining, FrameStack(2)]).reset()
    assert first["red", "observation"][0, 0].tolist() == [0, 1, 1] * 2


def test_a_group_that_keeps_some_of_its_flags_gets_a_warning():
    with pytest.warns(UserWarning, match=r"drops \('red', 'truncated'\)"):
        TransformedEnv(Teams(), ExcludeTransform(("red", "truncated"))).reset()
    TransformedEnv(Teams(), SelectTransform(("red", "observation"))).reset()


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("reward", TeamReward),
        ("reward", NormalizeReward),
        ("alive", TeamReward),
        ("action", PreviousAction),
        ("observation", lambda **kwargs: FrameStack(2, **kwargs)),
    ],
)
def test_our_transform_says_what_it_misses_and_both_ways_out_work(name, ours):
    with pytest.warns(UserWarning, match=rf"drops \('red', '{name}'\), so"):
        TransformedEnv(Teams(), [renamed(name), ours()]).reset()
    TransformedEnv(Teams(), [ours(), renamed(name)]).reset()
    TransformedEnv(Teams(), [renamed(name), ours(groups="blue")]).reset()


@pytest.mark.parametrize("name", ["action", "action_mask"])
def test_random_actions_say_that_they_have_lost_their_mask(name):
    with pytest.warns(UserWarning, match="random actions ignore the mask"):
        TransformedEnv(Teams(), renamed(name)).rollout(2)


def test_but_not_if_they_keep_to_it():
    data = TransformedEnv(Teams(), renamed("observation")).rollout(4)
    assert set(flat(data, "red", "action")) == {1}
    masking = ActionMask(("red", "action"), ("red", "other"))
    data = TransformedEnv(Teams(), [renamed("action_mask"), masking]).rollout(4)
    assert set(flat(data, "red", "action")) == {1}
