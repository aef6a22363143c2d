"""Where a collector left its env and its policy, which others may use between two batches."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase

from marl_envs.core.engine import rows_that_differ
from marl_envs.env.base import Env
from marl_envs.env.row_notes import FollowsRows


class Bookmark:
    def __init__(self, env: Any, policy: Any) -> None:
        self._env, self._token = env, object()
        modules = policy.modules() if isinstance(policy, torch.nn.Module) else ()
        self._followers = [module for module in modules if isinstance(module, FollowsRows)]
        self.set()

    def set(self, in_step: bool = True) -> None:
        """`in_step` says that the collector holds the env's next input."""
        if self._sees_env:
            self._env._boundary.left_by = self._token if in_step else None
        self._places = [follower._place() for follower in self._followers]

    def pass_over(self, step: TensorDictBase | None) -> None:
        """The env goes on without the policy, which has no part in `step`."""
        for follower in self._followers:
            follower._return_to(follower._place(), np.ones(self._env.batch_size.numel(), bool))
            if step is not None:
                follower._mark_absent(step)

    def reopen(self, data: TensorDictBase) -> NDArray[np.bool_]:
        """Make `data` the env's next input again. Returns the rows that others have moved."""
        env, moved = self._env, np.zeros(self._env.batch_size.numel(), bool)
        if self._sees_env and env._boundary.left_by is not self._token:
            workers = env._boundary.workers  # An env that can't step will say so itself.
            if env._boundary.engine.current and not (workers.pending or workers.failed):
                # By value, so that a run goes on undisturbed once its own snapshot is loaded back.
                now, held = map(env._boundary.packer.unpack, (env.current_input(), data))
                moved = rows_that_differ(now, held, len(moved))
            if moved.any():
                fresh = env.maybe_reset(env.current_input())
                data.update(fresh.clear_device_() if data.device is None else fresh)
        for follower, place in zip(self._followers, self._places, strict=True):
            follower._return_to(place, moved)
        self.set()
        return moved

    @property
    def _sees_env(self) -> bool:
        return isinstance(self._env, Env) and self._env._stand_in() is None
