"""What we know of the classes of libraries that need not be installed, and so go by name."""

from __future__ import annotations

from functools import lru_cache

DRAWING = "drawing"  # the label of a surface or the like, which an env may make only when it draws

# The kind of node for each class that holds state, though its library is for drawing or compiling.
_CONTAINERS = {
    "pygame": dict.fromkeys(("Color", "FRect", "Rect", "Vector2", "Vector3"), "list"),
    "numba": {"List": "list", "Dict": "dict"},
}
_ELSEWHERE = {"concurrent", "multiprocessing", "queue", "ray", "socket", "subprocess", "threading"}


@lru_cache(1024)
def container_kind(kind: type) -> str | None:
    return _CONTAINERS.get(_package(kind), {}).get(kind.__name__)


@lru_cache(1024)
def is_out_of_reach(kind: type) -> bool:
    """Its state is in another thread or process; or in sprites, which need pictures to exist."""
    return _package(kind) in _ELSEWHERE or holds_sprites(kind)


def holds_sprites(kind: type) -> bool:
    return module_of(kind) == "pygame.sprite"


def label_of(value: object) -> str | None:
    """For a picture or for compiled code, which are no state."""
    kind: type = type(value)
    if container_kind(kind) or is_out_of_reach(kind):
        return None
    package = _package(kind)
    if package in ("pygame", "pyglet"):
        return DRAWING
    return "" if package == "numba" and callable(value) else None


def module_of(kind: type) -> str:
    """A class that was made in C may have none, as SWIG's pointers in Box2D."""
    return str(getattr(kind, "__module__", ""))


def _package(kind: type) -> str:
    return module_of(kind).partition(".")[0]
