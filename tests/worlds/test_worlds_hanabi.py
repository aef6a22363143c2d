"""`hanabi/...` against JaxMARL's, move by move."""

from collections import Counter

import jax
import numpy as np
import pytest
import torch
from jaxmarl.environments.hanabi import Hanabi
from numpy.testing import assert_array_equal
from support.beside_jaxmarl import batched, blank, keys, on_host, stacked, variables, where
from support.marks import slow
from support.same_distribution import assert_same_distribution

import marl_envs
from marl_envs import InputError

SMALL = {"num_colors": 2, "hand_size": 2, "max_info_tokens": 3, "max_life_tokens": 1}
ODD = {
    "num_agents": 4,
    "num_colors": 3,
    "num_ranks": 6,
    "num_cards_of_rank": [4, 3, 2, 2, 2, 1],
    "max_info_tokens": 5,
    "max_life_tokens": 2,
    "shuffle_player_order": True,
}


def choose(peer, state, legal, random):
    """Moves of players who look at their own cards. Some rows blunder, and some never play."""
    rows, slots = np.arange(len(legal)), peer.hand_size
    hand = state.player_hands[rows, state.cur_player_idx.argmax(-1)]
    colour, rank = hand.sum(-1).argmax(-1), hand.sum(-2).argmax(-1)
    ahead = rank - state.fireworks.sum(-1)[rows[:, None], colour]
    left = peer.num_cards_of_rank - state.discard_pile.sum(1)
    spare = left[rows[:, None], colour, rank] > 1
    care, blunders = np.array([(1e4, 1e-9), (1e4, 1e-9), (3, 3), (1e-3, 1e-9)])[rows % 4].T
    weights = np.ones(legal.shape)
    weights[:, :slots] = np.where(ahead < 0, 100, np.where(spare, 0.1, 1e-6))
    weights[:, slots : 2 * slots] = np.where(ahead == 0, care[:, None], blunders[:, None])
    return (weights * legal / random.exponential(size=legal.shape)).argmax(-1)


def events(peer, before, action, after, reward):
    tokens, slots = [x.info_tokens.sum(-1) for x in (before, after)], peer.hand_size
    completes = after.fireworks[..., -1].sum(-1) > before.fireworks[..., -1].sum(-1)
    found = {
        "perfect": after.fireworks.all((1, 2)),
        "score taken back": reward < 0,
        "last round played out": after.last_round_count == peer.num_agents + 1,
        "life lost": after.life_tokens.sum(-1) < before.life_tokens.sum(-1),
        "token for a firework": completes & (tokens[1] > tokens[0]),
        "no room for that token": completes & (tokens[1] == tokens[0]),
        "no tokens": tokens[1] == 0,
        "short hand": ~after.player_hands.any((3, 4)).all((1, 2)),
        "discard": action < slots,
        "colour hint": np.isin(action, peer.color_action_range),
        "rank hint": np.isin(action, peer.rank_action_range),
    }
    return {name: int(x.sum()) for name, x in found.items()}


@pytest.mark.parametrize(
    ("id", "options", "reference", "weighted"),
    [
        ("full", {}, {}, False),
        slow("full", {}, {}, True),
        slow("full", ODD, ODD, True),
        slow("small", {}, SMALL, False),
    ],
    ids=["full", "weighted", "odd sizes", "small"],
)
def test_games_match_move_by_move(id, options, reference, weighted):
    rows, random, happened = 64, np.random.default_rng(0), Counter()
    peer = Hanabi(**reference)
    env = marl_envs.make(f"hanabi/{id}", rows, seed=0, weighted_knowledge=weighted, **options)
    cards, wait = peer.num_colors * peer.num_ranks, peer.num_moves - 1
    deal = batched(lambda x, y: peer.get_first_state(peer._one_hot_encode_deck(x), y))

    @batched
    def step(key, state, actions):
        moves = dict(zip(peer.agents, actions, strict=True))
        seen, state, rewards, done, _ = peer.step_env(key, state, moves)
        return stacked(seen, peer.agents), state, stacked(rewards, peer.agents), done["__all__"]

    see_start = batched(lambda x: stacked(peer.get_obs(x, x, wait), peer.agents))
    legal_moves = batched(lambda x: stacked(peer.get_legal_moves(x), peer.agents))

    def compare(data, seen, state):
        legal = np.array(legal_moves(state))
        # Without weights, a card's values are those that the reference holds as its knowledge.
        bits = seen.copy()
        blocks = bits[..., -peer.v0_belief_n_feats :].reshape(
            *seen.shape[:2], seen.shape[1], peer.hand_size, -1
        )
        for agent in range(peer.num_agents):
            order = state.seat_order.argsort(-1)[:, agent, None] + np.arange(peer.num_agents)
            known = state.card_knowledge[np.arange(rows)[:, None], order % peer.num_agents]
            blocks[:, agent, ..., :cards] = known
        ours = data["agent"]
        assert ours["observation"].dtype == (torch.float32 if weighted else torch.uint8)
        assert np.abs(ours["observation"].numpy() - (seen if weighted else bits)).max() < 1e-6
        assert_array_equal(ours["action_mask"], legal)
        assert_array_equal(ours["acting"][..., 0], legal[..., wait] == 0)
        return legal

    data, starts, draws = env.reset(), np.ones(rows, bool), keys(rows)
    state, seen = blank(jax.vmap(peer.reset), rows), np.zeros((rows, peer.num_agents, 1))
    for _ in range(260 if reference else 170):
        own = variables(env)
        state = where(starts, on_host(deal(own["deck"], own["seats"])), state)
        seen = np.where(starts[:, None, None], see_start(state), seen)
        legal = compare(data, seen, state)
        mover = np.arange(rows), legal[..., wait].argmin(-1)
        actions = random.integers(wait + 1, size=legal.shape[:2])  # The waiting ones' are ignored.
        actions[mover] = choose(peer, state, legal[mover], random)
        played, data = env.step_and_maybe_reset(
            data.set(("agent", "action"), torch.tensor(actions))
        )
        seen, after, rewards, starts = on_host(step(draws, state, actions))
        ours = played["next"]
        compare(ours, seen, after)
        assert_array_equal(ours["agent", "reward"][..., 0], rewards)
        assert_array_equal(ours["reward"], rewards[:, :1])
        assert_array_equal(ours["terminated"][:, 0], starts)
        assert not ours["truncated"].any()
        happened.update(events(peer, state, actions[mover], after, rewards[:, 0]))
        state = after
    assert min(happened.values()) >= 3, happened


def test_deals_have_the_references_distribution():
    env = marl_envs.make("hanabi/full", 2_000, seed=0, shuffle_player_order=True)
    env.reset()
    state = on_host(batched(Hanabi(shuffle_player_order=True).reset_game)(keys(2_000)))
    parts = state.player_hands.reshape(2_000, 10, -1), state.deck[:, 10:].reshape(2_000, 40, -1)
    own, theirs = variables(env), np.concatenate(parts, 1).argmax(-1)
    samples = (own["deck"] @ [5, 1], own["seats"]), (theirs, state.seat_order)
    assert_array_equal(*(np.sort(decks) for decks, _ in samples))
    assert_same_distribution(
        *(
            [
                {"seats": tuple(order), "pair": tuple(deck[:2] % 5), **dict(enumerate(deck))}
                for deck, order in zip(*sample, strict=True)
            ]
            for sample in samples
        )
    )


def test_an_illegal_move_loses_the_game():
    """With no token spent: a discard, a wait, a hint that touches no card, and one that does."""
    env = marl_envs.make("hanabi/full", 4)
    data = env.reset()
    env.variables["fireworks"][:, 0] = 2
    env.variables["hands"][:, 1, :, 0] = 3
    data["agent", "action"] = torch.tensor([[0, 20], [20, 20], [12, 20], [13, 20]])
    after = env.step(data)["next"]
    assert after["terminated"].flatten().tolist() == [True, True, True, False]
    assert after["agent", "reward"][..., 0].tolist() == [[-2, -2]] * 3 + [[0, 0]]


def test_everyone_has_a_legal_action_even_with_an_empty_hand():
    sizes = {"hand_size": 1, "max_info_tokens": 1, "max_life_tokens": 10}
    env = marl_envs.make("hanabi/very_small", 16, seed=0, debug=True, **sizes)
    after = env.rollout(40, break_when_any_done=False)["next"]
    masks = after["agent", "action_mask"]
    assert masks.any(-1).all() and masks[..., -1].all(-1).any()
    assert (masks[..., -1].all(-1) <= after["done"][..., 0]).all()


@pytest.mark.parametrize(
    ("id", "players", "values", "moves"),
    [
        ("full", 3, 956, 31),
        ("full", 5, 1_280, 49),
        ("small", 2, 171, 12),
        ("very_small", 2, 106, 11),
    ],
)
def test_the_sizes_are_the_standard_ones(id, players, values, moves):
    data = marl_envs.make(f"hanabi/{id}", num_agents=players, debug=True).reset()["agent"]
    assert data["observation"].shape == (1, players, values)
    assert data["action_mask"].shape == (1, players, moves)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_agents": 6}, "from 2 to 5"),
        ({"num_colors": 8}, "from 1 to 7"),
        ({"num_colors": 1}, "10 cards is too small for 2 hands of 5"),
        ({"num_cards_of_rank": [3, 2, 1]}, "each of the 5 ranks"),
        ({"num_cards_of_rank": [3, 2, 2, 2, 0]}, "1 or more"),
        ({"weighted_knowledge": "yes"}, "True or False"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        marl_envs.make("hanabi/full", **options)
