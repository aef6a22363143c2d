"""A tape of what an env was given and what it returned. One script records it and replays it."""

import io
import zipfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

DATA = Path(__file__).parent.parent / "data"


def leaves(data, path=""):
    """Each tensor by its path. Agents of different shapes are taken one by one."""
    if isinstance(data, LazyStackedTensorDict):
        for at, part in enumerate(data.tensordicts):
            yield from leaves(part, f"{path}[{at}]")
    elif isinstance(data, TensorDictBase | dict):
        for name, value in data.items():
            yield from leaves(value, f"{path}/{name}")
    else:
        yield path, data


class Recorder:
    def __init__(self):
        self.tracks = defaultdict(list)

    def given(self, name, draw):
        value = draw()
        self.tracks[name].append(value.clone())
        return value

    def returned(self, name, data):
        for path, value in leaves(data, name):
            self.tracks[path].append(value.detach().clone())

    def to_bytes(self):
        file = io.BytesIO()
        torch.save({name: torch.stack(track) for name, track in self.tracks.items()}, file)
        return file.getvalue()


class Player:
    """Whole numbers and flags must be equal, and floats within `tolerance`."""

    def __init__(self, stored, tolerance):
        self.tracks = torch.load(io.BytesIO(stored), weights_only=True)
        self.tolerance, self.used = tolerance, Counter()

    def given(self, name, draw=None):
        self.used[name] += 1
        return self.tracks[name][self.used[name] - 1].clone()

    def returned(self, name, data):
        for path, value in leaves(data, name):
            assert path in self.tracks, f"{path} was not there when the sample was stored"
            stored = self.given(path)
            if value.dtype == stored.dtype and torch.equal(value, stored):  # ten times as quick
                continue
            slack = self.tolerance if value.is_floating_point() else 0
            where = f"{path}, number {self.used[path] - 1}"
            torch.testing.assert_close(
                value, stored, atol=slack, rtol=slack, msg=lambda x, w=where: f"{w}: {x}"
            )

    def require_finished(self):
        assert dict(self.used) == {name: len(track) for name, track in self.tracks.items()}


def act(env, tape, data):
    drawn = env.rand_action(data.clone()) if isinstance(tape, Recorder) else None
    data = data.clone()
    for key in env.action_keys:
        data.set(key, tape.given(f"action {key}", lambda key=key: drawn[key]))
    return data


def autoreset_steps(env, tape, data, steps):
    for _ in range(steps):
        transition, data = env.step_and_maybe_reset(act(env, tape, data))
        tape.returned("next", transition["next"])
        tape.returned("input", data)
    return data


def read(archive, member):
    with zipfile.ZipFile(DATA / archive) as file:
        return file.read(member)
