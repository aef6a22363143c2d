"""What the engines over single Gymnasium envs share."""

from __future__ import annotations

from typing import Any

from marl_envs.adapters.arrays import ArrayEngine
from marl_envs.adapters.base import arguments_by_row
from marl_envs.adapters.gymnasium.single import single_env_reseeds
from marl_envs.adapters.render import own_frame
from marl_envs.env.render import Image


class SingleEnvs(ArrayEngine):
    takes_options = True

    def hold(self, envs: list[Any], size: tuple[int, ...], owner: Any) -> None:
        """`owner` is the vector env that `envs` stand for, if any."""
        self._envs, self._owner = envs, owner
        self.simulator = owner if owner is not None else envs if size else envs[0]

    def settings(self) -> dict[str, Any]:
        return arguments_by_row(self._envs)

    def kind_of_env(self, row: int) -> Any:
        return type(getattr(self._envs[row], "unwrapped", None))

    def reseeds_itself(self, row: int) -> bool:
        return single_env_reseeds(self._envs[row], self.options_for(row))

    def render(self, row: int) -> Image:
        return own_frame(self._envs[row])

    def close(self) -> None:
        if self._owner is not None:
            self._owner.close()
        if self._envs is not getattr(self._owner, "envs", None):
            for env in self._envs:
                env.close()
