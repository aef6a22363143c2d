"""What holds for every built-in world."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support.marks import slow_among

import marl_envs
from marl_envs import CallOrderError, InputError
from marl_envs.worlds import catalogue

IDS = catalogue.examples()
FURTHER_PARTICLES = "mpe/simple_adversary", "mpe/simple_push", "mpe/simple_reference"


def make(id, *args, **settings):
    size = {"n_agents": 6} if id == "arena/skirmish" else {}  # the size that is compiled anyway
    return marl_envs.make(id, *args, **size, **settings)


@pytest.mark.parametrize("id", slow_among(IDS, *FURTHER_PARTICLES))
def test_it_keeps_the_rules(id):
    limits = {"arena": 40, "lbf": 15, "overcooked": 15, "rware": 15, "smax": 25}
    marl_envs.check_env(partial(make, id, 5, max_steps=limits.get(id.partition("/")[0])))


@pytest.mark.parametrize("id", IDS)
def test_a_frame_shows_its_row_and_changes_nothing(id):
    drawn, plain = make(id, 3, seed=0), make(id, 3, seed=0)
    with pytest.raises(CallOrderError):
        drawn.render()
    frames = []
    torch.manual_seed(0)
    data = drawn.rollout(6, callback=lambda env, _: frames.append(env.render(2)))
    torch.manual_seed(0)
    assert (data == plain.rollout(6)).all()
    assert frames[0].dtype == np.uint8 and frames[0].ndim == 3 and frames[0].shape[2] == 3
    assert len(np.unique(frames[0].reshape(-1, 3), axis=0)) > 2
    assert (frames[0] != frames[-1]).any() and (drawn.render(0) != drawn.render(2)).any()
    with pytest.raises(InputError, match="below 3"):
        drawn.render(3)


@pytest.mark.parametrize("id", IDS)
def test_a_copied_row_looks_as_its_original_at_any_number_of_rows(id):
    """A table for the pictures, such as a floor plan, may have the batch's length by chance."""
    for rows in 2, 3, 4, 5, 6, 8, 11:
        env, twin = (make(id, rows, seed=0) for _ in range(2))
        env.reset(), twin.reset()
        env.copy_rows([1, 0], [0, rows - 1])
        assert (env.render(0) == twin.render(1)).all(), rows
        assert (env.render(rows - 1) == twin.render(0)).all(), rows


@pytest.mark.parametrize("id", IDS)
def test_it_has_a_docs_entry(id):
    page = "".join(x.read_text() for x in (Path(__file__).parents[2] / "docs").glob("*.md"))
    entry = page.partition(f"\n### `{id}`\n")[2].partition("\n#")[0]
    for part in "Agents", "Observation", "Action", "Reward", "Ending", "State", "Options":
        assert f"\n| {part} |" in entry


def test_workers_change_no_trajectory():
    alone = make("arena/skirmish", 6, seed=4, max_steps=25)
    with make("arena/skirmish", 6, 2, seed=4, max_steps=25) as shared:
        one, other = alone.reset(), shared.reset()
        for _ in range(80):
            actions = alone.rand_action(one).select(*alone.action_keys).reshape(2, 3)
            ours, one = alone.step_and_maybe_reset(one)
            theirs, other = shared.step_and_maybe_reset(other.update(actions))
            assert (ours == theirs.reshape(6)).all()


def test_a_large_batch_plays_as_a_small_one_does():
    """Large tensors are blended in another way, and a few rows show whether it is right."""
    small, large = (make("arena/skirmish", n, seed=1, max_steps=25) for n in (4, 700))
    few, many = small.reset(), large.reset()
    for _ in range(80):
        actions = large.rand_action(many).select(*large.action_keys)[:4]
        ours, few = small.step_and_maybe_reset(few.update(actions))
        theirs, many = large.step_and_maybe_reset(many)
        assert (ours == theirs[:4]).all() and (few == many[:4]).all()


def test_whole_episodes_do_not_depend_on_the_rows_that_play_them():
    def stay(td):
        return td.set(("agent", "action"), torch.zeros(*td.shape, 3, dtype=torch.int64))

    envs = (make("mpe/simple_spread", rows) for rows in (2, 5))
    one, other = (marl_envs.collect_episodes(env, stay, episodes=7, seed=3) for env in envs)
    assert (one["state"] == other["state"]).all() and len(one["state"].unique(dim=0)) == 7


def test_listing_the_worlds_imports_neither_torch_nor_numba():
    code = (
        "import sys, marl_envs; assert 'mpe/simple_tag' in marl_envs.list_envs(); "
        "assert not {'torch', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
