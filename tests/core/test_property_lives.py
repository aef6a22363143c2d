"""Random groups, lives and wrapper stacks, against a model that steps each row alone."""

import math
import random

import pytest
import torch
from support.lives_env import KINDS, Lives, LivesRow
from support.marks import half_slow
from support.stacks import assert_rows, build, masks_for, random_stack


@pytest.mark.parametrize("seed", half_slow(100))
def test_every_row_equals_its_model(seed, closing):
    rng = random.Random(seed)
    paths = rng.sample(
        [("red",), ("blue",), ("army", "left", "scouts"), ("army", "guns")], rng.randint(1, 3)
    )
    groups = {path: (rng.randint(1, 4), rng.choice(KINDS)) for path in paths}
    layers, limit = random_stack(rng, "memory")
    leaf_size = rng.choice([(), (1,), (3,), (2, 3)])
    env = closing(build(lambda row: Lives(groups, leaf_size, row), math.prod(leaf_size), layers))
    rows = [LivesRow(groups, row, limit) for row in range(env.batch_size.numel())]
    context = groups, leaf_size, layers

    data = env.reset()
    for row in rows:
        row.reset({((), 0)})
    for _ in range(50):
        assert_rows(data, [row.shown() for row in rows], context)
        if rng.random() < 0.15:
            masked = rng.sample([(), *paths], rng.randint(1, 2))
            places = [(path, i) for path in masked for i in range(groups[path][0] if path else 1)]
            chosen = [{place for place in places if rng.random() < 0.3} for _ in rows]
            data = env.reset(masks_for(env, chosen, masked))
            for row, own in zip(rows, chosen, strict=True):
                row.reset(own)
            continue
        active = [True] * len(rows)
        if rng.random() < 0.2:
            active = [rng.random() < 0.6 for _ in rows]
            data["_step"] = torch.tensor(active).view(env.batch_size)
        transition, data = env.step_and_maybe_reset(env.rand_action(data))
        actions = torch.cat(
            [transition[(*path, "action")].reshape(len(rows), -1) for path in paths], 1
        )
        after = []
        for row, own, stepped in zip(rows, actions.tolist(), active, strict=True):
            after.append(row.shown(row.step(own) if stepped else [0] * len(own)))
            if stepped:
                row.reset(row.to_reset())
        assert_rows(transition["next"], after, context)
    assert min(row.episodes for row in rows) >= 3
