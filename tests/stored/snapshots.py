"""The envs that format 1 snapshots were taken from, and when each was taken."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torchrl.envs as theirs
from support import isaac_stand_in
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import GRUModule, LSTMModule

import marl_envs
from marl_envs import (
    AgentsAsBatch,
    FlatBatch,
    InGroup,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    make,
)
from marl_envs import transforms as ours
from marl_envs.testing import CountingEnv
from stored.kernels import Cards, Hunt, Teams
from stored.plain import Drift, Store
from stored.tape import DATA, act, autoreset_steps
from stored.tensors import Herd, Peak, Plant, Unlike, Walk

ARCHIVE = "snapshots_v1.zip"
TOLERANCE = 1e-4
EPISODES = DATA / "episodes_v1"
EPISODES_COMMAND = "run games/connect_four --envs 3 --episodes 5 --seed 1".split()  # noqa: SIM905

# When a snapshot is taken: before any reset, in the middle of a run, or after a plain step on which
# some rows ended.
NEW, RUNNING, ENDED = "new", "running", "ended"


class Case(NamedTuple):
    build: Callable  # takes a seed
    moment: str = RUNNING
    others: tuple = ()  # further envs that the snapshot fits
    change: Callable | None = None  # what the user does to the env a few steps before saving
    frozen: bool = False  # the normalisers are frozen, in the saved env and in the loading one
    policy: Callable | None = None


def freeze(env):
    for transform in env.transform:
        if isinstance(transform, ours.NormalizeObservation | ours.NormalizeReward):
            transform.freeze()


def lead_up(case, env):
    if case.moment == NEW:
        return case.change and case.change(env)
    data, policy = env.reset(), case.policy() if case.policy else lambda data: data
    for step in range(9):
        if step == 6 and case.change:
            case.change(env)
        if step == 6 and case.frozen:
            freeze(env)
        _, data = env.step_and_maybe_reset(env.rand_action(policy(data)))
    if case.moment == ENDED:
        for _ in range(200):
            data = env.step_mdp(env.step(env.rand_action(policy(data))))
            if data["done"].any() and (data["done"].numel() == 1 or not data["done"].all()):
                return None
            data = env.maybe_reset(data)
        raise AssertionError("No row ended alone.")


def go_on(case, env, tape):
    data = env.reset() if case.moment == NEW else env.current_input()
    tape.returned("current", data)
    if case.moment == ENDED:
        data = env.maybe_reset(data)
        tape.returned("reset", data)
    policy = case.policy() if case.policy else lambda data: data
    for _ in range(12):
        data = autoreset_steps(env, tape, policy(data), 1)
    data = env.reset()
    tape.returned("full reset", data)
    tape.returned("plain", env.step(act(env, tape, policy(data)))["next"])


def over(build, *transforms):
    """`build`'s env under transforms, each given as a function that makes it."""
    return lambda seed: TransformedEnv(build(seed=seed), [make() for make in transforms])


def by_id(id, *args, **options):
    return partial(make, id, *args, **options)


def batch(kind, n, build, **options):
    def make_batch(seed):
        return kind(n, build, [{"seed": seed + 100 * at} for at in range(n)], **options)

    return make_batch


def view(kind, build):
    return lambda seed: kind(build(seed=seed))


def recurrent(kind, group):
    """A policy with fixed weights, whose memory shows in the data."""
    core = kind(3, 2, in_key="observation", out_key="memory")
    with torch.no_grad():
        for weights in core.parameters():
            weights.copy_(torch.arange(weights.numel()).view(weights.shape).sin() / 2)
    head = TensorDictModule(torch.neg, ["memory"], ["scores"])
    return InGroup(group, TensorDictSequential(core, head).requires_grad_(False))


def remembering(kind, moment):
    policy = partial(recurrent, kind, "wolves")
    build = over(HERD, ours.InitTracker, lambda: ours.RecurrentState(policy()))
    return Case(build, moment, policy=policy)


def set_wind(env):
    """Some rows play with one option, and some are due another."""
    env.set_reset_options({"wind": 0.5})
    env.set_reset_options(
        {"wind": -2.0}, torch.arange(env.batch_size.numel()).view(env.batch_size) < 2
    )


def from_gymnasium(kind, id, seed, **options):
    import gymnasium

    if kind == "single":
        return marl_envs.from_gymnasium(gymnasium.make(id, **options), seed=seed)
    return marl_envs.from_gymnasium(gymnasium.make_vec(id, 3, kind, **options), seed=seed)


def from_tianshou(seed):
    import gymnasium
    from tianshou.env import DummyVectorEnv

    rows = [partial(gymnasium.make, "CartPole-v1", max_episode_steps=n) for n in (4, 5, 7)]
    return marl_envs.from_tianshou(DummyVectorEnv(rows), seed=seed)


def from_pettingzoo(seed):
    from mpe2 import simple_speaker_listener_v4

    return marl_envs.from_pettingzoo(simple_speaker_listener_v4.env(max_cycles=3), seed=seed)


def from_vmas(seed):
    import vmas

    return marl_envs.from_vmas(vmas.make_env("balance", num_envs=3, max_steps=4, seed=0), seed=seed)


def from_isaaclab(task, seed):
    return marl_envs.from_isaaclab(isaac_stand_in.in_torch_alone(task()), seed=seed)


def counting(seed):
    return CountingEnv([2, 3, 5], 2, lifetimes=[2, 9], respawn=True, seed=seed)


def stagger(env):
    env.reset_rows([0])


HERD, WALK = partial(Herd, 4, max_steps=6), partial(Walk, 3)
SEEN, REWARD = [("walkers", "observation")], [("walkers", "reward")]
OURS = {
    "InitTracker": ours.InitTracker,
    "StepCounter": partial(ours.StepCounter, 4),
    "RewardSum": ours.RewardSum,
    "TeamReward": partial(ours.TeamReward, 0.5, reduce="sum"),
    "NormalizeReward": partial(ours.NormalizeReward, 0.9, clip=3.0),
    "NormalizeObservation": partial(ours.NormalizeObservation, clip=2.0),
    "Peak": partial(Peak, 0.9),
    "FrameStack": partial(ours.FrameStack, 3),
    "PreviousAction": ours.PreviousAction,
    "AgentId": partial(ours.AgentId, one_hot=True),
    "LifeId": ours.LifeId,
}
PER_ROW = [make for name, make in OURS.items() if "Normalize" not in name and name != "Peak"]
NORMALISERS = OURS["NormalizeObservation"], OURS["NormalizeReward"]
THEIRS = {
    "CatFrames": partial(theirs.CatFrames, 3, dim=-1, in_keys=SEEN),
    "RewardSum": theirs.RewardSum,
    "StepCounter": partial(theirs.StepCounter, 3),
    "InitTracker": theirs.InitTracker,
    "VecNormV2": partial(theirs.VecNormV2, SEEN + REWARD, reduce_batch_dims=True),
    "ObservationNorm": partial(theirs.ObservationNorm, 1.0, 2.0, in_keys=SEEN),
    "TimeMaxPool": partial(theirs.TimeMaxPool, SEEN, T=3),
    "RewardScaling": partial(theirs.RewardScaling, 1.0, 2.0, in_keys=REWARD),
}
FLAT = {
    "TargetReturn": partial(theirs.TargetReturn, 5.0),
    "LastAction": theirs.transforms.LastAction,
}
GYM = partial(from_gymnasium, max_episode_steps=5)
RESTART = {"on_failure": "restart"}


def on_workers(id, *transforms, **options):
    """Saved on two workers. The batch's shape differs on others, so `FlatBatch` hides it."""
    builds = [
        over(view(FlatBatch, by_id(id, 6, n, max_steps=5, **options)), *transforms)
        for n in (2, 0, 3)
    ]
    return Case(builds[0], others=tuple(builds[1:]), change=stagger)


def herds(kind, n, *transforms, **options):
    def build(seed):
        env = kind(
            n,
            over(partial(Herd, 6 // n), *transforms) if transforms else partial(Herd, 6 // n),
            {"seed": seed},
            **options,
        )
        return FlatBatch(env)

    return build


AT_EVERY_MOMENT = {
    "herd": Case(HERD, change=set_wind),
    "plant": Case(partial(Plant, 3)),
    "teams": Case(
        partial(Teams, 5, max_steps=9), change=lambda env: env.set_reset_options({"bonus": 3.0})
    ),
    "all our transforms": Case(over(HERD, *OURS.values())),
    "TorchRL's transforms": Case(over(WALK, *THEIRS.values())),
    "AgentsAsBatch": Case(view(AgentsAsBatch, counting)),
    "PaddedAgents": Case(view(PaddedAgents, HERD)),
    "FlatBatch": Case(view(FlatBatch, partial(Herd, (2, 3)))),
    "serial stores": Case(batch(SerialEnv, 3, Store)),
    "transformed drift": Case(over(partial(Drift, 4), ours.StepCounter, OURS["FrameStack"])),
    "herds on workers": Case(herds(ParallelEnv, 2), others=(herds(SerialEnv, 3),), change=set_wind),
    "gymnasium, rows": Case(by_id("gymnasium/CartPole-v1", 3, max_steps=5)),
    "gymnasium, sync": Case(partial(GYM, "sync", "Pendulum-v1")),
    "gymnasium, native": Case(partial(GYM, "vector_entry_point", "CartPole-v1")),
    "pettingzoo, parallel": Case(by_id("pettingzoo/mpe2.simple_tag_v4", 2, max_cycles=4)),
    "pettingzoo, turns": Case(by_id("pettingzoo/classic.tictactoe_v3", 3)),
    "tianshou": Case(from_tianshou),
    "vmas, from a spare": Case(by_id("vmas/navigation", 3, max_steps=4, n_agents=2)),
    "vmas, row by row": Case(by_id("vmas/give_way", 3, max_steps=4)),
}
# All rows of these end together, unless one is reset early.
IN_STEP = ("gymnasium", "pettingzoo, parallel", "vmas")

CASES = {
    f"{name}, {moment}": case._replace(
        moment=moment,
        change=stagger if moment != NEW and name.startswith(IN_STEP) else case.change,
    )
    for name, case in AT_EVERY_MOMENT.items()
    for moment in (NEW, RUNNING, ENDED)
}
CASES |= {f"our {name}": Case(over(HERD, make)) for name, make in OURS.items()}
CASES |= {f"TorchRL's {name}": Case(over(WALK, make)) for name, make in THEIRS.items()}
CASES |= {f"TorchRL's {name}": Case(over(partial(Drift, 3), make)) for name, make in FLAT.items()}
CASES |= {
    "frozen normalisers": Case(over(HERD, *NORMALISERS), frozen=True),
    "RewardSum by episode": Case(over(HERD, partial(ours.RewardSum, per="episode"))),
    "chosen groups": Case(
        over(
            HERD,
            partial(ours.FrameStack, 2, groups=["sheep"]),
            partial(ours.NormalizeObservation, groups=["wolves"]),
        )
    ),
    "RecurrentState, GRU": remembering(GRUModule, RUNNING),
    "RecurrentState, LSTM": remembering(LSTMModule, ENDED),
    "TorchRL's FrameSkipTransform": Case(
        over(partial(Walk, 3, length=8), ours.RewardSum, partial(theirs.FrameSkipTransform, 2)),
        change=stagger,
    ),
    "ours between TorchRL's": Case(
        over(WALK, THEIRS["CatFrames"], *NORMALISERS, THEIRS["StepCounter"], ours.LifeId), ENDED
    ),
    "transforms in two layers": Case(over(over(HERD, ours.RewardSum), OURS["FrameStack"])),
    "transforms around a view": Case(
        over(view(AgentsAsBatch, over(counting, ours.RewardSum)), OURS["FrameStack"])
    ),
    "two views": Case(view(AgentsAsBatch, view(PaddedAgents, partial(Unlike, 3)))),
    "unlike agents": Case(partial(Unlike, 3), ENDED),
    "counting": Case(counting),
    "herd, no batch": Case(Herd),
    "cards": Case(partial(Cards, 3, max_steps=10), ENDED),
    "hunt, debug": Case(partial(Hunt, 4, ends_when="prey", debug=True)),
    "transformed teams": Case(over(partial(Teams, (2, 3)), ours.RewardSum, ours.LifeId), ENDED),
    "transformed store": Case(over(Store, ours.RewardSum, *NORMALISERS), ENDED),
    "serial drifts": Case(batch(SerialEnv, 2, partial(Drift, 3))),
    "serial plants": Case(batch(SerialEnv, 2, partial(Plant, 3))),
    "serial TorchRL stacks": Case(
        batch(SerialEnv, 2, lambda seed: theirs.TransformedEnv(Store(seed), theirs.StepCounter(4)))
    ),
    "stores on workers": Case(batch(ParallelEnv, 2, Store), ENDED),
    "normalisers in workers": Case(batch(ParallelEnv, 2, over(HERD, *NORMALISERS))),
    "transforms in workers": Case(
        herds(ParallelEnv, 2, ours.RewardSum, OURS["FrameStack"], ours.StepCounter),
        others=(herds(SerialEnv, 3, ours.RewardSum, OURS["FrameStack"], ours.StepCounter),),
    ),
    "workers that restart": Case(
        over(herds(ParallelEnv, 2, **RESTART), *PER_ROW),
        others=(over(herds(ParallelEnv, 3, **RESTART), *PER_ROW),),
        change=set_wind,
    ),
    "tag on workers": on_workers("mpe/simple_tag", *NORMALISERS, ours.RewardSum),
    "gymnasium on workers": Case(by_id("gymnasium/CartPole-v1", 4, 2, max_steps=5), change=stagger),
    "vmas on workers": Case(by_id("vmas/discovery", 4, 2, max_steps=4), change=stagger),
    "gymnasium, single": Case(partial(GYM, "single", "Acrobot-v1")),
    "gymnasium, infos": Case(
        by_id("gymnasium/CliffWalking-v1", 3, max_steps=5, info_keys=["prob"])
    ),
    "gymnasium, same step": Case(
        partial(GYM, "sync", "CartPole-v1", vector_kwargs={"autoreset_mode": "SameStep"}),
        ENDED,
        change=stagger,
    ),
    "pettingzoo, single": Case(from_pettingzoo),
    "isaaclab": Case(partial(from_isaaclab, isaac_stand_in.Direct), ENDED),
    "isaaclab, agents": Case(partial(from_isaaclab, isaac_stand_in.several)),
    "from_vmas": Case(from_vmas, change=stagger),
}
CASES |= {
    f"vmas, {name}": Case(by_id(f"vmas/{name}", 3, max_steps=5, **options), change=stagger)
    for name, options in {
        "transport": {"package_mass": 2},
        "simple_tag": {"continuous_actions": False},
        "dropout": {},
        "simple_push": {},
        "joint_passage": {},
        "sampling": {},
    }.items()
}
CASES |= {
    id.replace("/", ", "): Case(by_id(id, 3, max_steps=5), ENDED, change=stagger)
    for id in (
        "arena/skirmish",
        "games/connect_four",
        "mpe/simple_adversary",
        "mpe/simple_push",
        "mpe/simple_reference",
        "mpe/simple_speaker_listener",
        "mpe/simple_spread",
        "mpe/simple_spread_tensor",
    )
}

ARCHIVE_2 = "snapshots_v2.zip"
# Workers add nothing to the format that a serial batch doesn't.
IN_FORMAT_2 = [name for name in CASES if "workers" not in name]
