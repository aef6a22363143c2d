"""Envs that fail on cue."""

import os
import resource
import signal
import time

from marl_envs.testing import CountingEnv

SEEN = ("agents", "observation")


FAULTS = {
    "raises": lambda: 1 / 0,
    "exits": lambda: os._exit(3),
    "crashes": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "hangs": lambda: time.sleep(600),
    "dawdles": lambda: time.sleep(1),
}


class Armed:
    """`arm` sets a fault for a later step or reset. A restarted worker has none."""

    fault, hook, countdown = None, None, 0

    def arm(self, pid, fault, countdown, hook="on_step"):
        if pid == os.getpid():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            self.fault, self.countdown, self.hook = fault, countdown, hook

    def pid(self):
        return os.getpid()

    def tick(self, hook):
        if hook == self.hook:
            self.countdown -= 1
            if self.countdown == 0:
                FAULTS[self.fault]()

    def on_step(self, actions):
        self.tick("on_step")
        return super().on_step(actions)

    def on_reset(self, mask):
        self.tick("on_reset")
        return super().on_reset(mask)


class Count(Armed, CountingEnv):
    pass
