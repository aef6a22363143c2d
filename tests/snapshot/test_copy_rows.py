"""`copy_rows`: a copy plays on as its original does in a twin env, and no other row notices."""

from functools import partial

import numpy as np
import pytest
import torch
import torchrl.envs
from support import TwoAgentEnv, Walk, flat, run, same
from support.authored_envs import Scripted
from support.lives_env import Lives
from support.team_env import Team, TeamKernel
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Categorical, Unbounded
from torchrl.modules import GRUModule

import marl_envs
from marl_envs import (
    AgentsAsBatch,
    CallOrderError,
    FlatBatch,
    Group,
    InGroup,
    InputError,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
)
from marl_envs import transforms as ours
from marl_envs.testing import CountingEnv

SEEN = ("walkers", "observation")


def walk(rows=6, seed=0):
    return Walk(rows, seed=seed, max_steps=7)


def remembering(env):
    parts = [ours.InitTracker(), ours.StepCounter(5), ours.RewardSum(), ours.FrameStack(3)]
    return TransformedEnv(env, [*parts, ours.PreviousAction()])


def through_torchrl(env):
    """Its `loc` has the batch's length by chance."""
    parts = [
        torchrl.envs.CatFrames(3, -1, [SEEN]),
        torchrl.envs.ObservationNorm(torch.arange(6.0), torch.ones(6), [SEEN]),
        torchrl.envs.TimeMaxPool(["state"], T=2),
        torchrl.envs.FrameSkipTransform(2),
        torchrl.envs.StepCounter(3),
    ]
    return TransformedEnv(env, parts)


def workers(count, make):
    return ParallelEnv(count, make, mp_start_method="fork")


def world(name, rows=6, **options):
    return marl_envs.make(name, rows, seed=0, **options)


STACKS = {
    "tensors": walk,
    "two dimensions": partial(walk, (3, 2)),
    "lives": partial(Lives, {("a",): (2, "told"), ("b", "c"): (6, "late")}, 6),
    "a table of the batch's length": lambda: CountingEnv(
        [3, 4, 5, 6, 7, 8], 6, lifetimes=[1, 2, 3, 4, 5, 9], respawn=True
    ),
    "kernel": partial(TeamKernel, (3, 4, 5, 6, 7, 8)),
    "turns": partial(world, "games/connect_four", debug=True),
    "spread": partial(world, "mpe/simple_spread_tensor", max_steps=4),
    "our transforms": lambda: remembering(walk()),
    "TorchRL's transforms": lambda: through_torchrl(walk()),
    "views": lambda: PaddedAgents(FlatBatch(SerialEnv(2, partial(walk, 3)))),
    "single rows": lambda: SerialEnv(6, lambda: remembering(walk(()))),
    "workers": lambda: remembering(workers(2, partial(walk, 3))),
    "inside workers": lambda: workers(3, lambda: remembering(SerialEnv(2, partial(walk, 1)))),
    "plain TorchRL": lambda: SerialEnv(6, [partial(TwoAgentEnv, n) for n in range(3, 9)]),
    "Gymnasium": lambda: SerialEnv(6, partial(world, "gymnasium/CartPole-v1", 1, max_steps=4)),
    "VMAS": lambda: SerialEnv(6, partial(world, "vmas/simple", 1, max_steps=4)),
}


def rows_of(data, rows):
    return data.reshape(-1)[rows]


def follow(env, data, twin, twin_data, origins, steps=12):
    """Row `i` of `env` must play as row `origins[i]` of `twin` does, given its actions."""
    assert same(rows_of(data.exclude(*env.action_keys), slice(None)), rows_of(twin_data, origins))
    for _ in range(steps):
        twin_data = twin.rand_action(twin_data)
        data.update(rows_of(twin_data.select(*env.action_keys), origins).reshape(env.batch_size))
        (got, data), (expected, twin_data) = (
            own.step_and_maybe_reset(x) for own, x in ((env, data), (twin, twin_data))
        )
        assert same(got["next"].reshape(-1), rows_of(expected["next"], origins))
        assert same(data.reshape(-1), rows_of(twin_data, origins))
    return data, twin_data


def warmed(env, steps=5):
    """With rows at different points of their episodes."""
    env.set_seed(1)
    torch.manual_seed(2)
    run(env, steps)
    data = env.reset_rows([0])
    run(env, 1, data)
    return env


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_copies_play_on_as_their_originals(make, closing):
    env, twin = (warmed(closing(make())) for _ in range(2))
    data = env.copy_rows([0, 5, 5, 1], [5, 0, 2, 3])
    origins = [5, 1, 5, 1, 4, 0]
    follow(env, data, twin, twin.current_input(), origins, 9)
    data = env.copy_rows([2, 2, 0], [4, 1, 5], source=twin)
    follow(env, data, twin, twin.current_input(), [5, 2, 5, 1, 2, 0], 3)


@pytest.mark.parametrize("rows", [(), 1, 3, (2, 2)])
def test_rows_go_between_envs_of_other_sizes_and_workers(rows, closing):
    source = remembering(walk(rows, seed=3))
    env = warmed(closing(remembering(workers(2, partial(walk, 2)))))
    run(source, 3)
    last, count = source.batch_size.numel() - 1, env.batch_size.numel()
    data = env.copy_rows(-1, slice(None), source=source)
    follow(env, data, source, source.current_input(), [last] * count)
    run(env, 2, env.reset_rows([1]))
    data = source.copy_rows(1, slice(None), source=env)
    follow(source, data, env, env.current_input(), [1] * (last + 1))


def test_reseeded_copies_start_alike_and_then_all_differ(closing):
    def branches(env):
        run(warmed(env), 1, env.copy_rows(0, slice(None)))
        seen = []
        for _ in range(2):
            before = env.current_input()[SEEN].reshape(6, -1)
            data = env.copy_rows(0, slice(1, None), reseed=True)
            assert (data[SEEN].reshape(6, -1) == before[0]).all()
            data["walkers", "action"] = torch.ones(data["walkers"].shape, dtype=torch.int64)
            data["_step"] = (torch.arange(6) > 0).view(env.batch_size)
            seen.append(env.step(data)["next"][SEEN].reshape(6, -1)[1:, 1])
        return torch.cat(seen)

    noise = branches(walk())
    assert len(noise.unique()) == 10
    assert torch.equal(noise, branches(closing(workers(2, partial(walk, 3)))))


def test_a_reseeded_kernel_keeps_its_board_its_turn_and_its_clock():
    env = warmed(world("games/connect_four", debug=True))
    before, steps = env.current_input(), env.steps
    assert same(env.copy_rows(4, [0, 1], reseed=True), before[[4, 4, 2, 3, 4, 5]])
    assert env.steps.tolist() == steps[[4, 4, 2, 3, 4, 5]].tolist() and steps[0] != steps[4]
    assert len(env._lives.clock.state()["keys"].unique()) == 6


def test_an_ended_row_is_copied_as_ended_and_can_be_overwritten():
    env = CountingEnv([2, 9, 9])
    data = env.reset()
    for _ in range(2):
        data = env.step_mdp(env.rand_step(data))
    data = env.copy_rows([0, 1], [1, 0])
    assert flat(data, "done") == [False, True, False]
    assert flat(env.rand_step(data), "next", "agents", "reward") == [1, 0, 1]


@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_the_counting_env_leaves_its_arguments_alone(array):
    lengths, lifetimes = array([3, 4, 5]), array([[1, 2], [3, 4], [5, 6]])
    env = CountingEnv(lengths, 2, lifetimes=lifetimes)
    env.reset()
    env.copy_rows([0], [2])
    assert env.lengths.flatten().tolist() == [3, 4, 3]
    assert lengths.tolist() == [3, 4, 5] and lifetimes.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_recurrent_state_goes_along_while_statistics_and_life_ids_do_not():
    gru = GRUModule(2, 3, in_key="observation", out_key="scores")
    greedy = TensorDictModule(lambda scores: scores.argmax(-1), ["scores"], ["action"])
    policy = InGroup("walkers", TensorDictSequential(gru, greedy))

    def make(rows):
        parts = [ours.InitTracker(), ours.RecurrentState(policy), ours.LifeId()]
        return TransformedEnv(walk(rows), [ours.NormalizeObservation(), *parts])

    for env, source in (make(2), make(3)), (make(1), make(1)):
        ids = flat(env.rollout(3, policy, break_when_any_done=False), "walkers", "life_id")
        source.rollout(2, policy, break_when_any_done=False)
        (before,) = env.transform[0].get_extra_state().values()
        data, key = env.copy_rows(0, slice(None), source=source), ("walkers", "recurrent_state")
        assert (data[key] == source.current_input()[key][0]).all() and data[key].any()
        (after,) = env.transform[0].statistics.values()
        assert all(torch.equal(before[name], after[name]) for name in before)
        new = flat(data, "walkers", "life_id") + flat(env.reset(), "walkers", "life_id")
        assert len(set(new) - set(ids)) == len(new)


def test_agents_as_rows_are_copied_by_simulation():
    env, twin = (AgentsAsBatch(Team((3, 6, 7), respawn=True)) for _ in range(2))
    run(env, 5), run(twin, 5)
    for rows, to in ([3], [0]), ([3, 4, 5], [0, 2, 1]), ([3, 4, 8], [0, 1, 2]), (3, [0, 1, 2]):
        with pytest.raises(InputError, match="rows are agents, 3 to a simulation"):
            env.copy_rows(rows, to)
    data = env.copy_rows([5, 3, 4], [2, 0, 1])
    follow(env, data, twin, twin.current_input(), [3, 4, 5, 3, 4, 5, 6, 7, 8])


class Aliased(CountingEnv):
    def __init__(self, lengths):
        super().__init__(lengths)
        rows = len(lengths)
        self.both = torch.arange(2.0 * rows).view(rows, 2)
        self.view, self.array = self.both[:, 1], np.arange(rows)
        self.start = torch.arange(rows)
        self.place = self.start
        self.repeated = torch.ones(()).expand(rows)
        self.table, self.rows = torch.arange(2), rows
        self.declare_state(ignored=["start"])


def test_views_stay_views_and_what_is_no_state_is_not_written_to():
    env, source = Aliased([5, 5]), Aliased([5, 5, 5])
    env.reset(), source.reset()
    source.repeated, source.table = torch.arange(3.0), torch.tensor([0, 1])
    env.copy_rows(2, 0, source=source)
    assert env.both.tolist() == [[4, 5], [2, 3]] and env.array.tolist() == [2, 1]
    assert env.place.tolist() == [2, 1] and env.start.tolist() == env.table.tolist() == [0, 1]
    assert env.repeated.tolist() == [2, 1]
    env.both += 1
    assert env.view.tolist() == [6, 4]


def with_attribute(env, **values):
    vars(env).update(values)
    return env


REFUSED = {
    "max_steps is 3 in the source, and 7": lambda: Walk(6, max_steps=3),
    "'action'.* in the source, and absent": CountingEnv,
    "other transforms": lambda: FlatBatch(walk()),
    r"Walk\.speed is 2 in the source, and 1 .*no single row": lambda: with_attribute(
        walk(), speed=2
    ),
    r"Walk\.extra is \(\) of torch.float32 in the source, and absent": lambda: with_attribute(
        walk(), extra=torch.zeros(6)
    ),
    r"Walk\.noise, a Generator,": lambda: with_attribute(walk(), noise=torch.Generator()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_source_of_another_kind_is_refused_and_nothing_changes(message):
    env, twin = (warmed(with_attribute(walk(), speed=1)) for _ in range(2))
    source = REFUSED[message]()
    source.reset()
    with pytest.raises(InputError, match=message):
        env.copy_rows(0, 1, source=source)
    follow(env, env.current_input(), twin, twin.current_input(), slice(None), 2)


def test_a_late_refusal_puts_the_earlier_rows_back():
    class Other(TwoAgentEnv):
        pass

    env, source = SerialEnv(2, TwoAgentEnv), SerialEnv(2, [TwoAgentEnv, Other])
    env.reset(), run(source, 2)
    with pytest.raises(InputError, match="Other"):
        env.copy_rows([0, 1], [0, 1], source=source)
    assert list(env.counter) == [0, 0] and flat(run(env, 1)[0][1], "observation") == [1, 1]


def test_simulators_that_tie_their_rows_or_own_their_generators_say_so():
    batched, single = (
        world("gymnasium/CartPole-v1", 2),
        SerialEnv(2, partial(world, "gymnasium/CartPole-v1", 1)),
    )
    batched.reset(), single.reset()
    with pytest.raises(InputError, match="Give each row an env of its own"):
        batched.copy_rows(0, 1)
    with pytest.raises(InputError, match="can't be reseeded"):
        single.copy_rows(0, 1, reseed=True)


def test_bad_arguments_are_refused():
    env = walk()
    with pytest.raises(CallOrderError, match="has not been reset"):
        env.copy_rows(0, 1)
    before = env.reset()
    with pytest.raises(CallOrderError, match="from the source"):
        env.copy_rows(0, 1, source=walk())
    for rows, to, message in [
        (6, 0, "rows must be flat indices from 0 to 5"),
        (0, [0.5], "to must be flat indices"),
        ([0, 1], [2, 3, 4], "one for each of the 3"),
        (0, [5, -1], "row 5 twice"),
    ]:
        with pytest.raises(InputError, match=message):
            env.copy_rows(rows, to)
    with pytest.raises(InputError, match="must be a marl_envs env"):
        env.copy_rows(0, 1, source=TwoAgentEnv())
    with pytest.raises(InputError, match="skip its transforms"):
        torchrl.envs.TransformedEnv(walk()).copy_rows(0, 1)
    assert same(env.copy_rows([], []), before)
    assert same(env.copy_rows(0, torch.arange(6) > 3), before[[0, 1, 2, 3, 0, 0]])


@pytest.mark.parametrize("wrap", [lambda env: env, PaddedAgents])
def test_agents_in_another_order_are_refused_and_renamed_ones_are_not(wrap):
    def started(names):
        env = wrap(Scripted({"red": Group(2, Unbounded(3), Categorical(2), names=[*names])}))
        env.reset()
        return env

    source, swapped, renamed = map(started, ["ab", "ba", "xy"])
    with pytest.raises(InputError, match=r"is \['a', 'b'\] in the source, and \['b', 'a'\]"):
        swapped.copy_rows(0, 1, source=source)
    with pytest.raises(InputError, match=r"in the order \['a', 'b'\], and this env has \['b', "):
        swapped.load_state_dict(source.state_dict())
    renamed.copy_rows(0, 1, source=source)
    renamed.load_state_dict(source.state_dict())
