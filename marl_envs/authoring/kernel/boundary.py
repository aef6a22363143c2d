"""A `KernelEnv`'s boundary. In `step_and_maybe_reset`, the kernel does the checks and copies."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import is_inference_mode_enabled

from marl_envs.authoring.kernel.engine import KernelEngine
from marl_envs.core.errors import InputError
from marl_envs.core.internals import set_unchecked
from marl_envs.core.keys import NEXT
from marl_envs.core.validation import BadAction, conform, form_of
from marl_envs.env.boundary import Boundary
from marl_envs.env.inputs import take_step_mask
from marl_envs.env.modes import leaving_inference
from marl_envs.env.storage import Destination


class KernelBoundary(Boundary):
    engine: KernelEngine

    def __init__(self, engine: KernelEngine) -> None:
        super().__init__(engine)
        layout = self.layout
        self._forms = {key: form_of(spec, layout.device) for key, spec in layout.actions.items()}
        self._outputs = tuple(layout.outputs)

    def step_and_reset(
        self, data: TensorDictBase, out: Destination | None = None
    ) -> TensorDictBase:
        if is_inference_mode_enabled():  # The decorator would be a twentieth of a small step.
            with leaving_inference():
                return self.step_and_reset(data, out)
        engine, given = self.engine, self._unpack_step(data)
        ready = engine.started and not (self.closed or self.workers.pending)
        if not ready or not self._forms.keys() <= given.keys():
            return super().step_and_reset(data, out)  # It knows what to say.
        step_mask = take_step_mask(self.layout, given)
        valid = (
            given if self.fault is None else self._unchecked(given, engine.status, step_mask, None)
        )
        actions = []
        for key, form in self._forms.items():
            actions.append(conform(valid[key], key, form, InputError))
        try:
            values, firsts = engine.step_for_caller(actions, step_mask, out)
        except BadAction:
            self.read_inputs(given, engine.current, step_mask)  # It names the key and the value.
            raise
        except InputError:
            raise
        except BaseException:
            engine.current, self.failed = {}, True
            raise
        if out is None:
            set_unchecked(data, NEXT, self.pack_next(self._outputs, values, given))
        return self.pack_next_input(firsts, given)
