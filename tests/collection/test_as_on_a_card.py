"""What differs on a card. The "meta" device, or masks that are never read, stand in for one."""

from unittest import mock

import pytest
import torch
import torchrl.envs
from support import Walk, run, same
from support.host_graph import host_graphs

from marl_envs import TransformedEnv
from marl_envs.collection.audit import Audit
from marl_envs.testing import CountingEnv

META, NUMBER = torch.device("meta"), torch.tensor(0.5)


@pytest.mark.parametrize(
    ("operation", "obstacle"),
    [
        (lambda x, index, mask: x + NUMBER, None),
        (lambda x, index, mask: x.index_put_((mask,), NUMBER), None),
        (lambda x, index, mask: x.index_put_((index,), x[0].clone()), None),
        (lambda x, index, mask: x.index_put_((index,), NUMBER), "host's data"),
        (lambda x, index, mask: x.copy_(NUMBER), "host's data"),
        (lambda x, index, mask: NUMBER.to(META), "host's data"),
        (lambda x, index, mask: x.index_put_((mask,), x[0].clone()), "waits for values"),
    ],
)
def test_a_number_may_come_from_the_host_only_as_an_argument(operation, obstacle):
    x, audit = torch.ones(3, device=META), Audit(META)
    index, mask = x[:1].long(), x.bool()
    with audit.watcher:
        operation(x, index, mask)
    assert obstacle in audit.obstacle if obstacle else audit.obstacle is None


def test_weights_that_are_passed_as_a_storage_go_by_their_address():
    def trace(weights):
        audit = Audit(weights.device)
        with audit.watcher:
            torch.empty(0).set_(weights.untyped_storage())
        return audit.trace

    weights = torch.ones(100)
    assert trace(weights) == trace(weights.add_(1)) != trace(weights.clone())


@pytest.mark.filterwarnings("ignore:VecNormV2 has state")  # No step mask is known to be full.
def test_torchrls_transforms_see_no_reset_where_masks_are_empty():
    def played():
        torch.manual_seed(0)
        normaliser = torchrl.envs.VecNormV2([("walkers", "observation")])
        return run(TransformedEnv(Walk(3, seed=1, max_steps=4), normaliser), 9)[-1][1]

    expected = played()
    with host_graphs():
        assert same(played(), expected)


def test_a_frame_skip_takes_no_step_once_every_row_has_stopped():
    env = CountingEnv([5, 6])
    with host_graphs(), mock.patch.object(env, "on_step", wraps=env.on_step) as on_step:
        run(TransformedEnv(env, torchrl.envs.FrameSkipTransform(4)), 2)
    assert on_step.call_count == 6
