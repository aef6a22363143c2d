"""`games/connect_four` against PettingZoo's, move by move."""

from collections import Counter

import numpy as np
import torch
from pettingzoo.classic.connect_four import connect_four

import marl_envs

PLAYERS = "player_0", "player_1"
DRAW = [0, 1, 0, 1, 0, 1, 1, 0, 1, 0, 1, 0, 2, 3, 2, 3, 2, 3, 3, 2, 3, 2, 3, 2]
DRAW += [4, 5, 4, 5, 4, 5, 5, 4, 5, 4, 5, 4, 6, 6, 6, 6, 6, 6]


def same_view(ours, peer, masks=True):
    for k, player in enumerate(PLAYERS):
        theirs = peer.observe(player)
        np.testing.assert_array_equal(ours["observation"][k], theirs["observation"], strict=True)
        if masks:
            assert ours["action_mask"][k].tolist() == theirs["action_mask"].tolist()
            assert ours["acting"][k] == (peer.agent_selection == player)


def test_games_match_move_by_move():
    """Row 0 plays draws, row 1 ignores the mask, and the others play legal random moves."""
    rows, random = 9, np.random.default_rng(0)
    env = marl_envs.make("games/connect_four", rows)
    peers = [connect_four.env() for _ in range(rows)]
    for peer in peers:
        peer.reset()
    data, results = env.reset(), Counter()
    for count in range(3 * len(DRAW)):
        actions = random.integers(7, size=(rows, 2))  # The waiting player's is ignored.
        for row, peer in enumerate(peers):
            same_view(data["player"][row], peer)
            mover = PLAYERS.index(peer.agent_selection)
            legal = np.flatnonzero(peer.observe(peer.agent_selection)["action_mask"])
            moves = {0: DRAW[count % len(DRAW)], 1: 3}
            actions[row, mover] = moves.get(row, random.choice(legal))
            peer.step(int(actions[row, mover]))
        step, data = env.step_and_maybe_reset(data.set(("player", "action"), torch.tensor(actions)))
        for row, peer in enumerate(peers):
            after = step["next", "player"][row]
            rewards = after["reward"].flatten().tolist()
            assert rewards == [peer.rewards[player] for player in PLAYERS]
            assert after["terminated"].flatten().tolist() == list(peer.terminations.values())
            same_view(after, peer, masks=sum(rewards) == 0)
            if step["next", "done"][row]:
                results[tuple(rewards)] += 1
                peer.reset()
    assert results[0, 0] == 3 and min(results[1, -1], results[-1, 1], results[-1, 0]) >= 5
