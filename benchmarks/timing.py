"""Times contestants in turns, so that the machine's noise falls on all of them alike."""

import statistics
import time
from dataclasses import dataclass
from functools import partial

HEADER = "| work | measured | ratio | target | |\n|---|---|---|---|---|"


@dataclass
class Result:
    work: str
    figures: str
    ratio: float
    target: float | None
    at_most: bool = False

    @property
    def met(self):
        if self.target is None:
            return True
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target

    def __str__(self):
        bound = "at most" if self.at_most else "at least"
        verdict = "met" if self.met else "MISSED"
        cells = self.work, self.figures, f"{self.ratio:.3g}"
        cells += ("", "") if self.target is None else (f"{bound} {self.target:g}", verdict)
        return f"| {' | '.join(cells)} |"


def stepper(env, stagger=None, data=None):
    """A function that takes one `step_and_maybe_reset`. The policy is left out of the time."""
    data = env.reset() if data is None else data
    if stagger is not None:
        stagger(env)
    actions = list(env.full_action_spec.rand().items(True, True))

    def step():
        nonlocal data
        for key, action in actions:
            data.set(key, action)
        _, data = env.step_and_maybe_reset(data)

    return step


def seconds_a_call(call, seconds):
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        call()
        count += 1
    return elapsed / count


def medians(*measures, rounds):
    """Each function's median result, over rounds in which they take turns. The first warms up."""
    turns = [[measure() for measure in measures] for _ in range(rounds + 1)]
    return [statistics.median(own) for own in zip(*turns[1:], strict=True)]


def in_turns(*calls, rounds=9, seconds=0.3):
    """The median, over the rounds, of each function's mean seconds a call."""
    return medians(*(partial(seconds_a_call, call, seconds) for call in calls), rounds=rounds)


def duration(seconds):
    return f"{seconds * 1e6:,.0f} us" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"


def versus(work, ours, peer, target, name="TorchRL", stagger=None, **timing):
    """How many times faster `ours` steps than `peer`. Closes both."""
    mine, theirs = in_turns(stepper(ours, stagger), stepper(peer, stagger), **timing)
    ours.close()
    peer.close()
    return Result(work, f"ours {duration(mine)}, {name} {duration(theirs)}", theirs / mine, target)
