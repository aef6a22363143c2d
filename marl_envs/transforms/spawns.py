"""Which of the root's entries show a new life, once TorchRL's transforms have had their turn.

A spawn changes what belongs to the whole row, such as "state", and so all that is made from it. But
the root is not reset, so what a transform remembers for the episode has to stay.
"""

from __future__ import annotations

import torch
from torchrl.data import Composite
from torchrl.envs import RewardSum, StepCounter, Transform, transforms

from marl_envs.core.keys import ALIVE, DEAD, ROOT, Key, as_key, is_under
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
    """Follows the entries that transforms remember, from the specs that each leaves behind."""

    def __init__(self, layout: Layout) -> None:
        self._shapes = {key: spec.shape for key, spec in layout.observations.items()}
        self._kept: set[Key] = set()
        self._unsound: set[Key] = set()  # those that hold nonsense outside a reset's mask

    def note(self, transform: Transform, observations: Composite) -> None:
        shapes: dict[Key, torch.Size] = {
            as_key(key): spec.shape for key, spec in observations.items(True, True)
        }
        new = {key for key, shape in shapes.items() if self._shapes.get(key) != shape}
        self._shapes = shapes
        ins, outs = ([*map(as_key, x or ())] for x in (transform.in_keys, transform.out_keys))
        if isinstance(transform, _REMEMBERING):
            new.update(outs)
        elif _maps_its_inputs(transform):
            pairs = zip(ins, outs, strict=True) if len(ins) == len(outs) else None
            sources = pairs or [(source, key) for source in ins for key in outs]
            spoilt = [key for x, key in sources if any(is_under(k, x) for k in self._unsound)]
            new = {key for key in shapes if any(is_under(key, other) for other in spoilt)}
        self._kept |= new
        self._unsound.update(() if isinstance(transform, _FAITHFUL) else new)

    def renewed_by_spawns(self, layout: Layout) -> frozenset[Key]:
        root = layout.tree.levels.get(ROOT)
        own = (key for key in layout.observations if root and layout.tree.owner(key) is root)
        with_flags = {(ALIVE,), (DEAD,), *layout.signals}
        return frozenset(own) - self._kept - layout.states.keys() - with_flags


def _maps_its_inputs(transform: Transform) -> bool:
    only_tensors = internals.step_code(transform).keys() == {"apply_transform"}
    return only_tensors or isinstance(transform, KNOWN)
