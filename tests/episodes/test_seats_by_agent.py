"""`Seats(agents_apart=True)` gives the data that whole rows give, from less arithmetic."""

import pytest
import torch
from support.bidding import Bidding, bid
from support.unlike_env import Unlike
from tensordict import assert_close
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import GRUModule

from marl_envs import Collector, InGroup, InputError, Seats, TransformedEnv, evaluate, transforms
from marl_envs.testing import CountingEnv

GROUP = "agents"


def counting(size, agents):
    lengths = 3 + torch.arange(torch.Size(size).numel()).view(size) % 5
    env = CountingEnv(lengths, agents, lifetimes=range(2, 2 + agents), respawn=True, num_actions=9)
    return TransformedEnv(env, [transforms.InitTracker(), transforms.StepCounter()])


def recurrent(width):
    gru = GRUModule(1, width, in_key="observation", out_key="features")
    head = TensorDictModule(lambda x: x.argmax(-1), ["features"], ["action"])
    return InGroup(GROUP, TensorDictSequential(gru, head))


def tally(data):
    """It reads the root, and what it wrote a step before."""
    own = data[GROUP]
    own["tally"] = own.get("tally", 0) + own["observation"] + data["step_count"][..., None]
    own["action"] = own["tally"][..., 0].long() % 9
    return data


@pytest.mark.parametrize(
    ("size", "agents"), [((), 3), ((3,), 3), ((5,), 2), ((2, 3), 4), ((4,), 1)]
)
def test_the_batches_are_those_of_whole_rows(size, agents):
    torch.manual_seed(0)
    policies, later = {"a": recurrent(3), "b": recurrent(5), "c": tally, "d": None}, recurrent(3)

    def batches(apart):
        env = counting(size, agents)
        seats = Seats(env, policies, agents_apart=apart)
        torch.manual_seed(1)
        collector = Collector(env, seats, frames_per_batch=8 * env.batch_size.numel())
        found = [collector.next()]
        seats.add("e", later)
        found.append(collector.next())
        seats.set_lineups({f"agents_{at}": [*"abce"] for at in range(agents)})
        saved = collector.state_dict()
        found += [collector.next(), collector.next()]
        collector.load_state_dict(saved)
        if size:
            env.copy_rows([0], [1])
            collector.reset(index=[])
        return [*found, collector.next()], evaluate(env, seats, 7, seed=0).seats[GROUP]

    (apart, who), (whole, expected) = batches(True), batches(False)
    assert torch.equal(who, expected)
    assert len(torch.cat([x[GROUP, "policy"].flatten() for x in whole]).unique()) >= 4
    for one, other in zip(apart, whole, strict=True):
        assert_close(one, other, atol=1e-5, rtol=0)


def test_a_policy_gets_its_own_agents_and_no_others():
    def spy(name):
        def policy(data):
            assert data["players"].shape == (len(data), 1)
            calls.append((name, data["players", "observation"][:, 0, 0].tolist()))
            return bid(0)(data)

        return policy

    env = TransformedEnv(Bidding(3, {"players": 3}, seed=0), transforms.InitTracker())
    calls, seats = [], Seats(env, {x: spy(x) for x in "abc"}, record=(), agents_apart=True)
    steps = env.rollout(12, seats, break_when_any_done=False)["players"].unbind(1)
    assert calls == [
        (name, step["observation"][own][:, 0].tolist())
        for step in steps
        for at, name in enumerate("abc")
        if (own := step["policy"][..., 0] == at).any()
    ]


def test_what_belongs_to_no_single_agent_is_refused():
    def at_root(data):
        return bid(0)(data).set("value", torch.zeros(len(data), 1))

    env = TransformedEnv(Bidding(2), transforms.InitTracker())
    with pytest.raises(InputError, match="'a' wrote 'value', which is no single agent's"):
        env.rollout(2, Seats(env, {"a": at_root}, agents_apart=True))
    with pytest.raises(IndexError) as caught:
        env.rollout(2, Seats(env, {"a": lambda x: x["players"][:, 1]}, agents_apart=True))
    assert "the policy 'a'. agents_apart=True gives it groups of one" in caught.value.__notes__[-1]
    for other in Bidding(2, {"red": 2, "blue": 2}), Unlike([2, 3]):
        with pytest.raises(InputError, match="needs an env with one group"):
            Seats(other, {"a": None}, agents_apart=True)
