"""Text and other objects in episodes, lives, seats, padding and collectors."""

import pytest
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict
from torchrl.data import Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase

from marl_envs import (
    Collector,
    FlatBatch,
    PaddedAgents,
    Seats,
    SerialEnv,
    TransformedEnv,
    collect_episodes,
    split_lives,
)
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker

ROLL = {"break_when_any_done": False}


class Chat(EnvBase):
    """Its text is its name and the time. Only the two agents of "red" say anything."""

    def __init__(self, name, length):
        super().__init__()
        self.name, self.length, self.time = name, length, 0

        def groups(spec, **red):
            return Composite(
                red=Composite({**spec(2), **red}, shape=(2,)), blue=Composite(spec(1), shape=(1,))
            )

        seen = groups(lambda n: {"observation": Unbounded((n, 1))}, say=NonTensor(shape=(2,)))
        self.observation_spec = seen.set("text", NonTensor(shape=()))
        chosen = groups(lambda n: {"action": Categorical(3, (n,))}, reply=NonTensor(shape=(2,)))
        self.full_action_spec = chosen
        self.full_reward_spec = groups(lambda n: {"reward": Unbounded((n, 1))})
        self.done_spec = Categorical(2, (1,), dtype=torch.bool)

    def _data(self, replies):
        text, over = f"{self.name}{self.time}", torch.tensor([self.time >= self.length])
        data = TensorDict(text=text, done=over, terminated=over.clone())
        for group, n in ("red", 2), ("blue", 1):
            data[group] = TensorDict(observation=torch.zeros(n, 1), batch_size=[n])
        return data.set(("red", "say"), NonTensorStack(*(f"{text}{x}" for x in replies)))

    def _reset(self, tensordict=None):
        self.time = 0
        return self._data("ab")

    def _step(self, tensordict):
        self.time += 1
        replies = tensordict.get(("red", "reply")).tolist()
        return self._data(replies).update(self.full_reward_spec.zero())

    def _set_seed(self, seed):
        pass


def chats():
    return SerialEnv(2, Chat, [{"name": "x", "length": 3}, {"name": "y", "length": 1}])


def stack(texts):
    return NonTensorStack(*(stack(x) if isinstance(x, list) else x for x in texts))


def replying(*replies):
    def policy(data):
        for group, n in ("red", 2), ("blue", 1):
            data[group, "action"] = torch.zeros(len(data), n, dtype=torch.long)
        return data.set(("red", "reply"), stack([list(replies)] * len(data)))

    return policy


def text(data, *key):
    return data.get(key).tolist()


def test_the_padding_of_episodes_is_blank():
    def policy(data):
        nested = TensorDict(one=torch.ones(2), note=stack(["p", "q"]), batch_size=[2])
        return replying("a", "b")(data).set("nested", nested)

    data = collect_episodes(chats(), policy, episodes=2)
    assert text(data, "text") == [["x0", "x1", "x2"], ["y0", "", ""]]
    assert text(data, "next", "red", "say")[1] == [["y1a", "y1b"], ["", ""], ["", ""]]
    assert text(data, "nested", "note") == [["p"] * 3, ["q", "", ""]]
    assert data["nested", "one"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_lives_have_their_own_text_and_the_roots():
    lives = split_lives(chats().rollout(3, replying("c", "d"), **ROLL), "red")
    said = [["x0a", "x1c", "x2c"], ["x0b", "x1d", "x2d"]]
    assert text(lives, "say") == said + [[f"y0{x}", "", ""] for x in "aaabbb"]
    assert text(lives, "next", "text") == [["x1", "x2", "x3"]] * 2 + [["y1", "", ""]] * 6


def test_padded_agents_say_and_hear_their_own_text():
    def policy(data):
        data["agents", "action"] = torch.zeros(2, 3, dtype=torch.long)
        return data.set(("agents", "reply"), stack([[*"cde"], [*"fgh"]]))

    env = PaddedAgents(chats())
    said = text(env.rollout(1, policy), "next", "agents", "say")
    names = env.group_map["agents"]
    at = [names.index("red_0"), names.index("red_1")]
    assert [[row[0][x] for x in at] for row in said] == [
        [f"{start}{replies[x]}" for x in at] for start, replies in (("x1", "cde"), ("y1", "fgh"))
    ]
    assert [row[0][names.index("blue_0")] for row in said] == ["", ""]


def test_each_seat_gives_its_own_policys_text():
    env = TransformedEnv(chats(), InitTracker())
    policies = {"p": replying("p0", "p1"), "q": replying("q0", "q1")}
    seats = Seats(env, policies, {"red_0": "q", "red_1": "p", "blue": "p"})
    said = text(env.rollout(2, seats, **ROLL), "next", "red", "say")
    assert said == [[["x1q0", "x1p1"], ["x2q0", "x2p1"]], [["y1q0", "y1p1"]] * 2]


@pytest.mark.parametrize("apart", [False, True])
def test_a_seated_policy_reads_the_callers_text_and_is_told_that_its_notes_are_dropped(apart):
    def policy(data):
        prompts.extend(text(data, "prompt"))
        data["agents", "action"] = torch.zeros(data["agents"].shape, dtype=torch.long)
        return data.set_non_tensor("note", "mine")

    env, prompts = TransformedEnv(CountingEnv([2, 3], 2), InitTracker()), []
    data = env.reset().set("prompt", stack(["go", "stop"]))
    with pytest.warns(UserWarning, match="wrote 'note', which is no tensor") as caught:
        data = Seats(env, {"p": policy}, agents_apart=apart)(data)
    assert prompts == (["go", "go", "stop", "stop"] if apart else ["go", "stop"])
    assert len(caught) == 1 and "note" not in data and text(data, "prompt") == ["go", "stop"]


@pytest.mark.parametrize("sizes", [(1, 1), (3, 1)])
def test_a_policys_lazy_stack_is_padded_with_zeros(sizes):
    def policy(data):
        parts = (
            TensorDict(x=torch.full((2, size), x), batch_size=[2])
            for x, size in zip((1, 2), sizes, strict=True)
        )
        data["own"] = LazyStackedTensorDict(*parts, stack_dim=1)
        return data.set(("agents", "action"), torch.zeros(2, 1, dtype=torch.long))

    own = collect_episodes(CountingEnv([3, 1]), policy, episodes=2)["own"]
    assert own[..., 1]["x"].sum(-1).tolist() == [[2, 2, 2], [2, 0, 0]]


@pytest.mark.parametrize("wrap", [lambda env: env, FlatBatch])
def test_a_text_env_may_be_reset_between_batches(wrap):
    env = wrap(chats())
    collector = Collector(env, replying("a", "b"), frames_per_batch=4)
    next(iter(collector))
    env.reset_rows([0])
    assert text(next(iter(collector)), "text") == [["x0", "x1"], ["y0", "y0"]]
