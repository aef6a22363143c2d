"""A subclass that overrides a method which our step passes by is told so."""

import warnings

import pytest

from marl_envs import SerialEnv, TransformedEnv
from marl_envs import transforms as t
from marl_envs.testing import CountingEnv


@pytest.mark.parametrize("name", ["step", "reset"])
def test_an_override_on_an_env_warns_unless_the_joint_call_has_one_too(name):
    def method(self, *args):
        raise AssertionError

    with pytest.warns(UserWarning, match=f"Own overrides {name}, which"):
        type("Own", (CountingEnv,), {name: method})([3])
    with warnings.catch_warnings(action="error"):
        type("Own", (CountingEnv,), {name: method, "step_and_maybe_reset": method})([3])


@pytest.mark.parametrize("hook", ["_step", "_reset", "_call", "_inv_call", "_apply_transform"])
def test_a_hook_of_torchrls_on_our_transform_warns(hook):
    own = type("Own", (t.RewardSum,), {hook: lambda self, *args: args[-1]})
    with pytest.warns(UserWarning, match=f"Own overrides {hook}, which"):
        TransformedEnv(CountingEnv([3]), own()).reset()


@pytest.mark.parametrize("hook", ["_step", "_reset", "step", "reset"])
@pytest.mark.parametrize(
    ("base", "arguments"),
    [(TransformedEnv, lambda: [CountingEnv([3])]), (SerialEnv, lambda: [2, CountingEnv])],
)
def test_an_override_on_our_wrapper_warns(base, arguments, hook):
    with warnings.catch_warnings(action="error"):
        type("Own", (base,), {})(*arguments()).reset()
    with pytest.warns(UserWarning, match=f"Own overrides {hook}, which"):
        type("Own", (base,), {hook: lambda self, data: data})(*arguments())
