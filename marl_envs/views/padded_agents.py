"""`PaddedAgents`."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from marl_envs.core import keys
from marl_envs.core.engine import Engine, ResetArgs
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ROOT, Key, TimeStep, is_under, nested_key, show
from marl_envs.core.layout import Specs, flag_spec, flag_specs
from marl_envs.core.masks import Masks, automatic_masks, masks_of
from marl_envs.core.validation import ActionChecker
from marl_envs.core.wrapper import Wrapper
from marl_envs.env.sampling import mask_key, mask_shape
from marl_envs.env.specs import groups_of
from marl_envs.views.flat_batch import View

_GROUP: Key = ("agents",)


class PaddedAgents(View):
    """All of `env`'s agents as one dense group, "agents", in the order of its `group_map`.

    Entries are padded with zeros to the largest shape. "observation_mask" and "action_mask" are
    true where an element or a choice is the agent's own. Padding in an action is dropped.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env, _Padded)


class _Placement(NamedTuple):
    """Where one entry of the inner env lies in a padded one."""

    key: Key
    shape: torch.Size  # as it is below
    place: tuple[slice, ...]
    block: torch.Size  # the shape at `place`


class _Padded(Wrapper):
    def __init__(self, inner: Engine) -> None:
        old = self._old = inner.layout
        groups = groups_of(old)
        if not groups or ROOT not in old.tree.levels or old.tree.has_middle:
            raise InputError("PaddedAgents needs groups of agents directly under a root done.")
        self._rank, self._spans, count = len(old.batch_size), {}, 0
        for path in groups:
            self._spans[path] = range(count, count + old.nodes[path][self._rank :].numel())
            count = self._spans[path].stop
        self._size = torch.Size((*old.batch_size, count))
        self._parts: dict[Key, list[_Placement]] = {}
        self._base: TimeStep = {}  # what each entry holds where no part lies
        self._checker = ActionChecker(old)

        flags = flag_specs(_GROUP, (*self._size, 1), old.device)
        self._base.update({key: spec.zero() for key, spec in flags.items()})
        observations, actions = self._padded(old.observations), self._padded(old.actions)
        rewards = self._padded(old.rewards)
        flags = {**self._padded(old.flags), **flags}
        observations.update(self._masks(observations, actions))
        nodes = {path: size for path, size in old.nodes.items() if self._span(path) is None}
        for key in (*observations, *actions, *rewards, *flags):
            if is_under(key, _GROUP):
                nodes.update({key[:end]: self._size for end in range(1, len(key))})
        names = [x for path in groups for x in old.group_map.get(nested_key(path), [])]
        alone = all(path in old.tree.levels and path not in old.whole_rows_only for path in groups)
        unpaid = [at for x in groups if x not in old.rewards_after_death for at in self._spans[x]]
        layout = replace(
            old,
            nodes=nodes,
            observations=observations,
            flags=flags,
            rewards=rewards,
            actions=actions,
            states={key: spec for key, spec in old.states.items() if self._span(key) is None},
            agent_dims={},
            group_map={
                "agents": names if len(names) == count else [f"agents_{i}" for i in range(count)]
            },
            whole_rows_only=frozenset([] if alone else [_GROUP]),
            spawning=frozenset([_GROUP] if old.spawning else []),
            rewards_after_death=frozenset([_GROUP] if old.rewards_after_death else []),
            unpaid_dead=old.unpaid_dead or tuple(unpaid if old.rewards_after_death else ()),
            bounded=frozenset(),
        )
        super().__init__(inner, layout)

    def inner_inputs(
        self, inputs: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        given = {key: x for key, x in inputs.items() if not is_under(key, _GROUP)}
        for key in self.layout.actions.keys() & self._parts.keys():
            given.update({x.key: inputs[key][x.place].reshape(x.shape) for x in self._parts[key]})
        # A choice may be in the padded range, and yet not one of this agent's.
        return self._checker.read(given, self.inner.current, step_mask), step_mask

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        self._active = step_mask
        return self._joined(after, self.layout.outputs)

    def masks_from_inner(self, masks: Masks, after: TimeStep) -> Masks:
        tree = self.layout.tree
        return automatic_masks(tree, after, self._active) if masks else tree.nothing

    def reset_inner(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
        inner = None
        if masks is not None:
            given = {ROOT: masks.given[ROOT]} if ROOT in masks.given else {}
            for part in self._parts.get((*_GROUP, keys.DONE), []) if _GROUP in masks.given else ():
                given[part.key[:-1]] = masks.given[_GROUP][part.place].reshape(part.shape)
            inner = masks_of(self._old.tree, given)
            if not inner:
                return self.inner.current
        return self.inner.reset(inner, ResetArgs({}, args.kwargs))

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        return self._joined(first, self.layout.observed)

    def _joined(self, time_step: TimeStep, wanted: Specs) -> TimeStep:
        joined = {}
        for key in wanted:
            joined[key] = self._base[key] if key in self._base else time_step[key]
            if key in self._parts:
                joined[key] = joined[key].clone()
                for part in self._parts[key]:
                    joined[key][part.place] = time_step[part.key].reshape(part.block)
        return joined

    def _span(self, key: Key) -> tuple[range, Key] | None:
        """The agents that `key` is about, and its name within the padded group."""
        for path, span in self._spans.items():
            if is_under(key, path):
                rest = key[len(path) :]
                if rest and isinstance(rest[0], int):
                    return span[rest[0] : rest[0] + 1], rest[1:]
                return span, rest
        return None

    def _features(self, key: Key, shape: torch.Size) -> torch.Size:
        path = next(path for path in self._spans if is_under(key, path))
        single = isinstance(key[len(path)], int)
        return shape[self._rank if single else len(self._old.nodes[path]) :]

    def _padded(self, specs: Specs) -> Specs:
        padded: Specs = {}
        by_name: dict[Key, Specs] = {}
        for key, spec in specs.items():
            if (found := self._span(key)) is None:
                padded[key] = spec
            else:
                by_name.setdefault((*_GROUP, *found[1]), {})[key] = spec
        for name, own in by_name.items():
            shapes = [self._features(key, spec.shape) for key, spec in own.items()]
            if len({len(shape) for shape in shapes}) > 1 and name not in self._action_names():
                shapes = [torch.Size([shape.numel()]) for shape in shapes]
            if (
                len({(len(x), spec.dtype) for x, spec in zip(shapes, own.values(), strict=True)})
                > 1
            ):
                kinds = (f"{show(key)} is {x.dtype} {tuple(x.shape)}" for key, x in own.items())
                raise InputError(f"Padding can't join unlike kinds: {', '.join(kinds)}.")
            self._parts[name] = [
                self._part(*x, shape) for x, shape in zip(own.items(), shapes, strict=True)
            ]
            largest = (max(sizes) for sizes in zip(*shapes, strict=True))
            padded[name] = self._spec(name, own, torch.Size((*self._size, *largest)))
            # Agents of a group that has no such flag are always there, and always act.
            always = name[1:] in ((keys.ALIVE,), (keys.ACTING,))
            self._base[name] = torch.full_like(padded[name].zero(), always)
        return padded

    def _action_names(self) -> set[Key]:
        spans = filter(None, map(self._span, self._old.actions))
        return {(*_GROUP, *name) for _, name in spans}

    def _part(self, key: Key, spec: TensorSpec, features: torch.Size) -> _Placement:
        span, _ = self._span(key) or (range(0), ())
        rows = (slice(None),) * self._rank
        index = (*rows, slice(span.start, span.stop), *(slice(size) for size in features))
        return _Placement(
            key, spec.shape, index, torch.Size((*self._size[:-1], len(span), *features))
        )

    def _spec(self, name: Key, own: Specs, shape: torch.Size) -> TensorSpec:
        specs, device = list(own.values()), self._old.device
        dtype = specs[0].dtype
        if all(type(spec) is Categorical for spec in specs):
            return Categorical(max(x.space.n for x in specs), shape, dtype=dtype, device=device)
        if name not in self._action_names():
            return Unbounded(shape, dtype=dtype, device=device)
        if any(mask_shape(spec) is not None for spec in specs):
            raise InputError(
                f"PaddedAgents joins Categorical and continuous actions; {show(name[1:])} is "
                f"{', '.join(sorted({type(spec).__name__ for spec in specs}))}."
            )
        if not all(isinstance(spec, Bounded) for spec in specs):
            return Unbounded(shape, dtype=dtype, device=device)
        low, high = (torch.full(shape, end, dtype=dtype, device=device) for end in (-1, 1))
        for part in self._parts[name]:
            low[part.place] = own[part.key].low.reshape(part.block)
            high[part.place] = own[part.key].high.reshape(part.block)
        return type(specs[0])(low, high, shape, dtype=dtype, device=device)

    def _masks(self, observations: Specs, actions: Specs) -> Specs:
        """The padding's masks. An env's own action mask is laid over its agents' part."""
        masks = {}
        for name, spec in {**observations, **actions}.items():
            if name[:2] == (*_GROUP, keys.OBSERVATION):
                key = (*_GROUP, "observation_mask", *name[2:])
            elif name[:2] == (*_GROUP, keys.ACTION):
                key = mask_key(name)
            else:
                continue
            choices = name in actions and type(spec) is Categorical
            shape = (*self._size, spec.space.n) if choices else spec.shape
            mask = torch.zeros(shape, dtype=torch.bool, device=self._old.device)
            for part in self._parts[name]:
                own = slice(self._old.actions[part.key].space.n) if choices else None
                mask[part.place if own is None else (*part.place[: self._rank + 1], own)] = True
            masks[key], self._base[key] = flag_spec(shape, self._old.device), mask
        return masks
