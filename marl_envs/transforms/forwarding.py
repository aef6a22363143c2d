"""Which of TorchRL's transforms can be shown a step late, or only part of it.

One that is shown a step after its reset never cancels an ending, and never looks at the simulator
or steps it.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from torchrl.envs import Transform, transforms

from marl_envs.core.engine import NO_KEYS, all_but_flags
from marl_envs.core.keys import FLAGS, OBSERVATION, STATE, Key, as_key, is_under
from marl_envs.core.layout import Layout
from marl_envs.env import internals
from marl_envs.extras import loaded_classes

KNOWN = loaded_classes(
    transforms.__name__,
    *"""
    ActionDiscretizer ActionMask ActionScaling BinarizeReward CatFrames CatTensors CenterCrop
    ClipTransform Crop DTypeCastTransform DeviceCastTransform DiscreteActionProjection
    DoubleToFloat ExcludeTransform FiniteTensorDictCheck FlattenAction FlattenObservation GrayScale
    InitTracker LastAction LineariseRewards ObservationNorm PermuteTransform PolicyVersion
    RandomTruncationTransform RemoveEmptySpecs RenameTransform Resize RewardClipping RewardScaling
    RewardSum SelectTransform SignTransform SqueezeTransform Stack StepCounter TargetReturn
    TensorDictPrimer TerminateTransform TimeMaxPool ToTensorImage TrajCounter UnaryTransform
    UnsqueezeTransform VecNorm VecNormV2
    """.split(),  # noqa: SIM905
)
_ONLY_ADD_ENDINGS = loaded_classes(
    transforms.__name__, "RandomTruncationTransform", "StepCounter", "TerminateTransform"
)
# These read no observation unless it is among their keys.
_COUNTING = loaded_classes(
    transforms.__name__,
    *"""
    BinarizeReward InitTracker RewardClipping RewardScaling RewardSum StepCounter TensorDictPrimer
    TrajCounter
    """.split(),  # noqa: SIM905
)


class Safety(Enum):
    KNOWN = auto()
    # It only maps tensors, or it changes a safe class. But it might look at the simulator, so
    # only `send` shows it a step late, and then refuses such a look.
    LIKELY = auto()
    UNKNOWN = auto()


def safety_of(transform: Transform) -> Safety:
    """Any but `KNOWN` costs a second trip to the workers, which is always right."""
    declared = getattr(transform, "forwardable", None)
    if declared is not None:
        if not declared:
            return Safety.UNKNOWN
        return Safety.LIKELY if _changed_since_declared(transform) else Safety.KNOWN
    if transform.enable_inv_on_reset or getattr(transform, "call_before_env_reset", False):
        return Safety.UNKNOWN
    writes_flags = any(as_key(key)[-1] in FLAGS for key in transform.out_keys)
    if writes_flags and type(transform) not in _ONLY_ADD_ENDINGS:
        return Safety.UNKNOWN
    code = internals.step_code(transform)
    unknown = {name for name, method in code.items() if not _is_known(method)}
    if not code or (not unknown and type(transform) in KNOWN):
        return Safety.KNOWN
    return Safety.LIKELY if unknown <= {"apply_transform"} else Safety.UNKNOWN


def unseen_by(run: Sequence[Transform], inner: Layout, outer: Layout) -> frozenset[Key]:
    """The observations that a run of transforms shows just as the env inside does."""
    if inner.foreign or inner.agent_dims or inner.classes:
        return NO_KEYS
    if inner.overridden or not inner.can_freeze:  # Rows may change that the wrapper holds still.
        return NO_KEYS
    if not all(type(x) in _COUNTING and safety_of(x) is Safety.KNOWN for x in run):
        return NO_KEYS
    named = [as_key(key) for x in run for keys in (x.in_keys, x.out_keys) for key in keys or ()]
    return frozenset(
        key
        for key in all_but_flags(inner) & all_but_flags(outer) - outer.states.keys()
        if (level := inner.tree.owner(key)) and key[len(level.path)] in (OBSERVATION, STATE)
        if not any(is_under(key, name) for name in named)
    )


def _changed_since_declared(transform: Transform) -> bool:
    if "forwardable" in vars(transform):
        return False
    owner = next(kind for kind in type(transform).__mro__ if "forwardable" in vars(kind))
    return internals.overrides(transform, owner, *internals.STEP_METHODS)


def _is_known(method: Any) -> bool:
    function = getattr(method, "__func__", method)
    return any(function is own for kind in KNOWN for own in vars(kind).values())
