"""Each policy's results and memory stay its own, and each figure is of the reward asked for."""

import itertools
import warnings

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, TensorDictPrimer
from torchrl.modules import ConsistentDropoutModule, OrnsteinUhlenbeckProcessModule

from marl_envs import (
    Collector,
    Group,
    InputError,
    MultiAgentEnv,
    Seats,
    TransformedEnv,
    collect_episodes,
    cross_play,
    evaluate,
    make,
    transforms,
)


class Pay(MultiAgentEnv):
    """Four steps, in which each agent sees its row's option and is paid its action."""

    def __init__(self, sizes, max_steps=4, **settings):
        groups = {x: Group(n, Unbounded(1), Bounded(-99, 99, (1,))) for x, n in sizes.items()}
        super().__init__(groups, 4, max_steps=max_steps, options={"seen": 1.0}, **settings)
        self.sizes = sizes

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {name: {"reward": x[..., 0]} for name, x in actions.items()}

    def observe(self):
        seen = self.options["seen"].view(4, 1, 1)
        return {name: seen.expand(4, n, 1) for name, n in self.sizes.items()}


def times(factor, *groups):
    return TensorDictSequential(
        *(
            TensorDictModule(
                lambda x: (factor * x, -factor * x),
                [(name, "observation")],
                [(name, "action"), (name, "score")],
            )
            for name in groups
        )
    )


@pytest.mark.parametrize("seated", [False, True])
def test_no_part_of_a_dict_replaces_another_groups_results(seated):
    env = Pay({"red": 1, "blue": 2, "green": 1})
    parts = {"red": times(1, *env.sizes), "green": env.rand_action, "blue": times(2, *env.sizes)}
    returns = evaluate(env, Seats(env, {"a": parts}) if seated else parts, 4).returns
    assert (returns["red"] == 4).all() and (returns["blue"] == 8).all()
    assert len(returns["green"].unique()) == 4


@pytest.mark.parametrize("copies", [False, True])
def test_a_part_that_declares_no_keys_keeps_its_results_and_its_memory(copies):
    def counts(by):
        def act(data):
            data = data.clone() if copies else data
            for name in "red", "blue":
                data[name, "action"] = data["next", name, "h"] = data[name, "h"] + by
                data[name, "score"] = -data[name, "action"]
            return data

        return act

    memory = {x: Composite(h=Unbounded((4, 1, 1)), shape=(4, 1)) for x in ("red", "blue")}
    env = TransformedEnv(
        Pay({"red": 1, "blue": 1}), TensorDictPrimer(Composite(memory, shape=(4,)))
    )
    data = collect_episodes(env, {"red": counts(1), "blue": counts(10)}, 4)[0]
    assert data["red", "action"].flatten().tolist() == [1, 2, 3, 4]
    assert data["red", "score"].flatten().tolist() == [-1, -2, -3, -4]
    assert data["blue", "action"].flatten().tolist() == [10, 20, 30, 40]


class Squads(EnvBase):
    """Two squads that act, each with three units that act. It ends after one step."""

    def __init__(self):
        super().__init__(batch_size=())

        def tree(name, spec, *last):
            units = Composite({name: spec((2, 3, *last))}, shape=(2, 3))
            return Composite(squad=Composite({name: spec((2, *last)), "unit": units}, shape=(2,)))

        self.full_observation_spec = tree("observation", Unbounded, 1)
        self.full_action_spec = tree("action", lambda shape: Categorical(99, shape))
        self.full_reward_spec = tree("reward", Unbounded, 1)
        self.full_done_spec = tree("done", lambda x: Categorical(2, x, dtype=torch.bool), 1)

    def _set_seed(self, seed):
        pass

    def _reset(self, data=None):
        return self.full_observation_spec.zero()

    def _step(self, data):
        ended = self.full_done_spec.zero().apply(torch.logical_not)
        return self._reset().update(self.full_reward_spec.zero()).update(ended)


def test_a_random_group_leaves_a_group_inside_it_to_its_policy():
    key = "squad", "unit", "action"
    parts = {key[:2]: lambda data: data.set(key, torch.full((2, 3), 7))}
    data = collect_episodes(TransformedEnv(Squads()), parts, 3, seed=0)
    assert (data[key] == 7).all() and len(data["squad", "action"].unique()) > 1


def test_a_group_that_a_dict_leaves_out_acts_at_random():
    env = Pay({"red": 1, "blue": 1})
    returns = evaluate(env, {"red": times(1, "red", "blue")}, 4).returns
    assert (returns["red"] == 4).all() and len(returns["blue"].unique()) == 4


def test_a_part_may_leave_other_entries_in_an_earlier_parts_group():
    def leader(data):
        goal = data.get(("red", "goal"), torch.zeros(4, 1, 1)) + 1
        return times(1, "blue")(data).set(("red", "goal"), goal)

    parts = {"red": times(2, "red"), "blue": leader}
    data = collect_episodes(Pay({"red": 1, "blue": 1}), parts, 4)
    assert data["red", "goal"][0].flatten().tolist() == [1, 2, 3, 4]
    parts["blue"] = times(1, "red", "blue")
    assert (collect_episodes(Pay({"red": 1, "blue": 1}), parts, 4)["red", "score"] == -2).all()


def test_a_dict_by_agent_is_warned_of():
    with pytest.warns(UserWarning, match="goes by group"):
        Seats(Pay({"g": 2}), {"a": {"g_0": times(1, "g"), "g_1": times(2, "g")}})


def test_a_module_gets_back_a_memory_that_it_does_not_list():
    def actions(seated):
        env = Pay({"g": 2}, max_steps=30).append_transform(transforms.InitTracker())
        noise = OrnsteinUhlenbeckProcessModule(
            Bounded(-99, 99, (2, 1)), action_key=("g", "action"), safe=False
        )
        policy = TensorDictSequential(times(0, "g"), noise)
        collector = Collector(
            env, Seats(env, {"p": policy}) if seated else policy, frames_per_batch=80
        )
        collector.reset()
        torch.manual_seed(0)
        return (
            collector.next()["g", "action"].diff(dim=1).std()
            / collector.next()["g", "action"].std()
        )

    assert actions(True) < 0.5 and actions(False) < 0.5  # White noise gives 1.4.


def test_a_primers_default_and_a_root_memory_of_two_policies_are_not_lost_silently():
    keys = ["observation", "keep"], ["x", "keep"]
    with pytest.warns(UserWarning, match="ConsistentDropoutModule starts at 0"):
        transforms.RecurrentState(ConsistentDropoutModule(0.1, *keys, input_shape=(3,)))
    with warnings.catch_warnings(action="error"):
        transforms.RecurrentState(ConsistentDropoutModule(0.1, *keys, input_shape=(3,)).eval())
    primer = TensorDictPrimer(Composite(h=Unbounded((4, 1)), shape=(4,)))
    counts = TensorDictSequential(
        times(1, "g"), TensorDictModule(torch.exp, ["h"], [("next", "h")])
    )
    with pytest.raises(InputError, match="one for a whole row"):
        cross_play(Pay({"g": 2}).append_transform(primer), {"a": counts, "b": counts}, 2)


def test_a_frozen_step_is_no_policys():
    env = Pay({"g": 1}).append_transform(transforms.InitTracker())
    seats, moves = Seats(env, {"a": times(1, "g")}), torch.tensor([[True], [False], [True], [True]])
    data = env.step(seats(env.reset()).set("_step", moves))
    assert torch.equal(seats.steps_of("a", data)[:, 0], moves)


def test_cross_play_compares_the_teams_reward_if_asked():
    class Team(Pay):
        def on_step(self, actions):
            return {"reward": actions["g"].sum((1, 2)), "g": {"reward": 0}}

    env, policies = Team({"g": 2}, reward=Unbounded(1)), {"a": times(1, "g"), "b": times(2, "g")}
    with pytest.warns(UserWarning, match="team_reward=True"):
        cross_play(env, policies, 4)
    table = cross_play(env, policies, 4, team_reward=True).table
    assert [[table[x][y].mean for y in "ab"] for x in "ab"] == [[8, 12], [12, 16]]
    with pytest.raises(InputError, match="no reward at its root"):
        cross_play(Pay({"g": 2}), policies, 4, team_reward=True)


def test_options_by_row_are_the_same_for_every_pairing():
    policies = {"a": times(1, "g"), "b": times(1, "g")}
    table = cross_play(Pay({"g": 2}), policies, 6, options={"seen": [1, 2, 3, 40]}).table
    expected = 4 * (1 + 2 + 3 + 40 + 1 + 2) / 6
    assert [table[x][y].mean for x in "ab" for y in "ab"] == pytest.approx([expected] * 4)


def test_a_policy_under_another_groups_name_is_refused():
    blue = TensorDictModule(
        lambda x: x.new_zeros(x.shape[:2]).long(), [("blue", "observation")], [("blue", "action")]
    )
    env = make("arena/skirmish", 2, max_steps=2)
    with pytest.raises(InputError, match="no action of 'red'"):
        evaluate(env, {"red": blue}, 2)
    assert evaluate(env, {"blue": blue}, 2).episodes == 2


def writing(key):
    return lambda data: data.set(key, torch.ones(4, 2, 1))


@pytest.mark.parametrize("play", [evaluate, collect_episodes])
@pytest.mark.parametrize(
    "policies",
    [
        {"a": writing(("b", "action"))},
        {"a": writing(("a", "actions"))},
        {"a": writing("action")},
        {"a": lambda data: data.copy()},
        {"a": TensorDictModule(lambda x: x, [("a", "observation")], [("a", "logits")])},
        {"a": writing(("b", "action")), "b": lambda data: times(1, "a")(times(1, "b")(data))},
    ],
)
def test_a_policy_that_never_writes_its_groups_action_gets_a_warning(play, policies):
    with pytest.warns(UserWarning, match=r"for 'a' never wrote \('a', 'action'\)") as caught:
        play(Pay({"a": 2, "b": 2}), policies, episodes=6)
    assert len(caught) == 1


def now_and_then():
    calls = itertools.count()
    return lambda data: writing(("a", "action"))(data) if next(calls) == 2 else data


def the_same_in_place(data):
    data["a", "action"].add_(0)
    return data


def through_numpy(data):
    actions = data["a", "action"].numpy()
    actions[:] = actions == 0
    return data


@pytest.mark.parametrize(
    "policy",
    [
        now_and_then(),
        the_same_in_place,
        through_numpy,
        lambda data: writing(("a", "action"))(data.empty()),
        lambda data: writing(("a", "action"))(data).empty(),
    ],
)
def test_any_write_of_the_action_counts(policy):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert evaluate(Pay({"a": 2, "b": 2}), {"a": policy}, 6).episodes == 6


def test_a_joint_policy_may_write_one_tensor_again_and_again():
    ones = torch.ones(4, 2, 1)

    def joint(data):
        return data.set(("a", "action"), ones).set(("b", "action"), ones)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert evaluate(Pay({"a": 2, "b": 2}), {"a": joint, "b": joint}, 6).episodes == 6


def test_a_policy_that_writes_to_its_flags_changes_no_figure():
    def first_legal(data):
        return data.set(("player", "action"), data["player", "action_mask"].int().argmax(-1))

    def in_place(data):
        data["player", "alive"].logical_and_(data["player", "acting"])
        return first_legal(data)

    env = make("games/connect_four", 3)
    spoilt, right = (evaluate(env, x, 7) for x in (in_place, first_legal))
    assert spoilt.returns["player"].tolist() == [[1, -1]] * 7
    assert spoilt.to_dict() == right.to_dict()
