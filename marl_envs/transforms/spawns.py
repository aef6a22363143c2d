"""Which of the root's entries show a new life, once TorchRL's transforms have had their turn.

A spawn changes what belongs to the whole row, such as "state", and so all that is made from it. But
the root is not reset, so what a transform remembers for the episode has to stay.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torchrl.data import Composite
from torchrl.envs import RewardSum, StepCounter, Transform, transforms

from marl_envs.core.keys import ROOT, Key, as_key, is_under
from marl_envs.core.layout import Layout
from marl_envs.env import internals
from marl_envs.extras import loaded_classes
from marl_envs.transforms.forwarding import KNOWN

_REMEMBERING = loaded_classes(
    transforms.__name__,
    *"""
    CatFrames InitTracker LastAction PolicyVersion RandomTruncationTransform RewardSum StepCounter
    TargetReturn TensorDictPrimer TerminateTransform TimeMaxPool TrajCounter
    """.split(),  # noqa: SIM905
)
_FAITHFUL = RewardSum, StepCounter  # Their resets give the right values outside the mask too.


class Memories:
    """Follows the entries that a spawn must leave alone, through each transform's specs."""

    def __init__(self, layout: Layout) -> None:
        self._shapes = {key: spec.shape for key, spec in layout.observations.items()}
        # Where rows are agents, most entries are an agent's own.
        self._kept = set(
            self._shapes.keys() - layout.shared_by_rows if layout.agents_as_rows else ()
        )
        self._unsound: set[Key] = set()  # those that hold nonsense outside a reset's mask

    def note(self, transform: Transform, observations: Composite) -> None:
        shapes: dict[Key, torch.Size] = {
            as_key(key): spec.shape for key, spec in observations.items(True, True)
        }
        before, self._shapes = self._shapes, shapes
        ins, outs = ([*map(as_key, x or ())] for x in (transform.in_keys, transform.out_keys))
        remembers = isinstance(transform, _REMEMBERING)
        if remembers or not _maps_its_inputs(transform):
            own = {key for key, shape in shapes.items() if before.get(key) != shape}
            own.update(outs if remembers else ())
            self._kept |= own
            self._unsound.update(() if isinstance(transform, _FAITHFUL) else own)
            return
        kept, unsound = self._kept.copy(), self._unsound.copy()
        for at, out in enumerate(outs):
            sources = _under(before, [ins[at]] if len(ins) == len(outs) else ins)
            results = _under(shapes, [out])
            if sources & unsound:
                self._unsound |= results
            if sources & unsound or (sources and sources <= kept):
                self._kept |= results
            else:
                self._kept -= results

    def renewed_by_spawns(self, layout: Layout) -> frozenset[Key]:
        root = layout.tree.levels.get(ROOT)
        own = (key for key in layout.observations if root and layout.tree.owner(key) is root)
        return frozenset(own) - self._kept - layout.states.keys() - layout.signals


def _under(keys: Iterable[Key], paths: list[Key]) -> set[Key]:
    return {key for key in keys if any(is_under(key, path) for path in paths)}


def _maps_its_inputs(transform: Transform) -> bool:
    only_tensors = internals.step_code(transform).keys() == {"apply_transform"}
    return only_tensors or isinstance(transform, KNOWN)
