"""`check_env` passes sound envs, and names the fault in broken ones."""

import re
from functools import partial

import pytest
import torch
import torchrl.envs
from support import Walk
from support.lives_env import Lives
from support.marks import slow_except
from support.plain_env import Plain
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded

from marl_envs import (
    AgentsAsBatch,
    ContractError,
    Group,
    InputError,
    MultiAgentEnv,
    TransformedEnv,
    check_env,
    list_envs,
    make,
)
from marl_envs.cli.main import main
from marl_envs.testing import CountingEnv
from marl_envs.testing.driver import Driver
from marl_envs.testing.remarks import deserted


class HiddenFromWrappers(Plain):
    def maybe_reset(self, tensordict):
        following = super().maybe_reset(tensordict)
        return following.set(("agents", "observation"), following["agents", "observation"] * 2)


class StaleLife(CountingEnv):
    def on_spawn(self, group, mask):
        pass


class SloppyMask(Walk):
    def on_reset(self, mask):
        super().on_reset(torch.ones_like(mask))


class ListState(CountingEnv):
    def __init__(self, lengths=(5, 6, 7)):
        super().__init__(lengths)
        self.ticks = [0] * 3

    def on_reset(self, mask):
        super().on_reset(mask)
        self.ticks = [0 if new else old for new, old in zip(mask, self.ticks, strict=True)]

    def on_step(self, actions):
        self.ticks = [count + 1 for count in self.ticks]
        return super().on_step(actions)

    def observe(self):
        return {"agents": torch.tensor(self.ticks)[:, None]}


FAULTS = {
    "never resets": r"Rule 3 .*step 3",
    "resets the wrong rows": r"Rule [34] .*step 3",
    "resets every row": r"Rule [345] ",
    "resets a neighbour too": r"Rule [34567] ",
    "resets within the step": r"Rule 5 .*'observation'\) in row 0 at step 3 is the same",
    "takes a filler step": r"Rule 5 .*row 0 at step 4 .*filler",
    "leaks": r"Rule 3 .*\('agents', 'reward'\) in row 0 at step 1 .*full reset.*leaks",
    "leaks in masked resets": r"Rule 3 .*\('agents', 'reward'\) in row 0 .*masked reset",
    "has a bare done": r"Rule 6 .*'done' in row 0 at step 3 is not terminated \| truncated",
    "leaves agents running": r"Rule 6 .*\('agents', 'done'\) in row 0 at step 3 is false",
    "pays the dead": r"Rule 7 .*\('agents', 'reward'\) in row 0 at step 3 is not 0",
    "forgets a death": r"Rule [67] .*\('agents', 'done'\) in row . at step 3",
    "reuses its buffer": r"Rule 10 .*\('agents', 'observation'\) .*overwritten",
    "writes to its input": r"Rule 10 .*\('agents', 'action'\)",
    "ignores the seed": r"Rule 11 .*same seed",
    "uses the global generator": r"Rule 11 .*global generators",
    "shares state between instances": r"Rule 11 .*another instance",
    "replays one start": r"Rule 11 .*repeats the first episode's",
    "gives NaN": r"Specs: \('agents', 'reward'\) in row 2 at step 5 is NaN",
    "has the wrong dtype": r"Specs: .*torch.float64",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_plain_env_fails(fault):
    with pytest.raises(ContractError, match=FAULTS[fault]):
        check_env(partial(Plain, fault))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (HiddenFromWrappers, "Rule 8 .*as without TransformedEnv"),
        (ListState, "Rule 9 .*in row 0 at step 1 is 2, not 1"),
        (lambda: SloppyMask(4), r"Rule 4 .*in row 1 at step 2"),
    ],
)
def test_other_broken_envs_fail(factory, message):
    with pytest.raises(ContractError, match=message):
        check_env(factory)


def test_a_new_life_that_looks_like_the_old_is_remarked_on_and_breaks_no_rule():
    with pytest.warns(UserWarning, match="'observation'.* is the old life's last"):
        report = check_env(lambda: StaleLife([9, 8], 2, lifetimes=[2, 9], respawn=True))
    assert len(report.warnings) == 1 and "snapshots" in report.passed


# Short episodes beside long ones; a longest first row; and rows that all end together.
LENGTHS = [(1, 4, 6, 5), (6, 2, 5, 1), (5, 5, 5, 5)]


@pytest.mark.parametrize("lengths", slow_except(LENGTHS, LENGTHS[0]), ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_it_fails_whatever_its_lengths(fault, lengths):
    rule = re.match(r"Specs|Rule \S+", FAULTS[fault])[0]
    with pytest.raises(ContractError, match=f"^{rule}"):
        check_env(partial(Plain, fault, lengths))


class IgnoresMask(torchrl.envs.EnvBase):
    """It resets every row when one ends. If it is `blind`, only its endings show that."""

    def __init__(self, lengths, blind):
        super().__init__(batch_size=[3])
        self.observation_spec = Composite(observation=Unbounded((3, 1)), shape=(3,))
        self.action_spec, self.reward_spec = Categorical(2, (3,)), Unbounded((3, 1))
        self.lengths, self.scale = torch.tensor(lengths)[:, None], float(not blind)

    def _reset(self, data=None):
        self.count = torch.zeros(3, 1)
        return TensorDict(observation=self.count.clone(), batch_size=[3])

    def _step(self, data):
        self.count = self.count + 1
        values = {"observation": self.count * self.scale, "reward": torch.ones(3, 1)}
        return TensorDict({**values, "done": self.count >= self.lengths}, [3])

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.parametrize(
    "lengths", [(1, 4, 9), (2, 3, 5), (9, 9, 1), (1, 1, 2), (2, 2, 2)], ids=str
)
def test_an_env_that_resets_every_row_fails(lengths, blind):
    with pytest.raises(ContractError, match=r"^Rule 4"):
        check_env(partial(IgnoresMask, lengths, blind), max_steps=12)


@pytest.mark.parametrize("lengths", [(1, 1, 4), (2, 2, 2), (4, 1, 2)], ids=str)
def test_our_own_broken_envs_fail_whatever_their_lengths(lengths):
    class ResetsAll(CountingEnv):
        def on_reset(self, mask):
            super().on_reset(torch.ones_like(mask))

    factories = {
        "Rule 4": partial(ResetsAll, lengths),
        "Rule 9": partial(ListState, lengths),
        "Rule 8": partial(HiddenFromWrappers, None, (*lengths, 3)),
    }
    for rule, factory in factories.items():
        with pytest.raises(ContractError, match=f"^{rule}"):
            check_env(factory, max_steps=24)
    stale = partial(StaleLife, [2 * x for x in lengths], 2, lifetimes=[1, 9], respawn=True)
    with pytest.warns(UserWarning, match="is the old life's last in every new life"):
        check_env(stale, max_steps=24)


@pytest.mark.parametrize("lengths", [*LENGTHS[1:], (1, 1, 1, 1)], ids=str)
def test_sound_envs_pass_whatever_their_lengths(lengths):
    ours = partial(CountingEnv, lengths, 2, lifetimes=[2, 9], respawn=True)
    assert {"untouched rows", "frozen rows"} <= set(check_env(ours).passed)
    report = check_env(partial(Plain, None, lengths))
    assert "untouched rows" in report.passed and not report.never_ended + report.warnings


def test_rows_that_never_ended_are_reported():
    report = check_env(lambda: CountingEnv([2, 99, 3, 99]), max_steps=6)
    assert report.never_ended == [1, 3]
    assert "untested  the endings of rows 1, 3: they never ended in 6 steps" in str(report)


def test_rows_that_play_on_with_nobody_are_warned_of():
    with pytest.warns(UserWarning, match=r"Nobody is alive.* 2 steps of row 1, from step 4 on"):
        report = check_env(lambda: CountingEnv([3, 5], 2, lifetimes=[1, 3]), max_steps=5)
    assert "warning   Nobody is alive" in str(report)


class Borrower(CountingEnv):
    """Keeps its caller's `lengths`, and from each reset on, a view of `start`."""

    def __init__(self, lengths, start, keep):
        super().__init__(lengths)
        self.lengths, self.start = keep(lengths).unsqueeze(-1), start
        self.keep = keep
        self.declare_state(settings=["start"])

    def on_reset(self, mask):
        super().on_reset(mask)
        self.goals = {"first": self.keep(self.start)[:, 0]}


def test_state_that_envs_of_one_factory_share_is_warned_of():
    borrower = partial(Borrower, torch.tensor([2, 3, 4]), torch.ones(3, 2))
    with pytest.warns(UserWarning, match=r"share the memory of goals.first, lengths, so"):
        check_env(lambda: TransformedEnv(borrower(torch.detach)))
    assert not check_env(partial(borrower, torch.clone)).warnings


def test_an_empty_row_is_no_warning_while_somebody_may_come():
    class Late(Lives):
        def on_reset(self, mask):
            return {"a": {"alive": ~super().on_reset(mask)["a"]["alive"]}}

    for env, count in (Lives({("a",): (1, "told")}, 1), 16), (Late({("a",): (1, "late")}, 1), 3):
        run = Driver(env, 0)
        run.reset()
        steps = run.play(count)
        assert any(not x.before["a", "alive"].any() for x in steps)
        assert deserted(run, steps) is None


def test_a_sound_plain_env_passes_and_what_is_optional_is_reported():
    state = torch.get_rng_state()
    report = check_env(Plain)
    assert report.untested.keys() == {"frozen rows", "new lives"}
    assert "optional" in report.untested["frozen rows"] and len(report.passed) == 10
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "factory",
    [
        lambda: AgentsAsBatch(CountingEnv([3, 5], 2, lifetimes=[2, 9])),
        lambda: torchrl.envs.TransformedEnv(
            torchrl.envs.PendulumEnv(), torchrl.envs.StepCounter(5)
        ),
    ],
)
def test_no_false_alarm(factory):
    assert {"seeds", "last observations, no filler steps"} <= set(check_env(factory).passed)


class FromRest(MultiAgentEnv):
    """Explicit Euler, so the first step of an episode moves nothing. It observes `show`."""

    def __init__(self, show):
        super().__init__({"a": Group(1, Unbounded(1), Categorical(2))}, 3, max_steps=9)
        self.show, self.place, self.speed = show, torch.zeros(3, 1, 1), torch.zeros(3, 1, 1)

    def on_reset(self, mask):
        self.place[mask], self.speed[mask] = 0, 0

    def on_step(self, actions):
        self.place, self.speed = self.place + self.speed, self.speed + 1
        return {"a": {"reward": 0}}

    def observe(self):
        return {"a": self.show(self.place, self.speed)}


def test_a_slow_start_is_no_filler_step_and_a_nan_at_the_start_is_found():
    with pytest.warns(UserWarning, match="Unless the world starts at rest"):
        report = check_env(partial(FromRest, lambda place, speed: place))
    assert "last observations, no filler steps" in report.passed
    with pytest.raises(ContractError, match="is NaN"):
        check_env(partial(FromRest, lambda place, speed: place / speed))


def test_an_env_that_ends_where_it_starts_passes_once_some_episodes_are_cut_short():
    class Round(FromRest):
        def __init__(self, max_steps):
            groups = {"a": Group(1, Unbounded(1), Categorical(2))}
            MultiAgentEnv.__init__(self, groups, 3, max_steps=max_steps)
            self.show, self.place, self.speed = (
                torch.add,
                torch.zeros(3, 1, 1),
                torch.zeros(3, 1, 1),
            )

        def on_step(self, actions):
            self.place = (self.place + 2 * actions["a"][..., None] - 1) % 5
            return {"a": {"reward": 1}, "terminated": self.place.flatten() == 0}

    with pytest.raises(ContractError, match="time limit that cuts"):
        check_env(partial(Round, None))
    assert "last observations, no filler steps" in check_env(partial(Round, 3)).passed


def test_an_env_that_never_ends_is_not_passed_on_endings():
    report = check_env(lambda: CountingEnv(10**6), max_steps=5)
    assert {
        "complete flags",
        "last observations, no filler steps",
        "untouched rows",
    } <= report.untested.keys()
    with pytest.raises(InputError, match="takes a function"):
        check_env(CountingEnv())


VMAS = [id for id in list_envs() if id.startswith("vmas/")]


@pytest.mark.parametrize("id", slow_except(VMAS, "vmas/balance", "vmas/navigation", "vmas/simple"))
def test_every_vmas_scenario_passes(id):
    small = {
        "vmas/sampling": {"n_gaussians": 1},
        "vmas/pollock": {"n_agents": 2, "n_lines": 2, "n_boxes": 2},
    }
    report = check_env(lambda: make(id, 2, seed=0, max_steps=2, **small.get(id, {})), max_steps=3)
    assert {
        "seeds",
        "snapshots",
        "complete flags",
        "serial, parallel and transformed runs agree",
    } <= set(report.passed)


def test_the_command(capsys):
    assert main(["check", "vmas/simple", "--max-steps", "3"]) == 0
    assert "passed    untouched rows" in capsys.readouterr().out
    assert main(["check", "test_check_env:HiddenFromWrappers"]) == 1
    assert main(["check", "test_check_env:Plan"]) == main(["check", "nowhere:x"]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3 and "Rule 8" in lines[0] and "Did you mean 'Plain'" in lines[1]
