"""What the `internals` modules assume about private names, and that no other module uses any."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchrl.envs
from support import TwoAgentEnv
from tensordict import TensorDict
from torchrl.data import Bounded, Composite

import marl_envs
from marl_envs.core import internals
from marl_envs.env import internals as env_internals
from marl_envs.env import rollout
from marl_envs.testing import CountingEnv


def test_an_unchecked_tensordict_is_an_ordinary_one():
    source, size = {"x": torch.ones(2, 3)}, torch.Size([2])
    made = internals.unchecked_tensordict(source, size, torch.device("cpu"))
    theirs = TensorDict._new_unsafe(source, size, "cpu", nested=False)
    assert all(getattr(theirs, name) == value for name, value in vars(made).items())
    assert vars(theirs).keys() - vars(made).keys() <= {"_has_mps_val"}  # a cache, in 0.11
    assert vars(made).keys() <= vars(TensorDict(source, size, device="cpu")).keys()
    assert dict(internals.entries(made)) == source and made[1]["x"].shape == (3,)


def test_set_unchecked_keeps_dimension_names():
    data = TensorDict(batch_size=[2], names=["row"])
    internals.set_unchecked(data, "next", TensorDict(x=torch.ones(2), batch_size=[2]))
    assert data["next"].names == ["row"]


def test_the_hooks_that_we_override_or_call_exist():
    ours = inspect.signature(rollout.rollout).parameters
    _, *others = inspect.signature(torchrl.envs.EnvBase.rollout).parameters.values()
    for theirs in others:
        default = False if theirs.name == "set_state" else theirs.default  # None in 0.13 and 0.14
        assert (ours[theirs.name].kind, ours[theirs.name].default) == (theirs.kind, default)
    assert env_internals.step_code(torchrl.envs.StepCounter()).keys() == {"step"}
    assert not env_internals.resets_by_itself(TwoAgentEnv())


@pytest.mark.parametrize("break_when_any_done", [True, False])
def test_torchrls_wrappers_tell_our_env_of_each_step_in_their_loops(break_when_any_done):
    seen = []

    class Told(CountingEnv):
        def _after_outer_step(self, transition, next_input):
            seen.append(next_input["step_count"].item())
            return transition, next_input

    inner = torchrl.envs.TransformedEnv(Told(9), torchrl.envs.StepCounter())
    env = torchrl.envs.TransformedEnv(inner, auto_unwrap=False)
    env.step_mdp(env.rollout(4, break_when_any_done=break_when_any_done)[0])
    assert seen[:3] == [1, 2, 3] and seen[3:] in ([], [4])


def test_private_names_of_other_packages_stay_in_one_module():
    sources = {
        path: ast.parse(path.read_text()) for path in Path(marl_envs.__file__).parent.rglob("*.py")
    }
    nodes = [(path, node) for path, tree in sources.items() for node in ast.walk(tree)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {
        x.attr for _, x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)
    }
    ours |= {x.id for _, x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    theirs = {
        name
        for owner in (
            torch,
            torch.Tensor,
            TensorDict,
            torchrl.envs.TransformedEnv,
            torchrl.envs.Transform,
        )
        for name in dir(owner)
        if name.startswith("_") and not name.startswith("__")
    }
    uses = [
        (path.name, node.attr)
        for path, node in nodes
        if isinstance(node, ast.Attribute) and node.attr in theirs - ours
    ]
    # EnvPool's pools and Numba's results have methods of the same names as TensorDict's.
    namesakes = ("pool.py", "_send"), ("pool.py", "_recv"), ("cpu_loop.py", "_reduce")
    uses = [use for use in uses if use not in namesakes]
    assert {name for name, _ in uses} == {"internals.py"}, uses


THREADS_AFTER_A_FORK = """
import os, sys, threading, torch, torchrl.collectors, marl_envs
from concurrent.futures import ThreadPoolExecutor

def start(_):
    together.wait()
    return mask.nonzero().item()

torch.set_num_threads(2)
torch.set_num_threads(1)
together, mask = threading.Barrier(8), torch.tensor([False, True])
if sys.argv[1] == "before":
    marl_envs.Env
for _ in range(30):
    if not (child := os.fork()):
        marl_envs.Env
        os._exit(list(ThreadPoolExecutor(8).map(start, range(8))) != [1] * 8)
    assert not os.waitpid(child, 0)[1]
"""


@pytest.mark.parametrize("loaded", ["before", "after"])
def test_threads_can_start_on_torch_together_in_a_forked_process(loaded):
    command = [sys.executable, "-c", THREADS_AFTER_A_FORK, loaded]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("size", [(), (3,), (3, 2)], ids=str)
@pytest.mark.parametrize("differs", [False, True])
def test_bounds_are_set_as_torchrl_sets_them(size, differs):
    high = torch.tensor([5, 9], dtype=torch.uint8).expand(*size, 2).clone()
    if differs:
        high.view(-1)[-1] = 7
    spec = Bounded(0, high, dtype=torch.uint8)
    ours = Composite({"x": None}, shape=size)
    internals.set_bounded(ours, "x", spec.clone())
    assert torch.equal(ours["x"].high, high) and torch.equal(ours["x"].low, 0 * high)
    theirs = Composite(x=spec.clone(), shape=size)
    assert ours == theirs == ours.clone()
    assert ours["x"].space._high.shape == theirs["x"].space._high.shape


def test_exactly_like_passes_only_plain_memory_of_that_form():
    like = torch.zeros(2, 3)
    fits = internals.exactly_like([like])
    assert fits(torch.ones(2, 3)) and fits(torch.ones(4, 3)[1:3])
    others = [torch.ones(3, 2), torch.ones(3, 2).T, torch.ones(3).expand(2, 3), like.int(), None]
    others += [like.to("meta"), like.to_sparse(), like._neg_view(), like.clone().requires_grad_()]
    others += [torch.nn.Parameter(like, requires_grad=False), torch.ones(2, 3, 1)]
    assert not any(map(fits, others))
