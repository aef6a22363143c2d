"""`PaddedAgents`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, NonTensor, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from marl_envs.core import keys
from marl_envs.core.engine import Engine, ResetArgs
from marl_envs.core.errors import InputError
from marl_envs.core.keys import NEXT, ROOT, Key, TimeStep, is_under, nested_key, show
from marl_envs.core.layout import Specs, flag_spec, flag_specs
from marl_envs.core.masks import Masks, automatic_masks, masks_of, with_faulted
from marl_envs.core.non_tensors import moved
from marl_envs.core.validation import ActionChecker
from marl_envs.core.wrapper import Wrapper
from marl_envs.env.sampling import mask_key, mask_shape
from marl_envs.env.specs import distinct_names, groups_of
from marl_envs.views.flat_batch import View

_GROUP: Key = ("agents",)


class PaddedAgents(View):
    """All of `env`'s agents as one dense group, "agents". The view's `group_map` has their order.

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

    def taken_from(self, padded: Tensor) -> Tensor:
        return padded[self.place].reshape(self.shape)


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
        self._warn_of_renamed_rewards()
        flags = {**self._padded(old.flags), **flags}
        _require_one_form([*observations, *actions, *rewards])
        observations.update(self._masks(observations, actions))
        states = {key: spec for key, spec in old.states.items() if self._span(key) is None}
        self._carried = {  # the groups' state that an input may bring, such as a policy's memory
            name: parts
            for name in observations.keys() & self._parts.keys()
            if (parts := [part for part in self._parts[name] if part.key in old.states])
        }
        states.update({name: x for name, x in observations.items() if name in self._carried})
        nodes = {path: size for path, size in old.nodes.items() if self._span(path) is None}
        for key in (*observations, *actions, *rewards, *flags):
            if is_under(key, _GROUP):
                nodes.update({key[:end]: self._size for end in range(1, len(key))})
        names = distinct_names({path: old.group_map.get(nested_key(path), []) for path in groups})
        alone = all(path in old.tree.levels and path not in old.whole_rows_only for path in groups)
        unpaid = [at for x in groups if x not in old.rewards_after_death for at in self._spans[x]]
        layout = replace(
            old,
            nodes=nodes,
            observations=observations,
            flags=flags,
            rewards=rewards,
            actions=actions,
            states=states,
            agent_dims={},
            group_map={
                "agents": names if len(names) == count else [f"agents_{i}" for i in range(count)]
            },
            whole_rows_only=frozenset([] if alone else [_GROUP]),
            spawning=frozenset([_GROUP] if old.spawning else []),
            rewards_after_death=frozenset([_GROUP] if old.rewards_after_death else []),
            unpaid_dead=old.unpaid_dead or tuple(unpaid if old.rewards_after_death else ()),
            padded_infos=old.padded_infos or self._infos(observations),
            bounded=frozenset(),
        )
        super().__init__(inner, layout)

    def inner_inputs(
        self, inputs: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        given = {key: x for key, x in inputs.items() if not is_under(key, _GROUP)}
        for key in self.layout.actions.keys() & self._parts.keys():
            given.update({x.key: moved(x.taken_from, inputs[key]) for x in self._parts[key]})
        for name, parts in self._carried.items():
            for path in ROOT, (NEXT,):
                given.pop((*path, *name), None)
                if (padded := inputs.get((*path, *name))) is not None:
                    given.update({(*path, *x.key): moved(x.taken_from, padded) for x in parts})
        # A choice may be in the padded range, and yet not one of this agent's.
        return self._checker.read(given, self.inner.current, step_mask), step_mask

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        self._active = with_faulted(step_mask, after)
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
                values = (time_step[part.key] for part in self._parts[key])
                joined[key] = moved(partial(self._laid_out, key), *values)
        return joined

    def _laid_out(self, key: Key, *values: Tensor) -> Tensor:
        padded = self._base[key].clone()
        for part, value in zip(self._parts[key], values, strict=True):
            padded[part.place] = value.reshape(part.block)
        return padded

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
            padded[name] = spec = self._spec(name, own, torch.Size((*self._size, *largest)))
            # Agents of a group that has no such flag are always there, and always act.
            always = name[1:] in ((keys.ALIVE,), (keys.ACTING,))
            dtype = torch.int64 if isinstance(spec, NonTensor) else spec.dtype  # for `moved`
            self._base[name] = torch.full(spec.shape, always, dtype=dtype, device=self._old.device)
        return padded

    def _warn_of_renamed_rewards(self) -> None:
        paid = [part.key for part in self._parts.get((*_GROUP, keys.REWARD), [])]
        for path in self._spans if paid else ():
            own = [key for key in self._old.rewards if is_under(key, path)]
            if own and not any(key in paid for key in own):
                warnings.warn(
                    f"{show(own[0])} isn't called 'reward', as other groups' are. So its agents' "
                    "padded 'reward' is 0, and so is their return. Give all the rewards one name.",
                    stacklevel=1,
                )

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
        kinds, is_action = {type(spec) for spec in specs}, name in self._action_names()
        if isinstance(specs[0], NonTensor):
            return NonTensor(shape, device=device, example_data=specs[0].example_data)
        if kinds == {Categorical}:
            return Categorical(max(x.space.n for x in specs), shape, dtype=dtype, device=device)
        if not is_action:
            return Unbounded(shape, dtype=dtype, device=device)
        if kinds == {Binary}:
            return Binary(shape[-1], shape, dtype=dtype, device=device)
        if Binary in kinds or any(mask_shape(spec) is not None for spec in specs):
            raise InputError(
                "PaddedAgents joins actions that are all Categorical, all Binary or all "
                f"continuous; {show(name[1:])} is {', '.join(sorted(x.__name__ for x in kinds))}."
            )
        if not all(isinstance(spec, Bounded) for spec in specs):
            return Unbounded(shape, dtype=dtype, device=device)
        ends = -1 if dtype.is_signed else 0, 1
        low, high = (torch.full(shape, end, dtype=dtype, device=device) for end in ends)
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
            if choices and key in self._parts:  # The env's own has a part for each element.
                shape = mask_shape(spec, self._rank + 1)
            mask = torch.zeros(shape, dtype=torch.bool, device=self._old.device)
            parts = self._parts[name]
            if choices:
                parts = [self._choices(part, len(shape)) for part in parts]
                if key in self._parts:
                    self._parts[key] = [x for x in parts if x.key in self._old.observations]
            for part in parts:
                mask[part.place] = True
            masks[key], self._base[key] = flag_spec(shape, self._old.device), mask
        return masks

    def _choices(self, action: _Placement, rank: int) -> _Placement:
        """Where the choices of an action lie, in a mask of so many dimensions."""
        count = self._old.actions[action.key].space.n
        block = torch.Size((*action.block[: rank - 1], count))
        return _Placement(
            mask_key(action.key), block, (*action.place[: rank - 1], slice(count)), block
        )

    def _infos(self, observations: Specs) -> tuple[tuple[Key, bytes], ...]:
        """Which elements of each info are an agent's own, in one row."""
        found = []
        for name in filter(self._parts.__contains__, observations):
            if keys.INFO in name:
                own = np.zeros(observations[name].shape[self._rank :], bool)
                for part in self._parts[name]:
                    own[part.place[self._rank :]] = True
                found.append((name, own.tobytes()))
        return tuple(found)


def _require_one_form(names: list[Key]) -> None:
    dicts = {key[:end] for key in names for end in range(len(key))}
    for name in dicts.intersection(names):
        raise InputError(
            f"{show(name[1:])} is a tensor for some agents and a dict for others, which padding "
            "can't join. Give it one form, or rename one of them with TorchRL's RenameTransform."
        )
