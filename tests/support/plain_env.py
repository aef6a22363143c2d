"""A plain TorchRL env."""

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from support import FLAGS, flag


class Plain(EnvBase):
    """Four rows of two agents, in plain TorchRL. Sound, but for the `fault` given."""

    shared = torch.zeros(())

    def __init__(self, fault=None, lengths=(3, 4, 5, 7)):
        super().__init__(batch_size=[4])
        self.fault, self.generator = fault, torch.Generator()
        self.lengths = torch.tensor(lengths)[:, None]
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
        alive = torch.stack([(self.count < 2) & ~done, ~done], 1)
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
