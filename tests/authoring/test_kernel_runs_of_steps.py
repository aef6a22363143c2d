"""In a run of steps, a compiled env keeps no observations. No later call may notice."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torchrl.envs
from support import same
from torchrl.data import Categorical, Unbounded

from marl_envs import (
    AgentsAsBatch,
    CallOrderError,
    FlatBatch,
    Group,
    InputError,
    KernelEnv,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
)
from marl_envs.authoring.kernel import cpu
from marl_envs.transforms import AgentId, FrameStack, NormalizeObservation, RewardSum, StepCounter

ROWS = 4


class Noisy(KernelEnv):
    """What it shows depends on variables, draws, deaths, turns, the clock and an option."""

    def __init__(self, rows=ROWS, debug=False):
        super().__init__(
            {"a": Group(3, Unbounded(5), Categorical(4), takes_turns=True)},
            rows,
            variables={"x": np.zeros(3), "length": 0},
            flags=["terminated", ("a", "terminated")],
            state=Unbounded(2),
            options={"bonus": 0.5},
            max_steps=8,
            seed=3,
            debug=debug,
        )

    @staticmethod
    def on_reset(row):
        row.length = row.random.integers(1, 12)

    @staticmethod
    def on_step(row):
        for i in range(3):
            row.x[i] += row.a.action[i] + 1
            row.a.reward[i] = row.x[i]
            row.a.terminated[i] = row.random.uniform() < 0.15
        row.terminated = row.steps >= row.length

    @staticmethod
    def observe(row):
        for i in range(3):
            luck, alive = row.random.uniform(), 1.0 * row.a.alive[i]
            row.a.observation[i, :3] = row.x[i], luck, alive
            row.a.observation[i, 3], row.a.observation[i, 4] = row.steps, row.options.bonus
            row.a.acting[i] = (row.steps + i) % 2 == 0
        row.state[0] += row.length


class Hiding(Noisy):
    variables = None


def some_rows(env, rng):
    """Whole simulations, also where each agent is a row."""
    mask = torch.tensor([rng.random() < 0.5 for _ in range(ROWS)])
    return mask.repeat_interleave(env.batch_size.numel() // ROWS).view(env.batch_size)


def with_actions(env, rng):
    actions = torch.tensor([rng.randrange(4) for _ in range(ROWS * 3)])
    return {env.action_key: actions.view(env.full_action_spec[env.action_key].shape)}


def run_of_steps(env, rng):
    return [x for _ in range(3) for x in env.step_and_maybe_reset(with_actions(env, rng))]


def spoilt_steps(env, rng):
    """The caller owns what it is given, and overwrites it all."""
    copies = []
    for _ in range(3):
        results = env.step_and_maybe_reset(with_actions(env, rng))
        for data in results:
            copies.append(data.exclude(env.action_key).clone())
            data.apply_(torch.ones_like)
    return copies


def frozen_rows(env, rng):
    mask = some_rows(env, rng)
    return env.step_and_maybe_reset({**with_actions(env, rng), "_step": mask})


def plain_steps(env, rng):
    return [env.step(with_actions(env, rng)) for _ in range(3)]


def partial_reset(env, rng):
    return [env.reset({"_reset": some_rows(env, rng)})]


def new_seed(env, rng):
    env.set_seed(rng.randrange(99))
    return [env.current_input()]


def new_option(env, rng):
    env.set_reset_options({"bonus": rng.random()})
    return [env.current_input()]


def back_to_a_snapshot(env, rng):
    saved = env.state_dict()
    run_of_steps(env, rng)
    env.load_state_dict(saved)
    return [env.current_input()]


def copied_rows(env, rng):
    return [env.copy_rows([0, 3], [1, 0], reseed=rng.random() < 0.5)]


def bad_action(env, rng):
    with pytest.raises(InputError, match="whole number"):
        env.step_and_maybe_reset({key: x + 4 for key, x in with_actions(env, rng).items()})
    return [env.current_input()]


def rollout(env, rng):
    def policy(data):
        return data.update(with_actions(env, rng))

    first = env.current_input()
    return [env.rollout(4, policy, break_when_any_done=False, auto_reset=False, tensordict=first)]


def current_input(env, rng):
    return [env.current_input()]


def theirs():
    """Those of TorchRL's that are shown no observation."""
    own = torchrl.envs
    return [own.StepCounter(6), own.InitTracker(), own.RewardScaling(1, 2, [("a", "reward")])]


CALLS = [frozen_rows, plain_steps, partial_reset, new_seed, new_option, back_to_a_snapshot]
CALLS += [copied_rows, bad_action, rollout, current_input]
STACKS = {
    "alone": lambda make: make(ROWS),
    "under a limit": lambda make: TransformedEnv(make(ROWS), StepCounter(5)),
    "under no transform": lambda make: TransformedEnv(make(ROWS)),
    "under two wrappers": lambda make: TransformedEnv(
        TransformedEnv(make(ROWS), RewardSum()), FrameStack(2)
    ),
    "normalised": lambda make: TransformedEnv(make(ROWS), NormalizeObservation()),
    "under TorchRL's transforms": lambda make: TransformedEnv(make(ROWS), theirs()),
    "between ours": lambda make: TransformedEnv(make(ROWS), [RewardSum(), *theirs(), AgentId()]),
    "in a batch": lambda make: SerialEnv(2, partial(make, ROWS // 2)),
    "on workers": lambda make: ParallelEnv(2, partial(make, ROWS // 2), mp_start_method="fork"),
    "flat": lambda make: FlatBatch(make((2, ROWS // 2))),
    "flat, between wrappers": lambda make: TransformedEnv(
        FlatBatch(TransformedEnv(make((2, ROWS // 2)), RewardSum())), StepCounter(5)
    ),
    "as agents": lambda make: AgentsAsBatch(make(ROWS)),
    "as flat agents, stacked": lambda make: TransformedEnv(
        FlatBatch(AgentsAsBatch(TransformedEnv(make(ROWS), StepCounter(5)))), FrameStack(2)
    ),
}


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_every_call_after_a_run_gives_what_plain_python_gives(stack, closing):
    Noisy(1)  # Workers then inherit the compiled code.
    envs = [closing(stack(partial(Noisy, debug=debug))) for debug in (False, True)]
    assert same(*(env.reset() for env in envs))
    refused = [new_option, copied_rows] if envs[0].batch_size.numel() > ROWS else []
    calls = [call for call in CALLS if call not in refused] * 4
    order = random.Random(1).sample(calls, len(calls))
    for at, call in enumerate(order):
        for own in spoilt_steps, call:
            got, expected = (own(env, random.Random(at)) for env in envs)
            assert all(map(same, got, expected)), (at, call.__name__)


def in_a_run(kind=Noisy):
    env = kind()
    env.reset()
    return env, run_of_steps(env, random.Random(0))[-1]


def test_a_run_keeps_none_and_the_caller_may_overwrite_its_own():
    env, last = in_a_run()
    assert env._lives._out_of_date
    expected = last.clone()
    last.zero_()
    assert same(env.current_input(), expected.exclude(("a", "action")))


@pytest.mark.parametrize("transforms", [list, lambda: [RewardSum()], theirs])
def test_transforms_hand_on_the_very_observations_that_the_kernel_wrote(transforms, monkeypatch):
    env, written = TransformedEnv(Noisy(), transforms()), []
    run = cpu.CpuBackend.run

    def noting(self, mode, inputs, outputs, place):
        written.extend(outputs)
        return run(self, mode, inputs, outputs, place)

    monkeypatch.setattr(cpu.CpuBackend, "run", noting)
    env.reset()
    for at in range(12):
        transition, data = env.step_and_maybe_reset(with_actions(env, random.Random(at)))
        for own in transition["next"], data:
            assert all(
                any(own[key] is x for x in written) for key in [("a", "observation"), "state"]
            )


@pytest.mark.parametrize("view", [FlatBatch, AgentsAsBatch, lambda x: FlatBatch(AgentsAsBatch(x))])
def test_views_hand_on_the_memory_that_the_kernel_wrote(view, monkeypatch):
    env, written = view(Noisy((2, ROWS // 2))), []
    key, run = ("a", "observation") if env.group_map else "observation", cpu.CpuBackend.run

    def noting(self, mode, inputs, outputs, place):
        written.extend(outputs)
        return run(self, mode, inputs, outputs, place)

    monkeypatch.setattr(cpu.CpuBackend, "run", noting)
    env.reset()
    for at in range(12):
        with torch.no_grad():
            transition, data = env.step_and_maybe_reset(with_actions(env, random.Random(at)))
        addresses = {own[key].data_ptr() for own in (transition["next"], data)}
        assert len(addresses) == 2 and addresses <= {x.data_ptr() for x in written}
        data[key].add_(torch.ones(1, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("transforms", [list, lambda: [RewardSum()], theirs])
def test_a_wrapper_in_a_run_is_copied_and_saved_whole(transforms):
    env, twin = (TransformedEnv(Noisy(debug=x), transforms()) for x in (False, True))
    for each in env, twin:
        each.reset()
        spoilt_steps(each, random.Random(0))
    assert same(copy.deepcopy(env).current_input(), twin.current_input())
    loaded = TransformedEnv(Noisy(), transforms())
    loaded.load_state_dict(env.state_dict())
    assert all(map(same, *(frozen_rows(x, random.Random(1)) for x in (loaded, twin))))


USES = [run_of_steps, plain_steps, partial_reset, copied_rows, rollout]
USES += [lambda base, rng: run_of_steps(reset(TransformedEnv(base)), rng)]
USES += [lambda base, _: base.load_state_dict(in_a_run()[0].state_dict())]


def reset(env):
    env.reset()
    return env


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("depth", [1, 2])
def test_a_wrapper_shows_its_own_last_step_whoever_moves_the_env_inside(use, depth):
    env = TransformedEnv(base := Noisy(), RewardSum())
    env = reset(env if depth == 1 else TransformedEnv(env, StepCounter()))
    for at in 1, 2:
        last = spoilt_steps(env, random.Random(at))[-1]
        use(base, random.Random(at))
        assert same(env.current_input(), last)
        env.reset()


def test_a_wrapper_needs_a_reset_once_the_env_inside_has_failed():
    env = TransformedEnv(base := Noisy(), RewardSum())
    env.reset()
    run_of_steps(env, random.Random(0))
    base._boundary.note_error(KeyboardInterrupt())
    with pytest.raises(CallOrderError, match="reset"):
        env.current_input()
    assert same(env.reset(), env.current_input())


def test_a_copy_made_in_a_run_has_the_observations():
    env, last = in_a_run()
    assert same(copy.deepcopy(env).current_input(), last.exclude(("a", "action")))


@pytest.mark.parametrize("kind", [Noisy, Hiding])
@pytest.mark.parametrize("held_since_before", [False, True])
def test_a_changed_variable_shows_only_after_a_step(kind, held_since_before):
    env, last = in_a_run(kind)
    x = env.variables["x"]
    if held_since_before:
        last = run_of_steps(env, random.Random(1))[-1]
    x += 100
    assert same(env.current_input(), last.exclude(("a", "action")))
    after = env.step(with_actions(env, random.Random(2)))["next", "a", "observation"]
    assert (after[..., 0] > 100).all()


def test_a_subclass_may_use_the_name_variables_before_init():
    class Early(Noisy):
        def __init__(self):
            self.variables = {"x": 0}
            assert self.variables == {"x": 0}
            super().__init__()

    assert in_a_run(Early)[0].variables["x"].shape == (ROWS, 3)


@pytest.mark.parametrize("rows", [1, 3, 65, 203])
@pytest.mark.parametrize("least", [(0, 0), (0, 2**40), (2**40, 0)])
def test_outputs_that_pass_the_caches_are_the_same(monkeypatch, three_threads, rows, least):
    """A row of observations has 60 bytes, so blocks and threads' parts start within cache lines."""
    monkeypatch.setattr(cpu, "LEAST_STREAMED", least)

    def play(env):
        torch.manual_seed(0)
        results = [data := env.reset()]
        for count in range(12):
            step, data = env.step_and_maybe_reset(env.rand_action(data))
            results += [step, data.clone(), *([env.current_input()] if count % 5 == 4 else [])]
        return [*results, env.rollout(1), env.rollout(4, break_when_any_done=False)]

    for ours, plain in zip(play(Noisy(rows)), play(Noisy(rows, debug=True)), strict=True):
        same(ours, plain)


class Wide(KernelEnv):
    """Each number that it shows is another, so a line that is misplaced or left out is seen."""

    def __init__(self, rows, width, **settings):
        group = Group(1, Unbounded(width, dtype=torch.int16), Categorical(2))
        variables = {"start": 0, "length": 0}
        super().__init__({"a": group}, rows, variables=variables, flags=["terminated"], **settings)

    @staticmethod
    def on_reset(row):
        row.start, row.length = row.random.integers(9000), row.random.integers(2, 6)

    @staticmethod
    def on_step(row):
        row.terminated = row.steps == row.length

    @staticmethod
    def observe(row):
        for k in range(row.a.observation.shape[1]):
            row.a.observation[0, k] = row.start + 1000 * row.steps + k


@pytest.mark.parametrize("width", [65, 333])
@pytest.mark.parametrize("rows", [1, 2, 35, 259])
def test_large_outputs_that_pass_the_caches_row_by_row(monkeypatch, three_threads, rows, width):
    """Rows of 130 bytes step and observe in two loops, and those of 666 in one."""
    monkeypatch.setattr(cpu, "LEAST_STREAMED", (0, 2**40))

    def play(env):
        torch.manual_seed(0)
        results = [data := env.reset()]
        for count in range(9):
            data = data.set("_step", torch.rand(rows, 1) < 0.6) if count % 4 == 3 else data
            step, data = env.step_and_maybe_reset(env.rand_action(data))
            results += [step, data.clone()]
        return results

    envs = (Wide(rows, width, seed=0, debug=debug) for debug in (False, True))
    assert all(map(same, *map(play, envs)))


def test_an_input_may_bring_other_keys_on_every_step():
    """The transformed env takes the general path, and has no transform to change anything."""
    envs = Noisy(), TransformedEnv(Noisy())
    for env in envs:
        env.reset()
    names = ["x", ("a", "x"), ("own", "x"), ("next", "x"), ("next", "a", "x"), ("next", "state")]
    rng = random.Random(0)
    for at in range(200):  # more kinds of input than are remembered
        extra = {x: torch.rand(ROWS, 3) for x in rng.sample(names, rng.randrange(4))}
        given = [*with_actions(envs[0], rng).items(), *extra.items()]
        rng.shuffle(given)
        results = [env.step_and_maybe_reset(dict(given)) for env in envs]
        assert all(map(same, *results)), at
        for key, value in extra.items():
            if key != ("next", "state"):
                assert torch.equal(results[0][key[0] != "next"][key], value)
    assert same(*(copy.deepcopy(env).step_and_maybe_reset(dict(given))[1] for env in envs))
