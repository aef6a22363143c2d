"""Random done trees, batch ranks and wrapper stacks, against a model that steps each row alone."""

import math
import random

import pytest
import torch
from support.marks import half_slow
from support.stacks import assert_rows, build, masks_for, random_stack
from support.tree_env import TreeEnv, TreeRow


def random_tree(rng):
    tree = {(): None} if rng.random() < 0.65 else {}
    for name in rng.sample(["red", "blue", "green"], rng.randint(0 if tree else 1, 3)):
        if rng.random() < 0.4:
            if rng.random() < 0.7:
                tree[name,] = None
            tree[name, "squad"] = rng.choice([None, 2, 3])
        else:
            tree[name,] = rng.choice([None, 1, 2, 3])
    return tree


@pytest.mark.parametrize("seed", half_slow(120))
def test_every_row_equals_its_model(seed, closing):
    rng = random.Random(seed)
    tree, (layers, limit) = random_tree(rng), random_stack(rng)
    leaf_size = rng.choice([(), (), (1,), (3,), (2, 3)])
    env = closing(build(lambda row: TreeEnv(tree, leaf_size, row), math.prod(leaf_size), layers))
    rows = [TreeRow(tree, row, limit) for row in range(env.batch_size.numel())]
    context = tree, leaf_size, layers

    data = env.reset()
    for row in rows:
        row.reset(row.agents)
    for _ in range(30):
        assert_rows(data, [row.shown() for row in rows], context)
        if rng.random() < 0.15:
            paths = rng.sample(list(tree), rng.randint(1, len(tree)))
            chosen = [
                {a for a in row.agents if a[0] in paths and rng.random() < 0.3} for row in rows
            ]
            data = env.reset(masks_for(env, chosen, paths))
            for row, own in zip(rows, chosen, strict=True):
                row.reset(own)
            continue
        active = [True] * len(rows)
        if rng.random() < 0.2:
            active = [rng.random() < 0.6 for _ in rows]
            data["_step"] = torch.tensor(active).view(env.batch_size)
        transition, data = env.step_and_maybe_reset(env.rand_action(data))
        after = []
        for row, stepped in zip(rows, active, strict=True):
            if stepped:
                row.step()
            after.append(row.shown(stepped))
            if stepped:
                row.reset(row.ended())
        assert_rows(transition["next"], after, context)
    assert min(max(row.resets.values()) for row in rows) >= 3
