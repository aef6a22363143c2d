"""`repr(env)`."""

from support import Walk

from marl_envs import FlatBatch, SerialEnv, TransformedEnv, make, transforms
from marl_envs.testing import CountingEnv


def test_it_names_the_layers_the_groups_and_one_agents_shapes():
    env = FlatBatch(SerialEnv(2, lambda: Walk(5)))
    assert repr(TransformedEnv(env, transforms.StepCounter())).splitlines() == [
        "TransformedEnv(FlatBatch(SerialEnv(2)), [StepCounter])",
        "  batch_size (10,) on cpu",
        "  walkers (3): observation (2,), action of 3 choices",
        "  root: state (3,), step_count (1,) int64",
    ]


def test_unlike_agents_spawning_and_a_closed_env():
    with make(
        "vmas/simple_speaker_listener", group_map={"all": ["speaker_0", "listener_0"]}
    ) as env:
        pass
    assert "all (2): observation (3,) or (11,), action (5,) or (2,)" in repr(env)
    assert "agents (2, spawning)" in repr(CountingEnv(3, 2, respawn=True))
