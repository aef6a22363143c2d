"""Groups whose entries differ in more than their size, under `PaddedAgents`."""

import pytest
import torch
from support.authored_envs import Scripted
from support.two_teams import TwoTeams
from torchrl.data import Binary, Categorical, Unbounded
from torchrl.envs import RenameTransform, StepCounter

from marl_envs import (
    EpisodeStats,
    Group,
    InputError,
    PaddedAgents,
    Seats,
    SerialEnv,
    TransformedEnv,
    check_env,
    evaluate,
)

ONE, CHOICE = Unbounded(1), Categorical(2)


def two(red, blue, seen=None, step=None):
    seen = seen or {"red": 0, "blue": 0}
    return Scripted({"red": red, "blue": blue}, step, lambda env: seen, max_steps=2)


def test_a_tensor_beside_a_dict_is_refused_until_one_is_renamed():
    def env():
        groups = Group(2, ONE, CHOICE), Group(1, {"x": ONE}, CHOICE)
        return two(*groups, {"red": 3, "blue": {"observation": {"x": 7}}})

    with pytest.raises(InputError, match=r"'observation' is a tensor for some .*RenameTransform"):
        PaddedAgents(env())
    rename = RenameTransform([("red", "observation")], [("red", "seen")])
    agents = PaddedAgents(TransformedEnv(env(), rename)).reset()["agents"][0]
    assert agents["seen"].flatten().tolist() == [3, 3, 0]
    assert agents["observation", "x"].flatten().tolist() == [0, 0, 7]
    with pytest.raises(InputError, match="'action' is a tensor for some"):
        PaddedAgents(two(Group(2, ONE, CHOICE), Group(1, ONE, {"move": CHOICE})))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(),
        lambda make: PaddedAgents(make()),
        lambda make: SerialEnv(2, make),
        lambda make: TransformedEnv(make(), StepCounter()),
    ],
)
def test_padding_is_left_out_of_the_means_of_infos(wrap):
    red = Group(2, ONE, CHOICE, info={"hp": ONE, "at": Unbounded(2)})
    blue = Group(3, ONE, CHOICE, info={"at": ONE})
    seen = {
        "red": {"observation": 0, "info": {"hp": 6, "at": 10}},
        "blue": {"observation": 0, "info": {"at": 20}},
    }
    env = wrap(lambda: PaddedAgents(two(red, blue, seen)))
    right = {"agents/hp": 6, "agents/at[0]": 16, "agents/at[1]": 10}
    assert {name: x.mean for name, x in evaluate(env, episodes=10).info.items()} == right
    figures = EpisodeStats(env)(env.rollout(4, break_when_any_done=False))
    assert {name: figures[f"info/{name}"] for name in right} == right


def test_agents_of_one_name_keep_their_own_figures_and_seats():
    def env():
        groups = (Group(2, ONE, CHOICE, names=["p", other]) for other in "qr")
        pay = {"red": torch.tensor([[1.0, 2.0]] * 5), "blue": torch.tensor([[3.0, 4.0]] * 5)}
        return two(*groups, step=lambda env: {name: {"reward": x} for name, x in pay.items()})

    agents = evaluate(PaddedAgents(env()), episodes=5).groups["agents"].agents
    returns = {name: x.episode_return.mean for name, x in agents.items()}
    assert returns == {"red/p": 2, "q": 4, "blue/p": 6, "r": 8}
    policies = {"x": None, "y": None}
    with pytest.warns(UserWarning, match="Several agents are named 'p'. This means 'red/p'"):
        Seats(env(), policies, {"red": "x", "blue": "x", "p": "y"})
    seats = Seats(own := env(), policies, {"red": "x", "blue/p": "y", "r": "x"})
    assert evaluate(own, seats, episodes=5).seats["blue"].tolist() == [[1, 0]] * 5


def test_binary_actions_are_padded():
    def env():
        return PaddedAgents(two(Group(2, ONE, Binary(3)), Group(1, ONE, Binary(4))))

    check_env(env)
    own = env()
    given = own.rollout(1)["agents", "action"][:, 0]
    assert torch.equal(own.base_env.actions["red"], given[:, :2, :3]) and given.max() == 1
    with pytest.raises(InputError, match="all Binary"):
        PaddedAgents(two(Group(2, ONE, Binary(3)), Group(1, ONE, Unbounded(3, dtype=torch.int8))))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_each_element_of_a_choice_has_its_own_mask(size):
    red = Group(2, ONE, Categorical(3, (size,)), action_mask=True)
    legal = torch.tensor([False, True, True]).expand(5, 2, size, 3).squeeze(2)
    seen = {"red": {"observation": 0, "action_mask": legal}, "blue": 0}
    env = PaddedAgents(two(red, Group(1, ONE, Categorical(4, (3,))), seen))
    data = env.rollout(8, break_when_any_done=False)["agents"]
    own = [[0, 1, 1, 0]] * size + [[0, 0, 0, 0]] * (3 - size)
    assert data["action_mask"][0, 0].int().tolist() == [own, own, [[1] * 4] * 3]
    assert data["action"][:, :, :2, :size].unique().tolist() == [1, 2]


@pytest.mark.parametrize("other", [Unbounded((1, 2)), Unbounded(2, dtype=torch.float64)])
def test_agents_that_torchrl_cannot_stack_are_refused(other):
    with pytest.raises(InputError, match=r"'red', 'observation'.* differ in dtype or in their"):
        Scripted({"red": Group(2, [Unbounded(2), other], CHOICE)})


def test_the_elements_of_a_choice_share_the_paddings_mask():
    env = PaddedAgents(
        two(Group(2, ONE, Categorical(2, (2,))), Group(1, ONE, Categorical(4, (2,))))
    )
    data = env.rollout(30, break_when_any_done=False)["agents"]
    assert data["action_mask"][0, 0].int().tolist() == [[1, 1, 0, 0]] * 2 + [[1] * 4]
    assert data["action"].amax((0, 1)).tolist() == [[1, 1], [1, 1], [3, 3]]
    assert (data["action"][..., 0] != data["action"][..., 1]).any()


def test_a_group_whose_reward_has_another_name_gets_a_warning():
    env = TwoTeams({"red": [2, 3], "blue": [4]})
    with pytest.warns(UserWarning, match="'pay'.* isn't called 'reward'"):
        PaddedAgents(TransformedEnv(env, RenameTransform([("red", "reward")], [("red", "pay")])))
