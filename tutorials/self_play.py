"""Learn Connect Four by playing against a pool of the learner's past selves.

    python -m tutorials.self_play [cross_play.png]

`Seats` gives each game the learner in one seat and a past self in the other, and notes who played.
`cross_play` then plays every self against every other.
"""

import sys
from copy import deepcopy
from itertools import islice

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical
from torchrl.envs import ExplorationType, exploration_type

import marl_envs
from marl_envs import EpisodeStats, Seats, cross_play, iter_episodes

GAMES = 512  # for each update


class Player(nn.Module):
    """Plays either seat: each sees the board as its own pieces and the other's."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Flatten(-3), nn.Linear(84, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        )
        self.moves, self.value = nn.Linear(128, 7), nn.Linear(128, 1)

    def judge(self, players: TensorDictBase) -> tuple[Categorical, Tensor]:
        """The chances of the moves, and the outcome that is expected."""
        features = self.network(players["observation"].float())
        # Not -inf: the player who waits has no legal move, and would get NaN.
        logits = self.moves(features).masked_fill(~players["action_mask"], -1e9)
        return Categorical(logits=logits, validate_args=False), self.value(features).squeeze(-1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        players = tensordict["player"]
        moves, _ = self.judge(players)
        greedy = exploration_type() == ExplorationType.DETERMINISTIC
        players["action"] = moves.mode if greedy else moves.sample()
        players["log_prob"] = moves.log_prob(players["action"])
        return tensordict


def learners_moves(games: TensorDictBase, seats: Seats) -> TensorDictBase:
    """From `[game, time]`, one flat batch of the learner's turns, each with its game's outcome."""
    rewards = games["next", "player", "reward"].squeeze(-1)
    players = games["player"].select("observation", "action_mask", "action", "log_prob")
    players["outcome"] = rewards.sum(1, keepdim=True).expand_as(rewards)
    return players[seats.steps_of("learner", games).squeeze(-1)]


def ppo_loss(learner: Player, turns: TensorDictBase) -> Tensor:
    moves, value = learner.judge(turns)
    advantage = turns["outcome"] - value.detach()
    ratio = (moves.log_prob(turns["action"]) - turns["log_prob"]).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return (0.5 * (turns["outcome"] - value) ** 2 - gain - 0.03 * moves.entropy()).mean()


def either_seat(pool: list[str]) -> list[dict]:
    return [{"player_0": "learner", "player_1": pool}, {"player_0": pool, "player_1": "learner"}]


def main(generations: int = 6, updates: int = 25, picture: str | None = None):
    """Returns the table of all generations. Each is a copy of the learner after `updates` more."""
    torch.manual_seed(0)
    learner = Player()
    optimizer = torch.optim.Adam(learner.parameters(), lr=1e-3)
    pool = {"self 0": deepcopy(learner)}

    with marl_envs.make("games/connect_four", GAMES, seed=0) as env:
        seats = Seats(env, {"learner": learner, **pool}, either_seat([*pool]), record=["learner"])
        stats, batches = EpisodeStats(env, seats), iter_episodes(env, seats, GAMES)
        for generation in range(1, generations + 1):
            for games in islice(batches, updates):
                turns = learners_moves(games, seats)
                for _ in range(2):
                    for some in torch.randperm(len(turns)).chunk(4):
                        optimizer.zero_grad()
                        ppo_loss(learner, turns[some]).backward()
                        optimizer.step()
            figures = stats(games)
            print(
                f"generation {generation}: the learner's return against its pool of {len(pool)} is "
                f"{figures['policy/learner/player/return']:+.2f}, in games of "
                f"{figures['length']:.1f} moves"
            )
            name = f"self {generation}"
            pool[name] = deepcopy(learner)
            seats.add(name, pool[name])
            seats.set_lineups(either_seat([*pool]))
        table = cross_play(env, pool, episodes=200)
    print(f"\n{table}")
    if picture:
        table.draw(picture)
    return table


if __name__ == "__main__":
    main(picture=sys.argv[1] if len(sys.argv) > 1 else None)
