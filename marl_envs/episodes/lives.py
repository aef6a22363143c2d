"""`split_lives`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from marl_envs.core import keys, rules
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.internals import leaves
from marl_envs.core.keys import MASK, NEXT, ROOT, Key, as_key, as_keys, is_under, nested_key, show
from marl_envs.core.non_tensors import Numbering, is_leaf
from marl_envs.episodes.padding import finish_padding, steps_mask
from marl_envs.episodes.shapes import require_time_last
from marl_envs.views.single_agents import name_beside


def split_lives(
    data: TensorDictBase,
    group: Any = None,
    *,
    rewards_after_death: bool = True,
    reward_keys: Any = None,
) -> TensorDictBase:
    """One group's lives in a rollout or a collected batch, as a padded `[life, time]` TensorDict.

    It has the group's keys at its root, with the root's other entries, such as "state", and:

    - "mask": false in the padding.
    - "row", "agent": the flat index of the life's row, and its place in the group.
    - "ended": false for a life that goes on after `data`, or that a worker's fault has cut short.
      Its last step is marked as truncated.
    - ("next", "team_reward"): the root's reward, if the env has one beside the group's.

    What is paid after an agent's death, until its next life or the episode's end, is added to the
    rewards of the life's last step.

    Where agents take turns, a step is one of the agent's own moves. Its reward is all that the
    agent earned until its next turn or its end, and "next" is what it saw then. A move whose
    outcome lies beyond `data` is left out.

    Args:
        data: transitions, with time as the last batch dimension.
        group: the group's name, if there are several.
        rewards_after_death: False drops what is paid after a death.
        reward_keys: the env's, if it has rewards by other names than "reward".
    """
    if not isinstance(data, TensorDictBase) or NEXT not in data.keys() or not data.ndim:  # noqa: SIM118
        raise InputError(
            "split_lives takes transitions over time, as a rollout or a collector gives."
        )
    require_time_last(data.names, "data")
    if data.names[-1] != "time" and data.get(("collector", "traj_ids"), None) is None:
        raise InputError(
            "The data's last dimension is not named 'time', so it may run across rows. If it is "
            "time, pass data.refine_names(..., 'time')."
        )
    declared = [] if reward_keys is None else as_keys(reward_keys)
    paid = _paid_groups(data, declared)
    path = _group_among(list(paid), group)
    done = (*path, keys.DONE)
    if data.get(done, None) is not None and data.get((NEXT, *done), None) is None:
        warnings.warn(
            f"The data has no {show((NEXT, *done))}, so it doesn't show where lives end within an "
            "episode. Pass it as it was collected, and leave compact_obs off the collector.",
            stacklevel=2,
        )
    device = data[NEXT, *paid[path]].device
    if (ids := data.get(("collector", "traj_ids"), None)) is not None and ids.device != device:
        data = data.to(device)  # TorchRL's loop keeps them on the CPU.
    if ids is not None and data.names[-1] != "time" and _runs_across_rows(ids):
        warnings.warn(
            "Each trajectory lies across the data's last dimension, which is taken for time. Move "
            "time there with data.permute.",
            stacklevel=2,
        )
    numberings: dict[Key, Numbering] = {}
    steps = _by_agent(data, path, numberings)
    counted, life = _lives(steps)
    rewards = _rewards(steps, data, path, declared)
    dead = _after_deaths(steps, counted) if rewards_after_death else None
    if reward_keys is None:
        _warn_of_other_rewards(steps, rewards, dead)
    if dead is not None:
        _credit_the_dead(steps, rewards, *dead)
    index = counted.flatten().nonzero().squeeze(-1)
    steps, life = steps.reshape(-1)[index], life.flatten()[index]
    if keys.ACTING in steps.keys():  # noqa: SIM118
        steps, life = _moves(steps, life, rewards)
    lengths = torch.unique_consecutive(life, return_counts=True)[1]
    last = lengths.cumsum(0) - 1
    ended = steps[NEXT, keys.DONE][last, 0]
    for name in keys.DONE, keys.TRUNCATED:
        steps[NEXT, name][last] |= ~ended[:, None]
    steps["ended"] = ended.repeat_interleave(lengths)
    steps = steps.exclude("_begins", "_stepped")
    mask = steps_mask(lengths)
    padded = steps.new_zeros(mask.shape)
    padded[mask] = steps
    padded = finish_padding(padded, lengths)
    for key, numbering in numberings.items():
        padded.set(key, numbering.objects(padded.get(key)))
    return padded


def _paid_groups(data: TensorDictBase, declared: list[Key]) -> dict[Key, Key]:
    """One reward of each group."""
    nodes = [as_key(key) for key in data[NEXT].keys(include_nested=True)]
    for key in (x for x in declared if x not in nodes):
        raise InputError(f"reward_keys has {show(key)}, and the data's 'next' doesn't.")
    named = {key[:-1]: key for key in nodes if key[-1] == keys.REWARD}
    found = {x: key for x, key in named.items() if keys.INFO not in x or (*x, keys.DONE) in nodes}
    for key in declared:
        above = (key[:end] for end in range(len(key) - 1, 0, -1))
        found.setdefault(
            next((x for x in above if x in found or (*x, keys.DONE) in nodes), ROOT), key
        )
    return {path: key for path, key in found.items() if path}


def _group_among(groups: list[Key], group: Any) -> Key:
    names = [str(nested_key(path)) for path in groups]
    if not groups:
        raise InputError(
            "The data has no group with a 'reward'. If it has another name, pass "
            "reward_keys=env.reward_keys."
        )
    if group is None and len(groups) != 1:
        raise InputError(f"Say which group to split. {suggest('', names)}")
    if group is not None and as_key(group) not in groups:
        raise InputError(f"The data has no group {group!r} with a reward. {suggest(group, names)}")
    return groups[0] if group is None else as_key(group)


def _by_agent(data: TensorDictBase, path: Key, numberings: dict[Key, Numbering]) -> TensorDictBase:
    """The group's transitions as `[row, agent, time]`. Text is numbered, in `numberings`."""
    time, rows = data.shape[-1], data.shape[:-1].numel()

    def own_and_root(moment: TensorDictBase, place: Key) -> TensorDictBase:
        def as_tensor(key: Key, value: Any) -> Tensor:
            if isinstance(value, Tensor):
                return value
            return numberings.setdefault((*place, *key), Numbering()).numbers(value)

        agents = moment.get(path)
        if isinstance(agents, LazyStackedTensorDict):
            try:
                agents = torch.stack(
                    [x.contiguous() for x in agents.unbind(agents.stack_dim)], agents.stack_dim
                )
            except (RuntimeError, KeyError):
                raise InputError(
                    f"The agents of {show(path)} differ in shape. Collect from PaddedAgents(env)."
                ) from None
        agents = agents.copy().rename(*[None] * agents.ndim)
        for key, value in list(leaves(agents)):
            if not isinstance(value, Tensor):
                agents.del_(key).set(key, as_tensor(key, value))
        agents = agents.reshape(rows, time, -1).transpose(1, 2)
        own = [as_key(key) for key in agents.keys(True, True)]
        for key, value in _root_entries(moment, path):
            if (name := name_beside(key, own)) is not None:
                value = as_tensor(name, value).reshape(rows, 1, time, *value.shape[data.ndim :])
                agents.set(name, value.expand(*agents.shape, *value.shape[3:]))
        return agents

    steps = own_and_root(data.exclude(NEXT, MASK, keys.STEP), ROOT)
    steps[NEXT] = after = own_and_root(data[NEXT], (NEXT,))
    device = after[keys.DONE].device

    def per_row(key: Any) -> Tensor | None:
        value = data.get(key, None)
        return None if value is None else value.reshape(rows, 1, time).expand(steps.shape)

    stepped = torch.ones(steps.shape, dtype=torch.bool, device=device)
    for mask in map(per_row, (MASK, ("collector", MASK), keys.STEP)):
        stepped = stepped if mask is None else stepped & mask
    if (faulted := per_row((NEXT, keys.FAULTED))) is not None:
        ended_here, stepped = stepped | faulted, rules.takes_step(stepped, faulted)
    else:
        ended_here = stepped
    # A reset by hand leaves no done flag behind, but shows in these.
    begins = steps.get("is_init", torch.zeros_like(stepped)).reshape(steps.shape) & stepped
    begins[..., 0] = True
    if (ids := per_row(("collector", "traj_ids"))) is not None:
        renumbered, by_agents = ids.diff() != 0, _agent_done_with_no_reset(data)
        # In a plain TorchRL env, a collector gives a new id whenever any agent is done.
        if not rules.and_not(by_agents & stepped[..., 1:], renumbered).any():
            renumbered = rules.and_not(renumbered, by_agents)
        begins[..., 1:] |= renumbered
    if (ids := steps.get("life_id", None)) is not None:
        begins[..., 1:] |= ids.reshape(steps.shape).diff() != 0
    if (root_done := per_row((NEXT, keys.DONE))) is not None:
        begins[..., 1:] |= (root_done & ended_here)[..., :-1]
    after.setdefault(keys.TRUNCATED, torch.zeros_like(after[keys.DONE]))
    place = torch.arange(rows * steps.shape[1], device=device).view(rows, -1, 1).expand(steps.shape)
    extra = {"row": place // steps.shape[1], "agent": place % steps.shape[1]}
    return steps.update({**extra, "_begins": begins, "_stepped": stepped})


def _agent_done_with_no_reset(data: TensorDictBase) -> Tensor:
    """`[row, 1, time - 1]`: the steps after which some agent is done, and its row goes on."""
    shape, after = (data.shape[:-1].numel(), data.shape[-1], -1), data[NEXT]
    found = torch.zeros_like(data["collector", "traj_ids"], dtype=torch.bool).reshape(shape)[:, 1:]
    for key in map(as_key, after.keys(True, True)):
        if key[1:] and key[-1] == keys.DONE and key in data.keys(True):
            done = after[key].reshape(shape)[:, :-1]
            if keys.DONE in after.keys():  # noqa: SIM118
                # Only the root's flag resets the row, and that would have cleared the agent's.
                done = done & data[key].reshape(shape)[:, 1:]
            found = found | done.bool().any(-1, keepdim=True)
    return found.transpose(1, 2)


def _root_entries(moment: TensorDictBase, group: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in moment.items():
        if is_leaf(value):
            yield (name,), value
        elif name in (keys.STATE, keys.INFO) and name != group[0]:
            yield from (((name, *key), x) for key, x in leaves(value))


def _runs_across_rows(ids: Tensor) -> bool:
    if ids.ndim < 2 or ids.shape[-1] < 2:
        return False
    return bool(ids.diff(dim=-1).all() and not ids.diff(dim=0).all())


def _after_deaths(steps: TensorDictBase, counted: Tensor) -> tuple[Tensor, Tensor]:
    """The steps that a place spends dead, and for each step the last that counted."""
    time = torch.arange(counted.shape[-1], device=counted.device)
    last, begun = (torch.where(x, time, -1).cummax(-1).values for x in (counted, steps["_begins"]))
    return steps["_stepped"] & ~counted & (last >= begun), last


def _credit_the_dead(steps: TensorDictBase, rewards: list[Key], dead: Tensor, last: Tensor) -> None:
    """Add the rewards of each `dead` step to the `last` of its life."""
    row, agent, when = dead.nonzero(as_tuple=True)
    for key in rewards:
        reward = steps[key].clone(memory_format=torch.contiguous_format)
        places = row, agent, last[row, agent, when]
        steps[key] = reward.index_put_(places, reward[dead], accumulate=True)


def _rewards(
    steps: TensorDictBase, data: TensorDictBase, group: Key, declared: list[Key]
) -> list[Key]:
    """Their keys in `steps`."""
    own = [key[len(group) :] for key in declared if is_under(key, group)]
    taken = [key for key, _ in leaves(data[NEXT, *group])] if declared else []
    shown = (key for key, _ in _root_entries(data[NEXT], group) if key in declared)
    root = filter(None, (name_beside(key, taken) for key in shown))
    names = dict.fromkeys([(keys.REWARD,), (keys.TEAM_REWARD,), *own, *root])
    return [(NEXT, *name) for name in names if name in steps[NEXT].keys(True, True)]


def _warn_of_other_rewards(
    steps: TensorDictBase, rewards: list[Key], dead: tuple[Tensor, Tensor] | None
) -> None:
    """Data has no specs, but rewards are all that an env writes under "next" alone."""
    left_out = torch.zeros_like(steps["_stepped"]) if dead is None else dead[0]
    if keys.ACTING in steps.keys():  # noqa: SIM118
        left_out = left_out | steps["_stepped"]
    for key, value in leaves(steps[NEXT]):
        is_new = (NEXT, *key) not in rewards and steps.get(key, None) is None
        if is_new and value.is_floating_point() and value[left_out].any():
            warnings.warn(
                f"If {show(key)} is a reward, it loses what is paid out of turn or after a death. "
                "Pass reward_keys=env.reward_keys, which says what to add up.",
                stacklevel=3,
            )


def _lives(steps: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Which steps count, and a number for the life of each."""
    alive = steps.get(keys.ALIVE, None)
    alive = ~steps[keys.DONE] if alive is None else alive
    counted = rules.earns(alive.reshape(steps.shape), steps["_stepped"])
    begins = steps["_begins"].clone()
    begins[..., 1:] |= (steps[NEXT, keys.DONE].reshape(steps.shape) & counted)[..., :-1]
    return counted, begins.flatten().cumsum(0).view(steps.shape)


def _moves(
    steps: TensorDictBase, life: Tensor, rewards: list[Key]
) -> tuple[TensorDictBase, Tensor]:
    """Fold the steps on which an agent waited into its move before them."""
    acting = steps[keys.ACTING].flatten()
    opens = acting.clone()
    opens[1:] |= life[1:] != life[:-1]
    opens[:1] = True
    run = opens.cumsum(0) - 1
    first = opens.nonzero().squeeze(-1)
    last = torch.cat([first[1:], first.new_tensor([len(acting)])])[: len(first)] - 1
    moves, after = steps[first], steps[NEXT][last]
    moves[NEXT] = after
    for key in rewards:
        moves[key] = torch.zeros_like(moves[key]).index_add_(0, run, steps[key])
    settled = acting[first] & (after[keys.DONE] | after[keys.ACTING]).flatten()
    return moves[settled], life[first][settled]
