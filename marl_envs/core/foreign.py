"""Any TorchRL env as an engine."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import EnvBase, TransformedEnv

from marl_envs.core import internals
from marl_envs.core.engine import (
    NO_ARGS,
    Engine,
    Outcome,
    ResetArgs,
    is_machinery,
    no_row_stepped,
    redraw_finished,
    with_frozen_rows,
)
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import NEXT, RESET, STEP, Frame, Key, nested_key, show
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks, automatic_masks, ended_rows
from marl_envs.core.outputs import OutputReader
from marl_envs.core.packing import copied
from marl_envs.core.parts import Holdings
from marl_envs.core.seeding import Seeding, simulator_seed
from marl_envs.core.specs import default_group_map, read_layout


class _Watched(Tensor):
    """A mask that notes whether anything looked at its values."""

    was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__":
            for arg in (*args, *(kwargs or {}).values()):
                for item in arg if isinstance(arg, list | tuple) else (arg,):
                    if isinstance(item, _Watched):
                        item.was_read = True
        return internals.call_as_plain_tensors(func, args, kwargs or {})


class ForeignEngine(Engine):
    """Drives an env through TensorDicts, and holds it to the rules."""

    def __init__(self, env: EnvBase, layout: Layout | None = None) -> None:
        self.env = env
        self.layout = layout or _layout_of(env)
        self.current = {}
        self._name = type(env).__name__
        self._reader = OutputReader(self.layout, self._name)
        self._pack = self._reader.packer.pack
        self._trusted = layout is not None  # one of ours: it honours every mask

    def step(self, inputs: Frame, active: Tensor | None) -> Frame:
        layout = self.layout
        if active is not None and not active.any():
            return no_row_stepped(layout, self.current)
        given = self._step_input(inputs)
        if active is not None:
            given[(STEP,)] = watched = active.clone().as_subclass(_Watched)
        data = internals.call_step(self.env, self._pack(given))
        after = self._reader.after_step(data, given)
        if active is not None:
            # A finished row must be reset anyway, so it does no harm if it moved.
            moved = ~(active | ended_rows(layout.tree, self.current))
            if not (watched.was_read or self._trusted) and moved.any():
                raise ContractError(
                    f"{self._name} ignores '_step', so rows that should be frozen have moved. "
                    "Honour the mask in its _step, or batch single rows with SerialEnv."
                )
            after = with_frozen_rows(layout, after, self.current, active)
        self.current = after
        return after

    def step_and_reset(self, inputs: Frame, active: Tensor | None) -> Outcome:
        if not internals.resets_by_itself(self.env) or not (active is None or self._trusted):
            return super().step_and_reset(inputs, active)
        layout = self.layout
        given = self._step_input(inputs)
        if active is not None:
            given[(STEP,)] = active
        transition, following = self.env.step_and_maybe_reset(self._pack(given))
        self.current = after = self._reader.after_step(transition[NEXT], given)
        masks = automatic_masks(layout.tree, after, active)
        if masks is not None:
            self.current = self._reader.after_reset(following, None, after)
        return Outcome(after, self.current, masks)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> Frame:
        if masks is not None and not masks.rows().any():
            return self.current
        frame = self._draw(masks, args)
        return redraw_finished(self.layout, lambda again: self._draw(again, args), frame, masks)

    def seed(self, seeding: Seeding) -> None:
        if seeding.seed is not None:
            seed = simulator_seed(seeding.seed, seeding.first_row)
            self.env.set_seed(seed, **({"static_seed": True} if seeding.static else {}))

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        if streams.numel() == 1 and streams >= 0:
            self.seed(Seeding(seed, int(streams)))

    def holdings(self) -> Holdings:
        if any(isinstance(part, internals.EnvHooks) for part in self.env.modules()):
            raise InputError(
                "A marl_envs env inside one of TorchRL's wrappers can't be saved from outside. "
                "Use marl_envs' wrappers."
            )
        return Holdings({"current": self.current}, self.env, is_machinery)

    def close(self) -> None:
        close_env(self.env)

    def _step_input(self, inputs: Frame) -> Frame:
        observed = {key: self.current[key] for key in self.layout.observed}
        return copied({**observed, **inputs})

    def _draw(self, masks: Masks | None, args: ResetArgs) -> Frame:
        given = copied(args.data)
        lone: dict[Key, _Watched] = {}
        if masks is not None:
            for path, mask in masks.resolved().items():
                mask = mask.clone(memory_format=torch.contiguous_format)
                if self._needs_watching(masks, path):
                    mask = lone[path] = mask.as_subclass(_Watched)
                given[(*path, RESET)] = mask
        data = internals.call_reset(self.env, self._pack(given) if given else None, **args.kwargs)
        for path, mask in lone.items():
            if not mask.was_read:
                raise ContractError(
                    f"{self._name} ignores {show((*path, RESET))}, so it can't reset single agents "
                    "and may have reset more. Read that mask in its _reset, or reset whole rows."
                )
        self.current = self._reader.after_reset(
            data, None if self._trusted else masks, self.current, args.data
        )
        return self.current

    def _needs_watching(self, masks: Masks, path: Key) -> bool:
        """Whether `path`'s mask selects agents whose row goes on."""
        lower = self.layout.tree.levels[path].parent is not None
        return lower and not self._trusted and path in masks.given and bool(masks.alone(path).any())


def close_env(env: EnvBase) -> None:
    try:
        env.close()
    except RuntimeError:
        if not env.is_closed:  # TorchRL's batches raise if they were never started.
            raise


def _layout_of(env: EnvBase) -> Layout:
    layout = read_layout(env.input_spec, env.output_spec, env.batch_size, env.device)
    inner = env
    while isinstance(inner, TransformedEnv):
        inner = inner.base_env
    # No plain getattr: TorchRL's batches would start their workers to answer.
    own = inner.group_map if "group_map" in dir(inner) else None
    # TorchRL's wrappers pass on only the masks that stand beside their done keys.
    hidden = [
        x.path for x in layout.tree.below if nested_key((*x.path, RESET)) not in env.reset_keys
    ]
    return replace(
        layout,
        group_map=dict(own) if isinstance(own, dict) else default_group_map(layout),
        whole_rows_only=frozenset(hidden),
        can_freeze=env.batch_size.numel() == 1,
        births_in_step=any(level.has_alive for level in layout.tree.below),
    )
