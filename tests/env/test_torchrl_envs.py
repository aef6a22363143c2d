"""TorchRL's kinds of env and of data in our batches, and the calls that its batches have."""

import pickle
from functools import partial

import pytest
import torch
import torchrl.envs as theirs
from support import BATCHES, TwoAgentEnv, Walk, counting, flat, go_right, run, same
from support.scene_env import Scene
from tensordict import TensorClass, TensorDict
from torchrl.data import Categorical, Composite, MultiCategorical, NonTensor, OneHot, Unbounded
from torchrl.envs import check_env_specs
from torchrl.testing import mocking_classes as mocks

from marl_envs import CallOrderError, ContractError, InputError, SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import StepCounter

SEEN = ("agents", "observation")
every_batch = pytest.mark.parametrize("batch", BATCHES)


class Pose(TensorClass):
    place: torch.Tensor
    word: str


class Talker(TwoAgentEnv):
    """It is told a word, and says it back with its own name and its count."""

    def __init__(self, length, name):
        super().__init__(length)
        self.name, self.told = name, ""
        pose = Composite(place=Unbounded(1), word=NonTensor((), example_data=name), data_cls=Pose)
        text = NonTensor((), example_data=name)
        self.observation_spec = Composite(observation=Unbounded(1), text=text, pose=pose)
        self.full_action_spec = Composite(action=NonTensor((), example_data="hello"))

    def _step(self, tensordict):
        assert isinstance(tensordict["pose"], Pose)
        self.told = tensordict["action"]
        return super()._step(tensordict)

    def _data(self, agent_1_done):
        data, text = super()._data(agent_1_done), f"{self.name}{self.counter}"
        pose = Pose(place=data["observation"] * 2, word=self.told * bool(self.counter))
        return data.set_non_tensor("text", text).set("pose", pose)


@every_batch
@pytest.mark.parametrize("limit", [None, StepCounter, theirs.StepCounter])
def test_text_and_tensorclasses_pass_through_workers_and_partial_resets(batch, limit, closing):
    env = batch(2, Talker, [{"length": 2, "name": "a"}, {"length": 3 + bool(limit), "name": "ü "}])
    env = closing(TransformedEnv(env, limit(3)) if limit else env)
    check_env_specs(env, break_when_any_done="both")
    data = env.rollout(7, break_when_any_done=False)
    counts = [[0, 1] * 3 + [0], [0, 1, 2] * 2 + [0]]
    for row, name in enumerate(["a", "ü "]):
        assert list(data[row]["text"]) == [f"{name}{n}" for n in counts[row]]
        assert list(data[row]["next", "text"]) == [f"{name}{n + 1}" for n in counts[row]]
        assert list(data[row]["pose"].word) == ["hello" * bool(n) for n in counts[row]]
    assert type(data["pose"]) is type(data["next", "pose"]) is Pose
    assert torch.equal(data["pose"].place, data["observation"] * 2)


@pytest.mark.parametrize(
    "name", ["CountingEnvWithString", "EnvWithMetadata", "EnvWithTensorClass", "Str2StrEnv"]
)
def test_torchrls_own_envs_with_text_pass_its_check(name):
    kind = getattr(mocks, name)
    for env in TransformedEnv(kind(), theirs.StepCounter(2)), SerialEnv(2, kind):
        check_env_specs(env, break_when_any_done="both")


def test_a_limit_resets_an_env_that_otherwise_resets_itself():
    env = TransformedEnv(mocks.AutoResettingCountingEnv(9, auto_reset=True), StepCounter(2))
    data = env.rollout(6, lambda td: td.set("action", torch.ones(1)), break_when_any_done=False)
    assert flat(data, "observation") == [0, 1] * 3


def test_a_batch_refuses_shapes_that_change():
    with pytest.raises(InputError, match=r"changing shape.*use TorchRL's SerialEnv"):
        SerialEnv(2, mocks.EnvWithDynamicSpec)


class Board(Scene):
    """Its mask allows one cell of a grid of 2 by 3, another in each row."""

    def __init__(self, spec, shape=(2, 3)):
        super().__init__([9, 9])
        self.action_spec, self.mask_shape = spec, (2, *shape)
        mask = Categorical(2, self.mask_shape, dtype=torch.bool)
        self.observation_spec = self.observation_spec.clone().update({"action_mask": mask})

    def _shown(self):
        cells = torch.arange(torch.Size(self.mask_shape[1:]).numel())
        mask = (cells == torch.tensor([[2], [4]])).view(self.mask_shape)
        return super()._shown().set("action_mask", mask)


@pytest.mark.parametrize(
    ("spec", "legal"),
    [
        (Categorical(6, (2,)), [2, 4]),
        (OneHot(6, (2, 6)), [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]]),
        (MultiCategorical([2, 3], (2, 2)), [[0, 2], [1, 1]]),
    ],
)
def test_random_actions_keep_to_a_mask_over_joint_choices(spec, legal):
    data = TransformedEnv(Board(spec)).rollout(5)
    assert all(step["action"].tolist() == legal for step in data.unbind(1))


def test_a_mask_that_fits_no_choices_is_named():
    with pytest.raises(
        ContractError, match=r"'action_mask' must have .* \(2, 5\); got \(2, 2, 3\)"
    ):
        TransformedEnv(Board(Categorical(5, (2,)))).rollout(1)


@every_batch
def test_either_batch_takes_the_others_options(batch, closing):
    env = batch(2, TwoAgentEnv, mp_start_method=None, num_sub_threads=1, use_buffers=False)
    assert closing(env).rollout(2).shape == (2, 2)


@every_batch
def test_some_envs_of_a_batch_step_and_reset_alone(batch, closing):
    env = closing(counting(batch, [[2, 9], [3, 9], [4, 9]]))
    run(env, 1)
    some = env[[2, 0]]
    assert some.batch_size == (2, 2) and [x[0].item() for x in some.lengths] == [4, 2]
    transitions = torch.stack([x for x, _ in run(some, 4, some.current_input())], -1)
    assert transitions["next", *SEEN][..., 0, 0].tolist() == [
        [[2, 3, 4, 1], [2, 3, 4, 5]],
        [[2, 1, 2, 1], [2, 3, 4, 5]],
    ]
    assert flat(env.current_input(), *SEEN) == [1, 5, 1, 1, 1, 5]
    assert flat(some[-1].reset(), *SEEN) == [0, 0]
    assert flat(some.reset_rows([0]), *SEEN) == [0, 5, 0, 0]
    run(env, 1, env.current_input())
    assert flat(some.current_input(), *SEEN) == [1, 6, 1, 1]
    some.close()
    assert flat(env[1].current_input(), *SEEN) == [2, 2]


def test_an_index_gives_what_it_gives_in_torchrl():
    def played(kind):
        env = kind(3, Scene, create_env_kwargs=[{"lengths": n} for n in (2, 3, 4)])
        env.reset()
        push = lambda td: td.set("action", torch.ones(*td.shape, 2))  # noqa: E731
        return [env[x].rollout(7, push, break_when_any_done=False) for x in (1, slice(1, None))]

    if not hasattr(theirs.SerialEnv, "__getitem__"):
        pytest.skip("this TorchRL can't index a batch")
    assert all(map(same, played(SerialEnv), played(theirs.SerialEnv)))


def test_some_envs_take_a_seed_as_a_batch_of_their_own():
    some, alone = SerialEnv(3, partial(Walk, 2))[1:], SerialEnv(2, partial(Walk, 2))
    some.set_seed(3), alone.set_seed(3)
    assert same(*(x.rollout(9, go_right, break_when_any_done=False) for x in (some, alone)))


@pytest.mark.parametrize("index", [3, -4, [0, -3], [], slice(0), [True, False, True], 1.0, (0, 0)])
def test_a_bad_index_is_refused(index):
    with pytest.raises(IndexError):
        SerialEnv(3, TwoAgentEnv)[index]


@every_batch
def test_update_kwargs_makes_the_envs_anew(batch, closing):
    env = closing(TransformedEnv(batch(2, CountingEnv, {"n_agents": 2}), StepCounter()))
    env.update_kwargs([{"lengths": 2}, {"lengths": 3}])
    old = env.base_env[0]
    assert flat(run(env, 5)[-1][1], "step_count") == [1, 2]
    with pytest.raises(Exception, match="no_such"):
        env.update_kwargs({"no_such": 1})
    assert flat(env.current_input(), "step_count") == [1, 2]
    env.update_kwargs({"n_agents": 3})
    for call in env.current_input, old.reset:
        with pytest.raises(CallOrderError):
            call()
    assert run(env, 5)[-1][1][SEEN][..., 0].tolist() == [[1] * 3, [2] * 3]


def test_update_kwargs_keeps_the_seed_and_says_when_it_has_no_factory():
    env, expected = SerialEnv(2, lambda **x: Walk(2, **x)), SerialEnv(2, Walk, {"batch_size": 2})
    env.set_seed(3), expected.set_seed(3)
    env.update_kwargs({"max_steps": 50})
    assert same(env.reset(), expected.reset())
    with pytest.raises(InputError, match="pickled copy"):
        pickle.loads(pickle.dumps(env)).update_kwargs({})


class Goal(theirs.EnvBase):
    """It pays the goal that it was given, which neither its step nor its reset returns."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(time=Unbounded(1))
        self.state_spec = Composite(goal=Unbounded(1))
        self.action_spec, self.reward_spec = Categorical(2), Unbounded(1)

    def _reset(self, tensordict):
        return TensorDict(time=torch.zeros(1))

    def _step(self, tensordict):
        time = tensordict["time"] + 1
        return TensorDict(time=time, reward=tensordict["goal"].clone(), done=time >= 2)

    def _set_seed(self, seed):
        pass


def test_state_that_a_reset_leaves_out_is_handed_on_as_in_torchrl():
    for env in Goal(), TransformedEnv(Goal()):
        first = TensorDict(goal=torch.tensor([5.0]))
        data = env.rollout(6, tensordict=first, break_when_any_done=False)
        assert data["next", "reward"].flatten().tolist() == [5] * 6
