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


def note_death(account: Account, id: Any, kept: Any) -> None:
    """The env's sum has been paid. It may still hold it when the agent comes back."""
    account.setdefault("at death", {})[id] = kept


def note_extra_turn(account: Account, id: Any, kept: Any) -> None:
    """`kept` is the env's sum after that turn, which PettingZoo's own deletes."""
    held = account.get("at death", {})
    if id in held and (kept is None or not _same(kept, held[id])):
        del held[id]


def note_birth(account: Account, id: Any, kept: Any, latest: Any) -> None:
    """A life starts from the env's sum `kept`. `latest` is what the move paid it, if any."""
    paid = account.get("at death", {}).pop(id, 0.0)
    starts_anew = not _same(kept, paid + latest) and (_same(kept, latest) or _same(kept, 0.0))
    account["since turn"][id] = account["in episode"][id] = kept
    account["owed"][id] = kept if starts_anew else kept - paid


def note_turn(account: Account, id: Any, shown: Any, kept: Any) -> None:
    """`shown` is the reward from `last()`, and `kept` the env's own sum, if it has one."""
    paid = account["since turn"].pop(id, 0.0)
    if "adds" not in account and not _same(shown, 0.0):
        account["adds"] = True
    if _same(shown, paid):
        return
    # Some envs never add to what `last()` shows, and some never clear it. They pay by `rewards`.
    unkept = "adds" not in account or _same(shown, account["in episode"].get(id, 0.0))
    reshaped = kept is not None and np.size(kept) == np.size(shown) and not _same(shown, kept)
    if account["only last"] or reshaped or not unkept:
        account["only last"] = True
        account["owed"][id] = account["owed"].get(id, 0.0) + shown - paid


def _same(one: Any, other: Any) -> bool:
    equal = one == other
    return equal is True or bool(np.all(equal) or np.allclose(one, other, rtol=1e-5, atol=1e-7))
