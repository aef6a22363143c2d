import copy
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
import torchrl.envs
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers
from support.by_hand import Count, assert_rows_match, assert_same, counts, mask, seeds
from tensordict.nn import TensorDictModule
from torchrl.envs import ObservationNorm
from torchrl.envs.utils import check_env_specs

from marl_envs import (
    CallOrderError,
    ContractError,
    InputError,
    TransformedEnv,
    from_gymnasium,
    make,
)
from marl_envs.transforms import RewardSum

modes = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
VECTORS = {
    "sync": SyncVectorEnv,
    "wrapped": lambda *args, **kwargs: VectorWrapper(SyncVectorEnv(*args, **kwargs)),
    "async": partial(AsyncVectorEnv, context="fork"),
}
vectors = pytest.mark.parametrize("kind", VECTORS)
# These workers only run NumPy, whatever threads other tests have left in this process.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning")


def made(factories):
    return [factory() for factory in factories]


def test_a_single_env_has_no_batch_dimension():
    env = from_gymnasium(gymnasium.make("CartPole-v1"), seed=3)
    assert env.batch_size == ()
    (lengths,) = assert_rows_match(env, [gymnasium.make("CartPole-v1")], [3], 120)
    assert len(set(lengths)) > 1
    check_env_specs(env)


@pytest.mark.parametrize("workers", [0, 2])
def test_factories_freeze_and_reset_rows_of_envs_that_reuse_their_arrays(workers, closing):
    env = closing(from_gymnasium(counts(reuse=True), num_workers=workers, seed=7))
    assert env.batch_size == ((2, 2) if workers else (4,))
    assert_rows_match(env, made(counts()), seeds(7, 4), 50, freeze=True, interrupt=True)


@pytest.mark.parametrize(("name", "limit"), [("Pendulum-v1", 4), ("FrozenLake-v1", 6)])
def test_ids(name, limit):
    env = make(f"gymnasium/{name}", 5, seed=1, max_episode_steps=limit)
    singles = [gymnasium.make(name, max_episode_steps=limit) for _ in range(5)]
    assert_rows_match(env, singles, seeds(1, 5), 30, interrupt=True)
    check_env_specs(env)


def test_an_atari_id_registers_its_game():
    data = make("gymnasium/ALE/Pong-v5", seed=0, max_steps=2).rollout(9)
    assert data["observation"].shape == (1, 2, 210, 160, 3)


@modes
@vectors
@pytest.mark.parametrize("apart", [False, True])
def test_vector_envs_in_every_mode(kind, mode, apart, closing):
    env = closing(from_gymnasium(VECTORS[kind](counts(), autoreset_mode=mode, copy=False), seed=7))
    assert_rows_match(env, made(counts()), seeds(7, 4), 32, interrupt=True, apart=apart)


@modes
def test_a_sync_vector_env_freezes_rows_and_keeps_reused_last_observations(mode):
    env = from_gymnasium(SyncVectorEnv(counts(reuse=True), autoreset_mode=mode), seed=7)
    assert_rows_match(env, made(counts()), seeds(7, 4), 30, freeze=True)


@modes
@vectors
def test_each_episode_costs_its_steps_and_one_reset(kind, mode, closing):
    env = closing(from_gymnasium(VECTORS[kind]([partial(Count, 3)] * 2, autoreset_mode=mode)))
    data = env.reset()
    for _ in range(9):
        _, data = env.step_and_maybe_reset(env.rand_action(data))
    simulator = env.simulator.unwrapped
    assert (simulator.get_attr("steps"), simulator.get_attr("resets")) == ((9, 9), (4, 4))


@modes
@vectors
def test_infos_belong_to_their_observation_and_say_where_they_are_missing(kind, mode, closing):
    keys = {"count": spaces.Discrete(9), "even": spaces.Box(-9, 9, (2,), np.int64)}
    env = closing(from_gymnasium(VECTORS[kind](counts(), autoreset_mode=mode), info_keys=keys))
    data = env.rollout(11, break_when_any_done=False)
    for part in data, data["next"]:
        count = part["observation"][..., 0].long()
        even = ((count % 2 == 0) & (count > 0))[..., None]
        assert torch.equal(part["info", "count"], count) and part["info_valid", "count"].all()
        assert torch.equal(part["info_valid", "even"], even)
        assert torch.equal(part["info", "even"], torch.stack([count, -count], -1) * even)


@modes
def test_transforms_see_last_observations_and_no_filler_reward(mode):
    source = VECTORS["wrapped"]([partial(Count, 4)] * 2, autoreset_mode=mode)
    tenfold = ObservationNorm(loc=0, scale=10, in_keys=["observation"])
    env = TransformedEnv(from_gymnasium(source), [tenfold, RewardSum()])
    policy = TensorDictModule(lambda: torch.zeros(2), [], ["action"])
    data = env.rollout(12, policy, break_when_any_done=False)
    assert data["next", "reward"].flatten().tolist() == [1] * 24
    assert data["next", "episode_reward"].flatten().tolist() == [1, 2, 3, 4] * 6
    assert data["observation"][..., 0].flatten().tolist() == [0, 10, 20, 30] * 6
    assert data["next", "observation"][..., 0].flatten().tolist() == [10, 20, 30, 40] * 6


def test_a_listed_info_is_one_number():
    data = from_gymnasium(Count(2), info_keys=["count"]).rollout(5)
    assert data["next", "info", "count"].tolist() == [[1], [2]]
    with pytest.raises(ContractError, match=r"'even'.*shape \(1,\).*info_keys=\{name: space\}"):
        from_gymnasium(Count(2), info_keys=["even"]).rollout(5)


def test_a_new_seed_reaches_a_row_that_was_already_reset():
    env = from_gymnasium(VECTORS["wrapped"](counts(), autoreset_mode=SAME_STEP))
    env.rollout(1)
    env.set_seed(5)
    _, following = env.step_and_maybe_reset(env.rand_action())
    assert_same(following["observation"][0], Count().reset(seed=5)[0])


def test_a_row_that_has_ended_waits_for_its_reset():
    env = from_gymnasium(counts())
    env.reset()
    after = [env.rand_step()["next"] for _ in range(4)][-1]
    assert after["observation"][:, 0].tolist() == [2, 3, 4, 4]
    assert after["done"].flatten().tolist() == [True, True, False, True]
    assert after["reward"].flatten().bool().tolist() == [False, False, True, True]


def test_a_vector_env_that_steps_as_a_whole_refuses_to_leave_rows_out():
    env = from_gymnasium(VECTORS["wrapped"](counts()))
    data = env.rand_action(env.reset())
    with pytest.raises(InputError, match="can't freeze row 1"):
        env.step(data.clone().set("_step", mask(1, 0, 1, 1)))
    env.step(data), env.step(data)
    with pytest.raises(InputError, match="row 0, which has ended"):
        env.step(data)
    assert env.simulator.unwrapped.get_attr("steps") == (2, 2, 2, 2)


@pytest.mark.parametrize("count", [4, 5])
def test_plain_make_vec_cartpole(count):
    env = from_gymnasium(gymnasium.make_vec("CartPole-v1", count, max_episode_steps=20), seed=2)
    singles = [gymnasium.make("CartPole-v1", max_episode_steps=20) for _ in range(count)]
    lengths = assert_rows_match(env, singles, seeds(2, count), 110, freeze=True, atol=1e-6)
    assert 20 in {x for own in lengths for x in own} != {20}


def test_a_jax_vector_env():
    env = from_gymnasium(gymnasium.make_vec("phys2d/Pendulum-v0", 2, max_episode_steps=3), seed=2)
    singles = [gymnasium.make("phys2d/Pendulum-v0", max_episode_steps=3) for _ in range(2)]
    assert_rows_match(env, singles, seeds(2, 2), 12, interrupt=True)


class Native(VectorEnv):
    """`counts()`, with no random number, as one simulator."""

    single_observation_space, single_action_space = Count.observation_space, Count.action_space
    num_envs, action_space = 4, spaces.MultiDiscrete([3] * 4)

    def __init__(self, mode, honoured_masks=0):
        self.metadata, self.mode = {"autoreset_mode": mode}, mode
        self.honoured_masks = honoured_masks
        self.seen, self.ended = np.zeros((4, 3), np.float32), np.zeros(4, bool)

    def reset(self, *, seed=None, options=None):
        rows = options["reset_mask"] if options and self.honoured_masks > 0 else slice(None)
        self.honoured_masks -= bool(options)
        self.seen[rows], self.ended[rows] = 0, False
        return self.seen, {}

    def step(self, actions):
        self.seen[:, 0] += 1
        self.seen[:, 2] += actions
        self.seen[self.ended] = 0
        terminated, truncated = self.seen[:, 0] >= [2, 3, 5, 9], self.seen[:, 0] >= [9, 9, 9, 4]
        reward, ended, info = (1.0 + actions) * ~self.ended, terminated | truncated, {}
        if self.mode is SAME_STEP and ended.any():
            info["final_obs"], self.seen[ended] = self.seen.copy(), 0
        self.ended = ended & (self.mode is NEXT_STEP)
        return self.seen, reward, terminated, truncated, info


@modes
@pytest.mark.parametrize("honoured_masks", [0, 999])
def test_a_native_vector_env_whether_or_not_it_honours_masks(mode, honoured_masks):
    def plain(single):
        return gymnasium.wrappers.TransformObservation(single, lambda x: x * [1, 0, 1], None)

    env, singles = from_gymnasium(Native(mode, honoured_masks)), map(plain, made(counts()))
    assert_rows_match(env, list(singles), [0] * 4, 45, interrupt=True, freeze=not honoured_masks)


def test_a_native_vector_env_that_breaks_its_word_is_caught():
    with pytest.raises(ContractError, match="outside its reset_mask"):
        from_gymnasium(Native(NEXT_STEP, honoured_masks=1)).rollout(4, break_when_any_done=False)
    mislabelled = Native(SAME_STEP, 999)
    mislabelled.metadata = {}
    with pytest.raises(ContractError, match="not SAME_STEP"):
        from_gymnasium(mislabelled).rollout(4)


class OneAtari:
    """An ALE vector env of one row, left to its own next-step reset."""

    def __init__(self, **settings):
        self.env = AtariVectorEnv("breakout", 1, **settings)

    def reset(self, seed=None):
        return (self.env.step(np.array([0])) if seed is None else self.env.reset(seed=seed))[0]

    def step(self, action):
        return [x[0] for x in self.env.step(np.array([action]))[:4]] + [{}]


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
def test_ales_vector_env(mode, closing):
    settings = {"episodic_life": True, "max_num_frames_per_episode": 130}
    env = closing(from_gymnasium(AtariVectorEnv("breakout", 3, autoreset_mode=mode, **settings)))
    env.set_seed(4)
    lengths = assert_rows_match(env, [OneAtari(**settings) for _ in range(3)], seeds(4, 3), 110)
    assert len({x for own in lengths for x in own}) > 1


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
def test_a_lost_life_ends_an_episode_and_ales_game_goes_on(mode, closing):
    settings = {"life_loss_info": True, "num_threads": 1}
    env = closing(from_gymnasium(AtariVectorEnv("breakout", 2, autoreset_mode=mode, **settings)))
    env.set_seed(4)
    fire = TensorDictModule(lambda: torch.ones(2, dtype=torch.int64), [], ["action"])
    data = env.rollout(150, fire, break_when_any_done=False)[1]
    single = OneAtari(**settings)
    seen, games = single.reset(seeds(4, 2)[1])[0], 0
    for own in data.unbind(0):
        assert np.array_equal(own["observation"], seen)
        seen, _, terminated, _, info = single.env.step(np.array([1]))
        seen = seen[0]
        assert np.array_equal(own["next", "observation"], seen)
        assert own["next", "terminated"] == terminated[0]
        if terminated[0] and info["lives"][0] == 0:
            seen, games = single.reset()[0], games + 1
    assert games == 1 and data["next", "done"].sum() > 5


def test_a_version_of_ale_that_would_hang_is_refused(monkeypatch):
    monkeypatch.setattr("ale_py.__version__", "0.12.0")
    with pytest.raises(InputError, match=r"0\.12\.1 or later with: pip install .*\[atari\]"):
        from_gymnasium(AtariVectorEnv("pong", 2, num_threads=1))


EVERY_SPACE = spaces.Dict(
    box=spaces.Box(-1, 1, (2, 3), np.float64),
    scalar=spaces.Box(0, np.inf, ()),
    wide=spaces.Box(0, 60000, (2,), np.uint16),
    shifted=spaces.Discrete(3, start=-1),
    parts=spaces.Tuple(
        [
            spaces.MultiDiscrete([2, 5], start=[10, -2]),
            spaces.MultiDiscrete([[2, 3, 4], [5, 6, 7]], dtype=np.int32),
            spaces.Dict(bits=spaces.MultiBinary([3, 2]), choice=spaces.Discrete(4)),
        ]
    ),
)


class Echo(gymnasium.Env):
    def __init__(self, space=EVERY_SPACE):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        if self.action_space is EVERY_SPACE:  # A vector env hands out a NumPy scalar.
            action["scalar"] = np.asarray(action["scalar"])
        assert action in self.action_space
        return action, 0, bool(np.random.random() < 0.3), False, {}


@pytest.mark.parametrize(
    "build",
    [
        Echo,
        lambda: [Echo] * 5,
        lambda: VECTORS["wrapped"]([Echo] * 5),
        lambda: VectorWrapper(SyncVectorEnv([Echo] * 5, autoreset_mode=SAME_STEP)),
    ],
)
def test_every_space_goes_in_and_comes_out(build):
    env = from_gymnasium(build())
    check_env_specs(env)
    data = env.rollout(12, break_when_any_done=False)
    expected = data["action"].clone()
    expected["shifted"] -= 1
    expected["parts", "0"] += torch.tensor([10, -2])
    assert (data["next", "observation"] == expected).all()
    assert env.observation_spec.is_in(data[..., -1]["next"])
    assert data["observation", "box"].dtype == torch.float64


@pytest.mark.parametrize("value", [np.float32(1), np.zeros(4), np.full(3, 0.5), None])
def test_an_observation_that_does_not_fit_its_space_is_not_broadcast_or_rounded(value):
    single = Echo(spaces.Box(0, 9, (3,), np.int64))
    single.reset = lambda seed: (value, {})
    with pytest.raises(ContractError, match=r"'observation' must have shape \(3,\) and fit int64"):
        from_gymnasium(single).reset()


def test_the_simulator_cannot_alter_the_callers_action():
    single = Echo(spaces.Box(-1, 1, (3,)))
    single.step = lambda action: (np.multiply(action, 0, out=action), 0, False, False, {})
    assert from_gymnasium(single).rollout(3)["action"].all()


class Refills(gymnasium.Env):
    """Its reset writes over what its step gave, and gives something else."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, what):
        self.what, self.place, self.info = what, np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        self.place[:] = self.info["score"] = 0
        return self.place.copy(), {}

    def step(self, action):
        self.place += 1
        self.info["score"] += 10
        seen = self.place if self.what == "observation" else self.place.copy()
        return seen, 0.0, False, self.place[0] == 3, self.info


@pytest.mark.parametrize("kind", ["wrapped", "async"])
@pytest.mark.parametrize("what", ["observation", "info"])
def test_a_last_result_that_the_reset_writes_over_is_right_or_refused(kind, what, request):
    source = VECTORS[kind]([partial(Refills, what)] * 2, autoreset_mode=SAME_STEP)
    request.addfinalizer(source.close)
    if (kind, what) == ("wrapped", "info"):
        after = from_gymnasium(source, info_keys=["score"]).rollout(3)["next"][0]
        assert after["info", "score"].flatten().tolist() == [10, 20, 30]
        return
    with pytest.raises(InputError, match=f"reuse their {what}s"):
        from_gymnasium(source, info_keys=["score"])
    if what == "info":
        after = from_gymnasium(source).rollout(3)["next"][0]
        assert after["observation"].flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Echo(spaces.Text(5)), "'observation' has the space Text"),
        (lambda: Echo(spaces.Dict(a=spaces.Sequence(spaces.Discrete(2)))), "'a'.* Sequence"),
        (lambda: Echo(spaces.Dict()), "empty space Dict"),
        (lambda: "CartPole-v1", r"make\('gymnasium/ID'\)"),
        (lambda: [Count, Echo], "same spaces: env 0"),
        (lambda: [Count()], "a function for each row"),
        (lambda: [lambda one=Count(): one] * 2, "gave one twice"),  # noqa: B008
        (lambda: lambda: SyncVectorEnv(counts()), "must make a single env"),
        (lambda: VECTORS["async"](counts(), shared_memory=False), "shared_memory=True"),
        (lambda: VECTORS["async"](counts(reuse=True), autoreset_mode=SAME_STEP), "reuse their"),
        (lambda: VECTORS["wrapped"](counts(reuse=True), autoreset_mode=SAME_STEP), "reuse their"),
        (lambda: wrappers.NormalizeReward(SyncVectorEnv(counts())), "NormalizeReward"),
        (lambda: AtariVectorEnv("pong", 2, batch_size=1), "asynchronous"),
    ],
)
def test_refusals(build, message):
    source = build()
    with pytest.raises(InputError, match=message):
        from_gymnasium(source)
    getattr(source, "close", list)()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_gymnasium(Count(), num_envs=2), "need a function"),
        (lambda: from_gymnasium(counts(), num_envs=2), "4 factories"),
        (lambda: from_gymnasium(Count, num_envs=3, num_workers=2), "try 4"),
        (lambda: from_gymnasium(Count(), info_keys="count"), "list of names"),
        (lambda: make("gymnasium/CartPol-v1"), "Did you mean: `CartPole`"),
        (lambda: make("gymnasium/CartPole-v1", colour=1), "colour"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_no_simulator_is_imported_early_and_a_missing_one_gives_the_install_command():
    script = """
import sys
names = ["brax", "envpool", "gymnasium", "pettingzoo", "tianshou"]
sys.modules.update(dict.fromkeys(names))
import marl_envs
from marl_envs import *
for name in names:
    try:
        getattr(marl_envs, "from_" + name)(None)
    except ImportError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    extras = ["brax", "envpool", "gymnasium", "pettingzoo", "tianshou"]
    for line, extra in zip(lines, extras, strict=True):
        assert "pip install '/" in line and line.endswith(f"[{extra}]'")


@pytest.mark.parametrize("wrapper", [TransformedEnv, torchrl.envs.TransformedEnv])
def test_a_cancelled_ending_is_warned_of_since_the_row_cannot_go_on(wrapper):
    class Endless(torchrl.envs.Transform):
        def _step(self, tensordict, after):
            return after.update({x: torch.zeros_like(after[x]) for x in ("done", "truncated")})

    env = wrapper(make("gymnasium/Pendulum-v1", 2, max_episode_steps=2), Endless())
    with pytest.warns(UserWarning, match="can't go on after one"):
        env.rollout(4, break_when_any_done=False)


class MadeAnew(CartPoleEnv, gymnasium.utils.EzPickle):
    def __init__(self):
        super().__init__()
        gymnasium.utils.EzPickle.__init__(self)


def test_a_copy_of_a_simulator_that_is_made_anew_needs_a_reset():
    env = from_gymnasium(gymnasium.wrappers.TimeLimit(MadeAnew(), 9))
    data = env.rand_action(env.reset())
    other = copy.deepcopy(env)
    with pytest.raises(CallOrderError):
        other.step(data)
    other.rollout(2), env.step(data)
