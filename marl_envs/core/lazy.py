"""`functools.cached_property` without Python 3.11's lock, which `torch.compile` refuses."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, holder, owner=None):
            if holder is None:
                return self
            value = holder.__dict__[self._compute.__name__] = self._compute(holder)
            return value
