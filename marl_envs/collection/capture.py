"""The collector's loop as a CUDA graph of one step: the policy, the env and the writes to storage.

Every batch starts with an eager step. It is audited, and the graph is replayed only if that step
did just what the graph does. So a graph never outlives a change that was made between batches.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase

from marl_envs.authoring.kernel.engine import KernelEngine
from marl_envs.authoring.lives import LivesEngine
from marl_envs.collection.audit import Audit
from marl_envs.collection.fixed_state import Buffers, FixedState, HalfAStep
from marl_envs.collection.internals import as_in_a_capture
from marl_envs.collection.reading import Layer, Reading
from marl_envs.collection.tape import Tape
from marl_envs.collection.trajectories import NumberingLoop
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import NEXT
from marl_envs.core.state import NotState, Rows, State
from marl_envs.core.validation import BadAction
from marl_envs.env.base import Env
from marl_envs.env.link import Link
from marl_envs.env.storage import Storage
from marl_envs.transforms.base import OwnWrapper

# What a step does settles within a few steps.
_MOST_TRIES = 10
_LEAST_STEPS = 3  # In a shorter batch, the audit would cost more than a replay saves.


class NotCapturable(Exception):
    """Its text is a clause that says why."""


def has_graphs(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda"


def graph_of(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Runs the Python of `step` and none of its operations. The result runs only those."""
    try:
        return _captured(step, device).replay
    except RuntimeError:
        # Torch's generator refuses to draw until a capture has come to its end.
        _captured(lambda: torch.zeros(1, device=device), device)
        raise


def _captured(step: Callable[[], object], device: torch.device) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as stack:
        if gc.isenabled():  # Freeing an older graph would spoil the capture.
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.cuda.device(device))
        # A capture that fails doesn't put the stream back itself.
        stack.enter_context(torch.cuda.stream(torch.cuda.current_stream()))
        # By default, torch uses the device of its first capture, and restricts every thread.
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    return graph


class _Graph(NamedTuple):
    audit: Audit  # of an eager step that did the same
    buffers: Buffers
    replay: Callable[[], object]


class CapturedLoop(NotState):
    def __init__(self, env: Env, policy: Any, length: int) -> None:
        if not has_graphs(env.device):
            raise NotCapturable(f"the env is on {env.device}, and not on CUDA")
        self._env, self._policy, self._length, self._device = env, policy, length, env.device
        self._connect()

    def record(
        self, loop: NumberingLoop, refuse: Callable[[NotCapturable], None]
    ) -> TensorDictBase:
        """As `loop.record`. It calls `refuse` if it finds that the step can't be captured."""
        if self._env._boundary is not self._boundary:  # A transform has been added.
            self._connect()
        if self._length < _LEAST_STEPS or not self._has_started(loop):
            return loop.record(Storage(self._length), self._length)
        done, reason = self._play(loop)
        for kernel in self._kernels:
            kernel.state()  # It raises what a hook has raised.
        batch = self._tape.read(0, done)
        loop.data, loop.counter = self._carried["input"], self._carried.get("counter")
        if reason is not None:
            refuse(NotCapturable(reason))
            if rest := self._length - done:
                later = loop.record(Storage(rest), rest)
                batch = torch.cat([batch, later], batch.ndim - 1)
        return batch

    def _connect(self) -> None:
        self._boundary, self._layers = self._env._boundary, _layers_of(self._env)
        self._kernels = [layer for layer in self._layers if isinstance(layer, KernelEngine)]
        self._carried: dict[str, Any] = {}  # from one step to the next, beside the env's state
        self._state = FixedState(partial(Reading, self._layers, self._carried, self._policy))
        self._tape = Tape(self._length, self._device)
        self._fault = torch.zeros((), dtype=torch.bool, device=self._device)
        self._last: Audit | None = None
        self._graph: _Graph | None = None
        self._tries = 0

    def _has_started(self, loop: NumberingLoop) -> bool:
        """Take the loop's input. False if rows wait for a reset, which no graph allows for."""
        boundary, carried = self._boundary, self._carried
        ended = boundary.ended_rows(boundary.require_reset("step"))
        if ended is not None and ended.any():
            return False
        carried["input"] = loop.data
        if loop.counter is not None:  # A step changes it in place.
            carried.setdefault("counter", torch.empty_like(loop.counter)).copy_(loop.counter)
        self._state.begin()
        self._tape.rewind()
        self._fault.zero_()
        return True

    def _play(self, loop: NumberingLoop) -> tuple[int, str | None]:
        """How many steps the tape has, and why it can have no more."""
        for done in range(1, self._length + 1):
            with self._deferring():
                reason, graph = self._audited_step(loop)
            if reason is not None:
                return done, reason
            if graph is not None and done < self._length:
                self._replay(graph, loop, done)
                break
        return self._length, None

    def _step(self, loop: NumberingLoop, audit: Audit | None = None) -> None:
        # The policy may change its input's tensors themselves, as `unsqueeze_` does.
        given, loop.counter = self._carried["input"], self._carried.get("counter")
        loop.data = given.apply(lambda x: x.data)
        data, boundary = loop.act(), self._boundary
        if audit is not None:
            with audit.paused():  # An eager step can refuse a bad action at once.
                boundary.actions.read(boundary.packer.unpack(data), boundary.engine.current, None)
        transition, loop.data = self._env.step_and_maybe_reset(data)
        loop.stepped(transition, None)
        if audit is None:
            self._tape.write(transition)
        else:
            with audit.paused():
                written = self._tape.write(transition)
                audit.note_use(self._tape.place, written)
        # A copy, so that every entry moves and shares no memory, as in a graph.
        self._carried["input"] = loop.data if audit is None else loop.data.clone()

    def _audited_step(self, loop: NumberingLoop) -> tuple[str | None, _Graph | None]:
        """Why the step will never be captured, if that is known; and its graph, if it has one."""
        audit, last, self._last = Audit(self._device, self._state.labels), self._last, None
        with audit.watcher:
            self._step(loop, audit)
        if self._tape.loose is not None:
            return "the policy writes text, a tensorclass or a lazy stack", None
        problem = self._state.survey(audit)
        audit.finish()
        problem = audit.obstacle or problem
        if problem is None and (self._graph is None or audit.trace != self._graph.audit.trace):
            if last is None or audit.trace != last.trace:
                problem = "its operations or their numbers differ from step to step"
                self._state.renew()
                self._last = audit
            elif failure := self._capture(loop, audit):
                return failure, None
        if problem is not None:
            self._tries += 1
            return problem if self._tries == _MOST_TRIES else None, None
        self._tries = 0
        return None, self._graph

    def _capture(self, loop: NumberingLoop, audit: Audit) -> str | None:
        """Why it failed, if it did."""
        self._graph, buffers = None, self._state.new_buffers()

        def step() -> None:
            self._step(loop)
            self._state.commit(buffers)

        try:
            with self._state.capturing(buffers):
                self._graph = _Graph(audit, buffers, graph_of(step, self._device))
        except HalfAStep as changed:
            self._boundary.note_error(changed)
            raise ContractError(
                f"Capturing the collector's step in a CUDA graph has left {changed} changed. Make "
                "the env and the policy anew, and pass capture=False."
            ) from changed
        except RuntimeError as error:
            self._boundary.mark_healthy()
            for layer in self._layers:
                if isinstance(layer, _Shown):
                    layer.link.env._boundary.mark_healthy()
            return str(error).partition("\n")[0]
        return None

    def _replay(self, graph: _Graph, loop: NumberingLoop, start: int) -> None:
        """After a bad action, go back, and step with the usual checks until they raise."""
        go_back = self._state.checkpoint()
        with self._state.replaying(graph.buffers):
            for _ in range(start, self._length):
                graph.replay()
        if self._take_bad_action():
            go_back()
            steps = self._tape.read(start, self._length)
            for step in steps.unbind(steps.ndim - 1):
                loop.data = step.exclude(NEXT)
                transition, loop.data = self._env.step_and_maybe_reset(step.copy())
                loop.stepped(transition, None)
            raise BadAction("The policy gave an action outside its spec, or a NaN.")

    def _take_bad_action(self) -> bool:
        """A kernel with no layer above it checks the actions itself."""
        try:
            for kernel in self._kernels:
                kernel.state()
        except BadAction:
            return True
        return bool(self._fault)

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(as_in_a_capture())
            for kernel in self._kernels:
                stack.enter_context(kernel.deferring_faults())
            self._boundary.fault = self._fault
            stack.callback(setattr, self._boundary, "fault", None)
            yield


class _Shown:
    """A link keeps the time step of the env inside it, which is no part of a snapshot."""

    def __init__(self, link: Link) -> None:
        self.link = link

    def state(self) -> State:
        return State({"current": self.link.current})

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        self.link.current = rows["current"]


def _layers_of(env: Env) -> list[Layer]:
    """From the outside in."""
    if not all(map(env._is_stock, ("step", "reset", "step_and_maybe_reset"))):
        raise NotCapturable(f"{type(env).__name__} overrides a step or a reset")
    layers, engine = [], env._boundary.engine
    while isinstance(engine, OwnWrapper):
        layers.append(engine)
        engine = engine.inner
    if isinstance(engine, Link):
        return [*layers, _Shown(engine), *_layers_of(engine.env)]
    if isinstance(engine, LivesEngine | KernelEngine):
        return [*layers, engine]
    raise NotCapturable(
        "that takes a KernelEnv or a MultiAgentEnv under nothing but marl_envs' own transforms, "
        f"and this is a {env._title()}"
    )
