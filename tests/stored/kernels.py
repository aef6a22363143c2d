"""Users' compiled envs. Stored samples depend on every name and every draw here."""

import numpy as np
from torchrl.data import Bounded, Categorical, MultiCategorical, Unbounded

from marl_envs import Group, KernelEnv


class Teams(KernelEnv):
    """Nested groups with dict specs. Scouts respawn at once, guards when told; blue joins late."""

    def __init__(self, batch_size=(), **settings):
        seen = {"age": Unbounded(1), "luck": Unbounded(2)}
        does = {"pick": Categorical(4), "push": Bounded(-1, 1, (2,))}
        super().__init__(
            {
                ("red", "scouts"): Group(3, seen, does, respawn=True),
                ("red", "guards"): Group(2, Unbounded(2), Categorical(2), respawn=True),
                "blue": Group(3, Unbounded(2), Categorical(3), joins_late=True, info=Unbounded(1)),
            },
            batch_size,
            variables={"age": np.zeros(3), "luck": np.zeros(5), "length": 0, "total": 0},
            constants={"risk": [0.1, 0.3, 0.5]},
            flags=[
                "terminated",
                "truncated",
                ("red", "scouts", "terminated"),
                ("red", "guards", "truncated"),
                ("red", "guards", "spawn"),
                ("blue", "terminated"),
                ("blue", "spawn"),
            ],
            state=Unbounded(4),
            options={"bonus": 0.5, "offset": [0.0, 1.0]},
            **settings,
        )

    @staticmethod
    def on_reset(row):
        row.length = row.random.integers(2, 13)
        row.luck[0] = row.random.normal(row.options.offset[1], 2.0)
        row.blue.alive[1] = row.random.uniform() < 0.5
        row.blue.alive[2] = False

    @staticmethod
    def on_spawn(row):
        for i in range(3):
            if row.red.scouts.spawn[i]:
                row.age[i] = 0
                row.luck[i] = row.random.uniform()
            if row.blue.spawn[i]:
                row.total += row.random.integers(1, 5) + row.blue.alive[0]
        for i in range(2):
            if row.red.guards.spawn[i]:
                row.luck[3 + i] = row.random.normal() + row.steps

    @staticmethod
    def on_step(row):
        scouts, guards, blue = row.red.scouts, row.red.guards, row.blue
        for i in range(3):
            row.age[i] += 1
            scouts.reward[i] = scouts.action.pick[i] + scouts.action.push[i, 1] + row.options.bonus
            scouts.terminated[i] = row.random.uniform() < row.risk[i]
            row.total += blue.action[i]
            blue.reward[i] = row.total + blue.alive[i]
            blue.terminated[i] = row.random.uniform() < 0.15
            blue.spawn[i] = row.random.uniform() < 0.4
        for i in range(2):
            guards.reward[i] = guards.action[i] + row.luck[3 + i]
            guards.truncated[i] = row.random.uniform() < 0.3
            guards.spawn[i] = (row.steps + i) % 3 == 0
        row.terminated = row.steps >= row.length
        row.truncated = row.random.uniform() < 0.05

    @staticmethod
    def observe(row):
        seen = row.red.scouts.observation
        for i in range(3):
            seen.age[i, 0] = row.age[i]
            seen.luck[i, 0] = row.random.normal()
            seen.luck[i, 1] = row.luck[i]
            row.blue.observation[i, 0] = row.total
            row.blue.observation[i, 1] = row.red.scouts.alive[i]
            row.blue.info[i, 0] = row.options.offset[0] + row.steps
        for i in range(2):
            row.red.guards.observation[i, 0] = row.luck[3 + i]
            row.red.guards.observation[i, 1] = row.random.uniform(-1.0, 1.0)
        row.state[0] = row.length
        row.state[1] = row.red.scouts.alive[0] + 2 * row.red.guards.alive[1] + 4 * row.blue.alive[2]
        row.state[2] = row.random.uniform()
        row.state[3] = row.total


class Cards(KernelEnv):
    """Three players take turns, with action masks, and may drop out."""

    def __init__(self, batch_size=(), **settings):
        players = Group(3, Unbounded(2), Categorical(4), takes_turns=True, action_mask=True)
        super().__init__(
            {"players": players},
            batch_size,
            variables={"turn": 0, "pile": np.zeros(3, np.int32), "barred": np.int8(0)},
            flags=[("players", "terminated"), ("players", "truncated")],
            options={"goal": 5},
            **settings,
        )

    @staticmethod
    def on_reset(row):
        row.turn = row.random.integers(0, 3)

    @staticmethod
    def on_step(row):
        players = row.players
        for i in range(3):
            row.pile[i] += players.action[i] + players.acting[i]
            players.reward[i] = row.pile[i] - row.pile[row.turn] + 0.5
            players.terminated[i] = row.pile[i] >= row.options.goal
            players.truncated[i] = row.random.uniform() < 0.08
        row.barred = row.random.integers(0, 4)
        row.turn = (row.turn + 1) % 3

    @staticmethod
    def observe(row):
        row.players.acting[row.turn] = True
        for i in range(3):
            row.players.observation[i, 0] = row.pile[i]
            row.players.observation[i, 1] = row.random.uniform()
            for card in range(4):
                row.players.action_mask[i, card] = card != row.barred


class Hunt(KernelEnv):
    """No root flag, so `ends_when` decides. Hunters respawn, and prey don't."""

    def __init__(self, batch_size=(), **settings):
        super().__init__(
            {
                "hunters": Group(2, Unbounded(2), MultiCategorical([3, 2]), respawn=True),
                "prey": Group(2, Unbounded(1), Bounded(0.5, 2.0, (1,))),
            },
            batch_size,
            variables={"place": np.zeros((2, 2), np.float32), "lucky": False},
            constants={"risk": 0.2},
            flags=[("hunters", "terminated"), ("prey", "terminated"), ("prey", "truncated")],
            **settings,
        )

    @staticmethod
    def on_reset(row):
        row.lucky = row.random.uniform() < 0.5
        for i in range(2):
            row.place[1, i] = row.random.uniform(-2.0, 2.0)

    @staticmethod
    def on_spawn(row):
        for i in range(2):
            if row.hunters.spawn[i]:
                row.place[0, i] = row.random.normal(5.0, 0.1)

    @staticmethod
    def on_step(row):
        for i in range(2):
            row.place[0, i] += row.hunters.action[i, 0] - row.hunters.action[i, 1]
            row.place[1, i] += row.prey.action[i, 0]
            row.hunters.reward[i] = row.place[0, i] - row.place[1, i]
            row.prey.reward[i] = 1 + row.lucky
            row.hunters.terminated[i] = row.random.uniform() < row.risk
            row.prey.terminated[i] = row.random.uniform() < row.risk
            row.prey.truncated[i] = row.random.uniform() < 0.1

    @staticmethod
    def observe(row):
        for i in range(2):
            if row.hunters.wanted[i]:
                row.hunters.observation[i, 0] = row.place[0, i]
                row.hunters.observation[i, 1] = row.place[0, 1 - i]
            row.prey.observation[i, 0] = row.place[1, i]
