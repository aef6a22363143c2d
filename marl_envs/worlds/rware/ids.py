"""The ids `rware/...`. Free of torch and Numba."""

from __future__ import annotations

import re

from marl_envs.worlds.scenario import Scenario

_SIZES = {"tiny": (1, 3), "small": (2, 3), "medium": (2, 5), "large": (3, 5)}  # blocks of shelves
_NAME = re.compile(rf"({'|'.join(_SIZES)})-(\d+)ag(-easy|-hard)?")
_OPTIONS = (
    "column_height layout request_queue_size sensor_range reward_type normalised_coordinates "
    "max_inactivity_steps debug"
)

# Those with published scores. Any other name of this form works too.
LISTED = ["tiny-4ag", "tiny-2ag", "small-4ag"]


def read(name: str) -> Scenario | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    (rows, columns), n = _SIZES[found[1]], int(found[2])
    arguments = {
        "n_agents": n,
        "shelf_rows": rows,
        "shelf_columns": columns,
        "request_queue_size": {None: n, "-easy": 2 * n, "-hard": n // 2}[found[3]],
    }
    return Scenario("rware.env:Warehouse", _OPTIONS, arguments)
