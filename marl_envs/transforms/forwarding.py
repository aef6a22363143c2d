"""Which of TorchRL's transforms can be shown a step after its reset has happened.

Such a transform never cancels an ending, and never looks at the simulator or steps it.
"""

from __future__ import annotations

from typing import Any

from torchrl.envs import Transform, transforms

from marl_envs.core.keys import FLAGS, as_key
from marl_envs.env import internals
from marl_envs.extras import loaded_classes

_KNOWN = loaded_classes(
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


def can_forward(transform: Transform) -> bool:
    """When in doubt, False: that costs a second trip to the workers and is always right."""
    declared = getattr(transform, "forwardable", None)
    if declared is not None:
        return bool(declared)
    if transform.enable_inv_on_reset or getattr(transform, "call_before_env_reset", False):
        return False
    writes_flags = any(as_key(key)[-1] in FLAGS for key in transform.out_keys)
    if writes_flags and type(transform) not in _ONLY_ADD_ENDINGS:
        return False
    return all(_is_harmless(name, code) for name, code in internals.step_code(transform).items())


def _is_harmless(name: str, method: Any) -> bool:
    function = getattr(method, "__func__", method)
    if any(function is own for kind in _KNOWN for own in vars(kind).values()):
        return True
    # It maps one tensor to another, unless it goes looking for the env.
    names = set(getattr(getattr(method, "__code__", None), "co_names", ["parent"]))
    return name == "apply_transform" and not names & {"parent", "container"}
