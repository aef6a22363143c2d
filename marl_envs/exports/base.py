"""What all exports share, and how each becomes a subclass of its library's env."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torchrl.envs import EnvBase

from marl_envs.adapters.spaces import Array
from marl_envs.env.render import can_render
from marl_envs.exports.driver import Driver
from marl_envs.exports.roles import Role

if TYPE_CHECKING:
    _LibraryEnv = Any
else:
    _LibraryEnv = object

Kind = TypeVar("Kind", bound="Picklable")
Method = TypeVar("Method", bound=Callable[..., Any])

_MADE: dict[tuple[type, type], Any] = {}


class Picklable(_LibraryEnv):
    """A class that `subclass` puts on top of a library's."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle can't find a class that `subclass` made by its name."""
        return _blank, type(self).__bases__, vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Without it, pickle would ask skrl's `__getattr__`, which needs the state."""
        self.__dict__ = state.copy()


class Export(Picklable):
    """An env in another library's interface. Its base class there is added by `subclass`."""

    base_env: EnvBase
    render_mode: str | None

    def _attach(self, driver: Driver) -> None:
        self._driver, self.base_env = driver, driver.env
        self.render_mode = "rgb_array" if can_render(driver.env) else None
        modes = [self.render_mode] if self.render_mode else []
        self._metadata = {"name": type(driver.env).__name__, "render_modes": modes}

    def _pictures(self, rows: int) -> list[Array | None]:
        """The first rows' pictures. Agents that are rows each show their simulation."""
        if self.render_mode is None:
            return [None] * rows
        each = self._driver.layout.batch_size.numel() // self.base_env.batch_size.numel()
        drawn = [self.base_env.render(row) for row in range(-(-rows // each))]
        return [drawn[row // each].copy() for row in range(rows)]

    def _read_state(self, role: Role) -> Any:
        if not role.state:
            raise NotImplementedError("This env has no 'state' entry.")
        return role.state.read(self._driver.current)

    def close(self) -> None:
        self._driver.close()

    def __del__(self) -> None:
        """Gymnasium 1.2's would close the env, which its owner may still be using."""


def lost_if_interrupted(step: Method) -> Method:
    """For an export's step, whose result is gone even if the env has finished its part."""

    @wraps(step)
    def guarded(self: Export, *args: Any, **kwargs: Any) -> Any:
        try:
            return step(self, *args, **kwargs)
        except KeyboardInterrupt as error:
            self._driver.note_error(error)
            raise

    return cast(Method, guarded)


def subclass(ours: type[Kind], theirs: type) -> type[Kind]:
    """`ours` on top of a library's class. So no module imports its library until it is used."""
    if (ours, theirs) not in _MADE:
        body = {"__module__": ours.__module__, "__doc__": ours.__doc__}
        _MADE[ours, theirs] = type(theirs)(ours.__name__, (ours, theirs), body)
    return cast(type[Kind], _MADE[ours, theirs])


def _blank(ours: type[Picklable], theirs: type) -> Picklable:
    return object.__new__(subclass(ours, theirs))
