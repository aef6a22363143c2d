"""Every transform that TorchRL exports gives the same data in our wrapper as in TorchRL's."""

import importlib
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torchrl.envs
import torchrl.envs.transforms
import torchrl.record
from support.scene_env import Scene
from tensordict import NonTensorStack, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import Compose, StepCounter, Transform

import marl_envs

EXPORTED = {
    name: kind
    for module in (torchrl.envs, torchrl.envs.transforms, torchrl.record)
    for name in dir(module)
    if isinstance(kind := getattr(module, name), type) and issubclass(kind, Transform)
}
SEEN = ["observation"]
STEPS = 9


@dataclass
class Case:
    make: object  # from the class, or from a subclass of it
    action: str = "box"
    single_only: bool = False  # TorchRL itself fails on a batch
    refused: bool = False  # It is for replay buffers, and TorchRL raises if it is put on an env.
    policy: object = None
    differs: tuple = ()  # keys whose values are not compared
    lengths: tuple = (3, 4, 5)
    needs: str = "torch"


def case(*args, **kwargs):
    return Case(lambda kind: kind(*args, **kwargs))


def chunks(env, data):
    return data.set("action", torch.rand(*env.batch_size, 2, 2))


def beliefs(env, data):
    return data.set(("action", "mean"), torch.rand(*env.batch_size, 2))


def module(function, in_key, out_key):
    return TensorDictModule(function, [in_key], [out_key])


class Frames:
    """A logger."""

    def log_video(self, *args, **kwargs):
        pass


class Digits:
    """A tokenizer."""

    vocab_size = 10

    def encode(self, text, **options):
        return self(text)["input_ids"]

    def __call__(self, text, **options):
        ids = torch.tensor([len(x) % 10 for x in ([text] if isinstance(text, str) else text)])
        return {"input_ids": ids[:, None], "attention_mask": torch.ones_like(ids[:, None])}


CASES = {
    "ActionChunkTransform": case(2),
    "ActionDiscretizer": case(5),
    "ActionMask": Case(lambda kind: kind(mask_key="legal"), "choice"),
    "ActionScaling": case(),
    "ActionTokenizerTransform": Case(
        lambda kind: kind(torchrl.data.vla.UniformActionTokenizer(8, low=-2.0, high=2.0))
    ),
    # TorchRL's fails at a reset of some rows.
    "BatchSizeTransform": Case(
        lambda kind: kind(reshape_fn=lambda x: x.reshape(1, x.shape.numel())), lengths=(STEPS,) * 3
    ),
    "BinarizeReward": case(),
    "BurnInTransform": Case(lambda kind: kind([module(abs, "other", "a")], 1), refused=True),
    "CatFrames": case(3, dim=-1, in_keys=SEEN),
    "CatTensors": case(["observation", "other"], "vector"),
    "CenterCrop": Case(lambda kind: kind(2, in_keys=["image"]), needs="torchvision"),
    "ClipTransform": case(SEEN, low=1, high=6),
    "ClosedLoopMultiAction": Case(
        lambda kind: kind(
            module(lambda seen: seen[..., :2].sin(), "observation", "action"),
            steps=2,
            decision_spec=Composite(goal=Bounded(-1, 1, (1,))),
        ),
        lengths=(3, 3, 3),
        single_only=True,
    ),
    "Compose": Case(lambda kind: kind(StepCounter(3), kind(torchrl.envs.RewardSum()))),
    "ConditionalPolicySwitch": Case(
        lambda kind: kind(
            lambda data: data.set("action", torch.ones(2)), lambda data: data["success"]
        ),
        single_only=True,
    ),
    "ConditionalSkip": case(lambda data: data["action"][..., 0] < -0.5),
    "Crop": Case(lambda kind: kind(2, in_keys=["image"]), needs="torchvision"),
    "DTypeCastTransform": case(torch.float32, torch.float64, SEEN),
    "DeviceCastTransform": case("cpu", "cpu"),
    "DiscreteActionProjection": Case(lambda kind: kind(4, 6), "one-hot"),
    "DoneTransform": case(out_keys=["over", "ended"], reward_key="observation"),
    "DoubleToFloat": case(),
    "EndOfLifeTransform": case(eol_attribute="lives"),
    "ExcludeTransform": case("pixels", "other"),
    "ExpandAs": case("done", "observation", "wide"),
    "FiniteTensorDictCheck": case(),
    "FlattenAction": Case(lambda kind: kind(), "grid"),
    "FlattenObservation": case(-3, -1, in_keys=["image"]),
    # In TorchRL it plays past an ending, so episodes here end on its last repeat.
    "FrameSkipTransform": Case(lambda kind: kind(2), lengths=(4, 6, 2)),
    "GrayScale": case(in_keys=["image"]),
    "Hash": Case(
        lambda kind: kind(SEEN, ["hash"], hash_fn=lambda x: x.sum(-1, keepdim=True).long())
    ),
    "InitTracker": case(),
    "LastAction": case(),
    "LineariseRewards": case(["reward"], weights=[2.0]),
    "MacroPrimitiveTransform": case(macro_steps=2, execute=True),
    "MeanActionSelector": Case(lambda kind: kind(), policy=beliefs),
    "ModuleTransform": Case(lambda kind: kind(module=module(torch.sin, "other", "other"))),
    "MultiAction": Case(lambda kind: kind(), policy=chunks, lengths=(4, 6, 2)),
    "MultiStepTransform": Case(lambda kind: kind(2, 0.9), refused=True),
    "NextObservationDelta": case(SEEN),
    "NextStateReconstructor": case(),
    "NoopResetEnv": Case(lambda kind: kind(2, random=False), single_only=True),
    "ObservationNorm": case(1.0, 2.0, in_keys=SEEN),
    "PermuteTransform": case((-1, -3, -2), in_keys=["pixels"]),
    "PixelRenderTransform": case(["picture"]),
    "PolicyAgeFilter": case(0, 1),
    "PolicyVersion": case(),
    "RNDTransform": Case(lambda kind: kind(nn.Linear(3, 2), nn.Linear(3, 2))),
    "RandomCropTensorDict": Case(lambda kind: kind(9), refused=True),
    "RandomTruncationTransform": Case(lambda kind: Compose(StepCounter(), kind(2, 4, prob=1.0))),
    "RemoveEmptySpecs": case(),
    "RenameTransform": case(SEEN, ["seen"], ["action"], ["push"]),
    "Resize": Case(lambda kind: kind(2, in_keys=["image"]), needs="torchvision"),
    "Reward2GoTransform": Case(lambda kind: kind(), refused=True),
    "RewardClipping": case(-0.5, 0.5),
    "RewardScaling": case(1, 2),
    "RewardSum": case(),
    "SelectTransform": case("observation"),
    "SignTransform": case(),
    "SqueezeTransform": case(-1, in_keys=["precise"]),
    "Stack": case(["observation", "other"], "both", dim=-2),
    "StepCounter": case(4),
    "SuccessReward": case(),
    "TargetReturn": case(5.0),
    "TensorDictPrimer": case(memory=Unbounded((2,)), default_value=1.0, expand_specs=True),
    "TensorDictRecorder": case("unwritten"),
    "TerminateTransform": case(lambda data: data["observation"][..., 2:] > 12),
    "TimeMaxPool": case(SEEN, T=2),
    "Timer": Case(lambda kind: kind(), differs=("time_step", "time_policy", "time_reset")),
    "ToTensorImage": case(in_keys=["pixels"]),
    "Tokenizer": Case(
        lambda kind: Compose(
            torchrl.envs.UnaryTransform(["precise"], ["text"], fn=lambda x: str(x.item())),
            kind(["text"], ["tokens"], tokenizer=Digits()),
        ),
        single_only=True,
    ),
    "TrajCounter": case(),
    "Transform": case(),
    "UnaryTransform": case(SEEN, ["square"], fn=torch.square),
    "UnsqueezeTransform": case(-1, in_keys=SEEN),
    "VecGymEnvTransform": Case(
        lambda kind: Compose(torchrl.envs.SelectTransform(*SEEN), kind(missing_obs_value=0.0))
    ),
    "VecNorm": case(SEEN, new_api=False),
    "VecNormV2": case(SEEN),
    "VideoRecorder": Case(lambda kind: kind(Frames(), "tag", center_crop=None, make_grid=False)),
    "gSDENoise": case(3, 2, expand_specs=True),
}
NOT_RUN = {
    "ObservationTransform": "only a base class",
    "RayTransform": "only a base class",
    "AutoResetTransform": "only TorchRL's AutoResetEnv may hold it; see test_torchrl_envs.py",
    "PinMemoryTransform": "needs a GPU",
    "DecodeVideoTransform": "needs video files and a codec",
    "SatelliteAttitudeTransform": "a MacroPrimitiveTransform for one MuJoCo env",
    "URScriptPrimitiveTransform": "a MacroPrimitiveTransform for one MuJoCo env",
    "MicroDuckTaskSampler": "for one MuJoCo env",
    "DreamerDecoder": "needs a Dreamer world model",
    **dict.fromkeys(
        ["R3MTransform", "VC1Transform", "VIPRewardTransform", "VIPTransform"], "downloads weights"
    ),
}


def test_every_transform_is_listed():
    assert EXPORTED.keys() - CASES.keys() - NOT_RUN.keys() == set()


def with_own_step(kind):
    """As a user's subclass, of which our wrapper knows nothing."""

    class Own(kind):
        def _step(self, tensordict, next_tensordict):
            return super()._step(tensordict, next_tensordict)

    return Own


def played(library, case, kind, shape):
    torch.manual_seed(0)
    base = Scene(case.lengths[1] if shape == "single" else case.lengths, case.action)
    env, seeds = library.TransformedEnv(base, case.make(kind)), iter(range(STEPS))

    def policy(td):
        torch.manual_seed(next(seeds))
        return case.policy(env, td) if case.policy else td.update(env.full_action_spec.rand())

    assert env.input_spec and env.output_spec  # Some transforms reset the env to find them.
    data = env.rollout(STEPS, policy, break_when_any_done=False, trust_policy=True)
    return SimpleNamespace(env=env, data=data)


def is_leaf(kind):
    return kind is NonTensorStack or not issubclass(kind, TensorDictBase)


def entries(step):
    found = step.items(True, True, is_leaf=is_leaf)
    return {key: x if isinstance(x, torch.Tensor) else x.tolist() for key, x in found}


def assert_same_data(ours, theirs, differs=()):
    assert ours.shape == theirs.shape
    # Steps whose shapes change can't be read as one.
    is_dense = type(ours) is type(theirs) is TensorDict
    pairs = [(ours, theirs)] if is_dense else zip(ours.unbind(-1), theirs.unbind(-1), strict=True)
    for got, expected in (map(entries, pair) for pair in pairs):
        assert got.keys() == expected.keys() - {"_step"}
        for key, value in got.items():
            if (key if isinstance(key, str) else key[-1]) in differs:
                continue
            if isinstance(value, torch.Tensor):
                assert value.dtype == expected[key].dtype and value.equal(expected[key]), key
            else:
                assert str(value) == str(expected[key]), key


@pytest.mark.parametrize("shape", ["single", "batch"])
@pytest.mark.parametrize("name", sorted(CASES.keys() & EXPORTED.keys()))
def test_it_and_a_subclass_give_what_it_gives_at_home(name, shape):
    case, kind = CASES[name], EXPORTED[name]
    try:
        importlib.import_module(case.needs)
    except (ImportError, RuntimeError):  # A torchvision for CUDA fails beside a torch for the CPU.
        pytest.skip(f"needs {case.needs}")
    with warnings.catch_warnings(action="ignore"):
        if case.refused or (case.single_only and shape != "single"):
            for library in torchrl.envs, marl_envs:
                with pytest.raises((RuntimeError, ValueError, TypeError, AttributeError)):
                    played(library, case, kind, shape)
            return
        theirs = played(torchrl.envs, case, kind, shape)
        runs = [played(marl_envs, case, kind, shape)]
        if shape == "batch" or case.single_only:
            runs.append(played(marl_envs, case, with_own_step(kind), shape))
    assert theirs.data["next", "done"].any()
    for ours in runs:
        assert_same_data(ours.data, theirs.data, case.differs)
        for role in "action_keys", "reward_keys", "done_keys":
            assert set(getattr(ours.env, role)) == set(getattr(theirs.env, role))
        for key, spec in theirs.env.observation_spec.items(True, True):
            own = ours.env.observation_spec[key]
            assert (type(own), own.shape, own.dtype) == (type(spec), spec.shape, spec.dtype)
