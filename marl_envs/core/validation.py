"""Checks values against their specs, and a step's actions before any row moves."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Stacked,
    TensorSpec,
)

from marl_envs.core import internals, rules
from marl_envs.core.alignment import align
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTING, Key, TimeStep, show
from marl_envs.core.layout import Layout

Form = tuple[torch.Size, torch.dtype, torch.device]


def form_of(spec: TensorSpec, device: torch.device) -> Form:
    return spec.shape, spec.dtype, device


def conform(value: Any, key: Key, form: Form, error: type[Exception], source: str = "") -> Tensor:
    """`value` as a tensor of this form. It is never broadcast, and may be `value` itself."""
    if type(value) is Tensor and (value.shape, value.dtype, value.device) == form:
        return value.detach() if value.requires_grad else value
    shape, dtype, device = form
    if not isinstance(value, Tensor):
        try:
            value = torch.as_tensor(np.array(value))
        except (TypeError, ValueError, RuntimeError):
            raise error(
                f"{source}{show(key)} must be a tensor of shape {tuple(shape)}; "
                f"got {type(value).__name__}."
            ) from None
    tensor: Tensor = value.detach() if value.requires_grad else value
    if tensor.shape != shape:
        if shape == (*tensor.shape, 1):
            tensor = tensor.unsqueeze(-1)
        elif tensor.shape == (*shape, 1):
            tensor = tensor.squeeze(-1)
        else:
            raise error(
                f"{source}{show(key)} must have shape {tuple(shape)}; got {tuple(tensor.shape)}."
            )
    if tensor.dtype != dtype:
        cast = tensor.real.to(dtype) if tensor.is_complex() else tensor.to(dtype)
        widened = dtype.is_floating_point or (
            tensor.dtype in (torch.bool, torch.int32) and (dtype == torch.int64)
        )
        if tensor.is_complex() or (not widened and _changed(tensor, cast).any()):
            lost = tensor.flatten()[_changed(tensor, cast).flatten().nonzero()]
            example = f" with the value {lost[0].item()}" if len(lost) else ""
            raise error(f"{source}{show(key)} must hold {dtype}; got {tensor.dtype}{example}.")
        tensor = cast
    return tensor if tensor.device == device else tensor.to(device)


def _changed(tensor: Tensor, cast: Tensor) -> Tensor:
    changed = cast.to(tensor.dtype) != tensor
    if cast.dtype.is_signed != tensor.dtype.is_signed:  # The cast back undoes a change of sign.
        changed |= (cast if cast.dtype.is_signed else tensor.real) < 0
    return changed


class BadAction(InputError):
    """An action's value lies outside its spec."""


class ActionRule:
    """The values that one action may take."""

    def __init__(self, key: Key, spec: TensorSpec, device: torch.device, bounded: bool) -> None:
        self.key, self.dtype, self.form = key, spec.dtype, form_of(spec, device)
        low, high, self.one_hot = _limits(spec, bounded)
        self.low, self.high = _scalar_if_uniform(low, high)
        self.whole = self.dtype.is_floating_point and not _is_continuous(spec)
        plain = not (self.one_hot or self.whole or isinstance(self.low, Tensor))
        self.has_quick_check = plain and device.type == "cpu" and self.dtype != torch.bfloat16
        counts_up = plain and self.low == 0 and not self.dtype.is_floating_point
        self._unsigned = np.dtype(f"u{self.dtype.itemsize}").type if counts_up else None
        self.bounded = bounded
        # What the env is given in place of an action that doesn't count.
        soft_low, soft_high, _ = _limits(spec, bounded=True)
        self.idle = torch.zeros_like(low).maximum(soft_low).minimum(soft_high)
        for start, _ in self.one_hot:
            self.idle[..., start] = 1

    def passes_quick_check(self, action: Tensor) -> bool:
        """NumPy is several times faster than torch on small arrays. NaN fails too."""
        values = action.numpy()
        if self._unsigned and not is_dynamo_compiling():
            values = values.view(self._unsigned)  # Negative numbers look large, which saves a pass.
            return bool(values.item(values.argmax()) <= self.high)
        least, most = values.item(values.argmin()), values.item(values.argmax())
        return bool(self.low <= least and most <= self.high)

    def faults(self, action: Tensor) -> Tensor:
        bad: Tensor = ~((action >= self.low) & (action <= self.high))
        if self.whole:
            bad |= action != action.round()
        for start, stop in self.one_hot:
            bad[..., start:stop] |= action[..., start:stop].sum(-1, keepdim=True) != 1
        return bad

    def refusal(self, action: Tensor, bad: Tensor) -> InputError:
        at = tuple(bad.nonzero()[0].tolist())
        low, high = (x[at].item() if isinstance(x, Tensor) else x for x in (self.low, self.high))
        got: Any = action[at].item()
        if self.one_hot:
            expected, got = "one-hot", action[at[:-1]].tolist()
        elif self.whole or not self.dtype.is_floating_point:
            expected = f"a whole number from {int(low)} to {int(high)}"
        else:
            expected = f"from {low:g} to {high:g}" if self.bounded else "finite"
        hint = " Squash the policy's output, or let the simulator clamp it." * (
            self.bounded and self.dtype.is_floating_point and got == got
        )
        return BadAction(f"{show(self.key)} must be {expected}; got {got} at index {at}.{hint}")


_Doubt = tuple[ActionRule, Tensor, Tensor]  # an action, and where it is at fault


def _first_refusal(doubtful: list[_Doubt]) -> InputError:
    return next(rule.refusal(action, bad) for rule, action, bad in doubtful if bad.any())


class ActionChecker:
    """Turns a caller's input into valid values of what the env reads."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.rules = {
            key: ActionRule(key, spec, layout.device, key in layout.bounded)
            for key, spec in layout.actions.items()
            if not isinstance(spec, NonTensor)
        }

    def read(self, given: TimeStep, current: TimeStep, step_mask: Tensor | None) -> TimeStep:
        inputs, doubtful = self._read(given, current, step_mask)
        # One question to the device, however many actions there are.
        if doubtful and torch.stack([bad.any() for _, _, bad in doubtful]).any():
            raise _first_refusal(doubtful)
        return inputs

    def read_and_look(
        self, given: TimeStep, current: TimeStep, step_mask: Tensor | None, mask: Tensor
    ) -> tuple[TimeStep, bool]:
        """`read`, and whether any of `mask` is set, in the same question to the device."""
        inputs, doubtful = self._read(given, current, step_mask)
        faults = torch.stack([mask.any(), *(bad.any() for _, _, bad in doubtful)])
        refused, is_set = divmod(int(2 * faults[1:].any() + faults[0]), 2)
        if refused:
            raise _first_refusal(doubtful)
        return inputs, bool(is_set)

    def read_later(
        self, given: TimeStep, current: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor]:
        """`read` with no sync: inputs that are valid, and whether the given ones were not."""
        inputs, doubtful = self._read(given, current, step_mask, always_valid=True)
        return inputs, reduce(or_, [bad.any() for _, _, bad in doubtful])

    def _read(
        self,
        given: TimeStep,
        current: TimeStep,
        step_mask: Tensor | None,
        always_valid: bool = False,
    ) -> tuple[TimeStep, list[_Doubt]]:
        layout = self._layout
        inputs = self._other_inputs(given) if layout.foreign or layout.states else {}
        doubtful = []
        for key in layout.actions:
            if key not in given:
                raise self._missing(key, given)
            rule = self.rules.get(key)
            if rule is None:
                inputs[key] = given[key]
                continue
            action = conform(given[key], key, rule.form, InputError)
            if rule.has_quick_check and not always_valid and rule.passes_quick_check(action):
                inputs[key] = action
                continue
            bad = rule.faults(action)
            counts = counted_actions(layout, key, current, step_mask)
            inputs[key] = action
            if always_valid or counts is not None:
                whole = bad.any(-1, keepdim=True) if rule.one_hot else bad
                inputs[key] = torch.where(whole, rule.idle, action)
            doubtful.append((rule, action, bad if counts is None else bad & counts))
        return inputs, doubtful

    def _other_inputs(self, given: TimeStep) -> TimeStep:
        layout = self._layout
        inputs = dict(given) if layout.foreign else {}
        for key, spec in layout.optional_inputs.items():
            if isinstance(given.get(key), Tensor):
                form = form_of(spec, layout.device)
                inputs[key] = conform(given[key], key, form, InputError)
        return inputs

    def _missing(self, key: Key, given: TimeStep) -> InputError:
        spec = self._layout.actions[key]
        others = [show(other) for other in given if other not in self._layout.observed]
        return InputError(
            f"The step's input has no {show(key)}: expected shape {tuple(spec.shape)} of "
            f"{spec.dtype}; besides observations it has {', '.join(others) or 'nothing'}. "
            "Have the policy write it, or call env.rand_action(td)."
        )


def counted_actions(
    layout: Layout, key: Key, current: TimeStep, step_mask: Tensor | None = None
) -> Tensor | None:
    """Where the action at `key` has an effect: its row steps, and its agent is alive and acting."""
    shape, level = layout.actions[key].shape, layout.tree.owner(key)
    counts = None if step_mask is None else align(step_mask, shape)
    if level is not None:
        for mask in layout.living(level, current), current.get((*level.path, ACTING)):
            if mask is not None and mask.dtype == torch.bool:
                mask = layout.tree.fit(mask, key, shape)
                counts = mask if counts is None else rules.acts(counts, mask)
    return counts


def _is_continuous(spec: TensorSpec) -> bool:
    if isinstance(spec, Stacked):
        return _is_continuous(internals.stacked_specs(spec)[0])
    return not isinstance(spec, Categorical | OneHot)


def _limits(spec: TensorSpec, bounded: bool) -> tuple[Tensor, Tensor, list[tuple[int, int]]]:
    """The lowest and highest value of each element, and the spans that are one-hot."""
    if isinstance(spec, Stacked):
        lows, highs, spans = zip(
            *(_limits(part, bounded) for part in internals.stacked_specs(spec)), strict=True
        )
        return torch.stack(lows, spec.dim), torch.stack(highs, spec.dim), spans[0]
    floating = spec.dtype.is_floating_point
    sizes: list[int] = []
    low: Any = 0
    high: Any = 1
    if isinstance(spec, OneHot):
        sizes = [int(n) for n in spec.nvec] if isinstance(spec, MultiOneHot) else [spec.shape[-1]]
    elif isinstance(spec, MultiCategorical):
        high = spec.nvec - 1
    elif isinstance(spec, Binary) or spec.dtype == torch.bool:
        pass
    elif isinstance(spec, Categorical) and spec.space.n > 0:
        high = spec.space.n - 1
    elif isinstance(spec, Bounded) and (bounded or not floating):
        low, high = spec.space.low, spec.space.high
    else:
        info = torch.finfo(spec.dtype) if floating else torch.iinfo(spec.dtype)
        low, high = info.min, info.max
    low, high = (
        torch.as_tensor(x, dtype=spec.dtype).to(spec.device).expand(spec.shape) for x in (low, high)
    )
    return low, high, [(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


def _scalar_if_uniform(low: Tensor, high: Tensor) -> tuple[Any, Any]:
    """Plain numbers where they say the same, since clamping to those is faster."""
    if low.is_cpu and low.numel():
        first_low, first_high = low.flatten()[0].item(), high.flatten()[0].item()
        if (low == first_low).all() and (high == first_high).all():
            return first_low, first_high
    return low, high
