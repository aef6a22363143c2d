"""After an error, an env either is as it was, or refuses to go on until it is reset."""

import numpy as np
import pytest
import torch
from support import flat, step
from torchrl.data import Categorical, Unbounded
from torchrl.envs import FrameSkipTransform

import marl_envs
from marl_envs import CallOrderError, InputError, ResetOptions, TransformedEnv, transforms
from marl_envs.env.packing import Packer

SEEN = ("a", "observation")


class Halves(marl_envs.MultiAgentEnv):
    """Counts its steps twice, from 100. Between the two counts it raises `error`, once."""

    def __init__(self, max_steps=5, agents=1):
        groups = {"a": marl_envs.Group(agents, Unbounded(2), Categorical(2))}
        super().__init__(groups, 2, max_steps=max_steps, options={"goal": 0}, seed=0)
        self.counts, self.error = torch.zeros(2, agents, 2), None
        self.declare_state(ignored=["error"])

    def on_reset(self, mask):
        self.counts[mask] = 100

    def on_step(self, actions):
        self.counts[..., 0] += 1
        error, self.error = self.error, None
        if error:
            raise error
        self.counts[..., 1] += 1
        return {"a": {"reward": 1}}

    def fail_next(self):
        self.error = ZeroDivisionError()

    def observe(self):
        return {"a": self.counts}


def require_reset_needed(env, data):
    for call in lambda: step(env, data), env.state_dict:
        with pytest.raises(CallOrderError, match="last call failed"):
            call()


def require_sound(env):
    assert flat(step(env, env.reset())[1], *SEEN) in ([101] * 4, [102] * 4)
    env.state_dict()


WRAPPERS = {
    "none": lambda env: env,
    "ours": lambda env: TransformedEnv(env, transforms.StepCounter()),
    "skip": lambda env: TransformedEnv(env, FrameSkipTransform(2)),
    "two": lambda env: marl_envs.FlatBatch(ResetOptions(env)),
}


@pytest.mark.parametrize("error", [InputError, KeyboardInterrupt])
@pytest.mark.parametrize("through_inner", [False, True])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_half_a_step_stops_the_env_and_its_wrapper(wrap, through_inner, error):
    env = wrap(inner := Halves())
    data, inner.error = env.reset(), error("mine")
    own = inner.current_input()
    with pytest.raises(error, match="mine"):
        step(inner, own) if through_inner else step(env, data)
    require_reset_needed(inner, own)
    with pytest.raises(CallOrderError):
        env.state_dict()
    require_reset_needed(env, data)
    require_sound(env)
    inner.state_dict()


@pytest.mark.parametrize("wrap", ["none", "ours", "skip"])
def test_a_sampler_that_is_refused_in_mid_step_loses_no_ending_silently(wrap):
    highs = [5]
    samplers = {"goal": lambda random: random.integers(0, highs[-1])}
    env = WRAPPERS[wrap](ResetOptions(Halves(1), samplers))
    data = env.reset()
    highs.append(0)
    with pytest.raises(InputError, match="needs a reset"):
        step(env, data)
    require_reset_needed(env, data)


def test_an_interrupt_after_the_engines_step_stops_the_env(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    for method in "step", "step_and_maybe_reset":
        env = Halves()
        data = env.rand_action(env.reset())
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Packer, "pack_values", interrupt)
            getattr(env, method)(data)
        require_reset_needed(env, data)
    export = marl_envs.to_gymnasium(Halves())
    export.reset()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(export), "_infos", interrupt)
        export.step(np.zeros(2, int))
    with pytest.raises(CallOrderError):
        export.step(np.zeros(2, int))


def test_half_a_step_through_an_export_is_not_saved():
    export = marl_envs.to_gymnasium(env := Halves())
    export.reset()
    env.error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        export.step(np.zeros(2, int))
    with pytest.raises(CallOrderError):
        env.state_dict()
    export.reset()
    env.state_dict()


@pytest.mark.parametrize("theirs", [False, True])
def test_a_refused_reset_changes_nothing_in_a_collector(theirs):
    def collector():
        made = marl_envs.Collector(Halves(), frames_per_batch=4, return_same_td=theirs)
        return made.next(), made

    (_, own), (_, twin) = collector(), collector()
    with pytest.raises(InputError):
        own.reset(options={"gaol": 1})
    with pytest.raises(InputError, match="'frames'"):
        own.load_state_dict({k: x for k, x in collector()[1].state_dict().items() if k != "frames"})
    got, expected = own.next(), twin.next()
    for key in SEEN, ("collector", "traj_ids"):
        assert torch.equal(got[key], expected[key])


def test_a_batch_that_postproc_loses_is_followed_by_new_episodes():
    errors = [ZeroDivisionError]

    def postproc(batch):
        if errors:
            raise errors.pop()
        return batch

    collector = marl_envs.Collector(Halves(), frames_per_batch=4, postproc=postproc)
    with pytest.raises(ZeroDivisionError):
        next(collector.iterator())
    assert flat(next(collector.iterator())[0], *SEEN) == [100, 100, 101, 101]


def test_a_failed_collect_episodes_leaves_no_old_input_usable():
    env = Halves()
    data, actions = env.reset(), iter([0, 1, 2])
    with pytest.raises(InputError, match="from 0 to 1"):
        marl_envs.collect_episodes(
            env, lambda x: x.set(("a", "action"), torch.full((2, 1), next(actions))), 2
        )
    with pytest.raises(CallOrderError):
        step(env, data)


def test_a_reset_that_is_tried_again_has_the_same_seeds(monkeypatch):
    env, twin = (marl_envs.make("gymnasium/CartPole-v1", 2, seed=0) for _ in range(2))

    def reset(self, seed=None, options=None):
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("gymnasium.envs.classic_control.CartPoleEnv.reset", reset)
        env.reset()
    assert torch.equal(env.reset()["observation"], twin.reset()["observation"])


def test_seats_keep_their_memories_through_a_policys_error():
    env, errors = TransformedEnv(Halves(agents=2), transforms.InitTracker()), []

    def fails(data):
        if errors:
            raise errors.pop()
        return data.set(("a", "action"), torch.zeros(data["a"].shape, dtype=torch.int64))

    def counts(data):
        count = data.get(("a", "count"), torch.zeros(*data["a"].shape, 1)) + 1
        return data.set(("a", "count"), count).set(("a", "action"), count[..., 0].long() % 2)

    lineups = {"a_0": "counts", "a_1": "fails"}
    seats = marl_envs.Seats(env, {"counts": counts, "fails": fails}, lineups)
    data, seen = env.reset(), []
    for at in range(4):
        if at == 2:
            errors.append(ZeroDivisionError)
            with pytest.raises(ZeroDivisionError):
                seats(data.clone())
        transition, data = env.step_and_maybe_reset(seats(data))
        seen.append(transition["a", "count"].max().item())
    assert seen == [1, 2, 3, 4]


def test_a_wrapper_of_a_failed_env_takes_a_reset_of_every_row_and_keeps_its_checkpoint():
    env = TransformedEnv(inner := Halves())
    collector = marl_envs.Collector(env, frames_per_batch=4)
    inner.error = ZeroDivisionError()
    with pytest.raises(ZeroDivisionError):
        step(inner, inner.current_input())
    with pytest.warns(UserWarning, match="last call failed"):
        assert "next_input" not in collector.state_dict()
    assert flat(step(env, env.reset_rows([0, 1]))[1], *SEEN) == [101] * 4


def test_a_workers_half_step_is_not_saved(closing):
    env = closing(marl_envs.ParallelEnv(2, Halves, mp_start_method="fork"))
    outer = marl_envs.FlatBatch(env)
    data, saved = outer.reset(), env.state_dict()
    env.fail_next()
    with pytest.raises(marl_envs.WorkerError):
        step(outer, data)
    with pytest.raises(InputError, match="last call failed"):
        env.state_dict()
    env.load_state_dict(saved)
    assert flat(step(env, env.current_input())[1], *SEEN) == [101] * 8
