from functools import partial

import envpool
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from support.by_hand import assert_rows_match, assert_same, seeds
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs.utils import check_env_specs
from torchrl.modules import GRUModule
from torchrl.objectives.value.functional import reward2go

from marl_envs import InputError, SerialEnv, TransformedEnv, from_envpool, from_gymnasium, make
from marl_envs.adapters.envpool.pool import Pool
from marl_envs.transforms import InitTracker

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
pool = partial(envpool.make, env_type="gymnasium")


def first(value):
    return {k: first(x) for k, x in value.items()} if isinstance(value, dict) else value[0]


class Alone:
    """A pool of one row. After an ending it is left to its own filler step."""

    def __init__(self, name, **settings):
        self.make, self.pool, self.ended = partial(pool, name, **settings), None, False

    def reset(self, seed=None):
        self.pool = self.pool or self.make(seed=seed)
        ended, self.ended = self.ended, False
        result = self.pool.step(self.action) if ended else self.pool.reset()
        return first(result[0]), {}

    def step(self, action):
        self.action = np.asarray(action)[None]
        results = [first(x) for x in self.pool.step(self.action)[:4]]
        self.ended = results[2] or results[3]
        return *results, {}


@pytest.mark.parametrize(
    ("name", "limit", "steps"),
    [("CartPole-v1", 15, 130), ("Pendulum-v1", 3, 30), ("MiniGrid-Empty-Random-5x5-v0", 3, 30)],
)
def test_rows_match_pools_of_one(name, limit, steps):
    env = make(f"envpool/{name}", 5, seed=3, max_episode_steps=limit)
    singles = [Alone(name, max_episode_steps=limit) for _ in range(5)]
    assert_rows_match(env, singles, seeds(3, 5), steps, freeze=True, interrupt=limit < 9)
    check_env_specs(env)


def test_envpools_mark_for_no_bounds_is_no_bound():
    env = make("envpool/BipedalWalker-v3", 2, seed=0, num_threads=1)
    seen = env.rollout(3)["next", "observation"][:, -1]
    assert seen.min() < 0 and env.observation_spec["observation"].is_in(seen)
    assert env.action_spec.low.eq(-1).all()


def test_a_pools_own_terminated_is_read_where_it_has_one():
    own = Pool(pool("CartPole-v1", num_envs=2))
    own.names = {"done": 0, "trunc": 1}
    state = list(np.array([[True, True], [True, True], [True, False]]))
    assert not own.flags(state)["terminated",].any()
    own.names["terminated"] = 2  # as from EnvPool 1.2.7 on, in some tasks
    assert own.flags(state)["terminated",].tolist() == [[True], [False]]


def test_a_given_pool_keeps_its_seed_until_it_gets_another():
    given = pool("CartPole-v1", num_envs=3, seed=11)
    env = from_envpool(given)
    lengths = assert_rows_match(env, [Alone("CartPole-v1") for _ in range(3)], [11, 12, 13], 130)
    assert env.simulator is given and lengths[0] != lengths[1]
    env.set_seed(5)
    singles = [Alone("CartPole-v1") for _ in range(3)]
    assert_rows_match(env, singles, seeds(5, 3), 130, apart=True)


@pytest.mark.parametrize("name", ["CartPole-v1", "KuhnPoker-v1"])
def test_a_new_seed_reaches_each_row_with_its_next_reset(name):
    env, old, new = (make(f"envpool/{name}", 3, seed=seed) for seed in (1, 1, 2))
    for each in env, old, new:
        each.reset()
    env.set_seed(2)
    env.reset({"_reset": torch.tensor([False, True, False])})
    actions = old.rand_action()
    ours, kept, fresh = (each.step(actions.clone())["next"] for each in (env, old, new))
    assert (ours[::2] == kept[::2]).all() and (ours[1] == fresh[1]).all()
    assert not (ours[::2] == fresh[::2]).all()


def test_a_reset_after_an_interrupted_step_does_not_return_that_step(monkeypatch):
    env = from_envpool(pool("CartPole-v1", num_envs=3), info_keys=["elapsed_step"])
    env.reset()

    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pool, "receive", interrupt)
        env.rand_step()
    assert env.rollout(2)["info", "elapsed_step"][..., 0].tolist() == [[0, 1]] * 3


def test_pong():
    env = from_envpool(pool("Pong-v5", num_envs=3, seed=0, max_episode_steps=4))
    singles = [Alone("Pong-v5", max_episode_steps=4) for _ in range(3)]
    assert_rows_match(env, singles, [0, 1, 2], 30, freeze=True, interrupt=True)
    env.reset()["observation"].zero_()
    assert env.reset({"_reset": torch.zeros(3, dtype=torch.bool)})["observation"].any()


@pytest.mark.parametrize("apart", [False, True])
def test_a_lost_life_ends_an_episode_and_the_game_goes_on(apart):
    env = from_envpool(pool("Breakout-v5", num_envs=2, seed=0, episodic_life=True))
    singles = [Alone("Breakout-v5", episodic_life=True) for _ in range(2)]
    assert_rows_match(env, singles, [0, 1], 260, apart=apart)


def test_a_reset_of_a_running_row_starts_a_new_game_beside_one_that_goes_on():
    env = from_envpool(pool("Breakout-v5", num_envs=2, episodic_life=True), info_keys=["lives"])
    data = env.reset()
    for _ in range(300):
        after = env.step(env.rand_action(data))["next"]
        ended = after["done"][:, 0]
        if ended.sum() == 1 and after["info", "lives"].max() < 5:
            break
        data = env.maybe_reset(after)
    lives = env.reset({"_reset": torch.ones(2, dtype=torch.bool)})["info", "lives"]
    assert lives[ended] == after["info", "lives"][ended] < 5 and lives[~ended] == 5


def test_workers_change_no_row_and_unseeded_pools_differ(closing):
    alone, shared = (closing(make("envpool/CartPole-v1", 4, n, seed=3)) for n in (0, 2))
    assert torch.equal(alone.reset()["observation"], shared.reset()["observation"].view(4, 4))
    env = closing(SerialEnv(2, lambda: from_envpool(pool("CartPole-v1", num_envs=2))))
    assert len(env.reset()["observation"].view(4, 4).unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("name", "steps"),
    [("TicTacToe-v1", 60), ("KuhnPoker-v1", 25), ("IntersectionMultiAgent-v0", 70)],
)
def test_games_of_several_players(name, steps):
    env = from_envpool(pool(name, num_envs=5, seed=0), info_keys=["elapsed_step"])
    assert env.group_map == {"player": ["player_0", "player_1"]}
    singles = [pool(name, seed=row) for row in range(5)]
    latest, data, ends = [x.reset() for x in singles], env.reset(), torch.zeros(5)
    for _ in range(steps):
        data = env.rand_action(data).set("_step", active := torch.rand(5) < 0.8)
        transition, data = env.step_and_maybe_reset(data)
        for row in active.nonzero()[:, 0]:
            now, after = transition[row]["player"], transition[row]["next"]
            (seen, info), action = latest[row], now["action"].numpy()
            assert_same(now["observation"], seen)
            if "current_player" in info:
                (mover,) = info["current_player"]
                assert now["acting"].flatten().tolist() == [mover == 0, mover == 1]
                assert_same(now["action_mask"][mover], info["legal_action_mask"][0])
                assert not now["action_mask"][1 - mover].any()
                action = action[[mover]]
            seen, rewards, terminated, truncated, info = singles[row].step(action)
            assert_same(after["player", "observation"], seen)
            assert_same(after["player", "reward"][:, 0], rewards)
            assert_same(after["info", "elapsed_step"], info["elapsed_step"])
            for key, flag in ("terminated", terminated), ("truncated", truncated):
                assert [after[key].item(), *after["player", key].flatten()] == [flag[0]] * 3
            latest[row] = singles[row].reset() if terminated | truncated else (seen, info)
        assert not transition["next", "player", "reward"][~active].any()
        ends += transition["next", "done"][:, 0]
    assert ends.min() >= 3
    check_env_specs(env)


def returns_and_memory(env):
    """Under a collector, with a recurrent policy whose state tells the steps since its reset."""
    torch.manual_seed(0)
    gru = GRUModule(1, 5, in_key="one", out_key="features")
    policy = TensorDictSequential(
        TensorDictModule(lambda x: torch.ones_like(x[..., :1]), ["observation"], ["one"]),
        gru,
        TensorDictModule(lambda x: x.argmax(-1) % 2, ["features"], ["action"]),
    )
    env = TransformedEnv(env, [InitTracker(), gru.make_tensordict_primer()])
    collector = Collector(env, policy, frames_per_batch=36, total_frames=36)
    (data,) = list(collector)
    collector.shutdown()
    returns = reward2go(data["next", "reward"], data["next", "done"], 0.5)
    return returns, data["is_init"], data["features"], data["next", "truncated"]


def test_returns_and_recurrent_resets_are_the_same_from_every_source():
    factories = [partial(gymnasium.make, "CartPole-v1", max_episode_steps=4)] * 3
    stock = [SyncVectorEnv(factories, autoreset_mode=mode) for mode in list(AutoresetMode) * 2]
    others = *stock[:3], *map(VectorWrapper, stock[3:])
    native = gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=4)
    expected = returns_and_memory(
        from_envpool(pool("CartPole-v1", num_envs=3, max_episode_steps=4))
    )
    returns, is_init, features, _ = expected
    assert returns[..., 0].tolist() == [[1.875, 1.75, 1.5, 1] * 3] * 3
    assert is_init[..., 0].tolist() == [[True, False, False, False] * 3] * 3
    assert torch.equal(features[:, :8], features[:, 4:]) and len(features[0].unique(dim=0)) == 4
    for source in *others, native:
        assert all(map(torch.equal, returns_and_memory(from_gymnasium(source)), expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_envpool(pool("CartPole-v1", num_envs=4, batch_size=2)), "asynchronous"),
        (lambda: from_envpool("Pong-v5"), r"make\('envpool/ID'\)"),
        (lambda: from_gymnasium(pool("CartPole-v1")), "from_envpool"),
        (lambda: make("envpool/Pnog-v5"), "Did you mean 'Pong-v5'"),
        (lambda: make("envpool/CartPole-v1", colour=1), "colour"),
        (lambda: make("envpool/CartPole-v1", info_keys=["elapsed"]), "'elapsed_step'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
