"""`Collector`: TorchRL's, with a faster loop for our envs and a state that resumes exactly."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
from tensordict import TensorDictBase

from marl_envs.collection import capture as graphs
from marl_envs.collection import freezes
from marl_envs.collection.bookmark import Bookmark
from marl_envs.collection.capture import CapturedLoop, NotCapturable
from marl_envs.collection.resuming import ResumableCollector
from marl_envs.collection.trajectories import NumberingLoop, SharedNumberingLoop
from marl_envs.collection.turns import Turns
from marl_envs.core.errors import CallOrderError, InputError
from marl_envs.core.keys import ALIVE, MASK, Key, as_key, is_under, show
from marl_envs.core.lazy import cached_property
from marl_envs.env.base import Env
from marl_envs.env.columns import Room
from marl_envs.env.internals import innermost
from marl_envs.env.loop import Policy
from marl_envs.env.memory import Memory
from marl_envs.env.modes import outside_inference
from marl_envs.env.storage import Storage, is_dense
from marl_envs.env.threads import acting


class Collector(ResumableCollector):
    """TorchRL's `Collector`, with its arguments and its batches, `[*env.batch_size, time]`.

    Each batch is new memory, and has a copy of whatever the policy wrote.

    Args:
        create_env_fn: an env, or a function that makes one.
        policy: takes and returns a TensorDict. None acts at random, within any action masks.
        capture: whether to replay each step as a CUDA graph. "auto" does so for an env on CUDA, and
            warns once if it can't. True raises instead.
        kwargs: TorchRL's, such as `frames_per_batch` and `total_frames`.

    Example:
        >>> env = marl_envs.make("mpe/simple_spread", 64)
        >>> for batch in marl_envs.Collector(env, frames_per_batch=640, total_frames=1280):
        ...     rewards = batch["next", "agent", "reward"]  # (64, 10, 3, 1)
    """

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        capture: bool | Literal["auto"] = "auto",
        **kwargs: Any,
    ) -> None:
        if capture != "auto" and not isinstance(capture, bool):
            raise InputError(f"capture must be True, False or 'auto'; got {capture!r}.")
        if kwargs.get("frames_per_batch", 1) <= 0:
            raise InputError(f"frames_per_batch must be above 0; got {kwargs['frames_per_batch']}.")
        self._turns = Turns()
        outside_inference(super().__init__)(create_env_fn, policy, **kwargs)
        outside_inference(self._widen_ids)()
        self.capture, self._memory = capture, Memory()
        self._captured: CapturedLoop | None = None
        self._bookmark = Bookmark(self.env, self.policy)
        if self.max_frames_per_traj and _hides_agents(self.env):
            warnings.warn(
                "max_frames_per_traj ends episodes in the root's flags alone, since the agents are "
                "in one of TorchRL's envs or batches. Use marl_envs.TransformedEnv(env, "
                "transforms.StepCounter(n)).",
                stacklevel=2,
            )
        if (self.init_random_frames or 0) > 0 and isinstance(self.env, Env):
            _warn_of_unwritten_actions(self.env, self._written_keys)
        if capture is True or (capture and graphs.has_graphs(self.env_device)):
            try:
                if obstacle := self._needs_torchrls_loop():
                    raise NotCapturable(f"{obstacle} needs TorchRL's own loop")
                if self.track_traj_ids and self._id_lock:
                    raise NotCapturable(
                        "other processes share its ids, unless track_traj_ids=False"
                    )
                if self._policy_is_elsewhere:
                    raise NotCapturable("the policy is on another device")
                self._captured = CapturedLoop(self.env, self.policy, self.frames_per_batch)
            except NotCapturable as reason:
                self._go_on_eagerly(reason)

    def __del__(self) -> None:
        """TorchRL's would close an env that is still in use. One that isn't closes itself."""
        self.shutdown(close_env=False, raise_on_error=False)

    def iterator(self) -> Iterator[TensorDictBase]:
        if self.closed:
            raise CallOrderError(
                "The collector has been shut down, as an error does with trajs_per_batch. Make a "
                "new one."
            )
        fresh = not (self._needs_torchrls_loop() or self._fills_buffer)
        batches: Iterator[TensorDictBase] = self._fresh_batches() if fresh else super().iterator()
        return batches if self._holds_episodes_back else self._turns.each(batches)

    @outside_inference
    def rollout(self) -> TensorDictBase:
        """One batch, before `postproc`."""
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        with self._turns.take(moves=True):
            return self._collect()

    def _collect(self) -> TensorDictBase:
        if self._restarts:
            self.reset()
        self._catch_up()
        try:
            with acting(self.exploration_type):
                if self._needs_torchrls_loop():
                    batch = self._torchrls_rollout(self._by_value, self._random_policy())
                else:
                    batch = self._own_rollout(self._acts_at_random)
        except BaseException:
            self._lose_batch()
            raise
        self._bookmark.set()
        return batch

    def _own_rollout(self, at_random: bool) -> TensorDictBase:
        env, length = self.env, self.frames_per_batch
        with torch.no_grad():
            self._start_batch()
            data = self._next_input.exclude(*env.reset_keys).to(env.device)  # `reset` leaves them.
            counter, lock = self._next_id if self.track_traj_ids else None, self._id_lock
            policy = self._random_policy() if at_random else self._beside_env(self._act)
            if counter is not None and lock is not None:
                loop: NumberingLoop = SharedNumberingLoop(env, policy, data, counter, lock)
            else:
                own = None if counter is None else counter.to(env.device)
                loop = NumberingLoop(env, policy, data, own)
            try:
                if self._captured is None or at_random:
                    room = Room(self._memory, env._boundary.engine.scatter)
                    batch = loop.record(Storage(length, room=room), length)
                    self._memory.release()
                    loop.data = loop.data.clone()  # The policy may reuse its buffers meanwhile.
                else:
                    batch = self._captured.record(loop, self._go_on_eagerly)
            finally:
                self._next_input = loop.data
                if loop.counter is not None and lock is None:
                    self._next_id.copy_(loop.counter)
            freezes.warn_if_unmarked(batch, env)
            return self._as_torchrls(batch)

    def _random_policy(self) -> Policy:
        like = self._first_step
        if like is None and self._acts_at_random and (MASK,) in self._written_keys:
            like = self._trial_step
        policy = freezes.random_policy(self.env, like)

        def act(data: TensorDictBase) -> TensorDictBase:
            self._bookmark.pass_over(data := policy(data))
            return data

        return act

    @cached_property
    def _trial_step(self) -> TensorDictBase:
        """Only a trial shows the shape of the policy's mask."""
        with torch.no_grad(), torch.random.fork_rng(self._gpus()):
            return self._beside_env(self._act)(self._next_input.clone())

    def _by_value(self, policy: Policy) -> Policy:
        """TorchRL's loop keeps the policy's tensors, and hands the stored ones to its next call."""
        policy = freezes.watched(policy, self.env, self._first_step)

        def act(data: TensorDictBase) -> TensorDictBase:
            result = policy(data.update(data.clone()))
            return data.update(result.clone()) if result is data else result.clone()

        return act

    def _needs_torchrls_loop(self) -> str | None:
        """What our loop can't serve, if anything."""
        env = self.env
        if not isinstance(env, Env):
            return "an env in TorchRL's classes, as max_frames_per_traj makes it,"
        if env._stand_in() is not None:
            return "an env that TorchRL's step runs"
        # Our loop fills a batch on the env's device, where a card may lack the room.
        stores_elsewhere = self.storing_device not in (None, env.device)
        obstacles = {
            "an env with unlike agents or text": not is_dense(env._boundary.layout),
            "storage on another device": stores_elsewhere and env.device.type != "cpu",
            "extend_buffer=False": self._fills_buffer and not self.extend_buffer,
            "an interruptor": self.interruptor is not None,
            "return_same_td": self.return_same_td,
            "a compiled policy": self.compiled_policy or self.cudagraphed_policy,
        }
        return next((name for name, present in obstacles.items() if present), None)

    def _go_on_eagerly(self, reason: NotCapturable) -> None:
        problem = f"The collector's step can't be captured in a CUDA graph: {reason}."
        if self.capture is True:
            raise InputError(f"{problem} Pass capture=False to run it eagerly.") from None
        self._captured = None
        warnings.warn(f"{problem} It runs eagerly; capture=False hides this.", stacklevel=2)


def _hides_agents(env: Any) -> bool:
    """Whether agents have lives of their own, in an env that can't pass an ending down to them."""
    keys = map(as_key, env.observation_spec.keys(True, True))
    has_lives = any(key[1:] and key[-1] == ALIVE for key in keys)
    return has_lives and not isinstance(innermost(env), Env)


def _warn_of_unwritten_actions(env: Env, written: list[Key]) -> None:
    """With no random frames, the first step would refuse such a policy."""
    for action in map(as_key, env.action_keys) if written else ():
        if not any(is_under(action, key) for key in written):
            warnings.warn(
                f"The policy doesn't write {show(action)}, so after init_random_frames every step "
                "repeats the last random one. Have it write that key.",
                stacklevel=1,
            )
