"""Programs are written against these names and signatures, so they change only by growing.

After an addition, run this file to write the list anew, and read the difference.
"""

import dataclasses
import inspect
from pathlib import Path

import marl_envs
from marl_envs import testing, transforms
from marl_envs.cli.main import _parsers
from marl_envs.env.base import Env
from marl_envs.episodes.pairings import CrossPlay
from marl_envs.episodes.results import Estimate, Evaluation, Score
from marl_envs.transforms.base import Transform

PINNED = Path(__file__).parents[1] / "data" / "public_names.txt"


def signature(function):
    own = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in own.parameters.values() if x.name != "self"]
    return str(own.replace(parameters=bare, return_annotation=own.empty))


def members(cls):
    """What our own classes add to TorchRL's and Python's."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("marl_envs")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    found = {name: getattr(cls, name, None) for name in sorted(names)}
    return {name + (signature(x) if inspect.isfunction(x) else "") for name, x in found.items()}


def surface():
    shared = members(Env)
    yield from (f"env.{member}" for member in sorted(shared))
    for module in marl_envs, transforms, testing:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value) or name.endswith(("Error", "Compose")):
                yield path
            elif isinstance(value, type):
                yield path + signature(value.__init__)
                own = sorted(members(value) - shared - members(Transform))
                yield from (f"{path}.{member}" for member in own)
            else:
                yield path + signature(value)
    for result in Evaluation, Score, Estimate, CrossPlay:
        yield from (f"{result.__name__}.{member}" for member in sorted(members(result)))
    for command, (_, options) in _parsers()[1].items():
        yield " ".join(["marl-envs", command, *options[1:]])


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
