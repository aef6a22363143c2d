"""The layout that a run of TorchRL's transforms gives, if they can be a layer of ours."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

from torchrl.data import Composite
from torchrl.envs import MultiAction, Transform

from marl_envs.core.keys import DONE, ROOT, Key, nested_key, show
from marl_envs.core.layout import Layout
from marl_envs.env import internals, specs
from marl_envs.transforms.spawns import Memories

_WAY_OUT = "Put it in a torchrl.envs.TransformedEnv around this env."


def transformed_layout(
    inner: Layout, transforms: Sequence[Transform], memories: Memories | None = None
) -> Layout:
    """Raises `UnfitError` for transforms that only TorchRL's own step can run."""
    inputs, outputs, device = specs.input_spec(inner), specs.output_spec(inner), inner.device
    for transform in transforms:
        name = type(transform).__name__
        if transform.transform_env_batch_size(inner.batch_size) != inner.batch_size:
            raise specs.UnfitError(f"{name} changes the batch size", _WAY_OUT)
        if isinstance(transform, MultiAction):  # It ends rows between its steps, out of our sight.
            raise specs.UnfitError(f"{name} takes several steps for one", _WAY_OUT)
        if internals.edits_transitions(transform):
            raise specs.UnfitError(f"{name} edits the transition after the step", _WAY_OUT)
        if internals.takes_undeclared_actions(transform):
            raise specs.UnfitError(f"{name} takes actions that its spec doesn't hold", _WAY_OUT)
        if ROOT in inner.tree.levels:
            internals.settle_reset_key(transform)
        try:
            outputs = transform.transform_output_spec(outputs)
            inputs = transform.transform_input_spec(inputs)
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            # Our specs have all flags and a device, which those of the env may lack.
            raise specs.UnfitError(f"{name} fails on our specs: {error!r}", _WAY_OUT) from error
        device = transform.transform_env_device(device)
        if memories is not None:
            memories.note(transform, outputs["full_observation_spec"])
    outputs, regained = _with_causes_kept(inner, outputs)
    layout = specs.read_layout(inputs, outputs, inner.batch_size, device)

    ends = specs.SpecReader(inner.batch_size).read(outputs["full_done_spec"])
    lost = [top.done for top in inner.tree.tops if top.done not in ends]
    lives = [k for x in inner.tree.below if x.spawns for k in (*x.flags, x.alive, x.spawning)]
    for key in lost + [key for key in lives if key not in layout.observed]:
        raise specs.UnfitError(f"A transform removes {show(key)}, which resets go by", _WAY_OUT)
    _warn_of_loose_flags(inner, layout)

    added = layout.tree.levels.keys() - inner.tree.levels.keys()
    renamed = added if inner.rewards_after_death - layout.tree.levels.keys() else set()
    groups = {nested_key(path) for path in layout.nodes if path}
    keeps_groups = inner.group_map.keys() <= groups
    return replace(
        layout.with_meanings_of(inner),
        group_map=inner.group_map if keeps_groups else specs.default_group_map(layout),
        lost=frozenset(
            {*inner.lost, *inner.outputs, *inner.actions} - {*layout.outputs, *layout.actions}
        ),
        regained=inner.regained.union(regained),
        options=inner.options,
        whole_rows_only=inner.whole_rows_only | added,
        spawning=inner.spawning,
        rewards_after_death=inner.rewards_after_death | renamed,
        # Checked here too where the action passes unchanged, so that no worker has to refuse.
        bounded=frozenset(k for k in inner.bounded if layout.actions.get(k) == inner.actions[k]),
        births_in_step=inner.births_in_step,
        can_freeze=inner.can_freeze,
        can_wait=inner.can_wait,
        rows_interact=inner.rows_interact,
    )


def _with_causes_kept(inner: Layout, outputs: Composite) -> tuple[Composite, list[Key]]:
    """A group that spawns keeps "terminated" and "truncated", as the root does."""
    shown = specs.SpecReader(inner.batch_size).read(outputs["full_observation_spec"])
    levels = (x for x in inner.tree.below if x.spawns and x.done in shown)
    dropped = [key for level in levels for key in level.causes if key not in shown]
    for key in dropped:
        outputs = outputs.clone()
        outputs["full_observation_spec"][key] = shown[*key[:-1], DONE].clone()
    return outputs, dropped


def _warn_of_loose_flags(inner: Layout, layout: Layout) -> None:
    """Without all three, a group's flags are observations like any other."""
    for level in inner.tree.below:
        kept = [key for key in level.flags if key in layout.observations]
        for key in [key for key in level.flags if key not in kept][:1] if kept else ():
            warnings.warn(
                f"A transform renames or drops {show(key)}. So {show(kept[0])} misses any ending "
                "that a transform sets, and a shifted reward pays the dead. Keep all three flags, "
                "or put the transform in a collector's postproc.",
                stacklevel=1,
            )
