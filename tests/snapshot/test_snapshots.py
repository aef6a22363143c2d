"""Snapshots resume bit for bit, or are refused."""

import enum
import io
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchrl.envs
import torchrl.modules
from support import TwoAgentEnv, Walk, flat, run, same
from support.authored_envs import Goals
from support.life_transforms import Oldest, everything
from support.lives_env import Lives
from support.unlike_env import Unlike
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector

from marl_envs import (
    AgentsAsBatch,
    InputError,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    make,
    register,
    transforms,
)
from marl_envs.snapshot.format import checksum
from marl_envs.testing import CountingEnv

SEEN = ("agents", "observation")
SAMPLE = Path(__file__).parents[1] / "data" / "snapshot_v1.pt"
register("test/snapshot-walk", Walk)


def stored(env):
    """The snapshot, as it comes back from a file that may hold no pickled objects."""
    file = io.BytesIO()
    torch.save(env.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def go_on(env, steps=20):
    torch.manual_seed(1)
    return env.rollout(
        steps, auto_reset=False, tensordict=env.current_input(), break_when_any_done=False
    )


class Phase(enum.Enum):
    DAY, NIGHT = 0, 1


class Crate:
    def __init__(self, weight):
        self.weight = weight


class Hoarder(TwoAgentEnv):
    """Keeps state in every ordinary Python form."""

    def __init__(self):
        super().__init__(7)
        self.dice = [
            torch.Generator(),
            random.Random(),
            np.random.default_rng(),
            np.random.RandomState(),
        ]
        self.phase, self.crates, self.grid = Phase.DAY, [Crate(1)], np.zeros((2, 2))
        self.corner = self.grid[0]

    def _step(self, tensordict):
        torchs, pythons, numpys, old = self.dice
        self.phase = Phase(1 - self.phase.value)
        self.crates.append(Crate(np.float32(pythons.random())))
        self.carried = self.crates[int(numpys.integers(len(self.crates)))]
        self.carried.weight += 1
        self.grid += old.rand()
        total = sum(x.weight for x in self.crates) + self.corner[0] + self.phase.value
        return (
            super()
            ._step(tensordict)
            .set("observation", torch.rand(1, generator=torchs) + float(total))
        )


def with_torchrls(env):
    key = [("walkers", "observation")]
    parts = [torchrl.envs.CatFrames(3, dim=-1, in_keys=key), torchrl.envs.RewardSum()]
    return TransformedEnv(env, [*parts, torchrl.envs.VecNormV2(key, reduce_batch_dims=True)])


ENVS = {
    "walk": lambda: Walk((2, 3)),
    "lives": lambda: TransformedEnv(
        Lives({("a",): (2, "told"), ("b",): (3, "late")}, (4,)), everything()
    ),
    "workers": lambda: TransformedEnv(
        ParallelEnv(2, lambda: TransformedEnv(Walk(2), Oldest())), everything()
    ),
    "TorchRL's transforms": lambda: with_torchrls(Walk(3)),
    "views": lambda: AgentsAsBatch(PaddedAgents(Unlike([2, 3, 5]))),
    "plain": lambda: SerialEnv(2, Hoarder),
    "kernel": lambda: make("arena/skirmish", 3, max_steps=6),
    "gymnasium": lambda: make("gymnasium/CartPole-v1", 4, 2),
    "pettingzoo": lambda: make("pettingzoo/mpe2.simple_reference_v3", 2, max_cycles=5),
    "turns": lambda: make("pettingzoo/classic.connect_four_v3", 2),
    "vmas": lambda: make("vmas/discovery", 4, 2, max_steps=3),
    "vmas with a goal": lambda: make("vmas/simple_reference", 3, max_steps=3),
}


@pytest.mark.parametrize("name", ENVS)
def test_a_new_env_goes_on_as_the_saved_one(name, closing):
    env, resumed = closing(ENVS[name]()), closing(ENVS[name]())
    run(env, 8)
    snapshot = stored(env)
    expected = go_on(env)
    for target in resumed, env:
        target.load_state_dict(snapshot)
        assert same(go_on(target), expected)


@pytest.mark.parametrize("workers", [(0, 2), (2, 3), (3, 0), (6, 1)])
@pytest.mark.parametrize("id", ["mpe/simple_tag", "test/snapshot-walk"])
def test_on_another_number_of_workers(id, workers, closing):
    parts = [transforms.RewardSum(), transforms.NormalizeObservation(), transforms.FrameStack(2)]
    env, resumed = (
        closing(TransformedEnv(make(id, 6, n, max_steps=5), [x.clone() for x in parts]))
        for n in workers
    )
    resumed.transform[1].statistics = {}
    run(env, 7)
    resumed.load_state_dict(stored(env))
    assert same(go_on(resumed).reshape(6, -1), go_on(env).reshape(6, -1))


def test_reset_options_are_kept():
    env, resumed = Goals([2, 3]), Goals([2, 3])
    env.reset(options={"goal": [5, 9]})
    env.set_reset_options({"goal": 6}, [True, False])
    resumed.load_state_dict(stored(env))
    assert flat(go_on(resumed, 3), *SEEN) == [5, 5, 6, 9, 9, 9]


def sample_env():
    parts = [transforms.StepCounter(), transforms.RewardSum(), transforms.NormalizeReward()]
    return TransformedEnv(SerialEnv(3, CountingEnv, [{"lengths": n} for n in (2, 3, 5)]), parts)


def test_the_stored_sample_of_version_1_opens():
    env = sample_env()
    data = env.load_snapshot(SAMPLE)
    assert flat(data, *SEEN) == flat(data, "step_count") == [0, 1, 4]
    assert env.transform[2].statistics["agents/reward"]["count"] == 12
    after = env.rand_step(data)["next"]
    assert flat(after, "agents", "episode_reward") == [1, 2, 5] and flat(after, "done") == [0, 0, 1]


SAMPLED_IDS = [
    "arena/skirmish",
    "games/connect_four",
    "gymnasium/CartPole-v1",
    "mpe/simple_tag",
    "pettingzoo/mpe2.simple_spread_v4",
    "vmas/simple_reference",
    "vmas/simple_spread",
]


def sampled(id):
    parts = [transforms.InitTracker(), transforms.FrameStack(2), transforms.PreviousAction()]
    return TransformedEnv(make(id, 2, max_steps=3), parts)


@pytest.mark.parametrize("id", SAMPLED_IDS)
def test_stored_samples_of_what_we_ship_go_on_as_they_did(id):
    """Each is a snapshot, with the actions and results of the four steps that followed it."""
    snapshot, steps = torch.load(SAMPLE.with_name("shipped_v1.pt"), weights_only=True)[id]
    env = sampled(id)
    env.load_state_dict(snapshot)
    for actions, expected in steps:
        transition, _ = env.step_and_maybe_reset(actions)
        torch.testing.assert_close(transition["next"].to_dict(), expected, atol=1e-4, rtol=1e-4)


def test_in_a_new_process(tmp_path):
    env = make("vmas/navigation", 3, max_steps=6)
    run(env, 4)
    env.save_snapshot(tmp_path / "deep" / "run.pt")
    code = (
        "import torch, marl_envs; env = marl_envs.make('vmas/navigation', 3, max_steps=6)\n"
        "data = env.load_snapshot('deep/run.pt'); torch.manual_seed(1)\n"
        "data = env.rollout(20, auto_reset=False, tensordict=data, break_when_any_done=False)\n"
        "torch.save(data['next', 'agents', 'observation'], 'seen.pt')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=180)
    assert torch.equal(torch.load(tmp_path / "seen.pt"), go_on(env)[("next", *SEEN)])


class Lookalike(Walk):
    pass


def without_last_node(snapshot):
    """With a checksum that fits, so that the load fails only in the last worker."""
    snapshot["layers"][0][-1]["graph"].pop()
    del snapshot["checksum"]
    return {**snapshot, "checksum": checksum(snapshot)}


def started(env):
    env.reset()
    return stored(env)


REFUSED = {
    "empty": (lambda own: {}, "no marl_envs snapshot"),
    "newer": (lambda own: {**own, "version": 3}, "format version 3"),
    "incomplete": (lambda own: {k: x for k, x in own.items() if k != "layers"}, "has no 'layers'"),
    "damaged in the last worker": (without_last_node, "damaged, or is of another env"),
    "more rows": (lambda own: started(Walk(6)), "number of rows is 6 there, and 4 here"),
    "other keys": (lambda own: started(CountingEnv([2] * 4)), "another env"),
    "another class": (lambda own: started(Lookalike(4)), "of a Lookalike, not a Walk"),
    "another limit": (lambda own: started(Walk(4, max_steps=3)), "max_steps=3"),
    "a wrapper more": (
        lambda own: started(TransformedEnv(Walk(4), transforms.TeamReward())),
        r"other transforms or wrappers: it has TeamReward\(.*\), and this env has none",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_snapshot_that_does_not_fit_changes_nothing(case, closing):
    env, twin = (closing(ParallelEnv(2, lambda: Walk(2, seed=0))) for _ in range(2))
    early = started(env)
    twin.reset()
    go_on(env, 3), go_on(twin, 3)
    with pytest.raises(InputError, match=REFUSED[case][1]):
        env.load_state_dict(REFUSED[case][0](early))
    assert same(go_on(env), go_on(twin))


def test_a_cut_file_is_refused_and_a_failed_save_keeps_the_old_one(tmp_path, monkeypatch):
    env, path = Walk(2), tmp_path / "run.pt"
    env.save_snapshot(path)
    whole = path.read_bytes()
    assert env.load_snapshot(path) is None
    monkeypatch.setattr(torch, "save", lambda _, file: file.write(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        env.save_snapshot(path)
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="cut short"):
        env.load_snapshot(path)


def test_what_cannot_be_saved_or_cut_anew_says_so(closing):
    def locked():
        env = TwoAgentEnv()
        env.physics = {"client": iter([])}
        return env

    with pytest.raises(
        InputError, match=r"can't be saved: TwoAgentEnv.physics\[client\] is a list_iterator"
    ):
        closing(ParallelEnv(1, locked)).state_dict()
    with pytest.raises(InputError, match="number of workers that it was saved on"):
        make("vmas/simple", 4).load_state_dict(started(closing(make("vmas/simple", 4, 2))))
    weathered = SerialEnv(2, lambda: Walk(2))
    weathered._batch.transport._shards[1].env.weather = 3
    with pytest.raises(InputError, match="belongs to no single row"):
        Walk(4).load_state_dict(started(weathered))


def test_with_a_collector():
    def collector():
        env = TransformedEnv(Walk(3), transforms.RewardSum())
        policy = torchrl.modules.ProbabilisticActor(
            TensorDictModule(torch.nn.Linear(2, 3), [("walkers", "observation")], ["logits"]),
            ["logits"],
            [("walkers", "action")],
            distribution_class=torch.distributions.Categorical,
        )
        return Collector(env, policy, frames_per_batch=15)

    first, second = collector(), collector()
    first.next()
    with pytest.warns(UserWarning, match="has no simulator state"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict({**first.state_dict(), "env_state_dict": stored(first.env)})
    second.reset(index=[])
    batches = [(torch.manual_seed(0), x.next())[1].exclude("collector") for x in (first, second)]
    assert same(*batches)


def test_an_env_creator_does_not_make_its_envs_alike():
    creator = torchrl.envs.EnvCreator(lambda: TransformedEnv(Walk(2), transforms.RewardSum()))
    assert not torch.equal(creator().reset()["state"], creator().reset()["state"])
