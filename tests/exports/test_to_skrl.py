"""`to_skrl`, under skrl's own trainer."""

from collections import defaultdict

import numpy as np
import pytest
import skrl
import torch
from gymnasium import spaces
from skrl.agents.torch.ppo import PPO
from skrl.envs.wrappers.torch import MultiAgentEnvWrapper, Wrapper
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.multi_agents.torch.mappo import MAPPO
from skrl.trainers.torch import SequentialTrainer
from skrl.utils.spaces.torch import flatten_tensorized_space, unflatten_tensorized_space
from support.exported import CHOICES, LIVES, SEED, Arena, Nested, legal, native, transition
from support.painter import Painter
from torchrl.data import Binary

from marl_envs import AgentsAsBatch, InputError, from_gymnasium, make, to_skrl
from marl_envs.testing import CountingEnv

STEPS = 16
PER_AGENT = (
    "learning_rate_scheduler",
    *(f"{x}_preprocessor" for x in ("observation", "state", "value")),
)
CONFIG = {
    "rollouts": STEPS,
    "learning_epochs": 1,
    "mini_batches": 1,
    "experiment": {"write_interval": 0, "checkpoint_interval": 0},
}


class Actor(CategoricalMixin, Model):
    def __init__(self, **settings):
        Model.__init__(self, **settings)
        CategoricalMixin.__init__(self)
        self.layer = torch.nn.Linear(4, CHOICES)

    def compute(self, inputs, role):
        return self.layer(inputs["observations"] / 100), {}


class Critic(DeterministicMixin, Model):
    def __init__(self, **settings):
        Model.__init__(self, **settings)
        DeterministicMixin.__init__(self)
        self.layer = torch.nn.Linear(2, 1)

    def compute(self, inputs, role):
        return self.layer(inputs["states"]), {}


@pytest.fixture(autouse=True)
def _skrls_seed():
    skrl.config.torch.key = SEED
    yield
    skrl.config.torch.key = 0


def test_a_true_ending_on_the_limits_step_is_not_bootstrapped():
    env = to_skrl(AgentsAsBatch(CountingEnv([3, 4], max_steps=3)))
    env.reset()
    flags = [env.step(torch.zeros(2, 1))[2:4] for _ in range(3)][-1]
    assert [x.flatten().tolist() for x in flags] == [[True, False], [False, True]]


def train(env):
    """Each agent's memory, and what the trainer showed the algorithm on each step."""
    many, steps = isinstance(env, MultiAgentEnvWrapper), []
    names = ("observation_space", "state_space", "action_space")

    def parts(*agent):
        own = {x: getattr(env, x)(*agent) if agent else getattr(env, x) for x in names}
        models = {"policy": Actor(**own, device="cpu"), "value": Critic(**own, device="cpu")}
        return models, RandomMemory(memory_size=STEPS, num_envs=env.num_envs, device="cpu"), own

    class Noting(MAPPO if many else PPO):
        def record_transition(self, **step):
            steps.append(step)
            super().record_transition(**step)

    if many:
        made = {name: parts(name) for name in env.possible_agents}
        memories = {name: x[1] for name, x in made.items()}
        agent = Noting(
            possible_agents=env.possible_agents,
            models={name: x[0] for name, x in made.items()},
            memories=memories,
            cfg=CONFIG | {f"{x}_kwargs": {name: {} for name in made} for x in PER_AGENT},
            device="cpu",
            **{f"{x}s": getattr(env, f"{x}s") for x in names},
        )
    else:
        models, memory, own = parts()
        agent = Noting(models=models, memory=memory, cfg=dict(CONFIG), device="cpu", **own)
        memories = {"": memory}
    settings = {"disable_progressbar": True, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=agent, cfg={"timesteps": STEPS, **settings}).train()
    return memories, steps


def assert_stored_as_ours(memories, steps, twin):
    def stored(name):
        own = [x.get_tensor_by_name(name) for x in memories.values()]
        return torch.stack(own, 2).flatten(1, 2).numpy()

    def infos(name):
        own = [[x["infos"].get(agent, x["infos"])[name] for agent in memories] for x in steps]
        return np.array([torch.stack(x, 1).flatten(0, 1) for x in own])

    columns = [*map(stored, ("observations", "actions", "rewards")), infos("final_obs")]
    columns += [stored("terminated"), stored("truncated")]
    absent, found = infos("absent")[..., 0], defaultdict(list)
    for step, row in np.argwhere(~absent).tolist():
        found[row].append(transition(*(x[step, row].squeeze() for x in columns)))
    # skrl bootstraps wherever "truncated" is set, so a true ending must not have it.
    ours = native(twin, STEPS, stored("actions")).items()
    assert found == {row: [(*x[:5], x[5] and not x[4]) for x in own] for row, own in ours}
    assert stored("terminated")[absent].all() and not stored("truncated")[absent].any()
    assert not stored("rewards")[absent].any()
    lengths = twin.lengths.flatten().repeat_interleave(3).numpy()
    elapsed = np.arange(STEPS)[:, None] % np.minimum(lengths, 5)
    assert (stored("states")[..., 0] == lengths).all()
    assert np.array_equal(stored("states")[..., 1], elapsed)
    assert np.array_equal(infos("final_state")[..., 1], elapsed + 1)


@pytest.mark.parametrize("kind", LIVES)
@pytest.mark.parametrize("lengths", [[[3, 7], [4, 6]], 7])
def test_mappo_stores_our_transitions(kind, lengths):
    env = to_skrl(Arena(lengths, **LIVES[kind], seed=0))
    assert_stored_as_ours(*train(env), Arena(lengths, **LIVES[kind]))


@pytest.mark.parametrize("kind", LIVES)
def test_ppo_stores_our_transitions_with_agents_as_rows(kind):
    env = to_skrl(AgentsAsBatch(Arena(**LIVES[kind], seed=0)))
    assert isinstance(env, Wrapper) and env.num_envs == 12
    assert_stored_as_ours(*train(env), Arena(**LIVES[kind]))


def test_with_one_row_the_trainer_sees_last_observations():
    _, steps = train(to_skrl(AgentsAsBatch(Arena(7, [9]))))
    assert [x["next_observations"][0, 1] for x in steps[:7]] == [1, 2, 3, 4, 5, 1, 2]
    assert [x["observations"][0, 1] for x in steps[:7]] == [0, 1, 2, 3, 4, 0, 1]
    _, steps = train(to_skrl(Arena(7)))
    assert [x["next_states"]["red_1"][0, 1] for x in steps[:7]] == [1, 2, 3, 4, 5, 1, 2]


def test_a_repeated_reset_disturbs_no_row():
    env = to_skrl(Arena([2, 3], [9, 9], masks=True))
    actions, ages = dict.fromkeys(env.agents, torch.zeros(2, 1).long()), []
    env.reset()
    for _ in range(5):
        seen, rewards, *_ = env.step(actions)
        kept = seen["red_1"].clone()
        seen["red_1"] += 9
        rewards["red_1"] += 9
        again, infos = env.reset()
        assert torch.equal(again["red_1"], kept)
        assert torch.equal(infos["red_1"]["action_mask"], legal(kept[:, 1]))
        ages.append(kept[:, 1].tolist())
    assert ages == [[1, 1], [0, 2], [1, 0], [0, 1], [1, 2]]
    assert env.render().max() == 2
    env.close()
    assert env.base_env.is_closed


def test_an_envs_own_seed_stays_unless_skrl_has_one():
    skrl.config.torch.key = 0
    seen = to_skrl(AgentsAsBatch(Arena(seed=5))).reset()[0]
    assert torch.equal(seen, Arena(seed=5).reset()["red", "observation"].flatten(0, 1))


def test_dicts_are_flattened_as_skrl_does_it():
    env = to_skrl(Nested([3]))
    env.reset()
    action = {"say": torch.tensor([[1, 2], [0, 1], [1, 0]]), "push": torch.rand(3, 2)}
    flat = flatten_tensorized_space(action)
    seen = env.step({"red_0": flat * 0, "red_1": flat})[0]["red_1"]
    seen = unflatten_tensorized_space(env.observation_space("red_1"), seen)
    assert torch.equal(seen["own"]["said"], action["say"]) and seen["step"].tolist() == [[1]] * 3
    assert torch.equal(seen["own"]["pushed"], action["push"])
    assert env.state() == {"red_0": None, "red_1": None}
    with pytest.raises(InputError, match=r"For 'red_1', 'action' must have shape \(3, 4\)"):
        env.step({"red_0": flat, "red_1": flat.T})
    with pytest.raises(InputError, match="a dict for the agents"):
        env.step({"red_0": flat})
    switches = to_skrl(Nested([3], Binary(shape=(2, 2))))
    assert switches.action_space("red_0") == spaces.MultiDiscrete([2] * 4)


def test_unlike_groups_and_single_agents():
    env = to_skrl(make("vmas/simple_tag", 2))
    seen = env.reset()[0]
    assert [x.shape for x in seen.values()] == [(2, 16)] * 3 + [(2, 14)]
    env = to_skrl(make("gymnasium/CartPole-v1", 3))
    assert env.reset()[0].shape == (3, 4) and env.state() is None and env.render().ndim == 3
    assert [x.shape for x in env.step(torch.ones(3, 1))[:4]] == [(3, 4), (3, 1), (3, 1), (3, 1)]


def test_an_env_that_cannot_draw_does_not_stop_a_trainer():
    env = to_skrl(from_gymnasium(Painter(None, modes=())))
    env.reset()
    with pytest.warns(UserWarning, match="Nothing will be drawn"):
        assert env.render() is None
