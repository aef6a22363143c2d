"""The base of all our envs: TorchRL's interface over an engine."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from os import PathLike
from types import FunctionType
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch.nn.modules.module import register_module_module_registration_hook
from torchrl.envs import EnvBase

from marl_envs.core.engine import Engine
from marl_envs.core.errors import InputError
from marl_envs.core.internals import full_device, set_unchecked
from marl_envs.core.keys import NEXT, RESET, STEP
from marl_envs.core.layout import zeros
from marl_envs.core.seeding import Seeding, checked_seed, digest
from marl_envs.env import copying, in_torchrl, internals, render, rollout, sampling, specs, summary
from marl_envs.env.async_steps import Mailbox
from marl_envs.env.boundary import Boundary
from marl_envs.env.creators import TEMPLATES, SharedBuffers
from marl_envs.env.inputs import rows_mask
from marl_envs.env.modes import outside_inference
from marl_envs.snapshot import files
from marl_envs.snapshot import format as snapshot


class Env(internals.EnvHooks):
    """The type of every marl_envs env: a `torchrl.envs.EnvBase` with exact partial resets.

    Get one from `make` or an adapter, or subclass `MultiAgentEnv` or `KernelEnv`. With a batch size
    `B`, the root's flags are `(*B, 1)`, and those of a group of `n` agents are `(*B, n, 1)`.

    Example:
        >>> env = marl_envs.make("mpe/simple_spread", 64)
        >>> transition, data = env.step_and_maybe_reset(env.rand_action(env.reset()))
        >>> rewards = transition["next", "agent", "reward"]  # (64, 3, 1)
    """

    _boundary: Boundary
    _boundary_type: type[Boundary] = Boundary

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = outside_inference(cls.__init__)  # type: ignore[method-assign]
        if isinstance(vars(cls).get("render"), FunctionType):
            cls.render = render.taking_mode(cls.render)

    @outside_inference
    def _attach(self, engine: Engine) -> None:
        layout = engine.layout
        self.__dict__["_boundary"] = self._boundary_type(engine)
        internals.install_specs(self, specs.input_spec(layout), specs.output_spec(layout))
        self.is_closed = False
        self._warn_of_skipped_overrides(Env)

    def _warn_of_skipped_overrides(self, stock: type[Env]) -> None:
        """A step and its reset are one call of the engine, which passes these methods by."""
        names = ["_step", "_reset"]
        names += ["step", "reset"] if self._is_stock("step_and_maybe_reset") else []
        for name in (name for name in names if internals.overrides(self, stock, name)):
            warnings.warn(
                f"{type(self).__name__} overrides {name}, which step_and_maybe_reset and "
                "collectors may skip. Code for every step or episode belongs in the env's hooks, "
                "or in a transform.",
                stacklevel=1,
            )

    @property
    def group_map(self) -> dict[str, list[str]]:
        """Each group's name, with the names of its agents."""
        return {group: list(names) for group, names in self._boundary.layout.group_map.items()}

    @outside_inference
    def reset(
        self, tensordict: TensorDictBase | None = None, *, set_state: bool = False, **kwargs: Any
    ) -> TensorDictBase:
        """Reset what the `_reset` masks in `tensordict` select, or everything if it has none."""
        if set_state:
            kwargs["set_state"] = True
        if (stand_in := self._prepare_reset(tensordict)) is not None:
            return stand_in.reset(tensordict, **kwargs)
        boundary = self._boundary
        kwargs.pop("select_reset_only", None)
        data = None if tensordict is None else boundary.tensordict(tensordict)
        in_torchrl.check_collector(self, boundary.layout)
        return boundary.reset(data, keep=True, **kwargs)

    @outside_inference
    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take one step, and add its result to `tensordict` under "next"."""
        try:
            boundary = self._boundary
        except specs.UnfitError:
            return self._stand_in().step(tensordict)
        data = boundary.writable(tensordict)
        try:
            set_unchecked(data, NEXT, boundary.step(data))
        except KeyboardInterrupt as error:  # The step may have been taken, and its result is lost.
            boundary.note_error(error)
            raise
        return data

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """The transition, with true last observations, and the next input, with first ones."""
        try:
            boundary = self._boundary
        except specs.UnfitError:
            return tuple(self._stand_in().step_and_maybe_reset(tensordict))
        data = boundary.writable(tensordict)
        try:
            return data, boundary.step_and_reset(data)
        except KeyboardInterrupt as error:
            boundary.note_error(error)
            raise

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """The input that follows a transition, before any reset. It has no `_step`."""
        return super().step_mdp(next_tensordict).exclude(STEP)

    @outside_inference
    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Reset the rows that `tensordict` shows as done, and spawn the agents that are due."""
        return self._boundary.maybe_reset(self._boundary.tensordict(tensordict))

    def reset_rows(self, rows: Any) -> TensorDictBase:
        """`reset` for the rows with these flat indices. Returns the whole batch's next input."""
        return self.reset({RESET: rows_mask(self._boundary.layout, rows)})

    def step_rows(self, tensordict: TensorDictBase, rows: Any) -> TensorDictBase:
        """`step` for the rows with these flat indices, on a copy of `tensordict` with `_step`."""
        boundary = self._boundary
        return self.step(
            boundary.tensordict(tensordict).copy().set(STEP, rows_mask(boundary.layout, rows))
        )

    @outside_inference
    def copy_rows(
        self, rows: Any, to: Any, *, source: Env | None = None, reseed: bool = False
    ) -> TensorDictBase:
        """Put some rows in the state of others. Returns the whole batch's next input.

        Args:
            rows: the flat indices of the rows to copy: one for all of `to`, or one for each.
            to: the distinct rows of this env to overwrite. They may be among `rows`.
            source: the env that `rows` are in, if not this one. It may have another batch size.
            reseed: give each copy a new random stream, in place of its original's.
        """
        source = self if source is None else source
        if not isinstance(source, Env):
            raise InputError(f"source must be a marl_envs env; got {type(source).__name__}.")
        return copying.copy_rows(self._boundary, source._boundary, rows, to, reseed)

    @outside_inference
    def send(self, tensordict: TensorDictBase, rows: Any = None, *, workers: Any = None) -> None:
        """Start a step on some workers, or on all, and return at once.

        Args:
            tensordict: the input of those workers' rows alone, with the actions.
            rows: their flat indices, as `recv` returns them.
            workers: in place of `rows`, the workers' own indices.
        """
        boundary = self._boundary
        Mailbox.of(boundary).send(boundary, tensordict, rows, workers)

    @outside_inference
    def recv(
        self, num_workers: int | None = None
    ) -> tuple[TensorDictBase, TensorDictBase, torch.Tensor]:
        """The transitions, next inputs and flat row indices of workers that have finished a step.

        It waits for exactly `num_workers`; by default for one, and takes all that are ready.
        """
        boundary = self._boundary
        return Mailbox.of(boundary).recv(boundary, num_workers)

    @property
    def pending_workers(self) -> list[int]:
        """The workers that have been sent a step which has not been received."""
        return sorted(self._boundary.workers.pending)

    def append_transform(self, transform: Any) -> Env:
        """This env in a `marl_envs.TransformedEnv` with `transform`."""
        from marl_envs.transforms.env import TransformedEnv  # It is built on this class.

        return TransformedEnv(self, transform)

    @outside_inference
    def set_reset_options(self, options: Mapping[str, Any], mask: Any = None) -> None:
        """Set options for the rows in `mask`, or for all, from their next reset on."""
        self._boundary.set_options(options, mask)

    @outside_inference
    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed every row. Returns a seed for a further env, as TorchRL's collectors expect."""
        self._boundary.require_open()
        number = checked_seed(seed)
        self._boundary.engine.seed(Seeding(number, static=static_seed))
        if seed is None or static_seed:
            return seed
        return digest(number, "next env") % 2**31

    rollout = rollout.rollout

    @outside_inference
    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Add random actions to `tensordict`, legal ones where there is an "action_mask"."""
        boundary = self._boundary
        if boundary.workers.count > 1 and tensordict is not None:
            places = Mailbox.of(boundary).places_of(tensordict)
            if places is not None:
                return sampling.for_part(boundary, self.full_action_spec, tensordict, *places)
        data = None if tensordict is None else boundary.tensordict(tensordict)
        actions = sampling.random_actions(boundary, self.full_action_spec, data)
        return actions if data is None else data.update(actions)

    @outside_inference
    def current_input(self) -> TensorDictBase:
        """The input for the next step, as after loading a snapshot."""
        return self._boundary.current_input()

    @outside_inference
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """A snapshot of everything that the run depends on, in tensors and plain values."""
        if args or kwargs:  # as a part of some module
            return super().state_dict(*args, **kwargs)
        if self in TEMPLATES:
            return SharedBuffers(super().state_dict())
        self._boundary.require_still("save an env")
        self._boundary.require_consistent("save it")
        saved = snapshot.take(self._boundary.engine)
        self._boundary.notes.note_save(saved["checksum"])
        return saved

    @outside_inference
    def load_state_dict(self, state_dict: Any, **kwargs: Any) -> None:
        """Go on from a snapshot. One that doesn't fit is refused, and changes nothing."""
        if not in_torchrl.holds_only_buffers(self, state_dict):
            self._load(state_dict)
        elif state_dict:
            super().load_state_dict(state_dict, **kwargs)

    def save_snapshot(self, path: str | PathLike[str]) -> None:
        """Write `state_dict()` to a file, which is replaced only by a complete one."""
        files.save_file(self.state_dict(), path)

    def load_snapshot(self, path: str | PathLike[str]) -> TensorDictBase | None:
        """Go on from a file. Returns the current input, if the env had been reset."""
        self.load_state_dict(files.load_file(path))
        return self.current_input() if self._boundary.engine.current else None

    def _load(self, saved: Any) -> None:
        boundary = self._boundary
        boundary.require_open()
        boundary.require_still("load a snapshot")
        boundary.workers.require_idle("load a snapshot")
        boundary.settle_loan()
        try:
            snapshot.restore(boundary.engine, saved)
        except BaseException:
            if boundary.failed:  # Putting the inner layers back has made them look healthy.
                boundary.engine.current = {}
            raise
        boundary.mark_healthy()
        boundary.workers.failed.clear()
        boundary.notes.note_load(saved.get("checksum", ""))

    def fake_tensordict(self) -> TensorDictBase:
        """A transition of zeros, with every key and shape of a real one."""
        layout = self._boundary.layout
        ahead = {(NEXT, *key): value for key, value in zeros(layout.outputs).items()}
        now = zeros({**layout.states, **layout.actions, **layout.observed})
        return self._boundary.packer.pack({**now, **ahead})

    def add_truncated_keys(self) -> Self:
        """Does nothing, since every level has "truncated" already."""
        return self

    def to(self, device: Any) -> Self:
        """The env itself. It can't move, so any device but its own is refused."""
        if full_device(device) != self.device:
            raise InputError(
                f"{type(self).__name__} was built on {self.device} and can't move to {device}. "
                "Pass device= to its class or to make(); for a collector, set policy_device=."
            )
        return self

    def close(self, *, raise_if_closed: bool = False) -> None:
        """Release workers and simulators. Closing again does nothing."""
        boundary = vars(self).get("_boundary")
        if boundary is not None and not boundary.closed:
            boundary.closed = True
            boundary.engine.close()
        self.is_closed = True

    def __copy__(self) -> Self:
        """It runs the same episodes, so dropping just one of the two must not close them."""
        warnings.warn(
            "copy.copy(env) shares the env's episodes, and they don't see the copy's attributes. "
            "For an env of its own, use copy.deepcopy(env).",
            stacklevel=3,
        )
        twin: Self = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        twin.__dict__["_original"] = self
        return twin

    def _simulations(self) -> list[Any]:
        """The objects that hold its episodes."""
        return [self._boundary]

    def __del__(self) -> None:
        if "_original" not in vars(self):
            super().__del__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "\n  ".join([self._title(), *summary.describe(self._boundary.layout)])

    def _is_stock(self, method: str) -> bool:
        """Whether a public method is this class's own, so that its TensorDicts can be skipped."""
        return getattr(type(self), method) is _STOCK[method] and method not in self.__dict__

    def _title(self) -> str:
        return type(self).__name__

    def _for_each_inner(self, function: Callable[[EnvBase], None]) -> None:
        """Call `function` on the envs inside that are not submodules: those of a batch."""

    def _for_each_inner_and_heir(self, function: Callable[[EnvBase], Any]) -> None:
        """What `function` returns, unless None, is called on any env that replaces that one."""
        self._for_each_inner(function)

    def _stand_in(self) -> Any:
        """The TorchRL env that does this one's work, if no engine can; else None."""
        return None

    def _prepare_reset(self, given: Any) -> Any:
        """Returns the stand-in that is to make a reset with this input, if any."""
        return None

    def _renders_one_row(self) -> bool:
        return True

    def _render_each_row(self, preproc: Any, options: dict[str, Any]) -> Any:
        return render.each_row(self, preproc, options)

    # TorchRL's own wrappers call these in place of the public methods.

    @outside_inference
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        in_torchrl.check_wrapper(self, self._boundary.layout)
        return self._boundary.step_in_wrapper(tensordict)

    @outside_inference
    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        in_torchrl.adapt_wrappers(self)
        in_torchrl.check_collector(self, self._boundary.layout)
        return self._boundary.reset(tensordict, keep=False, **kwargs)

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def _after_outer_step(
        self, transition: TensorDictBase, next_input: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        boundary = self._boundary
        boundary.note_outer_ending(transition[NEXT])
        for data in transition[NEXT], next_input:
            in_torchrl.restore_deaths(boundary.layout, boundary.engine.current, data)
        in_torchrl.pass_endings_down(boundary.layout, transition[NEXT])
        return transition, next_input


# Taken now, so that a method which is replaced on the class later counts as overridden too.
_STOCK = {name: vars(Env)[name] for name in ("step", "reset", "step_and_maybe_reset")}


def _note_wrapper(outer: torch.nn.Module, name: str, inner: torch.nn.Module | None) -> None:
    if isinstance(inner, EnvBase) and not isinstance(outer, Env):
        in_torchrl.note_wrapper(outer, inner)


register_module_module_registration_hook(_note_wrapper)


def require_env(env: object, source: str) -> EnvBase:
    if not isinstance(env, EnvBase):
        raise InputError(f"{source} must be a torchrl.envs.EnvBase; got {type(env).__name__}.")
    return env


def share_notes(outer: Boundary, inner: EnvBase) -> Boundary:
    """Rows may be copied through a wrapper or through the env in it, if both have the same."""
    same_rows = inner.batch_size.numel() == outer.layout.batch_size.numel()
    if isinstance(inner, Env) and same_rows and inner._stand_in() is None:
        outer.notes = inner._boundary.notes
    return outer


def title_of(env: EnvBase) -> str:
    """The name of `env` with those of its wrappers, on one line."""
    return env._title() if isinstance(env, Env) else type(env).__name__


def default_device(device: Any) -> torch.device:
    return full_device("cpu" if device is None else device)
