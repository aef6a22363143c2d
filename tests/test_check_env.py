"""`check_env` passes sound envs, and names the fault in broken ones."""

from functools import partial

import pytest
import torch
from support import FLAGS, Walk, flag
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from marl_envs import ContractError, InputError, check_env, list_envs, make
from marl_envs.cli.main import main
from marl_envs.testing import CountingEnv


class Plain(EnvBase):
    """Four rows of two agents, in plain TorchRL. Sound, but for the `fault` given."""

    shared = torch.zeros(())

    def __init__(self, fault=None):
        super().__init__(batch_size=[4])
        self.fault, self.generator = fault, torch.Generator()
        self.lengths = torch.tensor([[3], [4], [5], [7]])
        self.count, self.start, self.hidden, self.pending = torch.zeros(4, 4, 1)
        self.buffer = torch.zeros(4, 2, 2)

        def agents(**specs):
            return Composite(agents=Composite(specs, shape=(4, 2)), shape=(4,))

        self.observation_spec = agents(observation=Unbounded((4, 2, 2)), alive=flag(4, 2))
        self.action_spec = agents(action=Categorical(3, (4, 2)))
        self.reward_spec = agents(reward=Unbounded((4, 2, 1)))
        self.done_spec = agents(**{x: flag(4, 2) for x in FLAGS}).update(
            {x: flag(4) for x in FLAGS}
        )

    def _set_seed(self, seed):
        self.seed = seed
        self.generator.manual_seed(seed)
        if self.fault == "uses the global generator":
            torch.manual_seed(seed)

    def _reset(self, tensordict, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        partial_reset, fault = mask is not None, self.fault
        mask = mask if partial_reset else torch.ones(4, 1, dtype=torch.bool)
        if partial_reset:
            mask = {
                "never resets": mask & False,
                "resets every row": mask | True,
                "resets the wrong rows": mask.flip(0),
                "resets a neighbour too": mask | mask.roll(1),
                "resets within the step": mask & False,
            }.get(fault, mask)
        if fault == "replays one start":
            self.generator.manual_seed(self.seed)
        generator = {"ignores the seed": torch.Generator(), "uses the global generator": None}
        if fault == "ignores the seed":
            generator[fault].seed()
        drawn = torch.rand(4, 1, generator=generator.get(fault, self.generator))
        self.start = torch.where(mask, drawn, self.start)
        self.count = torch.where(mask, 0, self.count)
        if fault != "leaks" and not (fault == "leaks in masked resets" and partial_reset):
            self.hidden = torch.where(mask, 0, self.hidden)
        self.pending = mask & partial_reset & (fault == "takes a filler step")
        if fault == "shares state between instances":
            Plain.shared = self.start.sum()
        return self._data()

    def _step(self, tensordict):
        moving = ~self.pending if self.fault == "takes a filler step" else torch.ones(4, 1).bool()
        alive, self.pending = self._data()["agents", "alive"], moving & False
        self.count, self.hidden = self.count + moving, self.hidden + 1
        if self.fault == "writes to its input":
            tensordict["agents", "action"].zero_()
        data = self._data(alive)
        earned = (self.hidden * moving)[..., None] + (
            self.fault == "shares state between instances"
        ) * Plain.shared
        data["agents", "reward"] = earned * (alive | (self.fault == "pays the dead"))
        if self.fault == "gives NaN" and self.count.max() == 5:
            data["agents", "reward"][2, 1] = torch.nan
        if self.fault == "resets within the step":
            self.count = self.count * ~data["done"]
            data["agents", "observation"] = self._data()["agents", "observation"]
        return data

    def _data(self, was_alive=None):
        done, fault = self.count >= self.lengths, self.fault
        dead = torch.stack([self.count >= 2, done & False], 1)
        if fault == "forgets a death" and was_alive is not None:
            dead = dead & was_alive
        over = dead | done[:, None] & (fault != "leaves agents running")
        seen = torch.cat([self.count, self.start], -1)[:, None].expand(4, 2, 2)
        seen = self.buffer.copy_(seen) if fault == "reuses its buffer" else seen.clone()
        alive = torch.stack([self.count < 2, ~done], 1)
        agents = {"done": over, "terminated": dead.clone(), "truncated": over & ~dead}
        agents |= {
            "observation": seen.double() if fault == "has the wrong dtype" else seen,
            "alive": alive,
        }
        root = {
            "done": done,
            "terminated": done & False,
            "truncated": done & (fault != "has a bare done"),
        }
        return TensorDict({"agents": TensorDict(agents, [4, 2]), **root}, [4])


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


FAULTS = {
    "never resets": r"Rule 3 .*step 3",
    "resets the wrong rows": r"Rule 3 .*step 3",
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
        (lambda: StaleLife([9, 8], 2, lifetimes=[2, 9], respawn=True), "Rule 7 .*old life's last"),
        (lambda: SloppyMask(4), r"Rule 4 .*in row 1 at step 1"),
    ],
)
def test_other_broken_envs_fail(factory, message):
    with pytest.raises(ContractError, match=message):
        check_env(factory)


def test_a_sound_plain_env_passes_and_what_is_optional_is_reported():
    state = torch.get_rng_state()
    report = check_env(Plain)
    assert report.untested.keys() - {"snapshots"} == {"frozen rows", "new lives"}
    assert "optional" in report.untested["frozen rows"] and len(report.passed) == 9
    assert torch.equal(state, torch.get_rng_state())


def test_an_env_that_never_ends_is_not_passed_on_endings():
    report = check_env(lambda: CountingEnv(10**6), max_steps=5)
    assert {
        "complete flags",
        "last observations, no filler steps",
        "untouched rows",
    } <= report.untested.keys()
    with pytest.raises(InputError, match="takes a function"):
        check_env(CountingEnv())


@pytest.mark.parametrize("id", [id for id in list_envs() if id.startswith("vmas/")])
def test_every_vmas_scenario_passes(id):
    small = {
        "vmas/sampling": {"n_gaussians": 1},
        "vmas/pollock": {"n_agents": 2, "n_lines": 2, "n_boxes": 2},
    }
    report = check_env(lambda: make(id, 2, seed=0, max_steps=2, **small.get(id, {})), max_steps=3)
    assert {"seeds", "complete flags", "serial, parallel and transformed runs agree"} <= set(
        report.passed
    )


def test_the_command(capsys):
    assert main(["check", "vmas/simple", "--max-steps", "3"]) == 0
    assert "passed    untouched rows" in capsys.readouterr().out
    assert main(["check", "test_check_env:HiddenFromWrappers"]) == 1
    assert main(["check", "test_check_env:Plan"]) == main(["check", "nowhere:x"]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3 and "Rule 8" in lines[0] and "Did you mean 'Plain'" in lines[1]
