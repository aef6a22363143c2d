"""A row that has ended waits and earns 0 until it is reset, whoever ended it."""

import os
import random
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
import torchrl.envs as theirs
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from support import TwoAgentEnv, flag, flat, same
from support.by_hand import counts
from support.isaac_stand_in import Direct
from support.syncs import CountSyncs
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded

import marl_envs as m
from marl_envs import AgentsAsBatch, FlatBatch, PaddedAgents, SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker, RewardSum, StepCounter

SEEN, REWARD = ("agents", "observation"), ("agents", "reward")
LENGTHS, LIFETIMES, LIMIT = [2, 9, 4, 9], [[1, 9], [3, 9], [9, 2], [9, 4]], 5
Skip = theirs.FrameSkipTransform


class Goal(CountingEnv):
    """Its ending shows on one step only, so a row that steps on loses it."""

    def on_step(self, actions):
        return {**super().on_step(actions), "terminated": self.count == self.lengths}


class Model:
    """One row of `Goal` with respawns, under a time limit."""

    def __init__(self, length, lifetimes):
        self.length, self.lifetimes = length, lifetimes
        self.reset()

    def reset(self):
        self.count, self.ages, self.seen, self.dead = 0, [0, 0], [0, 0], [False, False]

    def spawn(self, agents):
        for at in range(2):
            if agents[at] and not self.ended:
                self.ages[at], self.seen[at], self.dead[at] = 0, 0, False

    @property
    def ended(self):
        return self.count in (self.length, LIMIT)

    def step(self, repeats):
        rewards, was_dead = [0, 0], list(self.dead)
        for _ in range(repeats):
            if not self.ended:
                self.count += 1
                for at in range(2):
                    self.ages[at] += 1
                    if was_dead[at] or not self.dead[at]:  # A death shows its own moment.
                        self.seen[at] = self.ages[at]
                    rewards[at] += not self.dead[at]
                    self.dead[at] |= self.ages[at] >= self.lifetimes[at]
        return rewards

    def shown(self):
        return {
            "terminated": [self.count == self.length],
            "truncated": [self.count == LIMIT],
            SEEN: list(self.seen),
            ("agents", "done"): [dead or self.ended for dead in self.dead],
        }


def goal(rows=slice(None), **kwargs):
    return Goal(LENGTHS[rows], 2, lifetimes=LIFETIMES[rows], respawn=True, **kwargs)


def halves(batch, make=goal, **kwargs):
    extra = {"mp_start_method": "fork"} if batch is m.ParallelEnv else {}
    return batch(2, [partial(make, slice(at, at + 2), **kwargs) for at in (0, 2)], **extra)


def skipping(rows):
    return TransformedEnv(goal(rows), [StepCounter(LIMIT), Skip(3)])


STACKS = {
    "max_steps": (1, lambda: goal(max_steps=LIMIT)),
    "our limit": (1, lambda: TransformedEnv(goal(), StepCounter(LIMIT))),
    "their limit": (1, lambda: TransformedEnv(goal(), theirs.StepCounter(LIMIT))),
    "views": (1, lambda: PaddedAgents(FlatBatch(halves(SerialEnv, max_steps=LIMIT)))),
    "workers": (1, lambda: TransformedEnv(halves(m.ParallelEnv), StepCounter(LIMIT))),
    "skip": (2, lambda: TransformedEnv(goal(max_steps=LIMIT), [Skip(2), RewardSum()])),
    "skip of our limit": (3, lambda: skipping(slice(None))),
    "skip of their limit": (
        3,
        lambda: TransformedEnv(goal(), [theirs.StepCounter(LIMIT), Skip(3), theirs.InitTracker()]),
    ),
    "two skips": (4, lambda: TransformedEnv(goal(max_steps=LIMIT), [Skip(2), Skip(2)])),
    "skip of workers": (2, lambda: TransformedEnv(halves(m.ParallelEnv, max_steps=LIMIT), Skip(2))),
    "skip in workers": (3, lambda: halves(m.ParallelEnv, skipping)),
}


@pytest.mark.parametrize("name", STACKS)
def test_any_order_of_calls_gives_what_each_row_gives_alone(name, closing):
    repeats, make = STACKS[name]
    env, rng, waited = closing(make()), random.Random(0), 0
    models = list(map(Model, LENGTHS, LIFETIMES))
    calls = ["step"] * 4 + ["autoreset", "reset"] + ["send"] * (name != "skip of workers")

    def check(data):
        for key in models[0].shown():
            assert data[key].reshape(4, -1).tolist() == [row.shown()[key] for row in models], key

    env.reset()
    for _ in range(80):
        call, chosen = rng.choice(calls), [rng.random() < 0.8 for _ in models]
        mask = torch.tensor(chosen).view(env.batch_size)
        if call == "reset":
            for row in (row for row, kept in zip(models, chosen, strict=True) if not kept):
                row.reset()
            check(env.reset({"_reset": ~mask}))
            continue
        data = env.rand_action().update({} if all(chosen) else {"_step": mask})
        if call == "step":
            transition = env.step(data)
        elif call == "autoreset":
            transition, following = env.step_and_maybe_reset(data)
        else:
            env.send(data)
            transition, following, _ = env.recv(len(env.pending_workers))
        moving = [row for row, steps in zip(models, chosen, strict=True) if steps]
        waited += sum(row.ended for row in moving)
        due = [list(row.dead) for row in moving]
        rewards = [row.step(repeats * steps) for row, steps in zip(models, chosen, strict=True)]
        assert transition["next"][REWARD].reshape(4, 2).tolist() == rewards
        for row, agents in zip(moving, due, strict=True) if call == "step" else ():
            row.spawn(agents)
        check(transition["next"])
        if call != "step":
            for row in moving:
                row.reset() if row.ended else row.spawn(list(row.dead))
            check(following)
    assert waited > 10


@pytest.mark.parametrize("paid", [False, True])
def test_a_death_within_a_skip_shows_its_moment_and_all_of_its_pay(paid):
    class Paying(m.MultiAgentEnv):
        def __init__(self):
            group = m.Group(2, Unbounded(1), Categorical(2), rewards_after_death=paid)
            super().__init__({"agents": group}, 1)

        def on_reset(self, mask):
            pass

        def on_step(self, actions):
            return {"agents": {"reward": 1.0, "terminated": torch.tensor([[True, False]])}}

        def observe(self):
            return {"agents": self.steps.view(1, 1, 1).expand(1, 2, 1).float()}

    scaled = theirs.ObservationNorm(0.0, 10.0, in_keys=[SEEN], out_keys=[("agents", "scaled")])
    after = TransformedEnv(Paying(), [RewardSum(), scaled, Skip(3)]).rollout(1)["next"]
    assert flat(after, *SEEN) == [1, 3]
    assert flat(after, "agents", "scaled") == [30 if paid else 10, 30]
    assert flat(after, "agents", "episode_reward") == flat(after, *REWARD) == [3 if paid else 1, 3]


class Deaf(theirs.EnvBase):
    """Plain TorchRL, with three rows. It ignores `_step`."""

    def __init__(self):
        super().__init__(batch_size=[3])
        self.count = torch.zeros(3, 1)
        self.observation_spec = Composite(observation=Unbounded((3, 1)), shape=[3])
        self.action_spec, self.reward_spec = Categorical(2, (3,)), Unbounded((3, 1))
        self.done_spec = flag(3)

    def _reset(self, tensordict, **kwargs):
        self.count = self.count * (0 if tensordict is None else ~tensordict["_reset"])
        return TensorDict(observation=self.count, batch_size=[3])

    def _step(self, tensordict):
        self.count = self.count + 1
        done = self.count == torch.tensor([[3], [5], [4]])
        return TensorDict(observation=self.count, reward=done * 0 + 1.0, done=done, batch_size=[3])

    def _set_seed(self, seed):
        pass


def vector(mode):
    return m.from_gymnasium(VectorWrapper(SyncVectorEnv(counts(), autoreset_mode=mode)))


def cart_poles():
    return m.from_gymnasium(
        VectorWrapper(SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 3))
    )


SOURCES = {
    "gymnasium": lambda: m.make("gymnasium/CartPole-v1", 3),
    "pettingzoo": lambda: m.make("pettingzoo/mpe2.simple_tag_v4", 3),
    "vmas": lambda: m.make("vmas/simple_spread", 3),
    "tensors": lambda: m.make("mpe/simple_spread_tensor", 3),
    "a vector env": cart_poles,
    "isaaclab": lambda: m.from_isaaclab(Direct([9, 9, 9], 9)),
    "deaf to _step": Deaf,
}


@pytest.mark.parametrize("limit", [StepCounter, theirs.StepCounter])
@pytest.mark.parametrize("name", SOURCES)
def test_a_row_that_a_transform_ended_waits_in_every_source(name, limit, closing):
    env = closing(TransformedEnv(SOURCES[name](), limit(2)))
    env.rand_step(env.reset())
    ended = env.rand_step(env.reset_rows([1, 2]))["next"]
    assert flat(ended, "done") == [True, False, False]
    for _ in range(2):
        first = env.reset_rows([2])
        assert same(first[0], ended[0].exclude(*env.reward_keys))
        after = env.rand_step(first)["next"]
        assert same(after[0].exclude(*env.reward_keys), first[0].exclude(*env.action_keys, "next"))
        assert not any(after[0][key].any() for key in env.reward_keys)
    transition, following = env.step_and_maybe_reset(env.rand_action(env.reset_rows([2])))
    assert flat(transition, "next", "step_count") == [2, 2, 1]
    assert flat(following, "step_count") == [0, 0, 1]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_row_that_was_frozen_once_moves_again_after_step_mdp(wrapped):
    env = CountingEnv([9, 9], 2)
    env = TransformedEnv(env, InitTracker()) if wrapped else env
    data = env.reset().set("_step", torch.tensor([False, True]))
    for _ in range(3):
        data = env.step_mdp(env.rand_step(data))
    assert flat(data, *SEEN) == [2, 2, 3, 3]


def test_recv_hides_an_ended_row_that_cannot_be_frozen():
    env = TransformedEnv(SerialEnv(1, Deaf), StepCounter(2))
    env.rand_step(env.reset())
    env.rand_step(env.reset_rows([1, 2]))
    env.send(env.rand_action(env.reset_rows([2])))
    transition, following, _ = env.recv()
    assert flat(transition, "next", "reward") == [0, 1, 1]
    assert flat(transition, "next", "observation") == [2, 2, 1]
    assert flat(following, "observation") == [0, 0, 1]


@pytest.mark.parametrize(
    "make",
    [
        Deaf,
        partial(vector, AutoresetMode.NEXT_STEP),
        partial(vector, AutoresetMode.SAME_STEP),
        lambda: m.from_isaaclab(Direct()),
        lambda: m.from_gymnasium(counts()),
    ],
)
def test_a_frame_skip_keeps_the_episodes_of_simulators(make):
    def episodes(*transforms):
        env = TransformedEnv(make(), [StepCounter(), *transforms])
        data = env.rollout(30, break_when_any_done=False)["next"]
        ends = [row[row["done"][:, 0]][:3] for row in data]
        return [(flat(x, "step_count"), flat(x, "terminated")) for x in ends]

    assert episodes(Skip(3)) == episodes()


def test_a_frame_skip_adds_up_the_rewards_of_several_groups():
    def played(steps, *transforms):
        env = TransformedEnv(m.make("vmas/simple_tag", 2, max_steps=3, seed=0), list(transforms))
        actions = env.full_action_spec.one()
        return env.rollout(steps, lambda td: td.update(actions))["next"], env.reward_keys

    (skipped, keys), (plain, _) = played(2, Skip(2)), played(3)
    assert len(keys) == 2 and same(skipped[:, 1].exclude(*keys), plain[:, 2].exclude(*keys))
    for key in keys:
        assert torch.equal(skipped[key][:, 0], plain[key][:, :2].sum(1))
        assert torch.equal(skipped[key][:, 1], plain[key][:, 2])


def test_a_frame_skip_keeps_a_flag_that_the_env_clears_again():
    class Blinks(TwoAgentEnv):
        def _step(self, tensordict):
            data = super()._step(tensordict)
            return data.set(("agent_1", "done"), torch.tensor([self.counter == 1]))

    data = TransformedEnv(Blinks(9), Skip(3)).rollout(2)["next"]
    assert flat(data, "agent_1", "done") == [True, False] and flat(data, "reward") == [3, 3]


def test_snapshots_of_a_frame_skip_load():
    def make():
        norm = theirs.ObservationNorm(1.0, 2.0, in_keys=[SEEN])
        parts = [RewardSum(), norm, Skip(2), theirs.StepCounter(), InitTracker()]
        return TransformedEnv(CountingEnv([4, 6, 10], 2), parts)

    snapshot, steps = torch.load(Path(__file__).parents[1] / "data" / "frame_skip_v1.pt")
    for expected in steps:
        env = make()
        env.load_state_dict(snapshot)
        transition, _ = env.step_and_maybe_reset(env.full_action_spec.zero())
        torch.testing.assert_close(transition["next"].to_dict(), expected)
        snapshot = env.state_dict()


class OwnSkip(Skip):
    pass


@pytest.mark.parametrize(
    ("wrapper", "skip"), [(theirs.TransformedEnv, Skip), (TransformedEnv, OwnSkip)]
)
def test_a_skip_that_steps_the_env_itself_loses_no_ending_and_no_death(wrapper, skip):
    def played(env):
        return wrapper(env, skip(2)).rollout(4, break_when_any_done=False)["next"]

    data = played(Goal([3, 9], max_steps=5))
    assert flat(data, *REWARD) == [2, 1, 2, 1, 2, 2, 1, 2]
    assert flat(data, "done") == [False, True] * 2 + [False, False, True, False]
    assert played(CountingEnv([99], 2, lifetimes=[1, 99], respawn=True))["agents", "done"][0, 0, 0]


@pytest.mark.filterwarnings("ignore:TorchRL's TransformedEnv sets a step limit")
@pytest.mark.parametrize("limit", [StepCounter, theirs.StepCounter])
def test_a_row_that_torchrls_wrapper_ended_waits(limit):
    env = theirs.TransformedEnv(CountingEnv([9, 9]), limit(2))
    data = env.step_mdp(env.rand_step(env.reset()))
    data = env.reset(data.set("_reset", torch.tensor([[False], [True]])))
    for _ in range(2):
        transition = env.rand_step(data)
        data = env.step_mdp(transition)
    after = transition["next"]
    assert flat(after, *REWARD) == [0, 1] and flat(after, *SEEN) == [2, 2] and after["done"].all()


class Cancel(theirs.Transform):
    def _step(self, tensordict, after):
        early = after[SEEN][..., 0, :] < 4
        return after.update({key: after[key] & ~early for key in ("done", "terminated")})


@pytest.mark.parametrize("wrapper", [theirs.TransformedEnv, TransformedEnv])
def test_a_row_whose_ending_is_cancelled_goes_on(wrapper):
    data = wrapper(CountingEnv([2, 5]), Cancel()).rollout(6, break_when_any_done=False)
    assert flat(data["next"], *SEEN) == [1, 2, 3, 4, 1, 2, 1, 2, 3, 4, 5, 1]
    assert data["next"][REWARD].all()


def test_agents_as_rows_wait_one_by_one():
    env = AgentsAsBatch(Goal([2, 9], 2, lifetimes=[[9, 9], [1, 9]]))
    env = TransformedEnv(env, StepCounter(3))
    env.reset()
    steps = [env.rand_step()["next"] for _ in range(4)]
    rewards = [[1, 1, 1, 1], [1, 1, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert [flat(after, "reward") for after in steps] == rewards
    assert steps[-1]["done"].all() and flat(steps[-1], "observation") == [2, 2, 1, 3]
    _, following = env.step_and_maybe_reset(env.rand_action())
    assert flat(following, "alive") == [True, True, True, True]
    assert flat(following, "observation") == [0, 0, 0, 0]


class Mortal(CountingEnv):
    def on_step(self, actions):
        if actions["agents"].any():
            os._exit(3)
        return super().on_step(actions)


@pytest.mark.parametrize("repeats", [1, 2])
def test_rows_that_a_fault_ended_wait_until_each_is_reset(repeats, closing):
    workers = m.ParallelEnv(
        2, partial(Mortal, [9, 9]), mp_start_method="fork", on_failure="restart"
    )
    env = closing(workers if repeats == 1 else TransformedEnv(workers, Skip(repeats)))
    idle = env.full_action_spec.zero()
    env.step(env.reset().update(idle))
    fatal = idle.clone()
    fatal["agents", "action"][0] = 1
    assert flat(env.step(fatal), "next", "faulted") == [True, True, False, False]
    env.reset_rows([0])
    after = env.step(idle.clone())["next"]
    assert flat(after, "done") == [False, True, False, False]
    assert flat(after, *REWARD) == [repeats, 0, repeats, repeats]
    assert flat(after, *SEEN) == [repeats, repeats, 3 * repeats, 3 * repeats]
    _, following = env.step_and_maybe_reset(idle.clone())
    assert flat(following, *SEEN) == [2 * repeats, 0, 4 * repeats, 4 * repeats]


def test_off_the_cpu_a_plain_step_makes_one_sync_and_saves_no_rows(monkeypatch):
    monkeypatch.setattr("marl_envs.snapshot.row_arrays.SavedRows", None)
    with CountSyncs() as counter:
        env = CountingEnv([3, 4], device="meta")
        data = env.reset().update(env.full_action_spec.zero())
        counter.syncs = 0
        env.step(data)
    assert counter.syncs == 1
