"""`TransformedEnv`, and TorchRL's transforms inside it."""

import pytest
import torch
import torchrl.envs as theirs
from support import TwoAgentEnv, Walk, counting, flat, go_right, run, same
from support.trips import Trips
from tensordict import TensorDict
from torchrl.data import Binary
from torchrl.envs import Compose, Transform, check_env_specs

from marl_envs import ContractError, InputError, ParallelEnv, SerialEnv, TransformedEnv, make
from marl_envs.testing import CountingEnv
from marl_envs.transforms import RewardSum, StepCounter

SEEN = ("agents", "observation")


def test_ways_to_pass_the_env_and_the_transforms():
    ways = [
        TransformedEnv(CountingEnv(3), [StepCounter(), RewardSum()]),
        TransformedEnv(env=CountingEnv(3), transform=Compose(StepCounter(), Compose(RewardSum()))),
        TransformedEnv(base_env=CountingEnv(3), transform=StepCounter()).append_transform(
            RewardSum()
        ),
        TransformedEnv(CountingEnv(3), RewardSum()).insert_transform(0, StepCounter()),
        TransformedEnv(TransformedEnv(CountingEnv(3), StepCounter()), RewardSum()),
        CountingEnv(3).append_transform(StepCounter()).append_transform(RewardSum()),
    ]
    for env in ways:
        assert isinstance(env, TransformedEnv) and env.lengths == 3
        data = env.rollout(7, break_when_any_done=False)
        assert (
            flat(data, "step_count")
            == flat(data, "agents", "episode_reward")
            == [0, 1, 2] * 2 + [0]
        )


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: TransformedEnv(CountingEnv(), StepCounter), r"not its class: StepCounter\(\)"),
        (lambda: TransformedEnv(CountingEnv(), ["counter"]), "Expected a transform; got str"),
        (lambda: TransformedEnv(CountingEnv), "must be a torchrl.envs.EnvBase"),
        (lambda: TransformedEnv(), "takes one env"),
        (lambda: TransformedEnv(CountingEnv(), [RewardSum(), RewardSum()]), "would overwrite"),
        (lambda: TransformedEnv(CountingEnv(), RewardSum(["reward"])), "has no reward 'reward'"),
        (lambda: StepCounter(0), "max_steps must be"),
    ],
)
def test_bad_arguments_are_named(make_env, message):
    with pytest.raises(InputError, match=message):
        make_env().reset()


class Tenfold(Transform):
    forwardable = True

    def _apply_transform(self, value):
        return value * 10


@pytest.mark.parametrize("counter", [StepCounter, theirs.StepCounter])
def test_a_second_trip_is_only_for_endings_that_a_transform_adds(counter):
    batch = Trips(3, TwoAgentEnv, [{"length": n} for n in (2, 3, 9)])
    parts = [counter(3), theirs.RewardSum(), Tenfold(["observation"], ["observation"])]
    pairs = run(TransformedEnv(batch, parts), 6)
    assert batch.trips == ["reset"] + ["both", "both", "both", "reset"] * 2
    assert batch.resets == [4, 3, 3]
    assert flat(pairs[2][0], "next", "observation") == [10, 30, 30]


class SecondChance(Transform):
    """Cancels every ending before step 4."""

    def _step(self, tensordict, next_tensordict):
        next_tensordict["done"] &= next_tensordict["step_count"] >= 4
        return next_tensordict


@pytest.mark.parametrize("batch", [None, ParallelEnv])
def test_a_transform_that_cancels_an_ending_is_honoured(batch, closing):
    env = counting(batch, [2, 5], n_agents=2, lifetimes=[2, 9])
    env = closing(TransformedEnv(env, [StepCounter(), SecondChance(), RewardSum()]))
    data = env.rollout(12, break_when_any_done=False)["next"]
    assert flat(data, "step_count") == [1, 2, 3, 4] * 3 + [1, 2, 3, 4, 5] * 2 + [1, 2]
    assert flat(data[0], "done") == flat(data[0], "terminated") == [0, 0, 0, 1] * 3
    assert flat(data[0], "agents", "done") == [0, 0, 1, 0, 1, 0, 1, 1] * 3
    assert flat(data[0, 3], "agents", "episode_reward") == [2, 4]


def test_a_false_claim_to_be_forwardable_is_caught():
    liar = SecondChance()
    liar.forwardable = True
    with pytest.raises(ContractError, match="cancelled an ending"):
        run(TransformedEnv(CountingEnv([2]), [StepCounter(), liar]), 2)


def test_a_transform_that_looks_at_the_simulator_sees_it_before_the_reset():
    class Peek(Transform):
        def _apply_transform(self, value):
            return torch.tensor([float(self.parent.counter)])

    env = TransformedEnv(TwoAgentEnv(2), Peek(["observation"], ["observation"]))
    assert [x["next", "observation"].item() for x, _ in run(env, 4)] == [1, 2, 1, 2]


def counters(transform):
    return torch.tensor(list(transform.parent.counter), dtype=torch.float32)[:, None]


class PeeksByAHelper(Transform):
    def _apply_transform(self, value):
        return counters(self)


class PeeksInAKnownClass(theirs.RewardClipping):
    def __init__(self, *keys):
        super().__init__(0.0, 1.0, *keys)

    def _apply_transform(self, value):
        return counters(self)


class PeeksUnderADeclaration(Tenfold):
    def _step(self, data, after):
        return after.set("reward", counters(self))


@pytest.mark.parametrize("batch", [SerialEnv, ParallelEnv])
@pytest.mark.parametrize("kind", [PeeksByAHelper, PeeksInAKnownClass, PeeksUnderADeclaration])
def test_no_transform_sees_the_simulator_after_a_reset_that_it_has_not_seen(kind, batch, closing):
    envs = batch(2, TwoAgentEnv, [{"length": 2}, {"length": 3}])
    env = closing(TransformedEnv(envs, kind(["reward"], ["reward"])))
    seen = [flat(x, "next", "reward") for x, _ in run(env, 7)]
    assert seen == [[t % 2 + 1, t % 3 + 1] for t in range(7)]
    env.send(env.rand_action(env.reset()))
    with pytest.raises(InputError, match=f"{kind.__name__} looks at the envs in the workers"):
        env.recv(2)
    assert flat(run(env, 1)[0][0], "next", "reward") == [1, 1]


def test_send_takes_a_transform_that_only_maps_tensors():
    class Doubled(Transform):
        def _apply_transform(self, value):
            return 2 * value

    envs = SerialEnv(2, TwoAgentEnv, [{"length": 2}, {"length": 3}])
    env, seen = TransformedEnv(envs, Doubled(["observation"], ["observation"])), []
    data = env.reset()
    for _ in range(7):
        env.send(env.rand_action(data))
        transition, data, _ = env.recv(2)
        seen.append(flat(transition, "next", "observation"))
    assert seen == [[2 * (t % 2 + 1), 2 * (t % 3 + 1)] for t in range(7)]


SAME_AS_TORCHRL = {
    "CatFrames": lambda: theirs.CatFrames(3, dim=-1, in_keys=["observation"]),
    "CatTensors": lambda: theirs.CatTensors(["observation"], "vector"),
    "ClipTransform": lambda: theirs.ClipTransform(["observation"], low=1, high=3),
    "counters": lambda: [theirs.InitTracker(), theirs.StepCounter(3), theirs.RewardSum()],
    "DTypeCast": lambda: theirs.DTypeCastTransform(torch.float32, torch.float64, ["observation"]),
    "FrameSkip": lambda: theirs.FrameSkipTransform(2),
    "Rename": lambda: theirs.RenameTransform(["observation"], ["seen"]),
    "RewardScaling": lambda: theirs.RewardScaling(1, 2),
    "TargetReturn": lambda: theirs.TargetReturn(5.0),
    "TimeMaxPool": lambda: theirs.TimeMaxPool(["observation"], T=2),
    "Unsqueeze": lambda: theirs.UnsqueezeTransform(-1, in_keys=["observation"]),
    "a function": lambda: lambda data: data.set("observation", data["observation"] + 1),
}
if hasattr(theirs.transforms, "LastAction"):
    SAME_AS_TORCHRL["LastAction"] = theirs.transforms.LastAction


def test_frame_skip_gives_what_it_gives_at_home_until_that_plays_past_an_ending():
    def played(kind, length):
        env = kind(TwoAgentEnv(length), theirs.FrameSkipTransform(2))
        return env.rollout(6, break_when_any_done=False)["next"].select(
            "observation", "reward", "done"
        )

    assert same(played(TransformedEnv, 4), played(theirs.TransformedEnv, 4))
    assert flat(played(theirs.TransformedEnv, 3), "observation") == [2, 4] * 3
    assert flat(played(TransformedEnv, 3), "observation") == [2, 3] * 3
    assert flat(played(TransformedEnv, 3), "reward") == [2, 1] * 3


@pytest.mark.filterwarnings("error:.*rows that did not step")
@pytest.mark.parametrize("name", SAME_AS_TORCHRL)
def test_torchrls_transforms_hold_frozen_rows_still(name):
    ones = torch.ones(3, dtype=torch.int64)

    def make():
        falling = theirs.ObservationNorm(9.0, -1.0, in_keys=["observation"])
        rows = SerialEnv(3, TwoAgentEnv, [{"length": n} for n in (4, 6, 8)])
        parts = SAME_AS_TORCHRL[name]()
        return TransformedEnv(rows, [falling, *(parts if isinstance(parts, list) else [parts])])

    expected = make().rollout(20, lambda td: td.set("action", ones), break_when_any_done=False)
    env, taken = make(), torch.zeros(3, dtype=torch.int64)
    data = env.reset()
    for _ in range(20):
        active = torch.rand(3) < 0.6
        transition, data = env.step_and_maybe_reset(data.update({"action": ones, "_step": active}))
        for row in active.nonzero().flatten():
            assert same(transition[row]["next"], expected[row, taken[row]]["next"])
        taken += active


def test_an_inverse_transform_is_applied_and_its_result_is_checked():
    class Shift(Transform):
        def _inv_apply_transform(self, action):
            return action + 1

    key = ("walkers", "action")
    env = TransformedEnv(Walk(2, seed=0), Shift(in_keys_inv=[key], out_keys_inv=[key]))
    data = env.reset()
    with pytest.raises(InputError, match="from 0 to 2; got 3"):
        env.step(go_right(data.clone()))
    transition = env.step(data.set(key, torch.ones(2, 3, dtype=torch.long)))
    assert (transition[key] == 1).all()
    assert same(transition["next"], Walk(2, seed=0).rollout(1, go_right)[:, 0]["next"])


def test_a_transform_can_set_itself_up_from_the_env_below():
    norm = theirs.ObservationNorm(in_keys=[SEEN], standard_normal=True)
    env = TransformedEnv(CountingEnv(5), [StepCounter(3), norm, RewardSum()])
    env.transform[1].init_stats(30)
    assert norm.loc.item() == 1
    check_env_specs(env)


def test_frame_skip_after_our_transforms_counts_each_inner_step():
    env = TransformedEnv(
        CountingEnv([4, 6]), [RewardSum(), theirs.FrameSkipTransform(2), StepCounter()]
    )
    data = env.rollout(6, break_when_any_done=False)["next"]
    assert flat(data, "agents", "episode_reward") == flat(data, *SEEN) == [2, 4] * 3 + [2, 4, 6] * 2
    assert flat(data, "step_count") == [1, 2] * 3 + [1, 2, 3] * 2


@pytest.mark.parametrize("batch", [None, SerialEnv])
def test_frame_skip_leaves_frozen_rows_alone(batch):
    env = TransformedEnv(counting(batch, [9, 9]), [RewardSum(), theirs.FrameSkipTransform(3)])
    data = env.step_mdp(env.step_rows(env.rand_action(env.reset()), [0]))
    after = env.rand_step(data.exclude("_step"))["next"]
    assert flat(after, *SEEN) == flat(after, "agents", "episode_reward") == [6, 3]


def test_cat_frames_works_over_workers_and_sims():
    env = TransformedEnv(
        CountingEnv([[2, 3], [5, 2]], 3), theirs.CatFrames(3, dim=-1, in_keys=[SEEN])
    )
    stacks = run(env, 4)[-1][1][SEEN][:, :, 2].tolist()
    assert stacks == [[[0, 0, 0], [0, 0, 1]], [[2, 3, 4], [0, 0, 0]]]


def test_a_frozen_rows_frame_stack_stands_still():
    env = TransformedEnv(CountingEnv([9, 9]), theirs.CatFrames(3, dim=-1, in_keys=[SEEN]))
    data = run(env, 1)[-1][1]
    data = run(env, 1, data.set("_step", torch.tensor([True, False])))[-1][1]
    assert flat(data, *SEEN) == [0, 1, 2, 0, 0, 1]
    assert flat(run(env, 1, data)[-1][1], *SEEN) == [1, 2, 3, 0, 1, 2]


def test_torchrls_action_mask_reaches_rand_action():
    class Masked(TwoAgentEnv):
        def __init__(self):
            super().__init__(9)
            self.observation_spec = self.observation_spec.clone().update(
                {"legal": Binary(2, dtype=torch.bool)}
            )

        def _data(self, agent_1_done):
            return super()._data(agent_1_done).set("legal", torch.arange(2) == self.counter % 2)

    env = TransformedEnv(Masked(), theirs.ActionMask(mask_key="legal"))
    assert flat(env.rollout(8), "action") == [0, 1] * 4


def test_a_step_needs_only_the_action_and_hands_other_keys_on():
    env = TransformedEnv(CountingEnv([1, 9]), [StepCounter(), theirs.RewardSum()])
    env.reset()
    for count in 1, 2:
        given = env.rand_action().update(
            {"note": torch.ones(2), "more": TensorDict(batch_size=[2])}
        )
        _, following = env.step_and_maybe_reset(given)
        assert (
            flat(following, "step_count")
            == flat(following, "agents", "episode_reward")
            == [0, count]
        )
        assert flat(following, "note") == [1, 1] and "next" not in following


def test_torchrls_transforms_on_a_simulator_with_two_groups():
    parts = [
        theirs.RewardSum(),
        theirs.VecNormV2([("agent", "observation")], reduce_batch_dims=True),
    ]
    check_env_specs(
        TransformedEnv(make("vmas/simple_tag", 3, max_steps=2), parts), break_when_any_done=False
    )
