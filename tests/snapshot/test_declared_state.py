"""Settings are compared and never loaded; declared and undeclared state survive what they must."""

import errno
import os
import signal
import subprocess
import sys
import warnings

import numpy as np
import pygame
import pytest
import torch
import torchrl.envs
from support import Walk, flat, run, same
from support.small_kernel import small
from tensordict import TensorDict
from torchrl.data import Categorical, Unbounded

from marl_envs import (
    ContractError,
    Group,
    InputError,
    MultiAgentEnv,
    SerialEnv,
    TransformedEnv,
    make,
)
from marl_envs import transforms as ours
from marl_envs.snapshot import row_arrays
from marl_envs.testing import CountingEnv

pytestmark = pytest.mark.filterwarnings("ignore:Support of VecNormV2")
SEEN = ("a", "observation")
WALKERS = [("walkers", "observation")]


class Tally(MultiAgentEnv):
    """Three agents. `pulls` counts calls for each agent, whatever the row."""

    def __init__(self, rows=3, gain=1.0, declared=True):
        super().__init__({"a": Group(3, Unbounded(3), Categorical(2))}, rows, seed=0)
        self.gain, self.log, self.pulls = gain, [], torch.zeros(3)
        self.body = torch.zeros(rows, 3, 2)
        self.x, self.alias = self.body[..., 0], self.body
        self.grid = np.zeros((rows, 2, 3), np.float32)
        self.top = self.grid[:, 0]
        if declared:
            self.declare_state(per_row="body", shared="pulls", settings="gain", ignored="log")

    def on_reset(self, mask):
        self.body[mask] = 0
        self.grid[mask.numpy()] = 0

    def on_step(self, actions):
        self.x += self.gain
        self.top += 2
        self.pulls += 1
        self.log.append("step")
        return {"a": {"reward": 0.0}}

    def observe(self):
        grid = torch.from_numpy(self.grid[:, 0])
        return {"a": torch.stack([self.body[..., 0], self.alias[..., 0], grid], -1)}


def test_a_shared_table_is_not_frozen_by_row_when_its_length_is_the_batch_size():
    for declared, expected in (True, [1, 1, 1]), (False, [1, 0, 0]):
        env = Tally(declared=declared)
        env.step_rows(env.rand_action(env.reset()), [0])
        assert env.pulls.tolist() == expected


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_views_and_aliases_survive_frozen_rows_and_snapshots(declared, workers):
    env = Tally(4, declared=declared)
    data = env.rand_action(env.reset())
    for rows in [0], [0, 1], [0, 1, 2]:
        env.step_rows(data, rows)
    other = SerialEnv(2, lambda: Tally(2, declared=declared)) if workers else Tally(4, 1, declared)
    other.load_state_dict(env.state_dict())
    for own in env, other:
        seen = own.rand_step(own.current_input())["next"][SEEN].reshape(4, 3, 3)[:, 1]
        assert seen.tolist() == [[n, n, 2 * n] for n in (4, 3, 2, 1)]


def test_undeclared_state_is_looked_for_once_and_again_only_when_it_changes(monkeypatch):
    walks, walk = [], row_arrays.walk
    monkeypatch.setattr(row_arrays, "walk", lambda *args: walks.append(1) or walk(*args))
    env = Tally(4)
    data = env.rand_action(env.reset())
    for _ in range(4):
        env.step_rows(data, [0])
    assert len(walks) == 1
    env.late = torch.zeros(4)
    env.on_step = lambda actions: (env.late.add_(1), Tally.on_step(env, actions))[1]
    env.step_rows(data, [2])
    assert env.late.tolist() == [0, 0, 1, 0]


def test_what_is_ignored_is_neither_saved_nor_loaded():
    env, other = Tally(), Tally()
    run(env, 2)
    env.log.append(iter([]))
    other.load_state_dict(env.state_dict())
    assert other.log == [] and other.pulls.tolist() == [2, 2, 2]


def test_wrong_declarations_say_what_is_wrong():
    env = Tally(4)
    with pytest.raises(InputError, match="has no 'pull'"):
        env.declare_state(shared=["pull"])
    with pytest.raises(InputError, match="as per_row and as shared"):
        env.declare_state(per_row=["x"], shared=["x"])
    env.declare_state(per_row=["pulls"])
    with pytest.raises(ContractError, match=r"pulls is declared as per_row.*\(4,\)"):
        env.step_rows(env.rand_action(env.reset()), [0])


def test_plain_numbers_cannot_be_declared_per_row():
    env = Tally(2)
    env.ages = [0, 0]
    env.declare_state(per_row=["ages"])
    with pytest.raises(ContractError, match="ages is declared as per_row, but holds plain"):
        env.step_rows(env.rand_action(env.reset()), [0])


def test_an_env_with_an_array_of_text_goes_on_as_it_did():
    env, other = (make("gymnasium/FrozenLake-v1", 3) for _ in range(2))
    run(env, 4)
    other.load_state_dict(env.state_dict())
    data = env.rand_action(env.current_input())
    assert same(env.step(data.clone()), other.step(data))


def walking(transform):
    return TransformedEnv(Walk(3), transform)


UNLIKE = {
    "gain": lambda x: Tally(gain=x),
    "gamma": lambda x: walking(ours.NormalizeReward(gamma=x)),
    "clip": lambda x: walking(ours.NormalizeObservation(clip=x)),
    "share": lambda x: walking(ours.TeamReward(x)),
    "per": lambda x: walking(ours.RewardSum(per="life" if x == 0.5 else "episode")),
    "decay": lambda x: walking(torchrl.envs.VecNormV2(WALKERS, decay=x)),
    "scale": lambda x: walking(torchrl.envs.RewardScaling(0, x, [("walkers", "reward")])),
    "local_ratio": lambda x: make("mpe/simple_spread", 2, local_ratio=x),
    "package_mass": lambda x: make("vmas/balance", 2, package_mass=x),
    "g": lambda x: make("gymnasium/Pendulum-v1", 2, g=x),
}


@pytest.mark.parametrize("setting", UNLIKE)
def test_other_settings_are_refused_by_name_and_nothing_changes(setting):
    saver, env, twin = (UNLIKE[setting](x) for x in (0.5, 0.75, 0.75))
    run(saver, 2)
    run(env, 1)
    twin.load_state_dict(env.state_dict())
    with pytest.raises(InputError, match=rf"\b{setting}\b.* there"):
        env.load_state_dict(saver.state_dict())
    data = env.rand_action(env.current_input())
    assert same(env.step(data.clone()), twin.step(data))


@pytest.mark.parametrize(
    "normaliser",
    [ours.NormalizeObservation, lambda: torchrl.envs.VecNormV2(WALKERS, reduce_batch_dims=True)],
)
def test_an_evaluation_env_stays_frozen_and_a_training_env_goes_on_learning(normaliser):
    training, evaluation = walking(normaliser()), walking(normaliser())
    run(training, 3)
    evaluation.transform.freeze()
    evaluation.load_state_dict(training.state_dict())
    assert evaluation.transform.frozen
    assert same(evaluation.current_input(), training.current_input())
    training.load_state_dict(evaluation.state_dict())
    assert not training.transform.frozen


def test_an_attribute_that_the_snapshot_lacks_is_kept():
    old, new = Tally(), Tally()
    new.added = 7
    new.load_state_dict(old.state_dict())
    assert new.added == 7


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_no_flipped_bit_loads_as_other_data(tmp_path):
    env, path = walking(ours.NormalizeObservation()), tmp_path / "run.pt"
    run(env, 3)
    env.save_snapshot(path)
    whole, expected, refused = path.read_bytes(), env.state_dict()["checksum"], 0
    for bit in np.random.default_rng(0).integers(8 * len(whole), size=60):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            env.load_snapshot(path)
        except InputError:
            refused += 1
        assert env.state_dict()["checksum"] == expected
    assert refused > 10  # The others fell on the archive's padding.


def test_a_snapshot_of_any_step_loads_on_any_number_of_workers():
    lengths = [2, 9, 1, 3, 5, 4]

    def cut(count):
        parts = np.reshape(lengths, (count, -1)).tolist()
        return SerialEnv(count, CountingEnv, [{"lengths": part} for part in parts])

    env, others = cut(3), [cut(1), cut(2), cut(6)]
    data = env.reset()
    for steps in range(1, 8):
        data = env.step_and_maybe_reset(env.rand_action(data))[1]
        for other in others:
            other.load_state_dict(env.state_dict())
            after = other.rand_step(other.current_input())["next"]
            assert flat(after, "agents", "observation") == [steps % n + 1 for n in lengths]


class Sized(MultiAgentEnv):
    """Keeps its number of rows in several forms, and counts its steps."""

    def __init__(self, rows, shared=("total",)):
        super().__init__({"a": Group(1, Unbounded(1), Categorical(2))}, rows, seed=0)
        self.rows, self.form = np.int64(self.batch_size.numel()), (*self.batch_size, 1, 1)
        self.body = TensorDict(x=torch.zeros(self.batch_size), batch_size=self.batch_size)
        self.total, self.mean = 0, np.float32(0)
        self.declare_state(shared=shared)

    def on_reset(self, mask):
        self.body["x"] = torch.where(mask, self.random.uniform(), self.body["x"])

    def on_step(self, actions):
        self.total, self.mean = self.total + 1, self.mean + np.float32(10)
        return {"a": {"reward": self.total + float(self.mean)}}

    def observe(self):
        return {"a": self.body["x"].view(self.rows).view(self.form)}


@pytest.mark.parametrize("cuts", [(0, 1), (1, 0), (0, 2), (2, 0)])
def test_sizes_follow_the_workers_and_a_shared_count_goes_on(cuts):
    makers = [lambda: Sized(4), lambda: SerialEnv(2, lambda: Sized(2))]
    makers.append(lambda: SerialEnv(4, lambda: Sized(())))
    env, other = (makers[at]() for at in cuts)
    seen = flat(env.rollout(2)[..., -1], "next", *SEEN)
    other.load_state_dict(env.state_dict())
    after = other.rand_step(other.current_input())["next"]
    assert flat(after, *SEEN) == seen and len(set(seen)) == 4
    assert flat(after, "a", "reward") == [33] * 4


def test_a_number_that_may_depend_on_the_rows_is_refused_with_the_fix():
    env = Sized(4, ())
    env.rollout(3)
    with pytest.raises(InputError, match=r"declare_state\(shared="):
        SerialEnv(2, lambda: Sized(2, ())).load_state_dict(env.state_dict())


def test_format_2_has_none_of_our_private_names():
    parts = [ours.FrameStack(2), ours.NormalizeReward(), ours.LifeId(), ours.RewardSum()]
    for id in "mpe/simple_tag", "gymnasium/CartPole-v1", "vmas/navigation":
        env = TransformedEnv(make(id, 2), [part.clone() for part in parts])
        run(env, 2)
        nodes = [x for layer in env.state_dict()["layers"] for x in layer[0]["graph"]]
        assert not [x["class"] for x in nodes if x.get("module", "").startswith("marl_envs")]
        owned = [x for x in nodes if x["kind"] == "object" and "module" not in x]
        names = {name for node in owned for name, _ in node["items"]}
        assert owned and {x for x in names if x[0] == "_"} <= {
            "_buffers",
            "_modules",
            "_parameters",
        }


def test_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    env, path = Walk(2), tmp_path / "run.pt"
    env.save_snapshot(path)
    old = path.read_bytes()
    env.reset()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        env.save_snapshot(path)
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]


def test_the_litter_of_a_killed_save_goes_with_the_next(tmp_path):
    env, path = Walk(2), tmp_path / "run.pt"
    env.save_snapshot(path)
    old = path.read_bytes()
    code = (
        "import os, sys; from marl_envs.testing import CountingEnv\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "CountingEnv(3).save_snapshot(sys.argv[1])"
    )
    killed = subprocess.run([sys.executable, "-c", code, path], check=False, timeout=180)
    assert killed.returncode == -signal.SIGKILL
    assert path.read_bytes() == old and len(list(tmp_path.iterdir())) == 2
    env.save_snapshot(path)
    assert list(tmp_path.iterdir()) == [path]


class HandsOn(Walk):
    def state_dict(self, *args, **kwargs):
        return super().state_dict(*args, **kwargs)


def test_an_env_creator_tells_no_snapshot_from_a_subclass_and_leaves_later_calls_alone():
    creator = torchrl.envs.EnvCreator(lambda: HandsOn(2))
    env = creator()
    assert not torch.equal(env.reset()["state"], creator().reset()["state"])
    assert env.state_dict()["format"] == "marl_envs.snapshot"


def test_an_env_creator_makes_no_twins_of_torchrls_batches_and_needs_no_env_that_can_be_saved():
    batches = torchrl.envs.EnvCreator(lambda: torchrl.envs.SerialEnv(2, lambda: Walk(2)))
    assert not torch.equal(batches().reset()["state"], batches().reset()["state"])

    def unsaveable():
        env = Walk(2)
        env.handle = iter([])
        return env

    with pytest.raises(InputError, match="can't be saved"):
        torchrl.envs.EnvCreator(unsaveable)().state_dict()


def test_an_env_creators_factory_may_take_snapshots():
    trained = Tally()
    run(trained, 2)

    def resumed():
        env = Tally()
        env.load_state_dict(trained.state_dict())
        return env

    assert torchrl.envs.EnvCreator(resumed)().pulls.tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", ["_held", "_parent", "_container", "_tracker", "_built"])
def test_a_name_that_a_library_uses_on_another_class_is_state(name):
    env, other = Tally(2), Tally(2)
    for own in env, other:
        own.hand = torch.nn.Module()
        setattr(own.hand, name, torch.zeros(2))
        own.hand._cache = {"count": 0}
    env.__dict__[name], other.__dict__[name] = torch.ones(2), torch.zeros(2)
    env.on_step = lambda x: (getattr(env.hand, name).add_(1), Tally.on_step(env, x))[1]
    env.step_rows(env.rand_action(env.reset()), [1])
    del env.on_step
    env.hand._cache["count"] = 5
    other.load_state_dict(env.state_dict())
    assert getattr(other.hand, name).tolist() == [0, 1] and other.hand._cache == {"count": 5}
    assert getattr(other, name).tolist() == [1, 1]


def test_a_transforms_tensor_is_state_though_its_name_ends_in_key():
    class Finds(torchrl.envs.Transform):
        def __init__(self):
            super().__init__()
            self._has_key = torch.zeros(3)

    env, other = walking(Finds()), walking(Finds())
    env.transform._has_key[1] = 1
    other.load_state_dict(env.state_dict())
    assert other.transform._has_key.tolist() == [0, 1, 0]


def with_shapes(n):
    env = Tally()
    env.box, env.speed = pygame.Rect(n, 1, 2, 3), pygame.Vector2(n, 0.5)
    env.walls = [pygame.Rect(n, n, 1, 1)] * bool(n)
    return env


def test_pygames_shapes_are_state_and_its_groups_of_sprites_are_refused():
    env, other = with_shapes(7), with_shapes(0)
    box = other.box
    other.load_state_dict(env.state_dict())
    assert other.box is box and (tuple(box), tuple(other.speed)) == ((7, 1, 2, 3), (7, 0.5))
    assert other.walls == [pygame.Rect(7, 7, 1, 1)] and other.walls[0] is not env.walls[0]
    env.crowd = pygame.sprite.Group()
    with pytest.raises(InputError, match="crowd is a Group"):
        env.state_dict()


def test_a_snapshot_that_took_a_shape_for_a_picture_loads_with_a_warning():
    old, env = with_shapes(0), with_shapes(7)
    old.box = pygame.Surface((1, 1))  # A Rect was once written down as this is.
    with pytest.warns(UserWarning, match="left out a Rect"):
        env.load_state_dict(old.state_dict())
    assert (env.box.x, env.speed.x) == (7, 0)
    old, env = with_shapes(3), with_shapes(7)
    old.crowd, env.crowd = pygame.Surface((1, 1)), pygame.sprite.Group()
    with pytest.warns(UserWarning, match="left out a Group"):
        env.load_state_dict(old.state_dict())
    assert env.box.x == 3 and isinstance(env.crowd, pygame.sprite.Group)


@pytest.mark.slow
def test_numbas_containers_are_state():
    from numba import typed

    env, other = Tally(), Tally()
    for own, n in (env, 7), (other, 0):
        own.queue, own.table = typed.List([n, n]), typed.Dict()
        own.table[n] = 1.5
    other.load_state_dict(env.state_dict())
    assert (list(other.queue), dict(other.table)) == ([7, 7], {7: 1.5})


@pytest.mark.parametrize("compiled", [False, True])
def test_an_unknown_reset_option_is_refused_and_one_that_was_not_saved_keeps_its_value(compiled):
    def started(**options):
        env = small(options=options) if compiled else CountingEnv([2, 3], options=options)
        env.reset()
        return env

    few, more = started(goal=1), started(goal=2, pace=5)
    with pytest.raises(InputError, match="has the reset option 'pace'"):
        few.load_state_dict(more.state_dict())
    with pytest.warns(UserWarning, match="made with goal=2, and the snapshot's with goal=1"):
        more.load_state_dict(few.state_dict())
    for _ in range(2):
        assert {x: set(y.tolist()) for x, y in more.options.items()} == {"goal": {1}, "pace": {5}}
        more.reset()


class Config:
    def __init__(self, **values):
        vars(self).update(values, itself=self)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: Config(gravity=x),
        lambda x: {"physics": [Config(inner=Config(gravity=torch.tensor([x])))]},
        lambda x: torch.sin if x == 1 else torch.cos,
    ],
)
def test_an_object_among_the_settings_that_differs_gives_a_warning(form):
    def started(value):
        env = CountingEnv([2, 3])
        env.config = form(value)
        env.declare_state(settings=["config"])
        env.reset()
        return env

    saved = started(1).state_dict()
    with warnings.catch_warnings(action="error"):
        started(1).load_state_dict(saved)
    with pytest.warns(UserWarning, match=r"had other settings: config.*(1|sin).* there"):
        started(10).load_state_dict(saved)


@pytest.mark.parametrize("role", [None, "shared", "settings"])
def test_copy_rows_says_when_it_cuts_a_view_off_from_state_of_no_row(role):
    env = CountingEnv([2, 3, 4])
    env.body = torch.arange(6).view(2, 3)
    env.place = env.body[1]
    env.declare_state(**{role: ["body"]} if role else {})
    env.reset()
    with warnings.catch_warnings(record=True, action="always") as caught:
        env.copy_rows(0, [2])
    assert env.place.tolist() == [3, 4, 3] and env.body[1].tolist() == [3, 4, 5]
    said = ["place was a view of CountingEnv.body" in str(x.message) for x in caught]
    assert said == [True] * (role != "settings")


class Tables(CountingEnv):
    """Three numbers in each place where torch keeps an attribute. A step adds 1 to them all."""

    def __init__(self, rows, role, start=0.0):
        super().__init__([9] * rows)
        self.net = torch.nn.Module()
        self.net.register_buffer("table", torch.arange(3.0) + start)
        self.register_buffer("buffer", torch.arange(3.0) + start)
        self.weight = torch.nn.Parameter(torch.arange(3.0) + start, requires_grad=False)
        if role:
            self.declare_state(**{role: ["net", "buffer", "weight"]})

    def on_step(self, actions):
        for table in self.net.table, self.buffer, self.weight:
            table += 1
        return super().on_step(actions)

    def tables(self):
        return [x.tolist() for x in (self.net.table, self.buffer, self.weight)]


@pytest.mark.parametrize("saved_as", ["ignored", None])  # Earlier releases saved them anyway.
def test_an_ignored_module_buffer_or_parameter_is_not_loaded(saved_as):
    saved, env = Tables(3, saved_as), Tables(3, "ignored", 10.0)
    saved.rollout(2)
    env.load_state_dict(saved.state_dict())
    assert env.tables() == [[10, 11, 12]] * 3 and env.count.flatten().tolist() == [2] * 3


def test_an_ignored_module_is_not_looked_into():
    env = Tables(3, "ignored")
    env.net.stream = iter([1])
    env.reset()
    assert "stream" not in repr(env.state_dict())


def test_a_module_that_is_a_setting_keeps_its_weights():
    saved, env = Tables(3, "shared"), Tables(3, "shared", 10.0)
    for own in saved, env:
        own.declare_state(settings=["net"])
    with pytest.warns(UserWarning, match="had other settings"):
        env.load_state_dict(saved.state_dict())
    assert env.tables() == [[10, 11, 12], [0, 1, 2], [0, 1, 2]]


@pytest.mark.parametrize("role", ["shared", "ignored"])
def test_a_module_buffer_or_parameter_of_no_row_is_not_frozen(role):
    env = Tables(3, role)
    env.step(env.rand_action(env.reset()).set("_step", torch.tensor([True, False, True])))
    assert env.tables() == [[1, 2, 3]] * 3


def test_a_shared_module_buffer_or_parameter_goes_with_no_row():
    saved, env = Tables(3, "shared"), SerialEnv(3, lambda: Tables(1, "shared", 10.0))
    saved.rollout(2)
    env.load_state_dict(saved.state_dict())
    assert env.tables() == [[[2, 3, 4]] * 3] * 3
    env.step_rows(env.rand_action(env.current_input()), [0])
    env.copy_rows([0], [1])
    assert env.tables()[:2] == [[[3, 4, 5]] * 3, [[2, 3, 4]] * 3]
