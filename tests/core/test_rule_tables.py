"""Runs the case tables of specs/rules.md."""

from pathlib import Path

import pytest
import torch
from support import FLAGS, TwoAgentEnv, flag
from support.scripted import BACK_ENDS, FLAG_TYPES, LIMIT
from support.tree_env import TreeEnv
from torchrl.data import Composite

from marl_envs import SerialEnv, TransformedEnv
from marl_envs.core import rules

RULES = (Path(__file__).parents[2] / "specs" / "rules.md").read_text(encoding="utf-8")
SIZES = {(): None, ("red",): 2, ("team",): None, ("team", "blue"): 2}
every_back_end = pytest.mark.parametrize("back_end", BACK_ENDS.values(), ids=BACK_ENDS)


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


@every_back_end
@cases("Agents' endings in, the derived ending out")
def test_derived_endings(back_end, given, expected):
    ends_when, limit, red, blue = given
    row = back_end(ends_when)
    for _ in range(LIMIT - 1 if limit == "T" else 0):
        row.step()
    shown = row.step(agents=red + blue)
    assert [shown.root, shown.agents[:2], shown.agents[2:]] == expected


@every_back_end
@cases("An agent and a step in, its life out")
def test_lives(back_end, given, expected):
    respawn, agent, reports, spawn, root = given
    at = 1 if respawn == "T" else 3

    def only(letter, others):
        return "".join(letter if place == at else others for place in range(4))

    row = back_end(None, absent=agent == "-")
    row.step(agents=only(agent.replace("-", "."), "."))
    shown = row.step(root, only(reports, "."), only(spawn, "F"), autoreset=True)
    got = shown.agents[at], shown.alive[at], str(shown.rewards[at]), shown.spawns[at]
    assert list(got) == expected
    assert shown.rewards[0] == 1 and shown.agents[0] == root


@every_back_end
@cases("An agent and its group in, its reward out")
def test_rewards_after_death(back_end, given, expected):
    pays_dead, agent, step_mask = given
    row = back_end(None, absent=agent == "-", pays_dead=pays_dead == "T")
    row.step(agents="..." + agent.replace("-", "."))
    assert [str(row.step(step_mask=step_mask == "T").rewards[3])] == expected


@every_back_end
@pytest.mark.parametrize("autoreset", [False, True])
@cases("A row and a step in, its ending and reset out")
def test_rows(back_end, autoreset, given, expected):
    steps, ended, step_mask, reports = given
    row = back_end(None)
    for step in range(1, int(steps) + 1):
        shown = row.step(ended if step == int(steps) < LIMIT else ".")
    assert shown.root == ended
    shown = row.step(reports, step_mask=step_mask == "T", autoreset=autoreset)
    assert [str(shown.steps), shown.root, str(shown.rewards[0])] == expected[:3]
    assert shown.resets == (autoreset and expected[3] == "T")


@pytest.mark.parametrize("flag_of", FLAG_TYPES.values(), ids=FLAG_TYPES)
@cases("Some flags in, all three out")
def test_completed_flags_by_the_functions(flag_of, given, expected):
    done, terminated, truncated = (flag_of(cell == "T") for cell in given)
    if given[1] == "-":
        terminated = rules.implied_terminated(done, truncated)
    truncated = truncated | rules.implied_truncated(done, terminated)
    got = rules.is_done(terminated, truncated), terminated, truncated
    assert list(map(bool, got)) == bools(expected)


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
