"""What a turn-based env owes its agents.

`env.rewards` tells on which move a reward falls, but what an agent gets is what `last()` shows it.
So rewards are paid as they fall, and any difference is paid when the agent's turn comes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

# One row's episode. Plain data, since it is a part of snapshots.
Account = dict[str, Any]


def new_account() -> Account:
    return {"since turn": {}, "in episode": {}, "owed": {}, "only last": False}


def note_paid(account: Account, id: Any, reward: Any) -> None:
    for name in "since turn", "in episode":
        account[name][id] = account[name].get(id, 0.0) + reward


def note_birth(account: Account, id: Any, bonus: Any, kept: Any) -> None:
    """`bonus` is the agent's reward on the move or the extra turn by which it joins."""
    if kept is not None and not _same(kept, 0.0):
        account["adds"] = True
    account.setdefault("born", {})[id] = [bonus, account["since turn"].pop(id, 0.0)]


def note_death(account: Account, id: Any, kept: Any) -> None:
    """For an agent whose extra turn comes later, when it can't be paid any more."""
    if "reshapes" in account:  # The env's own sum is in other units, so `rewards` must do.
        bonus, held = account.get("born", {}).pop(id, (0.0, 0.0))
        _owe(account, id, bonus)
        kept = held + bonus + account["since turn"].get(id, 0.0)
    else:
        note_turn(account, id, kept, kept)
    account["since turn"][id] = kept  # The env still holds it, and may revive the agent.


def note_extra_turn(account: Account, id: Any) -> None:
    account["since turn"].pop(id, None)


def note_turn(account: Account, id: Any, shown: Any, kept: Any) -> None:
    """`shown` is the reward from `last()`, and `kept` the env's own sum, if it has one."""
    paid, total = account["since turn"].pop(id, 0.0), account["in episode"].get(id, 0.0)
    if "adds" not in account and not _same(shown, 0.0):
        account["adds"] = True
    reshaped = kept is not None and np.size(kept) == np.size(shown) and not _same(shown, kept)
    if reshaped:
        account["reshapes"] = True
    if born := account.get("born", {}).pop(id, None):
        # A new life's sum starts anew, or goes on from the last turn's or the episode's.
        bonus, held = born
        starts = [paid, held + paid] + ([] if account["only last"] else [total])
        if not reshaped and any(_same(shown, start + bonus) for start in starts):
            account["in episode"][id] = shown
            return _owe(account, id, bonus)
        if reshaped and _same(shown, held + paid + bonus):
            paid = held + paid
    if _same(shown, paid):
        if "clears" not in account and not (born or _same(shown, 0.0) or _same(shown, total)):
            account["clears"] = True
        return
    # Some envs never add to what `last()` shows, and some never clear it. They pay by `rewards`.
    unkept = "adds" not in account or ("clears" not in account and _same(shown, total))
    if account["only last"] or reshaped or not unkept:
        account["only last"] = True
        _owe(account, id, shown - paid)


def _owe(account: Account, id: Any, amount: Any) -> None:
    account["owed"][id] = account["owed"].get(id, 0.0) + amount


def _same(one: Any, other: Any) -> bool:
    equal = one == other
    return equal is True or bool(np.all(equal) or np.allclose(one, other, rtol=1e-5, atol=1e-7))
