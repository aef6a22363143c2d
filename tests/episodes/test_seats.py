"""`Seats`: who plays, what each policy sees and remembers, and what the data says of it."""

import pickle
from copy import deepcopy

import pytest
import torch
import torchrl.collectors
from support import TwoAgentEnv, run, same
from support.actors import actor
from support.bidding import Bidding, bid
from support.collected import greedy
from support.game_env import Game
from support.raid_env import Raid
from support.unlike_env import Unlike
from tensordict import assert_close
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import GRUModule

from marl_envs import (
    Collector,
    EpisodeStats,
    InGroup,
    InputError,
    Seats,
    SerialEnv,
    TransformedEnv,
    collect_episodes,
    evaluate,
    make,
    split_lives,
    transforms,
)
from marl_envs.testing import CountingEnv

WHO, ACTION = ("players", "policy"), ("players", "action")
THREE = {name: bid(at) for at, name in enumerate("abc")}


def tracked(env):
    return TransformedEnv(env, transforms.InitTracker())


def rollout(env, policy, steps):
    return env.rollout(steps, policy, break_when_any_done=False)


@pytest.mark.parametrize("size", [(), (2,), (2, 2), (5,)])
def test_a_seat_has_one_policy_for_an_episode_and_the_data_says_which(size):
    env = tracked(Bidding(size, seed=0))
    data = rollout(env, Seats(env, THREE), 40).reshape(-1, 40)
    who = data[WHO].squeeze(-1)
    assert torch.equal(who, data[ACTION]) and who.unique().tolist() == [0, 1, 2]
    changed = (who[:, 1:] != who[:, :-1]).any(-1)
    assert changed.any() and data["next", "done"][:, :-1, 0][changed].all()
    assert (who[..., 0] != who[..., 1]).any()


def test_the_draw_follows_from_the_seed_and_the_episode_alone():
    def lineups(rows, env_seed, seed=0):
        env = tracked(Bidding(rows, seed=env_seed))
        torch.manual_seed(env_seed)
        data = rollout(env, Seats(env, THREE, seed=seed), 48 // rows)
        by_row = [row[WHO][row["is_init"][:, 0]][: 12 // rows] for row in data]
        return torch.stack(by_row, 1).reshape(12, 2)  # Row r's k-th episode is k * rows + r.

    assert torch.equal(lineups(2, 0), lineups(3, 1))
    assert not torch.equal(lineups(2, 0), lineups(2, 0, seed=1))

    seats = Seats(Bidding(1), THREE)
    seeded = [evaluate(Bidding(rows), seats, 12, seed=4).seats["players"] for rows in (1, 5, 20)]
    seeded.append(collect_episodes(Bidding(3), seats, 12, seed=4)[WHO][:, 0, :, 0])
    assert all(torch.equal(x, seeded[0]) for x in seeded)
    unseeded = [evaluate(Bidding(4), seats, 12).seats["players"] for _ in range(2)]
    assert not torch.equal(*unseeded)


def test_lineups_groups_and_weights():
    env = Bidding(500, {"red": 2, "blue": 3})
    policies = {name: bid(at, "red", "blue") for at, name in enumerate("abc")}
    lineups = [
        {"red": "a", "blue_2": "a", "blue": {"b": 3, "c": torch.tensor(1.0), "a": 0}},
        {"red": ["b", "c"], "blue": "a"},
    ]
    seats = evaluate(env, Seats(env, policies, lineups), 2000, seed=0).seats
    found, counts = torch.cat([seats["red"], seats["blue"]], 1).unique(dim=0, return_counts=True)
    assert found.tolist() == [[0, 0, 1, 1, 0], [0, 0, 2, 2, 0], [1, 1, 0, 0, 0], [2, 2, 0, 0, 0]]
    assert (counts / 2000).tolist() == pytest.approx([0.375, 0.125, 0.25, 0.25], abs=0.035)
    seats = evaluate(env, Seats(env, policies), 500, seed=0).seats
    assert len(torch.cat([seats["red"], seats["blue"]], 1).unique(dim=0)) == 9


def test_each_policy_runs_once_a_step_on_its_own_rows_and_sees_no_others_outputs():
    def spy(name):
        def policy(data):
            assert not {ACTION, WHO} & set(data.keys(True))
            calls.append((name, data["players", "observation"][:, 0, 0].tolist()))
            return THREE[name](data)

        return policy

    env, calls = tracked(Bidding(4, seed=0)), []
    data = rollout(env, Seats(env, {name: spy(name) for name in THREE}, record=()), 12)
    expected = [
        (name, step["players", "observation"][rows, 0, 0].tolist())
        for step in data.unbind(1)
        for at, name in enumerate(THREE)
        if (rows := (step[WHO] == at).any(1)[:, 0]).any()
    ]
    assert calls == expected and len(calls) < 36


class Sign(torch.nn.Module):
    def forward(self, features):
        return (features[..., 0] > 0).long()


def recurrent(size):
    gru = GRUModule(1, size, in_key="observation", out_key="features")
    head = TensorDictModule(Sign(), ["features"], ["action"])
    return InGroup("agents", TensorDictSequential(gru, head))


@pytest.mark.parametrize("sizes", [(3, 3), (3, 5)])
def test_recurrent_states_are_kept_apart_and_start_afresh_with_each_life(sizes):
    def env(*more):
        inner = CountingEnv([3, 7, 4], 2, lifetimes=[2, 9], respawn=True)
        return TransformedEnv(inner, [transforms.InitTracker(), *more])

    policies = {"a": recurrent(sizes[0]), "b": recurrent(sizes[1])}
    shared = env()
    seats = Seats(shared, policies)
    with torch.no_grad():
        data = torch.cat(
            list(map(deepcopy, Collector(shared, seats, frames_per_batch=15, total_frames=60))), 1
        )
    for at, (name, policy) in enumerate(policies.items()):
        # Actions have no effect here, so the policy sees the same when it plays alone.
        alone = rollout(env(transforms.RecurrentState(policy)), policy, 20)
        mine, suffix = seats.steps_of(name, data)[..., 0], "_b" if sizes[at] != 3 else ""
        assert 20 < mine.sum() < 100
        for *path, key in (
            ("agents", "features"),
            ("agents", "recurrent_state"),
            ("next", "agents", "recurrent_state"),
        ):
            torch.testing.assert_close(data[*path, key + suffix][mine], alone[*path, key][mine])
        assert torch.equal(data["agents", "action"][mine], alone["agents", "action"][mine])


def test_a_function_gets_back_what_it_wrote_and_root_outputs_stay_apart():
    def counter(step):
        def policy(data):
            data["count"] = data.get("count", torch.zeros(data.shape)) + step
            return bid(0)(data)

        return policy

    env = Bidding(3)
    seats = Seats(env, {"a": counter(1), "b": counter(10)}, {"players_0": "a", "players_1": "b"})
    data = collect_episodes(env, seats, 9, seed=0)
    expected = data["mask"].cumsum(1) * data["mask"]
    assert torch.equal(data["count"], expected) and torch.equal(data["count_b"], 10 * expected)


@pytest.mark.parametrize("collector", [Collector, torchrl.collectors.Collector])
def test_a_collector_has_the_learners_outputs_and_the_pool_may_grow(collector):
    env, learner = tracked(CountingEnv([2, 3], 2)), actor()
    policies = {"learner": learner, "random": None}
    seats = Seats(env, policies, {"agents": "random"}, record=["learner"])
    batches = iter(collector(env, seats, frames_per_batch=8, total_frames=-1))
    assert not seats.steps_of("learner", next(batches)).any()

    seats.add("past", deepcopy(learner))
    seats.set_lineups({"agents_0": "learner", "agents_1": "past"})
    data = next(batches)
    assert data["agents", "policy"][..., 1, 0].tolist() == [[2, 2, 2, 2], [1, 1, 2, 2]]
    mine = seats.steps_of("learner", data)[..., 0]
    expected = learner.get_dist(data.clone()).log_prob(data["agents", "action"])
    torch.testing.assert_close(data["agents", "action_log_prob"], expected * mine)
    assert split_lives(data)["policy"][:, 0].unique().tolist() == [0, 1, 2]
    assert len(list(seats.parameters())) == 4


def test_a_copy_plays_on_as_the_original_does():
    env = tracked(CountingEnv([2, 3], 2))
    seats = Seats(env, {"a": actor(), "b": actor()})
    rollout(env, seats, 5)
    copies = seats, deepcopy(seats), pickle.loads(pickle.dumps(seats))
    first, *others = [rollout(env, x, 9)["agents", "policy"] for x in copies]
    assert all(torch.equal(first, other) for other in others)


def test_a_collector_resumes_with_its_seats_and_their_memories(tmp_path):
    def collector():
        env = tracked(CountingEnv([3, 7, 4], 2))
        return Collector(
            env, Seats(env, {"a": recurrent(3), "b": recurrent(3)}), frames_per_batch=15
        )

    first, second = collector(), collector()
    first.next()
    torch.save(first.state_dict(), tmp_path / "run.pt")
    second.load_state_dict(torch.load(tmp_path / "run.pt"))
    assert all(same(first.next(), second.next()) for _ in range(2))


def game(lengths=(9, 9, 9)):
    return tracked(CountingEnv(list(lengths), 2))


def play_on(env, seats, data, steps):
    seen = []
    for _ in range(steps):
        transition, data = env.step_and_maybe_reset(seats(data))
        seen.append(transition["agents"].select("policy", "features", "action"))
    return torch.stack(seen, 1), data


def staggered(policies, wrapped=False):
    """Rows 0, 1 and 2 are 4, 2 and 1 steps into their episodes, with unlike lineups."""
    env = game()
    seats = Seats(env, policies, seed=1)
    env = TransformedEnv(env, transforms.StepCounter()) if wrapped else env
    data = env.reset()
    for steps, row in (2, 1), (1, 2), (1, []):
        seen, _ = play_on(env, seats, data, steps)
        data = env.reset_rows(row)
    assert len(seen["policy"][:, -1].unique(dim=0)) > 1
    return env, seats, data


@pytest.fixture
def pool():
    with torch.no_grad():
        yield {name: recurrent(3) for name in "abc"}


def expected_rows(pool, rows):
    return play_on(*staggered(pool), 3)[0][rows]


@pytest.mark.parametrize("way", ["here", "copied seats", "saved seats", "in a wrapper"])
def test_a_copied_row_plays_on_as_its_original(way, pool):
    env, seats, _ = staggered(pool, wrapped=way == "in a wrapper")
    seats = deepcopy(seats) if way == "copied seats" else seats
    env.copy_rows([0, 1], [1, 0])
    data = env.copy_rows(1, [2])
    if way == "saved seats":
        state, seats = seats.state_dict(), Seats(game(), pool)
        seats.load_state_dict(state)
    assert_close(play_on(env, seats, data, 3)[0], expected_rows(pool, [1, 0, 0]))


def test_rows_keep_their_seats_in_an_env_that_only_stores_them(pool):
    (env, seats, data), stored = staggered(pool), game([9])
    stored.reset()
    stored.copy_rows(1, [0], source=env)
    play_on(env, seats, data, 6)
    data = env.copy_rows(0, [0, 1, 2], source=stored)
    assert_close(play_on(env, seats, data, 3)[0], expected_rows(pool, [1, 1, 1]))


def test_a_search_env_has_seats_of_its_own(pool):
    env, search = staggered(pool)[0], game([9] * 4)
    search.reset()
    data = search.copy_rows([2, 0, 0, 1], range(4), source=env)
    got = play_on(search, Seats(search, dict(reversed(pool.items()))), data, 3)[0]
    got["policy"] = 2 - got["policy"]
    assert_close(got, expected_rows(pool, [2, 0, 0, 1]))

    for policies, message in (
        ({"other": pool["a"]}, "have no memory of it"),
        ({name: recurrent(4) for name in pool}, "has a .*recurrent_state.* of shape"),
    ):
        seats, data = Seats(search, policies), search.copy_rows(0, [1], source=env)
        with pytest.raises(InputError, match=message):
            seats(data)
        assert seats(search.reset_rows([1]))["agents", "policy"].shape == (4, 2, 1)
    plain = Seats(search, {"other": bid(1, "agents")})
    assert plain(search.copy_rows(0, [1], source=env))["agents", "action"].eq(1).all()


def test_a_row_that_no_seats_played_starts_with_no_memory(pool):
    (env, seats, _), stored = staggered(pool), game([9])
    stored.rollout(2)
    data = seats(env.copy_rows(0, [1], source=stored))
    assert data["agents", "recurrent_state"].flatten(1).any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("ending", ["reset", "reset_rows", "maybe_reset", "autoreset"])
@pytest.mark.parametrize("kind", ["tensor", "kernel"])
def test_a_stored_rows_seats_end_with_its_episode(ending, kind):
    def count(data):
        group = data["agent"]
        group["calls"] = group.get("calls", torch.zeros(*group.shape, 1)) + 1
        return base.rand_action(data)

    def build():
        name = "mpe/simple_spread" + "_tensor" * (kind == "tensor")
        return make(name, 2, seed=0, max_steps=6)

    env, stored = tracked(base := build()), tracked(inner := build())
    seats = Seats(env, {"a": count})
    rollout(env, seats, 4)
    stored.reset()
    stored.copy_rows(0, [0], source=env)
    if ending == "reset":
        stored.reset()
    elif ending == "reset_rows":
        stored.reset_rows([0])
    for _ in range(2 * (ending == "autoreset")):
        inner.step_and_maybe_reset(inner.rand_action(inner.current_input()))
    for _ in range(2 * (ending == "maybe_reset")):
        stored.maybe_reset(stored.rand_step(stored.current_input())["next"])
    stored.rand_step(stored.current_input())
    assert (seats(env.copy_rows(0, [1], source=stored))["agent", "calls"][1] == 1).all()


def test_an_env_that_only_stores_rows_says_that_its_snapshot_has_no_seats(pool):
    env, stored = staggered(pool)[0], game([9])
    stored.reset()
    stored.copy_rows(1, [0], source=env)
    with pytest.warns(UserWarning, match="a snapshot has no seats"):
        stored.state_dict()


def test_copies_get_no_memory_from_before_or_from_random_frames(pool):
    source, env = staggered(pool)[0], game()
    collector = Collector(env, Seats(env, pool), frames_per_batch=6, init_random_frames=6)
    env.copy_rows(0, [0], source=source)
    collector.next()
    env.copy_rows(1, [2])
    memory = collector.next()["agents", "recurrent_state"]
    assert not memory[:, 0].any() and memory[:, 1].any()


def test_only_stock_modules_go_without_the_keys_that_they_dont_declare():
    class Peeking(TensorDictModule):
        def forward(self, data):
            return data.set(ACTION, data["players", "is_init"][..., 0].long())

    env, keys = tracked(Bidding(3)), ([("players", "observation")], [ACTION])
    stock, seen = TensorDictModule(Sign(), *keys), []
    stock.register_forward_pre_hook(lambda _, given: seen.extend(given[0].keys(True, True)))
    policies = {"stock": stock, "own": TensorDictSequential(Peeking(Sign(), *keys))}
    data = rollout(env, Seats(env, policies, {"players_0": "stock", "players_1": "own"}), 6)
    assert torch.equal(data[ACTION][..., 1:], data["is_init"].long())
    assert {*seen} == {("players", "observation")}


def test_an_action_at_the_root_comes_from_the_roots_seat():
    class Refereed(EnvBase):
        def __init__(self):
            super().__init__(batch_size=[4])
            group = Composite(action=Categorical(9, (4, 2)), shape=(4, 2))
            self.action_spec = Composite(players=group, call=Categorical(9, (4,)), shape=(4,))
            self.observation_spec = Composite(observation=Unbounded((4, 1)), shape=(4,))

        def _reset(self, data):
            return self.observation_spec.zero()

        def _step(self, data):
            return self._reset(data).update(self.full_done_spec.zero()).set("reward", [[0.0]] * 4)

        def _set_seed(self, seed): ...

    def policy(value):
        actions = {ACTION: torch.full((4, 2), value), "call": torch.full((4,), value)}
        return lambda data: data.update(actions)

    env = tracked(Refereed())
    seats = Seats(env, {"a": policy(1), "b": policy(2)}, {"players": "a", "agent": "b"})
    data = rollout(env, seats, 2)
    assert data[ACTION].eq(1).all() and data["call"].eq(2).all()


def test_an_evaluation_leaves_a_collectors_seats_alone():
    def who(evaluating):
        env = tracked(Bidding(3, seed=0))
        seats = Seats(env, THREE)
        for batch in Collector(env, seats, frames_per_batch=9, total_frames=45):
            if evaluating:
                evaluate(Bidding(2), seats, 3)
            yield batch[WHO].tolist()

    assert list(who(True)) == list(who(False))


def test_only_turns_that_count_are_selected_and_random_moves_are_legal():
    env = Game([3, 4])
    seats = Seats(
        env, {"a": bid(1), "random": env.rand_action}, {"players_0": "a", "players_1": "random"}
    )
    data = collect_episodes(env, seats, 2)
    assert seats.steps_of("a", data)[..., 0, 0].tolist() == [[True, False, True, False]] * 2
    theirs = seats.steps_of("random", data, "players")[..., 0]
    assert theirs[..., 1].sum(1).tolist() == [1, 2] and (data[ACTION][theirs] > 0).all()


def test_figures_by_policy_and_by_seat():
    env = tracked(Bidding(4, seed=0))
    seats = Seats(env, {**THREE, "unused": bid(8)}, {"players_0": [*THREE], "players_1": [*THREE]})
    result = evaluate(env, seats, 40, seed=0)
    who, returns = result.seats["players"], result.returns["players"]
    assert result.policies.keys() == {*THREE} and "\nb as players" in str(result)
    for at, name in enumerate(THREE):
        score = result.policies[name]["players"]
        means = [x[mine].mean() for x, mine in zip(returns, who == at, strict=True) if mine.any()]
        assert score.episode_return.mean == pytest.approx(sum(means) / len(means))
        second = returns[who[:, 1] == at, 1].mean().item()
        assert score.agents["players_1"].episode_return.mean == pytest.approx(second)

    data = collect_episodes(env, seats, 40, seed=0)
    logged = EpisodeStats(env, seats)(data)["policy/b/players/return"]
    assert logged == pytest.approx(result.policies["b"]["players"].episode_return.mean)


def test_a_policy_by_group_and_the_teams_reward():
    env = Raid(2)
    policies = {"one": {"raiders": bid(1, "raiders"), "guards": bid(0, "guards")}, "other": None}
    result = evaluate(env, Seats(env, policies, {"raiders": "one", "guards": "other"}), 2)
    assert result.policies["one"].keys() == {"raiders", "team"}
    assert result.policies["other"].keys() == {"guards[0]", "guards[1]", "team"}


def test_flat_keys_and_unlike_agents():
    env = tracked(SerialEnv(3, TwoAgentEnv, [{"length": n} for n in (1, 2, 3)]))
    policies = {
        str(x): lambda data, x=x: data.set("action", torch.full(data.shape, x)) for x in (0, 1)
    }
    data = rollout(env, Seats(env, policies), 9)
    assert torch.equal(data["policy"][..., 0], data["action"]) and 0 < data["action"].sum() < 27

    def pair(value):
        def policy(data):
            for agent in data["pair"].unbind(-1):
                agent["action"] = torch.full(data.shape, value)
            return data

        return policy

    env = Unlike([2, 3])
    result = evaluate(env, Seats(env, {"0": pair(0), "1": pair(1)}), 10, seed=0)
    assert torch.equal(result.returns["pair"], result.seats["pair"] * result.lengths[:, None])
    assert result.seats["pair"].unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([bid(0)],), "a dict of at least one name"),
        (({"a": 5},), "A policy takes and returns"),
        (({0: bid(0)},), "as a string"),
        ((THREE, {"player": "a"}), "Did you mean 'players'"),
        ((THREE, {"players": "aa"}), "Did you mean 'a'"),
        ((THREE, {"players_0": "a"}), "no policy for 'players_1'"),
        ((THREE, {"players": []}), "weight is above 0"),
        ((THREE, {"players": {"a": -1}}), "0 or more"),
        ((THREE, {"players": {"a": float("nan")}}), "0 or more"),
        ((THREE, ["a", "b"]), "A lineup is a dict"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Seats(Bidding(2), *arguments)


def test_mistakes_in_use_are_named():
    env = Bidding(2)
    seats = Seats(env, THREE)
    for call, message in (
        (lambda: env.rollout(2, seats), "InitTracker"),
        (lambda: seats(run(tracked(Bidding(3)), 1)[0][1]), r"batch size \(2,\)"),
        (lambda: evaluate(Bidding(2, {"players": 3}), seats), "are for the agents"),
        (lambda: evaluate(env, Seats(env, {"idle": lambda data: data})), "'idle' wrote no"),
        (lambda: seats.add("a", bid(0)), "a name of its own"),
        (lambda: Seats(env, THREE, record=["d"]), "no policy named 'd'"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    env = CountingEnv([2])
    with pytest.raises(InputError, match="is recurrent, and needs"):
        evaluate(env, Seats(env, {"a": recurrent(2)}))


LOG_PROB = ("players", "log_prob")


def noting(number, way):
    """Bids its number, and notes that plus one, in one of the ways that policies write."""

    def note(action):
        return action + 1.0

    def act(data):
        data = bid(number)(data.clone() if way == "on a copy" else data)
        return data.set(LOG_PROB, note(data[ACTION]), inplace=way == "in place")

    if way == "declared":
        choose = TensorDictModule(
            lambda x: torch.full(x.shape[:-1], number), [("players", "observation")], [ACTION]
        )
        return TensorDictSequential(choose, TensorDictModule(note, [ACTION], [LOG_PROB]))
    return act


@pytest.mark.parametrize("agents_apart", [False, True])
@pytest.mark.parametrize("size", [(2,), (2, 3)])
@pytest.mark.parametrize("way", ["declared", "anew", "on a copy", "in place"])
def test_what_an_earlier_policy_left_in_the_data_is_overwritten(way, size, agents_apart):
    env = tracked(Bidding(size, seed=0))
    start = env.reset().set(LOG_PROB, torch.ones(*size, 2))  # what one of them would write
    policies = {name: noting(at, way) for at, name in enumerate("abc")}
    seats = Seats(env, policies, agents_apart=agents_apart)
    data = env.rollout(30, seats, tensordict=start, auto_reset=False, break_when_any_done=False)
    assert data[ACTION].unique().tolist() == [0, 1, 2]
    assert torch.equal(data[LOG_PROB], data[ACTION] + 1.0)


def test_a_callers_key_that_policies_only_copy_stays_the_callers():
    seen = []

    def copying(data):
        seen.append(data["heat"].clone())
        return bid(0)(data.clone())

    env = tracked(Bidding(3, seed=0))
    seats, data = Seats(env, {"a": copying}, record=[]), env.reset()
    for step in range(12):
        heat = torch.tensor([step, torch.nan, -step])
        transition, data = env.step_and_maybe_reset(seats(data.set("heat", heat.clone())))
        for shown in seen[-1], transition["heat"]:
            torch.testing.assert_close(shown, heat, equal_nan=True)


def test_a_state_is_refused_by_policies_in_another_order_and_taken_by_renamed_ones():
    def seats(*names):
        return Seats(game(), {name: None if name == "random" else actor() for name in names})

    def weights(own):
        return [x.tolist() for x in own.parameters()]

    saved, swapped, renamed = seats("a", "b", "random"), seats("b", "a"), seats("random", "x", "b")
    before = weights(swapped)
    with pytest.raises(InputError, match=r"in the order \['a', 'b'\]"):
        swapped.load_state_dict(saved.state_dict())
    assert weights(swapped) == before
    renamed.load_state_dict(saved.state_dict())
    assert weights(renamed) == weights(saved)
    rollout(game(), saved, 2)
    with pytest.raises(InputError, match="same order"):  # Now it says who sits where.
        renamed.load_state_dict(saved.state_dict())

    older = saved.state_dict()
    for name in "names", "modules", "seed":
        del older["_extra_state"][name]
    twin = seats("a", "b", "random")
    twin.load_state_dict(older)
    assert weights(twin) == weights(saved)


def test_whole_episodes_of_a_function_that_writes_its_memory_under_next():
    def policy(data):
        data["next", "players", "age"] = data.get(("players", "age"), torch.zeros(len(data), 2)) + 1
        return bid(0)(data)

    env = Bidding(3, seed=0)
    data = collect_episodes(env, Seats(env, {"a": policy, "b": policy}), episodes=9)
    ages = torch.arange(data.shape[1]) * data["mask"]
    assert torch.equal(data["players", "age"], ages[..., None].expand(-1, -1, 2).float())


def test_a_policy_that_is_swapped_into_the_list_is_refused():
    env = tracked(CountingEnv([3, 4]))
    seats = Seats(env, {"a": greedy(env, "agents"), "b": None})
    own, seats.policies[0] = seats.policies[0], greedy(env, "agents")
    for play in lambda: rollout(env, seats, 2), lambda: evaluate(env, seats, episodes=2):
        with pytest.raises(InputError, match=r"seats\.policies has been changed"):
            play()
    seats.policies[0] = own
    assert rollout(env, seats, 2).shape == (2, 2)


def test_compiling_leaves_the_seats_as_they_are():
    def played(wrap):
        env = tracked(Bidding(3, seed=0))
        return rollout(env, wrap(Seats(env, THREE)), 9)

    assert same(played(lambda seats: torch.compile(seats, backend="eager")), played(lambda x: x))
