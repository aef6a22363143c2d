"""A transform for the tests of endings."""

from marl_envs import SerialEnv


class Trips(SerialEnv):
    """Counts what reaches it."""

    def __init__(self, *args):
        super().__init__(*args)
        self.trips = []

    def step(self, tensordict):
        self.trips.append("step")
        return super().step(tensordict)

    def reset(self, tensordict=None, **kwargs):
        self.trips.append("reset")
        return super().reset(tensordict, **kwargs)

    def step_and_maybe_reset(self, tensordict):
        self.trips.append("both")
        return super().step_and_maybe_reset(tensordict)
