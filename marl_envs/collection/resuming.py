"""A collector's place in its run: resets, lost batches, and the state that resumes exactly."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch

from marl_envs.collection.bookmark import Bookmark
from marl_envs.collection.internals import CollectorHooks
from marl_envs.collection.stored import packed, restored_input, stored_input, unpacked
from marl_envs.collection.trajectories import renumber
from marl_envs.core.errors import CallOrderError, InputError, is_refusal
from marl_envs.env.base import Env
from marl_envs.env.internals import innermost
from marl_envs.env.modes import outside_inference


class ResumableCollector(CollectorHooks):
    """What `Collector` does between two batches."""

    _bookmark: Bookmark
    _restarts = False  # whether a batch was lost, so that the next must start new episodes

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        """Start new episodes in the rows at `index`, or in all."""
        with self._turns.take(moves=True):
            if index is not None:  # It refreshes the other rows' input, which would hide a change.
                self._catch_up()
            # TorchRL's writes into the input, which may have a buffer or a weight of the policy.
            before, self._next_input = self._next_input, outside_inference(self._next_input.clone)()
            try:
                super().reset(index, **kwargs)
            except BaseException as error:
                self._next_input = before
                if index is None and (self._holds_episodes_back or not is_refusal(error)):
                    self._lose_batch()
                raise
            if index is None:
                self._restarts = False

    def state_dict(self) -> dict[str, Any]:
        """TorchRL's, with the env's snapshot, the policy's next input and torch's generators.

        In another thread than the one that collects, it waits for the batch's end.
        """
        with self._turns.take():
            if not self._turns.is_moving:
                self._catch_up()
            state: dict[str, Any] = deepcopy(super().state_dict())  # It has the live weights.
            own = self._own_state()
        return {**state, **({"packed": packed(own)} if self._is_in_a_worker else own)}

    @outside_inference
    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Go on from a `state_dict()`. It also sets torch's global generators.

        One whose env or policy doesn't fit is refused, and changes nothing.
        """
        for name in {"frames", "iter"} - state_dict.keys():
            raise InputError(f"The state has no {name!r}. Give a collector's whole state_dict().")
        if "packed" in state_dict:
            state_dict = {**state_dict, **unpacked(state_dict["packed"])}
        with self._turns.take():
            if self._turns.is_moving:
                raise CallOrderError("Can't load a state in the middle of a batch. Do so after it.")
            with self._turns.take(moves=True):
                self._load(state_dict, **kwargs)

    def _load(self, state: Mapping[str, Any], **kwargs: Any) -> None:
        if not self._has_policy_state and "policy_state_dict" not in state:
            kwargs.setdefault("strict", False)  # TorchRL's would ask a function for its weights.
        has_run, inner, is_ours = self._has_run, innermost(self.env), isinstance(self.env, Env)
        if "inner_env" in state and (is_ours or not isinstance(inner, Env)):
            raise InputError(
                "The state is of a marl_envs env in TorchRL's TransformedEnv, as "
                "max_frames_per_traj makes it. Make this collector in the same way."
            )
        loads_env = is_ours and "format" in state.get("env_state_dict", ())
        self._catch_up()
        with self._put_back_on_error(with_transforms="inner_env" in state):
            self._bookmark.pass_over(None)  # The state may be from before the policy's first step.
            self._load_policy(state, **kwargs)  # First, since the env's load can't be undone.
            if "inner_env" in state:
                self.env.load_state_dict(state["env_state_dict"], **kwargs)
                inner.load_state_dict(state["inner_env"])
            super().load_state_dict(state, **kwargs)
        self._start_iterating_anew()
        if "next_input" in state and not self._holds_episodes_back:
            self._next_input = restored_input(self.env, state, self._first_step)
            if (lock := self._id_lock) is None:
                self._next_id.fill_(state["next_id"])
            else:
                with lock:  # Another process may have saved a later one.
                    self._next_id.clamp_(min=state["next_id"])
            self._restarts = state.get("restarts", False)
            generators = state["generators"]
            torch.set_rng_state(generators["cpu"].cpu())
            for device in (x for x in self._gpus() if str(x) in generators):
                torch.cuda.set_rng_state(generators[str(device)].cpu(), device)
        elif "inner_env" in state or (self._holds_episodes_back and (has_run or loads_env)):
            self.reset()  # The starts of the env's episodes are not here.
        elif loads_env:
            self._next_input.update(self.env.current_input())
            self._restarts = False
        self._bookmark.set()

    def _own_state(self) -> dict[str, Any]:
        try:
            saved = self._snapshot()
        except InputError as error:
            lost = "a resumed run starts new episodes, and our transforms' statistics start anew"
            warnings.warn(f"{error} So {lost}.", stacklevel=3)
            return {}
        if obstacle := self._cuts_episodes():
            warnings.warn(f"{obstacle} So a resumed run starts new episodes.", stacklevel=3)
            return {"env_state_dict" if isinstance(self.env, Env) else "inner_env": saved}
        state = {"env_state_dict": saved, **stored_input(self.env, self._next_input)}
        state["next_id"], state["restarts"] = int(self._next_id), self._restarts
        state["generators"] = {"cpu": torch.get_rng_state()}
        for device in self._gpus():
            state["generators"][str(device)] = torch.cuda.get_rng_state(device)
        return state

    def _snapshot(self) -> Any:
        env = innermost(self.env)
        if self._turns.is_moving:
            raise InputError(
                "The env can't be saved in the middle of a batch. In a signal handler, set a flag "
                "and save after the batch."
            )
        if not isinstance(env, Env):
            raise InputError("Only a marl_envs env can be saved.")
        env._boundary.require_open()  # It has none if TorchRL's step runs it.
        if env._boundary.has_failed or env._boundary.workers.failed:
            raise InputError("The env can't be saved, since its last call failed.")
        return env.state_dict()

    def _cuts_episodes(self) -> str | None:
        """Why the episodes under way can't go on from a snapshot, if they can't."""
        if self._holds_episodes_back:
            return "The episodes that trajs_per_batch or replay_write_mode holds back aren't saved."
        if isinstance(self.env, Env):
            return None
        return (
            "TorchRL's TransformedEnv, which max_frames_per_traj also makes, can't be saved in the "
            "middle of an episode. Use ours, with transforms.StepCounter(n) for a limit."
        )

    @outside_inference
    def _catch_up(self) -> None:
        if not (moved := self._bookmark.reopen(self._next_input)).any():
            return
        if self._holds_episodes_back:  # It gives whole episodes only.
            super().reset(torch.from_numpy(moved).view(self.env.batch_size))
        elif self.track_traj_ids:
            with self._id_lock or nullcontext():
                renumber(self._next_input, moved, self._next_id)

    def _lose_batch(self) -> None:
        """The policy may have seen a step that the env never took, and statistics have a gap."""
        self._restarts = True
        if not self.closed:
            self._bookmark.set(in_step=False)

    def _gpus(self) -> set[torch.device]:
        return {x for x in (self.env_device, self.policy_device) if x and x.type == "cuda"}
