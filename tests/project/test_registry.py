"""`make`, `register` and `list_envs`."""

import pytest
from support import TwoAgentEnv, Walk, flat, go_right, same

from marl_envs import InputError, list_envs, make, register

register("test/walk", Walk)
register("test/plain", TwoAgentEnv)


def test_the_total_is_shared_by_the_workers_and_the_rows_are_the_same(closing):
    alone, shared = (closing(make("test/walk", 6, n, seed=3, max_steps=2)) for n in (0, 2))
    assert (alone.batch_size, shared.batch_size) == ((6,), (2, 3))
    data = [
        env.rollout(7, go_right, break_when_any_done=False).reshape(6, 7) for env in (alone, shared)
    ]
    assert same(*data) and data[0]["next", "done"].sum(1).min() >= 3


@pytest.mark.parametrize("workers", [0, 2])
def test_a_single_env_is_batched_and_given_a_time_limit(workers, closing):
    env = closing(make("test/plain", 4, workers, max_steps=2, length=9))
    data = env.rollout(6, break_when_any_done=False).reshape(4, 6)
    assert flat(data[3], "next", "truncated") == [False, True] * 3
    assert not any("step_count" in str(key) for key in data.keys(True, True))
    assert "test/plain" in list_envs()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make("vmas/navigaton"), "Did you mean 'vmas/navigation'"),
        (lambda: make("navigation"), "Did you mean 'vmas/navigation'"),
        (lambda: make("test/plain", lenght=3), "Did you mean 'length'"),
        (lambda: make("test/walk", 5, 2), "can't be shared equally by 2 workers"),
        (lambda: make("test/walk", 0), "num_envs must be"),
        (lambda: make("test/walk", 2, -1), "num_workers must be"),
        (lambda: make("test/walk", batch_size=3), "as num_envs"),
        (lambda: make("test/walk", backend="thread"), "Unknown backend"),
        (lambda: register("walk", Walk), "family/name"),
        (lambda: register("test/walk", Walk), "is taken"),
        (lambda: register("test/instance", Walk()), "must be a function or a class"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("id", ["lbf/8x8-2p-2f-coop", "rware/tiny-4ag", "smax/3m"])
def test_a_references_name_for_the_time_limit_leads_to_ours(id):
    with pytest.raises(InputError, match="time limit is max_steps"):
        make(id, max_episode_steps=9)
    assert make(id, max_steps=2).rollout(9).shape[-1] == 2
