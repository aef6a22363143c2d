"""What the views share, and `FlatBatch`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.core.engine import Engine, ResetArgs
from marl_envs.core.keys import TimeStep
from marl_envs.core.masks import Masks
from marl_envs.core.wrapper import Wrapper
from marl_envs.env.base import Env, require_env, share_notes, title_of
from marl_envs.env.link import engine_of
from marl_envs.env.render import checked_row


class View(Env):
    """Another shape for the data of `base_env`."""

    def __init__(self, env: EnvBase, wrapper: Any, *args: Any) -> None:
        engine = wrapper(engine_of(require_env(env, f"{type(self).__name__}'s env")), *args)
        super().__init__(batch_size=engine.layout.batch_size, device=engine.layout.device)
        self.base_env = env
        self._attach(engine)
        share_notes(self._boundary, env)

    def __del__(self) -> None:
        """TorchRL's would close the env inside, which others may still be using."""

    def render(self, row: int = 0) -> Any:
        """A picture of the simulation that the row with this flat index is in."""
        share = self.batch_size.numel() // self.base_env.batch_size.numel()
        return self.base_env.render(checked_row(self, row) // share)

    def _title(self) -> str:
        return f"{type(self).__name__}({title_of(self.base_env)})"


class FlatBatch(View):
    """`env` with its batch dimensions as one: `(workers, sims)` becomes `(workers * sims,)`."""

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env, _Flat)


class _Flat(Wrapper):
    def __init__(self, inner: Engine) -> None:
        old = inner.layout
        self._inner, self._outer = old.batch_size, torch.Size([old.batch_size.numel()])

        def flat(shape: torch.Size) -> torch.Size:
            return torch.Size((*self._outer, *shape[len(self._inner) :]))

        specs: dict[str, Any] = {
            role: {key: spec.reshape(flat(spec.shape)) for key, spec in getattr(old, role).items()}
            for role in ("observations", "flags", "rewards", "actions", "states")
        }
        layout = replace(
            old,
            batch_size=self._outer,
            nodes={path: flat(size) for path, size in old.nodes.items()},
            agent_dims={path: dim + 1 - len(self._inner) for path, dim in old.agent_dims.items()},
            **specs,
        )
        super().__init__(inner, layout)
        self.spare = inner.spare

    def inner_inputs(
        self, inputs: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        return self._down(inputs), None if step_mask is None else step_mask.view(*self._inner, 1)

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        return self._up(after)

    def reset_inner(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
        inner = masks and Masks(self.inner.layout.tree, self._down(masks.given))
        return self.inner.reset(inner, ResetArgs(self._down(args.data), args.kwargs))

    def masks_from_inner(self, masks: Masks, after: TimeStep) -> Masks:
        return Masks(self.layout.tree, self._up(masks.given))

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        return self._up(first)

    def passed_on(self, shown: TimeStep) -> TimeStep:
        return self._up({key: x for key, x in shown.items() if key in self.spare})

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        self.inner.seed_episodes(seed, streams.view(*self._inner, 1))

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        self.inner.set_options(self._down(values), rows.view(*self._inner, 1))

    def next_options(self) -> dict[str, Tensor]:
        return self._up(self.inner.next_options())

    def _up(self, values: dict[Any, Tensor]) -> dict[Any, Tensor]:
        if (rank := len(self._inner)) == 1:
            return dict(values)
        flat = {key: x.reshape((*self._outer, *x.shape[rank:])) for key, x in values.items()}
        # The caller may get these very tensors, and autograd refuses some writes to a view.
        return flat | {key: flat[key].detach() for key in flat if key in self.spare}

    def _down(self, values: dict[Any, Tensor]) -> dict[Any, Tensor]:
        if len(self._inner) == 1:
            return dict(values)
        return {key: x.reshape((*self._inner, *x.shape[1:])) for key, x in values.items()}
