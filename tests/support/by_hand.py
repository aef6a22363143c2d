"""Compares an adapter's rows with single Gymnasium-style envs that are stepped alone."""

import hashlib

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Count(gymnasium.Env):
    """Observes its steps, a random number for the episode, and the sum of its actions."""

    observation_space = spaces.Box(0, 99, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=99, limit=99, reuse=False):
        self.length, self.limit, self.reuse = length, limit, reuse
        self.seen = np.zeros(3, np.float32)
        self.resets = self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.seen[:] = 0, self.np_random.random(), 0
        return self._observe(), {"count": 0}

    def step(self, action):
        assert self.seen[0] < min(self.length, self.limit), "stepped past the end"
        self.steps += 1
        self.seen += 1, 0, action
        count = int(self.seen[0])
        info = {"count": count, **({"even": np.array([count, -count])} if count % 2 == 0 else {})}
        return self._observe(), 1.0 + action, count >= self.length, count >= self.limit, info

    def _observe(self):
        return self.seen if self.reuse else self.seen.copy()


def counts(**settings):
    """Factories of episodes that terminate at 2, 3 and 5, and of one that is truncated at 4."""
    forms = [{"length": 2}, {"length": 3}, {"length": 5}, {"limit": 4}]
    return [lambda form=form: Count(**form, **settings) for form in forms]


def seeds(seed, count):
    """The rows' seeds of the first release, on which stored runs depend."""
    hashed = hashlib.blake2b(f"({seed},)".encode(), digest_size=8).digest()
    start = int.from_bytes(hashed[:4], "little")
    return [seed, *((start + row * 0x2545F491) % 2**31 for row in range(1, count))]


def assert_same(ours, theirs, atol=0):
    if isinstance(theirs, dict | tuple):
        parts = theirs if isinstance(theirs, dict) else dict(enumerate(theirs))
        assert set(ours.keys()) == set(map(str, parts))
        for name, part in parts.items():
            assert_same(ours[str(name)], part, atol)
    else:
        assert ours.shape == np.shape(theirs)
        if not np.array_equal(ours.numpy(), theirs):  # ten times as quick
            np.testing.assert_allclose(ours.numpy(), np.asarray(theirs), rtol=0, atol=atol)


def mask(*values):
    return torch.tensor(values, dtype=torch.bool)


def assert_rows_match(
    env,
    singles,
    row_seeds,
    steps,
    *,
    freeze=False,
    interrupt=False,
    apart=False,
    atol=0,
    episodes=3,
):
    """Play both with the same random actions. Returns each row's episode lengths.

    `freeze` leaves random rows out of steps, `interrupt` resets running rows now and then, and
    `apart` calls `step` and `reset` in place of `step_and_maybe_reset`.
    """
    rng, size = np.random.default_rng(0), env.batch_size
    lengths = [[0] for _ in singles]
    seen = [x.reset(seed=seed)[0] for x, seed in zip(singles, row_seeds, strict=True)]
    data = env.reset()
    for time in range(steps):
        if interrupt and time % 7 == 5:
            chosen = np.arange(len(singles)) == time % len(singles)
            data = env.reset({"_reset": torch.tensor(chosen).view(size)})
            for row in np.flatnonzero(chosen):
                seen[row], lengths[row][-1] = singles[row].reset()[0], 0
        active = rng.random(len(singles)) < (0.7 if freeze else 1)
        data = env.rand_action(data)
        if freeze:
            data["_step"] = torch.tensor(active).view(size)
        if apart:
            transition = env.step(data)
            data = env.maybe_reset(env.step_mdp(transition))
        else:
            transition, data = env.step_and_maybe_reset(data)
        for row, (own, single) in enumerate(zip(transition.reshape(-1), singles, strict=True)):
            assert_same(own["observation"], seen[row], atol)
            reward, terminated, truncated = 0, False, False
            if active[row]:
                seen[row], reward, terminated, truncated, _ = single.step(own["action"].numpy()[()])
                lengths[row][-1] += 1
            after = own["next"]
            assert_same(after["observation"], seen[row], atol)
            assert_same(after["reward"], np.float32([reward]), atol)
            flags = [after[name].item() for name in ("terminated", "truncated", "done")]
            assert flags == [terminated, truncated, terminated or truncated]
            if terminated or truncated:
                seen[row] = single.reset()[0]
                lengths[row].append(0)
    lengths = [own[:-1] for own in lengths]
    assert min(map(len, lengths)) >= episodes
    return lengths
