"""`Seats`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from marl_envs.core import rules
from marl_envs.core.alignment import align
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import (
    ACTING,
    ALIVE,
    DONE,
    FAULTED,
    IS_INIT,
    MASK,
    NEXT,
    STEP,
    nested_key,
    whole_number,
)
from marl_envs.core.seeding import digest
from marl_envs.env import internals
from marl_envs.env.base import Env
from marl_envs.env.row_notes import FollowsRows, NotesLink
from marl_envs.episodes.dispatch import Dispatcher
from marl_envs.episodes.lineups import Lineups
from marl_envs.episodes.play import IDLE, ByEpisode, Numbers, Policy, as_ours
from marl_envs.episodes.player import Player
from marl_envs.episodes.roster import POLICY, Roster
from marl_envs.episodes.seating import NOBODY, Seating, with_copies


class Seats(internals.OwnsRecurrentState, nn.Module, ByEpisode, FollowsRows):
    """A policy that gives each agent or group one of several policies, anew in each episode.

    Each policy runs on the rows in which it has a seat, as one flat batch, and has a recurrent
    state of its own. `(group, "policy")`, `(*B, n, 1)`, has each agent's index in `names`.

        seats = Seats(env, {"new": actor, "old": past, "random": None},
                      {"red": "new", "blue": {"old": 0.8, "random": 0.2}})

    Args:
        env: in a collector or a rollout it needs `InitTracker()`, which shows the episodes' starts.
        policies: by name. Each is a policy, a dict of those by group, or None to act at random.
        lineups: a dict that gives each group or agent a name, a list of names to draw from, or a
            dict of names and weights; or a list of such dicts, of which each episode draws one.
            By default each group draws from all policies; with a single group, each agent does.
        seed: for the draws.
        record: the policies whose other outputs, such as log-probabilities, go into the data. By
            default all.
        agents_apart: says that the policies decide for each agent by itself, from its own entries
            and the root's. Each then runs on its own agents alone, as rows with one agent.
    """

    def __init__(
        self,
        env: EnvBase,
        policies: Mapping[str, Any],
        lineups: Any = None,
        seed: int = 0,
        *,
        record: Iterable[str] | None = None,
        agents_apart: bool = False,
    ) -> None:
        super().__init__()
        ours = as_ours(env)
        if not isinstance(policies, Mapping) or not policies:
            raise InputError("policies must be a dict of at least one name and its policy.")
        self._seed = whole_number("seed", seed, 0)
        self._record = (
            None if record is None else [record] if isinstance(record, str) else [*record]
        )
        self._roster = Roster(ours._boundary.layout)
        self._players: list[Player] = []
        self.policies = nn.ModuleList()
        for name, policy in policies.items():
            self._add(name, None if policy == env.rand_action else policy)
        for name in self._record or ():
            self._index(name)
        self.set_lineups(lineups)
        # The env is kept only if it is needed, since a collector may copy its policy.
        at_random = ours.rand_action if any(x.is_random for x in self._players) else None
        self._agents_apart = agents_apart
        self._dispatcher = Dispatcher(ours._boundary.layout, self._players, at_random, agents_apart)
        self._rows, self._env_device = ours.batch_size.numel(), ours.device
        self._upcoming = np.arange(self._rows)  # each row's next episode
        self._plays = self._loads = 0
        self._link = NotesLink(ours._boundary.notes)

    @property
    def names(self) -> list[str]:
        """The policies' names, in the order in which "policy" counts them."""
        return [player.name for player in self._players]

    def add(self, name: str, policy: Any) -> None:
        """One more policy, such as a copy of the learner. It plays once a lineup names it."""
        if policy is None:
            raise InputError("Give the policy that acts at random when you make the Seats.")
        self._add(name, policy)
        self.set_lineups(self._given)

    def set_lineups(self, lineups: Any) -> None:
        """Other lineups, from each row's next episode on."""
        self._lineups = Lineups(self._roster, self.names, lineups)
        self._given = deepcopy(lineups)

    def steps_of(self, name: str, data: TensorDictBase, group: Any = None) -> Tensor:
        """Where in `data` that policy's action had an effect: a mask shaped as `(group, "policy")`.

        It is false for the dead, out of turn, in padding, and in frozen or faulted steps. `group`
        may be left out if there is only one.
        """
        groups = self._roster.groups
        text = "/".join(group) if isinstance(group, tuple) else group
        if text not in groups and (group is not None or len(groups) > 1):
            raise InputError(f"steps_of needs a group's name. {suggest(text, groups)}")
        path = groups.get(text, next(iter(groups.values())))
        mask: Tensor = data[nested_key((*path, POLICY))] == self._index(name)
        for key in (*path, ALIVE), (*path, ACTING), (STEP,), (MASK,), ("collector", MASK):
            if (flag := data.get(nested_key(key), None)) is not None:
                mask = mask & align(flag, mask.shape)
        for key in (*path, DONE), (NEXT, FAULTED):
            if (flag := data.get(nested_key(key), None)) is not None:
                mask = rules.and_not(mask, align(flag, mask.shape))
        return mask

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        size = self._dispatcher.layout.batch_size
        if tensordict.batch_size != size:
            raise InputError(
                f"Seats follows the rows of an env of batch size {tuple(size)}; got "
                f"{tuple(tensordict.batch_size)}. To train or to test a policy, call it directly."
            )
        first = tensordict.get(IS_INIT, None)
        if first is None:
            raise InputError(
                'Seats needs "is_init" to see where episodes start. Use '
                "TransformedEnv(env, transforms.InitTracker())."
            )
        self._require_own_modules()
        dispatcher, notes = self._dispatcher, self._link.notes
        starting = first.numpy(force=True).reshape(-1)
        if notes.copies:
            copies = {row: x for row, x in notes.copies.items() if not starting[row]}
            seating = self._with_copies(copies)
            dispatcher.load(seating.policies, seating.memories)
            notes.settle(seating)
        if len(rows := (starting | ~dispatcher.seated).nonzero()[0]):
            dispatcher.seat(rows, self._lineups.draw(self._seed, self._upcoming[rows]))
            self._upcoming[rows] += self._rows
        result = dispatcher(tensordict)
        notes.kept = dispatcher.seating
        return result

    def get_extra_state(self) -> dict[str, Any]:
        """The episodes under way, for `state_dict`, so that a collector can resume them."""
        seating = self._dispatcher.seating
        if self._link.notes.copies and self._dispatcher.seated.any():
            seating = self._with_copies(self._link.notes.copies)
        return {
            "names": self.names,
            "modules": self._owners_of_modules(),
            "seed": self._seed,
            "upcoming": torch.tensor(self._upcoming),
            "plays": self._plays,
            "policies": torch.tensor(seating.policies),
            "memories": seating.memories,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        _require_order(state.get("modules", []), self._owners_of_modules())
        # From Seats that has never played, or has on another env, only the weights are of use.
        if len(state["upcoming"]) == self._rows and state["upcoming"].max() >= self._rows:
            if len(state["memories"]) > len(self._players):
                raise InputError(
                    f"The saved Seats had {len(state['memories'])} policies, and this one has "
                    f"{len(self._players)}. Add the others first, in the same order."
                )
            _require_order(state.get("names", []), self.names)
            self._seed, self._loads = state.get("seed", self._seed), self._loads + 1
            self._upcoming = state["upcoming"].numpy(force=True).copy()
            self._dispatcher.load(state["policies"].numpy(force=True).copy(), state["memories"])
            self._link.notes.settle(self._dispatcher.seating)
        self._plays = state["plays"]

    def _place(self) -> tuple[int, Numbers, Seating]:
        return self._loads, self._upcoming.copy(), self._dispatcher.seating

    def _return_to(self, place: tuple[int, Numbers, Seating], moved: NDArray[np.bool_]) -> None:
        loads, upcoming, seating = place
        if loads == self._loads:  # Episodes that were loaded since then take their place.
            self._upcoming = upcoming.copy()
            policies = np.where(moved[:, None], NOBODY, seating.policies)
            self._dispatcher.load(policies, seating.memories)
            self._link.notes.kept = self._dispatcher.seating

    def _mark_absent(self, step: TensorDictBase) -> None:
        self._link.notes.settle(self._dispatcher.seating)  # Copies' memories would have a gap too.
        device = step.device or self._env_device
        for path in self._roster.columns:
            group = step.get(nested_key(path)) if path else step
            group.set(POLICY, torch.full((*group.shape, 1), NOBODY, device=device))

    def _require_own_modules(self) -> None:
        """One that was put into `policies` would be saved and trained, and never play."""
        if [module for player in self._players for module in player.modules] != [*self.policies]:
            raise InputError(
                "seats.policies has been changed, and only lists the policies. Put it back, and "
                "load new weights into a policy with load_state_dict, or use seats.add."
            )

    def _owners_of_modules(self) -> list[str]:
        """Weights are stored by their place in `policies`."""
        return [player.name for player in self._players for _ in player.modules]

    def _for_episodes(self, env: Env, seed: int | None) -> tuple[Policy, Callable[[Numbers], None]]:
        """With seats and memories of its own, so that a collector's episodes go on undisturbed."""
        self._require_own_modules()
        dispatcher = Dispatcher(
            env._boundary.layout, self._players, env.rand_action, self._agents_apart
        )
        if dispatcher.roster.agents != self._roster.agents:
            raise InputError(
                f"These Seats are for the agents {self._roster.agents}, and the env has "
                f"{dispatcher.roster.agents}."
            )
        self._plays += seed is None
        own_seed = digest(self._seed, ("play", self._plays) if seed is None else seed)

        def seat(episodes: Numbers) -> None:
            # Rows with nothing to play still need actions, where they can't be frozen.
            rows = np.flatnonzero((episodes != IDLE) | ~dispatcher.seated)
            dispatcher.seat(rows, self._draw(own_seed, episodes[rows].clip(0)))

        return dispatcher, seat

    def _with_copies(self, copies: dict[int, Any]) -> Seating:
        self._dispatcher.meet_newcomers()
        return with_copies(self._dispatcher.seating, copies, self._players)

    def _draw(self, seed: int, episodes: Numbers) -> Numbers:
        return self._lineups.draw(seed, episodes)

    def _add(self, name: str, policy: Any) -> None:
        if not isinstance(name, str) or name in self.names:
            raise InputError(f"Each policy needs a name of its own, as a string; got {name!r}.")
        player = Player(name, policy, self._record is None or name in self._record, self._roster)
        self._players.append(player)
        self.policies.extend(player.modules)

    def _index(self, name: str) -> int:
        if name not in self.names:
            raise InputError(f"There is no policy named {name!r}. {suggest(name, self.names)}")
        return self.names.index(name)


def _require_order(saved: list[str], own: list[str]) -> None:
    """A policy may have been renamed, but one that has moved would get another's state."""
    if any(name in own and own.index(name) != saved.index(name) for name in saved):
        raise InputError(
            f"The saved Seats had its policies in the order {saved}, and this one has {own}. "
            "Give them in the same order."
        )
