"""Any TorchRL env as an engine."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torchrl.envs import AutoResetEnv, EnvBase, TransformedEnv

from marl_envs.core.alignment import align
from marl_envs.core.engine import (
    NO_ARGS,
    Engine,
    Outcome,
    ResetArgs,
    no_row_stepped,
    reset_finished,
    with_frozen_rows,
)
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import NEXT, RESET, STEP, Key, TimeStep, nested_key
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks, automatic_masks, ended_rows
from marl_envs.core.seeding import Seeding, simulator_seed
from marl_envs.core.state import State
from marl_envs.env import internals
from marl_envs.env.mask_reads import must_be_read
from marl_envs.env.outputs import OutputReader
from marl_envs.env.packing import copied
from marl_envs.env.specs import default_group_map, read_layout
from marl_envs.snapshot.row_arrays import RowArrays, SavedRows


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
        self._row_arrays = RowArrays(env, self.layout.batch_size)

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        layout = self.layout
        if step_mask is not None and not step_mask.any():
            return no_row_stepped(layout, self.current)
        given = self._step_input(inputs)
        if step_mask is not None:
            given[(STEP,)] = step_mask.clone()
        saved = None if step_mask is None or self._trusted else self._row_arrays.saved()
        after = self._reader.after_step(internals.call_step(self.env, self._pack(given)), given)
        if step_mask is not None:
            if saved is not None:
                self._hold_frozen_rows(saved, after, step_mask)
            after = with_frozen_rows(layout, after, self.current, step_mask)
        self.current = after
        return after

    def step_and_reset(self, inputs: TimeStep, step_mask: Tensor | None) -> Outcome:
        if not internals.resets_by_itself(self.env) or not (step_mask is None or self._trusted):
            return super().step_and_reset(inputs, step_mask)
        layout = self.layout
        given = self._step_input(inputs)
        if step_mask is not None:
            given[(STEP,)] = step_mask
        transition, next_input = self.env.step_and_maybe_reset(self._pack(given))
        self.current = after = self._reader.after_step(transition[NEXT], given)
        masks = automatic_masks(layout.tree, after, step_mask)
        if masks:
            self.current = self._reader.after_reset(next_input, None, after)
        return Outcome(after, self.current, masks)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        if masks is not None and not masks.rows().any():
            return self.current
        time_step = self._reset(masks, args)
        return reset_finished(self.layout, lambda again: self._reset(again, args), time_step, masks)

    def seed(self, seeding: Seeding) -> None:
        if seeding.seed is not None:
            seed = simulator_seed(seeding.seed, seeding.first_row)
            self.env.set_seed(seed, **({"static_seed": True} if seeding.static else {}))

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        if streams.numel() == 1 and streams >= 0:
            self.seed(Seeding(seed, int(streams)))

    def state(self) -> State:
        if any(isinstance(part, internals.EnvHooks) for part in self.env.modules()):
            raise InputError(
                "A marl_envs env inside one of TorchRL's wrappers can't be saved from outside. "
                "Use marl_envs' wrappers."
            )
        return State({"current": self.current}, {"env": self.env})

    def close(self) -> None:
        close_env(self.env)

    def _hold_frozen_rows(self, saved: SavedRows, after: TimeStep, step_mask: Tensor) -> None:
        """Refuse an env whose frozen rows show a change, unless its arrays prove them still."""
        # A finished row must be reset anyway, so it does no harm if it moved.
        frozen = ~(step_mask | ended_rows(self.layout.tree, self.current))
        if not frozen.any():
            return
        changed = saved.changed_rows(step_mask)
        if (changed & step_mask).any() and not (changed & frozen).any():
            return
        for key in self.layout.observed:
            new, old = after[key], self.current[key]
            # For a row that it skips, an env may give zeros, as TorchRL's batches do.
            if (
                isinstance(new, Tensor)
                and (
                    align((new != old) & (new != 0) & (new == new), step_mask.shape) & frozen
                ).any()
            ):
                raise ContractError(
                    f"{self._name} ignores '_step', so rows that should be frozen have moved. "
                    "Honour the mask in its _step, or batch single rows with SerialEnv."
                )
        if (changed & frozen).any():
            saved.restore_except(~frozen)

    def _step_input(self, inputs: TimeStep) -> TimeStep:
        observed = {key: self.current[key] for key in self.layout.observed}
        return copied({**observed, **inputs})

    def _reset(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
        if masks is not None and self._cuts_short_an_autoreset(masks):
            masks = None
        given = copied(args.data)
        lone: dict[Key, Tensor] = {}
        if masks is not None:
            for path, mask in masks.resolved().items():
                given[(*path, RESET)] = mask = mask.clone(memory_format=torch.contiguous_format)
                if self._resets_agents_alone(masks, path):
                    lone[(*path, RESET)] = mask
        data = self._pack(given) if given else None
        with must_be_read(lone, self.env) if lone else nullcontext():
            data = internals.call_reset(self.env, data, **args.kwargs)
        self.current = self._reader.after_reset(
            data, None if self._trusted else masks, self.current, args.data
        )
        return self.current

    def _cuts_short_an_autoreset(self, masks: Masks) -> bool:
        """Given a mask, an `AutoResetEnv` takes it that its simulator has reset itself."""
        if not isinstance(self.env, AutoResetEnv) or not masks.covers_everything():
            return False
        return not ended_rows(self.layout.tree, self.current).all()

    def _resets_agents_alone(self, masks: Masks, path: Key) -> bool:
        """Whether `path`'s mask selects agents whose row goes on."""
        lower = self.layout.tree.levels[path].parent is not None
        return lower and not self._trusted and path in masks.given and bool(masks.alone(path).any())


def close_env(env: EnvBase) -> None:
    try:
        env.close()
    except RuntimeError:
        if not env.is_closed:  # TorchRL's batches raise if they were never started.
            raise


def with_meanings_in(env: EnvBase, layout: Layout) -> Layout:
    """Adds what specs can't show, from an env of ours beneath TorchRL's `TransformedEnv`."""
    while not isinstance(env, internals.EnvHooks):
        if not isinstance(env, TransformedEnv):
            return layout
        env = env.base_env
    return layout.with_meanings_of(env._boundary.layout)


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
        with_meanings_in(env, layout),
        group_map=dict(own) if isinstance(own, dict) else default_group_map(layout),
        whole_rows_only=frozenset(hidden),
        can_freeze=env.batch_size.numel() == 1,
        seeds_episodes=env.batch_size.numel() == 1,
        births_in_step=any(level.has_alive for level in layout.tree.below),
    )
