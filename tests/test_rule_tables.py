"""Runs the case tables of specs/rules.md."""

from pathlib import Path

import pytest
import torch
from support import FLAGS, TwoAgentEnv, flag, flat
from torchrl.data import Categorical, Composite, Unbounded
from tree_env import TreeEnv

from marl_envs import Group, MultiAgentEnv, SerialEnv, TransformedEnv

RULES = (Path(__file__).parents[1] / "specs" / "rules.md").read_text(encoding="utf-8")
SIZES = {(): None, ("red",): 2, ("team",): None, ("team", "blue"): 2}


def cases(heading):
    section = RULES.split(f"### {heading}\n")[1].split("###")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")][2:]
    assert len(lines) >= 5
    sides = [[side.replace("|", " ").split() for side in line.split("→")] for line in lines]
    return pytest.mark.parametrize(("given", "expected"), sides, ids=lambda side: " ".join(side))


def bools(letters):
    return [letter == "T" for letter in letters]


def tree_of(expected):
    return {path: n for (path, n), cell in zip(SIZES.items(), expected, strict=True) if cell != "-"}


def assert_masks(env, expected):
    """An env that was never asked to reset has seen nothing but false."""
    wanted = {path: bools(x) for path, x in zip(SIZES, expected, strict=True) if x != "-"}
    assert env.masks_seen == (wanted if any(map(any, wanted.values())) else None)


@cases("Done flags in, automatic masks out")
def test_automatic_masks(given, expected):
    class Scripted(TreeEnv):
        def _step(self, tensordict):
            data = self._data()
            for path, cell in zip(SIZES, given, strict=True):
                if cell != "-":
                    data[(*path, "done")].copy_(torch.tensor(bools(cell)).view_as(self.age[path]))
            return data

    inner = Scripted(tree_of(expected))
    env = TransformedEnv(inner)
    data = env.reset()
    inner.masks_seen = None
    env.step_and_maybe_reset(env.rand_action(data))
    assert_masks(inner, expected)


@cases("A caller's masks in, resolved masks out")
def test_requested_masks(given, expected):
    inner = TreeEnv(tree_of(expected))
    env = TransformedEnv(inner)
    env.reset()
    inner.masks_seen = None
    cells = zip(SIZES, given, strict=True)
    env.reset({(*path, "_reset"): torch.tensor(bools(x)) for path, x in cells if x != "-"})
    assert_masks(inner, expected)


@cases("Agents' endings in, the derived ending out")
def test_derived_endings(given, expected):
    ends_when, limit, *endings = given

    class Scripted(MultiAgentEnv):
        def on_reset(self, mask):
            pass

        def on_step(self, actions):
            return {
                name: {
                    "reward": 0.0,
                    "terminated": torch.tensor([letter == "X" for letter in cell]),
                    "truncated": torch.tensor([letter == "C" for letter in cell]),
                }
                for name, cell in zip(("red", "blue"), endings, strict=True)
            }

        def observe(self):
            return {"red": torch.zeros(2, 1), "blue": torch.zeros(2, 1)}

    groups = {name: Group(2, Unbounded(1), Categorical(2)) for name in ("red", "blue")}
    env = Scripted(groups, ends_when=ends_when, max_steps=1 if limit == "T" else None)
    after = env.rand_step(env.reset())["next"]
    for path, cell in zip([(), ("red",), ("blue",)], expected, strict=True):
        assert flat(after, *path, "terminated") == [letter in "XB" for letter in cell]
        assert flat(after, *path, "truncated") == [letter in "CB" for letter in cell]
        assert flat(after, *path, "done") == [letter != "." for letter in cell]


@cases("Some flags in, all three out")
def test_completed_flags(given, expected):
    class Scripted(TwoAgentEnv):
        def __init__(self):
            super().__init__()
            self.done_spec = Composite({name: flag() for name in FLAGS})

        def _step(self, tensordict):
            data = super()._step(tensordict).select("observation", "reward")
            cells = zip(FLAGS, given, strict=True)
            return data.update({name: torch.tensor(bools(x)) for name, x in cells if x != "-"})

    env = SerialEnv(1, Scripted)
    after = env.rand_step(env.reset())["next"]
    assert [after[name].item() for name in FLAGS] == bools(expected)
