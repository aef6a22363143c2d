"""The entries of a simulator's info that the user has chosen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl.data import Unbounded

from marl_envs.adapters.spaces import Array, Leaf, leaves_of
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import INFO, INFO_VALID, Key, as_key
from marl_envs.core.layout import Specs, flag_spec


class InfoEntry:
    """An info comes and goes, so each has a flag. Where that is false, the value is 0."""

    def __init__(self, name: Key, space: Any) -> None:
        self.name = name
        self.valid: Key = (INFO_VALID, *name)
        # Every bool and float, and any likely count, is exact in float64.
        number = Leaf((INFO, *name), (), Unbounded((1,), dtype=torch.float64))
        self.leaves = [number] if space is None else leaves_of(space, (INFO, *name))

    @property
    def specs(self) -> Specs:
        flag = flag_spec((1,), torch.device("cpu"))
        return {**{leaf.key: leaf.spec for leaf in self.leaves}, self.valid: flag}

    def of_row(self, info: Any) -> dict[Key, Any]:
        """The values in one env's info."""
        value = self._find(info)[0]
        if value is None:
            return dict.fromkeys((self.valid, *(leaf.key for leaf in self.leaves)), 0)
        return {self.valid: True, **self._read(value, ())}

    def of_batch(self, info: Any, count: int) -> dict[Key, Array]:
        """New arrays from a dict of arrays, where "_name" says which rows have "name"."""
        value, present = self._find(info)
        valid = np.full(count, value is not None) if present is None else np.array(present, bool)
        arrays = {leaf.key: np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self.leaves}
        if getattr(value, "dtype", None) == np.dtype(object):
            for row in np.flatnonzero(valid):
                for key, part in self._read(value[row], ()).items():
                    arrays[key][row] = part
        elif value is not None:
            for key, part in self._read(value, (count,)).items():
                arrays[key][valid] = part[valid]
        return {**arrays, self.valid: valid[:, None]}

    def _find(self, info: Any) -> tuple[Any, Any]:
        present = None
        for part in self.name:
            if not isinstance(info, Mapping) or part not in info:
                return None, None
            info, present = info[part], info.get(f"_{part}")
        return info, present

    def _read(self, value: Any, lead: tuple[int, ...]) -> dict[Key, Array]:
        try:
            return {leaf.key: leaf.read(value, lead) for leaf in self.leaves}
        except ContractError as error:
            raise ContractError(f"{error} Use info_keys={{name: space}}.") from None


def info_entries(info_keys: Any) -> list[InfoEntry]:
    """`info_keys` lists the names of single numbers, or maps names to spaces."""
    if isinstance(info_keys, Mapping):
        return [InfoEntry(as_key(name), space) for name, space in info_keys.items()]
    if not isinstance(info_keys, list | tuple):
        raise InputError(
            f"info_keys must be a list of names, or a dict of names and spaces; got {info_keys!r}."
        )
    return [InfoEntry(as_key(name), None) for name in info_keys]
