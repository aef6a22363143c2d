"""What `EpisodeStats`, `Seats` and `cross_play` cost, beside plain collection."""

import itertools

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.modules import ProbabilisticActor

import marl_envs
from benchmarks.timing import Result, duration, in_turns
from marl_envs import EpisodeStats, Seats, TransformedEnv, cross_play, evaluate, transforms

ROWS, STEPS = 1024, 32


class Flat(nn.Module):
    def __init__(self, dims):
        super().__init__()
        self.dims = dims

    def forward(self, observation):
        return observation.flatten(-self.dims).float()


def make(id, rows=ROWS):
    return TransformedEnv(marl_envs.make(id, rows, seed=0), transforms.InitTracker())


def actor(env, group):
    """An MLP with two layers of 64, shared by the group's agents, that samples a legal move."""
    seen, logits = (group, "observation"), (group, "logits")
    shape = env.observation_spec[seen].shape[2:]
    choices = env.full_action_spec[group, "action"].space.n
    layers = nn.Linear(shape.numel(), 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    network = nn.Sequential(Flat(len(shape)), *layers, nn.Linear(64, choices))
    parts = {"in_keys": {"logits": logits}, "distribution_class": torch.distributions.Categorical}
    if (group, "action_mask") in env.observation_spec.keys(True):
        parts["in_keys"]["mask"] = (group, "action_mask")
        parts["distribution_class"] = Legal
    return ProbabilisticActor(
        TensorDictModule(network, [seen], [logits]),
        out_keys=[(group, "action")],
        return_log_prob=True,
        **parts,
    )


class Legal(torch.distributions.Categorical):
    def __init__(self, logits, mask):
        super().__init__(logits=logits.masked_fill(~mask, -1e9))

    @property
    def deterministic_sample(self):
        return self.mode


def batches(env, policy):
    return iter(Collector(env, policy, frames_per_batch=ROWS * STEPS, total_frames=-1))


def stats_cost(**timing):
    for id, group in ("mpe/simple_spread", "agent"), ("games/connect_four", "player"):
        env = make(id)
        source, stats = batches(env, actor(env, group)), EpisodeStats(env)
        # Consecutive batches, with time for the rows' episodes to drift apart first.
        kept = itertools.cycle([x.clone() for x in itertools.islice(source, 2, 10)])
        collecting, counting = in_turns(
            lambda source=source: next(source),
            lambda stats=stats, kept=kept: stats(next(kept)),
            **timing,
        )
        figures = f"{duration(counting)} for a batch that takes {duration(collecting)}"
        work = f"EpisodeStats over collection, {id}"
        yield Result(work, figures, counting / collecting, 0.05, at_most=True)


def seats_cost(**timing):
    """The same collector, with one policy in all seats, and with seats drawn from four.

    Without `agents_apart`, a policy runs on whole rows. So where a row's agents each draw their
    own, the four do 1.75 times the arithmetic of one with two agents, and 2.3 times with three.
    """
    for id, group, by_team, apart in (
        ("mpe/simple_spread", "agent", True, False),
        ("games/connect_four", "player", False, True),
        ("mpe/simple_spread", "agent", False, True),
        ("games/connect_four", "player", False, False),
        ("mpe/simple_spread", "agent", False, False),
    ):
        alone, seated = make(id), make(id)
        policies = {name: actor(seated, group) for name in "abcd"}
        seats = Seats(
            seated, policies, {group: [*policies]} if by_team else None, agents_apart=apart
        )
        sources = batches(alone, actor(alone, group)), batches(seated, seats)
        one, four = in_turns(*(lambda x=x: next(x) for x in sources), **timing)
        work = f"Seats of four over one policy, {id}, drawn by {'team' if by_team else 'agent'}"
        work += ", with agents_apart" * apart
        figures = f"{duration(four)} a batch, {duration(one)}"
        yield Result(work, figures, four / one, 2, at_most=True)


def cross_play_cost(episodes=32, **timing):
    """A table of 8 policies, with a row for each of its games, and one pairing after another."""
    id = "games/connect_four"
    whole, small = make(id, 64 * episodes), make(id, episodes)
    policies = {name: actor(whole, "player") for name in "abcdefgh"}
    pairings = [
        Seats(small, {"x": one, "y": other}, {"player_0": "x", "player_1": "y"}, record=())
        for one, other in itertools.product(policies.values(), repeat=2)
    ]
    together, apart = in_turns(
        lambda: cross_play(whole, policies, episodes, progress=False),
        lambda: [evaluate(small, x, episodes, 0, deterministic=False) for x in pairings],
        **{"rounds": 3, **timing},
    )
    figures = f"{duration(together)} as one batch, {duration(apart)}"
    yield Result("cross_play of 8 policies over 64 evaluations", figures, apart / together, None)

    calls = []
    policies["a"].register_forward_hook(lambda *_: calls.append(1))
    cross_play(whole, policies, episodes, progress=False)
    figures = f"{len(calls)} steps of the batch; a game has at most 42 moves"
    yield Result("cross_play's steps over one game's", figures, len(calls) / 42, 1, at_most=True)
