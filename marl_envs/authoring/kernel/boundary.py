"""A `KernelEnv`'s boundary. In `step_and_maybe_reset`, the kernel does the checks and copies."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torch import is_inference_mode_enabled

from marl_envs.authoring.kernel.engine import KernelEngine
from marl_envs.core.errors import InputError
from marl_envs.core.internals import set_unchecked
from marl_envs.core.keys import NEXT, Key
from marl_envs.core.validation import BadAction, conform, form_of
from marl_envs.env.boundary import Boundary
from marl_envs.env.inputs import take_step_mask, wait_for_actions
from marl_envs.env.modes import leaving_inference
from marl_envs.env.packing import Builder, remember
from marl_envs.env.storage import Destination


class KernelBoundary(Boundary):
    engine: KernelEngine

    def __init__(self, engine: KernelEngine) -> None:
        super().__init__(engine)
        layout = self.layout
        self._forms = [(key, form_of(spec, layout.device)) for key, spec in layout.actions.items()]
        self._plans: dict[tuple[Key, ...], tuple[Builder, Builder]] = {}  # by the input's keys

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plans": {}}

    def step_and_reset(
        self, data: TensorDictBase, out: Destination | None = None
    ) -> TensorDictBase:
        if is_inference_mode_enabled():  # The decorator would be a twentieth of a small step.
            with leaving_inference():
                return self.step_and_reset(data, out)
        engine, given = self.engine, self._unpack_step(data)
        is_plain = not (self.closed or self.workers.pending or self.loan or self.notes.copies)
        if not (engine.started and is_plain):
            return super().step_and_reset(data, out)  # It knows what to say or do.
        wait_for_actions(self.layout, given)
        step_mask = take_step_mask(self.layout, given)
        if (plan := self._plans.get(keys := tuple(given))) is None:
            if not self.layout.actions.keys() <= given.keys():
                return super().step_and_reset(data, out)
            remember(self._plans, keys, plan := self._plan(keys))
        actions = []
        for key, form in self._forms:
            actions.append(conform(given[key], key, form, InputError).contiguous())
        try:
            self.is_moving = True
            values = engine.step_for_caller(actions, step_mask, out)
        except BadAction:
            self.read_inputs(given, engine.current, step_mask)  # It names the key and the value.
            raise
        except BaseException as error:
            self.note_error(error)
            raise
        finally:
            self.is_moving = False
        values = [*values, *given.values()]
        self.left_by = None
        if out is None:
            set_unchecked(data, NEXT, plan[0](values))
        return plan[1](values)

    def _plan(self, given: tuple[Key, ...]) -> tuple[Builder, Builder]:
        """What makes "next" and the next input, from the kernel's results and then the input's."""
        outputs, observed = self.layout.outputs, self.layout.observed
        after = {key: at for at, key in enumerate(outputs)}
        first = {key: at for at, key in enumerate(observed, len(outputs))}
        own = len(outputs) + len(observed)
        for at, key in enumerate(given, own):
            if self.is_handed_on(key):
                first[key] = at
            elif key[0] == NEXT:
                after.setdefault(key[1:], at)
        count = own + len(given)
        return self.packer.builder(after, count), self.packer.builder(first, count)
