"""What each release stored opens, and goes on as it did."""

import pytest
import torch
from stored import snapshots
from stored.snapshots import ARCHIVE, CASES, TOLERANCE
from stored.tape import Player, read
from support.marks import slow_among
from tensordict import TensorDict

import marl_envs
from marl_envs.transforms import InitTracker, RewardSum, StepCounter

LONGEST = "vmas, joint_passage", "vmas, sampling"


def load_and_replay(name, env, tmp_path, archive=ARCHIVE):
    path = tmp_path / "snapshot.pt"
    path.write_bytes(read(archive, f"{name}/snapshot.pt"))
    env.load_snapshot(path)
    tape = Player(read(archive, f"{name}/tape.pt"), TOLERANCE)
    snapshots.go_on(CASES[name], env, tape)
    tape.require_finished()


@pytest.mark.parametrize("name", slow_among(list(CASES), *LONGEST))
def test_a_snapshot_goes_on_as_it_did(name, closing, tmp_path):
    env = closing(CASES[name].build(seed=4))
    if CASES[name].frozen:
        snapshots.freeze(env)
    load_and_replay(name, env, tmp_path)
    # Once more, now into an env that has state of its own.
    load_and_replay(name, env, tmp_path)


@pytest.mark.parametrize(
    ("name", "other"), [(name, at) for name in CASES for at in range(len(CASES[name].others))]
)
def test_on_another_number_of_workers(name, other, closing, tmp_path):
    load_and_replay(name, closing(CASES[name].others[other](seed=4)), tmp_path)


@pytest.mark.parametrize("name", slow_among(snapshots.IN_FORMAT_2, *LONGEST))
def test_a_snapshot_in_format_2_goes_on_as_it_did(name, closing, tmp_path):
    env = closing(CASES[name].build(seed=4))
    if CASES[name].frozen:
        snapshots.freeze(env)
    load_and_replay(name, env, tmp_path, snapshots.ARCHIVE_2)


def test_saved_episodes_open_and_can_be_played_again():
    episodes = TensorDict.load_memmap(snapshots.EPISODES)
    lives = marl_envs.split_lives(episodes.refine_names(None, "time"), "player")
    assert len(episodes) == 5 and len(lives) == 10
    assert lives["mask"].sum() == episodes["mask"].sum()
    counters = [InitTracker(), StepCounter(), RewardSum(per="episode")]
    env = marl_envs.TransformedEnv(marl_envs.make("games/connect_four", 1), counters)
    for episode in episodes:
        data = env.reset()
        for stored in episode[episode["mask"]].split(1):
            action = stored["player", "action"].clone()
            transition, data = env.step_and_maybe_reset(data.set(("player", "action"), action))
            torch.testing.assert_close(transition["next"].to_dict(), stored["next"].to_dict())
        assert transition["next", "done"].all()
